package service

import (
	"context"
	"errors"

	"github.com/settle/settle/internal/host"
)

func (Consumer) runner(context.Context, *host.Host) (host.Service, error) {
	return nil, errors.New("this build has no runner yet")
}
