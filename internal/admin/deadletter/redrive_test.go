package deadletter

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
)

func TestRedriveRightAfterTheFailureRunsOnce(t *testing.T) {
	r := newRig(t)
	r.broken.Store(true)
	r.send("diary.note.d", `{"text":"a"}`, "c1")
	testenv.Eventually(t, "the failure", func() bool { return r.env.Count(`settle.dead_letters`) == 1 })
	r.broken.Store(false)
	equal(t, "verdicts", r.wait(r.redrive(byID(1))), []Outcome{Applied})

	r.send("diary.note.d", `{"text":"a"}`, "c1") // the producer's resend
	equal(t, "a second redrive", effects(r.redrive(byID(1))), []Effect{Unchanged})
	r.settle()
	equal(t, "notes", r.texts("diary", "d"), []string{"a"})
	equal(t, "events under the command's id", r.env.Count(`settle.events WHERE command_id = 'c1'`), 1)
	testenv.Eventually(t, "an empty dead-letter stream", func() bool { return r.env.Stored(r.env.Namespace.DeadLetterStream()) == 0 })
}

func TestRedriveThatFailsAgainReopensWithBothFailures(t *testing.T) {
	r := newRig(t)
	id := r.kill("account.deposit.alice", "\xff{", "c1")
	first := r.show(id)
	request := byID(id)
	request.Edit.Body, request.Note = Bytes(`{"amount":5}`), "typed it in"
	equal(t, "verdicts", r.wait(r.redrive(request)), []Outcome{DeadLettered})

	d := r.show(id)
	equal(t, "status", d.Status, Open)
	equal(t, "history", pick(d.History, func(a Attempt) errors.Code { return a.Error.Code }), []errors.Code{errors.CodeMalformed, errors.CodeNotFound})
	equal(t, "bodies", []Bytes{d.Body, d.EditedBody}, []Bytes{Bytes("\xff{"), request.Edit.Body})
	equal(t, "action", []string{d.Actions[0].Actor, d.Actions[0].Note, d.Actions[0].Token.String()}, []string{"ada", "typed it in", d.History[1].Redrive.String()})
	equal(t, "letters of its old cause", len(must.Get(r.List(r.ctx, Filter{Cause: first.Cause}, Page{})).Letters), 0)
	equal(t, "letters", r.env.Count(`settle.dead_letters`), 1)

	r.send("account.open.alice", `{"owner":"A"}`)
	equal(t, "a plain redrive", r.wait(r.redrive(byID(id))), []Outcome{Applied})
	equal(t, "balance, from the edit", r.balance("alice"), 5)
}

func TestBulkRedriveKeepsEachAggregatesOrder(t *testing.T) {
	for _, aggregate := range []string{"diary", "strict"} {
		t.Run(aggregate, func(t *testing.T) {
			r := newRig(t)
			r.broken.Store(true)
			var want []string
			for i := range 12 {
				want = append(want, fmt.Sprint(i))
				r.send(aggregate+".note.x", fmt.Sprintf(`{"text":"%d"}`, i))
				r.send(aggregate+".note.y", fmt.Sprintf(`{"text":"%d"}`, i))
			}
			r.settle()
			r.broken.Store(false)
			request := everything()
			request.Rate = 50 // five letters to a transaction
			equal(t, "dry run", outcomes(r.dryRun(request)), slices.Repeat([]Outcome{Applied}, 24))
			equal(t, "verdicts", r.wait(r.redrive(request)), slices.Repeat([]Outcome{Applied}, 24))
			equal(t, "x", r.texts(aggregate, "x"), want)
			equal(t, "y", r.texts(aggregate, "y"), want)
		})
	}
}

func TestStoppedAggregateTakesNoLetterOutOfTurn(t *testing.T) {
	r := newRig(t)
	first, second := r.kill("strict.note.s", `{`), r.kill("strict.note.s", `{"text":"b"}`)
	equal(t, "dry run", r.dryRun(overtaking(byID(second)))[0].Error.Code, errors.CodeLockPoisoned)
	equal(t, "dry run of both", outcomes(r.dryRun(overtaking(everything()))), []Outcome{DeadLettered, DeadLettered})
	equal(t, "out of turn", r.wait(r.redrive(overtaking(byID(second)))), []Outcome{DeadLettered})
	r.discard(byID(first))
	equal(t, "in turn", r.wait(r.redrive(byID(second))), []Outcome{Applied})
}

