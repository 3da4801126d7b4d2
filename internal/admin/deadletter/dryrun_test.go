package deadletter

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
)

func TestDryRunChainsStatesAndWritesNothing(t *testing.T) {
	r := newRig(t)
	r.kill("account.deposit.alice", `{"amount":100}`)
	r.kill("account.transfer.alice", `{"to":"bob","amount":70}`)
	r.kill("account.withdraw.alice", `{"amount":70}`)
	r.send("account.open.alice", `{"owner":"A"}`)
	r.send("account.open.bob", `{"owner":"B"}`)
	r.settle()

	const rows = `SELECT (SELECT count(*) FROM settle.journal) + (SELECT count(*) FROM settle.events) + (SELECT count(*) FROM settle.streams) +
		(SELECT count(*) FROM settle.dead_letter_actions) + (SELECT count(*) FROM settle.repair_attempts)`
	before := testenv.Query[int](r.env, rows)[0]
	predictions := r.dryRun(everything())
	r.proposals(Filter{All: true}, repair.Aggressive)
	equal(t, "rows", testenv.Query[int](r.env, rows)[0], before)
	equal(t, "dry run", outcomes(predictions), []Outcome{Applied, Applied, Rejected})
	equal(t, "the transfer's first event", string(predictions[1].Events[0].Data), `{"amount":70,"balance":30}`)
	equal(t, "alone", outcomes(r.dryRun(overtaking(byID(3, 99)))), []Outcome{Rejected, NotRun})

	r.redrive(everything())
	r.settle()
	equal(t, "balances, as foretold", []int64{r.balance("alice"), r.balance("bob")}, []int64{30, 70})
}

func TestDryRunSurvivesItsHandler(t *testing.T) {
	r := newRig(t)
	id := r.kill("diary.note.d", `{`)
	try := func(body string) Prediction {
		return r.dryRun(Request{Filter: byID(id).Filter, Edit: Edit{Body: Bytes(body)}})[0]
	}
	equal(t, "Goexit", try(`{"text":"exit"}`).Error.Code, errors.CodePanic)
	r.config.HandlerTimeout = time.Millisecond
	equal(t, "a hang", try(`{"text":"hang"}`).Error.Code, errors.CodeTimeout)

	r.env.Exec(`UPDATE settle.dead_letters SET code = 'crashed'`)
	equal(t, "a command that kills its process", try(`{"text":"a"}`).Outcome, NotRun)
}

func TestOnlyARedriveRunsAReaction(t *testing.T) {
	r := newIdleRig(t)
	var calls atomic.Int64
	welcome := handlers.NewReaction("welcome")
	handlers.React(welcome, func(*handlers.ReactionContext, event.Of[ledger.Opened]) error {
		if calls.Add(1) == 1 {
			return errors.Invalid("no such address")
		}
		return nil
	})
	r.config.Registry = must.Get(engine.NewRegistry(ledger.Aggregate(), welcome))
	start.Prepare(r.env, r.config.Registry)
	r.consume()
	start.Relay(r.env)
	auto := r.NewAutoRepairer("test", r.env.Logger)
	id := r.kill("account.open.alice", `{"owner":"A"}`)

	d := r.show(id)
	equal(t, "event handler, dry run", []bool{d.EventHandler, d.CanDryRun}, []bool{true, false})
	equal(t, "dry run", outcomes(r.dryRun(everything())), []Outcome{NotRun})
	equal(t, "repair", r.proposals(Filter{All: true}, repair.Aggressive)[0].Outcome, repair.Unrepaired)
	must.Get(auto.pass(r.ctx, 0))
	edited := byID(id)
	edited.Edit.AggregateID = "bob"
	equal(t, "an edit", effects(r.redrive(edited)), []Effect{Refused})
	equal(t, "calls", calls.Load(), 1)

	equal(t, "verdicts", r.wait(r.redrive(everything())), []Outcome{Applied})
	equal(t, "calls", calls.Load(), 2)
}
