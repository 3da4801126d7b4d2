package engine

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine/body"
)

// Erased replaces a text that goes whole. It is not JSON, so no command can run with it as its body.
const Erased = "erased"

// A Person blanks one person's data in events, commands and texts. It is for one goroutine.
//
// Equal strings get equal placeholders, and different ones different, so what was unique or
// matched still is and does. Nobody can test a guess against a placeholder without the salt.
type Person struct {
	ID event.StreamID

	// Undeclared has the fields, as "aggregate.event.field", that the person's events
	// have and their types do not. They are left as they are.
	Undeclared map[string]bool

	registry *Registry
	salt     []byte
	values   map[string]bool // the strings that have been blanked
	longest  []string        // the same, longest first; made when needed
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
	var known *eventType
	if a := p.registry.aggregates[e.Stream.Aggregate]; a != nil {
		known = a.events[e.Type]
	}
	version := max(e.SchemaVersion, 1)
	if known == nil || version > len(known.forms) {
		return nil, errors.Invalid("this build does not know the %s, which is event %d of %s", eventKey(e.Stream.Aggregate, e.Type, version), e.Version, label(e.Stream))
	}
	named := e.Stream == p.ID
	b := body.Blanker{Whose: p.whose(e.Stream, &named), Digest: p.digest}
	data, ok := b.Blank(known.forms[version-1].schema, e.Data)
	if !ok {
		return nil, errors.Invalid("event %d of %s is not strict JSON, or is nested too deeply", e.Version, label(e.Stream))
	}
	for _, key := range b.Undeclared {
		if named {
			p.Undeclared[fmt.Sprintf("%s.%s", NameOf(e), printableName(key))] = true
		}
	}
	return data, nil
}

// Command returns a command's body without the person's data, and reports whether it is
// about the person. A body that cannot be parsed goes whole, and so does the value of a key
// that the command does not have. If theirs is set, the body is known to be about the person.
func (p *Person) Command(stream event.StreamID, name string, data []byte, theirs bool) (blanked []byte, about bool) {
	c := p.registry.command(stream.Aggregate, name)
	mayName := c != nil && slices.ContainsFunc(p.registry.personal, func(t personalType) bool {
		return t.isCommand && t.aggregate == stream.Aggregate && t.name == name && t.names(p.ID.Aggregate)
	})
	schema := c.nearestSchema(data)
	if schema == nil {
		about = theirs || stream == p.ID || p.Mentions(data) && (mayName || p.Text(string(data)) != string(data))
		if about && !body.Equal(data, nil) {
			return []byte(Erased), true
		}
		return data, about
	}
	named := stream == p.ID
	whose := p.whose(stream, &named)
	b := body.Blanker{Whose: whose, Digest: p.digest}
	blanked, _ = b.Blank(schema, data)
	// The id may be under a misspelt key, or the whole command inside a wrapper.
	astray := theirs || mayName && slices.ContainsFunc(b.Undeclared, func(key string) bool { return p.Mentions(body.Member(data, key)) })
	if !named && !astray {
		return blanked, false
	}
	b.Misfits, b.Whose = true, func(s body.Subject, id string) bool {
		return whose(s, id) || astray && id == "" && s.Aggregate == p.ID.Aggregate
	}
	blanked, _ = b.Blank(schema, data)
	return blanked, true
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

// Message returns a body of no known type, with the strings that have been blanked elsewhere replaced in it.
func (p *Person) Message(data []byte) []byte {
	if mapped, ok := body.MapStrings(data, p.Text); ok {
		return mapped
	}
	return []byte(p.Text(string(data)))
}

// Text replaces each string that has been blanked elsewhere, wherever it stands as whole words.
// A string that is too short to tell anyone from anything else is replaced only if it is the whole text.
func (p *Person) Text(text string) string {
	const telling = 3
	if len(p.longest) != len(p.values) {
		p.longest = slices.SortedFunc(maps.Keys(p.values), func(a, b string) int { return cmp.Or(len(b)-len(a), strings.Compare(a, b)) })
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