func TestARedriveThatIsADuplicateEndsItsAggregatesStop(t *testing.T) {
	r := newRig(t)
	first, second := r.kill("strict.note.s", `{`, "k"), r.kill("strict.note.s", `{"text":"a"}`, "k")
	edited := byID(first)
	edited.Edit.Body = Bytes(`{"text":"a"}`)
	equal(t, "the first", r.wait(r.redrive(edited)), []Outcome{Applied})
	r.settle()

	// A pause puts the redrive and the next command in one batch. The second heartbeat after it shows that it has been heard.
	r.env.Exec(`UPDATE settle.service SET paused_at = now()`)
	r.env.AwaitRows(1, `settle.members, settle.service WHERE role = 'consumer' AND expires_at > paused_at + $1::interval`, lease.DefaultTTL+600*time.Millisecond)
	r.redrive(byID(second))
	testenv.Eventually(t, "the redrive to be sent", func() bool { return r.env.Backlog() == 1 })
	r.send("strict.note.s", `{"text":"b"}`)
	r.env.Exec(`UPDATE settle.service SET paused_at = NULL`)
	r.settle()
	equal(t, "notes", r.texts("strict", "s"), []string{"a", "b"})
}

func TestRedriveWhileNATSIsDownShowsAsRedriving(t *testing.T) {
	r := newRig(t, testenv.OwnServers())
	r.broken.Store(true)
	id := r.kill("diary.note.d", `{"text":"a"}`)
	r.broken.Store(false)
	r.env.Check(r.env.Servers.NATS.Stop())

	receipts := r.redrive(byID(id))
	equal(t, "status", r.show(id).Status, Redriving)
	equal(t, "in bulk again", len(r.redrive(everything())), 0)
	again := r.redrive(byID(id))
	equal(t, "by id again", again, []Receipt{{ID: id, Effect: Resent, Status: Redriving, Token: receipts[0].Token}})
	equal(t, "a discard", effects(r.discard(byID(id))), []Effect{Refused})
	edited := byID(id)
	edited.Edit.Body = Bytes(`{"text":"b"}`)
	equal(t, "an edit", effects(r.redrive(edited)), []Effect{Refused})
	impatient := byID(id)
	impatient.Wait = time.Millisecond
	equal(t, "verdict so far", r.do(Redrive, impatient).Results[0].Verdict, &Verdict{ID: id, Outcome: Pending, Status: Redriving})

	r.env.Check(r.env.Servers.NATS.Restart(r.ctx))
	equal(t, "verdicts", r.wait(receipts), []Outcome{Applied})
	r.settle()
	equal(t, "notes", r.texts("diary", "d"), []string{"a"})
}

func TestOperatorsWhoRaceHaveOneEffect(t *testing.T) {
	const letters = 40
	r := newRig(t)
	r.broken.Store(true)
	for i := range letters {
		r.send("diary.note.d", fmt.Sprintf(`{"text":"%02d"}`, i))
	}
	r.settle()
	r.broken.Store(false)
	var operators sync.WaitGroup
	for i := range 6 {
		operators.Go(func() {
			verb, request := Redrive, everything()
			if i == 1 {
				verb, request = Discard, byID(letters)
			}
			request.Rate = float64(100 * i)
			if _, err := r.attempt(verb, request); err != nil {
				t.Error(err)
			}
		})
	}
	operators.Wait()
	r.settle()
	texts := r.texts("diary", "d")
	equal(t, "actions", r.env.Count(`settle.dead_letter_actions`), letters)
	equal(t, "notes and discards", len(texts)+r.env.Count(`settle.dead_letters WHERE status = 'discarded'`), letters)
	equal(t, "order", texts, slices.Compact(slices.Sorted(slices.Values(texts))))
}

func TestBulkChangeTakesOnlyWhatWasConfirmed(t *testing.T) {
	r := newRig(t)
	r.send("account.open.alice", `{"owner":"A"}`)
	overdraft := r.kill("account.withdraw.alice", `{"amount":5}`)
	confirmed := r.kill("account.deposit.bob", `{"amount":1}`)
	selection := r.counted(Redrive, everything())
	equal(t, "counts", []int64{selection.Planned, selection.RejectionsLeftOut}, []int64{1, 1})
	r.kill("account.deposit.bob", `{"amount":2}`)
	r.send("account.deposit.alice", `{"amount":5}`)

	receipts := r.redrive(Request{Filter: selection.Filter, Actor: "ada"})
	equal(t, "redriven", pick(receipts, func(r Receipt) int64 { return r.ID }), []int64{confirmed})
	r.settle()
	equal(t, "balance", r.balance("alice"), 5)
	equal(t, "by its code", r.wait(r.redrive(Request{Filter: Filter{Code: errors.CodeRejected}, Actor: "ada"})), []Outcome{Applied})
	equal(t, "the overdraft", r.show(overdraft).Status, Resolved)
}

