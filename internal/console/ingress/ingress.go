// Package ingress takes commands over HTTP, as plain JSON or as CloudEvents. It
// publishes them like any other producer, so they get the same guarantees.
package ingress

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/semaphore"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	defaultWait = 10 * time.Second

	// MaxWait is the longest that a request may wait for verdicts.
	MaxWait = time.Minute

	// storeTimeout is also the least that a request is given, whatever it asks to wait.
	storeTimeout = 5 * time.Second

	// Requests under way share maxHeldBytes, and each counts as at least minWeight.
	maxHeldBytes = 64 << 20
	minWeight    = 32 << 10

	// envelopeRoom is for the attributes of a structured CloudEvent.
	envelopeRoom = 64 << 10

	headerIdempotencyKey = "Idempotency-Key"
)

// Config is what a [Handler] must know of the service.
type Config struct {
	Namespace wire.Namespace
	NATS      *nats.Conn
	MaxBody   int
	Headers   []string // that the application lets its handlers see

	// InboxPrefix is where the consumer may send verdicts, without the last dot.
	InboxPrefix string
}

// A Handler serves POST requests. It reads the path values aggregate, command
// and id, which a CloudEvent may do without.
type Handler struct {
	config Config
	conn   *nats.Conn
	client *client.Client
	held   *semaphore.Weighted
	limit  int64 // on a request's body: base64 makes data a third longer
}

// New returns a handler, which must be closed.
func New(config Config) (*Handler, error) {
	h := &Handler{config: config, conn: config.NATS, limit: int64(config.MaxBody)*4/3 + envelopeRoom}
	h.held = semaphore.NewWeighted(max(maxHeldBytes, h.limit))
	var err error
	if !strings.HasPrefix(h.conn.NewInbox(), config.InboxPrefix+".") { // a connection's inbox prefix cannot be changed
		options := h.conn.Opts
		options.InboxPrefix = config.InboxPrefix
		h.conn, err = options.Connect()
		if err != nil {
			return nil, broker.Classify("connect to NATS", err)
		}
	}
	h.client, err = client.New(h.conn, client.Options{Namespace: string(config.Namespace), MaxBody: config.MaxBody, StoreTimeout: storeTimeout})
	return h, err
}

// Close answers the requests that wait for a verdict with 202, and later ones with 503.
func (h *Handler) Close() {
	h.client.Close()
	if h.conn != h.config.NATS {
		h.conn.Close()
	}
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	weight := max(r.ContentLength, minWeight)
	if r.ContentLength < 0 {
		weight = h.limit
	}
	switch {
	case weight > h.limit:
		respond.Error(w, &http.MaxBytesError{Limit: int64(h.config.MaxBody)})
	case !h.held.TryAcquire(weight):
		respond.Error(w, respond.Problemf(http.StatusServiceUnavailable, "too many commands are under way, and this one was not stored"))
	default:
		defer h.held.Release(weight)
		if err := h.serve(w, r); err != nil {
			respond.Error(w, err)
		}
	}
}

func (h *Handler) serve(w http.ResponseWriter, r *http.Request) error {
	wait, err := waitOf(r)
	if err != nil {
		return err
	}
	data, err := io.ReadAll(http.MaxBytesReader(w, r.Body, h.limit))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return err
	} else if err != nil {
		return errors.Invalid("read the body: %w", err)
	}
	m, event, err := readCloudEvent(r.Header, data)
	if err != nil {
		return err
	}
	if event != nil && event.Type == verdictType { // a broker has sent our own answer back
		w.WriteHeader(http.StatusNoContent)
		return nil
	}
	command, err := h.command(r, m, event)
	if err != nil {
		return err
	}
	if err := h.client.Check(command); err != nil {
		return err
	}
	verdict, err := h.send(r.Context(), command, wait)
	w.Header().Set(wire.HeaderCommandID, verdict.CommandID)
	status := http.StatusUnprocessableEntity
	switch verdict.Outcome {
	case client.Applied:
		status = http.StatusOK
	case client.Pending:
		status = http.StatusAccepted
	case client.Rejected, client.DeadLettered:
	default:
		if errors.Is(err, nats.ErrMaxPayload) {
			return respond.Problemf(http.StatusRequestEntityTooLarge, "%v", err)
		}
		return respond.Problemf(http.StatusServiceUnavailable, "%v; send it again under the same id", err)
	}
	if event != nil {
		markVerdict(w.Header(), h.config.Namespace)
	}
	respond.JSON(w, status, verdict)
	return nil
}

// send never lets a short wait cut the storing short, which would turn a 202 into a 503.
func (h *Handler) send(ctx context.Context, command client.Command, wait time.Duration) (client.Verdict, error) {
	if wait == 0 {
		id, err := h.client.Publish(ctx, command)
		verdict := client.Verdict{CommandID: id, Aggregate: command.Aggregate, AggregateID: command.AggregateID, Events: []client.Event{}}
		if err == nil {
			verdict.Outcome = client.Pending
		}
		return verdict, err
	}
	waiting, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	verdict, err := h.client.Send(waiting, command)
	if verdict.Outcome == "" && wait < storeTimeout && waiting.Err() != nil && ctx.Err() == nil {
		command.ID = verdict.CommandID
		return h.send(ctx, command, 0)
	}
	return verdict, err
}

func waitOf(r *http.Request) (time.Duration, error) {
	text := r.URL.Query().Get("wait")
	if text == "" {
		return defaultWait, nil
	}
	return ParseWait(text)
}

// ParseWait reads how long a request of the API is to wait for verdicts.
func ParseWait(text string) (time.Duration, error) {
	wait, err := time.ParseDuration(text)
	if err != nil || wait < 0 || wait > MaxWait {
		return 0, errors.Invalid("wait must be a duration from 0 to 60s, such as 5s, not %.40q", text)
	}
	return wait, nil
}

// command reads headers as the consumer does, so a CloudEvent has the same id
// whether it came over HTTP or NATS. Only those that a handler can see are passed on.
func (h *Handler) command(r *http.Request, m wire.Message, event *wire.CloudEvent) (client.Command, error) {
	command := client.Command{Aggregate: r.PathValue("aggregate"), Name: r.PathValue("command"), AggregateID: r.PathValue("id"), Body: m.Body}
	header := http.Header(m.Headers).Clone()
	for _, key := range header.Values(headerIdempotencyKey) {
		header.Add(wire.HeaderCommandID, key)
	}
	if event != nil {
		if err := fillAddress(&command, event); err != nil {
			return command, err
		}
	}
	if command.Aggregate == "" {
		return command, errors.Invalid("send a CloudEvent here, or plain JSON to /api/v1/commands/AGGREGATE/COMMAND/ID")
	}
	envelope := wire.ReadEnvelope(header, h.config.Headers)
	if err := cmp.Or(envelope.IDProblem, envelope.Problem); err != nil {
		return command, err
	}
	command.ID, command.Header = envelope.CommandID, nats.Header{}
	for name, value := range envelope.Carried {
		switch name {
		case wire.HeaderCorrelationID:
			command.CorrelationID = value
		case wire.HeaderExpectedVersion:
			version, err := strconv.ParseInt(value, 10, 64)
			if err != nil {
				return command, errors.Invalid("the expected version must be a whole number, not %.40q", value)
			}
			command.ExpectedVersion = &version
		default:
			command.Header.Set(name, value)
		}
	}
	return command, nil
}
