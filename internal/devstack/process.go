package devstack

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/settle/settle/internal/base/wait"
)

// A Process is a child that cannot outlive this process. It is in a process
// group of its own, so Ctrl-C reaches only its parent, which can then stop its
// children in a good order.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error
}

// StartProcess starts cmd, which is sent the orphan signal if this process ends
// first, even by kill -9.
func StartProcess(cmd *exec.Cmd, orphan syscall.Signal) (*Process, error) {
	stopWatchdog, err := startWatchdog(cmd, orphan)
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", cmd.Path, err)
	}
	if err := cmd.Start(); err != nil {
		stopWatchdog()
		return nil, err
	}
	p := &Process{cmd: cmd, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		p.err = cmd.Wait()
		stopWatchdog()
	}()
	return p, nil
}

// Signal sends a signal. It does nothing once the process has ended.
func (p *Process) Signal(signal os.Signal) {
	_ = p.cmd.Process.Signal(signal) // fails only if the process is gone
}

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait waits for the process to end, and returns an error unless its status was 0.
func (p *Process) Wait() error {
	<-p.done
	return p.err
}

// Stop sends a signal and waits for the process to end. If that takes too long,
// it kills the process and returns an error.
func (p *Process) Stop(signal os.Signal) error {
	p.Signal(signal)
	if wait.Sleep(context.Background(), stopTimeout, p.done) {
		return nil
	}
	p.Signal(os.Kill)
	<-p.done
	return fmt.Errorf("%s was killed, since it still ran %s after the signal %q", p.cmd.Path, stopTimeout, signal)
}

// await waits until a server is ready. If it never is, the process is ended.
func (p *Process) await(ctx context.Context, log serverLog, ready func() bool) error {
	err := poll(ctx, func() (bool, error) {
		if p.Exited() {
			return false, log.failure()
		}
		return ready(), nil
	})
	if err != nil {
		return errors.Join(err, p.Stop(syscall.SIGQUIT))
	}
	return nil
}
