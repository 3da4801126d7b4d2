package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/internal/admin/repartition"
	"github.com/settle/settle/internal/cli/program"
	partitionlayout "github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/wire/broker"
)

type repartitionCmd struct {
	Count int           `arg:"" help:"The new number of partitions."`
	Yes   bool          `env:"-" help:"Go ahead. Without it, only say what would happen."`
	Wait  time.Duration `env:"-" default:"2m" help:"How long to wait for a server that is down, and for the consumers to take the count up."`
	Who   actorFlag     `embed:""`
}

func (c *repartitionCmd) Run(ctx context.Context, env *Env) error {
	switch {
	case c.Count < 1 || c.Count > broker.MaxPartitions:
		return program.Usagef("the count of partitions must be from 1 to %d", broker.MaxPartitions)
	case c.Wait < 0:
		return program.Usagef("--wait must not be negative")
	}
	pool, err := env.Pool(ctx)
	if err != nil {
		return err
	}
	js, err := env.JetStream()
	if err != nil {
		return err
	}
	request := repartition.Request{
		Namespace: env.Namespace(), Pool: pool, JetStream: js, Count: c.Count, Actor: c.Who.name(),
		Waiting: func(reason string) { env.Notef("Waiting for %s.\n", reason) },
	}
	var report repartition.Report
	err = broker.NamingRefusals(ctx, js.Conn(), func(ctx context.Context) (err error) {
		if c.Yes {
			report, err = request.Run(ctx, c.Wait)
		} else {
			report, err = request.Plan(ctx)
		}
		return err
	})
	switch {
	case err != nil:
		return err
	case env.JSON:
		return env.PrintJSON(report)
	case report.Done:
		env.Printf("The command stream has %s.\n", count(report.To, "partition"))
	case report.Switched:
		env.Printf("The command stream has %s. The consumers finish the change by themselves, and wait for %s.\n", count(report.To, "partition"), report.WaitsFor)
	default:
		printRepartitionPlan(env, report)
	}
	return nil
}

func printRepartitionPlan(env *Env, r repartition.Report) {
	if r.From == r.To {
		env.Printf("This would call off the unfinished change, and keep %s.\n", count(r.To, "partition"))
	} else {
		env.Printf("This would change the command stream from %d to %s, with %s waiting and %s running.\n",
			r.From, count(r.To, "partition"), count(int(r.Commands), "command"), count(r.Consumers, "consumer"))
		env.Printf("No publish is refused, and each aggregate's order is kept. Commands pause up to three times, while the partitions are handed on.\n")
	}
	if r.Meanwhile < min(r.From, r.To) {
		env.Printf("Until the waiting commands are decided, the consumers share only %s. A multiple or a divisor of %d avoids that.\n",
			count(r.Meanwhile, "partition"), r.From)
	}
	env.Notef("Nothing was changed. To go ahead, add --yes.\n")
}

func describeRepartition(name string, c *partitionlayout.Change) string {
	text := fmt.Sprintf("to %d", c.To)
	if c.By != "" {
		text += fmt.Sprintf(", by %s at %s", c.By, stamp(c.Since))
	}
	text += fmt.Sprintf("; the consumers share %s meanwhile", count(c.Serving, "partition"))
	switch {
	case c.Unfinished:
		return fmt.Sprintf(`%s; unless it is still running, run "%s repartition %d --yes" again`, text, name, c.To)
	case c.WaitsFor != "":
		return text + "; it waits for " + c.WaitsFor
	}
	return text
}
