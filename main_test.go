package settle_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
)

// asProgram, in the environment, makes the test binary a user's program with
// that namespace.
const asProgram = "TEST_PROGRAM_NAMESPACE"

func TestMain(m *testing.M) {
	if namespace := os.Getenv(asProgram); namespace != "" {
		settle.Main(jobs(), settle.WithNamespace(namespace), settle.WithBuild("from-code"), settle.WithRetry(thrice))
	}
	testenv.Main(m)
}

// jobs has one command, which always fails in a retryable way.
func jobs() *settle.App {
	type none struct{}
	job := handlers.NewAggregate[none]("job")
	handlers.On[none, none](job, "done", nil)
	handlers.Create(job, "do", func(*handlers.Context, none, none) (handlers.Events, error) { return nil, errors.New("busy") })
	return settle.NewApp(job)
}

// thrice allows three attempts with no delay, if it is told what the tests expect.
func thrice(failed settle.FailedAttempt) (time.Duration, bool) {
	return 0, failed.Number < 3 && failed.Err.Error() == "busy" && failed.Delay > time.Minute
}

// wantThreeAttempts sends a command to jobs, which must wait an hour between
// attempts unless thrice is asked.
func wantThreeAttempts(t *testing.T, env *testenv.Env, build string) {
	t.Helper()
	if verdict, err := newClient(t, env).Send(t.Context(), client.Command{Aggregate: "job", Name: "do", AggregateID: "1"}); verdict.Outcome != client.DeadLettered {
		t.Fatalf("got %q: %v", verdict.Outcome, err)
	}
	got := column(t, env, `SELECT outcome || ' by ' || build FROM settle.journal ORDER BY n`)
	if want := []string{"retry by " + build, "retry by " + build, "dead_lettered by " + build}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func newClient(t *testing.T, env *testenv.Env) *client.Client {
	t.Helper()
	sender, err := client.New(env.NATS, client.Options{Namespace: string(env.Namespace), VerdictTimeout: testenv.Patience})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(sender.Close)
	return sender
}

func column(t *testing.T, env *testenv.Env, sql string) []string {
	t.Helper()
	rows, _ := env.Pool.Query(t.Context(), postgres.Schema(env.Namespace).SQL(sql))
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		t.Fatal(err)
	}
	return values
}

func startProgram(t *testing.T, env *testenv.Env, namespace string, args ...string) {
	t.Helper()
	args = append(args, "--ops-addr=127.0.0.1:0", "--admin-addr=off", "--backoff-initial=1h", "--backoff-max=1h")
	program := exec.CommandContext(t.Context(), os.Args[0], args...)
	program.Env = []string{asProgram + "=" + namespace, "DATABASE_URL=" + env.DatabaseURL, "NATS_URL=" + env.NATSURL}
	program.Stderr, program.WaitDelay = t.Output(), testenv.Patience
	program.Cancel = func() error { return program.Process.Signal(syscall.SIGTERM) }
	if err := program.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := program.Wait(); !errors.Is(err, context.Canceled) {
			t.Errorf("the program ended with %v", err)
		}
	})
}

func TestMainFollowsItsOptions(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	startProgram(t, env, string(env.Namespace))
	wantThreeAttempts(t, env, "from-code")
}

func TestFlagsOverrideMainsOptions(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	startProgram(t, env, "elsewhere", fmt.Sprint("--namespace=", env.Namespace), "--build=from-flag")
	wantThreeAttempts(t, env, "from-flag")
}

func TestAppsNest(t *testing.T) {
	t.Parallel()
	if err := settle.NewApp(jobs(), handlers.AllowHeaders("Role")).Check(); err != nil {
		t.Error(err)
	}
	for want, app := range map[string]*settle.App{
		`"job" is declared twice`: settle.NewApp(jobs(), jobs()),
		"part 2":                  settle.NewApp(jobs(), nil),
		"is nil":                  nil,
	} {
		if err := app.Check(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
