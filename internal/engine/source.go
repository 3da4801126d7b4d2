package engine

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

// A SourceDef turns another stream's messages into commands. Each message reaches it
// as a command to an aggregate that has its name, and no state.
type SourceDef struct {
	Name, Stream, Filter string
	FromBeginning        bool
	Translate            func(run *Run, m SourceMessage) error
}

// A SourceMessage is what a command to a source holds.
type SourceMessage struct {
	Subject  string
	Body     []byte
	Sequence uint64
	Time     time.Time
}

// Sources lists the sources in the order of their declaration.
func (r *Registry) Sources() []*SourceDef { return r.sources }

// Source returns the source that an aggregate's name stands for, or nil.
func (r *Registry) Source(aggregate string) *SourceDef {
	if i := slices.IndexFunc(r.sources, func(s *SourceDef) bool { return s.Name == aggregate }); i >= 0 {
		return r.sources[i]
	}
	return nil
}

func (def *SourceDef) addTo(w *wiring) { w.sources = append(w.sources, new(*def)) }

// addSource runs once every other name is known.
func (w *wiring) addSource(s *SourceDef) {
	r, where := w.registry, fmt.Sprintf("source %q", s.Name)
	w.check(where, wire.CheckName("the name", s.Name))
	if r.aggregates[s.Name] != nil || r.Subscriber(s.Name) != nil || r.IsEventHandler(s.Name) || r.Source(s.Name) != nil {
		w.mistake("%s: an aggregate, a read model, a reaction or another source has that name", where)
	}
	if wire.CheckID("", s.Stream) != nil || !isWord(s.Stream) || strings.ContainsAny(s.Stream, `.*>/\`) {
		w.mistake("%s: %q is not the name of a stream", where, s.Stream)
	}
	if s.Filter != "" && !isFilter(s.Filter) {
		w.mistake("%s: the filter %q must be words joined by dots, where * stands for one word and a last > for the rest", where, s.Filter)
	}
	if s.Translate == nil {
		w.mistake("%s: the function is nil", where)
	}
	r.sources = append(r.sources, s)
}

func isWord(s string) bool { return s != "" && isText(s) && !strings.ContainsFunc(s, unicode.IsSpace) }

func isFilter(filter string) bool {
	tokens := strings.Split(filter, ".")
	return len(filter) <= maxTopicBytes && !slices.Contains(tokens[:len(tokens)-1], ">") &&
		!slices.ContainsFunc(tokens, func(token string) bool { return !isWord(token) })
}

// addSourceToCatalog uses a key that the view settle.declared_sources reads.
func (r *Registry) addSourceToCatalog(s *SourceDef, catalog map[string]string) {
	declaration, _ := json.Marshal(wire.SourceDeclaration{Stream: s.Stream, Filter: s.Filter, FromBeginning: s.FromBeginning, Headers: r.headers}) // strings always encode
	catalog["source "+s.Name] = string(declaration)
	catalog[CommandKey(s.Name, wire.SourceCommand)] = "1"
}

// translate is [Registry.Decide] for a command to a source.
func (r *Registry) translate(ctx context.Context, s *SourceDef, in Input) Decision {
	run := &Run{ctx: ctx, registry: r, in: in}
	if err := run.translate(s); err != nil {
		return Decision{Err: readable(err)}
	}
	return Decision{Messages: run.out.messages}
}

func (run *Run) translate(s *SourceDef) (err error) {
	defer catch(&err, errors.CodePanic)
	m := SourceMessage{Body: bytes.Clone(run.in.Body)}
	m.Subject, m.Sequence, m.Time = wire.Origin(run.in.Headers)
	err = s.Translate(run, m)
	if run.out.mistake != nil {
		return run.out.mistake
	}
	return err
}

// SourceHeader is [Run.Header] for a source, which sees some more.
func (run *Run) SourceHeader(name string) string {
	if i := slices.IndexFunc(wire.SourceHeaders, func(known string) bool { return strings.EqualFold(known, name) }); i >= 0 {
		return run.in.Headers[wire.SourceHeaders[i]]
	}
	return run.Header(name)
}
