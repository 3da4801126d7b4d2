package retention

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const month = timespec.Age(30 * day)

type rig struct {
	*testenv.Env
	t *testing.T
}

func newRig(t *testing.T) *rig { return &rig{testenv.New(t), t} }

func (r *rig) list(query string) string {
	r.t.Helper()
	values := testenv.Query[string](r.Env, query)
	slices.Sort(values)
	return strings.Join(values, " ")
}

// decide adds a decision to each of the commands "stream:id", some days ago.
func (r *rig) decide(daysAgo int, outcome journal.Outcome, commands ...string) {
	r.t.Helper()
	r.Exec(`
		INSERT INTO settle.journal (stream, command_id, n, decided_at, outcome, attempt, appended, handled, command, build, digest, body)
		SELECT s, id, 1 + (SELECT count(*) FROM settle.journal WHERE stream = s AND command_id = id),
		       now() - make_interval(days => $2), $3, 1, 0, true, 'c', 'v1', '', convert_to(repeat('x', 200), 'UTF8')
		FROM unnest($1::text[]) AS c, split_part(c, ':', 1) AS s, split_part(c, ':', 2) AS id`, commands, daysAgo, string(outcome))
}

// letter adds a dead letter, which if it is closed was closed some days ago.
func (r *rig) letter(status string, daysAgo int, stream, journalID, givenID string) {
	r.t.Helper()
	r.Exec(`
		INSERT INTO settle.dead_letters (status, redrive, closed_at, stream, journal_id, command_id,
		                                 subject, headers, body, n, command, code, class, stage, message, attempts, failed_at)
		VALUES ($1::text, CASE WHEN $1 = 'redriving' THEN gen_random_uuid() END,
		        CASE WHEN $1 IN ('resolved', 'discarded') THEN now() - make_interval(days => $2) END, $3, $4, $5,
		        '', '', '', 1, 'c', 'other', 'retryable', 'execution', '', 1, now() - interval '400 days')`,
		status, daysAgo, stream, journalID, givenID)
}

// redrove records that the latest letter was sent from one aggregate to another.
func (r *rig) redrove(from, to string) {
	r.Exec(`
		INSERT INTO settle.dead_letter_actions (token, dead_letter, action, actor, from_stream, from_journal_id, stream, journal_id, command, body)
		SELECT gen_random_uuid(), id, 'redrive', 'test', $1, journal_id, $2, journal_id, 'c', '' FROM settle.dead_letters ORDER BY id DESC LIMIT 1`, from, to)
}

func (r *rig) pruner(policy Policy) Pruner {
	return Pruner{Pool: r.Pool, JetStream: r.JS, Namespace: r.Namespace, Policy: policy}
}

// prune checks that a dry run changes nothing, and foretells what the real one does.
func (r *rig) prune(p Pruner, want Report) {
	r.t.Helper()
	const everything = `SELECT concat(count(*), '/', count(body), '/', (SELECT count(*) FROM settle.dead_letters)) FROM settle.journal`
	for _, p.DryRun = range []bool{true, false} {
		before := r.list(everything)
		got, err := p.Prune(r.t.Context())
		r.Check(err)
		want.AsOf, want.DryRun = got.AsOf, p.DryRun
		if got != want || p.DryRun && r.list(everything) != before {
			r.t.Fatalf("got %+v, want %+v; rows went from %s to %s", got, want, before, r.list(everything))
		}
	}
}

func numbered(prefix string, count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprint(prefix, i))
	}
	return names
}

func TestWhatIsKept(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		policy Policy
		want   Report
	}{
		"deleting": {Policy{Journal: month}, Report{Commands: 5, Decisions: 6}},
		"erasing":  {Policy{Bodies: month}, Report{Bodies: 6}},
		"both":     {Policy{Journal: 2 * month, Bodies: month}, Report{Commands: 4, Decisions: 4, Bodies: 2}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.decide(100, journal.Applied, "a:old", "a:clashed", "other:open")
			r.decide(100, journal.Retry, "a:retrying", "a:retried", "a:lately")
			r.decide(100, journal.DeadLettered, "a:open", "a:redriving", "a:conflict", "a:discarded", "a:moved", "b:moved", "a:moving")
			r.decide(100, journal.Rejected, "a:recorded", "a:again")
			r.decide(90, journal.Retry, "a:again")
			r.decide(40, journal.Applied, "a:retried")
			r.decide(1, journal.Applied, "a:lately", "a:young")
			r.letter("open", 0, "a", "open", "open")
			r.letter("redriving", 0, "a", "redriving", "redriving")
			r.letter("open", 0, "a", "conflict", "clashed")
			r.letter("discarded", 99, "a", "discarded", "discarded")
			r.letter("open", 0, "b", "moved", "moved")
			r.redrove("a", "b")
			r.letter("redriving", 0, "a", "moving", "moving")
			r.redrove("a", "b")

			r.prune(r.pruner(c.policy), c.want)
			const kept = "a:again a:again a:clashed a:conflict a:lately a:lately a:moved a:moving a:open a:redriving a:retrying a:young b:moved"
			if got := r.list(`SELECT stream || ':' || command_id FROM settle.journal WHERE body IS NOT NULL`); got != kept {
				t.Errorf("kept %s\nwant %s", got, kept)
			}
			r.prune(r.pruner(c.policy), Report{})
		})
	}
}

