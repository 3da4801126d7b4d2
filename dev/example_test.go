package dev_test

import (
	"github.com/settle/settle"
	"github.com/settle/settle/dev"
	"github.com/settle/settle/handlers/ledger"
)

// This is a whole main function. `go run . dev` then starts everything.
func ExampleCommand() {
	settle.Main(settle.NewApp(ledger.Aggregate()), dev.Command())
}
