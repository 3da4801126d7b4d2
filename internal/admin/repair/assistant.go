package repair

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

// DefaultAssistTimeout is how long an [Assistant] has for one answer.
const DefaultAssistTimeout = time.Minute

const (
	maxAnswerBytes    = 1 << 20
	maxComplaintBytes = 512 // kept of standard error

	// pipeGrace ends the wait for a child that outlives the program and holds its output open.
	pipeGrace = time.Second
)

// An Assistant is any program that reads a prompt on standard input and writes
// its answer to standard output.
type Assistant struct {
	Command string        // a line for the shell; no part of a dead letter is ever added to it
	Timeout time.Duration // DefaultAssistTimeout if 0
}

// Ask runs the program once. On Unix, no process of its group outlives the call.
func (a Assistant) Ask(ctx context.Context, prompt []byte) ([]byte, error) {
	timeout := cmp.Or(a.Timeout, DefaultAssistTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the assistant gave no answer within %s", timeout))
	defer cancel()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)

	answer := capped{limit: maxAnswerBytes, full: func() {
		stop(fmt.Errorf("the assistant's answer is over the limit of %d bytes", maxAnswerBytes))
	}}
	complaint := capped{limit: maxComplaintBytes, full: func() {}}
	cmd := shell(ctx, a.Command)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = bytes.NewReader(prompt), &answer, &complaint, pipeGrace
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start the assistant: %w", err)
	}
	err := cmd.Wait()
	_ = cmd.Cancel() // kills any processes that the program left, and fails if there are none
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case cmd.ProcessState != nil && cmd.ProcessState.Success():
		return answer.data, nil
	}
	if text := strings.TrimSpace(string(complaint.data)); text != "" {
		err = errors.New(err.Error() + ": " + wire.Printable(text, maxComplaintBytes))
	}
	return nil, fmt.Errorf("the assistant failed: %w", err)
}

// capped keeps the start of what is written to it, and calls full if there is more.
type capped struct {
	data  []byte
	limit int
	full  func()
}

func (c *capped) Write(p []byte) (int, error) {
	room := c.limit - len(c.data)
	c.data = append(c.data, p[:min(len(p), room)]...)
	if len(p) > room {
		c.full()
	}
	return len(p), nil
}
