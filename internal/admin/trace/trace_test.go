package trace

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/timers"
	"github.com/settle/settle/internal/test/must"
	run "github.com/settle/settle/internal/test/start"
	"github.com/settle/settle/internal/wire"
)

func TestASagaIsFollowedFromEachOfItsIDs(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.down.Store(true)
	r.ask("other", "open", `{"note":true}`)
	r.ask("a", "root", `{"request":"paid", "send":[
		{"to":"b", "credit":"other"}, {"to":"a", "timer":"<deadline>", "after":3600000}, {"to":"soon", "after":1}]}`)
	r.await(byID("root"), `
do node/a applied *
  event requested node/a@1
    reaction caller on node/a@1 not_fed
  do node/b in_outbox
  do node/a scheduled
  do node/soon scheduled`)

	run.Relay(r.Env)
	stuck := `
do node/a applied *
  event requested node/a@1
    reaction caller on node/a@1 waiting
  do node/b applied
    event noted node/other@2
  do node/a scheduled
  do node/soon applied fired`
	steps := stepsOf(r.await(byID("root"), stuck))
	require.Contains(t, steps[2].Reason, "503")
	require.Equal(t, strings.Replace(strings.Replace(stuck, " *", "", 1), "scheduled", "scheduled *", 1), outline(r.trace(byID(steps[5].ID))))

	r.down.Store(false)
	r.ask("a", "later", `{"note":true, "send":[{"to":"a", "timer":"<deadline>", "after":3600000}]}`)
	r.ask("a", "last", `{"withdraw":"<deadline>"}`)
	done := `
do node/a applied
  event requested node/a@1
    reaction caller on node/a@1 applied
      do node/paid applied
        event noted node/paid@1
  do node/b applied
    event noted node/other@2
  do node/a replaced by later
  do node/soon applied fired`
	starred := func(line int) string {
		lines := strings.Split(done, "\n")
		lines[line+1] += " *"
		return strings.Join(lines, "\n")
	}
	for i, s := range stepsOf(r.await(byID("root"), starred(0))) {
		if s.State == Replaced {
			continue
		}
		require.Equal(t, starred(i), outline(r.trace(Query{Ref: s.Ref})), "by its link")
		require.Equal(t, starred(i), outline(r.trace(byID(s.ID))), "by its id alone")
		require.Equal(t, starred(i), outline(r.trace(Query{Ref: Ref{ID: s.ID, In: s.place.stream}})), "by its id and aggregate")
	}
	r.await(in("a", "later"), `
do node/a applied *
  event noted node/a@2
  do node/a withdrawn by last`)
	r.await(byID("last"), `
do node/a applied *
  withdraw timer "<deadline>"`)

	// What is left of a pruned saga is still found by its correlation id.
	r.Exec(`DELETE FROM settle.journal WHERE command_id = 'root'`)
	pruned := r.trace(byID("root"))
	require.ElementsMatch(t, []string{"event requested node/a@1", "do node/b", "do node/soon"}, titles(pruned.Steps))
	for _, root := range pruned.Steps {
		require.Contains(t, root.Origin, "pruned")
	}

	_, err := r.reader.Trace(t.Context(), byID("nothing"))
	require.Equal(t, errors.CodeNotFound, errors.CodeOf(err))
	for _, bad := range []Query{byID(""), byID("a\x00"), byID("\xff"), in("\x00", "root"), {Ref: Ref{ID: "root"}, Limit: MaxLimit + 1}} {
		require.Error(t, bad.Validate(), "%+v", bad)
	}
}

func titles(steps []*Step) (all []string) {
	for _, s := range steps {
		all = append(all, s.String())
	}
	return all
}

