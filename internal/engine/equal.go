package engine

import (
	"reflect"

	"github.com/settle/settle/internal/engine/lossless"
)

// equal is [reflect.DeepEqual] for two addressable values, except that it honours a method Equal.
func equal(a, b reflect.Value) bool { return comparison{}.equal(a, b) }

// A comparison holds the pointers that it has followed, which ends cycles.
type comparison map[[2]reference]bool

func (c comparison) equal(a, b reflect.Value) bool {
	t := a.Type()
	if method, ok := equalMethod(t); ok {
		if method.Type.In(1) != t {
			b = b.Addr()
		}
		return method.Func.Call([]reflect.Value{a.Addr(), b})[0].Bool()
	}
	switch kind := t.Kind(); {
	case isImmutable(t):
	case kind == reflect.Struct:
		for i := range t.NumField() {
			if !c.equal(exposed(a.Field(i)), exposed(b.Field(i))) {
				return false
			}
		}
		return true
	case kind == reflect.Pointer && !a.IsNil() && !b.IsNil():
		pair := [2]reference{{t, a.Pointer()}, {t, b.Pointer()}}
		seen := c[pair]
		c[pair] = true
		return seen || c.equal(a.Elem(), b.Elem())
	case kind == reflect.Array, kind == reflect.Slice && a.Len() > 0 && a.Len() == b.Len():
		for i := range a.Len() {
			if !c.equal(a.Index(i), b.Index(i)) {
				return false
			}
		}
		return true
	case kind == reflect.Map && a.Len() > 0 && a.Len() == b.Len():
		for key, value := range a.Seq2() {
			if other := b.MapIndex(key); !other.IsValid() || !c.equal(addressable(value), addressable(other)) {
				return false
			}
		}
		return true
	}
	return reflect.DeepEqual(a.Interface(), b.Interface())
}

func addressable(v reflect.Value) reflect.Value {
	copied := reflect.New(v.Type()).Elem()
	copied.Set(v)
	return copied
}

// equalMethod returns the method Equal of *t, if it can be trusted to compare a value with its snapshot.
// That of time.Time cannot, as it ignores the zone. Nor can that of a type with fields
// that JSON would lose, since it may compare only an id.
func equalMethod(t reflect.Type) (reflect.Method, bool) {
	pointer := reflect.PointerTo(t)
	m, ok := pointer.MethodByName("Equal")
	if !ok || isImmutable(t) || m.Type.NumIn() != 2 || m.Type.NumOut() != 1 || m.Type.Out(0).Kind() != reflect.Bool ||
		m.Type.In(1) != t && m.Type.In(1) != pointer {
		return m, false
	}
	_, err := lossless.For(t, lossless.Store)
	return m, err == nil
}
