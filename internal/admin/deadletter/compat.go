package deadletter

import "context"

// Order is the former name of [Request].
type Order = Request

// Redrive runs a request as a redrive.
func (s *Service) Redrive(ctx context.Context, request Request, each func(Result) error) (Report, error) {
	o := &Operation{Request: request, OnResult: each}
	o.Verb = Redrive
	err := s.Run(ctx, o)
	return o.Report(), err
}
