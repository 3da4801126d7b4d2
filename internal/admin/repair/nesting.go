package repair

import (
	"slices"

	"github.com/settle/settle/internal/engine/body"
)

// envelopes are keys that say nothing about what they hold, as "refund" or "fee" would.
var envelopes = []string{"data", "payload", "body", "command", "params", "args", "input"}

// shape mends a value that is a container where none belongs, or the reverse.
func (v *survey) shape(p *place) {
	want := p.schema.Kind
	var inner *node
	if p.isString() {
		inner = parse(unquote(p.raw))
	}
	switch {
	case inner != nil && (inner.isArray() && want == body.Array || inner.isObject() && (want == body.Object || want == body.Map)):
		v.become(p, inner, certain(QuotedJSON, "%s is JSON inside a string", p.name()))
	case p.isArray() && len(p.members) == 1 && !p.members[0].value.isNull():
		v.become(p, p.members[0].value, certain(Nesting, "%s is a list of one, where one value belongs", p.name()))
	case p.isArray():
		v.refuse(Nesting, "%s is a list of %d, where one value belongs", p.name(), len(p.members))
	case want == body.Array:
		r := guessed(Nesting, "%s is read as a list of one, though it may be a count or several values in one", p.name())
		if p.isObject() && p.schema.Elem.Kind == body.Object && fieldsAmong(p.node, p.schema.Elem) > 0 {
			r = certain(Nesting, "%s is one item, where a list belongs", p.name())
		}
		v.become(p, &node{raw: "[", members: []*member{{value: new(*p.node)}}}, r)
	case p.isObject() && len(p.members) == 1:
		only := p.members[0]
		v.become(p, only.value, guessed(Nesting, "%s is replaced by the value inside it, though the key %s may qualify that", p.name(), quoted(only.key())))
	}
}

// fieldsAmong counts the keys of a value that name fields of s.
func fieldsAmong(value *node, s *body.Schema) (count int) {
	if !value.isObject() {
		return 0
	}
	names := s.FieldNames()
	for _, m := range value.members {
		if len(respellings(m.key(), names)) > 0 {
			count++
		}
	}
	return count
}

// envelope reports whether the unknown member m is all of the body, under a key
// that says something about the command or nothing at all.
func (v *survey) envelope(p *place, m *member) bool {
	if p.path != "" || len(p.members) != 1 || !m.value.isObject() {
		return false
	}
	named := resolve(m.key(), v.commandsOf(v.command.Stream.Aggregate), respellings)
	own := len(named) == 1 && named[0] == v.commandsOf(v.command.Stream.Aggregate)[v.command.Name]
	if len(named) > 0 && !own {
		v.refuse(Nesting, "the body is wrapped in %s, which names another command than %s", quoted(m.key()), quoted(v.command.Name))
		return true
	}
	couldHoldIt := func(f body.Field) bool {
		return f.Schema.Kind == body.Map || f.Schema.Kind == body.Any || fieldsAmong(m.value, f.Schema) == len(m.value.members) && f.Schema.Kind == body.Object
	}
	switch {
	case !own && len(respellings(m.key(), envelopes)) == 0:
		return false
	case slices.ContainsFunc(p.schema.Fields, couldHoldIt):
		v.become(p, m.value, guessed(Nesting, "%s is read as a wrapper, though it may be a misnamed field", quoted(m.key())))
	default:
		v.become(p, m.value, certain(Nesting, "the whole body is wrapped in %s", quoted(m.key())))
	}
	return true
}

// misplaced reports whether the unknown member m, or what it holds, belongs one
// level up or down. Such a move is always a guess: the name of a customer is not
// the name of the customer's bank.
func (v *survey) misplaced(p *place, m *member, present map[string]*member) bool {
	key, path := m.key(), p.pathTo(m.key())
	if fieldsAmong(m.value, p.schema) > 0 {
		v.find(guessed(Nesting, `the fields of "%s" are moved up, though its name may qualify them`, path), func() {
			m.removed, p.members = true, append(p.members, m.value.members...)
		})
		return true
	}
	var homes []string
	for _, f := range p.schema.Fields {
		if holder := present[f.Name]; f.Schema.Field(key) != nil && (holder == nil || holder.value.isObject()) {
			homes = append(homes, f.Name)
		}
	}
	up := p.parent != nil && p.parent.schema.Field(key) != nil
	move := func(to *node) {
		to.members = append(to.members, new(*m))
		m.removed = true
	}
	switch {
	case len(homes) == 0 && !up:
		return false
	case len(homes) == 0:
		v.find(guessed(Nesting, `"%s" is moved up into %s, where it may mean something else`, path, p.parent.name()), func() { move(p.parent.node) })
	case len(homes) == 1 && !up:
		v.find(guessed(Nesting, `"%s" is moved down into %s, where it may mean something else`, path, quoted(homes[0])), func() {
			if present[homes[0]] == nil {
				present[homes[0]] = &member{lead: m.lead, rawKey: quote(homes[0]), colon: m.colon, value: &node{raw: "{"}}
				p.members = append(p.members, present[homes[0]])
			}
			move(present[homes[0]].value)
		})
	default:
		v.refuse(Nesting, `"%s" could belong in more than one object`, path)
	}
	return true
}
