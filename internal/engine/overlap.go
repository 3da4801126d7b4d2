package engine

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
)

// copiesItself reports whether a state has the Clone method that [Cloner] uses.
func copiesItself(t reflect.Type) bool {
	m, ok := reflect.PointerTo(t).MethodByName("Clone")
	return ok && m.Type.NumIn() == 1 && m.Type.NumOut() == 1 && m.Type.Out(0) == t
}

// checkOverlap fails if parts of the state share memory: a pointer leads into a
// slice or a field, or two slices have one array. A copy would separate those
// parts, so later states would depend on when copies were made.
func checkOverlap(state any) error {
	root := reflect.ValueOf(state)
	var l layout
	l.add(root, root.Type().Elem().Size())
	l.walk(root.Elem())
	slices.SortFunc(l.blocks, func(a, b block) int { return cmp.Compare(a.start, b.start) })
	for i := 1; i < len(l.blocks); i++ {
		if a, b := l.blocks[i-1], l.blocks[i]; b.start < a.end {
			return fmt.Errorf("a %s and a %s in the state share memory, which a copy would not: keep an index, or a copy such as slices.Clone gives", a.t, b.t)
		}
	}
	return nil
}

// A layout lists the blocks of memory that a [copier] would copy one by one.
type layout struct {
	blocks []block
	seen   map[reference]bool
}

type block struct {
	t          reflect.Type
	start, end uintptr
}

func (l *layout) add(v reflect.Value, size uintptr) {
	if size > 0 {
		l.blocks = append(l.blocks, block{v.Type(), v.Pointer(), v.Pointer() + size})
	}
}

// firstVisit reports whether v refers to something that has not been walked yet.
func (l *layout) firstVisit(v reflect.Value) bool {
	ref := reference{v.Type(), v.Pointer()}
	if v.IsNil() || l.seen[ref] {
		return false
	}
	if l.seen == nil {
		l.seen = map[reference]bool{}
	}
	l.seen[ref] = true
	return true
}

func (l *layout) walk(v reflect.Value) {
	if !v.IsValid() || isFlat(v.Type()) {
		return
	}
	switch t := v.Type(); t.Kind() {
	case reflect.Struct:
		for i := range v.NumField() { //nolint:modernize // As in detach.
			l.walk(v.Field(i))
		}
	case reflect.Array:
		l.walkItems(v)
	case reflect.Slice:
		l.add(v, uintptr(v.Cap())*t.Elem().Size())
		if !isFlat(t.Elem()) && l.firstVisit(v) {
			l.walkItems(v)
		}
	case reflect.Interface:
		l.walk(v.Elem())
	case reflect.Pointer:
		if l.firstVisit(v) {
			l.add(v, t.Elem().Size())
			l.walk(v.Elem())
		}
	case reflect.Map:
		if l.firstVisit(v) {
			l.add(v, 1)
			l.walkEntries(v)
		}
	default:
	}
}

func (l *layout) walkItems(v reflect.Value) {
	for i := range v.Len() {
		l.walk(v.Index(i))
	}
}

func (l *layout) walkEntries(v reflect.Value) {
	if isFlat(v.Type().Key()) && isFlat(v.Type().Elem()) {
		return
	}
	for entry := v.MapRange(); entry.Next(); {
		l.walk(entry.Key())
		l.walk(entry.Value())
	}
}
