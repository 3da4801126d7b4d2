package handlers_test

import (
	"os/exec"
	"strings"
	"testing"
)

// A package that only declares aggregates must not need a server's client, not
// even through another package.
func TestHandlersAndEventsLinkNoClient(t *testing.T) {
	t.Parallel()
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".", "../event").CombinedOutput()
	if err != nil || !strings.Contains(string(out), "settle/internal/engine\n") {
		t.Fatalf("go list: %v\n%s", err, out)
	}
	for path := range strings.FieldsSeq(string(out)) {
		if strings.HasPrefix(path, "github.com/nats-io/") || strings.HasPrefix(path, "github.com/jackc/") {
			t.Errorf("they link %s", path)
		}
	}
}
