package cli

import (
	"context"
	"time"

	"github.com/settle/settle/internal/base/wait"
)

// sleepCmd is the chart's preStop hook where Kubernetes has no sleep of its own, since the image has no shell.
type sleepCmd struct {
	Duration time.Duration `arg:"" help:"Such as 5s."`
}

func (c *sleepCmd) Run(ctx context.Context) error {
	wait.Sleep(ctx, c.Duration, nil)
	return ctx.Err()
}
