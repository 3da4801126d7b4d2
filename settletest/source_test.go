package settletest_test

import (
	"strings"
	"testing"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/settletest"
)

func openAccount(ctx *handlers.SourceContext, m handlers.SourceMessage) error {
	if m.Header("ce-type") != "signed-up" {
		return errors.Invalid("not a sign-up")
	}
	ctx.Send("account", "open", strings.TrimPrefix(m.Subject, "users."), ledger.Open{Owner: string(m.Body), Currency: "EUR"})
	return nil
}

func TestASourceIsTestedWithoutItsStream(t *testing.T) {
	t.Parallel()
	app := settle.NewApp(ledger.Aggregate(), ledger.Balances(), handlers.NewSource("sign-ups", "USERS", "users.*", openAccount))
	signUp := settletest.SourceMessage{Subject: "users.ann", Body: "Ann", Header: map[string]string{"CE-Type": "signed-up"}}

	scenario := settletest.For(t, app)
	scenario.WhenReceived("sign-ups", signUp).
		ThenSends(settletest.Message{Aggregate: "account", Command: "open", AggregateID: "ann", Body: ledger.Open{Owner: "Ann", Currency: "EUR"}})
	scenario.WhenReceived("sign-ups", settletest.SourceMessage{Subject: "users.bob"}).ThenFails(errors.CodeInvalid, "not a sign-up")

	s := settletest.Start(t, app)
	s.Receive("sign-ups", signUp)
	s.Wait()
	if got := settletest.Query[string](s, `SELECT account FROM balances`); len(got) != 1 || got[0] != "ann" {
		t.Errorf("the accounts are %q", got)
	}
}

func TestASourcesMistakesAreReportedAtStart(t *testing.T) {
	err := settle.NewApp(ledger.Aggregate(), handlers.NewSource("account", "users.>", "users.>.new", nil)).Check()
	for _, want := range []string{"has that name", "is not the name of a stream", "must be words joined by dots", "the function is nil"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q is missing from: %v", want, err)
		}
	}
}
