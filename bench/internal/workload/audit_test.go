package workload

import (
	"fmt"
	"strings"
	"testing"
)

func TestAnAuditFindsWrongContentAndOrder(t *testing.T) {
	plan := &Plan{Commands: []Command{{amount: 5}, {amount: 7}}, opened: 1}
	event := func(command int, version, amount, balance int64) Event {
		data := fmt.Appendf(nil, `{"amount":%d,"balance":%d}`, amount, balance)
		return Event{Account: AccountID(0), Type: "deposited", CommandID: CommandID(command), Version: version, Data: data}
	}
	for name, c := range map[string]struct {
		events [2]Event
		want   string
	}{
		"right":                   {[2]Event{event(0, 2, 5, 5), event(1, 3, 7, 12)}, ""},
		"another amount":          {[2]Event{event(0, 2, 6, 6), event(1, 3, 7, 13)}, "got the event"},
		"another balance":         {[2]Event{event(0, 2, 5, 5), event(1, 3, 7, 7)}, "out of order"},
		"published out of order":  {[2]Event{event(1, 3, 7, 12), event(0, 2, 5, 5)}, "out of order"},
		"decided out of order":    {[2]Event{event(1, 2, 7, 7), event(0, 3, 5, 12)}, "out of order"},
		"a command applied twice": {[2]Event{event(0, 2, 5, 5), event(0, 3, 5, 10)}, "out of order"},
	} {
		audit := plan.NewAudit(true)
		err := audit.Next(c.events[0])
		if err == nil {
			err = audit.Next(c.events[1])
		}
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}
