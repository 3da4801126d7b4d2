package sources

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/store/source"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

func TestWhereANewSourceStarts(t *testing.T) {
	t.Parallel()
	for name, fromBeginning := range map[string]bool{"from its first deployment": false, "from the beginning": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.createStream(jetstream.StreamConfig{})
			r.publish("a old")
			hooks, want := r.source(r.translate), []string{"before the relay"}
			if fromBeginning {
				hooks, want = hooks.FromBeginning(), []string{"old", "before the relay"}
			}
			r.consumer(hooks)()
			r.publish("a before the relay")
			r.consumer(hooks)
			r.relay()
			r.expect("a", want...)
		})
	}
}

func TestAStreamThatIsMissingOrRecreated(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.consumer(r.source(r.translate))
	stop := r.relay()
	r.awaitStatus("the problem to show", func(s source.Status) bool { return s.Problem == "there is no stream "+r.stream })
	r.createStream(jetstream.StreamConfig{})
	r.publish("a 1", "a 2")
	r.expect("a", "1", "2")

	recreate := func(bodies ...string) {
		r.Check(r.JS.DeleteStream(t.Context(), r.stream))
		r.createStream(jetstream.StreamConfig{})
		r.publish(bodies...)
	}
	recreate("a 3")
	r.expect("a", "1", "2", "3")
	stop()
	recreate("a 4", "a 5", "a 6")
	r.relay()
	r.expect("a", "1", "2", "3", "4", "5", "6")
	r.awaitStatus("all to be well", func(s source.Status) bool { return s.Problem == "" && s.Missed == "" })
}

// The place is moved to where it would be if NATS had lost two messages after the source took them.
func TestAStreamThatHasLostItsTail(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	r.consumer(r.source(r.translate))
	stop := r.relay()
	r.publish("a 1")
	r.expect("a", "1")
	stop()
	r.Exec(`UPDATE settle.sources SET sequence = 3, passed = 3, stored = stored + 1`)
	r.Exec(`DELETE FROM settle.journal`) // so that a repeat would show
	r.publish("a 2", "a 3", "a 4")
	r.relay()
	r.expect("a", "1", "2", "3", "4")
}

func TestEachKindOfStreamSurvivesLostAcksAndNewRelays(t *testing.T) {
	t.Parallel()
	for _, retention := range []jetstream.RetentionPolicy{jetstream.LimitsPolicy, jetstream.InterestPolicy, jetstream.WorkQueuePolicy} {
		t.Run(retention.String(), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			stream := r.createStream(jetstream.StreamConfig{Retention: retention})
			r.consumer(r.source(r.translate))
			proxy, url := r.ProxyNATS(t)
			conn := must.Get(broker.Connect(url, "relay"))
			t.Cleanup(conn.Close)
			stop := r.relayOn(conn)
			r.awaitCaughtUp()

			var want []string
			send := func(n int) {
				for range n {
					want = append(want, fmt.Sprint(len(want)))
					r.publish("a " + want[len(want)-1])
				}
			}
			for direction, text := range map[testenv.Direction]string{testenv.ToServer: "$JS.ACK." + r.stream, testenv.ToClient: r.prefix + ".pay.card"} {
				lost := proxy.Once(direction, text, testenv.Drop)
				send(10)
				testenv.Receive(t, "the loss", lost)
				send(10)
				r.expect("a", want...)
			}
			stop()
			send(10)
			r.relay()
			r.expect("a", want...)
			testenv.Eventually(t, "one consumer, and the acks", func() bool {
				state := must.Get(stream.Info(t.Context())).State
				return state.Consumers == 1 && (state.Msgs == 0 || retention == jetstream.LimitsPolicy)
			})
			if n := r.Count(`settle.dead_letters`); n > 0 {
				t.Errorf("%d dead letters", n)
			}
		})
	}
}

func TestMessagesThatExpireUnreadAreReported(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{MaxMsgs: 2})
	r.consumer(r.source(r.translate))
	stop := r.relay()
	r.publish("a 1")
	r.expect("a", "1")
	stop()
	r.publish("a 2", "a 3", "a 4", "a 5")
	r.relay()
	r.expect("a", "1", "4", "5")
	r.awaitStatus("the loss to show", func(s source.Status) bool { return strings.HasPrefix(s.Missed, "messages 2 to 3 left") })
}

func TestANewReleaseMendsAFilterThatMatchesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.createStream(jetstream.StreamConfig{})
	stop := r.consumer(handlers.NewSource("hooks", r.stream, "hocks.>", r.translate))
	r.relay()
	r.publish("a 1")
	r.awaitStatus("the problem to show", func(s source.Status) bool { return strings.Contains(s.Problem, "matches none of the subjects") })
	r.consumer(r.source(r.translate))
	stop()
	r.expect("a", "1")
}
