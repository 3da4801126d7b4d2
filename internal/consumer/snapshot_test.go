package consumer_test

import (
	"fmt"
	"testing"

	"github.com/settle/settle/handlers"
)

func TestTheSnapshotWarningNamesTheFieldApartFromTheError(t *testing.T) {
	type hidden struct{ count int }
	type opaque struct{ Reason fmt.Stringer }
	t.Run("lost", func(t *testing.T) { warnsOf(t, `the field count`, func(s *hidden) { s.count++ }) })
	t.Run("unreadable", func(t *testing.T) { warnsOf(t, `the field Reason`, func(s *opaque) { s.Reason = reason{} }) })
}

type reason struct{}

func (reason) String() string { return "" }

// warnsOf expects the part in an attribute of its own, since the server's logger leaves out an error's text.
func warnsOf[S any](t *testing.T, part string, apply func(*S)) {
	w, log := newWorld(t), &logBuffer{}
	a := handlers.NewAggregate[S]("list")
	handlers.On(a, "added", func(s *S, _ added) { apply(s) })
	handlers.CreateOrHandle(a, "add", func(_ *handlers.Context, _ S, c add) (handlers.Events, error) { return handlers.Events{added(c)}, nil })
	s := running(a)
	s.Logger = log.logger()
	w.start(s)
	w.add("a", numbers(128)...)
	log.await(t, `reason="`+part)
}
