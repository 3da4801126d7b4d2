package subscription

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// A target is one set of a model's tables: the live ones, or those of a rebuild.
type target struct {
	service postgres.Schema // which has Settle's functions
	model   string
	schema  string
	tables  []table
}

// queue adds the statements for some writes, to the same effect as if each unit
// of them had a transaction of its own. If any unit would fail, the batch fails.
// A batch of several units may also fail where none would alone, so the caller
// must then try it again in parts.
//
// A transaction must have begun, and put t's schema first in the search path. If the writes have SQL
// of their own, that takes an earlier round trip, since pgx prepares all of a batch's statements before it runs any.
func (t target) queue(b *pgx.Batch, writes []engine.Write) error {
	if len(writes) == 0 {
		return nil
	}
	steps, err := t.steps(writes)
	if err != nil {
		return newerr.Repository(errors.CodeModel, "read model "+t.model, err)
	}
	known, alone := t.lastCatalog(), writes[0].Unit == writes[len(writes)-1].Unit
	independent := known != nil && known.independent(t, steps)
	t.queueTurn(b, independent && !slices.ContainsFunc(steps, func(s step) bool { return s.Verb != engine.Upsert }))
	switch {
	case len(steps) == 1 && known != nil && !known.unconfirmed: // there is no order to keep
		t.queueInOrder(b, steps, known.deferred())
	case independent:
		t.queueInspection(b, known, alone)
		t.queueFolded(b, steps, known, !alone)
	default:
		t.queueInspection(b, known, alone)
		t.queueInOrder(b, steps, known == nil || known.deferred())
	}
	return nil
}

// queueTurn makes the model's other batches wait for the commit, unless both are shared.
//
// Upserts of independent rows can share, since their row locks put them in order. Any
// other write could miss a row that an earlier commit in the log is still creating, and
// writes that keep their order lock rows in any order, so they would deadlock.
func (t target) queueTurn(b *pgx.Batch, shared bool) {
	lock := "pg_advisory_xact_lock"
	if shared {
		lock += "_shared"
	}
	t.statement(b, "SELECT "+lock+"(hashtextextended($1::text, 0))", quote(t.schema, t.model))
}

// queueInOrder gives each step a statement of its own.
func (t target) queueInOrder(b *pgx.Batch, steps []step, deferred bool) {
	var sql string
	for i := range steps {
		s := &steps[i]
		if s.Table == "" {
			t.statement(b, s.SQL, s.Args...)
		} else {
			if i == 0 || compareShapes(s, &steps[i-1]) != 0 {
				sql = t.writeSQL(s)
			}
			t.statement(b, sql, encodeRows(t.tables[s.table], []*step{s}))
		}
		if deferred && (i == len(steps)-1 || steps[i+1].Unit != s.Unit) {
			t.statement(b, checkDeferred)
		}
	}
}

// statement queues SQL whose failure names the model.
func (t target) statement(b *pgx.Batch, sql string, args ...any) {
	b.Queue(sql, args...).Fn = func(results pgx.BatchResults) error {
		if _, err := results.Exec(); err != nil {
			return fmt.Errorf("read model %s: %w", t.model, err)
		}
		return nil
	}
}

// A step is what one statement would do if nothing were folded.
type step struct {
	*engine.Write
	table int           // in target.tables; -1 for the application's SQL
	cells []engine.Cell // sorted by column, at most one for each
}

// steps checks writes and turns them into steps, in a way that depends only on
// each event's own writes.
func (t target) steps(writes []engine.Write) ([]step, error) {
	steps := make([]step, 0, len(writes))
	for i := range writes {
		w := &writes[i]
		if w.Table == "" {
			steps = append(steps, step{Write: w, table: -1})
			continue
		}
		at, err := t.find(w)
		if err != nil {
			return nil, err
		}
		if len(steps) == 0 || !steps[len(steps)-1].continuedBy(w) {
			steps = append(steps, step{Write: w, table: at, cells: make([]engine.Cell, 0, len(w.Cells))})
		}
		for _, cell := range w.Cells {
			if !steps[len(steps)-1].merge(cell) {
				steps = append(steps, step{Write: w, table: at, cells: []engine.Cell{cell}})
			}
		}
	}
	return steps, nil
}

// find returns the index of the table that a write names.
func (t target) find(w *engine.Write) (int, error) {
	at := slices.IndexFunc(t.tables, func(t table) bool { return t.Name == w.Table })
	if at < 0 {
		return 0, fmt.Errorf("it declares no table %q (PostgreSQL cuts a name to 63 bytes, and puts it in lower case unless it is quoted)", w.Table)
	}
	key := t.tables[at].Key
	switch {
	case len(key) == 0:
		return 0, fmt.Errorf("table %s has no primary key, which Row needs", w.Table)
	case len(key) != len(w.Key):
		return 0, fmt.Errorf("the primary key of %s is (%s), and Row was given %d values", w.Table, strings.Join(key, ", "), len(w.Key))
	}
	for _, cell := range w.Cells {
		if slices.Contains(key, cell.Column) {
			return 0, fmt.Errorf("column %s is in the primary key of %s, so Row takes it, and not Set or Add", cell.Column, w.Table)
		}
	}
	return at, nil
}

// continuedBy reports whether w is the same event going on to other columns of the same row.
func (s *step) continuedBy(w *engine.Write) bool {
	return s.Event == w.Event && s.Table == w.Table && s.Verb == w.Verb && slices.Equal(s.Key, w.Key) &&
		!slices.ContainsFunc(w.Cells, func(cell engine.Cell) bool {
			_, found := slices.BinarySearchFunc(s.cells, cell, compareColumns)
			return found
		})
}

// merge reports false, and changes nothing, if only PostgreSQL can do the sum.
func (s *step) merge(cell engine.Cell) bool {
	i, found := slices.BinarySearchFunc(s.cells, cell, compareColumns)
	switch {
	case !found:
		s.cells = slices.Insert(s.cells, i, cell)
	case !cell.Add:
		s.cells[i] = cell
	default:
		total, ok := addIntegers(s.cells[i].Value, cell.Value)
		if !ok {
			return false
		}
		s.cells[i].Value = total
	}
	return true
}

func compareColumns(a, b engine.Cell) int { return strings.Compare(a.Column, b.Column) }

// addIntegers reports false unless both values and their sum are int64s.
func addIntegers(x, y string) (string, bool) {
	a, errA := strconv.ParseInt(x, 10, 64)
	b, errB := strconv.ParseInt(y, 10, 64)
	return strconv.FormatInt(a+b, 10), errA == nil && errB == nil && (a+b > a) == (b > 0)
}
