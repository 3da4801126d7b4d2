package body

import (
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine/lossless"
)

// A Subject says whose data a personal field holds. The zero Subject is the aggregate
// that has the event or gets the command.
type Subject struct {
	Aggregate string
	IDField   string // the key, beside the personal field, that holds the aggregate's id
}

// nearPersonal matches the key of a tag that is meant to be personal, however it is spelt.
var nearPersonal = regexp.MustCompile(`(?i)(?:^|[\s",])(p[ersona]{3,8}l+[aey]?|persona|personal_?data)\s*[:=]`)

// subjectOf reads the tag personal of one of a struct's members. It returns nil if there is none.
func subjectOf(member lossless.Field, members []lossless.Field) (*Subject, error) {
	text, tagged := member.Tag.Lookup("personal")
	aggregate, name, _ := strings.Cut(text, ":")
	switch near := nearPersonal.FindStringSubmatch(string(member.Tag)); {
	case !tagged && near != nil:
		return nil, fmt.Errorf(`the tag %s is misspelt or malformed: write personal:"true"`, near[1])
	case !tagged, text == "false":
		return nil, nil
	case text == "true":
		return &Subject{}, nil
	case aggregate == "" || name == "":
		return nil, fmt.Errorf(`personal:%q must be "true", or an aggregate and the field with its id, such as "customer:CustomerID"`, text)
	}
	i := slices.IndexFunc(members, func(f lossless.Field) bool { return f.Name == name || f.Key == name })
	if i < 0 {
		return nil, fmt.Errorf("personal:%q names the field %s, which this struct does not store", text, name)
	}
	if id := members[i].Tag.Get("personal"); id != "" && id != "false" {
		return nil, fmt.Errorf("personal:%q needs the id in %s to stay, so that field cannot be personal", text, name)
	}
	return &Subject{Aggregate: aggregate, IDField: members[i].Key}, nil
}

// checkPersonal fails if a field is personal and could not be blanked.
func (f taggedField) checkPersonal() (err error) {
	if f.Personal == nil {
		return nil
	}
	for _, id := range f.siblings {
		if id.Name == f.Personal.IDField && id.Schema.Kind != String && id.Schema.Kind != Integer {
			return fmt.Errorf("the id in %s must be a string or an integer", id.Name)
		}
	}
	f.Schema.visit(map[reflect.Type]bool{}, func(s *Schema) {
		if _, problem := s.zero(); problem != nil {
			err = fmt.Errorf("it is personal and cannot be blanked, since a zero %s does not survive JSON (%w): make it a string", s.Type, problem)
		}
	})
	return err
}

// checkTagsAreRead fails if a type has a tag personal that no schema would have: on
// an embedded struct, or inside a type that decodes itself.
func checkTagsAreRead(t reflect.Type, opaque bool, seen map[reflect.Type]bool) error {
	if seen[t] {
		return nil
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		return checkTagsAreRead(t.Elem(), opaque, seen)
	case reflect.Struct:
	default:
		return nil
	}
	for f := range t.Fields() {
		key, _, _ := strings.Cut(f.Tag.Get("json"), ",")
		embedded := f.Anonymous && key == "" && (f.Type.Kind() == reflect.Struct || f.Type.Kind() == reflect.Pointer && f.Type.Elem().Kind() == reflect.Struct)
		switch tagged := nearPersonal.MatchString(string(f.Tag)); {
		case tagged && opaque:
			return fmt.Errorf("%s.%s is personal, inside a type that decodes itself: move the tag to the field that holds that type", t, f.Name)
		case tagged && embedded:
			return errors.New("the embedded struct " + f.Name + " is personal: tag its fields, or give it a name in JSON")
		case opaque || embedded:
			if err := checkTagsAreRead(f.Type, opaque, seen); err != nil {
				return err
			}
		}
	}
	return nil
}

// visit calls each for s and every schema within it.
func (s *Schema) visit(seen map[reflect.Type]bool, each func(*Schema)) {
	each(s)
	if seen[s.Type] {
		return
	}
	seen[s.Type] = true
	if s.Elem != nil {
		s.Elem.visit(seen, each)
	}
	for _, f := range s.Fields {
		f.Schema.visit(seen, each)
	}
}

// Subjects lists the subjects of the personal fields, at any depth.
func (s *Schema) Subjects() (subjects []Subject) {
	s.visit(map[reflect.Type]bool{}, func(s *Schema) {
		for _, f := range s.Fields {
			if f.Personal != nil && !slices.Contains(subjects, *f.Personal) {
				subjects = append(subjects, *f.Personal)
			}
		}
	})
	return subjects
}

// zero returns the JSON of the zero value, or nil for a schema that has parts.
func (s *Schema) zero() (data []byte, err error) {
	if s.Kind == Object || s.Elem != nil {
		return nil, nil
	}
	if s.Format == Base64 {
		return []byte(`""`), nil
	}
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	data, err = json.Marshal(reflect.New(s.Type).Interface())
	if err == nil {
		err = json.Unmarshal(data, reflect.New(s.Type).Interface())
	}
	if s.Format == Quoted {
		data = appendString(nil, data)
	}
	return data, err
}
