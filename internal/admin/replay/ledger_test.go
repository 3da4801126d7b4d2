package replay_test

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/cli"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

var commandCount = flag.Int("commands", 3000, "how many commands TestLedgerRun sends")

// buildVariable turns the test binary into a consumer of that build, so that a
// replay has a process, and a peak of memory, of its own.
const buildVariable = "SETTLE_TEST_REPLAY_BUILD"

func TestMain(m *testing.M) {
	build := os.Getenv(buildVariable)
	if build == "" {
		testenv.Main(m)
		return
	}
	app := ledger.Aggregate()
	if build == "fee" {
		app = ledgerWithFee()
	}
	status := cli.Main(cli.Config{Parts: []engine.Part{app}, Build: build})
	// The parent's getrusage would count its own memory from before the exec.
	if text, err := os.ReadFile("/proc/self/status"); err == nil {
		fmt.Fprintf(os.Stderr, "%s\n", peakRSS.Find(text))
	}
	os.Exit(status)
}

var peakRSS = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

// ledgerWithFee is as much of the ledger as the run uses, with one change: a
// withdrawal, but not a transfer, costs 1.
func ledgerWithFee() *handlers.Aggregate[ledger.Account] {
	type account = ledger.Account
	a := handlers.NewAggregate[account](ledger.Name)
	handlers.On(a, "opened", func(a *account, e ledger.Opened) { a.Owner, a.Currency = e.Owner, e.Currency })
	handlers.On(a, "deposited", func(a *account, e ledger.Deposited) { a.Balance = e.Balance })
	handlers.On(a, "withdrawn", func(a *account, e ledger.Withdrawn) { a.Balance = e.Balance })
	handlers.Create(a, "open", func(_ *handlers.Context, _ account, c ledger.Open) (handlers.Events, error) {
		return handlers.Events{ledger.Opened(c)}, nil
	})
	handlers.Handle(a, "deposit", func(_ *handlers.Context, a account, c ledger.Deposit) (handlers.Events, error) {
		return handlers.Events{ledger.Deposited{Amount: c.Amount, Balance: a.Balance + c.Amount}}, nil
	})
	handlers.Handle(a, "withdraw", func(_ *handlers.Context, a account, c ledger.Withdraw) (handlers.Events, error) {
		const fee = 1
		if c.Amount+fee > a.Balance {
			return nil, errors.Rejected("insufficient funds")
		}
		return handlers.Events{ledger.Withdrawn{Amount: c.Amount, Balance: a.Balance - c.Amount - fee}}, nil
	})
	handlers.Handle(a, "transfer", func(ctx *handlers.Context, a account, c ledger.Transfer) (handlers.Events, error) {
		if c.To == ctx.AggregateID() || c.Amount > a.Balance {
			return nil, errors.Rejected("same account, or insufficient funds")
		}
		to, err := handlers.Load[account](ctx, ledger.Name, c.To)
		if err != nil {
			return nil, err
		}
		to.Append(ledger.Deposited{Amount: c.Amount, Balance: to.State.Balance + c.Amount})
		return handlers.Events{ledger.Withdrawn{Amount: c.Amount, Balance: a.Balance - c.Amount}}, nil
	})
	return a
}

// TestLedgerRun replays what the real consumer made of transfers, rejections,
// retries, redrives and a restart. docs/replay.md says how to run it at full size.
func TestLedgerRun(t *testing.T) {
	t.Parallel()
	r := &ledgerRun{Env: testenv.New(t), t: t}
	took := r.process(*commandCount)

	decisions := r.Count(`settle.journal`)
	for _, kind := range []string{
		`outcome = 'retry'`, `outcome = 'dead_lettered'`, `outcome = 'rejected'`, `outcome = 'applied' AND command = 'transfer'`,
		`outcome = 'applied' AND detail::text LIKE '%redrive%'`, `outcome = 'rejected' AND detail::text LIKE '%redrive%'`,
	} {
		if r.Count(`settle.journal WHERE `+kind) == 0 {
			t.Fatalf("the run has no decision where %s", kind)
		}
	}
	t.Logf("first processed: %d commands, %d decisions, in %s", r.sent, decisions, took.Round(time.Millisecond))

	if got := r.replay("first", 0); got.Totals != (replay.Totals{Total: decisions, ExactMatch: decisions}) {
		t.Errorf("the same build: %+v", got.Totals)
	}

	withdrawals := r.Count(`settle.journal WHERE command = 'withdraw' AND outcome = 'applied'`)
	got := r.replay("fee", 1)
	if got.Totals != (replay.Totals{Total: decisions, ExactMatch: decisions - withdrawals, Mismatch: withdrawals}) || len(got.Groups) != 1 {
		t.Fatalf("with a fee, on %d withdrawals: %+v in %d groups", withdrawals, got.Totals, len(got.Groups))
	}
	g := got.Groups[0]
	t.Logf("%d of %d withdrawals: %s, cause %s, %v", g.Count, withdrawals, g.Status, g.Cause, g.Changes)
	if g.Command != "withdraw" || g.Cause != "other_build" || len(g.Changes) != 1 || g.Changes["events.withdrawn.balance"] != withdrawals {
		t.Errorf("got %+v", g)
	}
}

type ledgerRun struct {
	*testenv.Env
	t    *testing.T
	sent int
}

