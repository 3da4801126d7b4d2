package deadletter

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/test/testenv"
)

// A breakage is one way to send a deposit wrongly, and the least that mends it.
type breakage struct {
	subject, body string // formats of the account's number, and of the amount
	cure          string
}

var breakages = []breakage{
	{"deposit.a%d", `{"amount": %d,}`, "conservative"},
	{"deposit.a%d", `{'amount': %d}`, "conservative"},
	{"deposit.a%d", `{amount: %d}`, "conservative"},
	{"deposit.a%d", `{“amount”: %d}`, "conservative"},
	{"deposit.a%d", "```json\n{\"amount\": %d}\n```", "conservative"},
	{"deposit.a%d", `"{\"amount\": %d}"`, "conservative"},
	{"deposit.a%d", `{"amount": "%d"}`, "conservative"},
	{"Deposit.a%d", `{"amount": %d}`, "conservative"},
	{"deposit.a%d", `{"amount": %d`, "aggressive"},
	{"deposit.a%d", `{"amout": %d}`, "aggressive"},
	{"depsit.a%d", `{"amount": %d}`, "aggressive"},
	{"deposit.A%d", `{"amount": %d}`, "aggressive"},
	{"deposit.late%d", `{"amount": %d}`, "redrive"},
	{"deposit.a%d", `pay %d please`, "none"},
	{"deposit.a%d", `{"amount": -%d}`, "none"},
	{"withdraw.a%d", `{"amount": %d000000}`, "rejected"},
}

