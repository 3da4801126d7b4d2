// Package doctor examines an installation, and says how to fix what it finds.
// It changes nothing, and goes on past a server that is down.
package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// checkTimeout bounds one check. NATS never answers a request that it forbids.
const checkTimeout = 10 * time.Second

// A Level says how much a finding matters.
type Level string

// The levels.
const (
	OK      Level = "ok"
	Warning Level = "warning" // it works, with a risk that may be acceptable
	Problem Level = "problem" // it does not work, or a guarantee does not hold
	Skipped Level = "skipped" // another problem keeps it from being checked
)

// A Finding is one result of a check. A check may have several.
type Finding struct {
	Check   string `json:"check"`
	Level   Level  `json:"level"`
	Message string `json:"message"`
	Fix     string `json:"fix,omitempty"`
}

// A Target is an installation.
type Target struct {
	Namespace wire.Namespace
	MaxBody   int
	Postgres  func(context.Context) (*pgxpool.Pool, error)
	NATS      func() (*nats.Conn, error)
	API       broker.API
}

// An exam is one run of the checks. A check that reaches a server or a stream
// stores it here for the later checks.
type exam struct {
	Target
	pool     *pgxpool.Pool
	migrated bool
	js       jetstream.JetStream
	streams  []*jetstream.StreamInfo // those that exist

	check    string
	findings []Finding
}

// Examine runs every check.
func Examine(ctx context.Context, target Target) []Finding {
	e := &exam{Target: target}
	e.run(ctx, "postgres", true, e.connectPostgres)
	e.run(ctx, "postgres settings", e.pool != nil, e.postgresSettings)
	e.run(ctx, "schema", e.pool != nil, e.schema)
	e.run(ctx, "grants", e.pool != nil, e.grants)
	e.run(ctx, "nats", true, e.connectNATS)
	e.run(ctx, "streams", e.js != nil, e.streamSettings)
	e.run(ctx, "permissions", e.js != nil, e.permissions)
	e.run(ctx, "account", e.js != nil, e.account)
	e.run(ctx, "replicas", len(e.streams) > 0, e.replicas)
	e.run(ctx, "agreement", e.migrated && len(e.streams) > 0, e.agreement)
	e.run(ctx, "losses", e.migrated, e.losses)
	e.run(ctx, "strays", e.migrated, e.strays)
	e.run(ctx, "service", e.migrated, e.service)
	e.run(ctx, "read models", e.migrated, e.readModels)
	e.run(ctx, "reactions", e.migrated, e.reactions)
	e.run(ctx, "sources", e.migrated, e.sources)
	e.run(ctx, "erasures", e.migrated, e.erasures)
	return e.findings
}

// run runs one check. The check returns the message to report if it has made no
// finding, or an error if it could not be carried out.
func (e *exam) run(ctx context.Context, name string, possible bool, check func(context.Context) (string, error)) {
	e.check = name
	if !possible {
		e.found(Skipped, "", "not checked, because of a problem above")
		return
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	before := len(e.findings)
	switch well, err := check(ctx); {
	case err != nil:
		e.found(Problem, "Fix any problem above, see that the server is up and lets this user in, and run doctor again.", "could not check: %v", err)
	case len(e.findings) == before:
		e.found(OK, "", "%s", well)
	}
}

func (e *exam) found(level Level, fix, format string, args ...any) {
	e.findings = append(e.findings, Finding{Check: e.check, Level: level, Message: fmt.Sprintf(format, args...), Fix: fix})
}
