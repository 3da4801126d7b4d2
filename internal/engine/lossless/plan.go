// Package lossless finds the parts of a Go value that would not survive
// encoding/json, which drops many of them without an error.
//
// [For] examines a type, once. The [Plan] that it returns checks what only a
// value can show, such as the contents of an interface. The tag json:"-" says
// that a field is meant to be lost. A type that has both a marshaler and an
// unmarshaler of its own is trusted.
package lossless

import (
	"fmt"
	"reflect"
	"sync"

	"github.com/settle/settle/errors"
)

// A Use says in which directions a type goes through JSON.
type Use int

// The uses.
const (
	Publish Use = iota // written, for another program to read
	Send               // written, and perhaps read back as the same type
	Receive            // read
	Store              // written and read back
)

func (u Use) writes() bool { return u != Receive }
func (u Use) reads() bool  { return u == Receive || u == Store }

// A Plan says how to check the values of one type. Goroutines may share it.
type Plan struct {
	root      *node
	walkEvery bool // a value can lose something that leaves no trace in its JSON
	plain     bool // see [Plan.Twin]
	err       error
}

// A node describes one type within a Plan.
type node struct {
	opaque    bool // the type's own methods make its JSON
	roundTrip bool // the type is written and read by different rules, so each value is tried
	notNull   bool // the type is a pointer that would come back as nil if its target is nil
	elem      *node
	members   []member
}

type member struct {
	Field
	*node
	asksIsZero bool // the field is omitted if its IsZero method says so
}

type planKey struct {
	t           reflect.Type
	use         Use
	addressable bool // encoding/json calls a pointer's methods only on an addressable value
}

// plans caches each Plan by its planKey. A program has a bounded number of types.
var plans sync.Map

// For returns the plan for a type. The error joins one error for each field that
// would be lost.
func For(t reflect.Type, use Use) (*Plan, error) {
	p := planFor(planKey{t, use, true})
	return p, p.err
}

func planFor(key planKey) *Plan {
	if cached, ok := plans.Load(key); ok {
		return cached.(*Plan)
	}
	b := builder{use: key.use, nodes: map[planKey]*node{}}
	root := b.node(key.t, key.t.String(), key.addressable)
	for _, probe := range b.probes {
		if len(b.mistakes) == 0 {
			probe()
		}
	}
	p := &Plan{root: root, walkEvery: b.walkEvery, plain: isPlain(key.t), err: errors.Join(b.mistakes...)}
	plans.Store(key, p)
	return p
}

type builder struct {
	use       Use
	nodes     map[planKey]*node
	probes    []func() // checks that need every node to be complete
	walkEvery bool
	mistakes  []error
}

func (b *builder) mistake(where, format string, args ...any) {
	b.mistakes = append(b.mistakes, fmt.Errorf("%s: %s", where, fmt.Sprintf(format, args...)))
}

func (b *builder) node(t reflect.Type, where string, addressable bool) *node {
	key := planKey{t, b.use, addressable}
	if n := b.nodes[key]; n != nil {
		return n
	}
	n := new(node)
	b.nodes[key] = n
	b.checkMethods(n, t, where, addressable)
	if n.opaque {
		return n
	}
	switch t.Kind() {
	case reflect.Pointer:
		n.elem = b.node(t.Elem(), where, true)
		n.notNull = b.use != Publish && canBeNil(t.Elem()) && !n.elem.opaque
	case reflect.Slice:
		n.elem = b.node(t.Elem(), where, true)
	case reflect.Array:
		n.elem = b.node(t.Elem(), where, addressable)
	case reflect.Map:
		b.checkKey(n, t.Key(), where)
		n.elem = b.node(t.Elem(), where, false)
	case reflect.Struct:
		b.addMembers(n, t, where, addressable)
	case reflect.Interface:
		b.walkEvery = true
		if t.NumMethod() > 0 && b.use.reads() {
			b.mistake(where, "JSON cannot say which type of %s to make; use a concrete type", t)
		}
	case reflect.Chan, reflect.Func, reflect.Complex64, reflect.Complex128, reflect.UnsafePointer:
		b.mistake(where, "JSON cannot hold a %s", t)
	default:
	}
	b.walkEvery = b.walkEvery || n.roundTrip || n.notNull
	return n
}

func canBeNil(t reflect.Type) bool {
	kind := t.Kind()
	return kind == reflect.Pointer || kind == reflect.Slice || kind == reflect.Map || kind == reflect.Interface
}

func (b *builder) addMembers(n *node, t reflect.Type, where string, addressable bool) {
	names := map[string]string{} // the path of the first field with each JSON name
	for _, f := range walkFields(t) {
		at := where + "." + f.Path
		switch {
		case f.lost != "":
			b.mistake(at, `%s, or tag it json:"-" if that is meant`, f.lost)
			continue
		case f.unsettable != "" && b.use.reads():
			b.mistake(where+"."+f.unsettable, "JSON cannot fill an embedded pointer to an unexported type; embed the value")
		}
		if other, taken := names[f.writtenName()]; taken {
			b.mistake(at, "its JSON name %q is also that of %s, so JSON would lose at least one of them", f.writtenName(), other)
		}
		names[f.writtenName()] = f.Path
		m := member{Field: f, node: b.node(f.Type, at, addressable || f.behindPointer)}
		m.asksIsZero = f.hasOption("omitzero") && f.Type != timeType && (f.Type.Implements(zeroer) || has(f.Type, zeroer))
		b.walkEvery = b.walkEvery || m.asksIsZero
		n.members = append(n.members, m)
	}
}

// checkKey follows the rules of encoding/json for the keys of a map: a string is
// always written as it is, but UnmarshalText reads any key that has the method.
func (b *builder) checkKey(n *node, key reflect.Type, where string) {
	zero := reflect.Zero(key)
	isString := key.Kind() == reflect.String
	isSimple := isString || zero.CanInt() || zero.CanUint()
	writesText, readsText := key.Implements(textMarshaler) && !isString, has(key, textUnmarshaler)
	switch {
	case !isSimple && (b.use.writes() && !writesText || b.use.reads() && !readsText):
		b.mistake(where, "JSON cannot hold a map key of type %s; use a string, an integer, or a type with MarshalText and UnmarshalText", key)
	case writesText && !readsText && b.use.reads():
		b.mistake(where, "the map key %s has MarshalText but no UnmarshalText", key)
	case readsText && !writesText && b.use != Publish && b.use != Receive:
		n.roundTrip = true
		if !isString {
			b.mistake(where, "the map key %s has UnmarshalText but no MarshalText with a value receiver", key)
		}
	case writesText && b.use.writes():
		b.checkPromotion(key, where, textMarshaler)
	case readsText && b.use.reads():
		b.checkPromotion(key, where, textUnmarshaler)
	}
}