func TestOnlyLongClosedLettersGo(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for _, status := range []string{"open", "redriving", "resolved", "discarded"} {
		r.letter(status, 1, "a", "young", "")
		r.letter(status, 31, "a", "old", "")
		r.redrove("a", "a")
	}
	r.Exec(`INSERT INTO settle.dead_letters (status, closed_at, stream, journal_id, command_id, subject, headers, body, n, command, code, class, stage, message, attempts, failed_at)
		SELECT status, closed_at, stream, journal_id, command_id, subject, headers, body, n, command, code, class, stage, message, attempts, failed_at
		FROM settle.dead_letters, generate_series(1, 1200) WHERE status = 'resolved' AND journal_id = 'old'`)
	r.decide(100, journal.Applied, "a:any")
	r.prune(r.pruner(Policy{DeadLetters: month}), Report{DeadLetters: 1202})
	const kept = "discarded:young open:old open:young redriving:old redriving:young resolved:young"
	if got := r.list(`SELECT status || ':' || journal_id FROM settle.dead_letters`); got != kept {
		t.Errorf("kept %s", got)
	}
	if got := r.list(`SELECT concat(count(*), ' ', (SELECT count(*) FROM settle.journal)) FROM settle.dead_letter_actions`); got != "2 1" {
		t.Errorf("actions and decisions left: %s", got)
	}
}

func TestBatchesAreSmallAndTakeWholeCommands(t *testing.T) {
	t.Parallel()
	const commands = 3000
	r := newRig(t)
	r.decide(100, journal.Retry, numbered("a:", commands)...)
	r.decide(99, journal.Applied, numbered("a:", commands)...)

	config, err := pgxpool.ParseConfig(r.DatabaseURL)
	r.Check(err)
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec // as behind a pooler
	p := r.pruner(Policy{Journal: month, DeadLetters: month})
	p.Pool, err = pgxpool.NewWithConfig(t.Context(), config)
	r.Check(err)
	defer p.Pool.Close()

	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	left := commands
	p.Step = func() {
		var now, halves int
		r.Check(r.Pool.QueryRow(t.Context(), r.Schema.SQL(`
			SELECT count(*), count(*) FILTER (WHERE n <> 2) FROM (SELECT count(*) AS n FROM settle.journal GROUP BY command_id) c`)).Scan(&now, &halves))
		if halves > 0 || left-now > 1000 {
			t.Errorf("a batch took %d commands, and left %d in part", left-now, halves)
		}
		left = now
		if left < commands/2 {
			interrupt()
		}
	}
	if report, err := p.Prune(ctx); !errors.Is(err, context.Canceled) || left == 0 || report.Commands != int64(commands-left) {
		t.Fatalf("with %d left: %+v, %v", left, report, err)
	}

	p.Step = nil
	var (
		rivals  sync.WaitGroup
		deleted atomic.Int64
	)
	for range 2 {
		rivals.Go(func() {
			report, err := p.Prune(t.Context())
			deleted.Add(report.Decisions)
			if err != nil {
				t.Error(err)
			}
		})
	}
	rivals.Wait()
	if deleted.Load() != int64(2*left) {
		t.Errorf("two pruners deleted %d of %d decisions", deleted.Load(), 2*left)
	}
}

// waitingSince is a JetStream whose oldest command looks older than a test can wait for.
type waitingSince struct {
	jetstream.JetStream
	earlier time.Duration
}

func (w waitingSince) Stream(ctx context.Context, name string) (jetstream.Stream, error) {
	stream, err := w.JetStream.Stream(ctx, name)
	if err == nil {
		state := &stream.CachedInfo().State
		state.FirstTime = state.FirstTime.Add(-w.earlier)
	}
	return stream, err
}

func TestMessagesOnTheirWayHoldPruningBack(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.decide(100, journal.Applied, "a:1")
	r.decide(60, journal.Applied, "a:2")
	r.decide(40, journal.Applied, "a:3")
	p := r.pruner(Policy{Journal: month})
	p.JetStream = waitingSince{r.JS, 20 * day}
	stream, err := r.JS.Stream(t.Context(), r.Namespace.CommandStream())
	r.Check(err)
	r.Exec(`SELECT settle.enqueue('topic', ''); UPDATE settle.outbox SET created_at = now() - interval '40 days'`)
	r.Exec(`
		INSERT INTO settle.events (stream, version, recorded_at, id, schema_version, type, data)
		VALUES ('a', 1, now() - interval '80 days', gen_random_uuid(), 1, 'e', '{}');
		INSERT INTO settle.event_log VALUES (1, '{a}', '{1}');
		INSERT INTO settle.subscriptions (name, kind, fingerprint, origin, position)
		VALUES ('mail', 'reaction', '', 0, 0), ('retired', 'reaction', '', 0, 0), ('totals', 'inline', '', 0, NULL)`)
	p.Subscriptions = []string{"mail", "totals"}

	r.prune(p, Report{HeldBy: "the next event for mail"})
	r.Exec(`UPDATE settle.subscriptions SET position = 1 WHERE name = 'mail'`)
	r.prune(p, Report{Commands: 1, Decisions: 1, HeldBy: "the oldest message in the outbox"})
	r.Exec(`DELETE FROM settle.outbox`)
	_, err = r.JS.Publish(t.Context(), r.Namespace.CommandSubject("a", "c", "3"), nil)
	r.Check(err)
	p.Waiting = func(time.Duration) { r.Check(stream.Purge(t.Context())) }
	r.prune(p, Report{Commands: 1, Decisions: 1, HeldBy: "the oldest command that still waits in NATS"})
	r.prune(p, Report{Commands: 1, Decisions: 1})

	r.Check(r.JS.DeleteStream(t.Context(), r.Namespace.CommandStream()))
	if _, err := p.Prune(t.Context()); err == nil {
		t.Error("it pruned without knowing what is waiting")
	}
}

