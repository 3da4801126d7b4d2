// Package client sends commands to a Settle service and waits for their verdicts.
//
// No SDK is needed to send a command: any NATS client can publish one. This
// package adds what is easy to get wrong. Each command gets an id, so that it
// takes effect once however often it is sent. A publish that NATS did not
// confirm is repeated, and so is a command whose verdict may have been lost.
//
// [Client.Send] waits for the verdict, and [Client.Publish] only until NATS has
// stored the command. [Client.SendAll] and [Client.PublishAll] do the same for
// many commands at once, and keep the order of each aggregate's commands.
//
// If the context has an OpenTelemetry span, the command continues its trace.
package client

import (
	"cmp"
	"context"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	defaultStoreTimeout = 10 * time.Second
	defaultResendAfter  = 2 * time.Second
	defaultWindow       = 2048

	ackTimeout          = 2 * time.Second // for one publish
	firstRepublishDelay = 25 * time.Millisecond
	maxResendDelay      = 30 * time.Second
	maxRepublishDelay   = time.Second
)

// Options adjust a [Client]. The zero value suits a service with default settings.
type Options struct {
	_ [0]func()

	// Namespace is the service's. The default is "settle".
	Namespace string

	// MaxBody is the service's limit on a body, in bytes. The default is 512 KiB.
	MaxBody int

	// StoreTimeout bounds the attempts to store one command. The default is 10 s.
	StoreTimeout time.Duration

	// VerdictTimeout bounds the wait for the verdict of a stored command. By
	// default only the context does.
	VerdictTimeout time.Duration

	// ResendAfter is about how long to wait for a verdict before sending the
	// command again under the same id. It doubles up to 30 s. The default is 2 s.
	ResendAfter time.Duration

	// Window is how many commands one SendAll or PublishAll has in flight. The
	// default is 2048.
	Window int
}

// A Client sends commands. It is safe for concurrent use, and one is enough for
// a process.
type Client struct {
	options   Options
	namespace wire.Namespace
	js        jetstream.JetStream
	inbox     *inbox
}

// New returns a client that works over conn, which stays the caller's to close.
// If conn has a custom inbox prefix, the service's --inbox-prefix must allow it.
func New(conn *nats.Conn, options Options) (*Client, error) {
	namespace, err := wire.ParseNamespace(options.Namespace)
	switch {
	case err != nil:
		return nil, err
	case conn == nil:
		return nil, errors.New("client: the NATS connection is nil")
	case options.MaxBody < 0 || options.Window < 0 || min(options.StoreTimeout, options.VerdictTimeout, options.ResendAfter) < 0:
		return nil, errors.New("client: no option may be negative")
	}
	options.MaxBody = cmp.Or(options.MaxBody, wire.DefaultMaxBody)
	options.StoreTimeout = cmp.Or(options.StoreTimeout, defaultStoreTimeout)
	options.ResendAfter = cmp.Or(options.ResendAfter, defaultResendAfter)
	options.Window = cmp.Or(options.Window, defaultWindow)
	js := broker.API{}.Open(conn) // the client only publishes, which is the same in every domain
	return &Client{options: options, namespace: namespace, js: js, inbox: newInbox(conn)}, nil
}

// Close ends the subscription for verdicts. Calls that wait for one return
// [ErrPending], and later calls fail with [ErrClosed].
func (c *Client) Close() { c.inbox.close() }

// Check returns the error with which Send and Publish would refuse the command
// before sending it, if any. It knows nothing of the command's schema.
func (c *Client) Check(command Command) error {
	_, err := c.encode(command)
	return err
}

// Publish returns the command's id once NATS has stored the command. From then
// on the service owes it a verdict.
//
// After [ErrUnconfirmed] the id is returned too: publish again under that id.
func (c *Client) Publish(ctx context.Context, command Command) (id string, err error) {
	m, err := c.encode(command)
	if err != nil {
		return command.ID, err
	}
	return m.id, c.store(ctx, m)
}

