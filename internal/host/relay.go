package host

import (
	"context"
	"errors"
)

// Relay is the [Factory] of the service that publishes the outbox.
func Relay(context.Context, *Host) (Service, error) {
	return nil, errors.New("this build has no relay yet")
}
