package server

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire/broker"
)

var (
	waitingDesc     = prometheus.NewDesc("settle_commands_waiting", "Commands that are stored and have no verdict, deliveries to reactions aside.", nil, nil)
	oldestDesc      = prometheus.NewDesc("settle_commands_oldest_age_seconds", "How long the oldest of them has waited.", nil, nil)
	partitionsDesc  = prometheus.NewDesc("settle_partitions", "Partitions of the command stream, with the one for stray subjects.", nil, nil)
	deadLettersDesc = prometheus.NewDesc("settle_dead_letters", "Unresolved dead letters. Open business rejections have the status rejected.", []string{"status"}, nil)
	lossAgeDesc     = prometheus.NewDesc("settle_stream_loss_age_seconds", "How long ago NATS was last found to have lost data; +Inf if never.", []string{"stream"}, nil)
	membersDesc     = prometheus.NewDesc("settle_members", "Live consumers and relays.", []string{"role"}, nil)
	leasesDesc      = prometheus.NewDesc("settle_leases_held", "Leases that have a live owner.", []string{"role"}, nil)
)

// gauges measure the whole service. Every process reports them, so that the
// relays tell of missing consumers and the consumers of a missing relay. Each
// server has a collector of its own, so that its outage hides only its figures.
type gauges struct {
	host       *Host
	js         jetstream.JetStream
	collectors []*cachedCollector
}

func newGauges(h *Host) (*gauges, error) {
	g := &gauges{host: h, js: h.JetStream()}
	for _, collector := range []*cachedCollector{
		newCachedCollector(g.readStream, waitingDesc, oldestDesc, partitionsDesc),
		newCachedCollector(g.readDatabase, deadLettersDesc, membersDesc, leasesDesc),
		newCachedCollector(g.readLosses, lossAgeDesc),
	} {
		if err := h.Metrics.Register(collector); err != nil {
			g.close()
			return nil, fmt.Errorf("register metrics: %w", err)
		}
		g.collectors = append(g.collectors, collector)
	}
	return g, nil
}

func (g *gauges) close() {
	for _, collector := range g.collectors {
		g.host.Metrics.Unregister(collector)
		collector.Close()
	}
}

func gauge[N int | int64 | uint64 | float64](desc *prometheus.Desc, value N, labels ...string) prometheus.Metric {
	return prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
}

func (g *gauges) readStream(ctx context.Context) ([]prometheus.Metric, error) {
	if !g.host.NATS.IsConnected() {
		return nil, nats.ErrDisconnected
	}
	stream, err := g.js.Stream(ctx, g.host.Namespace.CommandStream())
	if err != nil {
		return nil, err
	}
	info := stream.CachedInfo()
	lag, err := status.MeasureLag(ctx, g.host.Pool, g.js, g.host.Namespace, info)
	// While the count changes, fewer partitions than the stream's have owners. Without PostgreSQL, the stream's count will do.
	reading, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	known, _ := layout.Store{DB: g.host.Pool, Schema: postgres.Schema(g.host.Namespace)}.Read(reading)
	partitions := cmp.Or(known.Partitions(), broker.PartitioningOf(info.Config).Count)
	return []prometheus.Metric{
		gauge(waitingDesc, lag.Waiting), gauge(oldestDesc, lag.OldestSeconds), gauge(partitionsDesc, partitions+1),
	}, err
}

func (g *gauges) readDatabase(ctx context.Context) ([]prometheus.Metric, error) {
	h := g.host
	letters, err := status.CountDeadLetters(ctx, h.Pool, h.Namespace)
	if err != nil {
		return nil, err
	}
	metrics := []prometheus.Metric{
		gauge(deadLettersDesc, letters.Faults(), "open"), gauge(deadLettersDesc, letters.Rejected, "rejected"),
		gauge(deadLettersDesc, letters.Redriving, "redriving"),
	}
	rows, _ := h.Pool.Query(ctx, postgres.Schema(h.Namespace).SQL(`
		SELECT wanted, count(DISTINCT m.id), count(l.id)
		FROM unnest($1::text[]) AS wanted
		LEFT JOIN settle.members m ON m.role = wanted AND m.expires_at > now()
		LEFT JOIN settle.leases l ON l.owner = m.id
		GROUP BY wanted`), []string{lease.RoleConsumer, lease.RoleRelay}) // ForEachRow returns the error
	var role string
	var members, leases int64
	_, err = pgx.ForEachRow(rows, []any{&role, &members, &leases}, func() error {
		metrics = append(metrics, gauge(membersDesc, members, role), gauge(leasesDesc, leases, role))
		return nil
	})
	return metrics, err
}

// readLosses lets an alert see a loss that a relay found before its first scrape.
func (g *gauges) readLosses(ctx context.Context) ([]prometheus.Metric, error) {
	namespace := g.host.Namespace
	rows, _ := g.host.Pool.Query(ctx, postgres.Schema(namespace).SQL(`
		SELECT name, coalesce(extract(epoch FROM now() - max(noticed_at))::float8, 'Infinity')
		FROM unnest($1::text[]) AS name LEFT JOIN settle.stream_losses ON stream = name GROUP BY name`),
		[]string{namespace.CommandStream(), namespace.EventStream(), namespace.DeadLetterStream()}) // CollectRows returns the error
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (prometheus.Metric, error) {
		var stream string
		var age float64
		err := row.Scan(&stream, &age)
		return gauge(lossAgeDesc, age, stream), err
	})
}
