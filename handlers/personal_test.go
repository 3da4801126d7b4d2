package handlers_test

import (
	"encoding/json"
	"errors"
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
)

// personalRegistry has an aggregate "person" whose one command and one event are both a T.
func personalRegistry[T any](adjust ...func(*handlers.EventType)) (*engine.Registry, error) {
	a := handlers.NewAggregate[struct{}]("person")
	e := handlers.On[struct{}, T](a, "met", nil)
	for _, change := range adjust {
		change(e)
	}
	handlers.Create(a, "meet", func(_ *handlers.Context, _ struct{}, c T) (handlers.Events, error) { return handlers.Events{c}, nil })
	return engine.NewRegistry(a)
}

func personalMistake[T any](adjust ...func(*handlers.EventType)) error {
	_, err := personalRegistry[T](adjust...)
	return err
}

// strictEmail refuses its own zero value.
type strictEmail string

func (e *strictEmail) UnmarshalText(text []byte) error {
	if !strings.Contains(string(text), "@") {
		return errors.New("no address")
	}
	*e = strictEmail(text)
	return nil
}

type sealedName struct {
	First string `personal:"true"`
}

func (n sealedName) MarshalJSON() ([]byte, error)     { return json.Marshal(n.First) }
func (n *sealedName) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &n.First) }

func TestATagThatWouldNotBlankIsAWiringMistake(t *testing.T) {
	t.Parallel()
	type (
		Named     struct{ Name string }
		untagged  struct{ Names []Named }
		nameIsTag struct {
			Name string `personal:"true"`
		}
	)
	for want, err := range map[string]error{
		`personnal is misspelt`: personalMistake[struct {
			A string `json:"a" personnal:"true"`
		}](),
		`Personal is misspelt`: personalMistake[struct {
			A []struct {
				B string `Personal:"true"`
			}
		}](),
		`personal:"yes" must be "true"`: personalMistake[struct {
			A string `personal:"yes"`
		}](),
		`names the field Who`: personalMistake[struct {
			A string `personal:"person:Who"`
		}](),
		`personal to "people", and there is no such aggregate`: personalMistake[struct {
			ID string
			A  string `personal:"people:ID"`
		}](),
		`that field cannot be personal`: personalMistake[struct {
			ID string `personal:"true"`
			A  string `personal:"person:ID"`
		}](),
		`must be a string or an integer`: personalMistake[struct {
			ID []string
			A  string `personal:"person:ID"`
		}](),
		`a zero handlers_test.strictEmail does not survive JSON`: personalMistake[struct {
			A map[string]strictEmail `personal:"true"`
		}](),
		`inside a type that decodes itself`: personalMistake[struct{ A sealedName }](),
		`the embedded struct Named is personal`: personalMistake[struct {
			Named `personal:"true"`
		}](),
		`version 1: the upcaster fills a personal field from handlers_test.untagged.Names.Name`: personalMistake[nameIsTag](func(e *handlers.EventType) {
			handlers.Upcast(e, 1, func(old untagged) nameIsTag { return nameIsTag{"Dr " + old.Names[0].Name} })
		}),
	} {
		require.ErrorContains(t, err, want)
	}
	require.NoError(t, personalMistake[nameIsTag](func(e *handlers.EventType) {
		handlers.Upcast(e, 1, func(untagged) nameIsTag { return nameIsTag{"unknown"} })
	}))
}

type relative struct {
	ID   int        `json:"id"`
	Name string     `json:"name" personal:"person:ID"`
	Kin  []relative `json:"kin,omitempty"`
}

type profile struct {
	Cents   int64                              `json:"cents"`
	Name    *string                            `json:"name" personal:"true" min:"30"`
	Aliases []string                           `json:"aliases" personal:"true"`
	Country string                             `json:"country" personal:"true" max:"2"`
	Gender  string                             `json:"gender" personal:"true" enum:"f,m,x"`
	Born    time.Time                          `json:"born" personal:"true"`
	Height  int                                `json:"height" personal:"true" min:"1"`
	Phone   int64                              `json:"phone,string" personal:"true"`
	Photo   []byte                             `json:"photo" personal:"true"`
	Device  uuid.UUID                          `json:"device" personal:"true"`
	IP      netip.Addr                         `json:"ip" personal:"true"`
	Extra   any                                `json:"extra" personal:"true"`
	Homes   map[string]struct{ Street string } `json:"homes" personal:"true"`
	Scores  map[int]bool                       `json:"scores" personal:"true"`
	Family  map[string]relative                `json:"family"`
}

// numberPlaceholders makes each placeholder a letter, in the order of their first use.
func numberPlaceholders(data []byte) string {
	letters := map[string]string{}
	return regexp.MustCompile(`erased-[0-9a-f]{16}|~[0-9a-f]`).ReplaceAllStringFunc(string(data), func(p string) string {
		if letters[p] == "" {
			letters[p] = string(rune('A' + len(letters)))
		}
		return letters[p]
	})
}

func TestEveryKindOfFieldIsBlankedAndStillReads(t *testing.T) {
	t.Parallel()
	registry, id := must.Get(personalRegistry[profile]()), event.StreamID{Aggregate: "person", ID: "7"}
	person := must.Get(registry.Person(id, []byte("salt")))
	original := []byte(`{"cents":9007199254740993,"NAME":"Ann","aliases":["Nan","\u0041nn",""],"country":"NL","gender":"f","born":"1990-01-02T00:00:00Z",
		"height":170,"phone":"555","photo":"QW5u","device":"3f2504e0-4f89-41d3-9a0c-0305e82c3301","ip":"192.0.2.1","extra":{"a":["Ann"]},
		"homes":{"Ann":{"Street":"Elm"}},"scores":{"1":true},"family":{"son":{"id":8,"name":"Bo","kin":[{"id":7,"name":"Ann"}]}}}`)
	record := event.Record{Stream: id, Type: "met", Data: original}
	record.Data = must.Get(person.Event(&record))
	require.Equal(t, `{"cents":9007199254740993,"NAME":"A","aliases":["B","A",""],"country":"C","gender":"D","born":"0001-01-01T00:00:00Z",`+
		`"height":0,"phone":"0","photo":"","device":"00000000-0000-0000-0000-000000000000","ip":"","extra":null,`+
		`"homes":{"A":{"Street":"E"}},"scores":{},"family":{"son":{"id":8,"name":"Bo","kin":[{"id":7,"name":"A"}]}}}`, numberPlaceholders(record.Data))

	_, _, err := registry.DecodeEvent(record)
	require.NoError(t, err)
	require.Error(t, registry.Check("person", "meet", record.Data))
	require.True(t, must.Get(registry.ReadStored("person", "meet", record.Data)).Blanked)
	require.True(t, registry.SameButPersonal("person", "meet", record.Data, original))
	again := must.Get(must.Get(registry.Person(id, []byte("other salt"))).Event(&record))
	require.Equal(t, string(record.Data), string(again))

	// In someone else's event, only what names the person goes.
	other := must.Get(person.Event(&event.Record{Stream: event.StreamID{Aggregate: "person", ID: "8"}, Type: "met", Data: original}))
	require.Equal(t, 1, strings.Count(string(other), "erased-"))
	require.Equal(t, "A, not Annual or B.", numberPlaceholders([]byte(person.Text("Ann, not Annual or Nan."))))
}
