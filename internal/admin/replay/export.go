package replay

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
)

// Export writes the selected decisions as a [Bundle], in JSON Lines. It runs
// none of the application's code, so it also takes history that this build
// cannot read. After an error, what it wrote is not a bundle.
func Export(ctx context.Context, w io.Writer, source Source, selection Selection) (Contents, error) {
	if err := selection.Validate(); err != nil {
		return Contents{}, err
	}
	within, err := source.measure(ctx, selection)
	if err != nil {
		return Contents{}, err
	}
	buffer := bufio.NewWriter(w)
	x := &exporter{source: source, written: map[event.StreamID]int64{}, out: json.NewEncoder(&boundedWriter{buffer, MaxBundleBytes})}
	x.out.SetEscapeHTML(false) // lookups keep the bytes that the digest covers
	if err := x.out.Encode(line{Format: bundleFormat}); err != nil {
		return x.contents, err
	}
	err = source.decisions(ctx, selection, within, func(page []journal.Entry) error { return x.page(ctx, page) })
	if err != nil {
		return x.contents, err
	}
	if err := x.out.Encode(line{End: &x.contents}); err != nil {
		return x.contents, err
	}
	return x.contents, buffer.Flush()
}

type exporter struct {
	source   Source
	out      *json.Encoder
	written  map[event.StreamID]int64 // each stream's last version written; MaxBundleBytes bounds the map too
	contents Contents
}

// page writes the events that the entries need, stream by stream, and then the entries.
func (x *exporter) page(ctx context.Context, entries []journal.Entry) error {
	var ranges []eventsql.Range
	index := map[event.StreamID]int{}
	for i := range entries {
		if !runnable(&entries[i]) {
			continue
		}
		for _, r := range entries[i].Reads() {
			at, known := index[r.Stream]
			if !known {
				at, index[r.Stream] = len(ranges), len(ranges)
				ranges = append(ranges, eventsql.Range{Stream: r.Stream, After: x.written[r.Stream]})
			}
			ranges[at].Through = max(ranges[at].Through, r.Version+int64(r.Appended))
		}
	}
	for _, s := range ranges {
		if err := eachEvents(ctx, x.source, s, x.events); err != nil {
			return err
		}
	}
	for i := range entries {
		x.contents.Decisions++
		if err := x.out.Encode(line{Decision: &entries[i]}); err != nil {
			return err
		}
	}
	return nil
}

func (x *exporter) events(page []event.Record) error {
	for i := range page {
		x.written[page[i].Stream] = page[i].Version
		x.contents.Events++
		if err := x.out.Encode(line{Event: new(eventOf(&page[i]))}); err != nil {
			return err
		}
	}
	return nil
}

type boundedWriter struct {
	w    io.Writer
	room int
}

func (b *boundedWriter) Write(p []byte) (int, error) {
	b.room -= len(p)
	if b.room < 0 {
		return 0, fmt.Errorf("the bundle would be over the limit of %d bytes: select fewer commands", MaxBundleBytes)
	}
	return b.w.Write(p)
}
