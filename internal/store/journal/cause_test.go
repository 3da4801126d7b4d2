package journal

import (
	"strings"
	"testing"
)

func TestPattern(t *testing.T) {
	t.Parallel()
	for message, want := range map[string]string{
		`account "b\"ob" does not exist`:                                `account "…" does not exist`,
		`insufficient funds: balance is 0, amount is 1000.`:             `insufficient funds: balance is N, amount is N.`,
		`field "items[12].qty" must be an integer, not -10.5`:           `field "items[N].qty" must be an integer, not N`,
		`byte 14: expected a key, found "}"`:                            `byte N: expected a key, found "}"`,
		`byte 0: invalid UTF-8 (0xff)`:                                  `byte N: invalid UTF-8 (…)`,
		`order 0b6f1c1e-5d0a-4c3b-9a55-7f3f0c2d9e11 is at 10.0.0.7:443`: `order … is at …:N`,
		`must be one of USD, EUR, not "cut sho…`:                        `must be one of USD, EUR, not "…"`,
		`... "\`:                        `... "…"`,
		"a" + strings.Repeat("é", 1000): "a" + strings.Repeat("é", maxPatternBytes/2-1),
	} {
		if got := Pattern(message); got != want {
			t.Errorf("Pattern(%q) = %q, want %q", message, got, want)
		}
	}
}
