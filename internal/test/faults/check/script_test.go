package check

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// A script writes the evidence of a run, one command after another.
type script struct{ Evidence }

func second(n int) time.Time { return time.Unix(int64(n), 0).UTC() }

// send records a command and its verdict. The nth is sent at second 10n, and is
// answered a second later.
func (s *script) send(c Command, outcome string) {
	n := len(s.Sent) + 1
	c.Sequence, c.SentAt, c.AnsweredAt = uint64(n), second(10*n), second(10*n+1)
	s.Sent = append(s.Sent, c)
	s.Journal = append(s.Journal, Decision{Stream: c.Stream, CommandID: c.ID, Outcome: outcome})
}

func (s *script) commit(stream, eventType, commandID, data string) {
	if s.Heads == nil {
		s.Heads = map[string]int64{}
	}
	s.Heads[stream]++
	e := Event{stream, s.Heads[stream], fmt.Sprint("e", len(s.Events)), eventType, commandID, data}
	s.Events, s.PublishedEvents = append(s.Events, e), append(s.PublishedEvents, e)
}

func (e *Evidence) command(id string) *Command {
	return &e.Sent[slices.IndexFunc(e.Sent, func(c Command) bool { return c.ID == id })]
}

// event returns the index of the first event whose data has the text.
func (e *Evidence) event(text string) int {
	return slices.IndexFunc(e.Events, func(e Event) bool { return strings.Contains(e.Data, text) })
}
