package settle

import (
	"context"
	"fmt"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/postgres"
)

// Read returns an aggregate's state, which is yours to change, and its version. It
// reads PostgreSQL, so on any replica it shows every command that has had its verdict.
//
// The error's code is not_found if the aggregate has no events, and unavailable
// unless the service is running.
func Read[S any](ctx context.Context, s *Service, aggregate *handlers.Aggregate[S], id string) (state S, version int64, err error) {
	registry, stream := s.process.Registry, event.StreamID{Aggregate: aggregate.Name(), ID: id}
	if _, declared := registry.Empty(stream).Value().(*S); !declared {
		return state, 0, fmt.Errorf("settle: the app has no aggregate %q whose state is a %T", stream.Aggregate, state)
	}
	if err := stream.Validate(); err != nil {
		return state, 0, err
	}
	h, err := s.running()
	if err != nil {
		return state, 0, err
	}
	loaded, err := eventsql.Loader{DB: h.Pool, Schema: postgres.Schema(h.Namespace), Registry: registry}.State(ctx, stream, eventsql.Latest)
	switch {
	case err != nil:
		return state, 0, err
	case loaded.Version == 0:
		return state, 0, newerr.Repository(errors.CodeNotFound, "", fmt.Errorf("%s %q has no events", stream.Aggregate, id))
	}
	return *loaded.Value().(*S), loaded.Version, nil
}
