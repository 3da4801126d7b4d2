package engine

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/wire"
)

// Erased replaces a text that goes whole. It is not JSON, so no command can run with it as its body.
const Erased = "erased"

// A Person blanks one person's data in events, commands and texts. It is for one goroutine.
//
// Equal strings get equal placeholders and different strings different ones, so unique values stay
// unique and matching values still match. Nobody can test a guess without the salt.
type Person struct {
	ID event.StreamID

	// Undeclared has the fields, as "aggregate.event.field", that the person's events
	// have and their types do not. They are left as they are.
	Undeclared map[string]bool

	registry *Registry
	salt     []byte
	values   map[string]bool // the strings that have been blanked
	longest  []string        // those to look for in texts, longest first; made when needed
	sorted   int             // how many values there were then
}

// Person fails if no field of the application can hold data of such an aggregate.
func (r *Registry) Person(id event.StreamID, salt []byte) (*Person, error) {
	if r.aggregates[id.Aggregate] == nil {
		return nil, errors.Invalid("this build has no aggregate %s", printableName(id.Aggregate))
	}
	if !slices.ContainsFunc(r.personal, func(t personalType) bool { return t.about(id.Aggregate) }) {
		return nil, errors.Invalid(`no field of this build is personal to the aggregate %s: tag the fields with personal:"true"`, id.Aggregate)
	}
	return &Person{ID: id, Undeclared: map[string]bool{}, registry: r, salt: salt, values: map[string]bool{}}, id.Validate()
}

// Events lists, as "aggregate.type", the events that can hold the person's data.
func (p *Person) Events() []string { return p.types(false) }

// Commands is [Person.Events] for commands.
func (p *Person) Commands() []string { return p.types(true) }

func (p *Person) types(commands bool) (names []string) {
	for _, t := range p.registry.personal {
		if t.isCommand == commands && t.about(p.ID.Aggregate) {
			names = append(names, t.aggregate+"."+t.name)
		}
	}
	return names
}

// Strings lists the strings that have been blanked.
func (p *Person) Strings() []string { return slices.Collect(maps.Keys(p.values)) }

// StringCount is the length of [Person.Strings].
func (p *Person) StringCount() int { return len(p.values) }

// Recall adds a string that an earlier run has blanked.
func (p *Person) Recall(value string) { p.values[value] = true }

func (p *Person) digest(value string) []byte {
	p.values[value] = true
	mac := hmac.New(sha256.New, p.salt)
	mac.Write([]byte(value))
	return mac.Sum(nil)
}

// whose returns the test of a field's subject, for a document of a stream. It sets named if the person is one.
func (p *Person) whose(stream event.StreamID, named *bool) func(body.Subject, string) bool {
	return func(s body.Subject, id string) bool {
		is := s.Aggregate == "" && stream == p.ID || s.Aggregate == p.ID.Aggregate && id == p.ID.ID
		*named = *named || is
		return is
	}
}

// Event returns an event's data without the person's, in the version that it has.
// It fails for an event that this build cannot read, since that may have tags which this build lacks.
func (p *Person) Event(e *event.Record) ([]byte, error) {
	if e.Type == event.ErasedType {
		return e.Data, nil
	}
	schema, version := p.registry.schemaOf(e), max(e.SchemaVersion, 1)
	if schema == nil {
		return nil, errors.Invalid("this build does not know the %s, which is event %d of %s", eventKey(e.Stream.Aggregate, e.Type, version), e.Version, label(e.Stream))
	}
	named := e.Stream == p.ID
	b := body.Blanker{Whose: p.whose(e.Stream, &named), Digest: p.digest}
	data, ok := b.Blank(schema, e.Data)
	if !ok {
		return nil, errors.Invalid("event %d of %s is not strict JSON, or is nested too deeply", e.Version, label(e.Stream))
	}
	if named {
		for _, key := range b.Undeclared {
			p.Undeclared[fmt.Sprintf("%s.%s", NameOf(e), printableName(key))] = true
		}
	}
	return data, nil
}

