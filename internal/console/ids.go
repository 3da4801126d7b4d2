package console

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"github.com/settle/settle/internal/wire"
)

// showID gives each id a look of its own. One that a page would show like another is
// quoted as in Go, with escapes for what cannot be told apart. [typedID] reads that form.
func showID(v any) string {
	id := asText(v)
	composed := norm.NFC.IsNormalString(id)
	plain := id != "" && id[0] != '"' && id == strings.TrimSpace(id) && !strings.Contains(id, "  ") && composed &&
		utf8.ValidString(id) && !strings.ContainsFunc(id, func(r rune) bool { return !strconv.IsPrint(r) })
	if plain {
		return wire.Printable(id, maxLine)
	}
	var out strings.Builder
	for _, r := range strings.ReplaceAll(strconv.Quote(id), "  ", `\x20\x20`) {
		switch {
		case composed || r < utf8.RuneSelf || !unicode.IsMark(r) && norm.NFC.IsNormalString(string(r)) && !unicode.Is(unicode.Hangul, r):
			out.WriteRune(r)
		case r > 0xffff:
			fmt.Fprintf(&out, `\U%08x`, r)
		default:
			fmt.Fprintf(&out, `\u%04x`, r)
		}
	}
	return wire.Printable(out.String(), maxLine)
}

// typedID reads an id from a field, where no line break can be typed: as it is, or as [showID] quotes it.
func typedID(text string) string {
	if id, err := strconv.Unquote(text); err == nil && text[0] == '"' {
		return id
	}
	return text
}

// filteredID reads the aggregate id of a list's filter: exact from a link or the API, or typed into the list's form.
func filteredID(r *http.Request) string {
	return cmp.Or(r.FormValue("aggregate_id"), typedID(r.FormValue("typed_id")))
}