func TestFailuresAndWhatOperatorsDidAreInTheTrace(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	run.Relay(r.Env)
	r.down.Store(true)
	r.Send("node.do.w", `{"fail":"down"}`, wire.HeaderCommandID, "patient")
	r.ask("a", "root", `{"publish":"nobody.listens", "send":[
		{"to":"b", "fail":"always"}, {"to":"c", "fail":"always"}, {"to":"d", "fail":"always"}, {"to":"t", "timer":"t", "after":3600000}]}`)
	steps := stepsOf(r.await(byID("root"), `
do node/a applied *
  do node/b dead_lettered 2 decisions letter open
  do node/c dead_lettered 2 decisions letter open
  do node/d dead_lettered 2 decisions letter open
  do node/t scheduled
  message to nobody.listens held`))

	letters := deadletter.New(deadletter.Config{Namespace: r.Namespace, Pool: r.Pool, Registry: r.reader.Registry})
	change := func(s *Step, verb deadletter.Verb, edit deadletter.Edit) {
		err := letters.Run(t.Context(), &deadletter.Operation{Request: deadletter.Request{
			Verb: verb, Filter: deadletter.Filter{IDs: []int64{s.DeadLetters[0].ID}}, Edit: edit, Actor: "ops", Note: "seen",
		}})
		require.NoError(t, err)
	}
	change(steps[1], deadletter.Redrive, deadletter.Edit{Body: []byte(`{"note":true}`)})
	change(steps[2], deadletter.Redrive, deadletter.Edit{Body: []byte(`{"note":true}`), AggregateID: "moved"})
	change(steps[3], deadletter.Discard, deadletter.Edit{})
	schedule := timers.Service{Pool: r.Pool, Namespace: r.Namespace}
	must.Get(schedule.Cancel(t.Context(), must.Get(schedule.Plan(t.Context(), timers.Filter{Name: "t"})), action.By{Actor: "ops"}))
	steps = stepsOf(r.await(byID("node/moved@1"), `
do node/a applied
  do node/b applied 3 decisions letter resolved
    event noted node/b@1
  do node/c dead_lettered 2 decisions letter resolved
    do node/moved applied
      event noted node/moved@1 *
  do node/d dead_lettered 2 decisions letter discarded
  do node/t cancelled
  message to nobody.listens held`))
	require.Equal(t, "it broke", steps[1].Decisions[0].Error.Message)
	require.Equal(t, []string{"discard", "ops", "seen"}, fieldsOf(steps[6].DeadLetters[0].Actions[0]))
	require.Equal(t, []string{"cancel_timer", "ops", ""}, fieldsOf(steps[7].Actions[0]))

	waiting := r.await(byID("patient"), "\ndo node/w waiting *").Steps[0]
	require.Contains(t, waiting.Reason, "it is down")
	require.False(t, waiting.NextTry.IsZero())
}

func fieldsOf(a Action) []string { return []string{a.Action, a.Actor, a.Note} }

func TestProducersJoinCommandsByTheirHeaders(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	const correlation = `<a "b" \ é>`
	with := func(cause string) []string {
		return []string{wire.HeaderCorrelationID, correlation, wire.HeaderCausationID, cause}
	}
	r.ask("a", "first", `{"note":true}`, with("")...)
	r.ask("b", "second", `{}`, with(stepsOf(r.trace(byID("first")))[1].ID)...)
	r.ask("x", "hen", `{}`, with("egg")...)
	r.ask("y", "egg", `{}`, with("hen")...)
	r.ask("z", "self", `{"x":"\u0000"}`, with("self")...)
	r.ask("elsewhere", "hen", `{}`, wire.HeaderCorrelationID, `<a "other`)
	want := `
do node/a applied
  event noted node/a@1
    do node/b applied
do node/y applied
  do node/x applied
do node/z dead_lettered letter open`
	require.Equal(t, want, outline(r.trace(byID(correlation))))
	require.Equal(t, []string{"do node/a"}, titles(r.trace(byID("second")).Steps))
	require.Equal(t, []string{"do node/y", "do node/elsewhere"}, titles(r.trace(byID("hen")).Steps))

	// An erasure writes a decision again with other escapes, and retention takes its body.
	r.Exec(`UPDATE settle.journal SET body = NULL, detail = replace(detail::text, '<', '\u003c')::json`)
	require.Equal(t, want, outline(r.trace(byID(correlation))))
}

