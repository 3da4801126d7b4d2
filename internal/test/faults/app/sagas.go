package main

import (
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
)

const (
	timerDelay = 2 * time.Second

	// A slow receiver takes work for one second in each cycle.
	slowCycle = 3 * time.Second
)

type (
	// A step sets the named timer, in place of any of that name, or cancels it.
	step struct {
		Timer  string `json:",omitempty"`
		Cancel bool   `json:",omitempty"`
	}
	stepped struct{ Due time.Time }

	// A note says which step caused it, and by which way it came.
	note  struct{ Cause, Via string }
	noted struct {
		Cause, Via string
		At         time.Time
	}

	gate     struct{ Unlocked bool }
	unlocked struct{}
	passed   struct{}
)

// unavailable makes a receiver slow if its id ends in an odd digit. Work for a
// slow receiver waits in NATS, where a fault can lose it.
func unavailable(id string, now time.Time) error {
	if into := now.Sub(now.Truncate(slowCycle)); into > time.Second && strings.ContainsAny(id[len(id)-1:], "13579") {
		return errors.RetryAfter(slowCycle-into, "the receiver is busy")
	}
	return nil
}

// jobs declares an aggregate whose every step sends a follow-up to the tally of
// the same id, and may set a timer for that tally.
func jobs() handlers.Part {
	a := handlers.NewAggregate[struct{}]("job")
	handlers.On(a, "stepped", func(*struct{}, stepped) {})
	handlers.CreateOrHandle(a, "step", func(ctx *handlers.Context, _ struct{}, c step) (handlers.Events, error) {
		ctx.Send("tally", "note", ctx.AggregateID(), note{ctx.CommandID(), "follow-up"})
		due := ctx.Now().Add(timerDelay).Truncate(time.Microsecond)
		switch {
		case c.Cancel:
			ctx.Cancel(c.Timer)
		case c.Timer != "":
			ctx.Send("tally", "note", ctx.AggregateID(), note{ctx.CommandID(), "timer"}, handlers.At(due), handlers.Timer(c.Timer))
		}
		return handlers.Events{stepped{Due: due}}, nil
	})
	return a
}

// reporter declares a reaction that tells a job's tally of each step. It stops at
// a dead letter, so a stray that counted as one would cost it real events.
func reporter() handlers.Part {
	r := handlers.NewReaction("reporter").StopAtDeadLetter()
	handlers.React(r, func(ctx *handlers.ReactionContext, e event.Of[stepped]) error {
		ctx.Send("tally", "note", e.AggregateID, note{e.CommandID, "reaction"})
		return unavailable(e.AggregateID, ctx.Now())
	})
	return r
}

// tallies declares an aggregate that records every note, and so hides no repeat.
func tallies() handlers.Part {
	a := handlers.NewAggregate[struct{}]("tally")
	handlers.On(a, "noted", func(*struct{}, noted) {})
	handlers.CreateOrHandle(a, "note", func(ctx *handlers.Context, _ struct{}, c note) (handlers.Events, error) {
		return handlers.Events{noted{c.Cause, c.Via, ctx.Now()}}, unavailable(ctx.AggregateID(), ctx.Now())
	})
	return a
}

// gates declares an aggregate whose passes are dead-lettered until it is unlocked.
func gates() handlers.Part {
	a := handlers.NewAggregate[gate]("gate")
	handlers.On(a, "unlocked", func(g *gate, _ unlocked) { g.Unlocked = true })
	handlers.On(a, "passed", func(*gate, passed) {})
	handlers.CreateOrHandle(a, "unlock", func(*handlers.Context, gate, struct{}) (handlers.Events, error) {
		return handlers.Events{unlocked{}}, nil
	})
	handlers.CreateOrHandle(a, "pass", func(ctx *handlers.Context, g gate, _ struct{}) (handlers.Events, error) {
		if !g.Unlocked {
			return nil, errors.Unauthorized("the gate is locked")
		}
		return handlers.Events{passed{}}, unavailable(ctx.AggregateID(), ctx.Now())
	})
	return a
}
