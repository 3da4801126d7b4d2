package repair

import (
	"slices"
	"strconv"

	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/wire"
)

// A survey walks a well-formed body along its schema, and finds what to mend.
type survey struct {
	*search
	command  Command
	findings []finding
}

// A finding is one change to the tree, not yet made.
type finding struct {
	reason
	apply func()
}

// A place is a value in a body, and what the schema wants there.
type place struct {
	*node
	schema *body.Schema
	path   string // such as items[2].sku; empty for the body itself
	parent *place // the object that it is a field of, if any
}

func (p *place) pathTo(key string) string {
	key = wire.Printable(key, maxQuoted)
	if p.path == "" {
		return key
	}
	return p.path + "." + key
}

// name refers to a place in a sentence.
func (p *place) name() string {
	if p.path == "" {
		return "the body"
	}
	return `"` + p.path + `"`
}

// lastResorts are the strategies that throw something away.
var lastResorts = []Strategy{DefaultValue, UnknownField}

// mendSchema returns one change for each kind of finding, best first.
func (s *search) mendSchema(c Command, root *node) []change {
	findings := s.survey(c, root)
	rank := func(f finding) int { return slices.Index(lastResorts, f.strategy) }
	slices.SortStableFunc(findings, func(a, b finding) int { return rank(a) - rank(b) })
	var changes []change
	for _, r := range summarise(findings, func(f finding) reason { return f.reason }) {
		if len(changes) > 0 {
			root = parse(textOf(c.Body)) // the previous change has modified the tree
			findings = s.survey(c, root)
		}
		for _, f := range findings {
			if f.kind() == r.kind() {
				f.apply()
			}
		}
		changes = append(changes, change{to: c}.rewrite(r, root.String()))
		if !r.guess || s.Mode == Aggressive {
			break // the others would serve only to say what Conservative refuses
		}
	}
	return changes
}

func (s *search) survey(c Command, root *node) []finding {
	v := survey{search: s, command: c}
	v.value(&place{node: root, schema: s.Registry.Schema(c.Stream.Aggregate, c.Name)})
	return v.findings
}

func (v *survey) find(r reason, apply func()) { v.findings = append(v.findings, finding{r, apply}) }

// become records a finding that replaces the value at p.
func (v *survey) become(p *place, value *node, r reason) { v.find(r, func() { *p.node = *value }) }

func (v *survey) value(p *place) {
	switch want := p.schema.Kind; {
	case p.isNull():
	case want == body.Object && p.isObject():
		v.fields(p)
	case want == body.Map && p.isObject():
		v.entries(p, p.schema.Elem)
	case want == body.Array && p.isArray():
		v.items(p, p.schema.Elem)
	case want == body.Any && p.isObject():
		v.entries(p, p.schema)
	case want == body.Any && p.isArray():
		v.items(p, p.schema)
	case want == body.Any:
	case want == body.Array, want == body.Object, want == body.Map, p.isObject(), p.isArray():
		v.shape(p)
	default:
		v.scalar(p)
	}
}

func (v *survey) items(p *place, elem *body.Schema) {
	for i, m := range p.members {
		v.value(&place{node: m.value, schema: elem, path: p.path + "[" + strconv.Itoa(i) + "]"})
	}
}

func (v *survey) entries(p *place, elem *body.Schema) {
	seen := map[string]*member{}
	for _, m := range p.members {
		v.checkRepeat(p, seen, m.key(), m)
		v.value(&place{node: m.value, schema: elem, path: p.pathTo(m.key())})
	}
}

func (v *survey) fields(p *place) {
	present := map[string]*member{}
	var unknown []*member
	for _, m := range p.members {
		field := p.schema.Field(m.key())
		if field == nil {
			unknown = append(unknown, m)
			continue
		}
		v.checkRepeat(p, present, field.Name, m)
		if child := (&place{m.value, field.Schema, p.pathTo(field.Name), p}); !v.blank(child, field) {
			v.value(child)
		}
	}
	for _, m := range unknown {
		v.unknownKey(p, m, present)
	}
}

// checkRepeat enters m in seen, and mends or refuses a key that is already there.
func (v *survey) checkRepeat(p *place, seen map[string]*member, key string, m *member) {
	// Each repeat is compared only with the one before it, so that a long value is read only twice.
	earlier := seen[key]
	seen[key] = m
	switch {
	case earlier == nil:
	case body.Equal(earlier.value.appendTo(nil), m.value.appendTo(nil)):
		v.find(certain(RepeatedKey, `"%s" is repeated with the same value`, p.pathTo(key)), func() { m.removed = true })
	default:
		v.refuse(RepeatedKey, `"%s" is repeated with different values, and nothing says which was meant`, p.pathTo(key))
	}
}

// blank reports whether p is an empty string that the schema refuses, in a field
// that could do without. An absent field already gets its default, from the decoder.
func (v *survey) blank(p *place, field *body.Field) bool {
	s := p.schema
	takesEmpty := s.Kind == body.Any || s.Kind == body.String && s.Format != body.DateTime && s.Format != body.Quoted &&
		s.MinLength == 0 && (len(s.Enum) == 0 || slices.Contains(s.Enum, ""))
	if p.raw != `""` || field.Required || takesEmpty {
		return false
	}
	if preset := parse(string(field.Default)); preset != nil {
		v.become(p, preset, guessed(DefaultValue, "%s is empty and gets its default, %s, though its value may have been lost", p.name(), field.Default))
	} else {
		v.become(p, &node{raw: "null"}, guessed(DefaultValue, "%s is empty and is left unset, though its value may have been lost", p.name()))
	}
	return true
}
