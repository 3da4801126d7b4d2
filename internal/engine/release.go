package engine

import (
	"maps"
	"slices"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine/shape"
)

// Release describes the events and commands that this build reads and writes.
func (r *Registry) Release() *shape.Release {
	release := &shape.Release{Build: r.Build(), Commands: map[string]shape.Command{}}
	for _, name := range r.AggregateNames() {
		a := r.aggregates[name]
		for name, c := range a.commands {
			command := shape.Command{Alias: name != c.Name}
			for _, schema := range c.schemas {
				command.Forms = append(command.Forms, shape.Of(schema))
			}
			release.Commands[a.Name+"."+name] = command
		}
		for _, name := range slices.Sorted(maps.Keys(a.events)) {
			e := a.events[name]
			for i, form := range e.forms {
				release.Readers = append(release.Readers, shape.Reader{
					Event: shape.Event{Aggregate: a.Name, Type: name, Version: i + 1},
					Shape: form.shape, Writes: name == e.Name && i+1 == e.writes, Dropped: e.Dropped[i+1], Retyped: e.Retyped[i+1],
				})
			}
		}
	}
	return release
}

// Written returns the shape in which this build writes an event of its own.
func (r *Registry) Written(e shape.Event) *shape.Shape {
	return r.aggregates[e.Aggregate].events[e.Type].forms[e.Version-1].shape
}

// Infer returns the shape of an event that was stored with none. See [shape.Infer].
func (r *Registry) Infer(record *event.Record) *shape.Shape {
	return shape.Infer(r.schemaOf(record), record.Data)
}
