package handlers_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle"
	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/settletest"
)

// scripted returns notes that obey their text, and a reaction that does too.
func scripted() *settle.App {
	a := handlers.NewAggregate[note]("note")
	handlers.On[note, written](a, "written", nil)
	handlers.CreateOrHandle(a, "write", func(ctx *handlers.Context, _ note, c write) (handlers.Events, error) {
		switch verb, text, _ := strings.Cut(c.Text, " "); verb {
		case "forward":
			for word := range strings.FieldsSeq(text) {
				ctx.Send("note", "write", "out", write{word})
			}
			ctx.Publish("news", []byte(text))
		case "soon":
			ctx.Send("note", "write", "out", write{text}, handlers.After(300*time.Millisecond))
		case "later", "doomed":
			ctx.Send("note", "write", "out", write{text}, handlers.After(time.Hour), handlers.Timer("alarm"))
		case "cancel", "doomed-cancel":
			ctx.Cancel("alarm")
		}
		if strings.HasPrefix(c.Text, "doomed") {
			return nil, errors.Rejected("no")
		}
		return handlers.Events{written(c)}, nil
	})
	reminder := handlers.NewReaction("reminder")
	handlers.React(reminder, func(ctx *handlers.ReactionContext, e event.Of[written]) error {
		switch verb, text, _ := strings.Cut(e.Data.Text, " "); verb {
		case "remind":
			ctx.Send("note", "write", "out", write{text}, handlers.At(ctx.Now().Add(time.Hour)), handlers.Timer("alarm"))
		case "forget":
			ctx.Cancel("alarm")
		}
		return nil
	})
	return settle.NewApp(a, reminder)
}

func expectOut(t *testing.T, s *settletest.Stack, columns, want string) {
	t.Helper()
	s.Wait()
	got := settletest.Query[string](s, `SELECT concat_ws(':', `+columns+`) FROM `+s.Namespace+`.events WHERE stream = 'note/out' ORDER BY version`)
	if fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

const itsText = `data ->> 'Text'`

func TestFollowUpsArriveOnceInOrderAfterARestart(t *testing.T) {
	t.Parallel()
	s := settletest.NewStack(t)
	js, err := jetstream.New(s.NATS, jetstream.WithDefaultTimeout(testenv.Patience))
	if err != nil {
		t.Fatal(err)
	}
	news, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "NEWS", Subjects: []string{"news"}})
	if err != nil {
		t.Fatal(err)
	}
	stop := s.Serve(scripted(), func(o *settle.Options) { o.Relay = false })
	for range 2 {
		_, err := s.Client.Send(t.Context(), client.Command{Aggregate: "note", Name: "write", AggregateID: "in", ID: "c1", CorrelationID: "trip", Body: write{"forward a b c"}})
		if err != nil {
			t.Fatal(err)
		}
	}
	stop()
	s.Serve(scripted())

	expectOut(t, s, itsText+`, correlation_id, causation_id`, "[a:trip:c1 b:trip:c1 c:trip:c1]")
	if msg, err := news.GetLastMsgForSubject(t.Context(), "news"); err != nil {
		t.Error(err)
	} else if string(msg.Data) != "a b c" || msg.Header.Get("Settle-Correlation-Id") != "trip" {
		t.Errorf("got %q with %v", msg.Data, msg.Header)
	}
}

func TestAScheduledCommandComesByItselfAndNotEarly(t *testing.T) {
	t.Parallel()
	s := settletest.Start(t, scripted())
	s.Send("note", "write", "in", write{"soon ring"})
	events := s.Namespace + ".events"
	testenv.Eventually(t, "the scheduled command", func() bool { return len(settletest.Query[int](s, `SELECT 1 FROM `+events)) == 2 })
	expectOut(t, s, itsText+`, recorded_at >= (SELECT min(recorded_at) FROM `+events+`) + interval '300ms'`, "[ring:t]")
}

func TestTimersAreReplacedCancelledAndKeptAcrossARestart(t *testing.T) {
	t.Parallel()
	s := settletest.NewStack(t)
	stop := s.Serve(scripted())
	say := func(id, text string) {
		t.Helper()
		_, err := s.Client.Send(t.Context(), client.Command{Aggregate: "note", Name: "write", AggregateID: id, Body: write{text}})
		if (err != nil) != strings.HasPrefix(text, "doomed") {
			t.Fatalf("%s: %v", text, err)
		}
	}
	say("a", "later replaced")
	say("a", "later first")
	say("a", "doomed never")  // a failed command neither replaces a timer
	say("a", "doomed-cancel") // nor cancels it
	say("a", "forget")        // and a reaction's timers are its own
	say("b", "later cancelled")
	say("c", "remind forgotten")
	say("d", "remind second")
	s.Wait()
	stop()

	s.Serve(scripted())
	say("b", "cancel")
	say("c", "forget")
	say("d", "cancel")
	expectOut(t, s, itsText, "[]")
	s.FireTimers()
	expectOut(t, s, itsText, "[first second]")
	say("a", "cancel") // too late, and harmless
	s.FireTimers()
	expectOut(t, s, itsText, "[first second]")
}