// Send stores the command and waits for its verdict. The error is nil only if
// the command was applied. The verdict's Outcome tells the other cases apart:
//
//   - [Rejected] or [DeadLettered]: the error is [Verdict.Err].
//   - [Pending]: the command is stored and the wait is over. The error is [ErrPending].
//   - Empty: the command was refused and is not stored, or the error is [ErrUnconfirmed].
//
// Sending again with the verdict's CommandID is always safe.
func (c *Client) Send(ctx context.Context, command Command) (Verdict, error) {
	m, err := c.encode(command)
	if err != nil {
		return Verdict{CommandID: command.ID, Aggregate: command.Aggregate, AggregateID: command.AggregateID}, err
	}
	return c.send(ctx, m, func(error) {})
}

// send calls stored once, as soon as the command is stored or has failed to be.
func (c *Client) send(ctx context.Context, m *message, stored func(error)) (Verdict, error) {
	reply, err := c.inbox.expect()
	if err == nil {
		defer c.inbox.forget(reply)
		m.header.Set(wire.HeaderReplyTo, reply.subject)
		err = c.store(ctx, m)
	}
	stored(err)
	if err != nil {
		return m.verdict(""), err
	}
	return c.await(ctx, m, reply)
}

// await resends while it waits, because a verdict is sent at most once and the
// service answers a known id with the verdict that it has on record.
func (c *Client) await(ctx context.Context, m *message, reply *reply) (Verdict, error) {
	if c.options.VerdictTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.options.VerdictTimeout)
		defer cancel()
	}
	delays := wait.Backoff(c.options.ResendAfter, max(c.options.ResendAfter, maxResendDelay))
	resend := time.NewTimer(delays.NextBackOff())
	defer resend.Stop()
	for {
		var cause error
		select {
		case verdict := <-reply.verdict:
			return verdict, verdict.Err()
		case <-resend.C:
			_ = c.publish(ctx, m) // the command is stored already, so a failure only delays the answer
			resend.Reset(delays.NextBackOff())
			continue
		case <-ctx.Done():
			cause = context.Cause(ctx)
		case <-c.inbox.closed:
			cause = ErrClosed
		}
		select {
		case verdict := <-reply.verdict:
			return verdict, verdict.Err()
		default:
			return m.verdict(Pending), pending(m.id, cause)
		}
	}
}

// store publishes until NATS confirms, refuses for good, or time runs out.
func (c *Client) store(ctx context.Context, m *message) (err error) {
	if c.inbox.isClosed() {
		return errors.Transport(errors.Permanent, "", ErrClosed)
	}
	if ctx.Err() != nil {
		return errors.Transport(errors.Retryable, "the command was not sent", context.Cause(ctx))
	}
	end := m.trace(ctx)
	defer func() { end(err) }()
	ctx, cancel := context.WithTimeout(ctx, c.options.StoreTimeout)
	defer cancel()
	var reason error
	retryable := func(err error) bool { return errors.IsRetryable(err) && !c.js.Conn().IsClosed() }
	err = wait.Retry(ctx, wait.Backoff(firstRepublishDelay, maxRepublishDelay), retryable, func() error {
		err := c.publish(ctx, m)
		if reason == nil || ctx.Err() == nil { // an attempt that was cut short explains less than the one before
			reason = err
		}
		return err
	})
	if err == nil || errors.Describe(err).Class == errors.Permanent {
		return err
	}
	return unconfirmed(m.id, c.namespace, reason)
}

func (c *Client) publish(ctx context.Context, m *message) error {
	ctx, cancel := context.WithTimeout(ctx, ackTimeout)
	defer cancel()
	_, err := c.js.PublishMsg(ctx, &nats.Msg{Subject: m.subject, Header: m.header, Data: m.body}, jetstream.WithRetryAttempts(0))
	return broker.Classify("", err)
}
