package engine

import (
	"context"
	"reflect"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine/body"
)

// A StoredEnv is an [Env] that can tell a command which Settle has checked before from a producer's.
type StoredEnv interface {
	// Stored reports whether the command is one that a handler sent, or that has
	// reached a handler before. Decide asks only about a body that no longer fits.
	Stored(ctx context.Context, in Input) (bool, error)
}

// A StoredCommand is a body that an earlier build checked, as this build reads it.
type StoredCommand struct {
	Value   any      // a pointer to the command
	Upcast  bool     // the body was read as an earlier form
	Dropped []string // the fields of the body that the command no longer has
	Blanked bool     // an erasure has blanked it, so its Validate method does not apply
}

// ReadStored is [Registry.Check] for a command that Settle has checked before.
func (r *Registry) ReadStored(aggregate, name string, data []byte) (_ StoredCommand, err error) {
	defer catch(&err, errors.CodePanic)
	c := r.command(aggregate, name)
	if c == nil {
		return StoredCommand{}, r.unknownCommand(aggregate, name)
	}
	value, err := c.check(aggregate, name, data)
	if stored := c.readLeniently(data, err); stored.Value != nil {
		return stored, stored.validate()
	}
	if misfits(err) {
		return StoredCommand{}, err
	}
	return StoredCommand{Value: value}, err
}

// readLeniently reads a body that has failed [command.check] with err as a stored one. The result has no Value if that does not help.
func (c *command) readLeniently(data []byte, err error) StoredCommand {
	if err == nil {
		return StoredCommand{}
	}
	if stored := c.decodeStored(data); misfits(err) || stored.Blanked {
		return stored
	}
	return StoredCommand{}
}

func (s StoredCommand) validate() error {
	if s.Blanked {
		return nil
	}
	return validate(s.Value)
}

// misfits reports whether an error of [command.check] says that the body does not fit the schema.
func misfits(err error) bool {
	_, is := errors.AsType[*Unknown](err)
	return is
}

// decodeStored reads a body as the nearest of the command's types. The result has no Value if none is near.
func (c *command) decodeStored(data []byte) (nearest StoredCommand) {
	var least body.Drift
	for i, schema := range c.schemas {
		value := reflect.New(schema.Type).Interface()
		drift, err := schema.DecodeStored(data, value)
		if err == nil && (nearest.Value == nil || drift.Size() < least.Size()) {
			nearest, least = StoredCommand{c.upcast(i, value), i > 0, drift.Dropped, drift.Blanked()}, drift
		}
	}
	return nearest
}

// upcast turns a value of c.schemas[i] into the command.
func (c *command) upcast(i int, value any) any {
	if i == 0 {
		return value
	}
	return c.Upcasters[i-1].Convert(value)
}

// readBody returns the command that the input holds.
func (run *Run) readBody(c *command) (any, error) {
	in := &run.in
	value, err := c.check(in.Stream.Aggregate, in.Command, in.Body)
	stored := c.readLeniently(in.Body, err)
	if stored.Value == nil {
		return value, err
	}
	if env, ok := run.env.(StoredEnv); ok && !in.Stored {
		in.Stored, run.envErr = env.Stored(run.ctx, *in)
	}
	if !in.Stored {
		return nil, err
	}
	return stored.Value, stored.validate()
}
