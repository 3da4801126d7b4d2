package relay

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/internal/store/source"
)

// Values of the label "kind".
const (
	kindEvent      = "event"
	kindDeadLetter = "dead_letter"
	kindMessage    = "message"
	kindCommand    = "command"
	kindForwarded  = "forwarded_event"
)

const scrapeTimeout = 4 * time.Second

var (
	leaderDesc    = prometheus.NewDesc("settle_relay_leader", "1 if this relay holds the lease, 0 if it stands by.", nil, nil)
	sizeDesc      = prometheus.NewDesc("settle_outbox_size", "What awaits the relay.", []string{"kind"}, nil)
	ageDesc       = prometheus.NewDesc("settle_outbox_oldest_age_seconds", "How long the oldest has waited.", []string{"kind"}, nil)
	scheduledDesc = prometheus.NewDesc("settle_outbox_scheduled", "Messages that are scheduled for later.", nil, nil)
	heldDesc      = prometheus.NewDesc("settle_outbox_held_keys", "Keys whose first message was refused and will be tried again.", nil, nil)
	setAsideDesc  = prometheus.NewDesc("settle_outbox_set_aside", "Messages that can never be published, and need an operator.", nil, nil)

	sourceWaitingDesc    = prometheus.NewDesc("settle_source_waiting", "Messages that a source has not dealt with yet.", []string{"name"}, nil)
	sourceUnreadableDesc = prometheus.NewDesc("settle_source_unreadable", "1 while a source's stream cannot be read.", []string{"name"}, nil)
	sourceMissedDesc     = prometheus.NewDesc("settle_source_missed", "1 for a week after messages have left a source's stream unread.", []string{"name"}, nil)
)

// metrics is a [prometheus.Collector]. It measures the backlog when it is
// scraped, so that a relay that nobody watches pays nothing.
type metrics struct {
	relay *Relay

	published, failures, refusals, repairs, losses                     *prometheus.CounterVec
	events, deadLetters, messages, commands, forwarded, resent, strays prometheus.Counter
}

func newMetrics(r *Relay) (*metrics, error) {
	counter := func(name, label, help string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{label})
	}
	m := &metrics{
		relay:     r,
		published: counter("settle_relay_published_total", "kind", "Messages that their destination has confirmed."),
		failures:  counter("settle_relay_failures_total", "code", "Steps of the relay that failed, and were tried again."),
		refusals:  counter("settle_relay_refusals_total", "class", "Messages that their destination refused."),
		repairs:   counter("settle_relay_repairs_total", "kind", "Times that a stream was found to differ from PostgreSQL, and repaired."),
		losses:    counter("settle_relay_losses_total", "stream", "Times that NATS was found to have lost data."),
		resent:    prometheus.NewCounter(prometheus.CounterOpts{Name: "settle_relay_resent_total", Help: "Commands that commits owe, and that were sent again after a loss."}),
		strays:    prometheus.NewCounter(prometheus.CounterOpts{Name: "settle_relay_strays_total", Help: "Messages that others have published to the event stream."}),
	}
	m.events, m.deadLetters = m.published.WithLabelValues(kindEvent), m.published.WithLabelValues(kindDeadLetter)
	m.messages, m.forwarded = m.published.WithLabelValues(kindMessage), m.published.WithLabelValues(kindForwarded)
	m.commands = m.published.WithLabelValues(kindCommand)
	namespace := r.config.Namespace
	for _, stream := range []string{namespace.CommandStream(), namespace.EventStream(), namespace.DeadLetterStream()} {
		m.losses.WithLabelValues(stream) // an alert sees no increase in a series that starts at 1
	}
	if r.config.Metrics == nil {
		return m, nil
	}
	return m, r.config.Metrics.Register(m)
}

func (m *metrics) counters() []prometheus.Collector {
	return []prometheus.Collector{m.published, m.failures, m.refusals, m.repairs, m.losses, m.resent, m.strays}
}

func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	for _, c := range m.counters() {
		c.Describe(out)
	}
	for _, desc := range []*prometheus.Desc{leaderDesc, sizeDesc, ageDesc, scheduledDesc, heldDesc, setAsideDesc, sourceWaitingDesc, sourceUnreadableDesc, sourceMissedDesc} {
		out <- desc
	}
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	for _, c := range m.counters() {
		c.Collect(out)
	}
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	r := m.relay
	gauge(leaderDesc, oneIf(r.term.Load() != nil))

	// In an outage the backlog is left out: the rest of the scrape matters most then.
	if r.keeper.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	backlog, err := ReadBacklog(ctx, r.pool, r.js, r.config.Namespace)
	if err != nil {
		return
	}
	for kind, q := range map[string]Queue{kindEvent: backlog.Events, kindDeadLetter: backlog.DeadLetters, kindMessage: backlog.Messages} {
		gauge(sizeDesc, float64(q.Count), kind)
		gauge(ageDesc, q.OldestSeconds, kind)
	}
	gauge(scheduledDesc, float64(backlog.Scheduled))
	gauge(heldDesc, float64(backlog.HeldKeys))
	gauge(setAsideDesc, float64(backlog.SetAside))

	sources, _ := source.List(ctx, r.pool, r.schema) // as with the backlog, a failure leaves them out
	for _, s := range sources {
		gauge(sourceWaitingDesc, float64(s.Waiting()), s.Name)
		gauge(sourceUnreadableDesc, oneIf(s.Problem != ""), s.Name)
		gauge(sourceMissedDesc, oneIf(s.Missed != ""), s.Name)
	}
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
