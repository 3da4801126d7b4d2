package relay

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// maxSourceHeaderBytes bounds the headers that are kept of one message.
const maxSourceHeaderBytes = 32 << 10

// A sourceWrapper makes the command that brings a source a message. Any message makes one.
type sourceWrapper struct {
	name, topic string
	kept        []string // the headers whose values a source may see
	maxBytes    int      // of a command that the command stream is sure to take
}

func (r *sourceReader) newWrapper(ctx context.Context) (sourceWrapper, error) {
	namespace := r.config.Namespace
	commands, err := r.js.Stream(ctx, namespace.CommandStream())
	if err != nil {
		return sourceWrapper{}, broker.Classify("look at stream "+namespace.CommandStream(), err)
	}
	largest := int(r.conn.MaxPayload())
	if limit := commands.CachedInfo().Config.MaxMsgSize; limit > 0 {
		largest = min(largest, int(limit))
	}
	return sourceWrapper{
		name: r.Name, topic: namespace.CommandSubject(r.Name, wire.SourceCommand, r.Stream), maxBytes: largest / 2,
		kept: slices.DeleteFunc(slices.Concat(wire.SourceHeaders, r.Headers), instructs),
	}, nil
}

// instructs reports whether NATS or the consumer would act on a header. Another team's message must do neither.
func instructs(name string) bool {
	name = strings.ToLower(name)
	return strings.HasPrefix(name, "nats-") || strings.HasPrefix(name, "settle-source-") || name == "status" ||
		slices.ContainsFunc([]string{
			wire.HeaderCommandID, wire.HeaderExpectedVersion, wire.HeaderCEExpectedVersion, wire.HeaderReplyTo,
			wire.HeaderRedrive, wire.HeaderObligation, wire.HeaderSubject, wire.HeaderWatermillUUID,
		}, func(own string) bool { return strings.EqualFold(own, name) })
}

func (w sourceWrapper) wrap(a arrival) owed {
	m, id := a.message, sourceCommandID(a)
	given := maps.Clone(m.Header)
	maps.DeleteFunc(given, func(name string, _ []string) bool { return instructs(name) })
	envelope := wire.ReadEnvelope(given, w.kept)
	headers, problem := envelope.Carried, envelope.Problem
	switch size := headerBytes(headers); {
	case m.Header == nil && m.Size() != len(m.Subject)+len(m.Reply)+len(m.Data): // the client drops what it cannot read
		problem = errors.New("the headers cannot be read: a name or a value may contain a line break")
	case size > min(maxSourceHeaderBytes, w.maxBytes):
		headers, problem = nil, fmt.Errorf("the headers are %d bytes, and the limit is %d", size, min(maxSourceHeaderBytes, w.maxBytes))
	}
	if headers == nil {
		headers = map[string]string{}
	}
	if problem != nil {
		headers[wire.HeaderSourceProblem] = wire.Printable(problem.Error(), maxHeaderValue)
	}
	headers[wire.HeaderCommandID] = id
	wire.SetOrigin(headers, m.Subject, a.Seq, time.Unix(0, a.Stored))

	command := owed{Message: Message{ID: id, Topic: w.topic, Headers: headers, Body: m.Data}, reaction: w.name, since: time.Now()}
	if len(m.Data)+headerBytes(headers) > w.maxBytes && len(m.Data) > 0 {
		command.Body, command.withheld = nil, m.Data
	}
	return command
}

func headerBytes(headers map[string]string) (size int) {
	for name, value := range headers {
		size += len(name) + len(": \r\n") + len(value)
	}
	return size
}

// sourceCommandID is the same for a message that is delivered again, and for one that its
// publisher has sent again under the same id. An id that is reused for other content names
// another message. A sequence needs its time, since a stream may use it again.
func sourceCommandID(a arrival) string {
	m := a.message
	id := cmp.Or(m.Header.Get(wire.HeaderCEID), m.Header.Get(wire.HeaderMsgID))
	if id == "" {
		return "msg-" + strconv.FormatInt(a.Stored, 36) + "-" + strconv.FormatUint(a.Seq, 10)
	}
	hash := sha256.New()
	_, _ = fmt.Fprintf(hash, "%q %q %q ", m.Header.Get(wire.HeaderCESource), id, m.Subject)
	hash.Write(m.Data)
	return fmt.Sprintf("id-%x", hash.Sum(nil)[:16])
}
