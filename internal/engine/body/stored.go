package body

import (
	"encoding/json"
	"reflect"
	"slices"
)

// A Drift is how a stored body differs from the schema that reads it now.
type Drift struct {
	Dropped []string // the keys that the schema has no field for
	Added   int      // the required fields that the body lacks

	placeholders, zeros, intact bool // some personal field has a placeholder; is blank in any way; is not blank
}

// Blanked reports whether the body's personal fields are as a [Blanker] leaves them.
func (d Drift) Blanked() bool { return d.placeholders || d.zeros && !d.intact }

// Size counts the fields that differ.
func (d Drift) Size() int { return len(d.Dropped) + d.Added }

// DecodeStored is [Schema.Decode] for a body that fitted an earlier schema. It skips dropped fields,
// or leaves added ones zero if their tags allow that. It never does both, which may be a rename.
// A personal field may be blank, whatever its other tags say.
func (s *Schema) DecodeStored(data []byte, dst any) (Drift, error) {
	var drift Drift
	err := s.decode(data, dst, &drift)
	if err == nil && len(drift.Dropped) > 0 && drift.Added > 0 {
		err = problem(UnknownField, 0, "may have been renamed").inField(drift.Dropped[0]).classified()
	}
	return drift, err
}

// takesZero reports whether the zero value of the type is within the schema's bounds.
func (s *Schema) takesZero() bool {
	switch {
	case s.Kind == Object:
		return !slices.ContainsFunc(s.Fields, func(f Field) bool { return f.Default != nil || f.Required && !f.Schema.takesZero() })
	case len(s.Enum) == 0 && s.Min == "" && s.Max == "":
		return s.MinLength == 0 || s.Type.Kind() == reflect.Array
	}
	zero := reflect.New(s.Type)
	data, err := json.Marshal(zero.Interface())
	return err == nil && s.decodeAll(data, zero.Elem()) == nil
}
