// Package telemetry makes Settle's OpenTelemetry spans. A trace crosses NATS and
// PostgreSQL as a W3C traceparent. This package links only the OpenTelemetry
// API; package otlp has the SDK.
package telemetry

import (
	"context"
	"maps"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/wire"
)

// Scope is the instrumentation scope of every span.
const Scope = "github.com/settle/settle"

// maxOutboxSpan keeps a history that is published again out of its old traces.
const maxOutboxSpan = time.Hour

// A Tracer makes spans. The nil Tracer makes none, and costs one comparison.
type Tracer struct{ tracer trace.Tracer }

// Global returns a tracer of the process's provider, or nil if none is installed.
func Global() *Tracer {
	tracer := otel.Tracer(Scope)
	// Only a real provider gives a child an id of its own. The probe is never
	// ended, so it is never exported.
	parent := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{1}, Remote: true})
	if _, probe := tracer.Start(trace.ContextWithSpanContext(context.Background(), parent), "probe"); probe.SpanContext().SpanID() == parent.SpanID() {
		return nil
	}
	return &Tracer{tracer}
}

// A Span is one run of a handler. The zero Span does nothing.
type Span struct{ span trace.Span }

// Handle starts the span of a handler. If it is sampled, it becomes the input's
// traceparent. That input is the one to journal: the events and messages then
// descend from the span, and a replay derives the same ones.
func (t *Tracer) Handle(ctx context.Context, registry *engine.Registry, in *engine.Input) (context.Context, Span) {
	if t == nil {
		return ctx, Span{}
	}
	name := "process" // a span's name must not come from a producer's text
	if registry.Knows(in.Stream.Aggregate, in.Command) {
		name += " " + in.Stream.Aggregate + "." + in.Command
	}
	ctx, span := t.tracer.Start(extract(ctx, in.Headers[wire.HeaderTraceparent]), name, trace.WithSpanKind(trace.SpanKindConsumer))
	if span.SpanContext().IsSampled() {
		span.SetAttributes(append(describe("process", in.Stream, in.CommandID), attribute.String("settle.command", in.Command))...)
		headers := make(map[string]string, len(in.Headers)+1) // the command's own map serves its later attempts
		maps.Copy(headers, in.Headers)
		headers[wire.HeaderTraceparent] = traceparent(span)
		in.Headers = headers
	}
	return ctx, Span{span}
}

// End ends the span. It records a failure's code and not its text, which may quote the body.
func (s Span) End(decision *engine.Decision) {
	if s.span == nil {
		return
	}
	switch {
	case decision.Aborted:
		s.span.SetAttributes(attribute.Bool("settle.aborted", true))
	case decision.Err != nil:
		code := errors.CodeOf(decision.Err)
		s.span.SetAttributes(attribute.String("error.type", string(code)))
		if code != errors.CodeRejected { // a refusal is the handler doing its job
			s.span.SetStatus(codes.Error, string(code))
		}
	default:
		s.span.SetAttributes(attribute.Int("settle.events", len(decision.Events)))
	}
	s.span.End()
}

// Publish records an event's time in the outbox, from its decision until now,
// and returns that span as a traceparent, or "" if there is none. It starts no trace.
func (t *Tracer) Publish(e *event.Record) (parent string) {
	if t == nil || e.Traceparent == "" || time.Since(e.Time) > maxOutboxSpan {
		return ""
	}
	ctx := extract(context.Background(), e.Traceparent)
	if !trace.SpanContextFromContext(ctx).IsSampled() {
		return ""
	}
	_, span := t.tracer.Start(ctx, "publish "+e.Stream.Aggregate+"."+e.Type, trace.WithSpanKind(trace.SpanKindProducer),
		trace.WithTimestamp(e.Time), trace.WithAttributes(describe("send", e.Stream, e.ID.String())...))
	if span.SpanContext().IsSampled() {
		parent = traceparent(span)
	}
	span.End()
	return parent
}

// TraceID returns the trace that a command's headers name, or "".
func TraceID(headers map[string]string) string {
	if parent := trace.SpanContextFromContext(extract(context.Background(), headers[wire.HeaderTraceparent])); parent.IsValid() {
		return parent.TraceID().String()
	}
	return ""
}

func describe(operation string, stream event.StreamID, messageID string) []attribute.KeyValue {
	return []attribute.KeyValue{
		attribute.String("messaging.system", "nats"),
		attribute.String("messaging.operation.type", operation),
		attribute.String("messaging.message.id", messageID),
		attribute.String("settle.aggregate", stream.Aggregate),
		attribute.String("settle.aggregate_id", stream.ID),
	}
}

// extract drops whatever span the context had: a service's own start-up span is
// no parent of its commands.
func extract(ctx context.Context, traceparent string) context.Context {
	ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{})
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{wire.HeaderTraceparent: traceparent})
}

func traceparent(span trace.Span) string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(trace.ContextWithSpan(context.Background(), span), carrier)
	return carrier[wire.HeaderTraceparent]
}
