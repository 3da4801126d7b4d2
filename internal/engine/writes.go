package engine

import (
	"encoding/hex"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine/lossless"
)

// maxNameBytes is the length at which PostgreSQL cuts a name.
const maxNameBytes = 63

var decimal = regexp.MustCompile(`^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$`)

// Writes are what a read model wants done to its tables, in order.
type Writes struct {
	List []Write

	err error // the first mistake

	event, unit int       // for the next Write
	commandID   string    // of the latest event
	commandTime time.Time // which tells apart the commands of two aggregates that share an id
}

// A Write is a statement, or else a change to the row of Table that has a Key.
type Write struct {
	SQL  string
	Args []any

	Table string
	Key   []string // JSON, in the order of the primary key's columns
	Cells []Cell
	Verb  Verb

	// Event is the same for the writes of one event. Unit is the same for those
	// that stand or fall together: a command's in an inline model, else an event's.
	Event, Unit int
}

// A Verb says what a Write does to its row.
type Verb uint8

// The verbs.
const (
	Upsert Verb = iota // changes the row, or creates it
	Update             // changes the row if it exists
	Delete             // removes the row if it exists
)

// A Cell is a change to one column.
type Cell struct {
	Column string
	Value  string // JSON
	Add    bool   // Value is an amount to add: an int64, or any other number in quotes
}

// begin marks the writes that follow as those of an event.
func (w *Writes) begin(kind Kind, e *event.Record) {
	w.event++
	if kind != Inline || e.CommandID != w.commandID || !e.Time.Equal(w.commandTime) {
		w.unit++
	}
	w.commandID, w.commandTime = e.CommandID, e.Time
}

// Take returns the writes so far, and leaves w ready for the next event, whatever became of the last.
func (w *Writes) Take() []Write {
	list := w.List
	w.List, w.err = nil, nil
	return list
}

// Exec adds a statement.
func (w *Writes) Exec(sql string, args []any) {
	w.List = append(w.List, Write{SQL: sql, Args: args, Event: w.event, Unit: w.unit})
}

// Row adds a change to a row, and returns its index in List.
func (w *Writes) Row(verb Verb, table string, key []any) int {
	write := Write{Table: table, Key: make([]string, len(key)), Cells: make([]Cell, 0, 2), Verb: verb, Event: w.event, Unit: w.unit}
	for i, part := range key {
		write.Key[i] = w.encode(table, part)
	}
	if table == "" {
		w.fail(fmt.Errorf("the row %v names no table", write.Key))
	}
	w.List = append(w.List, write)
	return len(w.List) - 1
}

// Set gives a column of the row at an index its value.
func (w *Writes) Set(row int, column string, value any) {
	w.change(row, Cell{Column: column, Value: w.encode(column, value)})
}

// Add adds to a column of the row at an index.
func (w *Writes) Add(row int, column string, amount int64) {
	w.change(row, Cell{Column: column, Value: strconv.FormatInt(amount, 10), Add: true})
}

// AddDecimal is [Writes.Add] for a number in decimal notation.
func (w *Writes) AddDecimal(row int, column, amount string) {
	if !decimal.MatchString(amount) {
		w.fail(fmt.Errorf("the amount for %s is not a decimal number such as -12.50", column))
	}
	w.change(row, Cell{Column: column, Value: `"` + amount + `"`, Add: true})
}

// AddFloat is [Writes.Add] for a float.
func (w *Writes) AddFloat(row int, column string, amount float64) {
	if math.IsNaN(amount) || math.IsInf(amount, 0) {
		w.fail(fmt.Errorf("the amount for %s is %v", column, amount))
	}
	w.AddDecimal(row, column, strconv.FormatFloat(amount, 'f', -1, 64))
}

// Delete makes the write at an index remove its row.
func (w *Writes) Delete(row int) {
	w.List[row].Verb = Delete
	w.checkDelete(row)
}

func (w *Writes) change(row int, cell Cell) {
	if len(cell.Column) > maxNameBytes || strings.ContainsRune(cell.Column, 0) {
		w.fail(fmt.Errorf("PostgreSQL would cut the column name %q: a name has at most %d bytes, and no NUL", cell.Column, maxNameBytes))
	}
	w.List[row].Cells = append(w.List[row].Cells, cell)
	w.checkDelete(row)
}

func (w *Writes) checkDelete(row int) {
	if write := &w.List[row]; write.Verb == Delete && len(write.Cells) > 0 {
		w.fail(fmt.Errorf("one Row of %s is both changed and deleted: call Row again for each step", write.Table))
	}
}

func (w *Writes) fail(err error) {
	if w.err == nil {
		w.err = err
	}
}

// encode returns the JSON that PostgreSQL will read as the column's type.
func (w *Writes) encode(name string, value any) string {
	switch value := value.(type) {
	case int64:
		return strconv.FormatInt(value, 10)
	case string:
		if !strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' || r == '"' || r == '\\' }) {
			return `"` + value + `"`
		}
	case []byte:
		if value != nil {
			return `"\\x` + hex.EncodeToString(value) + `"`
		}
	}
	data, err := lossless.Marshal(value)
	if err != nil {
		w.fail(fmt.Errorf("encode a value for %s: %w", name, readable(err)))
	}
	return string(data)
}
