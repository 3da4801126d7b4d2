package repair_test

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"pgregory.net/rapid"
)

// The damage here imitates senders, and shares no code with the repairs. A body
// is written by a sloppy encoder, and then mangled on its way.

var (
	// Text that looks like the things that repair removes.
	fragments = []string{
		"a", "Zoë", "😀", " ", "007", "1,000", "true", "None", ",}", ",]", "{", "}", ":", "//", "/*", "*/", "#", "```",
		"\n", "\r\n", "\t", "\x00", `\`, `\n`, `"`, "'", "“", "”", "’", "--", "\uFEFF", "\uFFFD", `{"total":1}`,
	}
	texts = rapid.OneOf(
		rapid.StringMatching(`[a-z]{1,8}`),
		rapid.StringMatching(`[0-9]{1,5}`),
		rapid.Map(rapid.SliceOfN(rapid.SampledFrom(fragments), 1, 4), func(parts []string) string { return strings.Join(parts, "") }),
		rapid.StringN(1, 6, -1),
	).Filter(func(text string) bool { return !forgesStructure.MatchString(text) })

	// A sender that escapes no quote can turn one string into two, which no
	// reader can tell from a body that had two.
	forgesStructure = regexp.MustCompile(`['"“”’]\s*[,:]\s*['"“”’]`)

	integers = rapid.OneOf(rapid.Int64Range(-20, 5000), rapid.Int64(), rapid.SampledFrom([]int64{1000, 1 << 53, 1<<53 + 1, math.MaxInt64, math.MinInt64}))
)

func sometimes(t *rapid.T, oneIn int, what string) bool {
	// Rapid favours the ends of a range, so these are in the middle of one.
	return rapid.IntRange(0, 64*oneIn-1).Draw(t, what)%oneIn == oneIn/2
}

func optional[T any](t *rapid.T, values *rapid.Generator[T], what string) (value T) {
	if rapid.Bool().Draw(t, "has "+what) {
		value = values.Draw(t, what)
	}
	return value
}

var places = rapid.Custom(func(t *rapid.T) Place {
	items := rapid.Custom(func(t *rapid.T) Item { return Item{texts.Draw(t, "sku"), integers.Draw(t, "count")} })
	address := rapid.Custom(func(t *rapid.T) *Address { return &Address{texts.Draw(t, "city"), optional(t, texts, "zip")} })
	return Place{
		Total:    integers.Draw(t, "total"),
		Note:     optional(t, texts, "note"),
		Gift:     rapid.Bool().Draw(t, "gift"),
		Rate:     float64(optional(t, rapid.IntRange(1, 99_999), "rate")) / 1000,
		Currency: rapid.SampledFrom([]string{"USD", "EUR", "GBP"}).Draw(t, "currency"),
		Speed:    optional(t, rapid.SampledFrom([]string{"standard", "next_day"}), "speed"),
		Tags:     optional(t, rapid.SliceOfN(texts, 1, 2), "tags"),
		Items:    optional(t, rapid.SliceOfN(items, 1, 2), "items"),
		Ship:     optional(t, address, "ship"),
	}
})

// A habit is a mistake of the encoder.
type habit string

// Habits that keep the meaning, at least for most values.
var mildHabits = []habit{
	"trailing commas", "comments", "single quotes", "bare keys", "raw newlines", "quoted numbers", "quoted booleans",
	"camel case", "lower-case enums", "repeated keys", "stringified objects", "envelope", "lone items",
}

// Habits that lose something, or give a value another reading.
var graveHabits = []habit{
	"thousands", "octal", "major units", "rounded", "digits as numbers", "bare text", "no escapes", "misspelt keys",
	"shell strings", "stale keys", "lost commas", "joined tags", "blanked values",
}

type encoder struct {
	t      *rapid.T
	habits map[habit]bool
}

// does reports whether a habit shows this time.
func (e encoder) does(h habit) bool { return e.habits[h] && !sometimes(e.t, 4, "not "+string(h)) }

