package doctor

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A patient is a healthy installation that a test then harms.
type patient struct {
	*testenv.Env
	t      *testing.T
	target Target
}

func newPatient(t *testing.T) *patient {
	p := &patient{Env: testenv.New(t), t: t}
	p.target = Target{
		Namespace: p.Namespace, MaxBody: wire.DefaultMaxBody,
		Postgres: func(context.Context) (*pgxpool.Pool, error) { return p.Pool, nil },
		NATS:     func() (*nats.Conn, error) { return p.NATS, nil },
	}
	p.Exec(`INSERT INTO settle.members (id, role, name, build, catalog, expires_at)
		SELECT gen_random_uuid(), role, role, 'b', '{}', now() + interval '1 hour' FROM unnest('{consumer,relay}'::text[]) AS role`)
	p.Exec(`INSERT INTO settle.leases (role, slot, owner, epoch) SELECT role, generate_series(0, 4), id, 1 FROM settle.members WHERE role = 'consumer'`)
	p.addModel("live")
	p.addCopy("live", "abandoned", "its release was rolled back")
	return p
}

// addModel registers an async read model whose live tables are those that the consumers declare.
func (p *patient) addModel(name string) {
	p.Exec(fmt.Sprintf(`
		UPDATE settle.members SET catalog = catalog || '{"subscriber %s": "f"}' WHERE role = 'consumer';
		INSERT INTO settle.subscriptions (name, kind, fingerprint, origin) VALUES ('%[1]s', 'async', 'f', 0);
		INSERT INTO settle.model_copies (name, kind, fingerprint, live, tables, position) VALUES ('%[1]s', 'async', 'f', true, '[]', 0)`, name))
}

// addCopy gives a model tables that are not live.
func (p *patient) addCopy(name, fingerprint, problem string) {
	p.Exec(`INSERT INTO settle.model_copies (name, kind, fingerprint, position, problem) VALUES ($1, 'async', $2, 0, nullif($3, ''))`, name, fingerprint, problem)
}

// rollOut starts a consumer with another declaration of a model.
func (p *patient) rollOut(name, problem string) {
	p.addCopy(name, "next", problem)
	p.Exec(`INSERT INTO settle.members (id, role, name, build, catalog, expires_at)
		VALUES (gen_random_uuid(), 'consumer', 'new', 'c', jsonb_build_object('subscriber ' || $1::text, 'next'), now() + interval '1 hour')`, name)
}

func (p *patient) connectWith(parameter string) {
	pool := must.Get(postgres.Open(p.t.Context(), p.DatabaseURL+"&"+parameter, "doctor"))
	p.t.Cleanup(pool.Close)
	p.target.Postgres = func(context.Context) (*pgxpool.Pool, error) { return pool, nil }
}

func (p *patient) recreate(name string, change func(*jetstream.StreamConfig)) {
	config := must.Get(p.JS.Stream(p.t.Context(), name)).CachedInfo().Config
	change(&config)
	must.Get(0, p.JS.DeleteStream(p.t.Context(), name))
	must.Get(p.JS.CreateStream(p.t.Context(), config))
}

func (p *patient) examine() (report string) {
	for _, f := range Examine(p.t.Context(), p.target) {
		report += fmt.Sprintf("%s, %s: %s\n", f.Level, f.Check, f.Message)
		if (f.Level == Problem || f.Level == Warning) && f.Fix == "" {
			p.t.Errorf("no fix for %+v", f)
		}
	}
	return strings.NewReplacer(string(p.Namespace), "settle", strings.ToUpper(string(p.Namespace)), "SETTLE").Replace(report)
}

