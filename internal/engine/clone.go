package engine

import (
	"encoding"
	"encoding/json"
	"reflect"
	"sync"
	"time"
)

// Cloner returns a function that copies an S so deeply that no change to the
// copy reaches the original. It returns nil if assignment does that already. A
// method Clone() S takes the place of the copy by reflection.
func Cloner[S any]() func(*S) S {
	type cloner interface{ Clone() S }
	if _, ok := any(new(S)).(cloner); ok {
		return func(s *S) S {
			c, _ := any(s).(cloner)
			return c.Clone()
		}
	}
	if isFlat(reflect.TypeFor[S]()) {
		return nil
	}
	return func(s *S) S {
		copied := *s
		new(copier).detach(reflect.ValueOf(&copied).Elem())
		return copied
	}
}

// DeepCopy copies any value by reflection, unexported fields included.
func DeepCopy(value any) any {
	new(copier).detach(reflect.ValueOf(&value).Elem())
	return value
}

// sharesMemory reports whether two pointers or maps in a value are the same.
func sharesMemory(value any) bool {
	c := copier{onlyLooks: true}
	c.detach(reflect.ValueOf(&value).Elem())
	return c.shared
}

// A copier makes one deep copy. Pointers and maps that are the same in the
// original are the same in the copy, which also ends cycles.
type copier struct {
	copies map[reference]reflect.Value
	shared bool

	onlyLooks bool // for sharing: the copy will be thrown away
}

// isValue reports whether a search for sharing may pass over a type such as a decimal,
// which writes its own JSON and says itself what is equal.
func (c *copier) isValue(t reflect.Type) bool {
	if !c.onlyLooks {
		return false
	}
	_, compares := equalMethod(t)
	p := reflect.PointerTo(t)
	return compares && (p.Implements(reflect.TypeFor[json.Marshaler]()) || p.Implements(reflect.TypeFor[encoding.TextMarshaler]()))
}

type reference struct {
	t       reflect.Type
	address uintptr // the original stays reachable, and on the heap, while it is copied
}

// detach replaces everything that the addressable v refers to with a copy.
// Functions and channels cannot be copied, and stay shared.
func (c *copier) detach(v reflect.Value) {
	t := v.Type()
	if isFlat(t) {
		return
	}
	switch t.Kind() {
	case reflect.Struct:
		if c.isValue(t) {
			return
		}
		for i := range v.NumField() { //nolint:modernize // Fields also describes each field, which costs time on every command.
			c.detach(exposed(v.Field(i)))
		}
	case reflect.Array:
		c.detachItems(v)
	case reflect.Slice:
		if !v.IsNil() {
			copied := reflect.MakeSlice(t, v.Len(), v.Len())
			reflect.Copy(copied, v)
			v.Set(copied)
			c.detachItems(v)
		}
	case reflect.Interface:
		if !v.IsNil() {
			copied := reflect.New(v.Elem().Type()).Elem()
			copied.Set(v.Elem())
			c.detach(copied)
			v.Set(copied)
		}
	case reflect.Pointer, reflect.Map:
		if !v.IsNil() {
			v.Set(c.referent(v))
		}
	default:
	}
}

func (c *copier) detachItems(v reflect.Value) {
	if !isFlat(v.Type().Elem()) {
		for i := range v.Len() {
			c.detach(v.Index(i))
		}
	}
}

// referent returns the copy of a pointer or map, making it on first sight.
func (c *copier) referent(v reflect.Value) reflect.Value {
	t := v.Type()
	ref := reference{t, v.Pointer()}
	if copied, ok := c.copies[ref]; ok {
		c.shared = c.shared || t.Kind() == reflect.Map || t.Elem().Size() > 0
		return copied
	}
	if c.copies == nil {
		c.copies = map[reference]reflect.Value{}
	}
	if t.Kind() == reflect.Pointer {
		copied := reflect.New(t.Elem())
		c.copies[ref] = copied
		copied.Elem().Set(v.Elem())
		c.detach(copied.Elem())
		return copied
	}
	flat := isFlat(t.Key()) && isFlat(t.Elem())
	if flat && cloneMap != nil {
		c.copies[ref] = reflect.ValueOf(cloneMap(v.Interface()))
		return c.copies[ref]
	}
	copied := reflect.MakeMapWithSize(t, v.Len())
	c.copies[ref] = copied
	key, elem := reflect.New(t.Key()).Elem(), reflect.New(t.Elem()).Elem()
	for entry := v.MapRange(); entry.Next(); {
		key.SetIterKey(entry)
		elem.SetIterValue(entry)
		if !flat {
			c.detach(key)
			c.detach(elem)
		}
		copied.SetMapIndex(key, elem)
	}
	return copied
}

// cloneMap is [maps.Clone] for a map of any type, or nil. It is twenty times as fast as reflection.
var cloneMap func(m any) any

// exposed returns the addressable v in a form that reflect can read and set, even
// if v is an unexported field.
func exposed(v reflect.Value) reflect.Value {
	if v.CanSet() {
		return v
	}
	return reflect.NewAt(v.Type(), v.Addr().UnsafePointer()).Elem()
}

// flatTypes caches isFlat for structs. A program has a bounded number of types.
var flatTypes sync.Map

// isFlat reports whether assignment is a deep enough copy for a type.
func isFlat(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Slice, reflect.Map, reflect.Interface:
		return false
	case reflect.Pointer:
		return t.Elem() == locationType || t.Elem().PkgPath() == "reflect"
	case reflect.Array:
		return isFlat(t.Elem())
	case reflect.Struct:
		if flat, ok := flatTypes.Load(t); ok {
			return flat == true
		}
		flat := true
		for f := range t.Fields() {
			flat = flat && isFlat(f.Type)
		}
		flat = flat || isImmutable(t)
		flatTypes.Store(t, flat)
		return flat
	default:
		return true
	}
}

var locationType = reflect.TypeFor[time.Location]()

// isImmutable reports whether t is one of the standard library's types whose
// pointers lead to memory that never changes, and that are compared by address.
func isImmutable(t reflect.Type) bool {
	switch t.PkgPath() {
	case "time", "net/netip", "unique", "reflect":
		return true
	default:
		return false
	}
}
