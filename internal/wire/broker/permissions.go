package broker

import (
	"context"
	"fmt"
	"regexp"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/errors"
)

var refusedPublish = regexp.MustCompile(`(?i)publish to "([^"]+)"`)

// NamingRefusals runs work, and stops it with an error that names the subject if NATS forbids one of its
// requests. Such a request gets no answer, and so would look like an outage. Nothing else may be using conn.
func NamingRefusals(ctx context.Context, conn *nats.Conn, work func(context.Context) error) error {
	working, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer conn.SetErrorHandler(conn.ErrorHandler())
	conn.SetErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
		if match := refusedPublish.FindStringSubmatch(err.Error()); match != nil && errors.Is(err, nats.ErrPermissionViolation) {
			stop(errors.Transport(errors.Permanent, "", fmt.Errorf(
				"this NATS user may not publish to %s: run the command as one with SETTLE_OPERATOR, from deploy/nats-permissions-operator.conf", match[1])))
		}
	})
	err := work(working)
	if err != nil && working.Err() != nil && ctx.Err() == nil {
		return context.Cause(working)
	}
	return err
}
