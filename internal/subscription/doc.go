// Package subscription keeps read models in PostgreSQL, and registers reactions.
//
// A model has one copy of its tables for each declaration that is in use. One copy
// is live. Commits write the live inline copies, and every other copy follows the
// event log, committing its position with its writes.
//
//	prepare.go    registers new names; upgrade.go takes over what version 1 stored
//	copies.go     creates, locks and drops copies; additions.go adds indexes in place
//	gate.go       lets a commit through only with the live inline models, and writes them
//	follow.go     moves a copy along the log; apply.go runs the model and writes (rows.go)
//	held.go       retries the events that failed; letters.go and skip.go involve an operator
//	exchange.go   applies those that wait for each other
//	swap.go       makes copies live
//	survey.go     says what a replica has to do; package follower does it
//	rebuild.go    builds for an operator, and verify.go compares
//	status.go     says how far each model has got, and wait.go waits for one
//
// Commits share one lock, the gate. A swap of inline models takes it alone, so it
// sees every event so far, and each later commit sees the swap.
package subscription
