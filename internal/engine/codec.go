package engine

import (
	"encoding/json"
	"fmt"
	"reflect"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/lossless"
	"github.com/settle/settle/internal/engine/shape"
)

// An unmarshaler reads stored JSON. Unlike the decoder of bodies it is lenient,
// since history must stay readable when a field is added or dropped.
type unmarshaler func(data []byte, into any) error

func unmarshalerFor(t reflect.Type) unmarshaler {
	unmarshal := json.Unmarshal
	if body.Reaches(t, func(part reflect.Type) bool { return part.Kind() == reflect.Interface }) {
		unmarshal = lossless.Unmarshal
	}
	if !body.HoldsTime(t) {
		return unmarshal
	}
	return func(data []byte, into any) error { return withFixedZones(unmarshal, data, into) }
}

// unmarshalAny works for every type, but is slower than what unmarshalerFor picks.
func unmarshalAny(data []byte, into any) error { return withFixedZones(lossless.Unmarshal, data, into) }

func withFixedZones(unmarshal unmarshaler, data []byte, into any) error {
	if err := unmarshal(data, into); err != nil {
		return err
	}
	body.FixZones(into)
	return nil
}

// decode returns a pointer to the command that a body holds, in its own form or an upcaster's.
// With an error it returns as much as it could decode.
func (c *command) decode(data []byte) (value any, err error) {
	defer catch(&err, errors.CodePanic)
	value = reflect.New(c.Type).Interface()
	err = c.schema.Decode(data, value)
	for i := 1; err != nil && i < len(c.schemas); i++ {
		if old := reflect.New(c.schemas[i].Type).Interface(); c.schemas[i].Decode(data, old) == nil {
			return c.upcast(i, old), nil
		}
	}
	return value, err
}

// check is decode followed by the command's own Validate method, if it has one.
func (c *command) check(aggregate, name string, data []byte) (any, error) {
	value, err := c.decode(data)
	if err != nil {
		if cause, ok := errors.AsType[*body.Error](err); ok && errors.CodeOf(err) == errors.CodeInvalid {
			err = newerr.HandlerAt(errors.StageSchema, errors.CodeInvalid, &Unknown{Name: CommandKey(aggregate, name), Err: cause})
		}
		return nil, err
	}
	return value, validate(value)
}

func validate(command any) error {
	v, ok := command.(interface{ Validate() error })
	if !ok {
		return nil
	}
	err := v.Validate()
	if err == nil {
		return nil
	}
	// Validate sees only the body, so a retry would give the same error.
	err = readable(err)
	if errors.IsRetryable(err) {
		return newerr.Handler(errors.CodeInvalid, err)
	}
	return err
}

// Check runs the checks of a command's name and body, as [Registry.Decide] does.
func (r *Registry) Check(aggregate, command string, data []byte) (err error) {
	defer catch(&err, errors.CodePanic)
	c := r.command(aggregate, command)
	if c == nil {
		return r.unknownCommand(aggregate, command)
	}
	_, err = c.check(aggregate, command, data)
	return err
}

// A Twin points to what decoding an event would give, which spares doing so. It is nil
// unless the event is new and of a plain type, which no applier or read model can change.
type Twin any

// read is decode for an event that may have a twin.
func (a *aggregate) read(record *event.Record, twin Twin) (*eventType, any, error) {
	if twin == nil {
		return a.decode(record)
	}
	return a.event(record.Type), twin, nil
}

// TwinAt returns the twin of the ith of some events. Those that have none at all need no list.
func TwinAt(twins []Twin, i int) Twin {
	if twins == nil {
		return nil
	}
	return twins[i]
}

// decode returns a pointer to a stored event, in its current version.
func (a *aggregate) decode(record *event.Record) (*eventType, any, error) {
	e, version := a.event(record.Type), max(record.SchemaVersion, 1)
	if e == nil || version > len(e.forms) {
		return nil, nil, &Unknown{Name: eventKey(a.Name, record.Type, version)}
	}
	form := &e.forms[version-1]
	value := reflect.New(form.goType).Interface()
	if err := form.unmarshal(record.Data, value); err != nil {
		return nil, nil, &Undecodable{shape.EventOf(record), fmt.Errorf("decode as %s: %w", form.goType, readable(err))}
	}
	for _, up := range e.Upcasters[version-1:] {
		value = up.Convert(value)
	}
	return e, value, nil
}

