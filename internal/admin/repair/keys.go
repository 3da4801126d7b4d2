package repair

import (
	"slices"

	"github.com/settle/settle/internal/engine/body"
)

// unknownKey finds the field that a member of the object at p was meant for.
func (v *survey) unknownKey(p *place, m *member, present map[string]*member) {
	key, path, names := m.key(), p.pathTo(m.key()), p.schema.FieldNames()
	rename := func(name string) func() { return func() { m.rawKey = quote(name) } }

	near := respellings(key, names)
	if len(near) == 1 {
		v.find(certain(FieldName, `"%s" is the field %s in another style`, path, quoted(near[0])), rename(near[0]))
		return
	}
	if v.envelope(p, m) {
		return
	}
	doubt := "is close to"
	near = misspellings(key, names)
	if len(near) == 0 {
		if v.misplaced(p, m, present) {
			return
		}
		near, doubt = enumFields(p.schema, m.value), "holds a value of"
	}
	switch {
	case len(near) > 1:
		v.refuse(FieldName, `"%s" could be %s`, path, quotedList(near))
	case len(near) == 1 && present[near[0]] != nil:
		v.refuse(FieldName, `"%s" %s %s, which is there too`, path, doubt, quoted(near[0]))
	case len(near) == 1:
		v.find(guessed(FieldName, `"%s" %s %s, but may be a field that this build lacks`, path, doubt, quoted(near[0])), rename(near[0]))
	case slices.ContainsFunc(p.schema.Fields, func(f body.Field) bool { return f.Required && present[f.Name] == nil }):
		v.refuse(FieldName, `no field has a name close to "%s", and it is kept because a required field is missing`, path)
	default:
		v.find(guessed(UnknownField, `"%s" is dropped, though the sender may count on it or have meant an optional field`, path), func() { m.removed = true })
	}
}

// enumFields names the fields that list a string among their values.
func enumFields(s *body.Schema, value *node) []string {
	var names []string
	for _, f := range s.Fields {
		if value.isString() && f.Schema.Kind == body.String && len(respellings(unquote(value.raw), f.Schema.Enum)) > 0 {
			names = append(names, f.Name)
		}
	}
	return names
}
