package consumer_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

func summary(v wire.Verdict) string {
	text := fmt.Sprintf("%s v%d", v.Outcome, v.Version)
	for _, e := range v.Events {
		text += fmt.Sprintf(" %s/%s@%d", e.AggregateID, e.Type, e.Version)
	}
	if v.Error != nil {
		text += " " + string(v.Error.Code)
	}
	if v.Duplicate {
		text += " again"
	}
	return text
}

func TestVerdicts(t *testing.T) {
	w := newWorld(t, testenv.Partitions(4))
	w.start(setup{})
	const id = wire.HeaderCommandID
	for _, c := range []struct {
		tail, body string
		headers    []string
		want       string
	}{
		{"account.open.a", `{"owner":"A"}`, nil, "applied v1 a/opened@1"},
		{"account.open.b", `{"owner":"B"}`, nil, "applied v1 b/opened@1"},
		{"account.deposit.a", `{"amount":100}`, []string{id, "d"}, "applied v2 a/deposited@2"},
		{"account.deposit.a", "\ufeff{ \"AMOUNT\": 1e2 }\r\n", []string{"settle-command-id", "d"}, "applied v2 a/deposited@2 again"},
		{"account.deposit.b", `{"amount":1}`, []string{id, "d"}, "applied v2 b/deposited@2"},
		{"account.deposit.a", `{"amount":101}`, []string{id, "d"}, "dead_lettered v0 id_conflict"},
		{"account.deposit.a", `{"amount": 101}`, []string{id, "d"}, "dead_lettered v0 id_conflict again"},
		{"account.withdraw.a", `{"amount":100}`, []string{id, "d"}, "dead_lettered v0 id_conflict"},
		{"account.transfer.a", `{"to":"b","amount":30}`, []string{id, "t"}, "applied v3 a/withdrawn@3 b/deposited@3"},
		{"account.transfer.a", `{"to":"b","amount":30}`, []string{id, "t"}, "applied v3 a/withdrawn@3 b/deposited@3 again"},
		{"account.withdraw.a", `{"amount":71}`, []string{id, "w"}, "rejected v3 rejected"},
		{"account.deposit.a", `{"amount":1}`, []string{wire.HeaderExpectedVersion, "3"}, "applied v4 a/deposited@4"},
		{"account.withdraw.a", `{"amount":71}`, []string{id, "w"}, "rejected v3 rejected again"},
		{"account.deposit.a", `{"amount":1}`, []string{wire.HeaderExpectedVersion, "3"}, "dead_lettered v4 version_mismatch"},
		{"account.deposit.a", `{"amount":2}`, []string{"ce-source", "/s", "ce-id", "1"}, "applied v5 a/deposited@5"},
		{"account.deposit.a", `{"amount":2}`, []string{"Ce-Source", "/s", "Ce-Id", "1"}, "applied v5 a/deposited@5 again"},
		{"account.deposit.a", `{"amount":`, nil, "dead_lettered v0 malformed"},
		{"account.depsit.a", `{}`, nil, "dead_lettered v0 unknown_command"},
	} {
		if got := summary(w.Ask(c.tail, c.body, c.headers...)); got != c.want {
			t.Errorf("%s %s: got %q, want %q", c.tail, c.body, got, c.want)
		}
	}
	w.Drain()
	w.wantLetters("id_conflict×1", "id_conflict×1", "rejected×1", "version_mismatch×1", "malformed×1", "unknown_command×1")
	equal(t, "balances", []int64{w.balance("a"), w.balance("b")}, 73, 31)
}

func TestRecordedRejectionIsNoDeadLetter(t *testing.T) {
	w := newWorld(t)
	w.start(setup{Config: consumer.Config{RecordRejections: true}})
	w.Send("account.open.a", `{"owner":"A"}`)
	equal(t, "verdict", []string{summary(w.Ask("account.withdraw.a", `{"amount":1}`))}, "rejected v1 rejected")
	w.Drain()
	w.wantLetters()
}

func TestVerdictGoesOnlyToAnInbox(t *testing.T) {
	w := newWorld(t)
	w.start(running(lists(nil)))
	elsewhere := string(w.Namespace) + ".elsewhere"
	sub := must.Get(w.NATS.SubscribeSync(elsewhere))
	w.Send("list.add.a", itemBody("1"), wire.HeaderReplyTo, elsewhere)
	w.Ask("list.add.a", itemBody("2"))
	if n, _, _ := sub.Pending(); n != 0 {
		t.Fatal("a verdict was sent outside the inbox prefix")
	}
}

