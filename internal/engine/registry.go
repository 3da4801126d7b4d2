package engine

import (
	"maps"
	"reflect"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/lossless"
	"github.com/settle/settle/internal/engine/shape"
)

// A Registry is an application's checked definitions. Goroutines may share it.
type Registry struct {
	// MaxEventBytes limits the data of an event, the body of a message and the
	// value of a lookup. Set it before the first decision.
	MaxEventBytes int

	// Build returns the id of this build, which can be slow to find. Set it before the first decision.
	Build func() string

	// ReuseStates lets a decision take over the memory of an uncommitted state that it follows. Each state then
	// keeps those before it alive, until [State.MarkCommitted]. Set it before the first decision.
	ReuseStates bool

	// OnMutation, if set, is told of each handler that changes the state it was
	// given. Finding out is slow, so it is for tests.
	OnMutation func(field string)

	aggregates  map[string]*aggregate
	subscribers []*Subscriber
	sources     []*SourceDef
	inboxes     map[string]inbox
	personal    []personalType
	headers     []string
	carried     []string            // those of the headers that go on to events and messages
	chain       message.HandlerFunc // nil if there is no middleware
}

type aggregate struct {
	AggregateDef
	zero       any
	shape      func() string         // see [Registry.Shape]
	mayOverlap bool                  // the state is copied by reflection, so it needs checkOverlap
	commands   map[string]*command   // by name and alias
	events     map[string]*eventType // by name and alias
	eventOf    map[reflect.Type]*eventType
}

type command struct {
	CommandDef
	schema  *body.Schema
	schemas []*body.Schema // schema, then that of each upcaster
}

type eventType struct {
	EventDef
	forms  []form         // of each version, from 1
	writes int            // the version that new events are stored as
	plan   *lossless.Plan // of that version
}

// A form is the type of one version of an event.
type form struct {
	goType    reflect.Type
	schema    *body.Schema
	shape     *shape.Shape
	unmarshal unmarshaler
}

func (r *Registry) command(aggregate, name string) *command {
	if a := r.aggregates[aggregate]; a != nil {
		return a.commands[name]
	}
	return nil
}

// Knows reports whether a command has a handler, under this name or alias.
func (r *Registry) Knows(aggregate, command string) bool { return r.command(aggregate, command) != nil }

// Creates reports whether a command can bring its aggregate into being.
func (r *Registry) Creates(aggregate, command string) bool {
	c := r.command(aggregate, command)
	return c != nil && c.Needs != MustExist
}

// StopsAtDeadLetter reports whether an aggregate takes no further commands
// while it has an open dead letter.
func (r *Registry) StopsAtDeadLetter(aggregate string) bool {
	if s, _ := r.Inbox(aggregate); s != nil {
		return s.StopsAtDeadLetter
	}
	a := r.aggregates[aggregate]
	return a != nil && a.StopsAtDeadLetter
}

// AllowedHeaders lists the headers that handlers see beside Settle's own, in the
// spelling that [Input.Headers] must use.
func (r *Registry) AllowedHeaders() []string { return slices.Clone(r.headers) }

// Schema returns the schema of a command's body, or nil if it is unknown.
func (r *Registry) Schema(aggregate, command string) *body.Schema {
	if c := r.command(aggregate, command); c != nil {
		return c.schema
	}
	return nil
}

// TakesKey reports whether a command's body may have this key at its top level.
func (r *Registry) TakesKey(aggregate, command, key string) bool {
	schema := r.Schema(aggregate, command)
	return schema != nil && (schema.Kind != body.Object || schema.Field(key) != nil)
}

// SameCommand reports whether two commands to one aggregate are equal: the
// same JSON value, or bodies that the handler could not tell apart, such as with
// keys in another letter case. An alias is the same as its name.
func (r *Registry) SameCommand(aggregate, nameA string, bodyA []byte, nameB string, bodyB []byte) bool {
	c := r.command(aggregate, nameA)
	if nameA != nameB && (c == nil || c != r.command(aggregate, nameB)) {
		return false
	}
	if same := body.Equal(bodyA, bodyB); same || c == nil {
		return same
	}
	a, errA := c.decode(bodyA)
	b, errB := c.decode(bodyB)
	return errA == nil && errB == nil && reflect.DeepEqual(a, b)
}

// An AggregateInfo describes an aggregate. Its lists are sorted by name.
type AggregateInfo struct {
	Name     string
	Commands []CommandInfo
	Events   []EventInfo
}

// A CommandInfo describes a command.
type CommandInfo struct {
	Name    string
	Aliases []string
	Creates bool
	Schema  *body.Schema
}

// An EventInfo describes the version of an event that this build writes.
type EventInfo struct {
	Name    string
	Aliases []string
	Version int
	Schema  *body.Schema
}

// AggregateNames lists the aggregates, sorted.
func (r *Registry) AggregateNames() []string { return slices.Sorted(maps.Keys(r.aggregates)) }

// Aggregates describes the application, sorted by name.
func (r *Registry) Aggregates() []AggregateInfo {
	var infos []AggregateInfo
	for _, name := range r.AggregateNames() {
		a, info := r.aggregates[name], AggregateInfo{Name: name}
		for _, name := range slices.Sorted(maps.Keys(a.commands)) {
			if c := a.commands[name]; c.Name == name {
				info.Commands = append(info.Commands, CommandInfo{name, slices.Clone(c.Aliases), c.Needs != MustExist, c.schema})
			}
		}
		for _, name := range slices.Sorted(maps.Keys(a.events)) {
			if e := a.events[name]; e.Name == name {
				info.Events = append(info.Events, EventInfo{name, slices.Clone(e.Aliases), e.writes, e.forms[e.writes-1].schema})
			}
		}
		infos = append(infos, info)
	}
	return infos
}

// Catalog lists what this build understands, for other replicas to compare with.
// The keys are "aggregate account", "event account.opened v1" (both with the
// value "1") and "command account.deposit", with its schema's fingerprint. Read
// models and reactions add keys that start with "subscriber".
func (r *Registry) Catalog() map[string]string {
	catalog := map[string]string{}
	for _, a := range r.aggregates {
		catalog[aggregateKey(a.Name)] = "1"
		for name, c := range a.commands {
			catalog[CommandKey(a.Name, name)] = c.schema.Fingerprint()
		}
		for name, e := range a.events {
			for version := range e.forms {
				catalog[eventKey(a.Name, name, version+1)] = "1"
			}
		}
	}
	for _, s := range r.subscribers {
		s.addToCatalog(catalog)
	}
	for _, s := range r.sources {
		r.addSourceToCatalog(s, catalog)
	}
	return catalog
}

func aggregateKey(name string) string { return "aggregate " + name }

// CommandKey returns a command's key in [Registry.Catalog].
func CommandKey(aggregate, name string) string { return "command " + aggregate + "." + name }

func eventKey(aggregate, name string, version int) string {
	return "event " + shape.Event{Aggregate: aggregate, Type: name, Version: version}.String()
}
