package ingress

import (
	"context"
	"io"
	"net/http"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
)

// Check returns why a command could never be stored, if it could not.
func (h *Handler) Check(command client.Command) error { return h.client.Check(command) }

// Send stores a command, and waits a few seconds for its verdict. The error is nil
// if the command is known to be stored, whatever has become of it.
func (h *Handler) Send(ctx context.Context, command client.Command) (client.Verdict, error) {
	verdict, err := h.send(ctx, command, storeTimeout)
	if verdict.Outcome != "" {
		return verdict, nil
	}
	return verdict, err
}

// Read returns the command that a request holds, and sends nothing.
func (h *Handler) Read(r *http.Request) (client.Command, error) {
	data, err := io.ReadAll(r.Body)
	if err != nil {
		return client.Command{}, errors.Invalid("read the body: %w", err)
	}
	m, event, err := readCloudEvent(r.Header, data)
	if err != nil {
		return client.Command{}, err
	}
	command, err := h.command(r, m, event)
	if err != nil {
		return command, err
	}
	return command, h.Check(command)
}
