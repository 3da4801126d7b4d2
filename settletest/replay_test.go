package settletest_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/settletest"
)

// The bundle is a stored format: never write this file again to make a test pass.
const ledgerBundle = "testdata/ledger.jsonl"

func ExampleReplay() {
	complaint(func(t settletest.T) { // in a real test, t is its *testing.T
		bundle := settletest.Replay(t, ledgerBundle, ledger.Aggregate())
		bundle.Matches()

		overdraft := bundle.Decide("account", "alice", "c3")
		fmt.Println(overdraft.Outcome, errors.CodeOf(overdraft.Err), overdraft.Err)
		fmt.Printf("%+v\n", bundle.Decide("account", "alice", "c4").Events)
	})
	// Output:
	// rejected rejected insufficient funds: balance is 100, amount is 500
	// [{Amount:30 Balance:70 Reference:}]
}

func TestAReplayedCommandThatWouldBeRetriedIsPending(t *testing.T) {
	t.Parallel()
	account := handlers.NewAggregate[ledger.Account](ledger.Name)
	handlers.On(account, "opened", func(*ledger.Account, ledger.Opened) {})
	handlers.On(account, "deposited", func(*ledger.Account, ledger.Deposited) {})
	handlers.CreateOrHandle(account, "deposit", func(*handlers.Context, ledger.Account, ledger.Deposit) (handlers.Events, error) {
		return nil, errors.New("not now")
	})
	got := settletest.Replay(t, ledgerBundle, account).Decide("account", "alice", "c2")
	if got.Outcome != client.Pending || !errors.IsRetryable(got.Err) {
		t.Errorf("got %+v, want a pending command and its retryable error", got)
	}
}

func TestReplayComplains(t *testing.T) {
	t.Parallel()
	recorded, err := os.ReadFile(ledgerBundle)
	if err != nil {
		t.Fatal(err)
	}
	matches := (*settletest.Bundle).Matches
	for _, c := range []struct {
		old, changed string
		test         func(*settletest.Bundle)
		want         string
	}{
		{`"balance":70`, `"balance":69`, matches, "mismatch: account withdraw alice, command id c4\n    events.withdrawn.balance: 69 -> 70"},
		{`"balance":70`, `"balance":69`, func(b *settletest.Bundle) { b.Tolerance("1").Matches() }, ""},
		{`"balance":70`, `"balance":69`, func(b *settletest.Bundle) { b.Ignore("events.withdrawn.balance").Matches() }, ""},
		{`"handled":true`, `"handled":false`, matches, "none of its 4 decisions could be compared"},
		{`"type":"opened"`, `"type":"gone"`, func(b *settletest.Bundle) { b.Decide("account", "alice", "c4") }, "unreadable_history"},
		{`"end"`, `"other"`, matches, "record 9 of the bundle"},
		{"", "", func(b *settletest.Bundle) { b.Decide("account", "bob", "c4") }, `has no command "c4" for account "bob"`},
	} {
		path := filepath.Join(t.TempDir(), "bundle.jsonl")
		if err := os.WriteFile(path, []byte(strings.ReplaceAll(string(recorded), c.old, c.changed)), 0o600); err != nil {
			t.Fatal(err)
		}
		got := string(complaint(func(t settletest.T) { c.test(settletest.Replay(t, path, ledger.Aggregate())) }))
		if !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}
