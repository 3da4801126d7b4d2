package replay

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
)

// MaxBundleBytes limits a bundle, which is replayed from memory.
const MaxBundleBytes = 128 << 20

// bundleFormat is raised when older builds could not read a bundle rightly.
const bundleFormat = 1

// A line of a bundle has one field set. The first gives the format, and the last
// the counts, which show whether the file is whole.
type line struct {
	Format   int            `json:"settle_replay_bundle,omitempty"`
	Event    *Event         `json:"event,omitempty"`
	Decision *journal.Entry `json:"decision,omitempty"`
	End      *Contents      `json:"end,omitempty"`
}

// Contents count what a bundle holds.
type Contents struct {
	Decisions int `json:"decisions"`
	Events    int `json:"events"`
}

// A Bundle is the [Source] that needs no server: decisions, and the events of
// every stream that they read, from its start.
type Bundle struct {
	entries []journal.Entry
	streams map[event.StreamID][]event.Record
}

// ReadBundle reads what [Export] wrote, also after an editor has changed its
// indentation, its line endings or its Unicode encoding.
func ReadBundle(r io.Reader) (*Bundle, error) {
	text := &io.LimitedReader{R: transform.NewReader(r, unicode.BOMOverride(transform.Nop)), N: MaxBundleBytes + 1}
	b, err := decodeBundle(json.NewDecoder(text))
	if text.N <= 0 {
		return nil, fmt.Errorf("the bundle is over the limit of %d bytes", MaxBundleBytes)
	}
	return b, err
}

func decodeBundle(decoder *json.Decoder) (*Bundle, error) {
	var first line
	switch err := decoder.Decode(&first); {
	case err != nil:
		return nil, fmt.Errorf("not a replay bundle: %w", err)
	case first.Format == 0:
		return nil, errors.New("not a replay bundle: write one with replay --export")
	case first.Format != bundleFormat:
		return nil, fmt.Errorf("the bundle has format %d, and this build reads format %d", first.Format, bundleFormat)
	}
	b := &Bundle{streams: map[event.StreamID][]event.Record{}}
	var have Contents
	for number := 2; ; number++ {
		var l line
		err := decoder.Decode(&l)
		switch {
		case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
			return nil, fmt.Errorf("the bundle is cut short at record %d", number)
		case err != nil:
		case l.Event != nil:
			have.Events++
			err = b.addEvent(l.Event)
		case l.Decision != nil:
			have.Decisions++
			err = b.addDecision(l.Decision)
		case l.End == nil:
			err = errors.New("it is neither an event nor a decision")
		case *l.End != have:
			err = fmt.Errorf("it counts %d decisions and %d events, and the file has %d and %d", l.End.Decisions, l.End.Events, have.Decisions, have.Events)
		case decoder.More():
			err = errors.New("text follows the end; keep each bundle in a file of its own")
		default:
			slices.SortStableFunc(b.entries, func(x, y journal.Entry) int { return cmp.Compare(x.Seq, y.Seq) })
			return b, nil
		}
		if err != nil {
			return nil, fmt.Errorf("record %d of the bundle: %w", number, err)
		}
	}
}

func (b *Bundle) addEvent(e *Event) error {
	have := b.streams[e.Stream]
	if e.Version < 1 || len(have) > 0 && e.Version <= have[len(have)-1].Version {
		return fmt.Errorf("event %d of %q is out of order", e.Version, e.Stream)
	}
	if e.Data == nil {
		return fmt.Errorf("event %d of %q has no data", e.Version, e.Stream)
	}
	e.Data = compact(e.Data)
	b.streams[e.Stream] = append(have, e.Record())
	return nil
}

func (b *Bundle) addDecision(e *journal.Entry) error {
	const maxVersion = 1 << 62
	for _, r := range e.Reads() {
		if r.Version < 0 || r.Version > maxVersion || r.Appended < 0 || int64(r.Appended) >= maxVersion {
			return fmt.Errorf("the version of %q is out of range", r.Stream)
		}
	}
	for i := range e.Lookups {
		e.Lookups[i].Value = compact(e.Lookups[i].Value) // the digest covers this form
	}
	e.Time = e.Time.UTC()
	b.entries = append(b.entries, *e)
	return nil
}

func compact(value json.RawMessage) json.RawMessage {
	var out bytes.Buffer
	if json.Compact(&out, value) != nil {
		return value
	}
	return out.Bytes()
}

func (b *Bundle) measure(_ context.Context, s Selection) (e extent, _ error) {
	for i := range b.entries {
		if s.matches(&b.entries[i]) {
			e.count++
		}
	}
	return e, nil
}

func (b *Bundle) decisions(_ context.Context, s Selection, _ extent, use func([]journal.Entry) error) error {
	for page := range slices.Chunk(b.entries, pageDecisions) {
		if err := use(slices.DeleteFunc(slices.Clone(page), func(e journal.Entry) bool { return !s.matches(&e) })); err != nil {
			return err
		}
	}
	return nil
}

func (b *Bundle) events(_ context.Context, ranges []eventsql.Range) (found [][]event.Record, truncated bool, _ error) {
	for _, s := range ranges {
		all := b.streams[s.Stream]
		start, _ := slices.BinarySearchFunc(all, s.After+1, func(e event.Record, version int64) int { return cmp.Compare(e.Version, version) })
		found = append(found, following(all[start:], s.After, s.Through))
	}
	return found, false, nil
}
