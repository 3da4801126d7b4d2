package deadletter

import (
	"fmt"
	"testing"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/must"
)

func behind(report Report) []int64 {
	return pick(report.Results, func(r Result) int64 { return r.Behind })
}

// killNotes leaves a letter for each body on diary/d. The well-formed ones pass from then on.
func (r *rig) killNotes(bodies ...string) {
	r.broken.Store(true)
	for _, body := range bodies {
		r.kill("diary.note.d", body)
	}
	r.broken.Store(false)
}

func TestRedriveLeavesOutWhatWouldOvertake(t *testing.T) {
	r := newRig(t)
	r.killNotes(`{"text":"a"}`, `{"text":"b"}`, `{"text":"c"}`, `{"text":"d"}`, `{"text":"e"}`)
	request := byID(1, 3, 4)
	report := r.do(Redrive, request)
	equal(t, "behind", behind(report), []int64{0, 2, 2})
	equal(t, "planned, left out, earlier", []int64{report.Planned, report.OvertakingLeftOut, report.Earlier}, []int64{1, 2, 1})
	r.settle()
	equal(t, "notes", r.texts("diary", "d"), []string{"a"})

	request.WithEarlier = true
	r.wait(r.redrive(request))
	equal(t, "notes", r.texts("diary", "d"), []string{"a", "b", "c", "d"})
}

func TestRedriveWaitsForALetterThatIsSureToFailAgain(t *testing.T) {
	r := newRig(t)
	r.killNotes(`{"text":"a",}`, `{"text":"b"}`)
	equal(t, "behind", behind(r.do(Redrive, everything())), []int64{0, 1})
	r.settle()

	request := byID(2)
	request.WithEarlier = true
	r.wait(receiptsOf(r.do(Repair, request)))
	r.wait(r.redrive(byID(2)))
	equal(t, "notes", r.texts("diary", "d"), []string{"a", "b"})
}

func TestOnlyARejectionMayBeOvertaken(t *testing.T) {
	r := newRig(t)
	r.send("account.open.a", `{"owner":"A"}`, "c1")
	r.kill("account.withdraw.a", `{"amount":5}`)
	equal(t, "after a rejection", r.wait(receiptsOf(r.do(Repair, byID(r.kill("account.deposit.a", `{"amount":"1"}`))))), []Outcome{Applied})

	conflict := r.kill("account.deposit.a", `{"amount":5}`, "c1")
	request := byID(r.kill("account.deposit.a", `{"amount":"2"}`))
	request.WithEarlier = true
	equal(t, "an id conflict is not taken along", behind(r.do(Repair, request)), []int64{conflict})
}

func TestRepairKeepsTheOrder(t *testing.T) {
	r := newRig(t)
	r.killNotes(`{"text":"a"}`, `{"text":"b",}`, `junk`, `{"text":"c",}`)
	request := everything()
	equal(t, "behind a letter that needs no edit", behind(r.do(Repair, request)), []int64{0, 1, 0, 1})
	request.WithEarlier = true
	equal(t, "behind a letter that nothing mends", behind(r.do(Repair, request)), []int64{0, 0, 0, 3})
	r.settle()
	equal(t, "notes", r.texts("diary", "d"), []string{"a", "b"})
}

func TestAReaddressedLetterKeepsTheOrderOfItsNewAggregate(t *testing.T) {
	r := newRig(t)
	r.killNotes(`{"text":"a"}`)
	request := byID(r.kill("Diary.note.d", `{"text":"b"}`))
	equal(t, "repaired", behind(r.do(Repair, request)), []int64{1})
	request.Edit = Edit{Aggregate: "diary", Body: Bytes(`{"text":"B"}`)}
	equal(t, "edited", behind(r.do(Redrive, request)), []int64{1})
	request.WithEarlier = true
	r.wait(r.redrive(request))
	equal(t, "notes", r.texts("diary", "d"), []string{"a", "B"})
}

func TestAChangeKeepsToItsPlanWhateverHappensDuringTheQuestion(t *testing.T) {
	r := newRig(t)
	r.killNotes(`{"text":"a"}`, `{"text":"b"}`)
	other, held := r.kill("account.deposit.x", `{"amount":1}`), r.kill("account.deposit.x", `{"amount":2}`)
	o := &Operation{Request: byID(1, 2, held), MaxResults: 3, Approve: func(Report) error {
		r.discard(byID(other))
		r.broken.Store(true)
		r.wait(r.redrive(byID(1)))
		return nil
	}}
	o.Verb = Redrive
	r.env.Check(r.Run(r.ctx, o))
	equal(t, "effects", o.Report().Effects, map[Effect]int64{Refused: 3})
	equal(t, "behind", behind(o.Report()), []int64{0, 1, other})
}

func TestTheOrderHoldsAcrossPages(t *testing.T) {
	r := newRig(t)
	var want []string
	for i := range pageLetters + 2 {
		want = append(want, fmt.Sprint(i))
		r.send("diary.note.d", fmt.Sprintf(`{"text":"%d",}`, i))
	}
	r.settle()
	request := byID(pageLetters + 2)
	request.WithEarlier = true
	r.do(Repair, request)
	r.settle()
	equal(t, "notes", r.texts("diary", "d"), want)
}

func TestAnApprovalCoversOneEdit(t *testing.T) {
	r := newRig(t)
	request := byID(r.kill("diary.note.d", `{`))
	request.Edit.Body = Bytes(`{"text":"a"}`)
	request.Approval = r.counted(Redrive, request).Approval
	request.Edit.Body = Bytes(`{"text":"b"}`)
	if _, err := r.attempt(Redrive, request); !errors.Is(err, ErrNotApproved) {
		t.Errorf("got %v", err)
	}
}

func TestAutoRepairOvertakesNothing(t *testing.T) {
	r := newRig(t)
	auto := r.NewAutoRepairer("test", r.env.Logger)
	r.killNotes(`{"text":"a",}`, `junk`, `{"text":"b",}`)
	must.Get(auto.pass(r.ctx, 0))
	r.settle()
	equal(t, "notes", r.texts("diary", "d"), []string{"a"})
}
