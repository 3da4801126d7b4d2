package main

import (
	"os/exec"
	"strings"
	"testing"
)

func TestTheRelayLinksNoServerAndNoRunner(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	if err != nil || !strings.Contains(string(out), "settle/internal/relay\n") {
		t.Fatalf("go list: %v\n%s", err, out)
	}
	for _, unwanted := range []string{"nats-server", "settle/internal/consumer\n", "settle/internal/devstack\n"} {
		if strings.Contains(string(out), unwanted) {
			t.Errorf("the relay links %q", unwanted)
		}
	}
}