// Command returns a command's body without the person's data, and reports whether it is about the
// person: it is addressed to them, a tag names them, or theirs says so. If it is, a body that cannot
// be parsed goes whole, and so does the value of a key that the command does not have.
func (p *Person) Command(stream event.StreamID, name string, data []byte, theirs bool) (blanked []byte, about bool) {
	named := theirs || stream == p.ID
	schema := p.registry.command(stream.Aggregate, name).nearestSchema(data)
	if schema == nil {
		if named && !body.Equal(data, nil) {
			return []byte(Erased), true
		}
		return data, named
	}
	whose := p.whose(stream, &named)
	b := body.Blanker{Whose: whose, Digest: p.digest}
	if blanked, _ = b.Blank(schema, data); !named {
		return blanked, false
	}
	b.Misfits, b.Whose = true, func(s body.Subject, id string) bool {
		return whose(s, id) || theirs && id == "" && s.Aggregate == p.ID.Aggregate // the id may be under a misspelt key
	}
	blanked, _ = b.Blank(schema, data)
	return blanked, true
}

// Adopt blanks the fields of a command's body that belong to the aggregate that it addresses.
// It is for a command that the person sent under another id.
func (p *Person) Adopt(stream event.StreamID, name string, data []byte) []byte {
	alias := *p
	alias.ID = stream
	blanked, _ := alias.Command(stream, name, data, false)
	return blanked
}

// Readable reports whether tags alone say whose data a command's body has.
func (r *Registry) Readable(aggregate, name string, data []byte) bool {
	schema := r.command(aggregate, name).nearestSchema(data)
	if schema == nil {
		return false
	}
	b := body.Blanker{Whose: func(body.Subject, string) bool { return false }, Misfits: true}
	blanked, _ := b.Blank(schema, data)
	return string(blanked) == string(data)
}

// nearestSchema returns the form of a command that has fields for most of a body's keys.
// It returns nil for a nil command, and for a body that is no JSON object.
func (c *command) nearestSchema(data []byte) (nearest *body.Schema) {
	if c == nil || !body.IsObject(data) {
		return nil
	}
	least := 0
	for _, s := range c.schemas {
		b := body.Blanker{Whose: func(body.Subject, string) bool { return false }}
		b.Blank(s, data)
		if nearest == nil || len(b.Undeclared) < least {
			nearest, least = s, len(b.Undeclared)
		}
	}
	return nearest
}

// SameButPersonal reports whether a command's body is one that an erasure has blanked, as far as can still be told.
func (r *Registry) SameButPersonal(aggregate, name string, blanked, data []byte) bool {
	schema := r.command(aggregate, name).nearestSchema(data)
	if schema == nil {
		return string(blanked) == Erased
	}
	b := body.Blanker{Whose: func(body.Subject, string) bool { return true }, Misfits: true}
	first, ok := b.Blank(schema, blanked)
	second, _ := b.Blank(schema, data)
	return ok && body.Equal(first, second)
}

// BlankEvent returns an event's data without the fields of the people for whom forgotten is true.
// Digest is that of [body.Blanker]. An event that this build cannot read stays as it is.
func (r *Registry) BlankEvent(e *event.Record, forgotten func(event.StreamID) bool, digest func(string) []byte) []byte {
	schema := r.schemaOf(e)
	if schema == nil {
		return e.Data
	}
	b := body.Blanker{Digest: digest, Whose: func(s body.Subject, id string) bool {
		if s.Aggregate == "" {
			return forgotten(e.Stream)
		}
		return forgotten(event.StreamID{Aggregate: s.Aggregate, ID: id})
	}}
	if data, ok := b.Blank(schema, e.Data); ok {
		return data
	}
	return e.Data
}

