//go:build unix

package repair_test

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/repair"
)

func TestAssistant(t *testing.T) {
	t.Parallel()
	prompt := "$(exit 9) " + strings.Repeat("x", 200_000)
	for _, c := range []struct {
		assistant       repair.Assistant
		answer, failure string
	}{
		{repair.Assistant{Command: "cat"}, prompt, ""},
		{repair.Assistant{Command: "echo unread"}, "unread\n", ""},
		{repair.Assistant{Command: `echo {}; printf 'no key\033' >&2; exit 3`}, "", `exit status 3: no key\x1b`},
		{repair.Assistant{Command: "yes"}, "", "over the limit"},
		{repair.Assistant{Command: "sleep 600", Timeout: 50 * time.Millisecond}, "", "no answer within 50ms"},
	} {
		answer, err := c.assistant.Ask(t.Context(), []byte(prompt))
		if string(answer) != c.answer || (err == nil) != (c.failure == "") || err != nil && !strings.Contains(err.Error(), c.failure) {
			t.Errorf("%s: got %.40q, %v", c.assistant.Command, answer, err)
		}
	}
}

func TestAssistantLeavesNoChild(t *testing.T) {
	t.Parallel()
	for ending, want := range map[string]error{"wait": context.Canceled, "echo done": nil} {
		// The child holds a pipe open, so the end of the pipe is the end of the child.
		path := filepath.Join(t.TempDir(), "pipe")
		if err := syscall.Mkfifo(path, 0o600); err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		gone := make(chan error, 1)
		go func() {
			pipe, err := os.Open(path)
			if err != nil {
				gone <- err
				return
			}
			defer pipe.Close()
			if _, err = pipe.Read(make([]byte, 1)); want != nil {
				cancel()
			}
			_, rest := io.ReadAll(pipe)
			gone <- errors.Join(err, rest)
		}()
		line := "exec 3>'" + path + "'; sleep 600 & echo >&3; " + ending
		if _, err := (repair.Assistant{Command: line}).Ask(ctx, nil); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", ending, err, want)
		}
		select {
		case err := <-gone:
			if err != nil {
				t.Fatal(err)
			}
		case <-time.After(time.Minute):
			t.Fatalf("%s: the child outlived the assistant", ending)
		}
	}
}
