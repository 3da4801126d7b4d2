package consumer

import "time"

// Limits on batches.
const (
	maxBatchCommands = 1024
	maxBatchBytes    = 8 << 20
	maxBatchOutput   = 32 << 20 // events and messages, not counting the last decision
	maxBatchFetches  = 512      // parked commands, each of which costs a request

	// timeSlice is how long a batch waits for handlers. A slower one's command
	// joins a later batch.
	timeSlice = 50 * time.Millisecond

	// A lane that settles briskCommands in a slice is busy, not slow.
	briskCommands = 64

	// A replica starts no more handlers while this many, or their commands of
	// this weight, are still running after their slice.
	maxDetached      = 10_000
	maxDetachedBytes = 256 << 20

	// lockTimeout is how long a batch waits for a head that another
	// transaction holds, before it goes on without the commands that need it.
	// A large batch waits longer: it tends to queue behind others as large.
	lockTimeout           = 250 * time.Millisecond
	lockTimeoutPerCommand = 500 * time.Microsecond

	// statementTimeout bounds one round trip to either server.
	statementTimeout = 10 * time.Second
)

// Limits on memory.
const (
	// parkAboveBytes is how much the commands in memory may weigh before those
	// that have to wait anyway are reduced to their sequence numbers.
	parkAboveBytes = 32 << 20

	// commandOverhead is what a command weighs beyond its message.
	commandOverhead = 600
)
