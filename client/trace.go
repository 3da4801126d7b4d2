package client

import (
	"context"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

const traceScope = "github.com/settle/settle/client"

// trace continues the context's trace, if it has one and the caller gave no
// traceparent. The span comes from the provider of the caller's span, so the
// client needs no setting.
func (m *message) trace(ctx context.Context) (end func(error)) {
	parent := trace.SpanFromContext(ctx)
	if !parent.SpanContext().IsValid() || m.hasHeader(wire.HeaderTraceparent) {
		return func(error) {}
	}
	ctx, span := parent.TracerProvider().Tracer(traceScope).Start(ctx, "send "+m.stream.Aggregate+"."+m.name,
		trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(
			attribute.String("messaging.system", "nats"),
			attribute.String("messaging.operation.type", "send"),
			attribute.String("messaging.message.id", m.id),
			attribute.String("settle.aggregate", m.stream.Aggregate),
			attribute.String("settle.aggregate_id", m.stream.ID),
		))
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	m.header.Set(wire.HeaderTraceparent, carrier[wire.HeaderTraceparent])
	return func(err error) {
		if err != nil {
			span.SetStatus(codes.Error, string(errors.CodeOf(err)))
		}
		span.End()
	}
}

func (m *message) hasHeader(name string) bool {
	for given := range m.header {
		if strings.EqualFold(given, name) {
			return true
		}
	}
	return false
}
