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
	// A round that holds locks must not wait for a second connection, which the pool may lack.
	if from := r.source(q.stream); from.ready() || from.First != nil || r.holdsLocks {
		q.answer <- from
		return
	}
	r.requests = append(r.requests, q)
	r.workers.standBy()
}

// answerRequests reads the first page of each stream that handlers wait for. If
// that fails, each handler reads for itself, and the failure is its own to meet.
func (r *round) answerRequests() {
	sources := postgres.Column(r.requests, func(q *loadRequest) source { return r.source(q.stream) })
	statements := postgres.NewPinnedBatch()
	done := queueFirstPages(statements, r.view.states.loader, sources)
	if r.batch.db.send(r.view.states.ctx, "load events", statements) == nil {
		done()
	}
	for i, q := range r.requests {
		q.answer <- sources[i]
	}
	r.requests, r.workers.standingBy = nil, 0
}