func TestIDConflictRunsUnderANewID(t *testing.T) {
	r := newRig(t)
	r.send("diary.note.d", `{"text":"a"}`, "c1")
	id := r.kill("diary.note.d", `{"text":"b"}`, "c1")
	if d := r.show(id); d.CommandID != "c1" || !strings.HasPrefix(d.NewID, journal.ConflictPrefix) {
		t.Errorf("its ids are %q and %q", d.CommandID, d.NewID)
	}
	equal(t, "verdicts", r.wait(r.redrive(byID(id))), []Outcome{Applied})
	equal(t, "notes", r.texts("diary", "d"), []string{"a", "b"})
}

func TestBulkRedriveTakesAnIDConflictOnlyByName(t *testing.T) {
	r := newRig(t)
	r.send("account.open.alice", `{"owner":"A"}`, "c1")
	conflict := r.kill("account.deposit.alice", `{"amount":5}`, "c1")
	r.send("account.deposit.alice", `{"amount":5}`, "c2") // the producer's correction
	r.settle()

	for _, f := range []Filter{{All: true}, {Aggregate: "account", AggregateID: "alice"}, {Command: "deposit"}, {CommandID: "c1"}} {
		request := Request{Filter: f, Actor: "ada"}
		equal(t, "selected", r.counted(Redrive, request).Selected, 0)
		equal(t, "tried", len(r.dryRun(request)), 0)
		equal(t, "redriven", len(r.redrive(request)), 0)
		equal(t, "selected to discard", r.counted(Discard, request).Selected, 1)
	}
	equal(t, "balance", r.balance("alice"), 5)
	for _, f := range []Filter{{IDs: []int64{conflict}}, {Code: errors.CodeIDConflict}, {Cause: r.show(conflict).Cause}} {
		equal(t, "by name", outcomes(r.dryRun(Request{Filter: f})), []Outcome{Applied})
	}
}

func TestCommandThatIsBothRepairedAndResentAppliesOnce(t *testing.T) {
	for name, c := range map[string]struct{ repairFirst, settled bool }{
		"repaired, then redriven":     {true, true},
		"redriven, then repaired":     {false, true},
		"redriven during the repair":  {true, false},
		"repaired during the redrive": {false, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newIdleRig(t)
			r.consume()
			broken, resent := r.kill("diary.note.d", `{"text":"a",}`, "c1"), r.kill("diary.note.d", `{"text": "a"}`, "c1")
			first := func() []Receipt { return r.repair(broken) }
			second := func() []Receipt { return r.redrive(overtaking(byID(resent))) }
			if !c.repairFirst {
				first, second = second, first
			}
			first()
			if c.settled {
				start.Relay(r.env)
				r.settle()
			}
			receipts := second()
			if !c.settled {
				start.Relay(r.env)
			}
			equal(t, "verdicts", r.wait(receipts), []Outcome{Duplicate})
			equal(t, "notes", r.texts("diary", "d"), []string{"a"})
			equal(t, "unresolved", len(must.Get(r.List(r.ctx, Filter{}, Page{})).Letters), 0)
		})
	}
}

func TestHistoryFollowsALetterThroughItsIdentities(t *testing.T) {
	r := newRig(t)
	r.send("diary.note.taken", `{"text":"other"}`, "c1")
	r.settle()
	id := r.kill("dairy.note.d", `{"text":"a"}`, "c1")
	request := byID(id)
	request.Edit = Edit{Aggregate: "diary", AggregateID: "taken"}
	equal(t, "dry run", r.dryRun(request)[0].Error.Code, errors.CodeIDConflict)
	conflict := r.redrive(request)
	equal(t, "onto a taken id", r.wait(conflict), []Outcome{DeadLettered})
	request.Edit = Edit{AggregateID: "d"}
	equal(t, "elsewhere", r.wait(r.redrive(request)), []Outcome{Applied})
	equal(t, "the earlier verdict, asked again", r.wait(conflict), []Outcome{DeadLettered})

	d := r.show(id)
	steps := pick(d.History, func(a Attempt) string { return fmt.Sprint(a.Stream, " ", a.Outcome) })
	equal(t, "history", steps, []string{"diary/taken applied", "dairy/d dead_lettered", "diary/taken dead_lettered", "diary/d applied"})
	equal(t, "state", d.State.Stream.String(), "diary/d")
}

