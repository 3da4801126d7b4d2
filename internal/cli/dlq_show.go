package cli

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/cli/program"
)

const attemptTimeLayout = "2006-01-02T15:04:05.000Z07:00"

type dlqShowCmd struct {
	ID int64 `arg:"" help:"Id of the dead letter."`

	Body bool `env:"-" help:"Print only the original body: byte for byte, unless to a terminal."`
}

func (c *dlqShowCmd) Run(ctx context.Context, env *Env) error {
	service, err := deadLetterService(ctx, env, dryRunLimits{}, false)
	if err != nil {
		return err
	}
	d, err := service.Show(ctx, c.ID)
	switch {
	case err != nil:
		return err
	case c.Body && program.IsTerminal(env.Stdout):
		env.Printf("%s\n", d.Body)
		return nil
	case c.Body:
		_, err := env.Stdout.Write(d.Body)
		return err
	case env.JSON:
		return env.PrintJSON(d)
	}
	showMessage(env, &d)
	showAttempts(env, d.History)
	showActions(env, d.Actions)
	switch state := d.State; {
	case state == nil:
	case state.Error != "":
		env.Printf("\nState of %s: unreadable: %s\n", state.Stream, state.Error)
	case state.Version == 0:
		env.Printf("\nState of %s: it does not exist\n", state.Stream)
	default:
		env.Printf("\nState of %s at version %d: %s\n", state.Stream, state.Version, state.State)
	}
	env.Printf("\nNext: %s\n", d.NextStep.Text)
	if d.Behind != 0 {
		env.Printf("Dead letter %d of the same aggregate came earlier, and is still open. Deal with that one first.\n", d.Behind)
	}
	if verb := d.NextStep.Verb; verb == deadletter.Redrive && d.CanDryRun {
		env.Printf("  %s dlq redrive %d --dry-run\n", env.Name, d.ID)
	} else if verb != "" {
		env.Printf("  %s dlq %s %d\n", env.Name, verb, d.ID)
	}
	return nil
}

func showMessage(env *Env, d *deadletter.Detail) {
	env.Printf("Dead letter %d is %s: %s (%s, %s)\n  %s\n\n", d.ID, d.Status, d.Code, d.Class, d.Stage, d.Message)
	env.Printf("Subject:     %s\nCommand id:  %s\n", d.Subject, d.CommandID)
	if d.NewID != "" {
		env.Printf("New id:      %s\n", d.NewID)
	}
	env.Printf("Cause:       %s\n", d.Cause)
	for _, name := range slices.Sorted(maps.Keys(d.Headers)) {
		for _, value := range d.Headers[name] {
			env.Printf("Header:      %s: %s\n", name, value)
		}
	}
	env.Printf("Body:        %s\n             (%s)\n", d.Body, count(len(d.Body), "byte"))
	if d.EditedBody != nil {
		env.Printf("Edited body: %s\n", d.EditedBody)
	}
}

// showAttempts gives the causes and the stack of the last failure alone, since
// the others mostly repeat them. The JSON has all.
func showAttempts(env *Env, history []deadletter.Attempt) {
	env.Printf("\nAttempts:\n")
	last := -1
	for i, a := range history {
		if a.Error != nil {
			last = i
		}
	}
	for i, a := range history {
		env.Printf("  %s  #%d  %s  %s %s  build %s\n", a.Time.Format(attemptTimeLayout), a.Attempt, a.Outcome, a.Command, a.Stream, a.Build)
		if a.Error == nil {
			continue
		}
		env.Printf("      %s: %s\n", a.Error.Code, a.Error.Message)
		if i != last {
			continue
		}
		for _, cause := range a.Error.Chain {
			env.Printf("      caused by %s\n", strings.TrimSuffix(cause, ": "+a.Error.Message))
		}
		for line := range strings.Lines(a.Error.Stack) {
			env.Printf("      | %s\n", strings.ReplaceAll(strings.TrimRight(line, "\n"), "\t", "    "))
		}
	}
}

func showActions(env *Env, actions []deadletter.Action) {
	if len(actions) > 0 {
		env.Printf("\nActions:\n")
	}
	for _, a := range actions {
		env.Printf("  %s  %s by %s\n", a.Time.Format(attemptTimeLayout), a.Action, a.Actor)
		if a.Note != "" {
			env.Printf("      note: %s\n", a.Note)
		}
		for _, step := range a.Changes {
			env.Printf("      %s: %s\n", stepName(step), step.Why)
		}
		if a.Body != nil {
			env.Printf("      body: %s\n", a.Body)
		}
	}
}
