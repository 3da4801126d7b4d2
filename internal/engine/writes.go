package engine

import (
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"
)

// Writes are what a read model wants done to its tables, in order.
type Writes struct {
	Model      string
	Generation int64 // of the tables that they are meant for; 0 for an inline model
	List       []Write

	err error // the first value that could not be encoded
}

// A Write is a statement, or else a change to the row of Table that has a Key.
type Write struct {
	SQL  string
	Args []any

	Table string
	Key   []string // JSON, in the order of the primary key's columns
	Cells []Cell
}

// A Cell is a change to one column.
type Cell struct {
	Column string
	Value  string // JSON
	Add    bool   // Value is an int64 to add
}

// Exec adds a statement.
func (w *Writes) Exec(sql string, args []any) { w.List = append(w.List, Write{SQL: sql, Args: args}) }

// Row adds a change to a row, and returns its index in List.
func (w *Writes) Row(table string, key []any) int {
	write := Write{Table: table, Key: make([]string, len(key)), Cells: make([]Cell, 0, 2)}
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
	w.List[row].Cells = append(w.List[row].Cells, Cell{Column: column, Value: w.encode(column, value)})
}

// Add adds to a column of the row at an index.
func (w *Writes) Add(row int, column string, amount int64) {
	w.List[row].Cells = append(w.List[row].Cells, Cell{Column: column, Value: strconv.FormatInt(amount, 10), Add: true})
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
	data, err := marshal(value)
	if err != nil {
		w.fail(fmt.Errorf("encode a value for %s: %w", name, readable(err)))
	}
	return string(data)
}
