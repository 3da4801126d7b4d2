//go:build deploy

package deploy

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// natsUsers returns a server's configuration with a user for each set of permissions.
func natsUsers() string {
	return read("nats-permissions.conf") + read("nats-permissions-operator.conf") + `authorization {timeout: 30, users: [
		{user: admin, password: a}, {user: service, password: s, permissions: $SETTLE_SERVICE}, {user: operator, password: o, permissions: $SETTLE_OPERATOR}
		{user: migrate, password: m, permissions: $SETTLE_MIGRATE}, {user: producer, password: p, permissions: $SETTLE_PRODUCER}]}`
}

// asOwner gives the migration of a restricted site its own logins.
const asOwner = "migration.database.secret=owner,migration.nats.secret=owner"

// newRestricted returns a site with the documented roles and a NATS configuration, and a release that logs in as them.
func newRestricted(t *testing.T, natsConfig string, settings ...string) (*site, *release) {
	t.Helper()
	s := newSite(t, nil, natsConfig, nats.UserInfo("admin", "a"))
	roles := strings.ReplaceAll(block(t, "operations.md", "sql", "CREATE ROLE"), "DATABASE app", "DATABASE postgres")
	must.Get(s.pool.Exec(t.Context(), roles+`ALTER ROLE settle_owner PASSWORD 'o'; ALTER ROLE settle_service PASSWORD 's'`))
	database := "@" + s.postgres.Addr() + "/postgres"
	return s, newRelease(t, map[string]string{
		"settle/DATABASE_URL": "postgres://settle_service:s" + database, "settle/NATS_URL": "nats://service:s@" + s.nats.Addr(),
		"owner/DATABASE_URL": "postgres://settle_owner:o" + database, "owner/NATS_URL": "nats://migrate:m@" + s.nats.Addr(),
	}, append(settings, asOwner)...)
}

// inOrders moves SQL or permissions from the default namespace to "orders".
func inOrders(text string) string {
	text = regexp.MustCompile(`SETTLE_(COMMANDS|EVENTS|DEAD_LETTERS)`).ReplaceAllString(text, "ORDERS_$1")
	return regexp.MustCompile(`\bsettle(_read|\b)`).ReplaceAllString(text, "orders$1")
}

// newShop migrates the orders example, which has a reaction and both kinds of read
// model, in a namespace of its own and with the least privilege.
func newShop(t *testing.T) (*site, *release) {
	t.Helper()
	s, r := newRestricted(t, inOrders(natsUsers()), "settleNamespace=orders,consumer.command[0]=orders")
	r.complete(migration)
	s.administer("SET LOCAL ROLE settle_owner;" + read("grants.sql"))
	return s, r
}

// administer runs documented SQL on a shop, in one transaction.
func (s *site) administer(sql string) {
	sql = strings.NewReplacer("DATABASE app", "DATABASE postgres", ".balances", ".orders").Replace(inOrders(sql))
	must.Get(s.pool.Exec(s.t.Context(), sql))
}

// sell has an order confirmed, which takes the reaction, and awaits it in the async model.
func (s *site) sell(r *release, total int) {
	s.t.Helper()
	r.complete(consumer, "send", "stock", "add", "tea", `{"quantity": 1}`)
	r.complete(consumer, "send", "order", "place", fmt.Sprint("o", total), `{"sku": "tea", "quantity": 1, "unit_price": 5, "card": "c"}`)
	testenv.Eventually(s.t, "the sale", func() bool { return s.count(`SELECT coalesce(sum(units), 0)::integer FROM orders_read.sales`) == total })
}

func TestUpkeepOfAProgramOfYourOwnWithTheLeastPrivilege(t *testing.T) {
	t.Parallel()
	s, r := newShop(t)
	r.serve(consumer)
	r.serve(relay)
	s.sell(r, 1)
	r.complete(consumer, "doctor")

	fails := func(want string, args ...string) {
		t.Helper()
		if p := r.launch(consumer, args...); p.exit(t) == nil || !strings.Contains(p.log(), want) {
			t.Fatalf("%s does not fail with %q:\n%s", args, want, p.log())
		}
	}
	const fallDue = `UPDATE settle.journal SET decided_at = now() - interval '1 year' WHERE stream = 'stock/tea'`
	prune := func(workload string) {
		t.Helper()
		r.complete(workload, "prune", "--retain-bodies=30d", "--retain-dead-letters=30d")
		r.complete(workload, "prune", "--retain-journal=90d")
		if s.count(`SELECT count(*) FROM orders.journal WHERE decided_at < now() - interval '90 days'`) > 0 {
			t.Errorf("%s pruned nothing", workload)
		}
	}

	// The service can do neither job, and the migration's identity can do both.
	s.administer(fallDue)
	fails("permission denied", "prune", "--retain-journal=90d")
	fails("as the schema's owner", "projections", "rebuild", "orders")
	prune(migration)
	r.complete(migration, "projections", "rebuild", "orders")
	r.complete(consumer, "doctor")
	s.sell(r, 2)

	// With the further grants, the service does both.
	s.administer(block(t, "operations.md", "sql", "ON settle.journal") + block(t, "operations.md", "sql", "OWNER TO"))
	s.administer(fallDue)
	prune(consumer)
	r.complete(consumer, "projections", "rebuild", "orders")
	s.sell(r, 3)
	r.complete(migration)
	r.complete(consumer, "doctor")
}
