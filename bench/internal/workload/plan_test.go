package workload

import "testing"

func TestMixes(t *testing.T) {
	for _, w := range All(0.1) {
		p := w.Plan()
		kinds, addressed := map[kind]int{}, map[int32]bool{}
		for _, c := range p.Commands {
			if c.kind == open && !addressed[c.account] {
				t.Errorf("%s: account %d is opened before its deposit", w.Name, c.account)
			}
			kinds[c.kind]++
			addressed[c.account] = true
		}
		type mix struct{ commands, transfers, failures, retried, opens, events, reactions int }
		got := mix{len(p.Commands), kinds[transfer], p.DeadLetters, p.Retried, kinds[open], p.Events, p.Reactions}
		n := w.Commands
		want := mix{commands: n, events: n}
		switch w.Name {
		case Transfers:
			want.transfers, want.events = n/10, n+n/10
		case Saga:
			want.events, want.reactions = 2*n, n
		case Failures:
			want.failures, want.retried, want.opens, want.events = n/100, n/100, n/100, n-n/100
		case Retries:
			want.retried = n / 100
		case Cold:
			if len(addressed) != n {
				t.Errorf("%d commands address only %d accounts", n, len(addressed))
			}
		}
		if got != want {
			t.Errorf("%s: got %+v, want %+v", w.Name, got, want)
		}
	}
}
