package consumer_test

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
	"github.com/settle/settle/projection"
)

func TestAnyBytesGetAVerdict(t *testing.T) {
	w := newWorld(t, testenv.Partitions(2))
	w.start(running(lists(nil)))
	const ok = `{"item":"x"}`
	long := strings.Repeat("x", 257)
	for _, c := range []struct {
		tail, body string
		headers    []string
		code       string // empty if it applies
	}{
		{"list.add.a", "{\"item\":\"\x00\"}", nil, "malformed"},
		{"list.add.a", "{\"item\":\"\xff\"}", nil, "malformed"},
		{"list.add.a", `{"item":"\u0000"}`, nil, ""},
		{"list.add.a", ok + strings.Repeat(" ", wire.DefaultMaxBody), nil, "too_large"},
		{"list.add.a%00", ok, nil, "invalid_identity"},
		{"list.add.a\xff", ok, nil, "invalid_identity"},
		{"list.add." + long, ok, nil, "invalid_identity"},
		{"list.add." + long[1:], ok, nil, ""},
		{"list.add", ok, nil, "invalid_identity"},
		{"list", ok, nil, "invalid_identity"},
		{"li/st\xff.add.a", ok, nil, "unknown_command"},
		{"list.a\x01\xff" + long + ".a", ok, nil, "unknown_command"},
		{"other.add.a.b.c", ok, nil, "unknown_command"},
		{"list.add.a", ok, []string{wire.HeaderCommandID, "a\x00b"}, "invalid_identity"},
		{"list.add.a", ok, []string{wire.HeaderCommandID, long}, "invalid_identity"},
		{"list.add.a", ok, []string{wire.HeaderCommandID, "1", wire.HeaderCommandID, "2"}, "invalid"},
		{"list.add.a", ok, []string{wire.HeaderCommandID, "3", "settle-command-id", "3"}, ""},
		{"list.add.a", ok, []string{wire.HeaderCorrelationID, "\xff"}, "invalid"},
		{"list.add.a", ok, []string{"X-Other", "\x00\xff", "X-Other", "2", "traceparent", "junk"}, ""},
		{"list.add.a", ok, []string{wire.HeaderRedrive, "0b5a3a0e-6f0c-4a56-9d0a-0a8f5c1d2e3f"}, ""},
		{"list.add.a", "", []string{"Status", "100"}, "invalid"},
		{"list.add.a", "", []string{"Status", "409", "Description", "Consumer Deleted"}, "invalid"},
	} {
		verdict := w.Ask(c.tail, c.body, c.headers...)
		what := fmt.Sprintf("%.40q %.40q %.40q", c.tail, c.body, c.headers)
		if c.code == "" {
			equal(t, what, []string{verdict.Outcome}, "applied")
			continue
		}
		if verdict.Error == nil || string(verdict.Error.Code) != c.code {
			t.Fatalf("%s: got %s, want %s", what, summary(verdict), c.code)
		}
		kept := testenv.Query[[][]byte](w.Env, `SELECT ARRAY[subject, body, headers] FROM settle.dead_letters ORDER BY id DESC LIMIT 1`)[0]
		equal(t, what, []string{string(kept[0]), string(kept[1])}, string(w.Namespace)+".cmd."+c.tail, c.body)
		if c.headers != nil && c.headers[0] != "Status" && !strings.Contains(string(kept[2]), c.headers[0]+": "+c.headers[1]+"\r\n") {
			t.Errorf("%s: the headers were kept as %q", what, kept[2])
		}
	}
	w.Drain()
}

func TestHugeErrorOnAHugeCommand(t *testing.T) {
	w := newWorld(t)
	start.Relay(w.Env)
	s := running(lists(func(*handlers.Context, list, string) error {
		return errors.Invalid("%s", strings.Repeat("\x00\xff\r\n", 512<<10))
	}))
	s.MaxBody = int(w.NATS.MaxPayload())
	w.start(s)
	body := itemBody(strings.Repeat("x", s.MaxBody-20))
	w.Send("list.add.a", body)
	w.Drain()
	w.wantLetters("invalid×1")
	equal(t, "intact bodies", []int{w.Count(`settle.journal WHERE body = $1`, []byte(body))}, 1)
	testenv.Eventually(t, "the dead letter to be published", func() bool {
		return must.Get(w.JS.Stream(t.Context(), w.Namespace.DeadLetterStream())).CachedInfo().State.Msgs == 1
	})
}

