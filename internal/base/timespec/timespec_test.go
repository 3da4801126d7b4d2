package timespec

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestForms(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nine := time.Date(2030, 1, 31, 9, 0, 0, 0, time.UTC)
		for text, want := range map[string]time.Time{
			"90m":                       time.Now().Add(-90 * time.Minute),
			"7d":                        time.Now().Add(-168 * time.Hour),
			"2030-01-31":                nine.Add(-9 * time.Hour),
			"2030-01-31T09:00:00":       nine,
			"2030-01-31 09:00:00":       nine,
			"2030-01-31T10:00:00+01:00": nine,
		} {
			var m Instant
			require.NoError(t, m.UnmarshalText([]byte(text)))
			require.WithinDuration(t, want, m.At, 0, text)
		}
	})
}

func TestRefusals(t *testing.T) {
	for _, text := range []string{"", "7", "-1h", "-1d", "1.5d", "36501d", "yesterday", "01/02/2030", "0001-01-01"} {
		require.ErrorContains(t, new(Instant).UnmarshalText([]byte(text)), "expected an age", text)
	}
}

func TestAges(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90d": 90 * day, "36h": 36 * time.Hour, "0": 0,
		"": -1, "d": -1, "7": -1, "-1d": -1, "-5h": -1, "1.5d": -1, "1y": -1, "65535d": -1, "99999999d": -1,
	} {
		var age Age
		if err := age.UnmarshalText([]byte(text)); (err != nil) != (want < 0) || err == nil && time.Duration(age) != want {
			t.Errorf("%q gave %s, %v", text, time.Duration(age), err)
		}
	}
}
