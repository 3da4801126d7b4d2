package cli

import (
	"context"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/server/host"
	"github.com/settle/settle/internal/server/service"
)

// RunCmd consumes commands. The dev subcommand embeds it, so a flag or a service
// that is added here is in both.
type RunCmd struct {
	program.ServeFlags `embed:""`

	AdminFlags `embed:""`

	MaxAttempts    int           `group:"Commands" default:"10" help:"Attempts before a retryable failure becomes a dead letter."`
	BackoffInitial time.Duration `group:"Commands" default:"200ms" help:"Delay before the second attempt. It doubles each time."`
	BackoffMax     time.Duration `group:"Commands" default:"30s" help:"Longest delay between attempts."`
	HandlerTimeout time.Duration `group:"Commands" default:"30s" help:"Time that a handler has for one attempt."`
	OnRejected     string        `group:"Commands" enum:"dead-letter,record" default:"dead-letter" help:"What becomes of a business rejection: ${enum}."`
	AutoRepair     bool          `group:"Commands" help:"Apply conservative repairs to new dead letters, without approval."`
	MaxBody        int           `group:"Commands" default:"524288" placeholder:"BYTES" help:"Limit on a command's body."`
	InboxPrefix    string        `group:"Commands" default:"_INBOX." help:"Verdicts are sent only to subjects under this prefix."`
	CacheBytes     int64         `group:"Commands" placeholder:"33554432" help:"Memory for cached aggregate states."`
	DrainTimeout   time.Duration `group:"Commands" placeholder:"1s" help:"How long a stop waits for commits under way."`

	Retention RetentionFlags `embed:""`
}

// Validate implements kong's check of a parsed struct.
func (c *RunCmd) Validate() error {
	switch {
	case c.MaxAttempts < 1 || c.MaxBody < 1:
		return errors.New("--max-attempts and --max-body must be at least 1")
	case min(c.BackoffInitial, c.BackoffMax, c.HandlerTimeout) <= 0:
		return errors.New("--backoff-initial, --backoff-max and --handler-timeout must be above zero")
	case c.BackoffMax < c.BackoffInitial:
		return errors.New("--backoff-max must not be less than --backoff-initial")
	case c.CacheBytes < 0 || c.DrainTimeout < 0:
		return errors.New("--cache-bytes and --drain-timeout must not be negative")
	case !service.IsInboxPrefix(c.InboxPrefix):
		return errors.New("--inbox-prefix must be the start of a subject, such as _INBOX, with no wildcard")
	}
	if err := c.checkAdmin(); err != nil {
		return err
	}
	return c.ServeFlags.Validate()
}

// Run serves until the first signal.
func (c *RunCmd) Run(ctx context.Context, env *Env) error { return c.Serve(ctx, env, nil) }

// Dev is how the dev subcommand differs from run, beside having the relay too.
type Dev struct {
	OnReady func()
}

// Serve is the body of run, for which dev is nil, and of dev.
func (c *RunCmd) Serve(ctx context.Context, env *Env, dev *Dev) error {
	config, err := env.HostConfig(c.ServeFlags)
	if err != nil {
		return err
	}
	if dev != nil {
		config.OnReady = dev.OnReady
	}
	// A background service of the command line alone is appended to this list.
	// One that settle.Run needs too belongs in Consumer.Services.
	services := service.Consumer{
		Registry: env.Registry, Retry: env.config.Retry, Relay: dev != nil, AutoRepair: c.AutoRepair, Retention: c.Retention.policy(),
		MaxAttempts: c.MaxAttempts, BackoffInitial: c.BackoffInitial, BackoffMax: c.BackoffMax,
		HandlerTimeout: c.HandlerTimeout, DrainTimeout: c.DrainTimeout,
		MaxBody: c.MaxBody, CacheBytes: c.CacheBytes, RecordRejections: c.OnRejected == "record",
		InboxPrefix: c.InboxPrefix,
	}.Services()
	services = append(services, c.console(env, dev)...)
	return host.Serve(ctx, config, services...)
}
