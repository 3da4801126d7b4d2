package body

import (
	"reflect"
	"sync"
	"time"
)

// timeHolders caches HoldsTime. A program has a bounded number of types.
var timeHolders sync.Map

// HoldsTime reports whether [FixZones] has anything to do for a type.
func HoldsTime(t reflect.Type) bool {
	holds, ok := timeHolders.Load(t)
	if !ok {
		holds = Reaches(t, func(part reflect.Type) bool { return part.ConvertibleTo(timeType) })
		timeHolders.Store(t, holds)
	}
	return holds == true
}

// Reaches reports whether t matches, or the type of one of its parts at any depth.
func Reaches(t reflect.Type, matches func(reflect.Type) bool) bool {
	seen := map[reflect.Type]bool{}
	for next := []reflect.Type{t}; len(next) > 0; next = next[1:] {
		switch t := next[0]; {
		case seen[t]:
		case matches(t):
			return true
		case t.Kind() == reflect.Map:
			next = append(next, t.Key(), t.Elem())
		case t.Kind() == reflect.Pointer, t.Kind() == reflect.Slice, t.Kind() == reflect.Array:
			next = append(next, t.Elem())
		case t.Kind() == reflect.Struct:
			for f := range t.Fields() {
				next = append(next, f.Type)
			}
		}
		seen[next[0]] = true
	}
	return false
}

// FixZones gives each time in a freshly decoded value the zone that its text had:
// UTC or a fixed offset. Package time picks the machine's zone when the offset
// fits it, and then AddDate gives different answers on different machines.
func FixZones(pointer any) { zoneFixer{}.fix(reflect.ValueOf(pointer)) }

// A zoneFixer holds the pointers that it has followed, since a type's own decoder
// may make a cycle.
type zoneFixer map[any]bool

func (z zoneFixer) fix(v reflect.Value) {
	t := v.Type()
	if !HoldsTime(t) {
		return
	}
	switch t.Kind() {
	case reflect.Pointer:
		if !v.IsNil() && !z[v.Interface()] {
			z[v.Interface()] = true
			z.fix(v.Elem())
		}
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			z.fix(v.Index(i))
		}
	case reflect.Map:
		z.fixEntries(v)
	case reflect.Struct:
		if t.ConvertibleTo(timeType) {
			fixZone((*time.Time)(v.Addr().UnsafePointer()))
			return
		}
		for _, field := range v.Fields() { // unexported ones too, as in a type that wraps a time
			z.fix(reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem())
		}
	default:
	}
}

func (z zoneFixer) fixEntries(v reflect.Value) {
	key, elem := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
	for _, old := range v.MapKeys() {
		key.Set(old)
		elem.Set(v.MapIndex(old))
		z.fix(key)
		z.fix(elem)
		v.SetMapIndex(old, reflect.Value{})
		v.SetMapIndex(key, elem)
	}
}

// fixZone leaves a named zone alone: only a type's own decoder can have chosen it.
func fixZone(t *time.Time) {
	if zone := t.Location(); zone != time.Local && zone.String() != "" { //nolint:gosmopolitan // The local zone is only detected here, to be replaced.
		return
	}
	if _, offset := t.Zone(); offset != 0 {
		*t = t.In(time.FixedZone("", offset))
	} else {
		*t = t.UTC()
	}
}