func strict(value any) string {
	var out strings.Builder
	enc := json.NewEncoder(&out)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(value); err != nil {
		panic(err)
	}
	return strings.TrimSpace(out.String())
}

func (e encoder) text(s string) string {
	number, err := strconv.Atoi(s)
	switch {
	case err == nil && e.does("digits as numbers"):
		return strconv.Itoa(number)
	case e.does("bare text") && regexp.MustCompile(`^\w+$`).MatchString(s) && s != "null":
		return s
	case e.does("no escapes") && strings.Contains(s, "\n"):
		return `"` + strings.ReplaceAll(s, `"`, `\"`) + `"`
	case e.does("shell strings"):
		return "'" + s + "'"
	case e.does("single quotes"):
		inner := strict(s)
		return "'" + strings.NewReplacer(`\\`, `\\`, `\"`, `"`, `'`, `\'`).Replace(inner[1:len(inner)-1]) + "'"
	case e.does("raw newlines"):
		return strings.NewReplacer(`\\`, `\\`, `\n`, "\n", `\t`, "\t").Replace(strict(s))
	}
	return strict(s)
}

func (e encoder) integer(n int64) string {
	digits := strconv.FormatInt(n, 10)
	switch {
	case n >= 1000 && e.does("thousands"):
		separator := rapid.SampledFrom([]string{",", ".", " "}).Draw(e.t, "separator")
		for i := len(digits) - 3; i > 0; i -= 3 {
			digits = digits[:i] + separator + digits[i:]
		}
		if separator == "," && rapid.Bool().Draw(e.t, "bare") {
			return digits
		}
		return `"` + digits + `"`
	case n > 0 && e.does("octal"):
		return fmt.Sprintf(rapid.SampledFrom([]string{`"%#o"`, `%#o`}).Draw(e.t, "octal"), n)
	case n > 0 && e.does("major units"):
		return fmt.Sprintf(`"%d.%02d"`, n/100, n%100)
	case e.does("rounded"):
		return fmt.Sprintf(`"%.2e"`, float64(n))
	case e.does("quoted numbers"):
		return `"` + digits + `"`
	}
	return digits
}

func (e encoder) join(opening string, parts []string, closing string) string {
	out := opening
	for i, part := range parts {
		if e.does("comments") {
			out += rapid.SampledFrom([]string{" /* a, } */ ", " // \"total\": 7,\n", "\n# b\n"}).Draw(e.t, "comment")
		}
		out += part
		switch last := i == len(parts)-1; {
		case !last && e.does("lost commas"):
			out += " "
		case !last, e.does("trailing commas"):
			out += ", "
		}
	}
	return out + closing
}

// object takes keys and encoded values in turn. It leaves out an empty value.
func (e encoder) object(pairs ...string) string {
	var parts []string
	for i := 0; i < len(pairs); i += 2 {
		key, value := pairs[i], pairs[i+1]
		if value == "" {
			continue
		}
		switch {
		case e.does("camel case"):
			key = strings.Replace(key, "_n", "N", 1)
		case e.does("misspelt keys") && sometimes(e.t, 3, "this key"):
			at := rapid.IntRange(0, len(key)-1).Draw(e.t, "at")
			key = key[:at] + key[at+1:]
		}
		if !e.does("bare keys") {
			key = encoder{e.t, map[habit]bool{"single quotes": e.habits["single quotes"]}}.text(key)
		}
		if e.does("stale keys") && sometimes(e.t, 3, "this key") {
			parts = append(parts, key+": 1", key+": "+value, key+": 1")
		}
		if parts = append(parts, key+": "+value); e.does("repeated keys") {
			parts = append(parts, key+": "+value)
		}
	}
	return e.join("{", parts, "}")
}

func (e encoder) list(items []string) string {
	switch {
	case len(items) == 0:
		return ""
	case len(items) == 1 && e.does("lone items"):
		return items[0]
	}
	return e.join("[", items, "]")
}

