package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/consumer"
)

// widestEncoding bounds the size of a file for each byte of its text as UTF-8.
// UTF-16 takes up to two, and the third leaves room for a byte-order mark.
const widestEncoding = 3

type sendCmd struct {
	Aggregate string `arg:"" optional:"" help:"Kind of aggregate, such as account."`
	Command   string `arg:"" optional:"" help:"Name of the command, such as deposit."`
	ID        string `arg:"" optional:"" help:"Id of the aggregate, not escaped."`
	Body      string `arg:"" optional:"" name:"json" help:"The body, or - to read it from standard input. The default is {}."`

	CommandID       string `env:"-" placeholder:"ID" help:"Makes the command take effect once, however often it is sent."`
	ExpectedVersion *int64 `env:"-" placeholder:"N" help:"Apply only at this version of the aggregate."`
	CorrelationID   string `env:"-" placeholder:"ID" help:"Carried on to events and dead letters."`

	DryRun bool `env:"-" help:"Decide the command with this build on current state, print the result, and send nothing."`

	Header []string `env:"-" short:"H" sep:"none" placeholder:"NAME:VALUE" help:"A further header, for middleware. May be repeated."`

	File  string `env:"-" short:"f" placeholder:"FILE" help:"Send the commands in a file of JSON Lines or a JSON array; - is standard input."`
	Batch string `env:"-" placeholder:"NAME" help:"With --file: names this set of commands, such as payroll-may. Needed unless every row has a command_id."`
	Check bool   `env:"-" default:"true" negatable:"" help:"With --file: first check each row against this build's commands and schemas."`

	Wait    bool          `env:"-" default:"true" negatable:"" help:"Wait for the verdict, and not only until the command is stored."`
	Timeout time.Duration `env:"SETTLE_SEND_TIMEOUT" default:"2m" help:"How long to wait for a verdict."`
	MaxBody int           `default:"524288" placeholder:"BYTES" help:"The consumer's limit on a body."`

	InboxPrefix string `default:"_INBOX." help:"Subjects on which to receive verdicts. The consumer's --inbox-prefix must cover them."`

	header nats.Header
}

func (c *sendCmd) Validate() error {
	switch {
	case c.Timeout <= 0 || c.MaxBody <= 0:
		return errors.New("--timeout and --max-body must be above zero")
	case c.File == "" && c.ID == "":
		return errors.New("give AGGREGATE COMMAND ID [JSON], or --file FILE")
	case c.File != "" && c.DryRun:
		return errors.New("--dry-run takes one command, and no --file")
	case c.File == "" && c.Batch != "":
		return errors.New("--batch goes with --file")
	case c.File != "" && (c.Aggregate != "" || c.CommandID != "" || c.ExpectedVersion != nil):
		return errors.New("with --file, each row gives its own aggregate, command, id, command_id and expected_version")
	}
	c.header = nats.Header{}
	for _, pair := range c.Header {
		name, value, ok := strings.Cut(pair, ":")
		if !ok {
			return fmt.Errorf("--header takes NAME:VALUE, and %.80q has no colon", pair)
		}
		c.header.Add(name, strings.Trim(value, " "))
	}
	return consumer.CheckInboxPrefix(c.InboxPrefix)
}

func (c *sendCmd) Run(ctx context.Context, env *Env) error {
	if c.File != "" {
		return c.sendFile(ctx, env)
	}
	body := []byte(cmp.Or(c.Body, "{}"))
	if c.Body == "-" {
		var err error
		body, err = readText(ctx, env, "-", c.MaxBody*widestEncoding)
		if err != nil {
			return err
		}
	}
	command := client.Command{
		Aggregate: c.Aggregate, Name: c.Command, AggregateID: c.ID, Body: body,
		ID: c.CommandID, ExpectedVersion: c.ExpectedVersion, CorrelationID: c.CorrelationID, Header: c.header,
	}
	if c.DryRun {
		return c.dryRun(ctx, env, command)
	}
	sender, err := c.client(env)
	if err != nil {
		return err
	}
	defer sender.Close()
	if err := sender.Check(command); err != nil {
		return program.Usagef("%w", err)
	}
	stopHint := c.hintWhileWaiting(env)
	var result client.Result
	for result = range c.sendAll(ctx, sender, func(yield func(client.Command) bool) { yield(command) }) {
	}
	stopHint()
	return printResult(env, result)
}

