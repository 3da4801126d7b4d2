//go:build unix

package faults

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/internal/test/faults/check"
)

const (
	minAccounts, maxAccounts = 128, 4096
	commandsPerAccount       = 50
	maxBurst                 = 8 // commands in a row for one account
	payeeShare               = 4 // one account in so many receives transfers
	overdraft                = int64(1) << 50

	producers      = 64
	publishTimeout = 2 * time.Second
)

// A workload is ledger commands that all apply if they are decided in order,
// apart from a few planted overdrafts. Many take an account's last cent, and
// would be rejected if they passed the deposit before them.
type workload struct {
	accounts int
	commands []check.Command // those that open the accounts come first
	steps    []step

	stored  atomic.Int64 // steps that JetStream has confirmed
	resent  atomic.Int64 // on purpose
	retried atomic.Int64 // for want of a confirmation
}

// A step is the sending of a command, for the first time or again.
type step struct{ account, command int }

func accountName(account int) string { return "a" + strconv.Itoa(account) }

func newWorkload(random *rand.Rand, size int) *workload {
	w := &workload{accounts: min(max(size/commandsPerAccount, minAccounts), maxAccounts)}
	history := make([][]int, w.accounts)
	add := func(account int, c check.Command) {
		c.ID, c.Account = "c"+strconv.Itoa(len(w.commands)), accountName(account)
		history[account] = append(history[account], len(w.commands))
		w.steps = append(w.steps, step{account, len(w.commands)})
		w.commands = append(w.commands, c)
	}
	for account := range w.accounts {
		add(account, check.Command{Name: "open", Body: `{"owner":"Test"}`})
	}
	funds := make([]int64, w.accounts)
	for len(w.commands) < size {
		account := random.IntN(w.accounts)
		for range min(1+random.IntN(maxBurst), size-len(w.commands)) {
			add(account, w.nextCommand(random, account, &funds[account]))
			past := history[account]
			switch random.IntN(50) {
			case 0: // likely to meet its original in one batch
				w.steps = append(w.steps, step{account, past[len(past)-1]})
			case 1: // likely to meet another owner
				w.steps = append(w.steps, step{account, past[random.IntN(len(past))]})
			}
		}
	}
	return w
}

// nextCommand spends only the account's own funds, since nothing orders its
// commands with the transfers that it receives.
func (w *workload) nextCommand(random *rand.Rand, account int, funds *int64) check.Command {
	c := check.Command{Name: "withdraw", Amount: *funds}
	if *funds > 0 && random.IntN(2) == 0 {
		c.Amount = 1 + random.Int64N(*funds)
	}
	payee := random.IntN(w.accounts/payeeShare) * payeeShare
	switch roll := random.IntN(1000); {
	case roll < 2:
		c.Amount, c.Doomed = overdraft, true
	case roll < 350 || *funds == 0:
		c.Name, c.Amount = "deposit", 1+random.Int64N(1000)
		*funds += c.Amount
	case roll < 500 && payee != account:
		c.Name, c.To = "transfer", accountName(payee)
		c.Body = fmt.Sprintf(`{"to":%q,"amount":%d}`, c.To, c.Amount)
		*funds -= c.Amount
		return c
	default:
		*funds -= c.Amount
	}
	c.Body = fmt.Sprintf(`{"amount":%d}`, c.Amount)
	return c
}

func message(c *check.Command) *nats.Msg {
	return &nats.Msg{
		Subject: namespace.CommandSubject("account", c.Name, c.Account),
		Header:  nats.Header{"Settle-Command-Id": {c.ID}},
		Data:    []byte(c.Body),
	}
}

// send returns once JetStream has confirmed the steps. An account's next command
// leaves only when the last is confirmed, so the confirmed sequences give the
// order of their first copies, even if some were stored without a confirmation.
func (w *workload) send(ctx context.Context, js jetstream.JetStream, steps []step) error {
	group, ctx := errgroup.WithContext(ctx)
	for producer := range producers {
		group.Go(func() error {
			for _, s := range steps {
				if s.account%producers != producer {
					continue
				}
				if err := w.publish(ctx, js, &w.commands[s.command]); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func (w *workload) publish(ctx context.Context, js jetstream.JetStream, c *check.Command) error {
	return await(ctx, "JetStream to store a command", func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, publishTimeout)
		defer cancel()
		ack, err := js.PublishMsg(ctx, message(c))
		switch {
		case err != nil:
			w.retried.Add(1)
			return err
		case c.Sequence == 0:
			c.Sequence = ack.Sequence
		default:
			w.resent.Add(1)
		}
		w.stored.Add(1)
		return nil
	})
}
