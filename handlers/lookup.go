package handlers

import "context"

// A Lookup is a question for the outside world, such as an exchange rate, whose
// answer is recorded with the decision and used again in replay.
type Lookup[K, V any] struct {
	name  string
	fetch func(context.Context, K) (V, error)
}

// NewLookup declares a lookup. The name is stored with its answers, and must be
// unique in the application. A key or value that would not survive JSON fails the
// command. Fetch may run more than once for one command, so it must only read.
func NewLookup[K, V any](name string, fetch func(context.Context, K) (V, error)) *Lookup[K, V] {
	return &Lookup[K, V]{name: name, fetch: fetch}
}

// Name returns the lookup's name.
func (l *Lookup[K, V]) Name() string { return l.name }

// Get returns the answer for a key, fetching it at most once in a decision.
//
// The answer comes in its stored form, exactly as replay will give it: the value
// has been through JSON, and an error keeps its code, class and text, but not its
// Go type. Tell errors apart with errors.CodeOf.
func (l *Lookup[K, V]) Get(ctx *Context, key K) (V, error) {
	var value V
	err := ctx.run.Lookup(l.name, key, &value, func(ctx context.Context) (any, error) {
		fetched, err := l.fetch(ctx, key)
		return &fetched, err
	})
	return value, err
}
