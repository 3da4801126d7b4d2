package body_test

import (
	"encoding/json"
	"math/big"
	"net/netip"
	"testing"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/test/must"
)

// money reads a number or a string, and writes a string with four places.
type money struct{ value big.Rat }

func (m *money) MarshalJSON() ([]byte, error) { return json.Marshal(m.value.FloatString(4)) }

func (m *money) UnmarshalJSON(data []byte) error {
	var n json.Number
	if err := json.Unmarshal(data, &n); err != nil {
		return err
	}
	return m.value.UnmarshalText([]byte(n))
}

type touchy struct{}

func (*touchy) UnmarshalText([]byte) error { panic("not what it expected") }

func TestSchemaDescribesIDsAndDecimals(t *testing.T) {
	type command struct {
		ID      uuid.UUID
		Parent  uuid.NullUUID
		Price   money `default:"1.5"`
		Tip     *money
		Rate    pgtype.Numeric
		Huge    big.Int
		Raw     json.RawMessage
		Any     any
		Address netip.Addr
		Touchy  touchy
	}
	const decimal = `"type":"string","format":"decimal","pattern":"^-?[0-9]+(\\.[0-9]+)?([eE][-+]?[0-9]+)?$"`
	var got struct{ Properties map[string]json.RawMessage }
	if err := json.Unmarshal(must.Get(body.For[command]()).JSONSchema(), &got); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"ID":     `{"type":"string","format":"uuid"}`,
		"Parent": `{"anyOf":[{"type":"string","format":"uuid"},{"type":"null"}]}`,
		"Price":  `{` + decimal + `,"default":"1.5"}`,
		"Tip":    `{"anyOf":[{` + decimal + `},{"type":"null"}]}`,
		"Rate":   `{"anyOf":[{"type":"number","format":"decimal"},{"type":"null"}]}`,
		"Huge":   `{"type":"integer"}`,
		"Raw":    `{}`, "Any": `{}`, "Address": `{"type":"string"}`, "Touchy": `{"type":"string"}`,
	} {
		if string(got.Properties[name]) != want {
			t.Errorf("%s: got %s, want %s", name, got.Properties[name], want)
		}
	}
}

// Replicas of two builds compare fingerprints, so a better description must not change one.
func TestFingerprintIgnoresDescriptionsOfOpaqueTypes(t *testing.T) {
	described := must.Get(body.For[struct {
		A uuid.UUID
		B *money
	}]())
	plain := must.Get(body.For[struct {
		A string
		B *json.RawMessage
	}]())
	if described.Fingerprint() != plain.Fingerprint() {
		t.Error("the fingerprints differ")
	}
}