func (e encoder) place(p Place) string {
	unlessEmpty := func(s string) string {
		if s == "" {
			return ""
		}
		return e.text(s)
	}
	var gift, rate, ship string
	var tags, items []string
	if p.Gift {
		if gift = "true"; e.does("quoted booleans") {
			gift = `"True"`
		}
	}
	if p.Rate != 0 {
		if rate = strict(p.Rate); e.does("quoted numbers") {
			rate = `"` + rate + `"`
		}
	}
	for _, tag := range p.Tags {
		tags = append(tags, e.text(tag))
	}
	tagList := e.list(tags)
	if len(tags) > 0 && e.does("joined tags") {
		tagList = strict(strings.Join(p.Tags, ";"))
	}
	for _, item := range p.Items {
		items = append(items, e.object("sku", e.text(item.SKU), "count", e.integer(item.Count)))
	}
	if p.Ship != nil {
		if ship = e.object("city", e.text(p.Ship.City), "zip", unlessEmpty(p.Ship.Zip)); e.does("stringified objects") {
			ship = strict(strict(p.Ship))
		}
	}
	switch {
	case e.does("blanked values"):
		p.Currency = ""
	case e.does("lower-case enums"):
		p.Currency, p.Speed = strings.ToLower(p.Currency), strings.ReplaceAll(p.Speed, "_", "-")
	}
	body := e.object("total", e.integer(p.Total), "order_note", unlessEmpty(p.Note), "gift", gift, "rate", rate,
		"currency", e.text(p.Currency), "speed", unlessEmpty(p.Speed), "tags", tagList, "items", e.list(items), "ship", ship)
	if e.does("envelope") {
		return e.object("payload", body)
	}
	return body
}

// A mishap befalls a whole body on its way.
type mishap struct {
	name   string
	mangle func(string) string
}

// retypings change every quote, inside strings too.
var retypings = []mishap{
	{"apostrophes", func(s string) string { return strings.ReplaceAll(s, `"`, "'") }},
	{"word processor", func(s string) string {
		s = regexp.MustCompile(`([\s\[{])"`).ReplaceAllString(s, "$1“")
		return strings.NewReplacer(`"`, "”", "'", "’", "--", "—").Replace(s)
	}},
}

var wrappings = []mishap{
	{"fence", func(s string) string { return "```json\n" + s + "\n```" }},
	{"encoded again", func(s string) string { return strict(s) }},
	{"shell quotes", func(s string) string { return "'" + s + "'" }},
	{"batch of one", func(s string) string { return "[" + s + "]" }},
}

var recodings = []mishap{
	{"UTF-16LE", func(s string) string { return inUTF16(binary.LittleEndian, "\uFEFF"+s) }},
	{"UTF-16BE", func(s string) string { return inUTF16(binary.BigEndian, s) }},
}

// damage writes p with up to three mistakes, and at least one.
func damage(t *rapid.T, p Place) string {
	e := encoder{t, map[habit]bool{}}
	var retype, recode *mishap
	var wraps []mishap
	for range rapid.IntRange(1, 3).Draw(t, "mistakes") {
		switch rapid.SampledFrom([]string{"mild", "wrap", "grave", "mild", "retype", "recode", "mild"}).Draw(t, "sort") {
		case "mild":
			e.habits[rapid.SampledFrom(mildHabits).Draw(t, "habit")] = true
		case "grave":
			e.habits[rapid.SampledFrom(graveHabits).Draw(t, "habit")] = true
		case "retype":
			retype = new(rapid.SampledFrom(retypings).Draw(t, "retyping"))
		case "wrap":
			wraps = append(wraps, rapid.SampledFrom(wrappings).Draw(t, "wrapping"))
		case "recode":
			recode = new(rapid.SampledFrom(recodings).Draw(t, "recoding"))
		}
	}
	body := e.place(p)
	if retype != nil {
		body = retype.mangle(body)
	}
	for _, wrap := range wraps {
		body = wrap.mangle(body)
	}
	if recode != nil {
		body = recode.mangle(body)
	}
	return body
}
