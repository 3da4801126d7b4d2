package engine

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"reflect"
	"runtime"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/executable"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine/lossless"
)

// Shape fingerprints an aggregate's state type, and its declared version or else this
// build. A snapshot is good only for the shape that it was taken in. It is empty
// if the aggregate is unknown.
func (r *Registry) Shape(aggregate string) string {
	if a := r.aggregates[aggregate]; a != nil {
		return a.shape()
	}
	return ""
}

// Snapshot encodes a state. It returns an encoding error unless
// [Registry.Restore] would give back exactly the same state.
func (r *Registry) Snapshot(s *State) (data []byte, err error) {
	defer catch(&err, errors.CodeEncoding)
	data, err = s.JSON()
	if err != nil {
		return nil, err
	}
	back, err := r.Restore(s.Stream, s.Version, data)
	if err != nil {
		return nil, err
	}
	var cause error
	switch {
	case !equal(reflect.ValueOf(s.value).Elem(), reflect.ValueOf(back.value).Elem()):
		cause = lostPart(firstDifference(s.value, back.value))
	case checkOverlap(s.value) != nil, sharesMemory(s.value):
		cause = snapshotLoss("it refers to one value from two places, which JSON would make two values")
	default:
		return data, nil
	}
	return nil, newerr.Repository(errors.CodeEncoding, "take a snapshot of "+label(s.Stream), cause)
}

// A snapshotLoss says what a snapshot would lose. It quotes no value.
type snapshotLoss string //nolint:errname // As in "the snapshot's loss".

func (l snapshotLoss) Error() string { return string(l) }

func lostPart(part string) snapshotLoss {
	return snapshotLoss(part + " does not survive a round trip through JSON")
}

// WhyNoSnapshot explains an error of [Registry.Snapshot] in words that quote
// none of the state's values, and so may be logged.
func WhyNoSnapshot(s *State, err error) string {
	if loss, ok := errors.AsType[snapshotLoss](err); ok {
		return string(loss)
	}
	if state := reflect.ValueOf(s.value).Elem(); state.Kind() == reflect.Struct {
		for i := range state.NumField() {
			field := state.Type().Field(i)
			if field.IsExported() && field.Tag.Get("json") != "-" && roundTrip(state.Field(i)) != nil {
				return string(lostPart("the field " + field.Name))
			}
		}
	}
	return string(lostPart("the state"))
}

// roundTrip encodes an addressable value, and decodes it into a new one.
func roundTrip(v reflect.Value) (err error) {
	defer catch(&err, errors.CodeEncoding)
	data, err := lossless.Marshal(v.Addr().Interface())
	if err != nil {
		return err
	}
	return unmarshalAny(data, reflect.New(v.Type()).Interface())
}

// Restore decodes a snapshot into a committed state.
func (r *Registry) Restore(id event.StreamID, version int64, data []byte) (_ *State, err error) {
	defer catch(&err, errors.CodeEncoding)
	a := r.aggregates[id.Aggregate]
	if a == nil {
		return nil, newerr.Repository(errors.CodeUnreadableHistory, "restore "+label(id), unknownAggregate(id.Aggregate))
	}
	value := reflect.New(a.Type).Interface()
	if err := unmarshalAny(data, value); err != nil {
		return nil, newerr.Repository(errors.CodeEncoding, "restore "+label(id), readable(err))
	}
	return &State{Stream: id, Version: version, aggregate: a, value: value}, nil
}

// firstDifference names the first top-level field in which two states differ.
func firstDifference(a, b any) string {
	x, y := reflect.ValueOf(a).Elem(), reflect.ValueOf(b).Elem()
	if x.Kind() == reflect.Struct {
		for i := range x.NumField() {
			if !equal(exposed(x.Field(i)), exposed(y.Field(i))) {
				return "the field " + x.Type().Field(i).Name
			}
		}
	}
	return "the state"
}

// snapshotShape does not rely on the build's id, which a user may give to two programs.
// The id and the appliers' names only tell apart the applications that one program can run.
func (a *aggregate) snapshotShape(build string) string {
	hash := sha256.New()
	if a.StateVersion != nil {
		_, _ = fmt.Fprintf(hash, "v%d ", *a.StateVersion)
	} else {
		_, _ = fmt.Fprintln(hash, executable.Digest(), build)
		for _, e := range a.Events {
			_, _ = fmt.Fprintln(hash, e.Name, runtime.FuncForPC(e.Applier).Name())
		}
	}
	writeShape(hash, a.Type, map[reflect.Type]int{})
	return hex.EncodeToString(hash.Sum(nil)[:8])
}

func writeShape(w io.Writer, t reflect.Type, seen map[reflect.Type]int) {
	write := func(parts ...any) { _, _ = fmt.Fprintln(w, parts...) }
	if n, ok := seen[t]; ok {
		write("again", n)
		return
	}
	seen[t] = len(seen)
	write(t.Kind(), t.String())
	if isImmutable(t) {
		return // its insides may change with the version of Go
	}
	switch t.Kind() {
	case reflect.Struct:
		for f := range t.Fields() {
			write(f.Name, f.Anonymous, f.Tag.Get("json"))
			writeShape(w, f.Type, seen)
		}
		write("end")
	case reflect.Map:
		writeShape(w, t.Key(), seen)
		writeShape(w, t.Elem(), seen)
	case reflect.Pointer, reflect.Slice, reflect.Array:
		writeShape(w, t.Elem(), seen)
	default:
	}
}