func TestThousandBrokenCommandsEndInExactBalances(t *testing.T) {
	const commands, accounts = 1000, 20
	seed := rand.Uint64()
	t.Logf("seed %d", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	r := newRig(t)

	var (
		kinds = make([]int64, len(breakages))
		cured = map[string]int64{}
		gains = map[string]map[string]int64{} // by cure, then by account
		want  = map[string]int64{}
	)
	for i := range accounts {
		r.send(fmt.Sprint("account.open.a", i), `{"owner":"A"}`)
		want[fmt.Sprint("a", i)] = 0
	}
	for i := range commands {
		kind, account, amount := random.IntN(len(breakages)), random.IntN(accounts), 10+random.Int64N(990)
		b := breakages[kind]
		subject := fmt.Sprintf(b.subject, account)
		r.send("account."+subject, fmt.Sprintf(b.body, amount), fmt.Sprint("c", i))
		if gains[b.cure] == nil {
			gains[b.cure] = map[string]int64{}
		}
		_, id, _ := strings.Cut(strings.ToLower(subject), ".")
		gains[b.cure][id] += amount
		kinds[kind]++
		cured[b.cure]++
	}
	r.settle()

	// Each breakage is one cause, but for the two that only name a missing account.
	twin, late := 11, 12
	kinds[twin] += kinds[late]
	kinds = slices.Sorted(slices.Values(slices.Delete(kinds, late, late+1)))
	slices.Reverse(kinds)
	groups := must.Get(r.Groups(r.ctx, Filter{}, 0))
	equal(t, "sizes of the groups", pick(groups.Groups, func(g Group) int64 { return g.Count }), kinds)

	expect := func(cure string, changed int64) {
		t.Helper()
		r.settle()
		equal(t, cure, changed, cured[cure])
		for id, gain := range gains[cure] {
			want[id] += gain
		}
		for id, balance := range want {
			equal(t, "after "+cure+", the balance of "+id, r.balance(id), balance)
		}
	}
	for _, mode := range []repair.Mode{repair.Conservative, repair.Aggressive} {
		request := overtaking(everything()) // every account has letters that nothing mends
		request.Mode = mode
		expect(string(mode), r.do(Repair, request).Effects[Changed])
	}
	for i := range accounts {
		r.send(fmt.Sprint("account.open.late", i), `{"owner":"L"}`)
	}
	r.settle()
	expect("redrive", r.do(Redrive, overtaking(everything())).Effects[Changed]-cured["none"])

	equal(t, "discarded", r.do(Discard, everything()).Effects[Changed], cured["none"]+cured["rejected"])
	equal(t, "deposits", int64(r.env.Count(`settle.events WHERE type <> 'opened'`)), commands-cured["none"]-cured["rejected"])
	testenv.Eventually(t, "an empty dead-letter stream", func() bool { return r.env.Stored(r.env.Namespace.DeadLetterStream()) == 0 })
}

func TestRepairRefusesAProposalThatIsOutOfDate(t *testing.T) {
	r := newRig(t)
	id := r.kill("diary.note.d", `{"text":"a",}`)
	o := &Operation{Request: byID(id), Approve: func(Report) error { r.wait(r.redrive(byID(id))); return nil }}
	o.Verb = Repair
	r.env.Check(r.Run(r.ctx, o))
	equal(t, "effects", o.Report().Effects, map[Effect]int64{Refused: 1})
	equal(t, "counts", len(must.Get(r.RepairCounts(r.ctx))), 0)
}

func TestBulkRepairLeavesOutABrokenCopyOfAnAppliedCommand(t *testing.T) {
	r := newRig(t)
	r.send("diary.note.d", `{"text":"a"}`, "c1")
	r.kill("diary.note.d", `{"text":"b",}`, "c1")
	equal(t, "selected", r.counted(Repair, everything()).Selected, 0)
	equal(t, "proposals", len(r.proposals(Filter{All: true}, repair.Conservative)), 0)
}

func TestRepairsAreCountedOnce(t *testing.T) {
	r := newRig(t)
	r.kill("diary.note.d", `{'text':'a',}`)
	r.kill("diary.note.d", `{"text":"b",}`)
	r.kill("diary.note.d", `{"txet":"c"}`)
	for range 2 {
		r.do(Repair, everything())
	}
	counts := must.Get(r.RepairCounts(r.ctx))
	equal(t, "counts", slices.DeleteFunc(slices.Clone(counts), func(c RepairCount) bool { return c.Strategy == repair.UnknownField }), []RepairCount{
		{errors.StageSyntax, repair.TrailingComma, Repaired, 2},
		{errors.StageSchema, repair.FieldName, NeedsGuess, 1},
		{errors.StageSyntax, repair.SingleQuotes, Repaired, 1},
	})

	r.settle()
	metrics := prometheus.NewPedanticRegistry()
	metrics.MustRegister(r.Collector())
	sums := map[string]float64{}
	for _, copyKey := range must.Get(metrics.Gather()) {
		for _, m := range copyKey.GetMetric() {
			sums[copyKey.GetName()] += m.GetCounter().GetValue()
		}
	}
	equal(t, "metrics", sums["settle_repairs_total"], float64(len(counts)+1))
}

func TestSimilarIDs(t *testing.T) {
	r := newIdleRig(t)
	r.env.Exec(`
		INSERT INTO settle.streams SELECT unnest(ARRAY['a/éa-1', 'a/ÉA-1', 'a/éa-1 ', 'a/ éA-1', 'a/éa-10', 'a/éa-', 'b/éa-1']), 1
		UNION ALL SELECT 'a/Éa-1', 0`)
	similarIDs := must.Get(r.similarIDs(r.ctx, event.StreamID{Aggregate: "a", ID: "éA-1 "}))
	equal(t, "similarIDs", slices.Sorted(slices.Values(similarIDs)), []string{" éA-1", "ÉA-1", "éa-1", "éa-1 "})
}

func TestAutoRepair(t *testing.T) {
	r := newIdleRig(t)
	r.consume()
	old := r.kill("diary.note.old", `{"text":"a",}`)
	for range 2 {
		auto := r.NewAutoRepairer("test", r.env.Logger)
		testenv.Go(t, func(ctx context.Context) error { auto.Run(ctx); return nil })
	}
	guess := r.kill("diary.note.guess", `{"txet":"a"}`)
	r.send("diary.note.conflict", `{"text":"a"}`, "c1")
	conflict := r.kill("diary.note.conflict", `{"text":"b",}`, "c1")
	failing := r.kill("diary.note.failing", `{"text":"a",}`)
	testenv.Eventually(t, "a repair", func() bool { return r.show(failing).Status == Redriving })

	// It passed its dry run and fails for real. It must not be taken again.
	r.broken.Store(true)
	start.Relay(r.env)
	r.settle()
	r.broken.Store(false)
	const many = 2*autoPage + 10
	var want []string
	for i := range many {
		want = append(want, fmt.Sprint(i))
		r.send("diary.note.d", fmt.Sprintf(`{"text":"%d",}`, i))
	}
	testenv.Eventually(t, "all repairs", func() bool { return len(r.texts("diary", "d")) == many })
	equal(t, "notes", r.texts("diary", "d"), want)
	equal(t, "left open", pick(must.Get(r.List(r.ctx, Filter{}, Page{})).Letters, func(l Letter) int64 { return l.ID }), []int64{old, guess, conflict, failing})
	equal(t, "actions", r.env.Count(`settle.dead_letter_actions WHERE actor = 'auto-repair'`), many+1)
}

func TestAutoRepairNeverRunsALetterThatADeadProcessHadClaimed(t *testing.T) {
	r := newRig(t)
	dead, next := r.NewAutoRepairer("test", r.env.Logger), r.NewAutoRepairer("test", r.env.Logger)
	id := r.kill("diary.note.d", `{"text":"a",}`)
	must.Get(dead.claim(r.ctx, id))
	must.Get(next.pass(r.ctx, 0))
	equal(t, "calls of the handler", r.handled.Load(), 0)

	must.Get(dead.pass(r.ctx, 0)) // had it only met an outage, it would take the letter up again
	r.settle()
	equal(t, "notes", r.texts("diary", "d"), []string{"a"})
}
