package check

import "time"

// An order checks one kind of work that commands cause: that it is done once for
// each command, in the order of each aggregate's commands.
type order struct {
	*checker
	place  Place
	done   map[*Command]bool
	latest map[string]*Command
}

func (c *checker) newOrder(place Place) *order {
	return &order{c, place, map[*Command]bool{}, map[string]*Command{}}
}

func (o *order) add(cause *Command) {
	if o.done[cause] {
		o.found(Repeated, o.place, "the one for %s", cause)
		return
	}
	if before := o.latest[cause.Stream]; cause.overtaken(before) {
		o.found(Reordered, o.place, "the one for %s follows the one for %s", cause, before)
	}
	o.done[cause], o.latest[cause.Stream] = true, cause
}

// wantAll wants the work done for every command of a name.
func (o *order) wantAll(name string) {
	for i := range o.Sent {
		if cause := &o.Sent[i]; cause.Name == name && !o.done[cause] {
			o.found(Lost, o.place, "the one for %s", cause)
		}
	}
}

// sagas wants each step of a job to reach that job's tally by a follow-up and by
// a reaction, and by a timer if it set one.
func (c *checker) sagas() {
	due := map[string]time.Time{} // by command id
	for _, e := range c.Events {
		if e.Type == "stepped" {
			due[e.CommandID] = decode[struct{ Due time.Time }](c, e).Due
		}
	}
	followUps, reactions, timers := c.newOrder(FollowUps), c.newOrder(Reactions), c.newOrder(Timers)
	ways := map[string]*order{"follow-up": followUps, "reaction": reactions, "timer": timers}
	for _, e := range c.Events {
		if !is("tally", e.Stream) {
			continue
		}
		note := decode[struct {
			Cause, Via string
			At         time.Time
		}](c, e)
		cause, way := c.sent[note.Cause], ways[note.Via]
		if cause == nil || way == nil || cause.Stream != "job/"+idOf(e.Stream) || way == timers && !cause.setsTimer() {
			c.found(Wrong, Events, "no step called for %+v", e)
			continue
		}
		if way == timers && note.At.Before(due[cause.ID]) {
			c.found(Wrong, Timers, "the one for %s fired at %s, and was due at %s", cause, note.At, due[cause.ID])
		}
		way.add(cause)
	}
	followUps.wantAll("step")
	reactions.wantAll("step")
	c.timers(timers.done, due)
}

func (c *Command) setsTimer() bool { return c.Timer != "" && !c.Cancel }

// timers wants a timer to fire unless a later step cancelled or replaced it, and
// not to fire if that step had its verdict before the timer was due. A step that
// came later than that may or may not have caught the timer.
func (c *checker) timers(fired map[*Command]bool, due map[string]time.Time) {
	next := map[[2]string]*Command{} // the following step that names a job's timer
	for i := len(c.Sent) - 1; i >= 0; i-- {
		step := &c.Sent[i]
		if step.Timer == "" {
			continue
		}
		timer := [2]string{step.Stream, step.Timer}
		switch withdrawer := next[timer]; {
		case withdrawer == nil && step.setsTimer() && !fired[step]:
			c.found(Lost, Timers, "the one for %s", step)
		case withdrawer != nil && fired[step] && withdrawer.answeredBefore(due[step.ID]):
			c.found(Wrong, Timers, "the one for %s fired, though %s withdrew it in time", step, withdrawer)
		}
		next[timer] = step
	}
}
