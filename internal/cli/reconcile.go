package cli

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/reconcile"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/consumer/partitions"
	"github.com/settle/settle/internal/wire/broker"
)

type reconcileCmd struct {
	Save string `env:"-" placeholder:"FILE" help:"Save what is lost here, as JSON lines, and then ask whether to go on. Without it, only show what is lost."`
	Yes  bool   `env:"-" help:"Go on without asking."`
}

// A reconciliation is the result of reconcileCmd.
type reconciliation struct {
	reconcile.Report
	File       string `json:"file,omitempty"`
	Reconciled bool   `json:"reconciled"`
}

func (c *reconcileCmd) Run(ctx context.Context, env *Env) error {
	switch {
	case c.Yes && c.Save == "":
		return program.Usagef("--yes needs --save FILE, since NATS has the only record of what is lost")
	case c.Save == "-":
		return program.Usagef("--save needs a file: what is lost must be on a disk before NATS forgets it")
	}
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	js, err := env.JetStream()
	if err != nil {
		return err
	}
	reconciler := reconcile.Reconciler{Servers: partitions.Servers{Namespace: env.Namespace(), DB: pool, JS: js}}
	return broker.NamingRefusals(ctx, js.Conn(), func(ctx context.Context) (err error) {
		var result reconciliation
		if c.Save == "" {
			result.Report, err = reconciler.Inspect(ctx, io.Discard)
		} else {
			result.Report, err = reconciler.Save(ctx, c.Save)
		}
		if err != nil {
			return err
		}
		if !result.Interrupted {
			result.File = c.Save
		}
		if !env.JSON {
			if err := printLost(env, result); err != nil {
				return err
			}
		}
		err = c.goOn(ctx, env, reconciler, &result)
		if env.JSON {
			return errors.Join(err, env.PrintJSON(result))
		}
		return err
	})
}

func (c *reconcileCmd) goOn(ctx context.Context, env *Env, reconciler reconcile.Reconciler, result *reconciliation) error {
	if c.Save == "" {
		env.Notef("Nothing was changed. If a URL or the namespace is wrong, correct it. If PostgreSQL can be recovered to a later point, do that.\n" +
			"To go on from the database as it is, stop the consumers and the relays, and add --save FILE.\n")
		return nil
	}
	if !c.Yes {
		question := "Go on from the database as it is?"
		if result.ReplacesEvents {
			question = fmt.Sprintf("Make stream %s anew, without its consumers, and go on from the database as it is?", env.Namespace().EventStream())
		}
		if err := askApproval(ctx, env, question); err != nil {
			return err
		}
	}
	if err := reconciler.Apply(ctx, result.Report); err != nil {
		return err
	}
	result.Reconciled = true
	steps := []string{
		fmt.Sprintf("If people were forgotten since the backup, forget them again with \"%s forget --from\".", env.Name),
		fmt.Sprintf("Start the relays and the consumers, and run \"%s doctor\". The commands that wait in NATS run first.", env.Name),
		"Have producers send their commands since the backup again, under the same ids. Those that survived change nothing.",
	}
	if result.ReplacesEvents {
		steps = append(steps, "Give subscribers new consumers: every event is published again. Rebuild what they derived from the lost ones, whose versions will be used again.")
	}
	steps = append(steps, fmt.Sprintf("In \"%s dlq list --group\", discard the letters whose header \"names nothing that PostgreSQL owes\", and redrive those that needed a lost command.", env.Name))
	env.Notef("NATS and PostgreSQL agree. What is left to you:\n")
	for i, step := range steps {
		env.Notef("%d. %s\n", i+1, step)
	}
	return nil
}

func printLost(env *Env, r reconciliation) error {
	if r.Interrupted {
		env.Printf("Stream %s is missing, as after an interrupted run. It only remains to create it.\n", env.Namespace().EventStream())
		return nil
	}
	env.Printf("NATS is ahead of PostgreSQL. The database has lost:\n\n")
	table := env.Table()
	if r.Events == 0 {
		table.Row("Events", "none that the stream holds")
	} else {
		table.Row("Events", fmt.Sprintf("%d, of %s, published from %s to %s", r.Events, count(r.Aggregates, "aggregate"), stamp(r.From), stamp(r.Until)))
	}
	for _, name := range slices.Sorted(maps.Keys(r.Types)) {
		table.Row("", fmt.Sprintf("%d %s", r.Types[name], name))
	}
	if r.Expired > 0 {
		table.Row("", fmt.Sprintf("and %d that have left the stream, and cannot be saved", r.Expired))
	}
	table.Row("Dead letters", r.DeadLetters)
	table.Row("Leases", r.Consumers)
	if r.Strays > 0 {
		table.Row("Strays", r.Strays)
	}
	if err := table.Flush(); err != nil {
		return err
	}
	env.Printf("\nThe command stream is kept, with %s.\n", count(int(r.Waiting), "waiting command"))
	if len(r.Subscribers) > 0 {
		env.Printf("These consumers of the event stream go with it: %s.\n", strings.Join(r.Subscribers, ", "))
	}
	if r.Unrelated {
		env.Printf("The database has none of the events in the stream. Check that DATABASE_URL, NATS_URL and the namespace belong together.\n")
	}
	if r.File != "" {
		env.Printf("Saved in %s. It holds people's data that \"%s forget\" does not reach, so delete it once it has served.\n", r.File, env.Name)
	}
	return nil
}
