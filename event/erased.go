package event

// ErasedType is the type of the event [Erased], in every aggregate.
const ErasedType = "settle-erased"

// Erased is the event that Settle adds to each aggregate in which it has blanked
// a person's data. It changes no state. Reactions and read models may handle it.
type Erased struct {
	Subject  StreamID `json:"subject"`  // the person's own aggregate
	Versions []int64  `json:"versions"` // the events of this aggregate that were blanked
}