// process returns the time that the consumer spent on the bulk of the commands.
// They are all in NATS before it starts, and no relay competes with it.
func (r *ledgerRun) process(commands int) (took time.Duration) {
	accounts, late := max(commands/100, 2), max(commands/1000, 2)
	timed := func(left int) {
		stop := r.serve(false)
		began := time.Now()
		r.await(left)
		took += time.Since(began)
		stop()
	}

	// Amounts are even, so that no withdrawal leaves too little for the fee.
	for i := range accounts {
		r.send("open", i, `{"owner":"o"}`)
		r.send("deposit", i, `{"amount":5001}`)
	}
	r.flush()
	timed(0)

	random := rand.New(rand.NewPCG(1, 2))
	for i := range late { // these retry until they are dead letters
		r.send("deposit", accounts+i, `{"amount":101}`)
	}
	for r.sent < commands-late {
		switch account, amount, dice := random.IntN(accounts), 2+2*random.IntN(50), random.IntN(1000); {
		case dice < 2 || r.sent == commands/2:
			r.send("withdraw", account, `{"amount":1000000000}`)
		case dice < 100:
			r.send("transfer", account, fmt.Sprintf(`{"to":"a%d","amount":%d}`, random.IntN(accounts), amount))
		case dice < 400:
			r.send("withdraw", account, fmt.Sprintf(`{"amount":%d}`, amount))
		default:
			r.send("deposit", account, fmt.Sprintf(`{"amount":%d}`, amount))
		}
	}
	r.flush()
	timed(commands / 2) // the restart
	timed(0)

	// The relay carries redrives. Nobody reads the events, so it is spared them.
	r.Exec(`TRUNCATE settle.event_outbox`)
	defer r.serve(true)()
	for i := range late {
		r.send("open", accounts+i, `{"owner":"o"}`)
	}
	r.flush()
	r.await(0)
	registry, err := engine.NewRegistry(ledger.Aggregate())
	r.Check(err)
	letters := deadletter.New(deadletter.Config{Namespace: r.Namespace, Pool: r.Pool, Registry: registry, NATS: r.NATS})
	for _, code := range []errors.Code{errors.CodeNotFound, errors.CodeRejected} {
		request := deadletter.Request{Verb: deadletter.Redrive, Filter: deadletter.Filter{Code: code}, Overtake: true, Actor: "test"}
		r.Check(letters.Run(r.t.Context(), &deadletter.Operation{Request: request}))
	}
	testenv.Eventually(r.t, "the redrives", func() bool { return r.Count(`settle.dead_letters WHERE status = 'redriving'`) == 0 })
	return took
}

func (r *ledgerRun) send(command string, account int, body string) {
	r.sent++
	_, err := r.JS.PublishMsgAsync(&nats.Msg{
		Subject: r.Namespace.CommandSubject(ledger.Name, command, fmt.Sprint("a", account)),
		Header:  nats.Header{wire.HeaderCommandID: {strconv.Itoa(r.sent)}}, Data: []byte(body),
	}, jetstream.WithStallWait(testenv.Patience))
	r.Check(err)
}

func (r *ledgerRun) flush() {
	testenv.Receive(r.t, "NATS to store the commands", r.JS.PublishAsyncComplete())
}

// serve returns once a consumer is consuming.
func (r *ledgerRun) serve(relay bool) (stop func()) {
	ready := make(chan struct{})
	stop = testenv.Serve(r.t, func(ctx context.Context) error {
		return settle.Run(ctx, settle.NewApp(ledger.Aggregate()), settle.Options{
			DatabaseURL: r.DatabaseURL, NATSURL: r.NATSURL, Namespace: string(r.Namespace), Build: "first", Relay: relay,
			MaxAttempts: 3, BackoffInitial: 5 * time.Millisecond, Logger: slog.New(slog.DiscardHandler), OnReady: func() { close(ready) },
		})
	})
	testenv.Receive(r.t, "the consumer to start", ready)
	return stop
}

// await returns when at most left commands are in NATS.
func (r *ledgerRun) await(left int) {
	r.AwaitDrained(r.t, r.Namespace.CommandStream(), left)
}

// replay runs `replay --json` of a build, with no NATS.
func (r *ledgerRun) replay(build string, wantStatus int) (summary replay.Summary) {
	self, err := os.Executable()
	r.Check(err)
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(r.t.Context(), self, "replay", "--json", "--namespace", string(r.Namespace))
	cmd.Env, cmd.Dir = []string{buildVariable + "=" + build, "DATABASE_URL=" + r.DatabaseURL, "SETTLE_DIR=" + r.t.TempDir()}, r.t.TempDir()
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	began := time.Now()
	err = cmd.Run()
	took := time.Since(began)
	if cmd.ProcessState.ExitCode() != wantStatus || json.Unmarshal(stdout.Bytes(), &summary) != nil {
		r.t.Fatalf("replay by %s: %v\n%s%s", build, err, &stdout, &stderr)
	}
	peak := "unknown on this system"
	if found := peakRSS.FindSubmatch(stderr.Bytes()); found != nil {
		kib, _ := strconv.Atoi(string(found[1]))
		peak = fmt.Sprintf("%d MB", kib*1024/1e6)
	}
	r.t.Logf("replayed by build %q: in %s, peak RSS %s, %+v", build, took.Round(time.Millisecond), peak, summary.Totals)
	return summary
}
