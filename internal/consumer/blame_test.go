package consumer_test

import (
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/testenv"
)

// failInserts makes the next inserts of the item "x" run a statement that fails.
// A sequence counts them, since it is not rolled back.
func (w *world) failInserts(times int, statement string) {
	w.Exec(fmt.Sprintf(`
		CREATE SEQUENCE settle.failures;
		CREATE FUNCTION settle.fail() RETURNS trigger LANGUAGE plpgsql AS $$
		BEGIN IF nextval('settle.failures') <= %d THEN %s; END IF; RETURN new; END $$;
		CREATE TRIGGER fail BEFORE INSERT ON settle.events FOR EACH ROW WHEN (new.data->>'item' = 'x') EXECUTE FUNCTION settle.fail()`,
		times, statement))
}

func TestPassingDatabaseErrorIsNotTheCommandsFault(t *testing.T) {
	for _, state := range []string{"XX000", "26000", "57P04", "58P01", "55000", "22012", "ZZ999"} {
		t.Run(state, func(t *testing.T) {
			w := newWorld(t)
			w.failInserts(1, fmt.Sprintf(`RAISE SQLSTATE '%s'`, state))
			w.start(fragile(lists(nil)))
			equal(t, "verdict", []string{w.Ask("list.add.a", itemBody("x")).Outcome}, "applied")
			w.wantNoAttemptSpent()
		})
	}
}

func TestFatalAndSystemErrorsAreNeverTheCommandsFault(t *testing.T) {
	for name, statement := range map[string]string{
		"FATAL":    `PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(10)`,
		"class 58": `RAISE SQLSTATE '58P01'`,
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.failInserts(7, statement)
			w.start(fragile(lists(nil)))
			equal(t, "verdict", []string{w.Ask("list.add.a", itemBody("x")).Outcome}, "applied")
			w.wantNoAttemptSpent()
		})
	}
}

func TestCommandThatAlwaysMeetsAFatalErrorHoldsUpOnlyItsOwnAggregate(t *testing.T) {
	w := newWorld(t)
	w.failInserts(1<<30, `PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(10)`)
	w.add("a", "x", "after")
	w.add("b", "B1")
	log := &logBuffer{}
	s := fragile(lists(nil))
	s.Logger = log.logger()
	w.start(s)
	w.awaitItems("b", "B1")
	log.await(t, "a command waits")
	w.Exec(`DROP TRIGGER fail ON settle.events`)
	w.awaitItems("a", "x", "after")
	w.wantNoAttemptSpent()
}

// A logBuffer keeps a replica's warnings.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(line)
}

func (b *logBuffer) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(b, &slog.HandlerOptions{Level: slog.LevelWarn}))
}

func (b *logBuffer) await(t *testing.T, text string) {
	t.Helper()
	testenv.Eventually(t, "the log to say "+text, func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return strings.Contains(b.text.String(), text)
	})
}

func TestRetryFuncThatMisbehavesAddsNoAttempt(t *testing.T) {
	for _, how := range []string{"is slow", "hangs", "panics"} {
		t.Run(how, func(t *testing.T) {
			w := newWorld(t)
			var runs atomic.Int32
			var current atomic.Pointer[replica]
			never, log := newGate(t), &logBuffer{}
			s := running(lists(func(*handlers.Context, list, string) error {
				runs.Add(1)
				return errors.New("not now")
			}))
			s.MaxAttempts, s.HandlerTimeout, s.Logger = 3, 2*time.Second, log.logger()
			s.Retry = func(_ error, _ int, proposed time.Duration) (time.Duration, bool) {
				switch how {
				case "is slow":
					testenv.Eventually(t, "its batch to go on without it", func() bool {
						return runs.Load() > 3 || current.Load().metric("settle_slow_handlers") > 0
					})
				case "hangs":
					never.wait()
				default:
					panic("no opinion")
				}
				return proposed, true
			}
			current.Store(w.start(s))
			w.add("a", "x")
			testenv.Eventually(t, "a verdict, or too many runs", func() bool { return runs.Load() > 3 || w.Backlog() == 0 })
			require.EqualValues(t, 3, runs.Load())
			w.wantLetters("other×3")
			if how != "is slow" {
				log.await(t, "the retry function failed")
			}
		})
	}
}