func (c *sendCmd) client(env *Env) (*client.Client, error) {
	conn, err := env.ProducerNATS(strings.TrimSuffix(c.InboxPrefix, "."))
	if err != nil {
		return nil, err
	}
	return client.New(conn, client.Options{Namespace: string(env.Namespace()), MaxBody: c.MaxBody, VerdictTimeout: c.Timeout})
}

// hintWhileWaiting tells a user at a terminal why no verdict has come yet.
func (c *sendCmd) hintWhileWaiting(env *Env) (stop func()) {
	const after = 3 * time.Second
	if !c.Wait || !program.IsTerminal(env.Stderr) {
		return func() {}
	}
	timer := time.AfterFunc(after, func() {
		env.Notef("No verdict yet: the command is being retried, or no consumer is running. Ctrl-C ends the wait, not the command.\n")
	})
	return func() { timer.Stop() }
}

func printResult(env *Env, result client.Result) error {
	verdict := result.Verdict
	if verdict.Outcome == "" {
		if errors.Is(result.Err, client.ErrUnconfirmed) {
			// Not wrapped: an interruption must not hide the id.
			return fmt.Errorf("%s\nIt may be stored all the same, so send it again with --command-id %s", result.Err.Error(), verdict.CommandID)
		}
		return result.Err
	}
	if env.JSON {
		if err := env.PrintJSON(verdict); err != nil {
			return err
		}
	} else {
		printVerdict(env, verdict)
	}
	if errors.Is(result.Err, client.ErrPending) {
		env.Notef("The command will still get its verdict. To ask for it, send the same again with --command-id %s\n", verdict.CommandID)
	}
	if result.Err != nil {
		return program.ErrFinding
	}
	return nil
}

func printVerdict(env *Env, v client.Verdict) {
	stream := event.StreamID{Aggregate: v.Aggregate, ID: v.AggregateID}
	again := ""
	if v.Duplicate {
		again = " (sent before; nothing changed now)"
	}
	switch {
	case v.Outcome == client.Pending:
		env.Printf("pending: %s: command %s is stored, with no verdict yet\n", stream, v.CommandID)
	case v.Error == nil:
		env.Printf("%s: %s is at version %d%s\n", v.Outcome, stream, v.Version, again)
	case string(v.Error.Code) == string(v.Outcome):
		env.Printf("%s: %s: %s%s\n", v.Outcome, stream, v.Error.Message, again)
	default:
		env.Printf("%s: %s: %s: %s%s\n", v.Outcome, stream, v.Error.Code, v.Error.Message, again)
	}
	for _, e := range v.Events {
		env.Printf("  %s  %d  %s  %s\n", event.StreamID{Aggregate: e.Aggregate, ID: e.AggregateID}, e.Version, e.Type, e.Data)
	}
}

// readText returns a file, or standard input for "-", as UTF-8.
func readText(ctx context.Context, env *Env, path string, limit int) ([]byte, error) {
	source, name := env.Stdin, "standard input"
	tooLarge := func() error { return fmt.Errorf("%s is over the limit of %d bytes", name, limit) }
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		source, name = file, path
		if info, err := file.Stat(); err == nil && info.Size() > int64(limit) {
			return nil, tooLarge()
		}
	}
	data, err := wait.For(ctx, func() ([]byte, error) { return io.ReadAll(io.LimitReader(source, int64(limit)+1)) })
	if err != nil {
		return nil, err
	}
	if len(data) > limit {
		return nil, tooLarge()
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return text, err
}
