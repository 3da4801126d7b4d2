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

// A recordedEnv gives a handler the states and lookups that the original decision
// saw. It refuses whatever was not recorded, unless the options allow a fetch.
type recordedEnv struct {
	rerun   *rerun
	options *Options

	// fetched holds today's answers, so that running the handler again asks the
	// outside world nothing twice.
	fetched []engine.Lookup

	// obstacle is why the handler could not be given what it asked for.
	obstacle *Cause
}

func (env *recordedEnv) refuse(kind CauseKind, name, detail string) error {
	if env.obstacle == nil {
		env.obstacle = &Cause{kind, name, detail}
	}
	return newerr.Repository(errors.CodeInvalidState, "replay", errors.New(detail))
}

// State implements [engine.Env].
func (env *recordedEnv) State(_ context.Context, id event.StreamID) (*engine.State, error) {
	for _, r := range env.rerun.reads {
		switch {
		case r.stream != id:
		case r.err != nil:
			return nil, env.refuse(UnreadableHistory, "", r.err.Error())
		default:
			return r.state, nil
		}
	}
	return nil, env.refuse(ReadNotRecorded, id.Aggregate,
		fmt.Sprintf("the handler now reads %q and the original did not, so its version at that moment is unknown", id))
}

// Lookup implements [engine.Env].
func (env *recordedEnv) Lookup(ctx context.Context, name, key string, fetch func(context.Context) engine.Lookup) (engine.Lookup, error) {
	if answer, ok := findLookup(env.fetched, name, key); ok {
		return answer, nil
	}
	answer, recorded := findLookup(env.rerun.entry.Lookups, name, key)
	switch verb, scope, isClaim := engine.ClaimOf(name); {
	case isClaim && !recorded:
		return answer, env.refuse(ReadNotRecorded, verb,
			fmt.Sprintf("the handler now %ss a key of %q and the original did not, so its holder at that moment is unknown", verb, scope))
	case recorded && !slices.Contains(env.options.Refresh, name):
		return answer, nil
	case !recorded && !env.options.AllowFetch:
		return answer, env.refuse(LookupNotRecorded, name, fmt.Sprintf("the handler now looks up %s(%.200s) and the original did not", name, key))
	}
	answer = fetch(ctx)
	env.fetched = append(env.fetched, answer)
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
func (env *recordedEnv) refreshed() []string {
	var names []string
	for _, l := range env.fetched {
		if _, recorded := findLookup(env.rerun.entry.Lookups, l.Name, l.Key); recorded {
			names = append(names, l.Name)
		}
	}
	return names
}

// newAnswers lists the lookups whose answers today the original did not have.
func (env *recordedEnv) newAnswers() []Cause {
	var causes []Cause
	for _, now := range env.fetched {
		then, recorded := findLookup(env.rerun.entry.Lookups, now.Name, now.Key)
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
