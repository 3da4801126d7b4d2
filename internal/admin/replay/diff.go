package replay

import (
	"bytes"
	"encoding/json"
	"maps"
	"math/big"
	"slices"
	"strconv"
	"strings"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine/lossless"
)

const (
	// maxFields limits the field deltas that one result lists.
	maxFields = 100

	// Numbers past these limits are compared as text, since arithmetic on them
	// could take any amount of time.
	maxNumberBytes = 1000
	maxExponent    = 1000
)

// A differ walks two JSON values. Numbers never pass through a float.
type differ struct {
	rules rules
	delta *Delta

	stream event.StreamID // of the item being compared
	index  int

	mismatch, tolerated bool
}

// absent stands for a key or an element that one side lacks. Nil is JSON's null.
type absent struct{}

func (d *differ) note(tolerated bool) {
	d.tolerated, d.mismatch = d.tolerated || tolerated, d.mismatch || !tolerated
}

func (d *differ) documents(at path, a, b json.RawMessage) {
	if !bytes.Equal(a, b) {
		d.values(at, parse(a), parse(b))
	}
}

// parse takes what it cannot read as one string.
func parse(data []byte) (value any) {
	if lossless.Unmarshal(data, &value) != nil {
		return string(data)
	}
	return value
}

func (d *differ) values(at path, a, b any) {
	within := false
	switch a := a.(type) {
	case map[string]any:
		if b, ok := b.(map[string]any); ok {
			d.objects(at, a, b)
			return
		}
	case []any:
		if b, ok := b.([]any); ok {
			for i := range max(len(a), len(b)) {
				d.values(append(at, i), element(a, i), element(b, i))
			}
			return
		}
	case json.Number:
		if b, ok := b.(json.Number); ok {
			gap := distance(a, b)
			if a == b || gap != nil && gap.Sign() == 0 {
				return
			}
			within = gap != nil && gap.Cmp(d.rules.tolerance) <= 0
		}
	default:
		if a == b {
			return
		}
	}
	d.field(at, a, b, within || d.rules.ignores(at))
}

func (d *differ) objects(at path, a, b map[string]any) {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(keys)
	for _, key := range slices.Compact(keys) {
		d.values(append(at, key), member(a, key), member(b, key))
	}
}

func element(array []any, i int) any {
	if i < len(array) {
		return array[i]
	}
	return absent{}
}

func member(object map[string]any, key string) any {
	if value, ok := object[key]; ok {
		return value
	}
	return absent{}
}

func (d *differ) field(at path, a, b any, tolerated bool) {
	d.note(tolerated)
	if fields := d.delta.Fields; len(fields) == maxFields {
		// Tolerated differences must not crowd out the ones that count.
		d.delta.FieldsOmitted++
		spare := slices.IndexFunc(fields, func(f FieldDelta) bool { return f.Tolerated })
		if tolerated || spare < 0 {
			return
		}
		d.delta.Fields = slices.Delete(fields, spare, spare+1)
	}
	d.delta.Fields = append(d.delta.Fields, FieldDelta{
		Path: at.String(), Stream: d.stream, Index: d.index, Original: render(a), Replayed: render(b), Tolerated: tolerated,
	})
}

func render(value any) json.RawMessage {
	if value == (absent{}) {
		return nil
	}
	data, _ := lossless.Marshal(value) // it was decoded from JSON
	return data
}

// distance returns |a - b|, or nil if either is past the limits.
func distance(a, b json.Number) *big.Rat {
	x, y := exact(a), exact(b)
	if x == nil || y == nil {
		return nil
	}
	return x.Abs(x.Sub(x, y))
}

// exact returns nil for a number that is past the limits.
func exact(n json.Number) *big.Rat {
	text := string(n)
	if i := strings.IndexAny(text, "eE"); i >= 0 {
		if exponent, err := strconv.Atoi(text[i+1:]); err != nil || exponent > maxExponent || exponent < -maxExponent {
			return nil
		}
	}
	if len(text) > maxNumberBytes {
		return nil
	}
	value, _ := new(big.Rat).SetString(text)
	return value
}
