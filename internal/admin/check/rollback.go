package check

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/store/postgres"
)

// Rollback says whether the previous release could run again after this one.
type Rollback struct {
	Safe    bool     `json:"safe"`
	To      string   `json:"to,omitempty"` // the previous build, if one is known
	Reasons []Reason `json:"reasons"`
}

// A Reason is why a release is one-way, and how to split it in two.
type Reason struct {
	Problem string `json:"problem"`
	Fix     string `json:"fix"`
}

// rollback judges the previous release, which may be nil, against what this one stores.
func rollback(own, previous *shape.Release, migrates bool) Rollback {
	r := Rollback{Reasons: []Reason{}}
	if previous != nil {
		r.To = previous.Build
		r.Reasons = append(r.Reasons, oneWayEvents(own, previous)...)
		r.Reasons = append(r.Reasons, oneWayCommands(own, previous)...)
	}
	const upgradeAlone = "upgrade Settle in a release that changes nothing else, and back the database up first"
	switch {
	case migrates:
		r.Reasons = append(r.Reasons, Reason{"this release upgrades Settle's own schema, which the previous one may refuse", upgradeAlone})
	case previous == nil:
		r.Reasons = append(r.Reasons, Reason{"no other release is on record, and one with an earlier Settle may refuse this schema", upgradeAlone})
	}
	r.Safe = len(r.Reasons) == 0
	return r
}

// migratedSince reports whether Settle's schema has been upgraded since a release last started.
func (c Checker) migratedSince(ctx context.Context, release *shape.Release) (migrated bool, err error) {
	err = c.Pool.QueryRow(ctx, c.schema().SQL(`
		SELECT (SELECT max(applied_at) FROM settle.schema_versions) > ALL (SELECT last_started_at FROM settle.releases WHERE build = $1::text)`),
		release.Build).Scan(&migrated)
	return migrated, postgres.Classify("read the schema's versions", err)
}

// oneWayEvents lists the events that own writes and previous would refuse.
func oneWayEvents(own, previous *shape.Release) (reasons []Reason) {
	var written shape.History
	for _, reader := range own.Readers {
		if reader.Writes {
			written.Stored = append(written.Stored, shape.Stored{Event: reader.Event, Shape: reader.Shape})
		}
	}
	for _, p := range written.Judge(previous, nil) {
		reasons = append(reasons, Reason{fmt.Sprintf("this release writes %s, and for the previous one %s", p.Event, p.Problem), split(p, previous)})
	}
	return reasons
}

// oneWayCommands lists the commands that own could leave behind as timers or follow-ups, and previous would not take.
func oneWayCommands(own, previous *shape.Release) (reasons []Reason) {
	for _, name := range slices.Sorted(maps.Keys(own.Commands)) {
		command := own.Commands[name]
		before, known := previous.Commands[name]
		switch {
		case command.Alias, before.Takes(command.Forms[0]):
		case known:
			reasons = append(reasons, Reason{
				fmt.Sprintf("if this release schedules %s, the previous one cannot read its new form", name),
				"first release a build that keeps the old form, and takes the new one with handlers.UpcastCommand",
			})
		default:
			reasons = append(reasons, Reason{
				fmt.Sprintf("if this release schedules %s, the previous one has no such command", name),
				"first release a build that handles the command, or has it as an .Alias, and does not send it",
			})
		}
	}
	return reasons
}

// split says how to make the change behind a problem in two releases that can each be undone.
func split(p shape.Problem, previous *shape.Release) string {
	known := 0
	for previous.Reader(shape.Event{Aggregate: p.Aggregate, Type: p.Type, Version: known + 1}) != nil {
		known++
	}
	switch {
	case known == 0:
		return fmt.Sprintf("first release a build that reads %q and does not write it: with a handlers.On that no handler emits, or as an .Alias of the old name", p.Type)
	case p.Version > known:
		return fmt.Sprintf("release it with handlers.Downcast(event, %d, func(New) Old {...}), and remove that in the next release", known)
	}
	return "make the change a new version, with handlers.Upcast and handlers.Downcast, and remove the downcaster in the next release"
}
