package check

import (
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/postgres"
)

const (
	// maxRecent is the most decisions that a check replays unless it is given a time.
	maxRecent   = 100_000
	maxExamples = 20
)

// recentAges are tried in turn, until one holds at most maxRecent decisions.
var recentAges = []time.Duration{7 * 24 * time.Hour, 24 * time.Hour, 4 * time.Hour, time.Hour, 10 * time.Minute, time.Minute, 10 * time.Second, time.Second}

// Decisions sums up a replay.
type Decisions struct {
	Since    time.Time `json:"since"`
	Replayed int       `json:"replayed"`
	Changed  int       `json:"changed"` // or could not be replayed

	// ChangedEarlier counts the changed decisions of builds that have been replaced, which do
	// not fail the check: the change may be one that is deployed already. It is 0 with [Checker.Since].
	ChangedEarlier int `json:"changed_earlier"`

	ByCommand map[string]int   `json:"by_command"` // Changed, by "aggregate.command"
	Examples  []*replay.Result `json:"examples"`

	progress progress
}

func (c Checker) decisions(ctx context.Context, history []shape.Release) (d Decisions, err error) {
	d = Decisions{Since: c.Since, ByCommand: map[string]int{}, Examples: []*replay.Result{}}
	deployed := func(*replay.Result) bool { return false }
	if c.Since.IsZero() {
		var running string
		d.Since, running, err = c.recent(ctx)
		if err != nil {
			return d, err
		}
		deployed, err = c.deployed(ctx, d.Since, running, history)
		if err != nil {
			return d, err
		}
	}
	d.progress.began = time.Now()
	err = c.replay(ctx, replay.Selection{Since: d.Since}, func(r *replay.Result, changed bool) error {
		d.progress.saw(r)
		if r.Status != replay.NoComparison {
			d.Replayed++
		}
		switch {
		case !changed:
		case deployed(r):
			d.ChangedEarlier++
		default:
			d.Changed++
			d.ByCommand[r.Aggregate+"."+r.Command]++
			if len(d.Examples) < maxExamples {
				d.Examples = append(d.Examples, r)
			}
		}
		return nil
	})
	return d, err
}

// recent returns where the recent decisions begin, and the build that made the latest.
func (c Checker) recent(ctx context.Context) (since time.Time, build string, err error) {
	for _, age := range recentAges {
		var count int
		err = c.Pool.QueryRow(ctx, c.schema().SQL(`
			SELECT now() - $1::interval, count(*), coalesce((array_agg(build ORDER BY seq DESC))[1], '')
			FROM (SELECT seq, build FROM settle.journal WHERE decided_at >= now() - $1::interval LIMIT $2::integer + 1) recent`),
			age, maxRecent).Scan(&since, &count, &build)
		if err != nil || count <= maxRecent {
			break
		}
	}
	return since.UTC(), build, postgres.Classify("count the recent decisions", err)
}

// deployed returns a test of whether a decision's change may be deployed already. That is so if an earlier build
// made the decision, and the running build is this one, lacks the command, or has decided other commands of that name.
func (c Checker) deployed(ctx context.Context, since time.Time, running string, history []shape.Release) (func(*replay.Result) bool, error) {
	var (
		decided            = map[*body.Schema]bool{} // a command and its aliases have one schema
		aggregate, command string
	)
	rows, _ := c.Pool.Query(ctx, c.schema().SQL(`
		SELECT DISTINCT split_part(stream, '/', 1), command FROM settle.journal WHERE decided_at >= $1::timestamptz AND build = $2::text AND handled`), since, running)
	_, err := pgx.ForEachRow(rows, []any{&aggregate, &command}, func() error {
		decided[c.Registry.Schema(aggregate, command)] = true
		return nil
	})
	removed := func(r *replay.Result) bool {
		return len(history) > 0 && history[0].Commands[r.Aggregate+"."+r.Command].Forms == nil
	}
	return func(r *replay.Result) bool {
		return r.Build != running && (running == c.Registry.Build() || removed(r) || decided[c.Registry.Schema(r.Aggregate, r.Command)])
	}, postgres.Classify("list the running build's commands", err)
}

func (c Checker) replay(ctx context.Context, s replay.Selection, use func(r *replay.Result, changed bool) error) error {
	_, err := c.Replayer.Run(ctx, replay.NewDatabase(c.Pool, c.schema()), s, replay.Observer{Result: func(r *replay.Result) error {
		changed := r.Status.Finding() && !c.onlyReshaped(r)
		if misfit := c.misfit(r); misfit != nil && !changed {
			cause := replay.Cause{Kind: replay.BodyRefused, Detail: "producers still send this form: " + misfit.Error()}
			r.Status, r.Delta, r.Causes, changed = replay.ReplayFailed, nil, []replay.Cause{cause}, true
		}
		return use(r, changed)
	}})
	return err
}

// misfit returns why this build would refuse a producer's body, which replay reads as leniently as a stored one, or nil.
func (c Checker) misfit(r *replay.Result) *engine.Unknown {
	if r.Status == replay.NoComparison || r.ProducerBody == nil || !c.Registry.Knows(r.Aggregate, r.Command) {
		return nil
	}
	unknown, _ := errors.AsType[*engine.Unknown](c.Registry.Check(r.Aggregate, r.Command, r.ProducerBody))
	return unknown
}

// onlyReshaped reports whether this build reads the original's events and follow-ups as just
// those that it makes itself. They then differ only in dropped fields, empty new ones, or an upcast.
func (c Checker) onlyReshaped(r *replay.Result) bool {
	if r.Status != replay.Mismatch || r.Delta.Outcome != nil {
		return false
	}
	return slices.EqualFunc(r.Original.Events, r.Replayed.Events, func(a, b replay.Event) bool {
		_, x, errA := c.Registry.DecodeEvent(a.Record())
		_, y, errB := c.Registry.DecodeEvent(b.Record())
		return errA == nil && errB == nil && a.Stream == b.Stream && reflect.DeepEqual(x, y)
	}) && slices.EqualFunc(r.Original.Messages, r.Replayed.Messages, func(a, b replay.Message) bool {
		x, errA := c.Registry.ReadStored(a.Stream.Aggregate, a.Command, a.Body)
		y, errB := c.Registry.ReadStored(b.Stream.Aggregate, b.Command, b.Body)
		if errA == nil && errB == nil && reflect.DeepEqual(x.Value, y.Value) &&
			c.Registry.Schema(a.Stream.Aggregate, a.Command) == c.Registry.Schema(b.Stream.Aggregate, b.Command) { // the same command, perhaps under an alias
			a.Command, a.Body = b.Command, b.Body
		}
		return reflect.DeepEqual(a, b)
	})
}
