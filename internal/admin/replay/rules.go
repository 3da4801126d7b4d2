package replay

import (
	"cmp"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/settle/settle/errors"
)

// Every path starts with one of these, followed by the item's name.
const (
	rootEvents   = "events"
	rootMessages = "messages"
	rootClaims   = "claims"
)

var (
	decimal  = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$`)
	plainKey = regexp.MustCompile(`^[\pL\pN_-]+$`)
	nextStep = regexp.MustCompile(`^(?:\.([\pL\pN_-]+|\*)|\[(\d{1,9}|\*|"(?:[^"\\]|\\.)*")\])`)
)

// rules say which differences are tolerated.
type rules struct {
	tolerance *big.Rat
	ignored   []path
}

func newRules(options Options) (rules, error) {
	var r rules
	if text := cmp.Or(options.Tolerance, "0"); decimal.MatchString(string(text)) {
		r.tolerance = exact(text)
	}
	if r.tolerance == nil {
		return r, fmt.Errorf("the tolerance must be a number from 0, such as 0.01, not %.40q", options.Tolerance)
	}
	for _, text := range options.Ignore {
		p, err := parsePath(text)
		if err != nil {
			return r, fmt.Errorf("cannot ignore %.200q: %w", text, err)
		}
		r.ignored = append(r.ignored, p)
	}
	return r, nil
}

// ignores reports whether an ignored path is p or holds it.
func (r rules) ignores(p path) bool {
	return slices.ContainsFunc(r.ignored, func(pattern path) bool {
		return len(pattern) <= len(p) && slices.EqualFunc(pattern, p[:len(pattern)], func(want, have any) bool {
			return want == wildcard{} || want == have
		})
	})
}

// A path leads into a verdict. Each step is a key (string), an index (int) or,
// in a pattern, a wildcard.
type path []any

type wildcard struct{}

// String writes a path as parsePath reads it.
func (p path) String() string {
	var text strings.Builder
	for _, step := range p {
		if key, ok := step.(string); !ok {
			fmt.Fprintf(&text, "[%d]", step)
		} else if plainKey.MatchString(key) {
			text.WriteString("." + key)
		} else {
			fmt.Fprintf(&text, "[%q]", key)
		}
	}
	return strings.TrimPrefix(text.String(), ".")
}

func parsePath(text string) (path, error) {
	var p path
	for rest := "." + strings.TrimPrefix(text, "$."); rest != ""; {
		found := nextStep.FindStringSubmatch(rest)
		if found == nil {
			return nil, fmt.Errorf(`expected .key, .*, [0] or ["odd key"] at %.40q`, rest)
		}
		rest = rest[len(found[0]):]
		switch key, bracketed := found[1], found[2]; {
		case key == "*" || bracketed == "*":
			p = append(p, wildcard{})
		case key != "":
			p = append(p, key)
		case bracketed[0] == '"':
			key, err := strconv.Unquote(bracketed)
			if err != nil {
				return nil, fmt.Errorf("%.40s is not a valid quoted key", bracketed)
			}
			p = append(p, key)
		default:
			index, _ := strconv.Atoi(bracketed) // nextStep took only a few digits
			p = append(p, index)
		}
	}
	if p[0] != rootEvents && p[0] != rootMessages && p[0] != rootClaims {
		return nil, errors.New("a path starts with events, messages or claims, as in events.*.reference")
	}
	return p, nil
}
