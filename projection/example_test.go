package projection_test

import (
	"fmt"

	"github.com/settle/settle"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/projection"
)

func Example() {
	deposits := projection.Async("deposits", `
		CREATE TABLE daily_deposits (day date PRIMARY KEY, count bigint NOT NULL, total numeric NOT NULL)`)

	projection.On(deposits, func(w *projection.Writer, e event.Of[ledger.Deposited]) {
		w.Row("daily_deposits", e.Time.Format("2006-01-02")).Add("count", 1).Add("total", e.Data.Amount)
	})

	fmt.Println(settle.NewApp(ledger.Aggregate(), deposits).Check())
	// Output: <nil>
}
