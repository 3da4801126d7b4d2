package deadletter

import (
	"testing"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
)

func TestDryRunChainsClaimsAndTakesNone(t *testing.T) {
	r := newIdleRig(t)
	users := handlers.NewAggregate[notes]("user")
	handlers.CreateOrHandle(users, "name", func(ctx *handlers.Context, _ notes, c note) (handlers.Events, error) {
		if r.broken.Load() {
			return nil, errors.New("the ink is dry")
		}
		ctx.Release("names", "ada")
		return nil, ctx.Claim("names", c.Text)
	})
	r.config.Registry = must.Get(engine.NewRegistry(users))
	r.consume()
	start.Relay(r.env)
	r.env.Ask("user.name.a", `{"text":"ada"}`)
	r.broken.Store(true)
	r.kill("user.name.b", `{"text":"ada"}`)
	r.kill("user.name.a", `{"text":"bo"}`)
	r.kill("user.name.c", `{"text":"ada"}`)
	r.kill("user.name.d", `{"text":"bo"}`)
	r.broken.Store(false)

	holders := func() []string {
		return testenv.Query[string](r.env, `SELECT holder FROM settle.claims ORDER BY holder`)
	}
	equal(t, "dry run", outcomes(r.dryRun(everything())), []Outcome{Rejected, Applied, Applied, Rejected})
	equal(t, "holders after it", holders(), []string{"user/a"})
	for _, id := range []int64{2, 3} {
		equal(t, "redrive", r.wait(r.redrive(byID(id))), []Outcome{Applied})
	}
	equal(t, "holders after the redrives", holders(), []string{"user/a", "user/c"})
}
