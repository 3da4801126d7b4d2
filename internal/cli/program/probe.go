package program

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
)

const (
	probeTimeout   = 3 * time.Second
	maxProbeAnswer = 2000
)

// ProbeCmd is a health check for images that have no curl.
type ProbeCmd struct {
	URL     string `arg:"" optional:"" help:"What to get. The default is /readyz on loopback, at the port of --ops-addr."`
	OpsAddr string `placeholder:":${ops_port}" help:"The --ops-addr of the process to ask."`
}

// Run succeeds if the answer is 200.
func (c *ProbeCmd) Run(ctx context.Context, env *Env) error {
	target, err := c.target(env)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return err
	}
	// A bare transport uses no proxy and follows no redirect.
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return fmt.Errorf("no answer from %s: %w", target.Redacted(), err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxProbeAnswer)) // the status is the answer
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answered %d: %s", target.Redacted(), response.StatusCode, body)
	}
	env.Printf("ok\n")
	return nil
}

func (c *ProbeCmd) target(env *Env) (*url.URL, error) {
	if c.URL != "" && !strings.HasPrefix(c.URL, "/") {
		target, err := url.Parse(c.URL)
		if err != nil || target.Host == "" || target.Scheme != "http" && target.Scheme != "https" {
			return nil, Usagef("the URL must be like http://127.0.0.1:%s/readyz, or a path like /healthz", env.program.OpsPort)
		}
		return target, nil
	}
	addr := cmp.Or(c.OpsAddr, ":"+env.program.OpsPort)
	if err := CheckAddr("--ops-addr", addr); err != nil {
		return nil, usageError{err}
	}
	name, port, _ := net.SplitHostPort(addr) // checked above
	if name == "" || net.ParseIP(name).IsUnspecified() {
		name = "127.0.0.1"
	}
	return &url.URL{Scheme: "http", Host: net.JoinHostPort(name, port), Path: cmp.Or(c.URL, "/readyz")}, nil
}
