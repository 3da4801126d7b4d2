package consumer

import (
	"time"

	"github.com/settle/settle/internal/consumer/scheduler"
)

// Limits on time.
const (
	// timeSlice is how long a shared batch waits for handlers. A slower
	// handler's decision joins a later batch.
	timeSlice = 50 * time.Millisecond

	// lockTimeout is how long a batch waits for a head that another
	// transaction holds, before it goes on without the commands that need it.
	// A large batch waits longer: it tends to queue behind others as large.
	lockTimeout           = 250 * time.Millisecond
	lockTimeoutPerCommand = 500 * time.Microsecond

	// statementTimeout bounds one round trip to PostgreSQL.
	statementTimeout = 10 * time.Second

	// requestTimeout bounds requests to JetStream, since one that meets a
	// leader election is never answered.
	requestTimeout = 3 * time.Second
)

// Limits on the memory of one batch.
const (
	// maxRoundBytes ends a round once its decisions hold this much in states,
	// events and messages.
	maxRoundBytes = 16 << 20

	// The streams that a batch finds cold share one bulk read of this size.
	bulkReadEvents = 32_000
	bulkReadBytes  = 4 << 20

	// A state of more than smallState bytes is large, and is loaded only for a lane
	// that has a reservation. So is an event or a snapshot of that size.
	smallState = 64 << 10

	// A call holds up to stateCopies of each state: the one that it read, the
	// handler's copy, and the one after its events.
	stateCopies = 3

	// unknownState is the weight assumed for a large state until it has been loaded.
	unknownState = 4 << 20

	// commandOverhead is what a command weighs beyond its message.
	commandOverhead = 600
)

// defaultConcurrency is how many calls of one reaction a replica makes at once, unless the reaction says otherwise.
const defaultConcurrency = 32

// schedulerLimits returns a replica's budgets. All of its pulls together ask for
// about 32 MiB, half of what a NATS server lets one connection have pending.
func schedulerLimits(maxPayload int) scheduler.Limits {
	const batch = 1024
	return scheduler.Limits{
		BatchCommands: batch, BatchBytes: 4 << 20, BatchFetches: 512, OverlapAfter: 15 * time.Millisecond,
		ReadAheadCommands: 6 * batch, ReadAheadBytes: 16 << 20,
		DeepPull: scheduler.PullSize{Commands: 4 * batch, Bytes: max(2<<20, maxPayload+subjectsRoom)}, DeepPullsBytes: 16 << 20,
		StandingPull:   standingPull(1, maxPayload),
		ParkAboveBytes: 32 << 20,
		DetachedCalls:  10_000, DetachedBytes: 256 << 20,
		ReservedBytes: 48 << 20,
	}
}

// subjectsRoom is what a message's subject and reply subject add to a pull.
const subjectsRoom = 16 << 10

// standingPull shares half of the pulls' budget among all the sessions that a replica could have.
func standingPull(sessions, maxPayload int) scheduler.PullSize {
	return scheduler.PullSize{Commands: 128, Bytes: min(16<<20/sessions, maxPayload+subjectsRoom)}
}
