package retention

import (
	"context"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/lease"
)

// Role is the role of the lease that lets one replica prune at a time.
const Role = "retention"

const (
	passEvery = 10 * time.Minute

	// Most passes look only at what has become due since the last. A whole pass
	// also finds the commands that were kept for a dead letter that is now closed.
	wholePassEvery = day
)

// A Service prunes in the background. Any number of replicas may run one: one
// works, and the rest stand by.
type Service struct {
	pruner Pruner
	keeper *lease.Keeper
	log    *slog.Logger
	every  time.Duration

	pruned   *prometheus.CounterVec
	failures prometheus.Counter
	asOf     prometheus.Gauge
}

// NewService checks the pruner's policy. Metrics may be nil.
func NewService(pruner Pruner, build string, logger *slog.Logger, metrics prometheus.Registerer) (*Service, error) {
	if err := pruner.Policy.Validate(); err != nil {
		return nil, err
	}
	register := promauto.With(metrics)
	return &Service{
		pruner: pruner, log: logger, every: passEvery,
		keeper: lease.NewKeeper(pruner.Pool, pruner.schema(), lease.Config{Role: Role, Slots: 1, Build: build, Logger: logger}),
		pruned: register.NewCounterVec(prometheus.CounterOpts{
			Name: "settle_retention_pruned_total", Help: "Commands and dead letters deleted, and bodies erased.",
		}, []string{"kind"}),
		failures: register.NewCounter(prometheus.CounterOpts{Name: "settle_retention_failures_total", Help: "Passes that failed."}),
		asOf: register.NewGauge(prometheus.GaugeOpts{
			Name: "settle_retention_as_of_timestamp_seconds", Help: "The time from which this replica's last finished pass counted ages.",
		}),
	}, nil
}

// Run prunes whenever this replica has the lease, until ctx ends.
func (s *Service) Run(ctx context.Context) error {
	s.keeper.Run(ctx, s.serve)
	return nil
}

// Alive never fails: a failure to prune is no reason to restart a consumer.
func (*Service) Alive() error { return nil }

// Ready never fails, for the same reason.
func (*Service) Ready() error { return nil }

func (s *Service) serve(ctx context.Context, _ lease.Lease) {
	var done, wholeAt time.Time
	for ; ctx.Err() == nil; wait.Sleep(ctx, s.every, nil) {
		if time.Since(wholeAt) > wholePassEvery {
			done, wholeAt = time.Time{}, time.Now()
		}
		report, err := s.pruner.pruneSince(ctx, done)
		s.pruned.WithLabelValues("commands").Add(float64(report.Commands))
		s.pruned.WithLabelValues("bodies").Add(float64(report.Bodies))
		s.pruned.WithLabelValues("dead_letters").Add(float64(report.DeadLetters))
		if report.Commands+report.Bodies+report.DeadLetters > 0 {
			s.log.Info("pruned", "commands", report.Commands, "bodies", report.Bodies, "dead_letters", report.DeadLetters)
		}
		switch {
		case ctx.Err() != nil:
		case err != nil:
			s.failures.Inc()
			s.log.Warn("could not prune, and will try again", "in", s.every, "error", err)
		default:
			done = report.AsOf
			s.asOf.Set(float64(done.Unix()))
			if report.HeldBy != "" {
				s.log.Info("pruning is held back", "by", report.HeldBy, "as_of", done)
			}
		}
	}
}
