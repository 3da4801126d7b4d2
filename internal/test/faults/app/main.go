// App is the application that the fault harness runs: the ledger, users who
// contend for names, jobs that set sagas off, and gates that call for redrives.
//
// The variable RELEASE chooses among releases that differ only in their read models.
package main

import (
	"log"
	"os"

	"github.com/settle/settle"
	"github.com/settle/settle/handlers/ledger"
)

// A release says what its read models have beyond those of the first.
type release struct {
	inlineColumn, asyncColumn bool // the column "claims"
	countsVisits              bool // a function for the event "visited"
}

var releases = map[string]release{
	"first":        {},
	"column":       {inlineColumn: true, asyncColumn: true},
	"async-column": {asyncColumn: true},
	"event":        {countsVisits: true},
}

func main() {
	name := os.Getenv("RELEASE")
	r, known := releases[name]
	if !known {
		log.Fatal("RELEASE names no release")
	}
	settle.Main(settle.NewApp(
		ledger.Aggregate(), ledger.Balances(),
		users(), names(r), holders(r),
		jobs(), tallies(), reporter(), gates(),
	), settle.WithBuild(name))
}