type fragileError struct{ text string }

func (e *fragileError) Error() string { return e.text }

func TestHandlerThatEndsBadlyGivesAReadableDeadLetter(t *testing.T) {
	w := newWorld(t)
	endings := []func() error{
		func() error { return errors.New("") },
		func() error { return (*fragileError)(nil) },
		func() error { return (*errors.HandlerError)(nil) },
		func() error { panic(nil) },
		func() error { runtime.Goexit(); return nil },
	}
	s := running(lists(func(_ *handlers.Context, _ list, item string) error {
		if item == "fine" {
			return nil
		}
		return endings[item[0]-'0']()
	}))
	s.MaxAttempts = 2
	w.add("a", append(numbers(len(endings)), "fine")...)
	w.start(s)
	w.Drain()
	w.wantLetters("other×2", "other×2", "other×2", "panic×1", "panic×1")
	equal(t, "empty messages", testenv.Query[int](w.Env, `SELECT id FROM settle.dead_letters WHERE message = ''`))
	w.awaitItems("a", "fine")
}

func TestHungHandlerTimesOutAndItsLateResultIsDiscarded(t *testing.T) {
	w := newWorld(t)
	g := newGate(t)
	s := running(lists(func(_ *handlers.Context, _ list, item string) error {
		if item == "hang" {
			g.wait()
		}
		return nil
	}))
	s.HandlerTimeout, s.MaxAttempts = time.Second, 2
	w.start(s)
	w.add("a", "hang", "next")
	w.add("b", "B1")
	w.Drain()
	g.open()
	w.add("a", "last")
	w.awaitItems("a", "next", "last")
	w.awaitItems("b", "B1")
	w.wantLetters("timeout×2")
}

func TestHandlerThatChangesItsStateLeavesNoTrace(t *testing.T) {
	w := newWorld(t)
	w.add("a", "first", "dirty", "check")
	w.start(running(lists(func(_ *handlers.Context, l list, item string) error {
		if item == "dirty" {
			l.Seen["dirty"] = true
		}
		if len(l.Seen) > 0 {
			return errors.Rejected("dirty")
		}
		return nil
	})))
	w.awaitItems("a", "first", "check")
}

func TestWhatNATSCanNeverTakeIsRefusedBeforeTheCommit(t *testing.T) {
	w := newWorld(t)
	a := lists(func(ctx *handlers.Context, _ list, item string) error {
		if item == "reserved" {
			ctx.Publish(string(w.Namespace)+".evt.list.added.a", added{})
		}
		return nil
	})
	handlers.CreateOrHandle(a, "grow", func(*handlers.Context, list, struct{}) (handlers.Events, error) {
		return handlers.Events{added{strings.Repeat("x", 64<<10)}}, nil
	})
	events := broker.Streams{Namespace: w.Namespace}.Events()
	events.MaxMsgSize = 64 << 10
	must.Get(w.JS.UpdateStream(t.Context(), events))
	w.Send("list.grow.a", "")
	w.add("a", "reserved", "fine")
	w.start(running(a))
	w.Drain()
	w.awaitItems("a", "fine")
	equal(t, "permanent failures, and messages", []int{w.Count(`settle.dead_letters WHERE class = 'permanent'`), w.Count(`settle.outbox`)}, 2, 0)
}

func TestLoweringMaxAttemptsStrandsNothing(t *testing.T) {
	w := newWorld(t)
	failing := lists(failUntil(newGate(t), "x"))
	first := w.start(patient(failing))
	w.add("a", "x")
	w.AwaitRows(3, `settle.journal`)
	equal(t, "stop", []error{first.Stop()}, nil)
	spent := w.Count(`settle.journal`)
	w.start(setup{parts: []handlers.Part{failing}, Config: consumer.Config{MaxAttempts: 2}})
	w.Drain()
	w.wantLetters(fmt.Sprint("other×", spent+1))
}

