package replay

import (
	"context"
	"fmt"
	"slices"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
)

// A past is the world as one decision saw it. What it lacks it never makes up.
type past struct {
	trial   *trial
	options *Options

	// fetched holds today's answers, so that running the handler again asks the
	// outside world nothing twice.
	fetched []engine.Lookup

	// obstacle is why the handler could not be given what it asked for.
	obstacle *Cause
}

func (p *past) refuse(kind CauseKind, name, detail string) error {
	if p.obstacle == nil {
		p.obstacle = &Cause{kind, name, detail}
	}
	return newerr.Repository(errors.CodeInvalidState, "replay", errors.New(detail))
}

// State implements [engine.Env].
func (p *past) State(_ context.Context, id event.StreamID) (*engine.State, error) {
	for _, r := range p.trial.reads {
		switch {
		case r.stream != id:
		case r.err != nil:
			return nil, p.refuse(UnreadableHistory, "", r.err.Error())
		default:
			return r.state, nil
		}
	}
	return nil, p.refuse(ReadNotRecorded, id.Aggregate,
		fmt.Sprintf("the handler now reads %q and the original did not, so its version at that moment is unknown", id))
}

// Lookup implements [engine.Env].
func (p *past) Lookup(ctx context.Context, name, key string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	if answer, ok := findLookup(p.fetched, name, key); ok {
		return answer, nil
	}
	answer, recorded := findLookup(p.trial.entry.Lookups, name, key)
	switch {
	case recorded && !slices.Contains(p.options.Refresh, name):
		return answer, nil
	case !recorded && !p.options.AllowFetch:
		return answer, p.refuse(LookupNotRecorded, name, fmt.Sprintf("the handler now looks up %s(%.200s) and the original did not", name, key))
	}
	answer = fetch(ctx)
	p.fetched = append(p.fetched, answer)
	return answer, nil
}

func findLookup(lookups []engine.Lookup, name, key string) (engine.Lookup, bool) {
	for _, l := range lookups {
		if l.Name == name && l.Key == key {
			return l, true
		}
	}
	return engine.Lookup{}, false
}

// refreshed names the recorded lookups that were made again.
func (p *past) refreshed() []string {
	var names []string
	for _, l := range p.fetched {
		if _, recorded := findLookup(p.trial.entry.Lookups, l.Name, l.Key); recorded {
			names = append(names, l.Name)
		}
	}
	return names
}

// news lists the answers that the original did not have.
func (p *past) news() []Cause {
	var causes []Cause
	for _, now := range p.fetched {
		then, recorded := findLookup(p.trial.entry.Lookups, now.Name, now.Key)
		switch asked := fmt.Sprintf("%s(%.200s)", now.Name, now.Key); {
		case !recorded:
			causes = append(causes, Cause{LookupFetched, now.Name, fmt.Sprintf("%s was not recorded, and today gives %.200s", asked, answerText(now))})
		case answerText(then) != answerText(now):
			causes = append(causes, Cause{LookupChanged, now.Name, fmt.Sprintf("%s gave %.200s, and today gives %.200s", asked, answerText(then), answerText(now))})
		}
	}
	return causes
}

func answerText(l engine.Lookup) string {
	if l.Failure != nil {
		return fmt.Sprintf("the error %s: %s", l.Failure.Code, l.Failure.Message)
	}
	return string(l.Value)
}
