package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/erasure"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/store/postgres"
)

type forgetCmd struct {
	Aggregate string `arg:"" optional:"" help:"The person's kind of aggregate, such as customer."`
	ID        string `arg:"" optional:"" name:"id" help:"The person's id."`

	List   bool          `env:"-" help:"List the erasures on record. With --json, this is the file that --from reads."`
	Resume bool          `env:"-" help:"Finish every erasure that is unfinished."`
	From   string        `env:"-" placeholder:"FILE" help:"Forget everyone in a saved list again, as after a restore. - is standard input."`
	Letter []int64       `env:"-" placeholder:"ID" help:"A suspected dead letter that is the person's, and is to be blanked too."`
	DryRun bool          `env:"-" help:"Count what would be blanked, and change nothing."`
	Yes    bool          `env:"-" help:"Go ahead. An erasure cannot be undone."`
	Wait   time.Duration `env:"-" default:"1m" help:"How long to wait for each command, relay or subscriber that still has the data."`
	Who    actorFlag     `embed:""`
}

func (c *forgetCmd) checkUsage() error {
	ways := 0
	for _, given := range []bool{c.Aggregate != "", c.List, c.Resume, c.From != ""} {
		if given {
			ways++
		}
	}
	switch {
	case ways != 1 || c.Aggregate != "" && c.ID == "":
		return program.Usagef("give one of: an aggregate and an id, --list, --resume or --from")
	case len(c.Letter) > 0 && c.Aggregate == "":
		return program.Usagef("--letter needs an aggregate and an id")
	case c.Wait <= 0:
		return program.Usagef("--wait must be positive")
	case !c.Yes && !c.DryRun && !c.List && !c.Resume:
		return program.Usagef("an erasure cannot be undone: see what it would blank with --dry-run, and then add --yes")
	}
	return nil
}

// Run reports on each person that it got to, even if it then fails.
func (c *forgetCmd) Run(ctx context.Context, env *Env) error {
	if err := c.checkUsage(); err != nil {
		return err
	}
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	if c.List {
		return listErasures(ctx, env, pool)
	}
	subjects, err := c.subjects(ctx, env, pool)
	if err != nil {
		return err
	}
	if len(subjects) == 0 {
		env.Notef("There is nobody to forget.\n")
		return nil
	}
	conn, err := env.NATS()
	if err != nil {
		return err
	}
	var last string
	eraser := erasure.Eraser{
		Namespace: env.Namespace(), Pool: pool, NATS: conn, API: env.API, Registry: env.Registry, Build: env.Build(), WaitTimeout: c.Wait,
		Step: func(step string) {
			if step != last && !c.DryRun {
				env.Notef("%s\n", step)
			}
			last = step
		},
	}
	reports, err := eraser.Forget(ctx, erasure.Request{Subjects: subjects, Actor: c.Who.name(), DryRun: c.DryRun, Again: c.From != "", Letters: c.Letter})
	for _, report := range reports {
		err = cmp.Or(err, printErasure(env, report))
	}
	return err
}

func (c *forgetCmd) subjects(ctx context.Context, env *Env, db postgres.Querier) (subjects []event.StreamID, err error) {
	const maxListBytes = 256 << 20
	switch {
	case c.Resume:
		records, err := erasure.Records(ctx, db, env.Schema())
		for _, r := range records {
			if r.FinishedAt == nil {
				subjects = append(subjects, r.Subject)
			}
		}
		return subjects, err
	case c.From != "":
		text, err := readText(ctx, env, c.From, maxListBytes)
		if err != nil {
			return nil, err
		}
		return parseErasures(text)
	}
	return []event.StreamID{{Aggregate: c.Aggregate, ID: c.ID}}, nil
}

// parseErasures reads what --list --json has printed, and returns each person once.
func parseErasures(text []byte) (subjects []event.StreamID, err error) {
	seen := map[event.StreamID]bool{}
	for decoder := json.NewDecoder(bytes.NewReader(text)); len(bytes.TrimSpace(text[decoder.InputOffset():])) > 0; {
		var r struct{ Subject event.StreamID }
		line := text[:len(text)-len(bytes.TrimLeft(text[decoder.InputOffset():], " \t\r\n"))]
		if err := cmp.Or(decoder.Decode(&r), r.Subject.Validate()); err != nil {
			return nil, fmt.Errorf(`line %d is not one of "forget --list --json", such as {"subject":"customer/7"}: %w`, 1+bytes.Count(line, []byte("\n")), err)
		}
		if !seen[r.Subject] {
			seen[r.Subject], subjects = true, append(subjects, r.Subject)
		}
	}
	return subjects, nil
}

func listErasures(ctx context.Context, env *Env, db postgres.Querier) error {
	records, err := erasure.Records(ctx, db, env.Schema())
	if err != nil {
		return err
	}
	if env.JSON {
		return printJSONLines(env, records)
	}
	table := env.Table("SUBJECT", "ACTOR", "REQUESTED", "FINISHED")
	for _, r := range records {
		finished := "not yet"
		if r.FinishedAt != nil {
			finished = stamp(*r.FinishedAt)
		}
		table.Row(r.Subject.String(), r.Actor, stamp(r.RequestedAt), finished)
	}
	return table.Flush()
}

func printErasure(env *Env, r erasure.Report) error {
	if env.JSON {
		return env.PrintJSON(r)
	}
	verb := "Began to forget"
	switch {
	case r.DryRun:
		verb = "Would forget"
	case r.Finished:
		verb = "Forgot"
	}
	env.Printf("%s %s: %d events, %d decisions, %d dead letters, %d messages and timers, %d claims, %d published events. Read models: %s.\n",
		verb, r.Subject.String(), r.Events, r.Decisions, r.DeadLetters, r.Messages, r.Claims, r.Published, cmp.Or(strings.Join(r.Models, ", "), "none"))
	if len(r.Undeclared) > 0 {
		env.Printf("Left, since this build has no such fields: %s. If one is personal, declare it with its tag and forget again.\n", strings.Join(r.Undeclared, ", "))
	}
	printSuspected(env, r.Suspected)
	return nil
}

func printSuspected(env *Env, s erasure.Suspected) {
	const left = "Left, since only their text resembles this person's:"
	if len(s.DeadLetters) > 0 {
		env.Printf("%s the dead letters %v. If one is theirs, forget again with --letter ID.\n", left, s.DeadLetters)
	}
	if len(s.Messages) > 0 {
		env.Printf("%s the unsent messages %q.\n", left, s.Messages)
	}
	if len(s.Strays) > 0 {
		env.Printf("%s the stray messages %v of the event stream.\n", left, s.Strays)
	}
	if s.Decisions > 0 {
		env.Printf("%s %d messages of sources in the journal.\n", left, s.Decisions)
	}
}
