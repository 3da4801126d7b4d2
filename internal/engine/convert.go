package engine

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/wire"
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
	record.Headers, err = r.convertHeaders(record.Headers)
	if err != nil {
		return err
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

// convertHeaders spells an event's headers as the application does, which must carry each.
func (r *Registry) convertHeaders(given event.Headers) (event.Headers, error) {
	headers := map[string]string{}
	for name, value := range given.Map() {
		canonical, _ := r.headerName(name)
		if !slices.Contains(r.carried, canonical) {
			return given, fmt.Errorf("events do not keep the header %.80q; name it in handlers.CarryHeaders", name)
		}
		headers[canonical] = value
	}
	return r.eventHeaders(headers)
}

// ClaimKeyOf checks a claim from elsewhere, and returns what is stored of it.
func ClaimKeyOf(scope, key string) (ClaimKey, error) {
	if key == "" || len(key) > maxClaimKeyBytes {
		return ClaimKey{}, fmt.Errorf("the key of a claim must be 1 to %d bytes", maxClaimKeyBytes)
	}
	return claimKey(scope, key), wire.CheckID("the scope of a claim", scope)
}

// SameEvent reports whether a stored event, of any build, says what one that this build has encoded does.
// The fields of forgotten people do not count.
func (r *Registry) SameEvent(stored, encoded event.Record, forgotten func(event.StreamID) bool) bool {
	same := func(e event.Record) bool {
		return e.Type == encoded.Type && e.SchemaVersion == encoded.SchemaVersion &&
			(bytes.Equal(e.Data, encoded.Data) || bytes.Equal(r.BlankEvent(&e, forgotten, nil), r.BlankEvent(&encoded, forgotten, nil)))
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
