package service

import (
	"cmp"
	"context"
	"strings"

	"github.com/settle/settle/internal/consumer"
	"github.com/settle/settle/internal/server/host"
	"github.com/settle/settle/internal/wire"
)

func (c Consumer) runner(_ context.Context, h *host.Host) (host.Service, error) {
	return consumer.New(consumer.Config{
		Namespace: h.Namespace, Pool: h.Pool, NATS: h.NATS, Build: h.Build, Logger: h.Logger, Metrics: h.Metrics,
		Registry: c.Registry, Retry: c.Retry,
		MaxAttempts: c.MaxAttempts, BackoffInitial: c.BackoffInitial, BackoffMax: c.BackoffMax,
		HandlerTimeout: c.HandlerTimeout, DrainTimeout: c.DrainTimeout,
		MaxBody: c.MaxBody, CacheBytes: c.CacheBytes, RecordRejections: c.RecordRejections,
		InboxPrefix: strings.TrimSuffix(cmp.Or(c.InboxPrefix, wire.DefaultInboxPrefix), ".") + ".", // whole tokens only
	})
}

// IsInboxPrefix reports whether prefix is the start of a subject, with no wildcard.
func IsInboxPrefix(prefix string) bool {
	return strings.Trim(prefix, ".") != "" && !strings.ContainsAny(prefix, "*> \t\r\n")
}
