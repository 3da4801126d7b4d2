package lossless

import (
	"encoding/json"
	"flag"
	"log/slog"
	"reflect"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// TestMain fixes the seed. -rapid.seed=0 picks a random one.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	m.Run()
}

type (
	currency string
	money    struct {
		Amount   int64 `json:"amount,string"`
		Currency currency
	}
	paid struct {
		Price money  `json:"price,omitzero"`
		Note  string `json:"note,omitempty"`
		Tries uint8
		Final bool
	}
)

func twinOf[T any](t require.TestingT, value T) any {
	plan, err := For(reflect.TypeFor[T](), Store)
	require.NoError(t, err)
	return plan.Twin(value)
}

func TestATwinEqualsWhatItsJSONGives(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		value := rapid.Make[paid]().Draw(t, "value")
		data, err := Encode(value, Store)
		require.NoError(t, err)
		var back paid
		require.NoError(t, json.Unmarshal(data, &back))
		require.Equal(t, &back, twinOf(t, value))
	})
}

func TestATwinSharesNoMemory(t *testing.T) {
	long := strings.Repeat("x", 1000)
	value := &paid{Price: money{Currency: currency(long[:3])}}
	plan, _ := For(reflect.TypeFor[paid](), Store)
	twin := plan.Twin(value).(*paid)
	require.NotSame(t, value, twin)
	require.NotSame(t, unsafe.StringData(long), unsafe.StringData(string(twin.Price.Currency)))
}

func TestATypeThatJSONMayChangeHasNoTwin(t *testing.T) {
	type of[T any] struct{ Field T }
	type withCache struct {
		Cache int `json:"-"`
	}
	for name, twin := range map[string]any{
		"a field that is left out": twinOf(t, of[withCache]{}),
		"a marshaler":              twinOf(t, of[slog.Level]{}),
		"a time":                   twinOf(t, of[time.Time]{}),
		"a number as text":         twinOf(t, of[json.Number]{}),
		"a float":                  twinOf(t, of[float64]{}),
		"a slice":                  twinOf(t, of[[]int]{}),
		"a pointer":                twinOf(t, of[*int]{}),
		"an interface":             twinOf(t, of[any]{}),
	} {
		require.Nil(t, twin, name)
	}
}