func TestRetriesAreNakedWithGrowingDelaysThenDeadLettered(t *testing.T) {
	w := newWorld(t)
	naks := must.Get(w.NATS.SubscribeSync("$JS.ACK." + w.Namespace.CommandStream() + ".>"))
	w.start(setup{Config: consumer.Config{MaxAttempts: 5, BackoffInitial: 10 * time.Millisecond}})
	w.Send("account.deposit.nobody", `{"amount":1}`)
	var previous int64
	for range 4 {
		var delay int64
		data := string(must.Get(naks.NextMsg(testenv.Patience)).Data)
		if _, err := fmt.Sscanf(data, `-NAK {"delay":%d}`, &delay); err != nil || delay <= previous {
			t.Fatalf("got %q after a delay of %d", data, previous)
		}
		previous = delay
	}
	w.Drain()
	w.wantLetters("not_found×5")
	equal(t, "attempts made early", testenv.Query[int](w.Env, `
		SELECT b.n FROM settle.journal a JOIN settle.journal b ON b.n = a.n + 1
		WHERE b.decided_at < date_trunc('milliseconds', (a.detail->>'due_at')::timestamptz)`))
}

func TestApplicationChoosesBetweenRetryAndDeadLetter(t *testing.T) {
	w := newWorld(t)
	s := running(lists(func(_ *handlers.Context, _ list, item string) error { return errors.New(item) }))
	s.MaxAttempts = 4
	s.Retry = func(err error, _ int, _ time.Duration) (time.Duration, bool) { return 0, err.Error() == "for ever" }
	w.start(s)
	w.add("a", "for ever", "never")
	w.Drain()
	w.wantLetters("other×4", "other×1")
}

func TestWaitingSpendsNoAttempt(t *testing.T) {
	w := newWorld(t)
	var calls atomic.Int32
	s := running(lists(func(*handlers.Context, list, string) error {
		if calls.Add(1) <= 5 {
			return errors.Unavailable("not yet")
		}
		return nil
	}))
	s.MaxAttempts = 1
	w.start(s)
	w.add("a", "1", "2")
	w.awaitItems("a", "1", "2")
	w.wantNoAttemptSpent()
}

func TestOtherSpellingsOfAnIDReachOneAggregate(t *testing.T) {
	w := newWorld(t, testenv.Partitions(4))
	start.Relay(w.Env)
	w.start(running(lists(nil)))
	spellings := []string{"bob@example.com", "bob%40example.com", "bob%40example%2ecom", "bob@example%2Ecom"}
	for i := range 5 {
		for s, spelling := range spellings {
			w.add(spelling, fmt.Sprint(s, "-", i))
		}
	}
	w.AwaitRows(20, `settle.events WHERE stream = 'list/bob@example.com'`)
	next := map[byte]byte{}
	for _, item := range w.items("bob@example.com") {
		if item[2]-'0' != next[item[0]] {
			t.Fatalf("out of order: %v", w.items("bob@example.com"))
		}
		next[item[0]]++
	}
	equal(t, "verdict", []string{summary(w.Ask("list.add.bob@example.com", `{`))}, "dead_lettered v0 malformed")
	equal(t, "subject", testenv.Query[string](w.Env, `SELECT convert_from(subject, 'UTF8') FROM settle.dead_letters`),
		string(w.Namespace)+".cmd.list.add.bob@example.com")
}

