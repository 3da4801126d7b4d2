// Package commandfile reads a file of commands or events: JSON Lines, or a JSON array.
//
// A row that names no command id gets one from its content and the name of its
// batch, so the file can be sent again after an interruption. The id is the same however the file was
// saved or indented, and whatever other rows are added, fixed or removed.
package commandfile

import (
	"iter"

	"github.com/settle/settle/client"
)

// A Row is one command, or the reason why a line holds none.
type Row struct {
	Line    int // where the row starts, or where its error is
	Command client.Command
	Derived bool // the row has no command_id, so Command.ID comes from its content
	Err     error
}

// Rows returns the rows of a UTF-8 text. It goes on after a bad row, unless the
// JSON is broken so that the next row cannot be found. Batch is part of each
// derived id, so another batch makes the same rows new commands.
func Rows(text []byte, batch string) iter.Seq[Row] {
	return func(yield func(Row) bool) {
		ids := newIDs(batch)
		for v := range values(&cursor{rest: text, line: 1}) {
			row := Row{Line: v.line, Err: v.err}
			if v.err == nil {
				row.Command, row.Err = parseRow(v.raw)
			}
			row.Derived = row.Err == nil && row.Command.ID == ""
			if row.Derived {
				row.Command.ID = ids.derive(row.Command)
			}
			if !yield(row) {
				return
			}
		}
	}
}