func TestWhatPruningCosts(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	ctx := t.Context()
	start.Consumer(r.Env, consumer.Config{})
	sender, err := client.New(r.NATS, client.Options{Namespace: string(r.Namespace)})
	r.Check(err)
	defer sender.Close()
	send := func(name, body string) client.Verdict {
		v, _ := sender.Send(ctx, client.Command{Aggregate: ledger.Name, AggregateID: "a", Name: name, ID: name, Body: []byte(body)})
		return v
	}
	send("open", `{"owner":"A"}`)
	send("deposit", `{"amount":1}`)
	r.Exec(`UPDATE settle.journal SET decided_at = now() - interval '40 days'`)
	digests := func() (all string) {
		rows, _ := r.Pool.Query(ctx, r.Schema.SQL(`SELECT `+journal.Columns+` FROM settle.journal j ORDER BY seq`))
		entries, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (journal.Entry, error) { return journal.Scan(row) })
		r.Check(err)
		return fmt.Sprintf("%x %x", entries[0].InputDigest(), entries[1].InputDigest())
	}

	before := digests()
	r.prune(r.pruner(Policy{Bodies: month}), Report{Bodies: 2})
	if after := digests(); after != before {
		t.Errorf("erasing changed the digests from %s to %s", before, after)
	}
	if v := send("deposit", `{"amount":1}`); !v.Duplicate || v.Version != 2 {
		t.Errorf("the same bytes, after erasing: %+v", v)
	}
	if v := send("deposit", `{"amount": 1}`); errors.CodeOf(v.Err()) != errors.CodeIDConflict {
		t.Errorf("another spelling, after erasing: %+v", v)
	}

	r.prune(r.pruner(Policy{Journal: month}), Report{Commands: 1, Decisions: 1}) // the conflict keeps the deposit
	r.Exec(`UPDATE settle.dead_letters SET status = 'discarded', closed_at = now()`)
	r.prune(r.pruner(Policy{Journal: month}), Report{Commands: 1, Decisions: 1})
	if v := send("deposit", `{"amount":1}`); v.Duplicate || v.Version != 3 {
		t.Errorf("the same bytes, after deleting: %+v", v)
	}
	if got := r.list(`SELECT type FROM settle.events`); got != "deposited deposited opened" {
		t.Errorf("events: %s", got)
	}
}

func TestOneReplicaPrunesAndAnotherTakesOver(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	start := func() (passes *atomic.Int64, stop func()) {
		passes = new(atomic.Int64)
		p := r.pruner(Policy{Journal: month})
		p.Begin = func(string, int) { passes.Add(1) }
		s, err := NewService(p, "v1", r.Logger, nil)
		r.Check(err)
		s.every = 10 * time.Millisecond
		ctx, cancel := context.WithCancel(t.Context())
		done := make(chan error, 1)
		go func() { done <- s.Run(ctx) }()
		stop = sync.OnceFunc(func() { cancel(); r.Check(<-done) })
		t.Cleanup(stop)
		return passes, stop
	}
	empty := func() bool { return r.list(`SELECT command_id FROM settle.journal`) == "" }

	// This one falls due only after the first pass.
	r.decide(30, journal.Retry, "a:1")
	r.Exec(`UPDATE settle.journal SET outcome = 'applied', decided_at = now() - interval '720 hours' + interval '3 seconds'`)
	first, stopFirst := start()
	testenv.Eventually(t, "the first replica to prune", empty)

	second, _ := start()
	testenv.Eventually(t, "both to be members", func() bool { return r.list(`SELECT role FROM settle.members`) == Role+" "+Role })
	var firstWas, secondWas int64
	testenv.Eventually(t, "one of them to make many passes alone", func() bool {
		if first.Load() != firstWas && second.Load() != secondWas {
			firstWas, secondWas = first.Load(), second.Load()
		}
		return first.Load()-firstWas+second.Load()-secondWas > 100
	})

	stopFirst()
	secondWas = second.Load()
	testenv.Eventually(t, "the other to prune", func() bool { return second.Load() > secondWas })
}
