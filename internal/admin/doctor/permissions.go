package doctor

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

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

// permissions asks the server for this user's permissions, since trying each
// operation would have side effects.
func (e *exam) permissions(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, userInfoTimeout)
	defer cancel()
	reply, err := e.js.Conn().RequestWithContext(ctx, userInfoSubject, nil)
	if err != nil {
		e.found(Warning, "Let this user publish to "+userInfoSubject+".", "NATS did not say what this user may do: %v", err)
		return "", nil
	}
	var info struct {
		Data struct {
			Permissions struct{ Publish, Subscribe rules }
		}
	}
	if err := json.Unmarshal(reply.Data, &info); err != nil {
		return "", err
	}
	const fix = "Give it SETTLE_SERVICE from deploy/nats-permissions.conf."
	granted := info.Data.Permissions
	if missing := granted.Publish.refuse(published(e.Namespace)); len(missing) > 0 {
		e.found(Problem, fix, "this user may not publish to %s", some(missing))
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

// published returns a sample of each kind of subject that the service publishes to.
func published(ns wire.Namespace) []string {
	commands, events, letters := ns.CommandStream(), ns.EventStream(), ns.DeadLetterStream()
	subjects := []string{
		"$JS.ACK." + commands + ".*.*.*.*.*.*", outgoing.WakeSubject(ns), wire.DefaultInboxPrefix + "*.*",
		string(ns) + ".evt.*.*.*", string(ns) + ".dlq.*.*", string(ns) + ".cmd.*.*.*",
	}
	for _, request := range []string{
		"STREAM.INFO." + commands, "STREAM.INFO." + events, "STREAM.INFO." + letters,
		"STREAM.MSG.GET." + commands, "STREAM.MSG.GET." + events,
		"STREAM.PURGE." + letters, "STREAM.MSG.DELETE." + letters,
		"CONSUMER.CREATE." + commands + ".*.*.*.*", "CONSUMER.DELETE." + commands + ".*", "CONSUMER.INFO." + commands + ".*",
		"CONSUMER.NAMES." + commands, "CONSUMER.LIST." + commands, "CONSUMER.MSG.NEXT." + commands + ".*",
		"CONSUMER.CREATE." + letters + ".*", "CONSUMER.DELETE." + letters + ".*", "CONSUMER.MSG.NEXT." + letters + ".*",
	} {
		subjects = append(subjects, "$JS.API."+request)
	}
	return subjects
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
