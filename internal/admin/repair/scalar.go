package repair

import (
	"reflect"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/settle/settle/internal/engine/body"
)

var (
	plainInteger = regexp.MustCompile(`^(?:0|-?[1-9]\d*)$`)
	plainDecimal = regexp.MustCompile(`^-?(?:0|[1-9]\d*)\.\d+$`)

	// dotGrouped is a thousand or more in much of the world, and a fraction in the rest.
	dotGrouped = regexp.MustCompile(`^[+-]?[1-9]\d{0,2}\.\d{3}$`)

	grouped     = regexp.MustCompile(`^[+-]?[1-9]\d{0,2}(?:[,_ ']\d{3})+(?:\.\d+)?$`)
	looseNumber = regexp.MustCompile(`^(?:\+|(-))?0*(\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)$`)
	ungroup     = strings.NewReplacer(",", "", "_", "", " ", "", "'", "")

	truthWords = map[string]string{
		"yes": "true", "y": "true", "on": "true", "1": "true",
		"no": "false", "n": "false", "off": "false", "0": "false",
	}
)

// scalar mends a string, number or boolean where one of the three belongs.
func (v *survey) scalar(p *place) {
	switch want := p.schema.Kind; {
	case want == body.Boolean:
		v.boolean(p)
	case want != body.String && p.isString():
		v.number(p, unquote(p.raw))
	case want != body.String:
	case p.isString():
		v.enum(p, unquote(p.raw))
	case p.schema.Format == body.Quoted && p.schema.Type.Kind() != reflect.String:
		v.become(p, &node{raw: quote(p.raw)}, certain(StringValue, "%s must be written inside a string", p.name()))
	default:
		v.become(p, &node{raw: quote(p.raw)}, guessed(StringValue,
			"%s must be text, and may have lost zeros, digits or letter case when it was written without quotes", p.name()))
	}
}

func (v *survey) number(p *place, text string) {
	integer, trimmed := p.schema.Kind == body.Integer, strings.TrimSpace(text)
	if plainInteger.MatchString(text) || !integer && plainDecimal.MatchString(text) && !dotGrouped.MatchString(text) {
		v.become(p, &node{raw: text}, certain(QuotedNumber, "%s is the number %s in quotes", p.name(), quoted(text)))
		return
	}
	digits, doubt := trimmed, "it is not plain digits, so it may have been padded or mangled"
	switch {
	case dotGrouped.MatchString(trimmed) && integer:
		v.refuse(QuotedNumber, "%s is %s, whose point may mark thousands or a fraction", p.name(), quoted(text))
		return
	case dotGrouped.MatchString(trimmed):
		doubt = "the point may mark thousands"
	case grouped.MatchString(trimmed):
		digits, doubt = ungroup.Replace(trimmed), "a separator may also mark a fraction or a list"
	case strings.ContainsAny(trimmed, "eE"):
		doubt = "it may be rounded, or hexadecimal"
	case strings.Contains(trimmed, ".") && integer:
		doubt = "decimals suggest another unit, such as dollars for cents"
	case len(trimmed) > 1 && trimmed[0] == '0':
		doubt = "a leading zero may mean octal or a lost digit"
	}
	match := looseNumber.FindStringSubmatch(digits)
	if match == nil {
		v.refuse(QuotedNumber, "%s is %s, which has no clear reading as a number", p.name(), quoted(text))
		return
	}
	number := match[1] + match[2]
	if whole, fraction, _ := strings.Cut(number, "."); integer && strings.Trim(fraction, "0") == "" {
		number = whole
	} else if integer && !strings.ContainsAny(number, "eE") {
		v.refuse(QuotedNumber, "%s is %s and must be an integer; repair neither rounds nor changes units", p.name(), quoted(text))
		return
	}
	v.become(p, &node{raw: number}, guessed(QuotedNumber, "%s is %s, read as %.64s, but %s", p.name(), quoted(text), number, doubt))
}

func (v *survey) boolean(p *place) {
	word := p.raw
	if p.isString() {
		word = strings.ToLower(strings.TrimSpace(unquote(p.raw)))
	}
	switch {
	case word == p.raw && !p.isNumber():
	case word == "true", word == "false":
		v.become(p, &node{raw: word}, certain(QuotedBoolean, "%s is %s in quotes", p.name(), word))
	case truthWords[word] != "":
		v.become(p, &node{raw: truthWords[word]}, guessed(QuotedBoolean, "%s is %s, read as %s, but may be a count or a code", p.name(), quoted(word), truthWords[word]))
	}
}

func (v *survey) enum(p *place, text string) {
	values := p.schema.Enum
	if len(values) == 0 || slices.Contains(values, text) {
		return
	}
	near := respellings(text, values)
	r := certain(EnumValue, "%s is %s, which is %s in another letter case or style", p.name(), quoted(text), quotedList(near))
	switch {
	case len(near) == 0:
		near = misspellings(text, values)
		r = guessed(EnumValue, "%s is %s, which is close to %s but may be a value that this build lacks", p.name(), quoted(text), quotedList(near))
	case !caseIsStyle(strings.TrimSpace(text), near[0]):
		r = guessed(EnumValue, "%s is %s, read as %s, but letter case can matter, as in GBp and GBP", p.name(), quoted(text), quoted(near[0]))
	}
	switch len(near) {
	case 0:
		v.refuse(EnumValue, "%s is %s, which is another value and no slip for an allowed one", p.name(), quoted(text))
	case 1:
		v.become(p, &node{raw: quote(near[0])}, r)
	default:
		v.refuse(EnumValue, "%s is %s, which could be %s", p.name(), quoted(text), quotedList(near))
	}
}

// caseIsStyle reports whether the letter case of two spellings can be ignored.
// It cannot in a symbol, which is very short or mixes cases: m and M, Mb and MB.
func caseIsStyle(a, b string) bool {
	uniform := func(word string) bool {
		_, initial := utf8.DecodeRuneInString(word)
		rest := word[initial:]
		return utf8.RuneCountInString(word) >= codeLength && (word == strings.ToUpper(word) || rest == strings.ToLower(rest))
	}
	return a == b || uniform(a) && uniform(b)
}
