package check

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/postgres"
)

// Refused counts the stored commands of one kind that this build would not take.
type Refused struct {
	Where     string `json:"where"` // scheduled, queued or dead_letter
	Aggregate string `json:"aggregate"`
	Command   string `json:"command"`
	Count     int    `json:"count"`
	Problem   string `json:"problem"` // of one of them
}

// selectCommands leaves out the dead letters that never reached a handler, which no deploy can make worse.
const selectCommands = `
	SELECT place, split_part(topic, '.', 3), split_part(topic, '.', 4), body FROM (
		SELECT 'scheduled' AS place, topic, body FROM settle.outbox_schedule
		UNION ALL SELECT 'queued', topic, body FROM settle.outbox) waiting
	WHERE starts_with(topic, $1::text)
	UNION ALL
	SELECT 'dead_letter', split_part(d.stream, '/', 1), d.command, coalesce(d.edited_body, d.body) FROM settle.dead_letters d
	WHERE d.status IN ('open', 'redriving')
	  AND EXISTS (SELECT FROM settle.journal j WHERE (j.stream, j.command_id, j.n) = (d.stream, d.journal_id, d.n) AND j.handled)`

func (c Checker) commands(ctx context.Context, own, previous *shape.Release) ([]Refused, error) {
	var (
		kind  Refused
		body  []byte
		found = map[Refused]Refused{}
	)
	rows, _ := c.Pool.Query(ctx, c.schema().SQL(selectCommands), string(c.Namespace)+".cmd.")
	_, err := pgx.ForEachRow(rows, []any{&kind.Where, &kind.Aggregate, &kind.Command, &body}, func() error {
		if c.Registry.IsEventHandler(kind.Aggregate) {
			return nil
		}
		stored, err := c.Registry.ReadStored(kind.Aggregate, kind.Command, body)
		if err := cmp.Or(err, renamed(kind.Aggregate+"."+kind.Command, stored, own, previous)); err != nil {
			refused := kind
			refused.Count, refused.Problem = found[kind].Count+1, engine.FailureOf(err).Message
			found[kind] = refused
		}
		return nil
	})
	refused := slices.AppendSeq([]Refused{}, maps.Values(found))
	slices.SortFunc(refused, func(a, b Refused) int {
		return cmp.Or(cmp.Compare(a.Aggregate, b.Aggregate), cmp.Compare(a.Command, b.Command), cmp.Compare(a.Where, b.Where))
	})
	return refused, postgres.Classify("read the stored commands", err)
}

// renamed fails for a body that loses a field in the release which adds an optional one.
// The body alone cannot show that: it looks like one whose field was only dropped.
func renamed(command string, stored engine.StoredCommand, own, previous *shape.Release) error {
	if len(stored.Dropped) == 0 || previous == nil || previous.Commands[command] == nil {
		return nil
	}
	if d := shape.Compare(previous.Commands[command], own.Commands[command]); !stored.Upcast && len(d.Went) > 0 && len(d.Came) > 0 {
		return fmt.Errorf("the field %q went and %q came: add handlers.UpcastCommand", d.Went[0], d.Came[0])
	}
	return nil
}
