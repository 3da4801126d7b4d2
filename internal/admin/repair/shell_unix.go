//go:build unix

package repair

import (
	"context"
	"os/exec"
	"syscall"
)

// shell prepares a command line in a process group of its own, all of which
// Cancel kills.
func shell(ctx context.Context, line string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", line)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}
