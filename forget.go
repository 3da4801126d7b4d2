package settle

import (
	"context"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/erasure"
)

// An Erasure counts what [Service.Forget] has blanked.
type Erasure = erasure.Report

// Forget blanks the fields that are personal to one aggregate, wherever Settle keeps them.
// It cannot be undone. It reads the whole history and rebuilds read models, so it takes a while.
//
// If there is no trace of the person, the error has the code not_found. After any other
// error, call it again: it goes on where it stopped. See docs/erasure.md.
func (s *Service) Forget(ctx context.Context, aggregate, id string) (Erasure, error) {
	h, err := s.running()
	if err != nil {
		return Erasure{}, err
	}
	eraser := erasure.Eraser{Namespace: h.Namespace, Pool: h.Pool, NATS: h.NATS, API: h.API, Registry: s.process.Registry, Build: h.Build}
	return eraser.ForgetOne(ctx, event.StreamID{Aggregate: aggregate, ID: id}, "the program", false)
}
