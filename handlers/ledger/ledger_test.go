package ledger_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/settletest"
)

// An application can add commands of its own to the ledger.
func ExampleAggregate() {
	account := ledger.Aggregate()
	handlers.Handle(account, "empty", func(_ *handlers.Context, a ledger.Account, _ struct{}) (handlers.Events, error) {
		return handlers.Events{ledger.Withdrawn{Amount: a.Balance}}, nil
	})
	s := settletest.For(new(testing.T), account)
	s.When("account", "open", "alice", `{"owner": "Alice"}`)
	s.When("account", "deposit", "alice", `{"amount": 100}`)
	fmt.Println(settletest.State[ledger.Account](s, "account", "alice"))
	s.When("account", "empty", "alice", nil)
	fmt.Println(settletest.State[ledger.Account](s, "account", "alice"))
	// Output:
	// {Alice USD 100 false}
	// {Alice USD 0 false}
}

func bank(t *testing.T) *settletest.Scenario {
	usd := ledger.Opened{Owner: "someone", Currency: "USD"}
	return settletest.For(t, ledger.Aggregate()).
		Given("account", "alice", usd, ledger.Deposited{Amount: 100, Balance: 100}).
		Given("account", "bob", usd).
		Given("account", "euro", ledger.Opened{Owner: "someone", Currency: "EUR"}).
		Given("account", "full", usd, ledger.Deposited{Amount: math.MaxInt64, Balance: math.MaxInt64}).
		Given("account", "gone", usd, ledger.Closed{})
}

func TestLifeOfAnAccount(t *testing.T) {
	t.Parallel()
	s := bank(t)
	s.When("account", "open", "carol", ledger.Open{Owner: "Carol"}).
		Then(ledger.Opened{Owner: "Carol", Currency: "USD"})
	s.When("account", "deposit", "carol", ledger.Deposit{Amount: 50, Reference: "pay"}).
		Then(ledger.Deposited{Amount: 50, Balance: 50, Reference: "pay"})
	s.When("account", "withdraw", "carol", ledger.Withdraw{Amount: 20, Reference: "cash"}).
		Then(ledger.Withdrawn{Amount: 20, Balance: 30, Reference: "cash"})
	s.When("account", "transfer", "carol", ledger.Transfer{To: "alice", Amount: 30, Reference: "rent"}).
		Then(ledger.Withdrawn{Amount: 30, Balance: 0, Reference: "rent"}).
		ThenOn("account", "alice", ledger.Deposited{Amount: 30, Balance: 130, Reference: "rent"})
	s.When("account", "close", "carol", nil).Then(ledger.Closed{})
	s.When("account", "deposit", "bob", ledger.Deposit{Amount: math.MaxInt64}).
		Then(ledger.Deposited{Amount: math.MaxInt64, Balance: math.MaxInt64})
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	for _, tt := range []struct {
		command, id, body string
		code              errors.Code
		text              string
	}{
		{"open", "alice", `{"owner":"A"}`, errors.CodeRejected, "already exists"},
		{"open", "new", `{"owner":"A","currency":"JPY"}`, errors.CodeInvalid, "USD, EUR, GBP"},
		{"deposit", "new", `{"amount":1}`, errors.CodeNotFound, `account "new" does not exist`},
		{"deposit", "gone", `{"amount":1}`, errors.CodeRejected, "closed"},
		{"deposit", "full", `{"amount":1}`, errors.CodeRejected, "overflow"},
		{"deposit", "alice", `{"amount":0}`, errors.CodeInvalid, "at least 1"},
		{"deposti", "alice", `{"amount":1}`, errors.CodeUnknownCommand, "nearest first: deposit"},
		{"withdraw", "alice", `{"amount":-1}`, errors.CodeInvalid, "at least 1"},
		{"withdraw", "alice", `{"amount":101}`, errors.CodeRejected, "insufficient funds"},
		{"withdraw", "gone", `{"amount":1}`, errors.CodeRejected, "closed"},
		{"transfer", "alice", `{"to":"bob","amount":-1}`, errors.CodeInvalid, "at least 1"},
		{"transfer", "alice", `{"to":"bob","amount":101}`, errors.CodeRejected, "insufficient funds"},
		{"transfer", "alice", `{"to":"alice","amount":1}`, errors.CodeRejected, "same account"},
		{"transfer", "alice", `{"to":"euro","amount":1}`, errors.CodeRejected, "holds EUR"},
		{"transfer", "alice", `{"to":"gone","amount":1}`, errors.CodeRejected, `"gone" is closed`},
		{"transfer", "alice", `{"to":"full","amount":1}`, errors.CodeRejected, "overflow"},
		{"transfer", "alice", `{"to":"new","amount":1}`, errors.CodeNotFound, `"new"`},
		{"transfer", "alice", `{"to":"a\u0000","amount":1}`, errors.CodeInvalidIdentity, "NUL"},
		{"close", "alice", ``, errors.CodeRejected, "balance is 100"},
		{"close", "gone", ``, errors.CodeRejected, "closed"},
	} {
		bank(t).When("account", tt.command, tt.id, tt.body).ThenFails(tt.code, tt.text)
	}
}
