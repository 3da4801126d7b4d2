// Package consumer gives each command in the stream exactly one verdict.
//
// A command passes through these files, in this order:
//
//	partition.go  holds a partition's lease, and opens a consumer for it
//	feed.go       pulls messages, and notices when one is missing (audit.go)
//	command.go    reads a message's subject and headers
//	scheduler.go  queues it in its aggregate's lane (lane.go), and forms batches
//	batch.go      runs a batch; if it fails as a whole, finds out why (isolate.go)
//	prepare.go    reads the journal and the missing state in bulk
//	round.go      runs the lanes side by side for one slice of time
//	step.go       answers a command from the journal, or calls its handler (call.go)
//	policy.go     turns a failure into a retry or a dead letter
//	commit.go     locks the heads, and writes everything (writes.go) in one transaction
//	settle.go     acks, naks and replies
//	requeue.go    gives the lanes back to the scheduler, with whatever is left in them
//
// Two rules keep it right. Only PostgreSQL remembers: lanes, caches and
// consumers may be thrown away at any moment, and are whenever they are in
// doubt. And nothing is trusted at commit: the lease's epoch, the version of
// every stream that was read, and the journal's key are all checked there.
package consumer
