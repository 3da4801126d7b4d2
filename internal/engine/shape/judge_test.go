package shape_test

import (
	"encoding/json"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/shape"
	"github.com/settle/settle/internal/test/must"
)

var paid = shape.Event{Aggregate: "account", Type: "paid", Version: 1}

// A build has one event, whose type also serves as that of its one command.
type build struct {
	schema *body.Schema
	reader shape.Reader
}

func of[E any]() build {
	schema := must.Get(body.For[E]())
	return build{schema, shape.Reader{Event: paid, Shape: shape.Of(schema)}}
}

func (b build) dropped(fields ...string) build { b.reader.Dropped = fields; return b }
func (b build) retyped(fields ...string) build { b.reader.Retyped = fields; return b }

func (b build) release() *shape.Release {
	return &shape.Release{Readers: []shape.Reader{b.reader}, Commands: map[string]shape.Command{"account.pay": {Forms: []*shape.Shape{b.reader.Shape}}}}
}

// A step is something that has happened to a database.
type step func(*database)

type database struct {
	shape.History
	now     time.Time
	samples []event.Record
}

// ran starts a build, which stores the events.
func ran(b build, events ...string) step {
	return func(db *database) {
		release := *b.release()
		release.StartedAt = db.now
		if i := slices.IndexFunc(db.Releases, func(r shape.Release) bool { return reflect.DeepEqual(r.Readers, release.Readers) }); i >= 0 {
			release = db.Releases[i]
			db.Releases = slices.Delete(db.Releases, i, i+1)
		}
		db.Releases = slices.Insert(db.Releases, 0, release)
		for _, data := range events {
			db.store(b.reader.Shape, db.now.Add(time.Minute), data)
		}
	}
}

// found has a build infer the shape of an event that has none.
func found(b build, data string) step {
	return func(db *database) { db.store(shape.Infer(b.schema, []byte(data)), time.Unix(0, 0), data) }
}

func (db *database) store(s *shape.Shape, since time.Time, data string) {
	db.Stored = append(db.Stored, shape.Stored{Event: paid, Shape: s, Since: since})
	db.samples = append(db.samples, event.Record{Data: []byte(data)})
}

func after(steps []step) shape.History {
	db := &database{now: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)}
	for _, step := range steps {
		step(db)
		db.now = db.now.Add(time.Hour)
	}
	db.Samples = func(shape.Event) []event.Record { return db.samples }
	return db.History
}

// checked and counted decode themselves, as a type does that sets a default.
type (
	checked struct{ Amount int64 }
	counted struct{ Cents int64 }
)

func (c *checked) UnmarshalJSON(data []byte) error {
	type plain checked
	return json.Unmarshal(data, (*plain)(c))
}

func (c *counted) UnmarshalJSON(data []byte) error {
	type plain counted
	return json.Unmarshal(data, (*plain)(c))
}

// A coded encodes itself too.
type coded[T any] struct{ Value T }

func (c coded[T]) MarshalJSON() ([]byte, error)     { return json.Marshal(c.Value) }
func (c *coded[T]) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &c.Value) }

type currency string

func (c *currency) UnmarshalText(text []byte) error {
	if *c = currency(text); *c != "EUR" {
		return errors.New("no such currency")
	}
	return nil
}

type (
	amount  struct{ Amount int64 }
	cents   struct{ Cents int64 }
	both    struct{ Amount, Cents int64 }
	withFee struct{ Amount, Fee int64 }
	noted   struct{ Note string }
	memoed  struct {
		Memo string `json:",omitempty"`
	}
	noteAndMemo struct {
		Note string
		Memo string `json:",omitempty"`
	}
)

