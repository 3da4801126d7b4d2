// Package consumer gives each command in the stream exactly one verdict.
//
// A partition's session (partition.go, session.go) pulls messages with package
// pull, reads them as commands (command.go), and queues them with package
// scheduler, through the dispatcher. The scheduler forms batches, and one
// goroutine owns each batch. Start reading at [batch.try], a command's life:
//
//	load.go         reads the journal and the states that are not cached
//	round.go        decides: workers run the handlers, and the owner rules on their decisions
//	others.go       reads, together, the other aggregates that handlers load
//	obligations.go  keeps the commands that commits owe in their turn
//	transaction.go  locks the heads, and commits everything (writes.go)
//	optimism.go     lets the first try leave out the journal, and commit in one round trip
//	acknowledge.go  acks, naks and sends verdicts
//	isolate.go      finds out whose fault it is, if the batch fails as a whole
//	waits.go        shows operators the commands that back off, and brings their requests for a try
//
// Two rules keep it right. Only PostgreSQL remembers: lanes, caches and
// consumers may be thrown away at any moment, and are whenever they are in
// doubt. And nothing is trusted at commit: the lease's epoch, the version of
// every stream that was read, and the journal's key are all checked there.
package consumer
