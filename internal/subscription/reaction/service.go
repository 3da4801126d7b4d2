package reaction

import "context"

// A Service only waits: the relay feeds the reactions. It goes with its one call, in package service.
type Service struct{}

// New returns a Service.
func New[Host, Registry any](Host, Registry) (Service, error) { return Service{}, nil }

// Run waits for ctx to end.
func (Service) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

// Alive returns nil.
func (Service) Alive() error { return nil }

// Ready returns nil.
func (Service) Ready() error { return nil }
