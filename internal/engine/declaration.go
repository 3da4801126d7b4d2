package engine

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// An Addition is a statement of a read model's declaration that changes no row and
// refuses none, so it can be run on tables that are in use: an index that is not
// unique, or a COMMENT ON.
type Addition struct {
	SQL string // with comments and white space made uniform

	// An index has these too. Index is empty if the statement gives no name.
	Index, Table, Definition string
}

// fingerprint sets s.Fingerprint, s.Additions and s.Seeds, once s has its handlers.
func (s *Subscriber) fingerprint() {
	var essence []string
	for _, words := range statements(s.Tables) {
		text := strings.Join(words, " ")
		switch index := plainIndex.FindStringSubmatch(text); {
		case index != nil:
			s.Additions = append(s.Additions, Addition{SQL: text, Index: unquote(index[1]), Table: unquote(index[2]), Definition: index[3]})
		case words[0] == "comment":
			s.Additions = append(s.Additions, Addition{SQL: text})
		default:
			essence = append(essence, text)
			s.Seeds = s.Seeds || seeds(words)
		}
	}
	s.Fingerprint = digest("%s %d %q %q", s.Kind, s.Version, essence, s.EventNames())
}

// seeds reports whether a statement may put rows in a table or move a sequence.
func seeds(words []string) bool {
	switch words[0] {
	case "grant", "revoke":
		return false
	case "alter":
		return slices.Contains(words, "restart")
	case "create": // only CREATE TABLE AS does, whose AS is outside any parentheses
		depth, table := 0, false
		for _, word := range words {
			switch word {
			case "(":
				depth++
			case ")":
				depth--
			case "table":
				table = true
			case "as":
				if table && depth == 0 {
					return true
				}
			}
		}
		return false
	}
	return true
}

// FirstFingerprint returns the fingerprint that schema version 1 stored for this declaration.
func (s *Subscriber) FirstFingerprint() string {
	return digest("%s %d %q", s.Kind, s.Version, strings.Fields(s.Tables))
}

func digest(format string, args ...any) string {
	sum := sha256.Sum256(fmt.Appendf(nil, format, args...))
	return hex.EncodeToString(sum[:8])
}

// EventNames is [Subscriber.Events] as sorted text.
func (s *Subscriber) EventNames() []string {
	var names []string
	for name := range s.handlers {
		names = append(names, name.String())
	}
	slices.Sort(names)
	return names
}

// InlineModels lists the inline models as the view settle.live_inline does.
func (r *Registry) InlineModels() string {
	var models []string
	for _, s := range r.subscribers {
		if s.Kind == Inline {
			models = append(models, s.Name+" "+s.Fingerprint)
		}
	}
	slices.Sort(models)
	return strings.Join(models, ",")
}

const (
	sqlLetter     = `a-zA-Z_\x{80}-\x{10ffff}`
	sqlWord       = `[` + sqlLetter + `][` + sqlLetter + `0-9$]*`
	sqlQuotedName = `"(?:[^"]|"")*"`
	sqlName       = `(` + sqlWord + `|` + sqlQuotedName + `)`
)

var (
	plainIndex  = regexp.MustCompile(`(?s)^create index (?:if not exists )?(?:` + sqlName + ` )?on ` + sqlName + ` ((?:using|\() .*)$`)
	dollarQuote = regexp.MustCompile(`^\$(?:[` + sqlLetter + `][` + sqlLetter + `0-9]*)?\$`)

	// sqlToken matches, in its groups: what means nothing, what is quoted, and the rest.
	sqlToken = regexp.MustCompile(`(?s)^(?:(\s+|--[^\r\n]*)` +
		`|([eE]'(?:[^'\\]|\\.|'')*'|(?:[bBxXnN]|[uU]&)?'(?:[^']|'')*'|(?:[uU]&)?` + sqlQuotedName + `)` +
		`|(` + sqlWord + `|[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?|::|[-+*/<>=~!@#%^&|?]+|.))`)
)

// statements splits SQL into the tokens of each statement. It drops comments and
// white space, and puts whatever is not quoted in lower case.
func statements(sql string) (all [][]string) {
	var words []string
	for sql != "" {
		var token string
		switch tag, m := dollarQuote.FindString(sql), sqlToken.FindStringSubmatch(sql); {
		case strings.HasPrefix(sql, "/*"):
			sql = afterComment(sql)
		case m[1] != "":
			sql = sql[len(m[1]):]
		case tag != "":
			body, rest, _ := strings.Cut(sql[len(tag):], tag)
			token, sql = tag+body+tag, rest
		case m[2] != "":
			token, sql = m[2], sql[len(m[2]):]
		default:
			token, _, _ = strings.Cut(m[3], "--") // a comment ends an operator
			token, _, _ = strings.Cut(token, "/*")
			token, sql = lowerASCII(token), sql[len(token):]
		}
		if token != "" && token != ";" {
			words = append(words, token)
		}
		if len(words) > 0 && (token == ";" || sql == "") {
			all, words = append(all, words), nil
		}
	}
	return all
}

// afterComment returns what follows the block comment at the start of sql. Such comments nest.
func afterComment(sql string) string {
	for depth := 0; sql != ""; {
		switch {
		case strings.HasPrefix(sql, "/*"):
			depth, sql = depth+1, sql[2:]
		case !strings.HasPrefix(sql, "*/"):
			sql = sql[1:]
		case depth == 1:
			return sql[2:]
		default:
			depth, sql = depth-1, sql[2:]
		}
	}
	return ""
}

// lowerASCII folds a name as PostgreSQL does.
func lowerASCII(word string) string {
	return strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			return r + 'a' - 'A'
		}
		return r
	}, word)
}

func unquote(name string) string {
	if !strings.HasPrefix(name, `"`) {
		return name
	}
	return strings.ReplaceAll(name[1:len(name)-1], `""`, `"`)
}