func TestCommandThatBreaksItsOwnTransactionIsFoundOut(t *testing.T) {
	for name, c := range map[string]struct{ statement, want string }{
		"bad data":       {`SELECT 1 / (length($1::text) - 3)`, "storage×1"},
		"cancels itself": {`SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(10) WHERE $1::text = '500'`, "storage×2"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.sendMany(1000, func(i int) (string, string) { return fmt.Sprint("list.add.", i%7), itemBody(fmt.Sprint(i)) })
			s := running(lists(nil), itemModel(func(w *projection.Writer, item string) {
				if item == "500" {
					w.Exec(c.statement, item)
				}
			}))
			s.MaxAttempts = 2
			w.start(s)
			w.Drain()
			w.wantLetters(c.want)
			equal(t, "events, first attempts, and events out of order", []int{
				w.Count(`settle.events`), w.Count(`settle.journal WHERE outcome = 'applied' AND attempt = 1`),
				w.Count(`settle.events a JOIN settle.events b ON a.stream = b.stream AND b.version = a.version + 1
					WHERE (a.data->>'item')::int > (b.data->>'item')::int`),
			}, 999, 999, 0)
		})
	}
}

func TestUnreadableHistoryPoisonsOnlyItsAggregate(t *testing.T) {
	for name, damage := range map[string]string{
		"bad data":     `UPDATE settle.events SET data = '[]' WHERE version = 1`,
		"unknown type": `UPDATE settle.events SET type = 'vanished' WHERE version = 1`,
		"a gap":        `DELETE FROM settle.events WHERE version = 1`,
		"no tail":      `DELETE FROM settle.events WHERE version = 2`,
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			first := w.start(running(lists(nil)))
			w.add("a", "1", "2")
			w.Drain()
			equal(t, "stop", []error{first.Stop()}, nil)
			w.Exec(damage)
			w.start(running(lists(nil)))
			w.Ask("list.add.a", itemBody("3"))
			w.Ask("list.add.a", itemBody("4"))
			w.add("b", "B1")
			w.awaitItems("b", "B1")
			w.wantLetters("unreadable_history×1", "lock_poisoned×1")
		})
	}
}

// redrive does what an operator's redrive does, and returns its token.
func (w *world) redrive(letter int) string {
	token := testenv.Query[string](w.Env, `
		WITH action AS (
			INSERT INTO settle.dead_letter_actions (token, dead_letter, action, actor, stream, journal_id, command, body)
			SELECT gen_random_uuid(), id, 'redrive', 'test', stream, journal_id, command, body FROM settle.dead_letters WHERE id = $1 RETURNING token)
		UPDATE settle.dead_letters SET status = 'redriving', redrive = token FROM action WHERE id = $1 RETURNING token::text`, letter)[0]
	w.Send("list.add.a", "", wire.HeaderRedrive, token)
	w.Send("list.add.a", "", wire.HeaderRedrive, token) // the relay delivers at least once
	return token
}

func TestAggregateThatStopsAtADeadLetterLetsNothingOvertakeIt(t *testing.T) {
	w := newWorld(t)
	g := newGate(t)
	w.add("a", "refused", "1", "broken", "2", "3")
	w.add("b", "B1")
	w.start(running(lists(func(_ *handlers.Context, _ list, item string) error {
		switch {
		case item == "refused":
			return errors.Rejected("no")
		case item == "broken" && !g.isOpen():
			return errors.Invalid("broken")
		}
		return nil
	}).StopAtDeadLetter()))
	w.Drain()
	w.Ask("list.add.a", itemBody("4"))
	w.wantLetters("rejected×1", "invalid×1", "lock_poisoned×1", "lock_poisoned×1", "lock_poisoned×1")
	w.awaitItems("b", "B1")

	g.open()
	stale := w.redrive(4) // out of turn
	w.Drain()
	w.awaitItems("a", "1")
	w.redrive(2)
	w.redrive(3)
	w.Send("list.add.a", "", wire.HeaderRedrive, stale)
	w.redrive(4)
	w.Drain()
	w.Exec(`UPDATE settle.dead_letters SET status = 'discarded' WHERE id = 5`)
	w.add("a", "5")
	w.awaitItems("a", "1", "broken", "2", "3", "5")
	equal(t, "statuses", testenv.Query[string](w.Env, `SELECT status FROM settle.dead_letters ORDER BY id`), "open", "resolved", "resolved", "resolved", "discarded")
}

const childNamespace = "RUNNER_TEST_CHILD"

