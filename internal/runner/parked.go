package runner

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"
)

const concurrentFetches = 32

// fetchParked gives each run its commands, reading the parked ones from the
// stream again. If that fails the session ends, and its successor starts over.
func (r *Runner) fetchParked(ctx context.Context, runs []*run) {
	var fetches errgroup.Group
	fetches.SetLimit(concurrentFetches)
	for _, run := range runs {
		run.commands = make([]*command, len(run.tickets))
		for i, t := range run.tickets {
			if run.commands[i] = t.command; t.command == nil {
				fetches.Go(func() error {
					run.commands[i] = r.fetch(ctx, run.lane.session, t.seq)
					return nil
				})
			}
		}
	}
	_ = fetches.Wait() // each fetch deals with its own failure
}

func (r *Runner) fetch(ctx context.Context, s *session, seq uint64) *command {
	if s.ctx.Err() != nil {
		return &command{}
	}
	m, err := r.getMessage(ctx, seq)
	if err != nil {
		// Not finding it may be a lagging replica's answer, so only a new
		// consumer can say that it is gone.
		s.cancel(fmt.Errorf("fetch a parked command: %w", err))
		return &command{}
	}
	return r.read(m, r.config.Namespace.ParseAddress(m.subject))
}

// getMessage is the client library's GetMsg, except that it also returns a
// message whose headers cannot be read.
func (r *Runner) getMessage(ctx context.Context, seq uint64) (message, error) {
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	reply, err := r.config.NATS.RequestWithContext(ctx, "$JS.API.STREAM.MSG.GET."+r.config.Namespace.CommandStream(), fmt.Appendf(nil, `{"seq":%d}`, seq))
	if err != nil {
		return message{}, err
	}
	var answer struct {
		Error   *jetstream.APIError `json:"error"`
		Message struct {
			Subject string    `json:"subject"`
			Headers []byte    `json:"hdrs"`
			Data    []byte    `json:"data"`
			Time    time.Time `json:"time"`
		} `json:"message"`
	}
	if err := json.Unmarshal(reply.Data, &answer); err != nil {
		return message{}, err
	}
	if answer.Error != nil {
		return message{}, answer.Error
	}
	stored := answer.Message
	m := message{subject: stored.Subject, data: stored.Data, seq: seq, stored: stored.Time.UnixNano()}
	if len(stored.Headers) > 0 {
		if m.headers, err = nats.DecodeHeadersMsg(stored.Headers); err != nil {
			m.garbled = stored.Headers
		}
	}
	return m, nil
}
