package compose

import (
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/settle/settle/client"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/wire"
)

// AsSent returns a command, whose Body must be a []byte, as the consumer would get it.
func AsSent(c client.Command) deadletter.NewCommand {
	headers := map[string][]string{}
	maps.Copy(headers, c.Header)
	set := func(name, value string) {
		if value != "" {
			headers[name] = []string{value}
		}
	}
	set(wire.HeaderCommandID, c.ID)
	set(wire.HeaderCorrelationID, c.CorrelationID)
	if c.ExpectedVersion != nil {
		set(wire.HeaderExpectedVersion, strconv.FormatInt(*c.ExpectedVersion, 10))
	}
	data, _ := c.Body.([]byte)
	return deadletter.NewCommand{Stream: event.StreamID{Aggregate: c.Aggregate, ID: c.AggregateID}, Name: c.Name, Body: data, Headers: headers}
}

// NATSLine returns the shell line that publishes a command whose body is valid JSON. The server may be empty.
func NATSLine(server string, namespace wire.Namespace, c deadletter.NewCommand) string {
	words := []string{"nats", "pub"}
	if server != "" {
		words = append(words, "-s", server)
	}
	// The program takes a body and a header for Go templates. In JSON, two opening braces can only be in a string.
	for _, header := range headerLines(c, ":") {
		words = append(words, "-H", strings.ReplaceAll(header, "{{", `{{"{{"}}`))
	}
	data := string(c.Body)
	for strings.Contains(data, "{{") {
		data = strings.ReplaceAll(data, "{{", `{\u007b`)
	}
	return shellLine(append(words, namespace.CommandSubject(c.Stream.Aggregate, c.Name, c.Stream.ID), data))
}

// CurlLine returns the shell line that posts a command whose body is valid JSON, to the API under the URL base.
// If the API needs a token, the line takes it from the shell's variable.
func CurlLine(base string, needsToken bool, c deadletter.NewCommand) string {
	words, id := []string{"curl"}, url.PathEscape(c.Stream.ID)
	if id == "." || id == ".." {
		words, id = append(words, "--path-as-is"), strings.ReplaceAll(id, ".", "%2E")
	}
	if strings.Contains(base, "[") { // an IPv6 address, which curl could take for a range
		words = append(words, "--globoff")
	}
	words = append(words, base+"/api/v1/commands/"+c.Stream.Aggregate+"/"+c.Name+"/"+id)
	for _, header := range headerLines(c, ": ") {
		words = append(words, "-H", header)
	}
	line := shellLine(append(words, "--data-raw", string(c.Body)))
	if needsToken {
		line += ` -H "Authorization: Bearer $SETTLE_ADMIN_TOKEN"`
	}
	return line
}

func headerLines(c deadletter.NewCommand, separator string) (lines []string) {
	for _, name := range slices.Sorted(maps.Keys(c.Headers)) {
		for _, value := range c.Headers[name] {
			lines = append(lines, name+separator+value)
		}
	}
	return lines
}

func shellLine(words []string) string {
	for i, word := range words {
		words[i] = ShellQuote(word)
	}
	return strings.Join(words, " ")
}

var plainWord = regexp.MustCompile(`^[\w./:@+-][\w./:@+%-]*$`)

// ShellQuote makes text one word of a shell line. Characters that could not be seen or
// copied are written as bytes in $'…', which bash, zsh and ksh read.
func ShellQuote(text string) string {
	visible := func(r rune) bool { return strconv.IsPrint(r) && r != utf8.RuneError }
	switch {
	case plainWord.MatchString(text):
		return text
	case !strings.ContainsFunc(text, func(r rune) bool { return !visible(r) }):
		return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if visible(r) && !strings.ContainsRune(`'\!`, r) {
			out.WriteRune(r)
		} else {
			for _, c := range []byte(text[:size]) {
				fmt.Fprintf(&out, `\%03o`, c)
			}
		}
		text = text[size:]
	}
	return "$'" + out.String() + "'"
}
