package console

import (
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/settle/settle/internal/admin/deadletter"
)

// A draft is the editor's fields. A form cannot carry every byte, and an operator
// cannot see every character, so the text has the escapes of [escapeHidden].
type draft struct{ Aggregate, AggregateID, Command, Body string }

// lastBody returns the body that a letter failed with last.
func lastBody(d *deadletter.Detail) deadletter.Bytes {
	if d.EditedBody != nil {
		return d.EditedBody
	}
	return d.Body
}

func draftOf(d *deadletter.Detail) draft {
	return draft{escapeHidden(d.Aggregate), escapeHidden(d.AggregateID), escapeHidden(d.Command), escapeLines(lastBody(d).String())}
}

// typedDraft reads the editor's form, in which a browser has sent each line break as CRLF.
func typedDraft(form url.Values) draft {
	return draft{form.Get("aggregate"), form.Get("aggregate_id"), form.Get("command"), strings.ReplaceAll(form.Get("body"), "\r\n", "\n")}
}

// changes leaves out each field that the operator left alone.
func (d draft) changes(from draft) (e deadletter.Edit) {
	changed := func(now, before string) string {
		if now == before {
			return ""
		}
		return unescapeHidden(now)
	}
	e.Aggregate, e.AggregateID, e.Command = changed(d.Aggregate, from.Aggregate), changed(d.AggregateID, from.AggregateID), changed(d.Command, from.Command)
	if d.Body != from.Body {
		e.Body = append(deadletter.Bytes{}, unescapeHidden(d.Body)...)
	}
	return e
}

// HasEscapes reports whether the page should explain them.
func (d draft) HasEscapes() bool {
	all := d.Aggregate + d.AggregateID + d.Command + d.Body
	return unescapeHidden(all) != all
}

// escapeLines is escapeHidden for text whose line breaks and indentation should stay as they are.
func escapeLines(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		content := strings.TrimLeft(line, "\t")
		lines[i] = line[:len(line)-len(content)] + escapeHidden(content)
	}
	return strings.Join(lines, "\n")
}

// escapeHidden writes a byte that cannot be seen as \xe9, and such a character as \x{202e}.
// JSON has no \x, so its own escapes stay as they are.
func escapeHidden(text string) string {
	var out strings.Builder
	for text != "" {
		shown, size := escapeFirst(text)
		if shown == `\` {
			switch next, _ := escapeFirst(text[1:]); {
			case next == `\`:
				shown, size = `\\`, 2
			case next == "x" || strings.HasPrefix(next, `\`): // with what follows, it would read as an escape
				shown = `\x5c`
			}
		}
		out.WriteString(shown)
		text = text[size:]
	}
	return out.String()
}

func escapeFirst(text string) (shown string, size int) {
	r, size := utf8.DecodeRuneInString(text)
	switch {
	case size == 1 && (r == utf8.RuneError || !unicode.IsPrint(r)):
		return fmt.Sprintf(`\x%02x`, text[0]), size
	case !unicode.IsPrint(r):
		return fmt.Sprintf(`\x{%x}`, r), size
	}
	return text[:size], size
}

var hiddenEscape = regexp.MustCompile(`\\\\|\\x[[:xdigit:]]{2}|\\x\{[[:xdigit:]]{1,6}\}`)

// unescapeHidden is the inverse of escapeHidden.
func unescapeHidden(text string) string {
	return hiddenEscape.ReplaceAllStringFunc(text, func(escape string) string {
		n, err := strconv.ParseInt(strings.Trim(escape, `\x{}`), 16, 32)
		switch {
		case err != nil || !utf8.ValidRune(rune(n)):
			return escape
		case strings.HasSuffix(escape, "}"):
			return string(rune(n))
		}
		return string([]byte{byte(n)})
	})
}
