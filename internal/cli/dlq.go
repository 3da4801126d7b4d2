package cli

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/cli/program"
)

type dlqCmd struct {
	List    dlqListCmd    `cmd:"" help:"List dead letters, or their causes."`
	Show    dlqShowCmd    `cmd:"" help:"Print everything about one dead letter, and the next step."`
	Repair  dlqRepairCmd  `cmd:"" help:"Diagnose dead letters, propose edits, and redrive them with those."`
	Redrive dlqRedriveCmd `cmd:"" help:"Run dead letters again."`
	Discard dlqDiscardCmd `cmd:"" help:"Give up on dead letters. Their bytes are kept."`
	Stats   dlqStatsCmd   `cmd:"" help:"Count repairs by stage, strategy and result."`
}

// letterFilter is the arguments and flags that choose dead letters.
type letterFilter struct {
	IDs []int64 `arg:"" optional:"" name:"ids" help:"Ids of dead letters."`

	Cause       givenText        `group:"Filters" env:"-" placeholder:"CAUSE" help:"A cause, as \"dlq list --group\" names it."`
	Code        givenText        `group:"Filters" env:"-" placeholder:"CODE" help:"An error code, such as malformed."`
	Stage       givenText        `group:"Filters" env:"-" placeholder:"STAGE" help:"One of syntax, schema, semantic, execution."`
	Aggregate   givenText        `group:"Filters" env:"-" placeholder:"NAME" help:"A kind of aggregate, such as account."`
	AggregateID givenText        `group:"Filters" env:"-" name:"id" aliases:"aggregate-id" placeholder:"ID" help:"An aggregate's id, not escaped."`
	Command     givenText        `group:"Filters" env:"-" placeholder:"NAME" help:"A command's name."`
	CommandID   givenText        `group:"Filters" env:"-" placeholder:"ID" help:"A command's id."`
	Since       timespec.Instant `group:"Filters" env:"-" aliases:"newer-than" placeholder:"TIME" help:"Failed since an age (90m, 7d), a date or an RFC 3339 time."`
	Until       timespec.Instant `group:"Filters" env:"-" aliases:"older-than" placeholder:"TIME" help:"Failed before then."`
	Status      givenText        `group:"Filters" env:"-" placeholder:"STATUS" help:"One of open, redriving, resolved, discarded, any. The default is the first two."`
}

func (f *letterFilter) filter(all bool) deadletter.Filter {
	return deadletter.Filter{
		IDs: f.IDs, Cause: string(f.Cause), Code: errors.Code(f.Code), Stage: errors.Stage(f.Stage),
		Aggregate: string(f.Aggregate), AggregateID: string(f.AggregateID), Command: string(f.Command), CommandID: string(f.CommandID),
		Since: f.Since.At, Until: f.Until.At, Status: deadletter.Status(f.Status), All: all,
	}
}

// A givenText is a flag's value that may not be empty, so that an unset shell
// variable cannot widen a bulk change.
type givenText string

// Decode implements [kong.MapperValue].
func (t *givenText) Decode(ctx *kong.DecodeContext) error {
	token, err := ctx.Scan.PopValue("string")
	if err != nil {
		return err
	}
	*t = givenText(fmt.Sprint(token.Value))
	if *t == "" {
		return errors.New("the value is empty")
	}
	return nil
}

// dryRunLimits repeat the consumer's settings, under the same variables.
type dryRunLimits struct {
	HandlerTimeout time.Duration `group:"Dry runs" default:"30s" help:"Time that a handler has."`
	MaxBody        int           `group:"Dry runs" default:"524288" placeholder:"BYTES" help:"The consumer's limit on a body."`
}

func deadLetterService(ctx context.Context, env *Env, limits dryRunLimits, wake bool) (*deadletter.Service, error) {
	if limits.HandlerTimeout < 0 || limits.MaxBody < 0 {
		return nil, program.Usagef("--handler-timeout and --max-body must not be negative")
	}
	pool, err := env.Pool(ctx)
	if err != nil {
		return nil, err
	}
	config := deadletter.Config{
		Namespace: env.Namespace(), Pool: pool, Registry: env.Registry, HandlerTimeout: limits.HandlerTimeout, MaxBody: limits.MaxBody,
	}
	if limits.MaxBody > 0 { // only the subcommands that make dry runs have the flag
		config.Registry = env.registryFor(ctx, limits.MaxBody)
	}
	if wake {
		config.NATS, _ = env.NATS() // without it, a redrive waits in the outbox for the relay's poll
	}
	return deadletter.New(config), nil
}

// asUsage gives the service's complaints about its arguments the exit status of wrong usage.
func asUsage(err error) error {
	if errors.CodeOf(err) == errors.CodeInvalid {
		return program.Usagef("%w", err)
	}
	return err
}

type actorFlag struct {
	Actor string `placeholder:"NAME" help:"Who is doing this, for the record. The default is user@host."`
}

func (f actorFlag) name() string {
	if f.Actor != "" {
		return f.Actor
	}
	name := "uid" + strconv.Itoa(os.Getuid())
	if current, err := user.Current(); err == nil {
		name = current.Username
	}
	host, _ := os.Hostname() // the user's name will do
	return name + "@" + host
}

// askApproval returns nil if the operator answers a question with yes.
func askApproval(ctx context.Context, env *Env, question string) error {
	if !program.IsTerminal(env.Stdin) {
		return program.Usagef("%s Nothing was changed: there is no terminal to ask, so pass --yes", question)
	}
	env.Notef("%s [y/N] ", question)
	line, _ := wait.For(ctx, func() (string, error) { return bufio.NewReader(env.Stdin).ReadString('\n') }) // no answer is a no
	if answer := strings.ToLower(strings.TrimSpace(line)); answer != "y" && answer != "yes" {
		return cmp.Or(ctx.Err(), errors.New("nothing was changed"))
	}
	return nil
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }
