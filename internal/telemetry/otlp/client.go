package otlp

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v4"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"github.com/settle/settle/errors"
)

const (
	firstRetry = 250 * time.Millisecond
	maxAnswer  = 64 << 10
)

// client implements [otlptrace.Client].
type client struct {
	endpoint  *url.URL
	header    http.Header
	gzip      bool
	timeout   time.Duration // of one batch, retries included
	transport *http.Transport
}

func (*client) Start(context.Context) error { return nil }

func (c *client) Stop(context.Context) error {
	c.transport.CloseIdleConnections()
	return nil
}

func (c *client) UploadTraces(ctx context.Context, spans []*tracepb.ResourceSpans) error {
	body, err := c.encode(spans)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	var reason error
	err = backoff.RetryNotify(func() error { return c.post(ctx, body) },
		backoff.WithContext(backoff.NewExponentialBackOff(backoff.WithInitialInterval(firstRetry)), ctx),
		func(err error, _ time.Duration) { reason = err })
	if err != nil {
		return fmt.Errorf("dropped spans for %s: %w", c.endpoint.Host, errors.Join(err, reason))
	}
	return nil
}

// encode relies on TracesData having the same fields as the export request,
// whose own package imports gRPC.
func (c *client) encode(spans []*tracepb.ResourceSpans) ([]byte, error) {
	body, err := proto.Marshal(&tracepb.TracesData{ResourceSpans: spans})
	if err != nil || !c.gzip {
		return body, err
	}
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err = w.Write(body)
	err = errors.Join(err, w.Close())
	return packed.Bytes(), err
}

func (c *client) post(ctx context.Context, body []byte) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.endpoint.String(), bytes.NewReader(body))
	if err != nil {
		return backoff.Permanent(err)
	}
	request.Header = c.header.Clone()
	request.Header.Set("Content-Type", "application/x-protobuf")
	if c.gzip {
		request.Header.Set("Content-Encoding", "gzip")
	}
	if user := c.endpoint.User; user != nil {
		password, _ := user.Password()
		request.SetBasicAuth(user.Username(), password)
	}
	response, err := c.transport.RoundTrip(request) // follows no redirect, so the headers reach no other host
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, io.LimitReader(response.Body, maxAnswer)) // only so that the connection is used again
	if response.StatusCode/100 == 2 {
		return nil
	}
	err = fmt.Errorf("the collector answered %d", response.StatusCode)
	switch response.StatusCode {
	case http.StatusTooManyRequests, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		seconds, _ := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 16) // none means no extra wait
		select {
		case <-time.After(time.Duration(seconds) * time.Second):
		case <-ctx.Done():
		}
		return err
	}
	return backoff.Permanent(err)
}
