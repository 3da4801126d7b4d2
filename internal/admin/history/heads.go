package history

import (
	"cmp"
	"context"
	"hash/maphash"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
)

// A head is where an aggregate stands after the rows so far.
type head struct {
	version int64
	stored  int64 // the version that PostgreSQL has
	live    bool  // the last event that PostgreSQL has was not imported
	erased  bool  // an erasure has added that event

	state   *engine.State // at version; nil until a new event needs it
	unknown bool          // a row is bad or missing, so there can be no state
}

// headBytes is about what a remembered head takes, beside its state.
const headBytes = 256

// heads remembers the aggregates that were used last, in two generations.
type heads struct {
	recent, older map[event.StreamID]head
	bytes, limit  int // of recent

	// dropped has a bit set for each aggregate that has been forgotten. Aggregates share bits.
	dropped []uint64
	seed    maphash.Seed
}

const droppedBits = 64 << 20

func newHeads(cacheBytes int) *heads {
	return &heads{recent: map[event.StreamID]head{}, limit: cmp.Or(cacheBytes, defaultCacheBytes) / 2, seed: maphash.MakeSeed()}
}

func (h head) weight() int {
	if h.state == nil {
		return headBytes
	}
	return headBytes + h.state.Weight()
}

// take removes a head, for the caller to put back.
func (c *heads) take(stream event.StreamID) (head, bool) {
	if h, found := c.recent[stream]; found {
		delete(c.recent, stream)
		c.bytes -= h.weight()
		return h, true
	}
	h, found := c.older[stream]
	delete(c.older, stream)
	return h, found
}

func (c *heads) put(stream event.StreamID, h head) {
	if c.bytes > c.limit {
		for old := range c.older {
			c.drop(old)
		}
		c.older, c.recent, c.bytes = c.recent, map[event.StreamID]head{}, 0
	}
	c.recent[stream] = h
	c.bytes += h.weight()
}

func (c *heads) drop(stream event.StreamID) {
	if c.dropped == nil {
		c.dropped = make([]uint64, droppedBits/64)
	}
	bit := maphash.Comparable(c.seed, stream) % droppedBits
	c.dropped[bit/64] |= 1 << (bit % 64)
}

func (c *heads) mayHaveDropped(stream event.StreamID) bool {
	bit := maphash.Comparable(c.seed, stream) % droppedBits
	return c.dropped != nil && c.dropped[bit/64]&(1<<(bit%64)) != 0
}

// readHeads gives each group its head, from memory or else from PostgreSQL.
func (r *run) readHeads(ctx context.Context, groups []*group) error {
	var unread []*group
	for _, g := range groups {
		var found bool
		g.head, found = r.heads.take(g.stream)
		if !found {
			unread = append(unread, g)
			g.dropped = !r.writing && r.heads.mayHaveDropped(g.stream)
		}
	}
	if len(unread) == 0 {
		return nil
	}
	var (
		i int
		h head
	)
	b := postgres.NewPinnedBatch()
	b.Queue(r.Schema.SQL(`
		SELECT want.i, last.version, last.imported_at IS NULL, last.type = $2::text FROM unnest($1::text[]) WITH ORDINALITY AS want (stream, i)
		CROSS JOIN LATERAL (SELECT version, type, imported_at FROM settle.events WHERE stream = want.stream ORDER BY version DESC LIMIT 1) last`),
		postgres.Column(unread, func(g **group) string { return (*g).stream.String() }), event.ErasedType,
	).Query(postgres.ForEach([]any{&i, &h.stored, &h.live, &h.erased}, func() error {
		h.version = h.stored
		unread[i-1].head = h
		return nil
	}))
	return postgres.Classify("read the aggregates' versions", r.Pool.SendBatch(ctx, b).Close())
}
