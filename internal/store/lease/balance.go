package lease

import (
	"cmp"
	"slices"

	"github.com/google/uuid"
)

// A slot is a lease's row as a heartbeat saw it.
type slot struct {
	id      int32
	number  int
	epoch   int64
	revoked int64     // the terms below this epoch were ended by a change of the slots
	owner   uuid.UUID // zero if it was given up
	expired bool      // its owner has stopped renewing
}

func (s slot) vacant() bool { return s.owner == uuid.Nil || s.expired }

// fairShare returns how many slots me should own. Takers are the members that
// are answering and want work. Slots of any other live member are left out
// until it gives them up or expires.
//
// Every member computes the same shares from the same rows. The remainder goes
// to those who own most, so a balanced set of leases never moves.
func fairShare(me uuid.UUID, takers []uuid.UUID, slots []slot) int {
	owned := make(map[uuid.UUID]int, len(takers))
	toShare := 0
	for _, s := range slots {
		switch {
		case s.vacant():
			toShare++
		case slices.Contains(takers, s.owner):
			toShare++
			owned[s.owner]++
		}
	}
	ranked := slices.SortedFunc(slices.Values(takers), func(a, b uuid.UUID) int {
		return cmp.Or(cmp.Compare(owned[b], owned[a]), slices.Compare(a[:], b[:]))
	})
	rank := slices.Index(ranked, me)
	switch {
	case rank < 0:
		return 0
	case rank < toShare%len(ranked):
		return toShare/len(ranked) + 1
	default:
		return toShare / len(ranked)
	}
}
