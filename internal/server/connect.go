package server

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	masked       = "xxxxx"
	escapeAdvice = "write special characters in a password as %XX"
)

// Servers says how to reach PostgreSQL and NATS.
type Servers struct {
	DatabaseURL string
	NATS        NATS
	API         broker.API

	// Connections that the caller owns. Each one replaces its settings above.
	Pool *pgxpool.Pool
	Conn *nats.Conn
}

// NATS holds the settings of a NATS connection. All but URL and Token are paths.
type NATS struct {
	URL   string // one, or several with commas between
	Creds string
	NKey  string
	Token string
	CA    string
	Cert  string
	Key   string
}

// OpenPool returns a pool that connects when first used. No error quotes the password.
func OpenPool(ctx context.Context, databaseURL, name string) (*pgxpool.Pool, error) {
	pool, err := postgres.Open(ctx, databaseURL, name)
	if err == nil {
		return pool, nil
	}
	// A parse error may quote any part of the text, so it is returned only for a
	// well-formed URL, in which pgx can find and mask the password.
	if u, bad := url.Parse(databaseURL); bad != nil || u.Scheme != "postgres" && u.Scheme != "postgresql" || strings.Contains(u.Path+u.Fragment, "@") {
		return nil, errors.New("DATABASE_URL is not like postgres://user:password@host:5432/database; " + escapeAdvice)
	}
	return nil, err
}

// Ping connects. Its error names the server, and is retryable if waiting may help.
func Ping(ctx context.Context, pool *pgxpool.Pool) error {
	err := pool.Ping(ctx)
	if err == nil {
		return nil
	}
	config := pool.Config().ConnConfig
	server := url.URL{Scheme: "postgres", User: url.User(config.User), Host: net.JoinHostPort(config.Host, strconv.Itoa(int(config.Port))), Path: "/" + config.Database}
	if config.Password != "" {
		server.User = url.UserPassword(config.User, masked)
	}
	switch {
	case postgres.IsRefusedLogin(err):
		return newerr.Storage(errors.Permanent, fmt.Sprintf("PostgreSQL at %s refused the login; check DATABASE_URL", &server), err)
	case postgres.IsReadOnly(err):
		return newerr.Storage(errors.Retryable, "PostgreSQL is read-only, and DATABASE_URL leads to no server that takes writes", err)
	case isTLSRefusal(err):
		return newerr.Storage(errors.Permanent, fmt.Sprintf("no TLS connection to PostgreSQL at %s; check sslmode and the certificates in DATABASE_URL", &server), err)
	}
	return newerr.Storage(errors.Retryable, fmt.Sprintf("cannot reach PostgreSQL at %s", &server), err)
}

