package cli

import (
	"math"

	"github.com/settle/settle/internal/cli/program"
)

const (
	// terminalRows is the default limit of a list that a person reads.
	terminalRows = 100

	// pageRows is how many rows of a list are read, and lined up, at a time.
	pageRows = 1000
)

type limitFlag struct {
	Limit *int `env:"-" placeholder:"N" help:"Print at most this many; 0 for all. The default is 100 on a terminal, and otherwise all."`
}

func (f limitFlag) rows(env *Env) (int, error) {
	switch {
	case f.Limit != nil && *f.Limit < 0:
		return 0, program.Usagef("--limit must not be negative")
	case f.Limit != nil && *f.Limit > 0:
		return *f.Limit, nil
	case f.Limit == nil && program.IsTerminal(env.Stdout):
		return terminalRows, nil
	}
	return math.MaxInt, nil
}

// A listing says how things of one type are printed for people.
type listing[T any] struct {
	headings []any
	row      func(T) []any
	none     string // what to say of an empty list
}

func (l listing[T]) print(env *Env, items []T, withHeadings bool) error {
	if env.JSON {
		return printJSONLines(env, items)
	}
	table := env.Table()
	if withHeadings && len(items) > 0 {
		table.Row(l.headings...)
	}
	for _, item := range items {
		table.Row(l.row(item)...)
	}
	return table.Flush()
}

// printPages prints a list that page reads after a cursor. The zero cursor is both the start and the end.
func printPages[T any, Cursor comparable](env *Env, limit limitFlag, l listing[T], page func(after Cursor, limit int) ([]T, Cursor, error)) error {
	var cursor, zero Cursor
	left, err := limit.rows(env)
	for err == nil {
		var items []T
		first := cursor == zero
		items, cursor, err = page(cursor, min(left, pageRows))
		if err != nil {
			break
		}
		left -= len(items)
		err = l.print(env, items, first)
		switch {
		case first && len(items) == 0:
			env.Notef("%s\n", l.none)
			return err
		case cursor == zero:
			return err
		case left == 0:
			env.Notef("There are more: use a filter, or --limit 0 to list all.\n")
			return err
		}
	}
	return asUsage(err)
}
