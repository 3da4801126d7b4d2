package consumer

import (
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/postgres"
)

// A batch reads the addressed aggregates before its first round. Which others the handlers
// load is known only as they run. Those that are not cached are gathered, and read together too.

// A loadRequest is a handler's wait for another aggregate than its own.
type loadRequest struct {
	stream event.StreamID
	answer chan<- source
}

// requestLoad asks the round where a stream's state comes from. It reports false if the round has ended.
func (l link) requestLoad(stream event.StreamID) (source, bool) {
	answer := make(chan source, 1)
	l.report(report{question: func(r *round) { r.takeRequest(loadRequest{stream, answer}) }})
	return awaitAnswer(l, answer)
}

func (r *round) takeRequest(q loadRequest) {
	if from := r.source(q.stream); from.ready() || from.First != nil {
		q.answer <- from
		return
	}
	r.requests = append(r.requests, q)
	r.workers.standBy()
}

// answerRequests reads the first page of each stream that handlers wait for. The round goes on meanwhile,
// and may end first. If the read fails, each handler reads for itself, and the failure is its own to meet.
func (r *round) answerRequests() {
	var sources []source
	requests, place := r.requests, map[event.StreamID]int{}
	for _, q := range requests {
		if _, known := place[q.stream]; !known {
			place[q.stream], sources = len(sources), append(sources, r.source(q.stream))
		}
	}
	r.requests, r.workers.standingBy = nil, 0

	db, states := r.batch.db, r.view.states
	go func() {
		statements := postgres.NewPinnedBatch()
		done := queueFirstPages(statements, states.loader, sources)
		if db.send(states.ctx, "load events", statements) == nil {
			done()
		}
		for _, q := range requests {
			q.answer <- sources[place[q.stream]]
		}
	}()
}