// Connect connects once, and takes its replies under the prefix inbox. Its error
// names the server without any secret, and is retryable if waiting may help.
func (n NATS) Connect(name, inbox string, more ...nats.Option) (*nats.Conn, error) {
	conn, err := n.dial(name, append(more, nats.CustomInboxPrefix(inbox)))
	if err != nil {
		return nil, err
	}
	allowed, err := broker.MayReadInbox(conn)
	if !allowed {
		err = errors.Transport(errors.Permanent, "", fmt.Errorf(
			"this NATS user may not subscribe to %s.>, where its replies arrive; allow that, as deploy/nats-permissions.conf does, or give send an --inbox-prefix that is allowed", inbox))
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func (n NATS) dial(name string, more []nats.Option) (*nats.Conn, error) {
	options, err := n.options()
	if err != nil {
		return nil, errors.Transport(errors.Permanent, "", err)
	}
	conn, err := broker.Connect(n.URL, name, append(options, more...)...)
	if err == nil {
		return conn, nil
	}
	server, cause := MaskURL(n.URL), errors.Describe(err).Err
	switch {
	case broker.IsRefusedLogin(err):
		return nil, errors.Transport(errors.Permanent, "NATS at "+server+" refused the login; check NATS_URL, --nats-creds, --nats-nkey or --nats-token", cause)
	case isTLSRefusal(err), errors.Is(err, nats.ErrSecureConnWanted), errors.Is(err, nats.ErrSecureConnRequired):
		return nil, errors.Transport(errors.Permanent, "no TLS connection to NATS at "+server+"; check --nats-ca, --nats-cert and --nats-key", cause)
	case errors.Is(err, nats.ErrNkeysNotSupported), errors.Is(err, nats.ErrTokenAlreadySet):
		return nil, errors.Transport(errors.Permanent, "these credentials do not suit NATS at "+server, cause)
	}
	return nil, errors.Transport(errors.Retryable, "cannot reach NATS at "+server, cause)
}

// options checks all that can be checked without a server, so that a mistake
// in the settings is never taken for an outage.
func (n NATS) options() ([]nats.Option, error) {
	if err := checkNATSURL(n.URL); err != nil {
		return nil, err
	}
	var options []nats.Option
	if n.Token != "" {
		options = append(options, nats.Token(strings.TrimSpace(n.Token)))
	}
	if n.Creds != "" {
		options = append(options, nats.UserCredentials(n.Creds))
	}
	if n.NKey != "" {
		option, err := nats.NkeyOptionFromSeed(n.NKey)
		if err != nil {
			return nil, fmt.Errorf("--nats-nkey must name a file that holds a user's seed: %w", withoutPath(err))
		}
		options = append(options, option)
	}
	if len(options) > 1 {
		return nil, errors.New("give only one of --nats-creds, --nats-nkey and --nats-token")
	}
	if n.Creds != "" {
		if err := checkCreds(options[0]); err != nil {
			return nil, fmt.Errorf("--nats-creds must name a file that holds a user's JWT and seed: %w", withoutPath(err))
		}
	}
	if n.CA != "" {
		options = append(options, nats.RootCAs(n.CA))
	}
	if (n.Cert == "") != (n.Key == "") {
		return nil, errors.New("--nats-cert and --nats-key go together")
	}
	if n.Cert != "" {
		options = append(options, nats.ClientCert(n.Cert, n.Key))
	}
	for _, option := range options {
		if err := option(&nats.Options{}); err != nil {
			return nil, fmt.Errorf("check --nats-ca, --nats-cert and --nats-key: %w", withoutPath(err))
		}
	}
	return options, nil
}

func checkCreds(option nats.Option) error {
	var applied nats.Options
	if err := option(&applied); err != nil {
		return err
	}
	_, err := applied.SignatureCB([]byte("nonce"))
	return err
}

// withoutPath keeps a secret out of the log when it was given in place of its file's name.
func withoutPath(err error) error {
	if path, ok := errors.AsType[*os.PathError](err); ok {
		return path.Err
	}
	return err
}

func checkNATSURL(list string) error {
	for server := range strings.SplitSeq(strings.Trim(list, ", "), ",") {
		server = strings.TrimSpace(server)
		if !strings.Contains(server, "://") {
			server = "nats://" + server
		}
		u, err := url.Parse(server)
		if err != nil || u.Host == "" || strings.Contains(u.Path+u.RawQuery+u.Fragment, "@") ||
			u.Scheme != "nats" && u.Scheme != "tls" && u.Scheme != "ws" && u.Scheme != "wss" {
			return errors.New("NATS_URL is not like nats://host:4222 or tls://user:password@host:4222; " + escapeAdvice)
		}
	}
	return nil
}

var (
	userInfo      = regexp.MustCompile(`(^|,)(\s*[a-z]+://)?(?:([^:@,/]*:)[^,]*|[^,]*)@`)
	passwordField = regexp.MustCompile(`(password\s*=\s*)('(?:\\.|[^'])*'|[^&\s]*)`)
)

// MaskURL hides the password or token in a URL, or in each of a list.
func MaskURL(text string) string {
	return userInfo.ReplaceAllString(passwordField.ReplaceAllString(text, "${1}"+masked), "${1}${2}${3}"+masked+"@")
}

// isTLSRefusal reports whether either side refused the other's certificate.
func isTLSRefusal(err error) bool {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return true
	}
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "remote error" // how crypto/tls reports an alert from its peer
}
