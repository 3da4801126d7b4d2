package event

import (
	"time"

	"github.com/google/uuid"
)

// Of is a stored event whose data has been decoded as an E, after any upcasting.
// It is what read models and reactions are given.
type Of[E any] struct {
	_ [0]func()

	Data E

	Aggregate   string // the kind, such as "account"
	AggregateID string
	Version     int64 // its place among that aggregate's events: 1, 2, 3…
	ID          uuid.UUID
	Time        time.Time
	Metadata
}
