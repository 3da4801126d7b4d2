package engine

import (
	"bytes"
	"fmt"
	"reflect"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
)

// ConvertEvent checks an event from elsewhere as strictly as a command's body, and
// rewrites it as this build would have stored it. A SchemaVersion of 0 means the newest.
func (r *Registry) ConvertEvent(record *event.Record) (err error) {
	defer catch(&err, errors.CodePanic)
	if err := record.Stream.Validate(); err != nil {
		return err
	}
	a := r.aggregates[record.Stream.Aggregate]
	if a == nil {
		return fmt.Errorf("there is no aggregate %q%s", record.Stream.Aggregate, nearest(record.Stream.Aggregate, r.aggregates))
	}
	e, version := a.events[record.Type], record.SchemaVersion
	switch {
	case e == nil:
		return fmt.Errorf("%s has no event %.80q%s", a.Name, record.Type, nearest(record.Type, a.events))
	case version < 0 || version > len(e.forms):
		return fmt.Errorf("the event %s has no schema version %d: its newest is %d", e.Name, version, len(e.forms))
	case version == 0:
		version = len(e.forms)
	}
	form := &e.forms[version-1]
	value := reflect.New(form.goType).Interface()
	if err := form.schema.Decode(record.Data, value); err != nil {
		return fmt.Errorf("the data does not fit the event %s: %w", e.Name, err)
	}
	for _, up := range e.Upcasters[version-1:] {
		value = up.Convert(value)
	}
	stored, err := r.EncodeEvent(record.Stream, value)
	if err == nil {
		record.Type, record.SchemaVersion, record.Data = stored.Type, stored.SchemaVersion, stored.Data
	}
	return err
}

// SameEvent reports whether a stored event, of any build, says what one that this build has encoded does.
func (r *Registry) SameEvent(stored, encoded event.Record) bool {
	same := func(e event.Record) bool {
		return e.Type == encoded.Type && e.SchemaVersion == encoded.SchemaVersion && bytes.Equal(e.Data, encoded.Data)
	}
	if same(stored) {
		return true
	}
	_, value, err := r.DecodeEvent(stored)
	if err == nil {
		stored, err = r.EncodeEvent(stored.Stream, value)
	}
	return err == nil && same(stored)
}
