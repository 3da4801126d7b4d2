// Consumer is Settle with the ledger as its application.
package main

import (
	"github.com/settle/settle"
	"github.com/settle/settle/dev"
	"github.com/settle/settle/handlers/ledger"
)

func main() { settle.Main(settle.NewApp(ledger.Aggregate(), ledger.Balances()), dev.Command()) }
