package settletest

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/settle/settle/internal/engine"
)

// repeats is how often a command is decided. Go yields the two keys of a small
// map in the same order seven times in eight, so it takes many runs to see both.
const repeats = 100

// decide runs a command, and fails the test unless its handler is pure.
func (s *Scenario) decide(name string, in engine.Input) engine.Decision {
	s.t.Helper()
	var mutated string
	s.registry.OnMutation = func(field string) { mutated = field }
	first := s.registry.Decide(context.Background(), in, &s.env)
	s.registry.OnMutation = nil
	if mutated != "" {
		s.t.Fatalf("%s: the handler changed %s. That change is lost: only events change an aggregate", name, mutated)
	}
	if s.env.unstubbed != nil {
		s.t.Fatalf("%s: %v", name, s.env.unstubbed)
	}
	want := summary(first)
	for range repeats - 1 {
		again := s.registry.Decide(context.Background(), in, &s.env)
		if got := summary(again); got != want {
			s.t.Fatalf("%s: the handler is not deterministic. Take the time, ids and outside facts from its Context, "+
				"and sort the keys of maps.\nOnce:\n%sThen:\n%s", name, want, got)
		}
		for i, read := range first.Reads {
			// A state with a NaN or a function does not even equal its own copy.
			state := read.After.Value()
			if !reflect.DeepEqual(state, again.Reads[i].After.Value()) && reflect.DeepEqual(state, engine.DeepCopy(state)) {
				s.t.Fatalf("%s: an applier is not deterministic: the same events gave %s two different states", name, read.After.Stream)
			}
		}
	}
	return first
}

// summary writes out everything that replay would compare.
func summary(d engine.Decision) string {
	var out strings.Builder
	for _, read := range d.Reads {
		fmt.Fprintf(&out, "\tread %s\n", read.Before.Stream)
	}
	var claims []string // their order is not compared
	for _, c := range d.Claims {
		claims = append(claims, fmt.Sprintf("\tkey %x: held by %q, then by %q\n", c.Key[:4], c.Before.ID, c.After.ID))
	}
	slices.Sort(claims)
	out.WriteString(strings.Join(claims, ""))
	for _, e := range d.Events {
		fmt.Fprintf(&out, "\tevent %s of %s: %s\n", e.Type, e.Stream, e.Data)
	}
	for _, m := range d.Messages {
		fmt.Fprintf(&out, "\t%s %v\n", describeMessage(m), m.Headers)
	}
	if f := engine.FailureOf(d.Err); f != nil {
		fmt.Fprintf(&out, "\terror %s: %s\n", f.Code, f.Message)
	}
	return out.String()
}
