// Package subscription is the PostgreSQL side of read models and reactions.
//
//	prepare.go   registers new ones, and creates their tables (tables.go)
//	gate.go      tells each commit which models it may write, and writes them (rows.go)
//	delivery.go  names the command that brings an event to a subscriber, and checks it
//	rebuild.go   fills new tables (fill.go) from the event log (log.go), and swaps them in (swap.go)
//	status.go    says how far each has got
//
// One lock, the gate, keeps it right. Commits share it. Registering and swapping
// take it alone, so they see every event so far, and each later commit sees them.
package subscription
