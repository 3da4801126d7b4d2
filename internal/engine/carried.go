package engine

import (
	"slices"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/wire"
)

// CarriedHeaders is the Part that lets handlers see more headers, and passes
// those on to the events and messages that follow from a command.
type CarriedHeaders []string

func (h CarriedHeaders) addTo(w *wiring) {
	for _, name := range h {
		if err := wire.CheckCarriedName(name); err != nil {
			w.check("carried headers", err)
			continue
		}
		Headers{name}.addTo(w)
		if canonical, _ := w.registry.headerName(name); !slices.Contains(w.registry.carried, canonical) {
			w.registry.carried = append(w.registry.carried, canonical)
		}
	}
}

// carry copies the carried headers that have a value.
func (r *Registry) carry(to map[string]string, valueOf func(name string) string) {
	for _, name := range r.carried {
		if value := valueOf(name); value != "" {
			to[name] = value
		}
	}
}

// eventHeaders returns what a command with these headers gives its events, or an
// invalid error if they could not be published.
func (r *Registry) eventHeaders(headers map[string]string) (event.Headers, error) {
	if len(r.carried) == 0 {
		return event.Headers{}, nil
	}
	values := make(map[string]string, len(r.carried))
	r.carry(values, func(name string) string { return headers[name] })
	return event.NewHeaders(values)
}