func TestAWideOrLongSagaIsCutAndCanBeFollowedOn(t *testing.T) {
	t.Parallel()
	const fan, chain = 2*maxWidth + 10, maxDepth + 5
	r := newRig(t)
	run.Relay(r.Env)
	r.ask("wide", "wide", fmt.Sprintf(`{"fan":%d}`, fan))
	r.ask("long", "long", fmt.Sprintf(`{"chain":%d}`, chain))
	r.AwaitRows(fan+chain+2, "settle.journal")

	var leaves []*Step
	for q := in("wide", "wide"); len(leaves) < fan; {
		root := r.trace(q).Steps[0]
		require.Equal(t, fan, len(root.Steps)+root.Cut.Steps)
		leaves, q.Skip = append(leaves, root.Steps...), root.Cut.Skip
	}
	for i, leaf := range leaves {
		require.Equal(t, fmt.Sprint("leaf-", i), leaf.Stream.ID)
	}
	small := r.trace(Query{Ref: leaves[fan-1].Ref, Limit: 4}).Steps[0]
	require.Equal(t, []string{"do node/leaf-0", "do node/leaf-1", "do node/leaf-2", fmt.Sprint("do node/leaf-", fan-1)}, titles(small.Steps))
	require.Equal(t, Cut{Steps: fan - 4, Skip: 3, resumes: true}, *small.Cut)

	down := stepsOf(r.trace(byID("long")))
	require.Len(t, down, maxDepth+1)
	require.Equal(t, 1, down[maxDepth].Cut.Steps)
	up, climbs := r.trace(byID("node/long@1")), 0
	require.True(t, slices.ContainsFunc(stepsOf(up), func(s *Step) bool { return s.Kind == Event && s.Focus }))
	for ; up.Steps[0].Above != nil; climbs++ {
		up = r.trace(Query{Ref: up.Steps[0].Above.Ref})
	}
	require.Equal(t, "long", up.Steps[0].ID)
	require.Equal(t, 2, climbs)
}

func TestAMessageBeyondTheEndOfASearchIsNotCalledPublished(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	expect := func(id string, want State) *Step {
		t.Helper()
		steps := stepsOf(r.trace(in(id, id)))
		require.Equal(t, want, steps[len(steps)-1].State, id)
		return steps[len(steps)-1]
	}

	// Too many timers are due at the same time.
	r.ask("unnamed", "unnamed", `{"publish":"t", "after":1}`)
	r.AwaitRows(1, `settle.outbox_schedule WHERE due_at < now()`)
	r.Exec(`
		INSERT INTO settle.outbox_schedule (id, due_at, message_id, topic, key, headers, body)
		SELECT -i, due_at, '', '', '', '{}', '' FROM settle.outbox_schedule, generate_series(1, $1::integer) i`, maxSameDueTime)
	expect("unnamed", Unknown)
	r.Exec(`TRUNCATE settle.outbox_schedule`)
	expect("unnamed", Published)

	// Too many decisions were made before the timer was due, and any later one may have withdrawn it.
	r.ask("named", "named", `{"publish":"t", "after":1, "timer":"t"}`)
	r.AwaitRows(1, `settle.outbox_schedule WHERE due_at < now()`)
	r.Exec(`TRUNCATE settle.outbox_schedule`)
	r.Exec(`
		INSERT INTO settle.journal (decided_at, n, attempt, appended, handled, stream, command_id, command, outcome, build, digest)
		SELECT now(), 1, 1, 0, true, 'node/named', i, 'do', 'applied', 'test', '' FROM generate_series(0, $1::integer) i`, maxLaterDecisions)
	expect("named", Published)
	r.Exec(`UPDATE settle.journal SET decided_at = decided_at - interval '1 hour' WHERE stream = 'node/named' AND command_id <> 'named'`)
	expect("named", Unknown)

	// A key that is draining holds nothing up.
	r.ask("early", "early", `{"publish":"t"}`)
	r.Exec(`UPDATE settle.outbox SET held = true, hold = key`)
	r.Exec(`INSERT INTO settle.outbox_holds SELECT key, id, 0, '', now() FROM settle.outbox`)
	expect("early", InOutbox)
	r.Exec(`UPDATE settle.outbox_holds SET outbox_id = 0, error = 'of a message that has been dropped'`)
	expect("early", InOutbox)

	r.Exec(`INSERT INTO settle.outbox (message_id, topic, key, headers, body) SELECT '', '', '', '{}', '' FROM generate_series(1, $1::integer)`, maxQueuedSearch)
	r.ask("late", "late", `{"publish":"t"}`)
	require.Contains(t, expect("late", Unknown).Why(), "outbox")
}
