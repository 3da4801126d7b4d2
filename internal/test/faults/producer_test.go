//go:build unix

package faults

import (
	"context"
	"encoding/json"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/wire"
)

const (
	senders        = 64
	publishTimeout = 2 * time.Second
)

// A producer sends a workload's commands, and notes their verdicts.
type producer struct {
	js       jetstream.JetStream
	inbox    string
	commands []check.Command
	answered []atomic.Pointer[time.Time] // by command

	// sending is held for reading by each publish of the workload, and for writing
	// from a loss of NATS's data until the unanswered commands have been sent again.
	sending sync.RWMutex

	distinct  atomic.Uint64 // commands that JetStream has confirmed
	repeated  atomic.Int64  // on purpose
	retried   atomic.Int64  // for want of a confirmation
	refused   atomic.Int64  // of those, the ones that got an answer
	recovered atomic.Int64  // for want of a verdict, after a loss
}

func newProducer(t *testing.T, js jetstream.JetStream, commands []check.Command) *producer {
	t.Helper()
	p := &producer{js: js, inbox: js.Conn().NewInbox(), commands: commands, answered: make([]atomic.Pointer[time.Time], len(commands))}
	_, err := js.Conn().Subscribe(p.inbox, func(m *nats.Msg) {
		var verdict struct {
			CommandID string `json:"command_id"`
		}
		_ = json.Unmarshal(m.Data, &verdict) // then it has no id
		index, err := strconv.Atoi(strings.TrimPrefix(verdict.CommandID, "c"))
		if err != nil || index >= len(commands) {
			t.Errorf("a verdict on no command: %s", m.Data)
			return
		}
		p.answered[index].CompareAndSwap(nil, new(time.Now()))
	})
	require.NoError(t, err)
	return p
}

func message(c *check.Command, replyTo string) *nats.Msg {
	aggregate, id, _ := strings.Cut(c.Stream, "/")
	return &nats.Msg{
		Subject: namespace.CommandSubject(aggregate, c.Name, id),
		Header:  nats.Header{wire.HeaderCommandID: {c.ID}, wire.HeaderReplyTo: {replyTo}},
		Data:    []byte(c.Body),
	}
}

// send returns once JetStream has confirmed the commands with these indexes.
func (p *producer) send(ctx context.Context, indexes []int) error {
	return p.inOrder(ctx, indexes, func(ctx context.Context, c *check.Command) error {
		p.sending.RLock()
		defer p.sending.RUnlock()
		if c.SentAt.IsZero() {
			c.SentAt = time.Now()
		}
		if err := p.publish(ctx, c); err != nil {
			return err
		}
		if c.Sequence == 0 {
			c.Sequence = p.distinct.Add(1)
		} else {
			p.repeated.Add(1)
		}
		return nil
	})
}

// resendAfter does what the manual asks of a producer when NATS has lost data. It
// sends nothing while restart brings NATS back. Then it sends each command that has
// no verdict again, in order and ahead of any new one.
func (p *producer) resendAfter(ctx context.Context, restart func() error) error {
	p.sending.Lock()
	defer p.sending.Unlock()
	if err := restart(); err != nil {
		return err
	}
	var unanswered []int
	for i := range p.commands {
		if p.commands[i].Sequence != 0 && p.answered[i].Load() == nil {
			unanswered = append(unanswered, i)
		}
	}
	p.recovered.Add(int64(len(unanswered)))
	return p.inOrder(ctx, unanswered, p.publish)
}

// inOrder publishes an aggregate's next command only when the last is confirmed.
// So the order of their first copies is known, even if some were stored without a
// confirmation.
func (p *producer) inOrder(ctx context.Context, indexes []int, publish func(context.Context, *check.Command) error) error {
	var queues [senders][]*check.Command
	for _, i := range indexes {
		sender := crc32.ChecksumIEEE([]byte(p.commands[i].Stream)) % senders
		queues[sender] = append(queues[sender], &p.commands[i])
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, queue := range queues {
		group.Go(func() error {
			for _, c := range queue {
				if err := await(ctx, "JetStream to store a command", func(ctx context.Context) error { return publish(ctx, c) }); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func (p *producer) publish(ctx context.Context, c *check.Command) error {
	ctx, cancel := context.WithTimeout(ctx, publishTimeout)
	defer cancel()
	_, err := p.js.PublishMsg(ctx, message(c, p.inbox))
	if err != nil {
		p.retried.Add(1)
	}
	if err != nil && ctx.Err() == nil {
		p.refused.Add(1)
	}
	return err
}

// sent returns the commands, with the times of their verdicts.
func (p *producer) sent() []check.Command {
	commands := slices.Clone(p.commands)
	for i := range commands {
		if at := p.answered[i].Load(); at != nil {
			commands[i].AnsweredAt = *at
		}
	}
	return commands
}