// DecodeEvent returns a stored event's current name, and its value after any
// upcasting, as the type that was registered. Any failure is unreadable_history.
func (r *Registry) DecodeEvent(record event.Record) (name string, value any, err error) {
	defer func() {
		if err != nil {
			op := fmt.Sprintf("read event %d of %s", record.Version, label(record.Stream))
			err = newerr.Repository(errors.CodeUnreadableHistory, op, err)
		}
	}()
	defer catch(&err, errors.CodePanic)
	a := r.aggregates[record.Stream.Aggregate]
	if a == nil {
		return "", nil, unknownAggregate(record.Stream.Aggregate)
	}
	e, value, err := a.decode(&record)
	if err != nil {
		return "", nil, err
	}
	return e.Name, reflect.ValueOf(value).Elem().Interface(), nil
}

// EncodeEvent returns the Stream, Type, SchemaVersion and Data that an event has
// when stored.
func (r *Registry) EncodeEvent(id event.StreamID, value any) (event.Record, error) {
	record, _, err := r.encodeEvent(id, value)
	return record, err
}

func (r *Registry) encodeEvent(id event.StreamID, value any) (none event.Record, twin Twin, _ error) {
	a := r.aggregates[id.Aggregate]
	if a == nil {
		return none, nil, newerr.Repository(errors.CodeEncoding, "", unknownAggregate(id.Aggregate))
	}
	e := a.eventOf[reflect.TypeOf(value)]
	if e == nil || isNilPointer(value) {
		cause := fmt.Errorf("%T is nil or not an event of %s; declare events with handlers.On", value, a.Name)
		return none, nil, newerr.Repository(errors.CodeEncoding, "", cause)
	}
	if len(e.Downcasts) == 0 {
		twin = e.plan.Twin(value)
	}
	if twin != nil {
		value = twin
	}
	data, err := a.encode(e, value)
	if err != nil {
		return none, nil, newerr.Repository(errors.CodeEncoding, "encode the event "+e.Name, readable(err))
	}
	if len(data) > r.MaxEventBytes {
		return none, nil, tooLarge("the event %s is %d bytes, and the limit is %d", e.Name, len(data), r.MaxEventBytes)
	}
	return event.Record{Stream: id, Type: e.Name, SchemaVersion: e.writes, Data: data}, twin, nil
}

// encode returns an event's data in the version that this build writes. It refuses a
// downcast that loses something, since the handler's event would not be the one applied.
func (a *aggregate) encode(e *eventType, value any) (_ []byte, err error) {
	if len(e.Downcasts) == 0 {
		return e.plan.Encode(value)
	}
	defer catch(&err, errors.CodePanic)
	emitted := addressable(reflect.Indirect(reflect.ValueOf(value))).Addr().Interface()
	want, err := lossless.Marshal(emitted)
	if err != nil {
		return nil, err
	}
	data, err := e.plan.Encode(e.Downcasts[0].Convert(emitted))
	if err != nil {
		return nil, err
	}
	_, back, err := a.decode(&event.Record{Type: e.Name, SchemaVersion: e.writes, Data: data})
	if err != nil {
		return nil, err
	}
	if got, _ := lossless.Marshal(back); !body.Equal(want, got) && !equal(reflect.ValueOf(emitted).Elem(), reflect.ValueOf(back).Elem()) {
		return nil, fmt.Errorf("version %d cannot hold it: %s changes when it is downcast and upcast again", e.writes, firstDifference(emitted, back))
	}
	return data, nil
}

func tooLarge(format string, args ...any) error {
	return newerr.HandlerAt(errors.StageExecution, errors.CodeTooLarge, fmt.Errorf(format, args...))
}
