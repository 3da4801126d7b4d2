package consumer

import (
	"cmp"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// Config is the one declaration of the consumer's settings. Its tags are the
// flags of `run`, and give the default of each field that is left zero. A field
// that is not a flag needs the tag kong:"-". Pool, NATS and Registry are required.
type Config struct {
	MaxAttempts    int           `group:"Commands" default:"10" help:"Attempts before a retryable failure becomes a dead letter."`
	BackoffInitial time.Duration `group:"Commands" default:"200ms" help:"Delay before the second attempt. It doubles each time."`
	BackoffMax     time.Duration `group:"Commands" default:"30s" help:"Longest delay between attempts."`
	HandlerTimeout time.Duration `group:"Commands" default:"30s" help:"Time that a handler has for one attempt."`
	MaxBody        int           `group:"Commands" default:"524288" placeholder:"BYTES" help:"Limit on a command's body."`
	InboxPrefix    string        `group:"Commands" default:"_INBOX." help:"Verdicts are sent only to subjects under this prefix."`
	CacheBytes     int64         `group:"Commands" default:"33554432" help:"Memory for cached aggregate states."`

	// DrainTimeout does not cover handlers: the partition's next owner runs them again.
	DrainTimeout time.Duration `group:"Commands" default:"1s" help:"How long a stop waits for commits in flight."`

	// RecordRejections answers business rejections without dead-lettering them.
	RecordRejections bool `kong:"-"`

	// Retry, if set, decides what follows a retryable failure that has attempts
	// left: another attempt after a delay, or a dead letter now.
	Retry func(err error, attempt int, proposed time.Duration) (delay time.Duration, retry bool) `kong:"-"`

	// LeaseTTL must be the same for every replica. See lease.Config.
	LeaseTTL time.Duration `kong:"-"`

	// Standby, if set, keeps the replica from taking partitions while it could not commit.
	Standby lease.Standby `kong:"-"`

	Namespace wire.Namespace        `kong:"-"`
	Pool      *pgxpool.Pool         `kong:"-"`
	NATS      *nats.Conn            `kong:"-"`
	API       broker.API            `kong:"-"`
	Registry  *engine.Registry      `kong:"-"`
	Build     string                `kong:"-"`
	Logger    *slog.Logger          `kong:"-"`
	Metrics   prometheus.Registerer `kong:"-"`
}

// Check refuses settings that are out of range. It fills in no defaults.
func (c Config) Check() error {
	switch {
	case c.MaxAttempts < 1 || c.MaxBody < 1:
		return errors.New("--max-attempts and --max-body must be at least 1")
	case min(c.BackoffInitial, c.BackoffMax, c.HandlerTimeout) <= 0:
		return errors.New("--backoff-initial, --backoff-max and --handler-timeout must be above zero")
	case c.BackoffMax < c.BackoffInitial:
		return fmt.Errorf("--backoff-max, %s, is below --backoff-initial, %s", c.BackoffMax, c.BackoffInitial)
	case c.CacheBytes < 0 || c.DrainTimeout < 0:
		return errors.New("--cache-bytes and --drain-timeout must not be negative")
	}
	return CheckInboxPrefix(c.InboxPrefix)
}

// CheckInboxPrefix refuses a prefix unless it is the start of a subject, with no wildcard.
func CheckInboxPrefix(prefix string) error {
	if strings.Trim(prefix, ".") == "" || strings.ContainsAny(prefix, "*> \t\r\n") {
		return errors.New("--inbox-prefix must be the start of a subject, such as _INBOX, with no wildcard")
	}
	return nil
}

// Complete fills in the defaults of the settings that are zero, and checks the result.
func (c Config) Complete() (Config, error) {
	givenMax := c.BackoffMax
	if err := kong.ApplyDefaults(&c); err != nil {
		return c, err
	}
	c.BackoffMax = cmp.Or(givenMax, max(c.BackoffMax, c.BackoffInitial))
	c.InboxPrefix = strings.TrimSuffix(c.InboxPrefix, ".") + "." // so that it matches whole tokens only
	return c, c.Check()
}

func (c Config) withDefaults() (Config, error) {
	if c.Pool == nil || c.NATS == nil || c.Registry == nil {
		return c, errors.New("a consumer needs a pool, a NATS connection and a registry")
	}
	c.Namespace = cmp.Or(c.Namespace, wire.DefaultNamespace)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.Build = wire.Printable(cmp.Or(c.Build, "unknown"), wire.MaxNameBytes)
	return c.Complete()
}