func TestEachHarmIsFoundAndOnlyOnceDone(t *testing.T) {
	t.Parallel()
	for want, harm := range map[string]func(*patient){
		"problem, postgres: down": func(p *patient) {
			p.target.Postgres = func(context.Context) (*pgxpool.Pool, error) { return nil, errors.New("down") }
		},
		"skipped, streams": func(p *patient) {
			p.target.NATS = func() (*nats.Conn, error) { return nil, errors.New("down") }
		},
		"problem, postgres: the connection is read-only":        func(p *patient) { p.connectWith("default_transaction_read_only=on&target_session_attrs=any") },
		"problem, postgres settings: synchronous_commit is off": func(p *patient) { p.connectWith("synchronous_commit=off") },
		"problem, grants: this role lacks UPDATE": func(p *patient) {
			p.Exec(`GRANT INSERT, DELETE ON ALL TABLES IN SCHEMA ` + p.Schema.Name() + ` TO pg_read_all_data`)
			p.connectWith("role=pg_read_all_data")
		},
		"run `consumer migrate`":     func(p *patient) { p.Exec(`DELETE FROM settle.schema_versions`) },
		"warning, nats: max_payload": func(p *patient) { p.target.MaxBody = 1 << 20 },
		"problem, streams: stream SETTLE_EVENTS does not exist": func(p *patient) {
			must.Get(0, p.JS.DeleteStream(p.t.Context(), p.Namespace.EventStream()))
		},
		"SETTLE_COMMANDS must have no age limit": func(p *patient) {
			p.recreate(p.Namespace.CommandStream(), func(c *jetstream.StreamConfig) { c.MaxAge = time.Hour })
		},
		"SETTLE_COMMANDS is kept in memory": func(p *patient) {
			p.recreate(p.Namespace.CommandStream(), func(c *jetstream.StreamConfig) { c.Storage = jetstream.MemoryStorage })
		},
		"SETTLE_COMMANDS is over 80% full": func(p *patient) {
			p.recreate(p.Namespace.CommandStream(), func(c *jetstream.StreamConfig) { c.MaxMsgs = 1 })
			must.Get(p.JS.Publish(p.t.Context(), p.Namespace.CommandSubject("a", "b", "c"), nil))
		},
		"SETTLE_EVENTS has Interest retention": func(p *patient) {
			p.recreate(p.Namespace.EventStream(), func(c *jetstream.StreamConfig) { c.Retention = jetstream.InterestPolicy })
		},
		"SETTLE_DEAD_LETTERS cannot hold exactly": func(p *patient) {
			p.recreate(p.Namespace.DeadLetterStream(), func(c *jetstream.StreamConfig) { c.MaxAge = time.Hour })
		},
		"problem, streams: stream SETTLE_DEAD_LETTERS cannot": func(p *patient) {
			p.recreate(p.Namespace.DeadLetterStream(), func(c *jetstream.StreamConfig) { c.DenyDelete = true })
		},
		"problem, agreement: stream SETTLE_EVENTS is ahead": func(p *patient) {
			must.Get(p.JS.PublishMsg(p.t.Context(), &nats.Msg{Subject: p.Namespace.EventSubject("a", "b", "c"), Header: nats.Header{
				wire.HeaderCESource: {p.Namespace.Source()}, wire.HeaderCEType: {"a.b"}, wire.HeaderCESubject: {"c"}, wire.HeaderAggregateVersion: {"1"},
				wire.HeaderCEID: {"lost"}, wire.HeaderMsgID: {"lost"}, wire.HeaderWatermillUUID: {"lost"},
			}}))
		},
		"warning, losses: NATS lost data of S, as noticed at": func(p *patient) {
			p.Exec(`INSERT INTO settle.stream_losses (stream, evidence) VALUES ('S', 'it is shorter')`)
		},
		`SETTLE_EVENTS: 1, the latest at`: func(p *patient) {
			p.Exec(`INSERT INTO settle.stray_events VALUES (now(), 2, 'new', '', ''), (now() - interval '8 days', 1, 'old', '', '')`)
		},
		"problem, agreement: NATS is ahead of PostgreSQL": func(p *patient) {
			must.Get(p.JS.CreateConsumer(p.t.Context(), p.Namespace.CommandStream(), jetstream.ConsumerConfig{Durable: "p0_e2_ABCD"}))
		},
		"problem, service: no relay":                                       func(p *patient) { p.Exec(`UPDATE settle.members SET expires_at = now() WHERE role = 'relay'`) },
		"problem, service: no consumer":                                    func(p *patient) { p.Exec(`DELETE FROM settle.members WHERE role = 'consumer'`) },
		"warning, service: 2 partitions have":                              func(p *patient) { p.Exec(`UPDATE settle.leases SET owner = NULL WHERE slot < 2`) },
		"warning, service: ann paused":                                     func(p *patient) { p.Exec(`UPDATE settle.service SET paused_at = now(), paused_by = 'ann'`) },
		"warning, read models: live has new tables that are not live yet":  func(p *patient) { p.rollOut("live", "") },
		"warning, service: the new tables of live cannot go live: no room": func(p *patient) { p.rollOut("live", "no room") },
		"problem, read models: the new tables of live cannot go live: permission denied": func(p *patient) {
			p.rollOut("live", "permission denied")
		},
		"problem, service: the read model live cannot be written: no table": func(p *patient) { p.Exec(`UPDATE settle.model_copies SET problem = 'no table' WHERE live`) },
		"warning, read models: live holds 1 events back: too long": func(p *patient) {
			p.Exec(`INSERT INTO settle.held_events (copy, stream, version, reason) SELECT id, 'a/b', 1, 'too long' FROM settle.model_copies WHERE live`)
		},
		"problem, service: commands wait until": func(p *patient) {
			p.Exec(`UPDATE settle.members SET catalog = catalog || '{"inline models": "users next"}'`)
		},
		"problem, service: the oldest entry of": func(p *patient) {
			p.Exec(`SELECT settle.enqueue('topic', ''); UPDATE settle.outbox SET created_at = now() - interval '1 hour'`)
		},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			p := newPatient(t)
			if report := p.examine(); strings.Contains(report, want) || !strings.Contains(report, "ok, service") || !strings.Contains(report, "ok, read models") {
				t.Fatalf("before the harm:\n%s", report)
			}
			harm(p)
			if report := p.examine(); !strings.Contains(report, want) {
				t.Errorf("after the harm:\n%s", report)
			}
		})
	}
}