func TestJournalKeepsWhatTheHandlerSaw(t *testing.T) {
	w := newWorld(t)
	rate := handlers.NewLookup("rate", func(_ context.Context, pair string) (string, error) { return "<" + pair + ">", nil })
	var (
		mu   sync.Mutex
		seen time.Time
	)
	s := running(handlers.AllowHeaders("X-User"), lists(func(ctx *handlers.Context, _ list, _ string) error {
		mu.Lock()
		defer mu.Unlock()
		seen = ctx.Now()
		_, _ = handlers.Load[list](ctx, "list", "absent")
		_, err := rate.Get(ctx, "EUR")
		return err
	}))
	s.Build = "b1"
	w.start(s)
	const body = "{\"item\": \"\\u0000\"}\r\n"
	w.Ask("list.add.a", body, "x-user", "u", "X-Secret", "s", wire.HeaderCorrelationID, "c")

	e := must.Get(journal.Scan(w.Pool.QueryRow(t.Context(), w.Schema.SQL(`SELECT `+journal.Columns+` FROM settle.journal j`))))
	mu.Lock()
	defer mu.Unlock()
	got := fmt.Sprintf("%q %v %v %s=%s %s %v", e.Body, e.Headers, e.Reads(), e.Lookups[0].Name, e.Lookups[0].Value, e.Build, e.Time.Equal(seen))
	got = strings.NewReplacer(`\u003c`, "<", `\u003e`, ">").Replace(got)
	equal(t, "entry", []string{got},
		fmt.Sprintf(`%q map[Settle-Correlation-Id:c X-User:u] [{list/a 0 1} {list/absent 0 0}] rate="<EUR>" b1 true`, body))
	equal(t, "digest", e.InputDigest(), e.Digest...)
	e.Body = append(e.Body, ' ')
	if string(e.InputDigest()) == string(e.Digest) {
		t.Error("the digest does not cover the body")
	}
}

func TestColdAggregateLoadsFromItsSnapshot(t *testing.T) {
	w := newWorld(t)
	var count atomic.Int64
	s := running(lists(func(_ *handlers.Context, l list, _ string) error { count.Store(int64(l.Count)); return nil }))
	first := w.start(s)
	w.sendMany(1300, func(i int) (string, string) { return "list.add.a", itemBody(fmt.Sprint(i)) })
	w.Drain()
	equal(t, "stop", []error{first.Stop()}, nil)

	// Only a load that skips the first event can succeed now.
	w.Exec(`UPDATE settle.events SET data = '[]' WHERE version = 1`)
	second := w.start(s)
	equal(t, "verdict", []string{summary(w.Ask("list.add.a", itemBody("x")))}, "applied v1301 a/added@1301")
	equal(t, "state", []int64{count.Load()}, 1300)
	equal(t, "stop", []error{second.Stop()}, nil)

	// A snapshot that cannot be read gives way to the events, over several pages.
	w.Exec(`UPDATE settle.events SET data = '{"item":"0"}' WHERE version = 1`)
	w.Exec(`UPDATE settle.snapshots SET state = 'junk'`)
	w.start(s)
	equal(t, "verdict", []string{summary(w.Ask("list.add.a", itemBody("y")))}, "applied v1302 a/added@1302")
	equal(t, "state", []int64{count.Load()}, 1301)
	equal(t, "snapshot", testenv.Query[int](w.Env, `SELECT version FROM settle.snapshots`), 1302)
}

func TestRedriveIsADuplicateOnlyOfWhatWasApplied(t *testing.T) {
	w := newWorld(t)
	w.start(running(lists(nil)))
	w.Ask("list.add.a", `{"item":1}`, wire.HeaderCommandID, "x")
	// As if another letter's redrive had applied an edited body under this id.
	w.Exec(`
		INSERT INTO settle.journal (decided_at, n, attempt, appended, handled, stream, command_id, command, outcome, build, digest, body)
		SELECT now(), 2, 1, 0, true, stream, command_id, command, 'applied', build, digest, '{"item":"2"}' FROM settle.journal`)
	w.redrive(1)
	w.Drain()
	equal(t, "letter", testenv.Query[string](w.Env, `SELECT status || ' ' || code FROM settle.dead_letters`), "open id_conflict")
}

func TestWakeUpSaysWhetherMoreThanEventsAwaitTheRelay(t *testing.T) {
	w := newWorld(t)
	wakeUps := must.Get(w.NATS.SubscribeSync(outgoing.WakeSubject(w.Namespace)))
	next := func() []string { return []string{string(must.Get(wakeUps.NextMsg(testenv.Patience)).Data)} }
	w.start(setup{parts: []handlers.Part{lists(nil)}})
	w.add("a", "A1")
	equal(t, "wake-up after an event", next(), "events")
	w.Exec(`DELETE FROM settle.event_outbox; INSERT INTO settle.placing_permits VALUES ('infinity', 0)`)
	w.add("a", "A2")
	equal(t, "wake-up after an event that has its position", next(), "events 1")
	w.Send("list.add.a", "not JSON")
	equal(t, "wake-up after a dead letter", next(), "")
}
