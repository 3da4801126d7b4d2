package wait

import (
	"context"
	"errors"
	"io"
	"testing"
)

func TestForReturnsTheResultUnlessTheContextEndsFirst(t *testing.T) {
	if got, err := For(t.Context(), func() (string, error) { return "y", io.EOF }); got != "y" || !errors.Is(err, io.EOF) {
		t.Errorf("got %q, %v", got, err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	got, err := For(ctx, func() (string, error) {
		cancel()
		<-t.Context().Done()
		return "late", nil
	})
	if got != "" || !errors.Is(err, context.Canceled) {
		t.Errorf("after a cancellation: got %q, %v", got, err)
	}
}