func TestWhichBuildsAreRefused(t *testing.T) {
	first := ran(of[amount](), `{"Amount":100}`)
	type (
		euros struct{ Amount float64 }
		mixed struct {
			Amount float64
			Cents  int64
		}
		flagged struct {
			Amount int64
			Urgent bool
		}
		feeCents struct{ Amount, FeeCents int64 }
		priced   struct{ In currency }
	)
	for name, c := range map[string]struct {
		past    []step
		next    build
		refused []string // the fields
	}{
		"a field is added":   {[]step{first}, of[both](), nil},
		"a field is dropped": {[]step{ran(of[both](), `{"Amount":1,"Cents":2}`)}, of[cents](), nil},
		"a field is renamed": {[]step{first}, of[cents](), []string{"Amount"}},

		"added, then another dropped":            {[]step{first, ran(of[both](), `{"Amount":7,"Cents":25}`)}, of[cents](), nil},
		"added and not yet filled, then dropped": {[]step{first, ran(of[flagged](), `{"Amount":7,"Urgent":false}`)}, of[struct{ Urgent bool }](), nil},
		"added, then an unused one dropped":      {[]step{ran(of[amount](), `{"Amount":0}`), ran(of[both](), `{"Amount":0,"Cents":25}`)}, of[cents](), nil},
		"dropped, then another added":            {[]step{ran(of[withFee](), `{"Amount":1,"Fee":2}`), first}, of[both](), nil},

		"renamed by writing both":     {[]step{first, ran(of[both](), `{"Amount":7,"Cents":700}`)}, of[cents](), []string{"Amount"}},
		"renamed by deprecation":      {[]step{first, ran(of[both](), `{"Amount":0,"Cents":25}`)}, of[cents](), []string{"Amount"}},
		"deprecated for another type": {[]step{ran(of[euros](), `{"Amount":1.5}`), ran(of[mixed](), `{"Amount":0,"Cents":25}`)}, of[cents](), []string{"Amount"}},
		"renamed by reading both":     {[]step{ran(of[euros](), `{"Amount":1.5}`), ran(of[mixed](), `{"Amount":2,"Cents":0}`)}, of[cents](), []string{"Amount"}},
		"written twice, once rounded": {
			[]step{first, ran(of[both](), `{"Amount":7,"Cents":700}`, `{"Amount":7,"Cents":749}`, `{"Amount":8,"Cents":800}`)}, of[cents](), []string{"Amount"},
		},
		"written twice, with a sign": {[]step{first, ran(of[both](), `{"Amount":7,"Cents":-700}`)}, of[cents](), []string{"Amount"}},

		"a drop is meant":                 {[]step{first}, of[cents]().dropped("amount"), nil},
		"a new type is meant":             {[]step{first}, of[euros]().retyped("amount"), nil},
		"a new type excuses no rename":    {[]step{first, ran(of[euros]().retyped("amount"))}, of[cents]().retyped("amount"), []string{"Amount"}},
		"a drop excuses no new type":      {[]step{first}, of[euros]().dropped("amount"), []string{"Amount"}},
		"a new type that cannot be meant": {[]step{first}, of[struct{ Amount string }]().retyped("amount"), []string{""}},

		"rolled back":               {[]step{first, ran(of[withFee](), `{"Amount":1,"Fee":2}`)}, of[amount](), nil},
		"renamed after a rollback":  {[]step{first, ran(of[withFee](), `{"Amount":1,"Fee":2}`), first}, of[feeCents](), []string{"Fee"}},
		"renamed after a hotfix":    {[]step{first, ran(of[withFee](), `{"Amount":1,"Fee":2}`), ran(of[amount]().dropped("other"))}, of[feeCents](), []string{"Fee"}},
		"restored after a rollback": {[]step{first, ran(of[withFee](), `{"Amount":1,"Fee":2}`), first}, of[withFee](), nil},

		"a struct begins to decode itself":        {[]step{first}, of[checked](), nil},
		"renamed in a struct that decodes itself": {[]step{ran(of[checked](), `{"Amount":1}`)}, of[counted](), []string{"Amount"}},
		"the same, from the events alone":         {[]step{found(of[counted](), `{"Amount":1}`)}, of[counted](), []string{"Amount"}},
		"renamed in one that encodes itself":      {[]step{ran(of[coded[amount]](), `{"Amount":1}`)}, of[coded[cents]](), []string{"Value.Amount"}},
		"one that encodes itself is inferred":     {[]step{found(of[struct{ In coded[int] }](), `{"In":1,"Old":2}`)}, of[struct{ In coded[int] }](), nil},

		"a map has other keys":      {[]step{ran(of[struct{ By map[string]int }](), `{"By":{}}`)}, of[struct{ By map[int]int }](), []string{"By"}},
		"a type has become strict":  {[]step{ran(of[priced](), `{"In":"EUR"}`, `{"In":"DEM"}`)}, of[priced](), []string{""}},
		"dropped beside an omitted": {[]step{found(of[noteAndMemo](), `{"Note":"x"}`), ran(of[noteAndMemo]())}, of[memoed](), nil},
		"renamed to an omitted":     {[]step{found(of[noted](), `{"Note":"x"}`), ran(of[noted]()), ran(of[noteAndMemo]())}, of[memoed](), []string{"Note"}},
		"added by the first build":  {[]step{found(of[both](), `{"Amount":1}`), ran(of[both]())}, of[cents](), []string{"Amount"}},
	} {
		t.Run(name, func(t *testing.T) {
			var refused []string
			decode := func(r event.Record) error { return json.Unmarshal(r.Data, reflect.New(c.next.schema.Type).Interface()) }
			for _, p := range after(c.past).Judge(c.next.release(), decode) {
				refused = append(refused, p.Field)
			}
			require.Equal(t, c.refused, refused)
		})
	}
}

func TestWhichStoredCommandsWouldBeMisread(t *testing.T) {
	type (
		urgent        struct{ Urgent *bool }
		noteAndUrgent struct {
			Note   string
			Urgent *bool
		}
	)
	for name, c := range map[string]struct {
		past    []step
		next    build
		body    string
		misread bool
	}{
		"renamed to an optional field": {[]step{ran(of[noted]())}, of[memoed](), `{"Note":"x"}`, true},
		"with no release on record":    {nil, of[memoed](), `{"Note":"x"}`, true},
		"over two releases":            {[]step{ran(of[noted]()), ran(of[noteAndMemo]())}, of[memoed](), `{"Note":"x"}`, true},
		"with no value to lose":        {[]step{ran(of[noted]())}, of[memoed](), `{"Note":""}`, false},
		"dropped beside an optional":   {[]step{ran(of[noteAndMemo]())}, of[memoed](), `{"Note":"x"}`, false},
		"added, then another dropped":  {[]step{ran(of[noted]()), ran(of[noteAndUrgent]())}, of[urgent](), `{"Note":"x"}`, false},
		"dropped, then another added":  {[]step{ran(of[noted]()), ran(of[struct{}]())}, of[memoed](), `{"Note":"x"}`, false},
	} {
		t.Run(name, func(t *testing.T) {
			data := []byte(c.body)
			err := after(c.past).CheckCommand(c.next.release(), "account.pay", shape.Infer(c.next.schema, data), data)
			require.Equal(t, c.misread, err != nil, "%v", err)
		})
	}
}
