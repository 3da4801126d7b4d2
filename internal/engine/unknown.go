package engine

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hbollon/go-edlib"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/wire"
)

// maxSuggestions is how many known names an unknown_command error offers.
const maxSuggestions = 5

// Unknown marks a failure that another build might not have. This build lacks the
// aggregate, command or event, or the body does not fit this build's schema.
type Unknown struct { //nolint:errname // Unknown is a marker around another error.
	Name string // a key of [Registry.Catalog], in a build that knows it
	Err  error
}

func (u *Unknown) Error() string {
	if u.Err == nil {
		return "this build does not know the " + wire.Printable(u.Name, 4*wire.MaxNameBytes)
	}
	return u.Err.Error()
}

// Unwrap returns the failure itself.
func (u *Unknown) Unwrap() error { return u.Err }

// Undecodable marks an event whose data does not fit this build's type. It is damaged, or another build wrote it.
type Undecodable struct { //nolint:errname // Undecodable is a marker around another error.
	Event shape.Event
	Err   error
}

func (u *Undecodable) Error() string { return u.Err.Error() }

// Unwrap returns the failure itself.
func (u *Undecodable) Unwrap() error { return u.Err }

func unknownAggregate(name string) error { return &Unknown{Name: aggregateKey(name)} }

func (r *Registry) unknownCommand(aggregate, name string) error {
	var cause error
	if a := r.aggregates[aggregate]; a != nil {
		cause = fmt.Errorf("%s has no command %.80q%s", aggregate, name, nearest(name, a.commands))
	} else {
		cause = fmt.Errorf("there is no aggregate %.80q%s", aggregate, nearest(aggregate, r.aggregates))
	}
	return newerr.Handler(errors.CodeUnknownCommand, &Unknown{Name: CommandKey(aggregate, name), Err: cause})
}

// nearest returns the end of an error message, which lists the known names that
// are most like name.
func nearest[T any](name string, known map[string]T) string {
	if len(known) == 0 {
		return ""
	}
	name = strings.ToLower(name[:min(len(name), wire.MaxNameBytes)])
	names := slices.Sorted(maps.Keys(known))
	slices.SortStableFunc(names, func(a, b string) int {
		return edlib.LevenshteinDistance(name, strings.ToLower(a)) - edlib.LevenshteinDistance(name, strings.ToLower(b))
	})
	return "; known names, nearest first: " + strings.Join(names[:min(len(names), maxSuggestions)], ", ")
}

func printableName(name string) string { return wire.Printable(name, wire.MaxNameBytes) }
