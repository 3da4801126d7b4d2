package workload

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
)

// commandPrefix makes a command's id as long as one from Settle's client.
const commandPrefix = "benchmark-id"

// CommandID returns the id of a plan's nth command.
func CommandID(n int) string { return fmt.Sprintf("%s%010d", commandPrefix, n) }

// An Event is what a subscriber gets.
type Event struct {
	Account, Type, CommandID string
	Version                  int64
	Data                     []byte
}

// An Audit checks a plan's events, which it is given in the order of the stream.
type Audit struct {
	plan     *Plan
	ordered  bool
	accounts map[string]*audited
}

type audited struct {
	Account
	command int // the latest that was addressed to it
}

// NewAudit returns an audit. Unless ordered is set, it checks only each event's content.
func (p *Plan) NewAudit(ordered bool) *Audit {
	return &Audit{plan: p, ordered: ordered, accounts: map[string]*audited{}}
}

// Next returns an error unless e says what its command asked for, and follows its account's last event.
func (a *Audit) Next(e Event) error {
	var data struct{ Amount, Balance int64 }
	if err := json.Unmarshal(e.Data, &data); err != nil {
		return fmt.Errorf("event %d of %s: %w", e.Version, e.Account, err)
	}
	account := a.accounts[e.Account]
	if account == nil {
		account = &audited{Account: a.plan.before(e.Account), command: -1}
		a.accounts[e.Account] = account
	}
	overtaken := false
	if digits, planned := strings.CutPrefix(e.CommandID, commandPrefix); planned { // a follow-up is not
		n, err := strconv.Atoi(digits)
		if err != nil || n >= len(a.plan.Commands) {
			return fmt.Errorf("event %d of %s names the unknown command %q", e.Version, e.Account, e.CommandID)
		}
		c := a.plan.Commands[n]
		own := c.AccountID() == e.Account
		if data.Amount != int64(c.amount) || !own && (c.kind != transfer || AccountID(int(c.to)) != e.Account) {
			return fmt.Errorf("%s got the event %s for the command %s to %s", e.Account, e.Data, c.Body(), c.AccountID())
		}
		if own && c.kind != open { // which passes the commands that wait for it
			overtaken, account.command = n <= account.command, n
		}
	}
	account.Version++
	account.Balance += data.Amount * map[string]int64{"deposited": 1, "withdrawn": -1}[e.Type]
	if a.ordered && (overtaken || account.Account != Account{Version: e.Version, Balance: data.Balance}) {
		return fmt.Errorf("%s is out of order: its event %d, %s, from %s, came in place of event %d with the balance %d",
			e.Account, e.Version, e.Data, e.CommandID, account.Version, account.Balance)
	}
	return nil
}

// before returns an account as it is before the first command.
func (p *Plan) before(id string) Account {
	n, _ := strconv.Atoi(strings.TrimPrefix(id, "acct-")) // nonsense fails the comparison with its command
	if n >= p.opened {
		return Account{}
	}
	return Account{Version: int64(1 + p.history), Balance: int64((n + 1) * p.history)}
}
