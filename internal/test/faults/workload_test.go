//go:build unix

package faults

import (
	"fmt"
	"math/rand/v2"
	"strconv"

	"github.com/settle/settle/internal/test/faults/check"
)

const (
	minAccounts, maxAccounts = 128, 4096
	commandsPerAccount       = 50
	maxBurst                 = 8 // commands in a row for one account
	payeeShare               = 4 // one account in so many receives transfers
	overdraft                = int64(1) << 50

	users, jobs = 32, 64
	// One burst in so many goes to users, to a job, or to a new gate.
	userBursts, jobBursts, gateBursts = 25, 25, 200
)

// A workload is mostly ledger commands that all apply if they are decided in
// order, apart from a few planted overdrafts. Many take an account's last cent,
// and would be rejected if they passed the deposit before them. The rest are
// claims to names, steps of jobs, and passes through gates.
type workload struct {
	accounts int
	commands []check.Command // those that open the accounts come first
	steps    []int           // the commands to send, by index; some come again

	random  *rand.Rand
	history map[string][]int // each aggregate's commands
	funds   []int64          // by account
	names   int              // how many have been claimed
	claimed [users]string    // each user's latest claim
	timers  [jobs]string     // each job's latest timer
}

func stream(aggregate string, n int) string { return aggregate + "/" + aggregate[:1] + strconv.Itoa(n) }

func newWorkload(random *rand.Rand, size int) *workload {
	w := &workload{accounts: min(max(size/commandsPerAccount, minAccounts), maxAccounts), random: random, history: map[string][]int{}}
	w.funds = make([]int64, w.accounts)
	for account := range w.accounts {
		w.add(check.Command{Stream: stream("account", account), Name: "open", Body: `{"owner":"Test"}`})
	}
	for burst := 0; len(w.commands) < size; burst++ {
		switch room := size - len(w.commands); {
		case room < maxBurst:
			w.useAccount(room)
		case burst%userBursts == 0:
			w.claimNames()
		case burst%jobBursts == 1:
			w.stepJob()
		case burst%gateBursts == 2:
			w.passGate(burst / gateBursts)
		default:
			w.useAccount(1 + random.IntN(maxBurst))
		}
	}
	return w
}

func (w *workload) add(c check.Command) {
	index := len(w.commands)
	c.ID = "c" + strconv.Itoa(index)
	w.history[c.Stream] = append(w.history[c.Stream], index)
	w.commands, w.steps = append(w.commands, c), append(w.steps, index)
	past := w.history[c.Stream]
	if c.Name == "open" {
		return
	}
	switch w.random.IntN(50) {
	case 0: // likely to meet its original in one batch
		w.steps = append(w.steps, index)
	case 1: // likely to meet another owner
		w.steps = append(w.steps, pick(w.random, past...))
	}
}

func (w *workload) useAccount(count int) {
	account := w.random.IntN(w.accounts)
	for range count {
		w.add(w.moveMoney(account, &w.funds[account]))
	}
}

// moveMoney spends only the account's own funds, since nothing orders its
// commands with the transfers that it receives.
func (w *workload) moveMoney(account int, funds *int64) check.Command {
	c := check.Command{Stream: stream("account", account), Name: "withdraw", Amount: *funds}
	if *funds > 0 && w.random.IntN(2) == 0 {
		c.Amount = 1 + w.random.Int64N(*funds)
	}
	payee := w.random.IntN(w.accounts/payeeShare) * payeeShare
	switch roll := w.random.IntN(1000); {
	case roll < 2:
		c.Amount, c.Doomed = overdraft, true
	case roll < 350 || *funds == 0:
		c.Name, c.Amount = "deposit", 1+w.random.Int64N(1000)
		*funds += c.Amount
	case roll < 500 && payee != account:
		c.Name, c.To = "transfer", stream("account", payee)
		c.Body = fmt.Sprintf(`{"to":"a%d","amount":%d}`, payee, c.Amount)
		*funds -= c.Amount
		return c
	default:
		*funds -= c.Amount
	}
	c.Body = fmt.Sprintf(`{"amount":%d}`, c.Amount)
	return c
}

// claimNames has one user take a new name, and another user ask for a name that
// may be taken. Their commands race, so the checker judges the outcome.
func (w *workload) claimNames() {
	first, second := w.random.IntN(users), w.random.IntN(users)
	givenUp := w.claimed[first]
	w.names++
	fresh := "n" + strconv.Itoa(w.names)
	w.claim(first, fresh)
	switch roll := w.random.IntN(4); {
	case roll == 0 || givenUp == "": // only one of the two can have it
		w.claim(second, fresh)
	case roll == 1: // free only once the first user has moved on
		w.claim(second, givenUp)
	default: // likely to have been free for long
		w.claim(second, "n"+strconv.Itoa(1+w.random.IntN(w.names)))
	}
	if w.random.IntN(3) == 0 {
		w.add(check.Command{Stream: stream("user", second), Name: "visit", Body: "{}"})
	}
}

func (w *workload) claim(user int, name string) {
	w.claimed[user] = name
	w.add(check.Command{Stream: stream("user", user), Name: "claim", Claim: name, Body: fmt.Sprintf(`{"Name":%q}`, name)})
}

// stepJob has a job take a few steps, which set, replace and cancel timers.
func (w *workload) stepJob() {
	job := w.random.IntN(jobs)
	for range 1 + w.random.IntN(4) {
		c := check.Command{Stream: stream("job", job), Name: "step", Timer: w.timers[job]}
		switch roll := w.random.IntN(4); {
		case roll < 2 || c.Timer == "":
			c.Timer = "t" + strconv.Itoa(len(w.commands))
		case roll == 2:
			c.Cancel = true
		}
		w.timers[job], c.Body = c.Timer, fmt.Sprintf(`{"Timer":%q,"Cancel":%t}`, c.Timer, c.Cancel)
		w.add(c)
	}
}

// passGate leaves dead letters that can be redriven once the gate is unlocked.
func (w *workload) passGate(gate int) {
	for _, name := range []string{"pass", "pass", "pass", "unlock"} {
		w.add(check.Command{Stream: stream("gate", gate), Name: name, Body: "{}"})
	}
}
