// Outbox-relay publishes a Settle outbox from PostgreSQL to NATS.
package main

import (
	"os"

	"github.com/settle/settle/internal/cli/program"
)

func main() { os.Exit(program.Relay()) }