// runChild is a replica whose handler exits on one item.
func runChild() {
	ctx := context.Background()
	go func() { // it ends with its parent
		_, _ = os.Stdin.Read(make([]byte, 1))
		os.Exit(0)
	}()
	err := must.Get(consumer.New(consumer.Config{
		Namespace: wire.Namespace(os.Getenv(childNamespace)), LeaseTTL: time.Second, HandlerTimeout: 3 * time.Second, MaxAttempts: 1,
		Pool: must.Get(postgres.Open(ctx, os.Args[1], "child")), NATS: must.Get(broker.Connect(os.Args[2], "child")),
		Registry: must.Get(engine.NewRegistry(lists(func(ctx *handlers.Context, _ list, item string) error {
			if item == "slow" {
				<-ctx.Done()
			}
			if item == "kill" {
				os.Exit(3)
			}
			return nil
		}))),
	})).Run(ctx)
	panic(err)
}

func TestHandlerThatKillsTheProcessEndsAsCrashed(t *testing.T) {
	w := newWorld(t)
	w.add("s", "slow")
	w.add("b", numbers(20)...)
	kill := func() { w.Send("list.add.a", itemBody("kill"), wire.HeaderCommandID, "kill") }
	w.add("a", "before")
	kill()
	w.add("a", "after")
	w.add("c", numbers(20)...)
	var child *exec.Cmd
	var died chan error
	startChild := func() {
		child, died = exec.CommandContext(t.Context(), os.Args[0], w.DatabaseURL, w.NATSURL), make(chan error, 1)
		child.Env = append(os.Environ(), childNamespace+"="+string(w.Namespace))
		must.Get(child.StdinPipe())
		require.NoError(t, child.Start())
		go func(child *exec.Cmd, died chan<- error) { died <- child.Wait() }(child, died)
	}
	survives := func() bool {
		testenv.Eventually(t, "a crash or an empty stream", func() bool { return len(died) > 0 || w.Backlog() == 0 })
		return len(died) == 0
	}
	deaths := 0
	for startChild(); !survives(); startChild() {
		deaths++
		require.LessOrEqual(t, deaths, 10, "the process keeps dying")
	}
	w.wantLetters("timeout×1", "crashed×1")
	w.awaitItems("a", "before", "after")
	w.awaitItems("b", numbers(20)...)
	w.awaitItems("c", numbers(20)...)
	testenv.Eventually(t, "suspicion to end", func() bool {
		return w.Count(`settle.leases WHERE unclean > 0`)+w.Count(`settle.start_markers`) == 0
	})

	// A resend gets the stored verdict without running, from this replica and from the next.
	for range 2 {
		for range 40 { // more batches than stay careful
			w.Ask("list.add.d", itemBody("harmless"))
		}
		kill()
		require.True(t, survives())
		require.NoError(t, child.Process.Kill())
		require.Error(t, <-died)
		startChild()
		w.add("d", "first")
		w.Drain()
	}
	w.wantLetters("timeout×1", "crashed×1")
}

// sendRaw sends a header block as a client that does not clean its values would.
func (w *world) sendRaw(tail, block, body string) {
	before := w.Backlog()
	server := must.Get(url.Parse(w.NATSURL))
	conn := must.Get(net.Dial("tcp", server.Host))
	defer conn.Close()
	password, _ := server.User.Password()
	must.Get(fmt.Fprintf(conn, "CONNECT {\"headers\":true,\"user\":%q,\"pass\":%q}\r\nHPUB %s.cmd.%s %d %d\r\n%s%s\r\n",
		server.User.Username(), password, w.Namespace, tail, len(block), len(block)+len(body), block, body))
	testenv.Eventually(w.t, "the command to be stored", func() bool { return w.Backlog() > before })
}

func TestHeadersThatCannotBeReadAreNotIgnored(t *testing.T) {
	w := newWorld(t)
	const block = "NATS/1.0\r\nSettle-Expected-Version: 99\r\nNote: line one\nline two\r\n\r\n"
	w.sendRaw("list.add.a", block, itemBody("guarded"))
	w.add("a", "next")
	w.start(running(lists(nil)))
	w.Drain()
	w.awaitItems("a", "next")
	w.wantLetters("invalid×1")
	equal(t, "headers", testenv.Query[string](w.Env, `SELECT convert_from(headers, 'UTF8') FROM settle.dead_letters`),
		"(masked)\r\nSettle-Expected-Version: 99\r\nNote: (masked)\r\n(masked)\r\n(masked)\r\n")
}
