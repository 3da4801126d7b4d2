//go:build !unix

package repair

import (
	"context"
	"os/exec"
)

// shell prepares a command line. Cancel kills the shell, and not its children.
func shell(ctx context.Context, line string) *exec.Cmd {
	return exec.CommandContext(ctx, "cmd", "/C", line)
}
