package workload

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
)

type kind uint8

const (
	deposit kind = iota
	open
	transfer
	promise
	hesitate
	overdraft
	malformed
)

const (
	maxAmount = 1000

	// openLag is how far behind its first deposit a late account is opened. It is
	// about a batch, so that the deposit has to be put aside and taken up again.
	openLag = 2000
)

// A Command is one command to the ledger.
type Command struct {
	kind                kind
	account, to, amount int32
}

// Name returns the command's name.
func (c Command) Name() string {
	return [...]string{deposit: "deposit", open: "open", transfer: "transfer", promise: "promise", hesitate: "hesitate", overdraft: "withdraw", malformed: "deposit"}[c.kind]
}

// AccountID returns the id of the account that it addresses.
func (c Command) AccountID() string { return AccountID(int(c.account)) }

// Body returns its body.
func (c Command) Body() []byte {
	switch c.kind {
	case open:
		return []byte(`{"owner":"Ada"}`)
	case transfer, promise:
		return fmt.Appendf(nil, `{"to":%q,"amount":%d}`, AccountID(int(c.to)), c.amount)
	case overdraft:
		return []byte(`{"amount":1000000000000}`)
	case malformed:
		return []byte(`{"amount":`)
	default:
		return fmt.Appendf(nil, `{"amount":%d}`, c.amount)
	}
}

// AccountID returns the id of the nth account, counted from 0.
func AccountID(n int) string { return fmt.Sprintf("acct-%08d", n) }

// StreamsSQL selects the number n and the stream of each of the first $1 accounts.
const StreamsSQL = `SELECT n, 'account/acct-' || lpad(n::text, 8, '0') AS stream FROM generate_series(0, $1::integer - 1) AS n`

// An Account is what an account must come to.
type Account struct{ Version, Balance int64 }

// A Plan is a workload's commands, with the right answers.
type Plan struct {
	Commands    []Command
	Accounts    []Account
	Events      int
	Reactions   int
	DeadLetters int
	Retried     int // commands that cannot succeed at their first attempt

	opened, history int // the workload's Accounts and History
}

// Plan generates the commands. A shorter plan of plain deposits is the start of a longer one.
func (w Workload) Plan() *Plan {
	random := rand.New(rand.NewPCG(1, 1))
	p := &Plan{Commands: make([]Command, 0, w.Commands), Accounts: make([]Account, w.Accounts), opened: w.Accounts, history: w.History}
	for i := range p.Accounts {
		p.Accounts[i] = Account{Version: int64(1 + w.History), Balance: int64((i + 1) * w.History)}
	}
	// Transfers spend only what an account's own earlier commands brought in,
	// since no order holds between accounts.
	own := make([]int32, w.Accounts)
	shuffled := random.Perm(w.Accounts)
	opens := map[int]Command{} // by position
	for i := range w.Commands {
		c := Command{account: int32(random.IntN(w.Accounts)), amount: 1 + random.Int32N(maxAmount)}
		switch due, isDue := opens[i]; {
		case isDue:
			c = due
		case w.Name == Saga:
			c.kind, c.to = promise, int32(random.IntN(w.Accounts))
		case w.Name == Retries && i%100 == 0:
			c.kind = hesitate
			p.Retried++
		case w.Name == Cold:
			c.account = int32(shuffled[i])
		case w.Name == Failures && i%200 == 25:
			c.kind = overdraft
		case w.Name == Failures && i%200 == 125:
			c.kind = malformed
		case w.Name == Failures && i%100 == 0 && i+50 < w.Commands:
			c.account = int32(len(p.Accounts))
			p.Accounts = append(p.Accounts, Account{})
			p.Retried++
			opens[freePosition(opens, i, w.Commands)] = Command{kind: open, account: c.account}
		case w.Name == Transfers && i%10 == 9:
			for own[c.account] == 0 {
				c.account = int32(random.IntN(w.Accounts))
			}
			c.kind, c.amount = transfer, min(c.amount, own[c.account])
			c.to = (c.account + 1 + random.Int32N(int32(w.Accounts-1))) % int32(w.Accounts)
			own[c.account] -= c.amount
		case w.Name == Transfers:
			own[c.account] += c.amount
		}
		p.add(c)
	}
	return p
}

// freePosition places the open command for the deposit at i. The last ones
// crowd together at the end of the backlog, clear of the planted failures.
func freePosition(opens map[int]Command, i, commands int) int {
	for at := min(i+openLag+50, commands-1); ; at-- {
		if _, taken := opens[at]; !taken && at%25 != 0 {
			return at
		}
	}
}

func (p *Plan) add(c Command) {
	p.Commands = append(p.Commands, c)
	switch c.kind {
	case overdraft, malformed:
		p.DeadLetters++
	case transfer:
		p.event(c.account, -c.amount)
		p.event(c.to, c.amount)
	case promise:
		p.event(c.account, 0)
		p.event(c.to, c.amount) // by the follow-up
		p.Reactions++
	case deposit, open, hesitate:
		p.event(c.account, c.amount)
	}
}

func (p *Plan) event(account, change int32) {
	p.Events++
	p.Accounts[account].Version++
	p.Accounts[account].Balance += int64(change)
}

// Check returns an error unless got is the right answer for the stream.
func (p *Plan) Check(stream string, got Account) error {
	n, err := strconv.Atoi(strings.TrimPrefix(stream, "account/acct-"))
	if err != nil || n < 0 || n >= len(p.Accounts) {
		return fmt.Errorf("%q is no account of this workload", stream)
	}
	if want := p.Accounts[n]; got != want {
		return fmt.Errorf("%s has %d at version %d, and should have %d at version %d", stream, got.Balance, got.Version, want.Balance, want.Version)
	}
	return nil
}
