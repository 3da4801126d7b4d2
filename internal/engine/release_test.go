package engine_test

import (
	"encoding/json"
	"math/big"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/test/must"
)

// A decimal keeps its scale, as those of the usual libraries do, and its JSON does not.
type decimal struct {
	units *big.Int
	scale int64
}

func (d decimal) rat() *big.Rat {
	return new(big.Rat).SetFrac(d.units, new(big.Int).Exp(big.NewInt(10), big.NewInt(d.scale), nil))
}

func (d decimal) Equal(other decimal) bool { return d.rat().Cmp(other.rat()) == 0 }

// MarshalText drops any fraction, which lets a test make a decimal that JSON loses.
func (d decimal) MarshalText() ([]byte, error) { return []byte(d.rat().FloatString(0)), nil }

func (d *decimal) UnmarshalText(text []byte) error {
	*d = decimal{units: new(big.Int)}
	return d.units.UnmarshalText(text)
}

// An entity is equal to any other with its id.
type entity struct {
	ID     int
	hidden int
}

func (e entity) Equal(other entity) bool { return e.ID == other.ID }

func snapshotOf[T any](value T) error {
	type state struct{ Value T }
	a := handlers.NewAggregate[state]("box")
	handlers.On(a, "set", func(s *state, _ struct{}) { s.Value = value })
	r := must.Get(engine.NewRegistry(a))
	_, err := r.Snapshot(must.Get(r.Fold(r.Empty(boxID), record(1, "set", `{}`))))
	return err
}

func TestASnapshotHonoursEqualWhereThatLosesNothing(t *testing.T) {
	eleven := decimal{big.NewInt(110), 1} // 10 + 0.5 + 0.5
	require.NoError(t, snapshotOf(eleven))
	require.NoError(t, snapshotOf(&eleven))
	require.NoError(t, snapshotOf(map[string][]decimal{"shared": {eleven, eleven}}))

	require.ErrorContains(t, snapshotOf(decimal{big.NewInt(105), 1}), "the field Value")
	require.ErrorContains(t, snapshotOf(entity{1, 2}), "the field Value")
	require.ErrorContains(t, snapshotOf(time.Unix(0, 0).In(time.FixedZone("named", 3600))), "the field Value")
}

func TestOnlyAStateVersionKeepsSnapshotsAcrossBuilds(t *testing.T) {
	shapeOf := func(build string, versions ...int) string {
		a := handlers.NewAggregate[box]("box")
		for _, version := range versions {
			a.StateVersion(version)
		}
		r := must.Get(engine.NewRegistry(a))
		r.Build = func() string { return build }
		return r.Shape("box")
	}
	require.NotEqual(t, shapeOf("old"), shapeOf("new"))
	require.Equal(t, shapeOf("old", 0), shapeOf("new", 0))
	require.NotEqual(t, shapeOf("old", 1), shapeOf("old", 2))
}

func TestADowncastThatLosesSomethingFailsTheCommand(t *testing.T) {
	type euros struct{ Euros int }
	type cents struct{ Cents int }
	a := handlers.NewAggregate[box]("box")
	paid := handlers.On[box, cents](a, "paid", nil)
	handlers.Upcast(paid, 1, func(e euros) cents { return cents{100 * e.Euros} })
	handlers.Downcast(paid, 1, func(c cents) euros { return euros{c.Cents / 100} })
	r := must.Get(engine.NewRegistry(a))

	stored := must.Get(r.EncodeEvent(boxID, cents{200}))
	require.Equal(t, 1, stored.SchemaVersion)
	require.JSONEq(t, `{"Euros":2}`, string(stored.Data))
	_, err := r.EncodeEvent(boxID, cents{250})
	require.Equal(t, errors.CodeEncoding, errors.CodeOf(err))
	require.ErrorContains(t, err, "the field Cents")
}

func readStored[C any](body string) (string, error) {
	a := handlers.NewAggregate[box]("box")
	handlers.Handle(a, "do", func(*handlers.Context, box, C) (handlers.Events, error) { return nil, nil })
	stored, err := must.Get(engine.NewRegistry(a)).ReadStored("box", "do", []byte(body))
	return string(must.Get(json.Marshal(stored.Value))), err
}

func TestAStoredCommandSurvivesADroppedOrAnAddedField(t *testing.T) {
	type plain struct{ A, B int }
	type preset struct {
		A int
		B int `default:"7"`
	}
	type bounded struct {
		A int
		B int `min:"1"`
	}
	require.JSONEq(t, `{"A":1,"B":2}`, must.Get(readStored[plain](`{"A":1,"B":2,"C":[{}]}`)))
	require.JSONEq(t, `{"A":1,"B":0}`, must.Get(readStored[plain](`{"A":1}`)))
	require.JSONEq(t, `{"A":1,"B":7}`, must.Get(readStored[preset](`{"A":1}`)))

	_, err := readStored[bounded](`{"A":1}`)
	require.ErrorContains(t, err, "is required")
	_, err = readStored[plain](`{"A":1,"C":2}`)
	require.ErrorContains(t, err, `"C"`, "a rename")
	_, err = readStored[plain](`{"A":1,"B":"2"}`)
	require.ErrorContains(t, err, `"B"`, "another type")
}

func releaseOf[E any]() *shape.Release {
	a := handlers.NewAggregate[box]("box")
	handlers.On[box, E](a, "put", nil)
	return must.Get(engine.NewRegistry(a)).Release()
}

// refusedFields lists the fields for which a build whose event is a New may not read a stored Old.
func refusedFields[Old, New any]() (fields []string) {
	writer := releaseOf[Old]().Readers[0]
	h := shape.History{Stored: []shape.Stored{{Event: writer.Event, Shape: writer.Shape}}}
	for _, p := range h.Judge(releaseOf[New](), func(event.Record) error { return nil }) {
		fields = append(fields, p.Field)
	}
	return fields
}

func TestWhichChangesOfAnEventAreRefused(t *testing.T) {
	type (
		a    = struct{ A int32 }
		b    = struct{ B int32 }
		both = struct{ A, B int32 }
	)
	require.Empty(t, refusedFields[a, both](), "added")
	require.Empty(t, refusedFields[both, a](), "dropped")
	require.Empty(t, refusedFields[a, struct{ A int64 }](), "wider")
	require.Empty(t, refusedFields[a, struct{ A *int32 }](), "optional")

	require.Equal(t, []string{"A"}, refusedFields[a, b](), "renamed")
	require.Equal(t, []string{"A"}, refusedFields[a, struct{ A int16 }](), "narrower")
	require.Equal(t, []string{"A"}, refusedFields[a, struct{ A decimal }](), "a type that decodes itself")
	require.Equal(t, []string{"A"}, refusedFields[a, struct{ In a }](), "moved inwards")
	require.Equal(t, []string{"In.*.*.A"}, refusedFields[struct{ In map[string][]a }, struct{ In map[string][]b }](), "renamed, deep down")
}

func TestAChangeIsMeantForOneVersion(t *testing.T) {
	type old struct{ A int }
	type next struct{ B int }
	a := handlers.NewAggregate[box]("box")
	put := handlers.On[box, next](a, "put", nil).Dropped(1, "note").Retyped(2, "B")
	handlers.Upcast(put, 1, func(o old) next { return next{o.A} })
	readers := must.Get(engine.NewRegistry(a)).Release().Readers
	require.Equal(t, [][]string{{"note"}, nil, nil, {"B"}}, [][]string{readers[0].Dropped, readers[0].Retyped, readers[1].Dropped, readers[1].Retyped})
}
