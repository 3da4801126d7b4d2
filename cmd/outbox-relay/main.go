// Outbox-relay publishes a Settle outbox from PostgreSQL to NATS.
package main

import (
	"os"

	"github.com/settle/settle/internal/cli/relaycli"
)

func main() { os.Exit(relaycli.Main()) }
