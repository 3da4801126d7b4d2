// Package program is what the consumer's and the relay's command lines have in
// common: parsing, the shared flags, signals, exit statuses, and the [Env] that
// every subcommand works through. It is apart from package cli so that
// outbox-relay links neither the consumer nor the console.
package program

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/alecthomas/kong"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/server/heaproom"
	"github.com/settle/settle/internal/wire"
)

// Exit statuses.
const (
	exitOK      = 0
	exitFailure = 1
	exitUsage   = 2
)

const maxErrorBytes = 4000

// quotedURL finds a misplaced URL in the parser's complaint about it.
var quotedURL = regexp.MustCompile(`[a-z]+://\S+`)

// ErrFinding makes the program exit with status 1 and say nothing more, for a
// subcommand that has printed what it found.
var ErrFinding = errors.New("see the output")

type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// Usagef returns an error that makes the program exit with status 2.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// A Program is a command line.
type Program struct {
	Description string
	Grammar     any    // kong's root struct
	Flags       *Flags // embedded in Grammar
	OpsPort     string // the default of --ops-addr
	Namespace   string // the default of --namespace, if not the usual one
	Build       string // the default of --build, if not the usual one
	Options     []kong.Option

	// Bind returns what subcommands' Run methods may ask for, beside a
	// context.Context and the *Env. It may be nil.
	Bind func(*Env) (any, error)
}

// Main runs the subcommand that the process's arguments name, and returns the exit status.
func (p Program) Main() int {
	limitMemory(memlimit.FromCgroup)
	heaproom.Keep()
	name := strings.TrimSuffix(filepath.Base(os.Args[0]), ".exe")
	ctx, stop := watchSignals(name)
	defer stop()

	err := p.run(ctx, name)
	switch _, usage := errors.AsType[usageError](err); {
	case err == nil:
		return exitOK
	case errors.Is(err, ErrFinding):
		return exitFailure
	case usage:
		report(name, err)
		fmt.Fprintf(os.Stderr, "Run \"%s --help\" for usage.\n", name)
		return exitUsage
	case errors.Is(err, context.Canceled) && ctx.Err() != nil:
		report(name, errors.New("interrupted"))
	default:
		report(name, err)
	}
	return exitFailure
}

func (p Program) run(ctx context.Context, name string) error {
	parser, err := kong.New(p.Grammar, append([]kong.Option{
		kong.Name(name),
		kong.Description(p.Description),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true, FlagsLast: true}),
		kong.Vars{"ops_port": p.OpsPort, "namespace": p.defaultNamespace()},
		kong.TypeMapper(reflect.TypeFor[string](), kong.MapperFunc(decodeString)),
		kong.DefaultEnvars("SETTLE"),
		kong.PostBuild(ignoreEmptyVariables),
		kong.Bind(&p),
	}, p.Options...)...)
	if err != nil {
		return err
	}
	parsed, err := parser.Parse(os.Args[1:])
	if err != nil {
		return Usagef("%s", quotedURL.ReplaceAllStringFunc(err.Error(), server.MaskURL))
	}
	env, err := p.newEnv(name)
	if err != nil {
		return err
	}
	defer env.close()
	parsed.BindTo(ctx, (*context.Context)(nil))
	parsed.Bind(env)
	if p.Bind != nil {
		value, err := p.Bind(env)
		if err != nil {
			return err
		}
		parsed.Bind(value)
	}
	return parsed.Run()
}

// decodeString keeps an argument's bytes. Kong's own decoder goes through JSON,
// which would turn an id that is not UTF-8 into some other id.
func decodeString(ctx *kong.DecodeContext, target reflect.Value) error {
	token, err := ctx.Scan.PopValue("string")
	if err != nil {
		return err
	}
	target.SetString(fmt.Sprint(token.Value))
	return nil
}

// ignoreEmptyVariables treats an empty variable as unset, since that is what
// Compose files and charts make of a setting that was left out.
func ignoreEmptyVariables(k *kong.Kong) error {
	return kong.Visit(k.Model, func(node kong.Visitable, next kong.Next) error {
		if flag, ok := node.(*kong.Flag); ok {
			flag.Tag.Envs = slices.DeleteFunc(slices.Clone(flag.Tag.Envs), func(name string) bool {
				value, set := os.LookupEnv(name)
				return set && value == ""
			})
		}
		return next(nil)
	})
}

// report indents further lines, so that no text inside an error can pose as another message.
func report(name string, err error) {
	lines := strings.Split(strings.TrimSpace(err.Error()), "\n")
	for i, line := range lines {
		lines[i] = wire.Printable(strings.TrimSpace(line), maxErrorBytes)
	}
	fmt.Fprintf(os.Stderr, "%s: %s\n", name, strings.Join(lines, "\n  "))
}

// watchSignals returns a context that the first signal ends. The second ends the process.
func watchSignals(name string) (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	signals, done := make(chan os.Signal, 2), make(chan struct{})
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		for {
			select {
			case <-done:
				return
			case <-signals:
				if ctx.Err() != nil {
					report(name, errors.New("stopped at once by a second signal"))
					os.Exit(exitFailure)
				}
				cancel()
			}
		}
	}()
	return ctx, func() {
		signal.Stop(signals)
		close(done)
		cancel()
	}
}
