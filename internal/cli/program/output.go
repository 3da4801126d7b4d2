package program

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"reflect"
	"strconv"
	"text/tabwriter"
	"time"
	"unicode/utf16"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/settle/settle/internal/wire"
)

const (
	maxFieldBytes = 1 << 20 // enough for a whole body
	redrawEvery   = 100 * time.Millisecond
)

// IsTerminal reports whether a reader or writer is a terminal.
func IsTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// Printf writes a result. Arguments that are text are made safe for a terminal.
func (e *Env) Printf(format string, args ...any) { printf(e.Stdout, format, args) }

// Notef is Printf to standard error, for advice and totals.
func (e *Env) Notef(format string, args ...any) { printf(e.Stderr, format, args) }

func printf(w io.Writer, format string, args []any) {
	safe := make([]any, len(args))
	for i, arg := range args {
		safe[i] = printable(arg)
	}
	_, _ = fmt.Fprintf(w, format, safe...) // a closed pipe ends the process by its signal
}

func printable(arg any) any {
	switch value := arg.(type) {
	case json.RawMessage:
		var compact bytes.Buffer
		if json.Compact(&compact, value) == nil {
			return escapeJSON(compact.Bytes())
		}
		return wire.Printable(string(value), maxFieldBytes)
	case []byte:
		return wire.Printable(string(value), maxFieldBytes)
	case error, fmt.Stringer:
		return wire.Printable(fmt.Sprint(value), maxFieldBytes)
	}
	if reflect.ValueOf(arg).Kind() == reflect.String {
		return wire.Printable(fmt.Sprint(arg), maxFieldBytes)
	}
	return arg
}

// PrintJSON writes a value as one line of JSON.
func (e *Env) PrintJSON(value any) error { return e.printJSON(value, "") }

// PrintIndentedJSON writes a value as JSON for people to read.
func (e *Env) PrintIndentedJSON(value any) error { return e.printJSON(value, "  ") }

func (e *Env) printJSON(value any, indent string) error {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	_, err := io.WriteString(e.Stdout, escapeJSON(out.Bytes()))
	return err
}

// escapeJSON escapes what JSON allows in a string and a terminal would obey,
// such as C1 controls and changes of direction. The value stays the same.
func escapeJSON(text []byte) string {
	out := make([]byte, 0, len(text))
	for _, r := range string(text) {
		if r <= '~' || strconv.IsGraphic(r) {
			out = append(out, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return string(out)
}

// A Table lines up columns on standard output.
type Table struct{ w *tabwriter.Writer }

// Table starts a table, with a row of headings if any are given. Flush prints it.
func (e *Env) Table(headings ...any) Table {
	t := Table{tabwriter.NewWriter(e.Stdout, 0, 0, 2, ' ', 0)}
	if len(headings) > 0 {
		t.Row(headings...)
	}
	return t
}

// Row adds a row, whose text is made safe as by [Env.Printf].
func (t Table) Row(cells ...any) {
	for i, cell := range cells {
		format := "%v\t"
		if i == len(cells)-1 {
			format = "%v\n"
		}
		printf(t.w, format, []any{cell})
	}
}

// Flush prints the rows so far. Call it now and then in a long table, which is held in memory.
func (t Table) Flush() error { return t.w.Flush() }

// A Progress is a bar on standard error. It shows nothing unless that is a terminal.
type Progress struct{ bar *progressbar.ProgressBar }

// Progress starts a bar for total steps.
func (e *Env) Progress(what string, total int) Progress {
	if !IsTerminal(e.Stderr) || total < 1 {
		return Progress{}
	}
	return Progress{progressbar.NewOptions(total,
		progressbar.OptionSetWriter(e.Stderr), progressbar.OptionSetDescription(what), progressbar.OptionThrottle(redrawEvery),
		progressbar.OptionShowCount(), progressbar.OptionShowIts(), progressbar.OptionClearOnFinish(), progressbar.OptionSetRenderBlankState(true))}
}

// Add counts steps as done.
func (p Progress) Add(steps int) {
	if p.bar != nil {
		_ = p.bar.Add(steps) // the work goes on without its bar
	}
}

// Clear takes the bar off the screen until the next step. Call it before printing, and at the end.
func (p Progress) Clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