func TestRulesFollowNATS(t *testing.T) {
	t.Parallel()
	r := rules{Allow: []string{"a.>", "b.*", "c.one"}, Deny: []string{"a.no.*"}}
	got := r.refuse([]string{"a", "a.b.c", "a.no.x", "b.*", "b.c.d", "c.*", "c.one"})
	if want := []string{"a", "a.no.x", "b.c.d", "c.*"}; !slices.Equal(got, want) {
		t.Errorf("refused %q, want %q", got, want)
	}
}

func TestEachDocumentedPermissionIsChecked(t *testing.T) {
	_, service, _ := strings.Cut(string(must.Get(os.ReadFile("../../../deploy/nats-permissions.conf"))), "SETTLE_SERVICE = {")
	service, _, _ = strings.Cut(service, "subscribe:")
	service = regexp.MustCompile(`#.*`).ReplaceAllString(service, "")
	var allowed []string
	for _, match := range regexp.MustCompile(`"(.+?)"`).FindAllStringSubmatch(service, -1) {
		allowed = append(allowed, match[1])
	}
	if missing := (rules{Allow: allowed}).refuse(published(broker.API{}, "settle")); len(allowed) == 0 || len(missing) > 0 {
		t.Fatalf("%d subjects are documented, without %q", len(allowed), missing)
	}
	for i, subject := range allowed {
		// Without the first, doctor says that it cannot ask. Servers use the second only if configured to.
		exempt := subject == userInfoSubject || strings.HasPrefix(subject, "$JS.ACK.*")
		if others := (rules{Allow: slices.Delete(slices.Clone(allowed), i, i+1)}); !exempt && len(others.refuse(published(broker.API{}, "settle"))) == 0 {
			t.Errorf("doctor would not miss %s", subject)
		}
	}
}

func TestVersionsCompareAsNumbers(t *testing.T) {
	t.Parallel()
	if !isOlder("2.9.25", "2.10.0") || isOlder("2.10.27", "2.10.27") || isOlder("2.11.0-RC.1", "2.10.27") {
		t.Error("the order is wrong")
	}
}
