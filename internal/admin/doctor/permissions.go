package doctor

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	userInfoSubject = "$SYS.REQ.USER.INFO"
	userInfoTimeout = 3 * time.Second
)

// rules are a user's permissions to publish, or to subscribe.
type rules struct{ Allow, Deny []string }

type grants struct{ Publish, Subscribe rules }

// askGrants asks the connected server what conn's user may do. A leaf node passes
// the question on, and its hub answers too, about the link between them.
func askGrants(ctx context.Context, conn *nats.Conn) (grants, error) {
	ctx, cancel := context.WithTimeout(ctx, userInfoTimeout)
	defer cancel()
	replies, err := conn.SubscribeSync(conn.NewInbox())
	if err != nil {
		return grants{}, err
	}
	defer func() { _ = replies.Unsubscribe() }()
	if err := conn.PublishRequest(userInfoSubject, replies.Subject, nil); err != nil {
		return grants{}, err
	}
	for {
		reply, err := replies.NextMsgWithContext(ctx)
		if err != nil {
			return grants{}, err
		}
		var info struct {
			Server struct{ ID string }
			Data   struct{ Permissions grants }
		}
		if err := json.Unmarshal(reply.Data, &info); err != nil || info.Server.ID == conn.ConnectedServerId() {
			return info.Data.Permissions, err
		}
	}
}

// permissions reads this user's permissions, since trying each operation would have side effects.
func (e *exam) permissions(ctx context.Context) (string, error) {
	granted, err := askGrants(ctx, e.js.Conn())
	if err != nil {
		e.found(Warning, "Let this user publish to "+userInfoSubject+".", "NATS did not say what this user may do: %v", err)
		return "", nil
	}
	fix := "Give it SETTLE_SERVICE from deploy/nats-permissions.conf."
	if prefix := e.API.On(e.js.Conn()).Subject(""); prefix != jetstream.DefaultAPIPrefix {
		fix += " Write " + prefix + " there in place of " + jetstream.DefaultAPIPrefix
	}
	api := e.API.On(e.js.Conn())
	toRecover, toWatch, toForget := publishedToRecover(api, e.Namespace), publishedToWatch(api, e.Namespace), publishedToForget(api, e.Namespace)
	remote := slices.ContainsFunc(e.streams, func(info *jetstream.StreamInfo) bool { return broker.IsRemote(e.js.Conn(), info) })
	toWork := slices.DeleteFunc(published(api, e.Namespace), func(subject string) bool {
		return subject == toForget || slices.Contains(toRecover, subject) || slices.Contains(toWatch, subject) ||
			!remote && strings.HasPrefix(subject, api.Subject("DIRECT."))
	})
	if missing := granted.Publish.refuse(toWork); len(missing) > 0 {
		e.found(Problem, fix, "this user may not publish to %s", some(missing))
	}
	if missing := granted.Publish.refuse(toRecover); len(missing) > 0 {
		e.found(Warning, fix, "this user may not publish to %s, so it cannot bring a lost stream back or mend the event stream after a stray", some(missing))
	}
	if missing := granted.Publish.refuse(toWatch); len(missing) > 0 {
		e.found(Warning, fix, "this user may not publish to %s, so a full disk or account can go unnoticed", some(missing))
	}
	if missing := granted.Publish.refuse([]string{toForget}); len(missing) > 0 {
		e.found(Warning, fix, "this user may not publish to %s, so it cannot finish forgetting a person", some(missing))
	}
	if missing := granted.Subscribe.refuse([]string{broker.ServiceInbox(e.Namespace) + ".*", broker.ServiceInbox(e.Namespace) + ".*.*"}); len(missing) > 0 {
		e.found(Problem, fix, "this user may not subscribe to %s, where commands are delivered", some(missing))
	}
	if missing := granted.Subscribe.refuse([]string{wire.DefaultInboxPrefix + "*.*"}); len(missing) > 0 {
		e.found(Warning, fix, "this user may not subscribe to %s, so the HTTP API and send get no verdicts", some(missing))
	}
	if missing := granted.Subscribe.refuse([]string{outgoing.WakeSubject(e.Namespace)}); len(missing) > 0 {
		e.found(Warning, fix, "this user may not subscribe to %s, so a relay publishes late", some(missing))
	}
	return "this user may do what consumers and relays do", nil
}

// publishedToForget returns the subject that only an erasure needs.
func publishedToForget(api broker.API, ns wire.Namespace) string {
	return api.Subject("CONSUMER.LIST." + ns.EventStream())
}

// published returns a sample of each kind of subject that the service publishes to.
func published(api broker.API, ns wire.Namespace) []string {
	commands, events, letters := ns.CommandStream(), ns.EventStream(), ns.DeadLetterStream()
	subjects := []string{
		"$JS.ACK." + commands + ".*.*.*.*.*.*", outgoing.WakeSubject(ns), wire.DefaultInboxPrefix + "*.*",
		string(ns) + ".evt.*.*.*", string(ns) + ".dlq.*.*", string(ns) + ".cmd.*.*.*", publishedToForget(api, ns),
	}
	for _, request := range []string{
		"STREAM.INFO." + commands, "STREAM.INFO." + events, "STREAM.INFO." + letters,
		"STREAM.MSG.GET." + commands, "STREAM.MSG.GET." + events, "DIRECT.GET." + commands, "DIRECT.GET." + events,
		"STREAM.PURGE." + letters, "STREAM.MSG.DELETE." + letters,
		"CONSUMER.CREATE." + commands + ".*.*.*.*", "CONSUMER.DELETE." + commands + ".*", "CONSUMER.INFO." + commands + ".*",
		"CONSUMER.NAMES." + commands, "CONSUMER.LIST." + commands, "CONSUMER.MSG.NEXT." + commands + ".*",
		"CONSUMER.CREATE." + letters + ".*", "CONSUMER.DELETE." + letters + ".*", "CONSUMER.MSG.NEXT." + letters + ".*",
	} {
		subjects = append(subjects, api.Subject(request))
	}
	return slices.Concat(subjects, publishedToRecover(api, ns), publishedToWatch(api, ns))
}

// publishedToWatch returns the subjects that the service needs only to tell that NATS is full, or that its limits are too low.
func publishedToWatch(api broker.API, ns wire.Namespace) []string {
	return []string{api.Subject("INFO"), api.Subject("STREAM.MSG.DELETE." + ns.CommandStream())}
}

// publishedToRecover returns the subjects that the service needs only after a loss or a stray.
func publishedToRecover(api broker.API, ns wire.Namespace) []string {
	create := api.Subject("STREAM.CREATE.")
	return []string{create + ns.CommandStream(), create + ns.EventStream(), create + ns.DeadLetterStream(), api.Subject("STREAM.MSG.DELETE." + ns.EventStream())}
}

// refuse returns those of the subjects that the rules forbid.
func (r rules) refuse(subjects []string) []string {
	return slices.DeleteFunc(subjects, func(subject string) bool {
		covers := func(pattern string) bool { return matches(strings.Split(pattern, "."), strings.Split(subject, ".")) }
		return (len(r.Allow) == 0 || slices.ContainsFunc(r.Allow, covers)) && !slices.ContainsFunc(r.Deny, covers)
	})
}

func matches(pattern, subject []string) bool {
	for i, token := range pattern {
		switch {
		case i == len(subject):
			return false
		case token == ">":
			return true
		case token != "*" && token != subject[i]:
			return false
		}
	}
	return len(pattern) == len(subject)
}
