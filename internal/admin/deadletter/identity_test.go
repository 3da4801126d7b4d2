package deadletter

import (
	"slices"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/wire"
)

// repair overtakes, since copies are dealt with in any order.
func (r *rig) repair(ids ...int64) []Receipt {
	return receiptsOf(r.do(Repair, overtaking(byID(ids...))))
}

func TestCopiesOfOneCommandApplyOnce(t *testing.T) {
	const broken, alsoBroken, whole = `{"text":"a",}`, `{'text':'a'}`, `{"text":"a"}`
	for name, c := range map[string]struct {
		bodies []string // sent under one id, so they are letters 1, 2…
		act    func(r *rig)
		want   []string
	}{
		"repaired together": {[]string{broken, alsoBroken}, func(r *rig) { r.repair(1, 2) }, []string{"a"}},
		"two resends, both repaired": {[]string{`{`, broken, alsoBroken}, func(r *rig) {
			r.wait(r.repair(2))
			r.repair(3)
		}, []string{"a"}},
		"resent with a key in another case": {[]string{broken, `{"Text":"a"}`}, func(r *rig) {
			r.wait(r.redrive(overtaking(byID(2))))
			r.repair(1)
		}, []string{"a"}},
		"the resend repaired, the first redriven": {[]string{whole, broken}, func(r *rig) {
			r.wait(r.repair(2))
			equal(r.t, "dry run", outcomes(r.dryRun(byID(1))), []Outcome{Duplicate})
			r.redrive(byID(1))
		}, []string{"a"}},
		"two operators, who both plan before either commits": {[]string{broken, whole}, func(r *rig) {
			var planned, done sync.WaitGroup
			planned.Add(2)
			for i, verb := range []Verb{Repair, Redrive} {
				o := &Operation{Request: overtaking(byID(int64(i + 1))), Approve: func(Report) error { planned.Done(); planned.Wait(); return nil }}
				o.Verb = verb
				done.Go(func() { must.Get(0, r.Run(r.ctx, o)) })
			}
			done.Wait()
		}, []string{"a"}},
		"other commands are no copies": {[]string{whole, `{"text":"b"}`, `{"text":"c"}`}, func(r *rig) {
			r.redrive(byID(1, 2))
			r.redrive(byID(3))
		}, []string{"a", "b", "c"}},
		"nor is one that was edited into another": {[]string{broken, whole}, func(r *rig) {
			r.broken.Store(true)
			edited := byID(1)
			edited.Edit.Body = Bytes(whole)
			r.wait(r.redrive(edited))
			r.broken.Store(false)
			edited.Edit.Body = Bytes(`{"text":"b"}`)
			r.wait(r.redrive(edited))
			r.redrive(overtaking(byID(2)))
		}, []string{"b", "a"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.broken.Store(true)
			for _, body := range c.bodies {
				r.kill("diary.note.d", body, "c1")
			}
			r.broken.Store(false)
			c.act(r)
			r.settle()
			equal(t, "notes", r.texts("diary", "d"), c.want)
		})
	}
}

func TestDryRunCountsCopiesOnce(t *testing.T) {
	r := newRig(t)
	r.kill("diary.note.d", `{"text":"a",}`, "c1")
	r.kill("diary.note.d", `{'text':'a'}`, "c1")
	proposals := r.proposals(byID(1, 2).Filter, repair.Conservative)
	equal(t, "events", pick(proposals, func(p *Proposal) int { return len(p.Events) }), []int{1, 0})
}

func TestReaddressedLetterKeepsItsProducersID(t *testing.T) {
	r := newRig(t)
	before, after := r.kill("diary.note", `{"text":"a"}`, "c1"), r.kill("diary.note", `{"text":"b"}`, "c2")
	r.send("diary.note.d", `{"text":"a"}`, "c1")
	r.settle()
	request := byID(before, after)
	request.Edit.AggregateID = "d"
	r.wait(r.redrive(request))
	r.send("diary.note.d", `{"text":"b"}`, "c2")
	r.settle()
	equal(t, "notes", r.texts("diary", "d"), []string{"a", "b"})
}

func TestRepairNeverDropsAHeader(t *testing.T) {
	r := newRig(t)
	for _, name := range []string{wire.HeaderExpectedVersion, wire.HeaderCommandID} {
		must.Get(r.env.JS.PublishMsg(r.ctx, &nats.Msg{
			Subject: string(r.env.Namespace) + ".cmd.diary.note.d", Data: []byte(`{"text":"a",}`), Header: nats.Header{name: {"7", "8"}},
		}))
	}
	r.settle()
	proposals := r.proposals(Filter{All: true}, repair.Conservative)
	equal(t, "outcomes", pick(proposals, func(p *Proposal) repair.Outcome { return p.Outcome }), slices.Repeat([]repair.Outcome{repair.Unrepaired}, 2))
}

func TestBulkChangeLeavesOutLettersThatReopenAfterTheCount(t *testing.T) {
	r := newIdleRig(t)
	r.consume()
	underWay := r.kill("diary.note.d", `{`)
	r.kill("diary.note.e", `{`)
	receipts := r.redrive(byID(underWay))
	counted := r.counted(Discard, everything())
	start.Relay(r.env)
	equal(t, "verdicts", r.wait(receipts), []Outcome{DeadLettered})
	equal(t, "discarded", effects(r.discard(Request{Filter: counted.Filter, Approval: counted.Approval, Actor: "ada"})), []Effect{Changed})
}

func TestAnotherNameIsNotForLettersOfEveryName(t *testing.T) {
	r := newIdleRig(t)
	for _, edit := range []Edit{{Command: "deposit"}, {Aggregate: "diary"}} {
		_, err := r.attempt(Redrive, Request{Filter: Filter{Code: errors.CodeNotFound}, Edit: edit, Actor: "ada"})
		equal(t, "an edit of any name", errors.CodeOf(err), errors.CodeInvalid)
		must.Get(r.attempt(Redrive, Request{Filter: Filter{Aggregate: "dairy", Command: "depsoit"}, Edit: edit, Actor: "ada"}))
	}
}

func TestLetterThatTheFilterLeavesOutIsNotCalledUnknown(t *testing.T) {
	r := newRig(t)
	request := byID(r.kill("diary.note.d", `{`))
	request.Filter.Code = errors.CodeRejected
	equal(t, "reason", r.redrive(request)[0].Reason, "no dead letter has that id and matches the filter")
}
