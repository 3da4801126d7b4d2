package console

import (
	"bytes"
	"encoding/json"
	"fmt"
	"html/template"
	"math"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/trace"
	"github.com/settle/settle/internal/wire"
)

// How much of a user's text a page shows, in bytes.
const (
	maxBrief = 200
	maxLine  = 2000
	maxBlock = 64 << 10
)

// functions all return plain values and never template.HTML, so that nothing
// can bypass the templates' escaping.
var functions = template.FuncMap{
	"id":        showID,
	"brief":     func(v any) string { return wire.Printable(strings.Join(strings.Fields(asText(v)), " "), maxBrief) },
	"line":      func(v any) string { return wire.Printable(asText(v), maxLine) },
	"text":      func(v any) string { return showBlock(asText(v)) },
	"json":      showJSON,
	"number":    func(n any) string { return groupDigits(fmt.Sprint(n)) },
	"plural":    plural,
	"words":     func(v any) string { return strings.ReplaceAll(asText(v), "_", " ") },
	"tone":      func(v any) string { return tone(asText(v)) },
	"ago":       func(t time.Time) string { return ago(time.Since(t)) },
	"due":       func(t time.Time) string { return due(time.Until(t)) },
	"stamp":     func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000 UTC") },
	"iso":       func(t time.Time) string { return t.UTC().Format(time.RFC3339) },
	"compare":   func(a, b any) diff { return showChange(asText(a), asText(b)) },
	"timeline":  timelineURL,
	"trace":     traceURL,
	"waiting":   listURL("/waiting"),
	"timers":    listURL("/timers"),
	"stepTone":  stepTone,
	"stream":    func(aggregate, id string) event.StreamID { return event.StreamID{Aggregate: aggregate, ID: id} },
	"withQuery": withQuery,
	"sentence":  sentence,
	"done":      func(verb string) string { return pastTenses[action.Verb(verb)] },
	"phrases":   phrases,
	"traceIn":   func(stream, id string) string { return traceURL(trace.Ref{ID: id, In: event.ParseStreamID(stream)}) },
	"list":      func(words ...string) []string { return words },
}

// asText takes strings and byte slices of any named type.
func asText(v any) string { return fmt.Sprintf("%s", v) }

// showBlock is showLines for the start of a text. It says if there is more.
func showBlock(text string) string {
	if len(text) <= maxBlock {
		return showLines(text)
	}
	end := maxBlock
	for end > maxBlock-utf8.UTFMax && !utf8.RuneStart(text[end]) {
		end--
	}
	return fmt.Sprintf("%s\n… cut here, of %s in all", showLines(text[:end]), plural(len(text), "byte"))
}

// showLines is wire.Printable for text whose lines and indentation should stay as they are.
func showLines(text string) string {
	var out strings.Builder
	for line := range strings.Lines(text) {
		content := strings.TrimLeft(line, "\t")
		out.WriteString(strings.Repeat("  ", len(line)-len(content)))
		out.WriteString(wire.Printable(strings.TrimSuffix(strings.TrimSuffix(content, "\n"), "\r"), math.MaxInt))
		if strings.HasSuffix(line, "\n") {
			out.WriteByte('\n')
		}
	}
	return out.String()
}

// showJSON indents without decoding, so that numbers stay exact.
func showJSON(v any) string {
	text := asText(v)
	var out bytes.Buffer
	if len(text) > maxBlock || json.Indent(&out, []byte(text), "", "  ") != nil {
		return showBlock(text)
	}
	return showBlock(out.String())
}

// sentence turns one of Settle's own names, such as other_build, into a heading.
func sentence(name any) string {
	text := strings.ReplaceAll(asText(name), "_", " ")
	first := min(len(text), 1)
	return strings.ToUpper(text[:first]) + text[first:]
}

// A phrase is a part of a text that is either all prose or all code.
type phrase struct {
	Text string
	Code bool
}

// phrases splits advice that was written for a terminal, with its commands in backticks.
func phrases(text string) (all []phrase) {
	for i, part := range strings.Split(text, "`") {
		all = append(all, phrase{Text: part, Code: i%2 == 1})
	}
	return all
}

func thousands(n int64) string { return groupDigits(strconv.FormatInt(n, 10)) }

func groupDigits(digits string) string {
	for i := len(digits) - 3; i > 0 && digits[i-1] != '-'; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func plural(n any, noun string) string {
	digits := fmt.Sprint(n)
	if digits != "1" {
		noun += "s"
	}
	return groupDigits(digits) + " " + noun
}

func ago(d time.Duration) string {
	if d < 5*time.Second {
		return "just now"
	}
	return roughly(d) + " ago"
}

// due says when something is to happen, or for how long it has been late.
func due(in time.Duration) string {
	switch {
	case in >= time.Second:
		return "in " + roughly(in)
	case in > -5*time.Second:
		return "now"
	}
	return roughly(-in) + " late"
}

func roughly(d time.Duration) string {
	switch {
	case d < time.Minute:
		return fmt.Sprintf("%d s", d/time.Second)
	case d < time.Hour:
		return fmt.Sprintf("%d min", d/time.Minute)
	case d < 48*time.Hour:
		return fmt.Sprintf("%d h", d/time.Hour)
	}
	return fmt.Sprintf("%d days", d/(24*time.Hour))
}

// tone names the colour of an outcome or a status.
func tone(word string) string {
	switch word {
	case "applied", "live", "duplicate", "resolved", "repaired", "exact_match", "match_within_tolerance", "finished":
		return "good"
	case "rejected", "retry", "paused", "replay_failed", "unrepaired", "refused", "stopped", "interrupted":
		return "warn"
	case "dead_lettered", "open", "mismatch", "blocked", "failed":
		return "bad"
	case "redriving", "pending", "redrive", "changed", "building", "running", "waiting_for_verdicts":
		return "info"
	}
	return "plain"
}

// timelineURL puts the id in the query, since a browser would rewrite ".." in a path.
func timelineURL(stream event.StreamID) string {
	return withQuery("/timeline", "aggregate", stream.Aggregate, "id", stream.ID)
}

// withQuery sets parameters of a URL from pairs of name and value. An empty value removes one.
func withQuery(target string, pairs ...any) string {
	path, raw, _ := strings.Cut(target, "?")
	query, _ := url.ParseQuery(raw) // what cannot be read is left out
	for i := 0; i+1 < len(pairs); i += 2 {
		name, value := fmt.Sprint(pairs[i]), fmt.Sprint(pairs[i+1])
		query.Del(name)
		if value != "" {
			query.Set(name, value)
		}
	}
	return strings.TrimSuffix(path+"?"+query.Encode(), "?")
}
