package otlp

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/errors"
)

const (
	prefix          = "OTEL_EXPORTER_OTLP_"
	defaultEndpoint = "http://localhost:4318"
	defaultTimeout  = 10 * time.Second
)

// environment looks a variable up.
type environment func(name string) string

// setting returns an exporter's setting, of which the one for traces wins.
func (env environment) setting(name string) string {
	return strings.TrimSpace(cmp.Or(env(prefix+"TRACES_"+name), env(prefix+name)))
}

// newClient returns nil if tracing is not asked for. No error quotes a value
// that may hold a secret.
func newClient(env environment) (*client, error) {
	exporter := strings.ToLower(env("OTEL_TRACES_EXPORTER"))
	switch protocol := env.setting("PROTOCOL"); {
	case strings.EqualFold(env("OTEL_SDK_DISABLED"), "true"), exporter == "none", exporter == "" && env.setting("ENDPOINT") == "":
		return nil, nil
	case exporter != "" && exporter != "otlp":
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER must be otlp or none, not %q", exporter)
	case protocol != "" && protocol != "http/protobuf":
		return nil, fmt.Errorf("%sPROTOCOL must be http/protobuf (a collector's port 4318), not %q", prefix, protocol)
	}
	compression := env.setting("COMPRESSION")
	if compression != "" && compression != "none" && compression != "gzip" {
		return nil, fmt.Errorf("%sCOMPRESSION must be gzip or none, not %q", prefix, compression)
	}
	endpoint, badEndpoint := env.endpoint()
	header, badHeader := env.header()
	timeout, badTimeout := env.timeout()
	secure, badTLS := env.tls()
	if err := errors.Join(badEndpoint, badHeader, badTimeout, badTLS); err != nil {
		return nil, err
	}
	return &client{
		endpoint: endpoint, header: header, gzip: compression == "gzip", timeout: timeout,
		transport: &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: secure, ForceAttemptHTTP2: true},
	}, nil
}

func (env environment) endpoint() (*url.URL, error) {
	endpoint, err := url.Parse(cmp.Or(env.setting("ENDPOINT"), defaultEndpoint))
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" {
		return nil, errors.New(prefix + "ENDPOINT must be like http://collector:4318")
	}
	if env(prefix+"TRACES_ENDPOINT") == "" {
		endpoint.Path = strings.TrimSuffix(endpoint.Path, "/") + "/v1/traces"
	}
	return endpoint, nil
}

func (env environment) header() (http.Header, error) {
	header := http.Header{}
	for pair := range strings.SplitSeq(env.setting("HEADERS"), ",") {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		name, escaped, ok := strings.Cut(pair, "=")
		value, err := url.PathUnescape(strings.TrimSpace(escaped))
		if name = strings.TrimSpace(name); !ok || err != nil || name == "" || strings.ContainsAny(name, " :") {
			return nil, errors.New(prefix + "HEADERS must be like name=value,name=value, with special characters as %XX")
		}
		header.Set(name, value)
	}
	return header, nil
}

func (env environment) timeout() (time.Duration, error) {
	text := env.setting("TIMEOUT")
	milliseconds, err := strconv.ParseUint(cmp.Or(text, "0"), 10, 31)
	if err != nil {
		return 0, fmt.Errorf("%sTIMEOUT must be a count of milliseconds, not %q", prefix, text)
	}
	return cmp.Or(time.Duration(milliseconds)*time.Millisecond, defaultTimeout), nil
}

func (env environment) tls() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if path := env.setting("CERTIFICATE"); path != "" {
		config.RootCAs = x509.NewCertPool()
		if pem, err := os.ReadFile(path); err != nil || !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, errors.New(prefix + "CERTIFICATE must name a readable file of PEM certificates")
		}
	}
	if cert, key := env.setting("CLIENT_CERTIFICATE"), env.setting("CLIENT_KEY"); cert != "" || key != "" {
		pair, err := tls.LoadX509KeyPair(cert, key)
		if err != nil {
			return nil, errors.New(prefix + "CLIENT_CERTIFICATE and " + prefix + "CLIENT_KEY must name readable PEM files that belong together")
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