// schemaOf returns the form in which an event is stored, or nil if this build has none.
func (r *Registry) schemaOf(e *event.Record) *body.Schema {
	a, version := r.aggregates[e.Stream.Aggregate], max(e.SchemaVersion, 1)
	if a == nil || a.events[e.Type] == nil || version > len(a.events[e.Type].forms) {
		return nil
	}
	return a.events[e.Type].forms[version-1].schema
}

// IsAnothers reports whether an event has fields of others of the person's kind, and none of the person's.
func (p *Person) IsAnothers(e *event.Record) bool {
	var theirs, anothers bool
	p.registry.BlankEvent(e, func(subject event.StreamID) bool {
		theirs, anothers = theirs || subject == p.ID, anothers || subject.Aggregate == p.ID.Aggregate && subject.ID != ""
		return false
	}, nil)
	return anothers && !theirs
}

// Message returns a body of no known type, with the strings that have been blanked elsewhere replaced in it.
func (p *Person) Message(data []byte) []byte {
	if mapped, ok := body.MapStrings(data, p.Text); ok {
		return mapped
	}
	return []byte(p.Text(string(data)))
}

// Header is [Person.Text] for a header's value. Carried headers and Settle's own stay, since commands
// depend on them, but for those in which another team describes its message.
func (p *Person) Header(name, value string) string {
	is := func(other string) bool { return strings.EqualFold(name, other) }
	describes := is(wire.HeaderCESubject) || is(wire.HeaderSourceSubject) || is(wire.HeaderSourceProblem)
	if !describes && (wire.CheckCarriedName(name) != nil || slices.ContainsFunc(p.registry.carried, is)) {
		return value
	}
	return p.Text(value)
}

// amountPattern matches a string that could be a sum of money. Longer rows of digits are phone and card numbers.
var amountPattern = regexp.MustCompile(`^-?(\d{1,8}|\d+\.\d+)$`)

// Text replaces each string that has been blanked elsewhere, wherever it stands as whole words.
// A string that is too short to tell anyone from anything else is replaced only if it is the whole text,
// and one that could be an amount never is.
func (p *Person) Text(text string) string {
	const telling = 3
	if p.sorted != len(p.values) {
		p.longest = slices.SortedFunc(maps.Keys(p.values), func(a, b string) int { return cmp.Or(len(b)-len(a), strings.Compare(a, b)) })
		p.longest, p.sorted = slices.DeleteFunc(p.longest, amountPattern.MatchString), len(p.values)
	}
	for _, value := range p.longest {
		if value == p.ID.ID || value == Erased || len(value) < telling && value != text {
			continue
		}
		var out strings.Builder
		for i := indexWord(text, value); i >= 0; i = indexWord(text, value) {
			out.WriteString(text[:i] + body.Placeholder(p.digest(value)))
			text = text[i+len(value):]
		}
		if out.Len() > 0 {
			text = out.String() + text
		}
	}
	return text
}

// Mentions reports whether a body has the person's id in it.
func (p *Person) Mentions(data []byte) bool { return HasWord(data, p.ID.ID) }

// HasWord reports whether a body has a word, other than as a part of a longer one.
func HasWord(data []byte, word string) bool { return indexWord(string(data), word) >= 0 }

// indexWord is [strings.Index] for a place where word is not a part of a longer one.
func indexWord(text, word string) int {
	joins := func(r rune) bool {
		return (unicode.IsLetter(r) || unicode.IsDigit(r)) && !unicode.In(r, unicode.Han, unicode.Hiragana, unicode.Katakana, unicode.Thai)
	}
	for from := 0; ; {
		i := strings.Index(text[from:], word)
		if i < 0 {
			return -1
		}
		i += from
		before, _ := utf8.DecodeLastRuneInString(text[:i])
		after, _ := utf8.DecodeRuneInString(text[i+len(word):])
		if !joins(before) && !joins(after) {
			return i
		}
		from = i + 1
	}
}