func TestLetterWithNoAggregateIDCanBeGivenOne(t *testing.T) {
	r := newRig(t)
	id := r.kill("diary.note", `{"text":"a"}`)
	if d := r.show(id); d.AggregateID != "" || d.State != nil {
		t.Errorf("it has the id %q and the state %v", d.AggregateID, d.State)
	}
	equal(t, "repair", r.proposals(byID(id).Filter, repair.Conservative)[0].Finding(), Unrepaired)
	equal(t, "as it is", r.wait(r.redrive(byID(id))), []Outcome{DeadLettered})
	request := byID(id)
	request.Edit.AggregateID = "d.1 é"
	equal(t, "with an id", r.wait(r.redrive(request)), []Outcome{Applied})
	equal(t, "notes", r.texts("diary", "d.1 é"), []string{"a"})
}

func TestBadRequestsChangeNothing(t *testing.T) {
	r := newRig(t)
	id := r.kill("diary.note.d", `{`)
	one, all := Filter{IDs: []int64{id}}, Filter{All: true}
	for name, o := range map[string]Request{
		"no choice":         {Actor: "a"},
		"no actor":          {Filter: one},
		"a long note":       {Filter: one, Actor: "a", Note: strings.Repeat("x", maxNoteBytes+1)},
		"a negative rate":   {Filter: one, Actor: "a", Rate: -1},
		"closed letters":    {Filter: Filter{All: true, Status: Resolved}, Actor: "a"},
		"NUL in a filter":   {Filter: Filter{Command: "\x00"}, Actor: "a"},
		"no such cause":     {Filter: Filter{Cause: "malformed"}, Actor: "a"},
		"one body for all":  {Filter: all, Actor: "a", Edit: Edit{Body: Bytes(`{"text":"a"}`)}},
		"one id for all":    {Filter: all, Actor: "a", Edit: Edit{AggregateID: "e"}},
		"a wildcard":        {Filter: one, Actor: "a", Edit: Edit{Command: ">"}},
		"a body that fails": {Filter: one, Actor: "a", Edit: Edit{Body: Bytes(`{"txet":"a"}`)}},
		"a huge body":       {Filter: one, Actor: "a", Edit: Edit{Body: make(Bytes, r.config.MaxBody+1)}},
	} {
		_, err := r.attempt(Redrive, o)
		if code := errors.CodeOf(err); code != errors.CodeInvalid && code != errors.CodeTooLarge {
			t.Errorf("%s: got %v", name, err)
		}
	}
	equal(t, "actions", r.env.Count(`settle.dead_letter_actions`), 0)
	if _, err := r.Show(r.ctx, id+1); !errors.Is(err, ErrNotFound) {
		t.Errorf("an unknown id: got %v", err)
	}
}

// Behind PgBouncer there may be no prepared statements.
func TestEveryQueryMode(t *testing.T) {
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeExec, pgx.QueryExecModeCacheDescribe} {
		t.Run(mode.String(), func(t *testing.T) {
			r := newRig(t)
			config := r.env.Pool.Config()
			config.ConnConfig.DefaultQueryExecMode, config.MaxConns = mode, 1
			r.config.Pool = must.Get(pgxpool.NewWithConfig(r.ctx, config))
			t.Cleanup(r.config.Pool.Close)

			id, junk := r.kill("strict.note.s", `{"text":"a",}`), r.kill("account.deposit.x", `{"amount":1}`)
			equal(t, "groups", must.Get(r.Groups(r.ctx, Filter{Aggregate: "strict", Since: r.show(id).FailedAt}, 0)).Letters, 1)
			receipts := receiptsOf(r.do(Repair, everything()))
			equal(t, "repair", r.wait(receipts), []Outcome{Applied})
			equal(t, "redrive", r.wait(r.redrive(byID(junk))), []Outcome{DeadLettered})
			equal(t, "discard", effects(r.discard(byID(junk))), []Effect{Changed})
			equal(t, "action", r.show(id).Actions[0].Action, Repair)
			equal(t, "counts", len(must.Get(r.RepairCounts(r.ctx))), 2)
		})
	}
}
