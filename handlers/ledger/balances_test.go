package ledger_test

import (
	"math"
	"slices"
	"testing"

	"github.com/settle/settle"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/settletest"
)

func TestBalances(t *testing.T) {
	t.Parallel()
	s := settletest.Start(t, settle.NewApp(ledger.Aggregate(), ledger.Balances()))
	s.Send("account", "open", "alice", `{"owner": "A\u0000", "currency": "EUR"}`)
	s.Send("account", "open", `bö"b`, ledger.Open{Owner: "Bob", Currency: "EUR"})
	s.Send("account", "deposit", "alice", ledger.Deposit{Amount: math.MaxInt64})
	s.Send("account", "transfer", "alice", ledger.Transfer{To: `bö"b`, Amount: math.MaxInt64})
	s.Send("account", "close", "alice", nil)

	type row struct {
		Account, Currency string
		Balance           int64
		Closed            bool
	}
	got := settletest.Query[row](s, `SELECT * FROM balances ORDER BY account`)
	if want := []row{{"alice", "EUR", 0, true}, {`bö"b`, "EUR", math.MaxInt64, false}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
