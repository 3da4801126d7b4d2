// Package workload defines what the benchmark sends, and the answers that it
// expects. It does no I/O, and the same workload always gives the same commands.
package workload

import (
	"fmt"
	"time"
)

// The systems that can be measured.
const (
	Settle      = "settle"
	Baseline    = "baseline" // Settle from another commit
	Peer        = "peer"
	PeerOrdered = "peer-ordered"
	Floor       = "floor"
)

// Systems lists them in the order of their turns.
var Systems = []string{Settle, Baseline, Peer, PeerOrdered, Floor}

// The names of the workloads.
const (
	Backlog    = "backlog"
	Hot        = "hot"
	Cold       = "cold"
	Failures   = "failures"
	Transfers  = "transfers"
	Tenfold    = "tenfold"
	SlowDB     = "slow-db"
	Saga       = "saga"
	CatchUp    = "catch-up"
	Swap       = "swap"
	Retries    = "retries"
	BigState   = "big-state"
	Steady50   = "steady-50"
	Steady300  = "steady-300"
	Steady500  = "steady-500"
	Steady5000 = "steady-5000"
	Idle       = "idle"
)

// A Workload is one row of the table of targets.
type Workload struct {
	Name    string
	Title   string
	Note    string // what a reader must know to judge the figure
	Systems []string
	Long    bool // takes minutes at full size

	Commands int // for Swap, the most: its load ends with the rebuild
	Accounts int // opened beforehand
	History  int // deposits that each account has had beforehand
	Replicas int // of the consumer

	DatabaseDelay time.Duration // added to each round trip
	Rate          int           // commands a second; 0 for a backlog
	Rest          time.Duration // if set, only this long a rest after the commands is measured
}

// All returns the workloads, with their sizes multiplied by scale.
func All(scale float64) []Workload {
	n := func(full int) int { return scaled(full, scale) }
	alone, withBaseline := []string{Settle}, []string{Settle, Baseline}
	withPeers := []string{Settle, Peer, PeerOrdered}
	commands, accounts := n(200_000), n(10_000)
	steady := func(name string, rate int, systems []string) Workload {
		return Workload{
			Name: name, Title: fmt.Sprintf("Steady %d commands a second", rate), Systems: systems,
			Commands: n(10 * rate), Accounts: accounts, Replicas: 1, Rate: rate,
			Note: "Latency runs from the publish to the event's time in the stream. The first tenth of the commands is a warm-up.",
		}
	}
	return []Workload{
		{
			Name: Backlog, Title: "Backlog of deposits", Systems: Systems, Commands: commands, Accounts: accounts, Replicas: 1,
			Note: "The peers get a smaller backlog over the same accounts, sized to take about 10 s at full scale. Rates are compared.",
		},
		{Name: Hot, Title: "One hot account", Systems: withBaseline, Commands: commands, Accounts: 1, Replicas: 1},
		{
			Name: Cold, Title: "Distinct accounts, cold cache", Systems: alone, Long: true, Commands: n(1_000_000), Accounts: n(1_000_000), Replicas: 1,
			Note: "One deposit to each account, in random order. The consumer's cache is cold; the operating system's is not.",
		},
		{
			Name: Failures, Title: "1% failures, 1% retries", Systems: withBaseline, Commands: commands, Accounts: accounts, Replicas: 1,
			Note: "The failures are overdrafts and malformed bodies. A retry is a deposit to an account whose open command comes later " +
				"in the backlog, and wakes it. The clock stops at the last event or dead letter, so it covers every retry and its wait.",
		},
		{
			Name: Transfers, Title: "10% transfers, two replicas", Systems: withBaseline, Commands: commands, Accounts: accounts, Replicas: 2,
			Note: "Both replicas start on the full backlog, so sharing out the partitions is timed too.",
		},
		{Name: Tenfold, Title: "Ten times the backlog", Systems: alone, Long: true, Commands: 10 * commands, Accounts: accounts, Replicas: 1},
		{
			Name: SlowDB, Title: "2 ms added to the database", Systems: withBaseline, Commands: commands, Accounts: accounts, Replicas: 1,
			DatabaseDelay: 2 * time.Millisecond,
			Note:          "Consumer and relay reach PostgreSQL through a proxy in the benchmark's process, which shares their cores.",
		},
		{
			Name: Saga, Title: "A follow-up and a reaction each", Systems: withBaseline, Commands: n(50_000), Accounts: accounts, Replicas: 1,
			Note: "The rate counts only the first commands. Each leads to three verdicts and two events.",
		},
		{
			Name: CatchUp, Title: "A new async model", Systems: alone, Accounts: accounts, History: 99, Replicas: 1,
			Note: "The figures count stored events, not commands. The clock includes the consumer's start.",
		},
		{
			Name: Swap, Title: "Rebuilding an inline model", Systems: alone, Commands: 150_000, Accounts: accounts, History: 99, Replicas: 1, Rate: 500,
			Note: "The gap is the longest between two commands' events in the stream, from the rebuild's start until a second after its end.",
		},
		{
			Name: Retries, Title: "1% timed retries", Systems: withBaseline, Commands: commands, Accounts: accounts, Replicas: 1,
			Note: "Each of those fails twice with a retryable error, and waits out the default backoff, with its account's later commands behind it.",
		},
		{
			Name: BigState, Title: "One aggregate with a 50,000-entry map", Systems: withBaseline, Commands: n(10_000), Accounts: 1, Replicas: 1,
			Note: "The baseline gets a fiftieth of the commands. Rates are compared.",
		},
		steady(Steady50, 50, withPeers), steady(Steady300, 300, withPeers), steady(Steady500, 500, withPeers), steady(Steady5000, 5000, alone),
		{
			Name: Idle, Title: "Idle", Systems: alone, Commands: n(1_000), Accounts: accounts, Replicas: 1,
			Rest: max(time.Second, time.Duration(min(scale, 1)*float64(10*time.Second))),
		},
	}
}

// For returns the workload as the system gets it.
func (w Workload) For(system string) Workload {
	switch {
	case w.Name == Backlog && system == Peer:
		w.Commands = scaled(w.Commands, 0.075)
	case w.Name == Backlog && system == PeerOrdered:
		w.Commands = scaled(w.Commands, 0.025)
	case w.Name == BigState && system == Baseline:
		w.Commands = scaled(w.Commands, 0.02)
	}
	return w
}

// Program names the consumer that runs the workload: Settle's own, or the benchmark's application.
func (w Workload) Program() string {
	if w.Name == Saga || w.Name == CatchUp || w.Name == Retries || w.Name == BigState {
		return "app"
	}
	return "consumer"
}

// StoredEvents returns how many events there are before the first command.
func (w Workload) StoredEvents() int { return w.Accounts * (1 + w.History) }

// minSize is the least that still holds every kind of command.
const minSize = 200

func scaled(n int, by float64) int { return max(int(float64(n)*by), minSize) }
