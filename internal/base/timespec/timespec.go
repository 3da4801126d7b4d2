// Package timespec reads the ages and times that operators write, so that every
// flag, query and request takes the same forms.
package timespec

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

const (
	day    = 24 * time.Hour
	maxAge = 36_500 * day
)

// An Age is a duration of up to 100 years, which may be written in days, as in "90d".
type Age time.Duration

// UnmarshalText implements [encoding.TextUnmarshaler].
func (a *Age) UnmarshalText(text []byte) error {
	age, err := time.ParseDuration(string(text))
	if number, inDays := strings.CutSuffix(string(text), "d"); inDays {
		var days uint64
		days, err = strconv.ParseUint(number, 10, 16)
		age = time.Duration(days) * day
	}
	if err != nil || age < 0 || age > maxAge {
		return fmt.Errorf("expected an age of up to 100 years, in whole days (90d) or hours (36h), not %.40q", text)
	}
	*a = Age(age)
	return nil
}

// An Instant is a time, written as itself or as how long ago it was. A date or a
// time with no zone is in UTC. The zero value stands for none.
type Instant struct{ At time.Time }

// UnmarshalText implements [encoding.TextUnmarshaler]. It refuses the zero time,
// which would turn a filter off.
func (m *Instant) UnmarshalText(text []byte) error {
	var age Age
	if age.UnmarshalText(text) == nil {
		m.At = time.Now().Add(-time.Duration(age)).UTC()
		return nil
	}
	for _, layout := range []string{time.RFC3339, time.DateOnly, "2006-01-02T15:04:05", time.DateTime} {
		if at, err := time.Parse(layout, string(text)); err == nil && !at.IsZero() {
			m.At = at
			return nil
		}
	}
	return fmt.Errorf("expected an age such as 90m or 7d, a date such as 2030-01-31, or a time such as 2030-01-31T09:00:00Z, not %.40q", text)
}
