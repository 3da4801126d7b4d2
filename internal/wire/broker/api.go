package broker

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
)

// An API says where JetStream takes requests. The zero value is the JetStream of
// the server that a connection is made to. Publishing needs none, since a stream
// takes messages on its own subjects wherever it is.
type API struct {
	prefix string // with its final dot
}

var (
	domainPattern = regexp.MustCompile(`^[^\s\pC.*>]{1,120}$`)
	prefixPattern = regexp.MustCompile(`^([^\s\pC.*>]{1,120}\.){1,8}$`)
)

// ParseAPI returns the API of a JetStream domain, or the one that an account
// imports under a prefix. At most one of the two may be given.
func ParseAPI(domain, prefix string) (API, error) {
	dotted := strings.TrimSuffix(prefix, ".") + "."
	switch {
	case domain != "" && prefix != "":
		return API{}, errors.New("give a JetStream domain or an API prefix, not both")
	case domain != "" && !domainPattern.MatchString(domain):
		return API{}, fmt.Errorf("the JetStream domain %q must be one word like hub, with no dot, space or wildcard", domain)
	case domain != "":
		return API{prefix: "$JS." + domain + ".API."}, nil
	case prefix == "":
		return API{}, nil
	case !prefixPattern.MatchString(dotted):
		return API{}, fmt.Errorf("the JetStream API prefix %q must be a subject like JS.shared.API, with no space or wildcard", prefix)
	}
	return API{prefix: dotted}, nil
}

// Open returns a JetStream handle. All of Settle's handles are made here.
func (a API) Open(conn *nats.Conn, options ...jetstream.JetStreamOpt) jetstream.JetStream {
	js, err := jetstream.NewWithAPIPrefix(conn, a.Subject(""), options...) //nolint:forbidigo // The one place.
	if err != nil {
		panic(err) // only an option that is out of range can cause this
	}
	return js
}

// APIOf returns the API that a handle uses.
func APIOf(js jetstream.JetStream) API {
	return API{prefix: js.Options().APIPrefix}
}

// Subject returns the subject of a request such as "STREAM.INFO.X".
func (a API) Subject(request string) string {
	return cmp.Or(a.prefix, jetstream.DefaultAPIPrefix) + request
}

// On returns the API as the connected server sees it when it checks permissions.
// A server first rewrites the subjects of its own domain to the plain ones.
func (a API) On(conn *nats.Conn) API {
	if own, _ := ParseAPI(conn.ConnectedDomain(), ""); own == a { // a domain that cannot be parsed is not a's
		return API{}
	}
	return a
}

// oneRequest bounds a request by the handle's time-out. The client library does so only
// if ctx has no deadline, and a cluster drops requests while it elects a leader.
func oneRequest(ctx context.Context, js jetstream.JetStream) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, js.Options().DefaultTimeout)
}

// LookUp is js.Stream, with a time-out of its own however distant the deadline of ctx is.
func LookUp(ctx context.Context, js jetstream.JetStream, name string) (jetstream.Stream, error) {
	ctx, cancel := oneRequest(ctx, js)
	defer cancel()
	return js.Stream(ctx, name)
}
