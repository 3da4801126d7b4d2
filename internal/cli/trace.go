package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/compose"
	"github.com/settle/settle/internal/admin/trace"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/store/postgres"
)

type traceCmd struct {
	ID string `arg:"" help:"A command id, an event id, a correlation id, an event as AGGREGATE/ID@VERSION, or AGGREGATE/ID for its first event."`

	In    string `env:"-" placeholder:"AGGREGATE/ID" help:"The aggregate of the command or event. An old one that is part of no saga needs it."`
	Limit int    `env:"-" default:"500" help:"About how many steps to print below the one asked for, and as many again elsewhere."`
	Skip  int    `env:"-" placeholder:"N" help:"Go on where an earlier trace was cut."`
}

func (c *traceCmd) Run(ctx context.Context, env *Env) error {
	q := trace.Query{Ref: trace.Ref{ID: c.ID}, Limit: c.Limit, Skip: c.Skip}
	if c.In != "" {
		q.In = event.ParseStreamID(c.In)
	}
	if err := q.Validate(); err != nil {
		return program.Usagef("%w", err)
	}
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	t, err := trace.Reader{Pool: pool, Schema: postgres.Schema(env.Namespace()), Registry: env.Registry}.Trace(ctx, q)
	switch {
	case err != nil:
		return err
	case env.JSON:
		return env.PrintJSON(t)
	}
	for _, root := range t.Steps {
		printStep(env, root, "", "")
	}
	if t.Cut != nil {
		env.Printf("… up to %d more roots: %s\n", t.Cut.Steps, traceArguments(q.Ref, t.Cut.Skip))
	}
	for _, note := range t.Notes {
		env.Notef("%s.\n", note)
	}
	return nil
}

// printStep starts a step's own line with first, and each line below it with rest.
func printStep(env *Env, s *trace.Step, first, rest string) {
	title := []string{s.String()}
	if s.State != "" {
		title = append(title, string(s.State))
	}
	if !s.Time.IsZero() {
		title = append(title, preciseStamp(s.Time))
	}
	if s.Kind == trace.Command {
		title = append(title, "id "+s.ID)
	}
	if s.Focus {
		title = append(title, "◀")
	}
	env.Printf("%s%s\n", first, strings.Join(title, "  "))
	rail := "   "
	if len(s.Steps) > 0 || s.Cut != nil {
		rail = "│  "
	}
	for _, fact := range stepFacts(s) {
		env.Printf("%s%s%s\n", rest, rail, fact)
	}
	for i, effect := range s.Steps {
		if i == len(s.Steps)-1 && s.Cut == nil {
			printStep(env, effect, rest+"└─ ", rest+"   ")
		} else {
			printStep(env, effect, rest+"├─ ", rest+"│  ")
		}
	}
	if s.Cut != nil {
		env.Printf("%s└─ … %d more: %s\n", rest, s.Cut.Steps, traceArguments(s.Ref, s.Cut.Skip))
	}
}

func stepFacts(s *trace.Step) []string {
	var facts []string
	add := func(applies bool, format string, args ...any) {
		if applies {
			facts = append(facts, fmt.Sprintf(format, args...))
		}
	}
	if s.Above != nil {
		add(true, "cut above, at %s: %s", s.Above, traceArguments(s.Above.Ref, 0))
	}
	add(s.Origin != "", "%s", s.Origin)
	if s.Timer != nil {
		facts = append(facts, s.DescribeTimer())
		if by := s.Timer.By; by != nil {
			add(true, "%s by %s at %s", s.State, by, preciseStamp(by.Time))
		}
	}
	add(s.EarlierDecisions > 0, "%d earlier decisions left out", s.EarlierDecisions)
	for _, d := range s.Attempts() {
		fact := fmt.Sprintf("attempt %d at %s: %s", d.Attempt, preciseStamp(d.Time), d.Outcome)
		if d.Redriven {
			fact = "redrive, " + fact
		}
		if d.Error != nil {
			fact += fmt.Sprintf(": %s: %.300s", d.Error.Code, d.Error.Message)
		}
		facts = append(facts, fact)
	}
	add(s.Why() != "", "%s", s.Why())
	add(!s.NextTry.IsZero(), "next try at %s", preciseStamp(s.NextTry))
	for _, letter := range s.DeadLetters {
		add(true, "dead letter %d: %s", letter.ID, letter.Status)
		for _, a := range letter.Actions {
			facts = append(facts, "  "+describeStepAction(a))
		}
	}
	for _, a := range s.Actions {
		facts = append(facts, describeStepAction(a))
	}
	return facts
}

func describeStepAction(a trace.Action) string {
	return strings.TrimSuffix(fmt.Sprintf("%s by %s at %s: %s", a.Action, a.Actor, preciseStamp(a.Time), a.Note), ": ")
}

// traceArguments returns the subcommand that goes on from a cut.
func traceArguments(ref trace.Ref, skip int) string {
	line := "trace"
	if ref.In != (event.StreamID{}) {
		line += " --in=" + compose.ShellQuote(ref.In.String())
	}
	if skip > 0 {
		line += fmt.Sprintf(" --skip=%d", skip)
	}
	if strings.HasPrefix(ref.ID, "-") {
		line += " --"
	}
	return line + " " + compose.ShellQuote(ref.ID)
}

func preciseStamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000Z") }
