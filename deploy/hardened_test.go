//go:build deploy

package deploy

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nkeys"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// exercise takes a migrated service through load, a takeover from a consumer that
// froze, the operator's commands, and the repair of the dead-letter stream.
func (s *site) exercise(r *release) (pods []*pod) {
	t := s.t
	t.Helper()
	pods = []*pod{r.serve(consumer), r.serve(relay)}
	stop := s.load.start(t)
	s.progress()
	pods[0].Signal(syscall.SIGSTOP)
	pods = append(pods, r.serve(consumer))
	s.progress()
	stop()
	s.verify()
	pods[0].Signal(syscall.SIGCONT)

	letters := s.stored("SETTLE_DEAD_LETTERS")
	stream := must.Get(s.js.Stream(t.Context(), "SETTLE_DEAD_LETTERS"))
	must.Get(0, stream.Purge(t.Context()))
	must.Get(s.js.Publish(t.Context(), "settle.dlq.other.0", nil))
	testenv.Eventually(t, "the dead letters to be put right", func() bool {
		_, err := stream.GetLastMsgForSubject(t.Context(), "settle.dlq.other.0")
		return errors.Is(err, jetstream.ErrMsgNotFound) && s.stored("SETTLE_DEAD_LETTERS") == letters
	})
	r.complete(migration, "projections", "rebuild", "balances")
	for _, command := range []string{
		"doctor", "status", "events account a1", "replay", "dlq list", `send account open ann@example.com {"owner":"Ann"}`,
		"dlq redrive 2", "dlq discard 1", "pause", "resume", "waiting", "timers", "outbox", "actions", "timeline account a1", "trace c1-1",
	} {
		r.complete(consumer, strings.Fields(command)...)
	}
	s.awaitQuiet()
	if s.count(`SELECT count(*) FROM settle_read.balances`) != accounts+1 {
		t.Error("the read model lacks an account")
	}
	return pods
}

func TestTheLeastPermissionsSufficeOverTLS(t *testing.T) {
	t.Parallel()
	certs, key := newCertificates(t), must.Get(nkeys.CreateUser())
	hba := write(filepath.Join(openDir(t), "hba"), `
		hostssl all settle_service 127.0.0.1/32 cert
		hostssl all settle_owner 127.0.0.1/32 scram-sha-256
		host all settle 127.0.0.1/32 scram-sha-256`)
	s := newSite(t,
		map[string]string{"ssl": "on", "ssl_cert_file": certs.cert, "ssl_key_file": certs.key, "ssl_ca_file": certs.cert, "hba_file": hba},
		read("nats-permissions.conf")+fmt.Sprintf(`
			tls {cert_file: %q, key_file: %q, ca_file: %[1]q, verify: true, timeout: 30}
			authorization {timeout: 30, users: [
				{user: admin, password: a}, {nkey: %[3]s, permissions: $SETTLE_SERVICE}
				{user: migrate, password: m, permissions: $SETTLE_MIGRATE}, {user: producer, password: p, permissions: $SETTLE_PRODUCER}]}`,
			certs.cert, certs.key, must.Get(key.PublicKey())),
		nats.UserInfo("admin", "a"), nats.RootCAs(certs.cert), nats.ClientCert(certs.cert, certs.key))
	must.Get(s.pool.Exec(t.Context(), `CREATE ROLE settle_owner LOGIN PASSWORD 'o'; CREATE ROLE settle_service LOGIN; GRANT CREATE ON DATABASE postgres TO settle_owner`))

	database := "@" + s.postgres.Addr() + "/postgres?sslmode=verify-full"
	r := newRelease(t, map[string]string{
		"settle/DATABASE_URL": "postgres://settle_service" + database, "settle/NATS_URL": "tls://" + s.nats.Addr(),
		"owner/DATABASE_URL": "postgres://settle_owner:o" + database, "owner/NATS_URL": "tls://migrate:m@" + s.nats.Addr(),
		"tls/ca.crt": read(certs.cert), "tls/tls.crt": read(certs.cert), "tls/tls.key": read(certs.key), "user/seed": string(must.Get(key.Seed())),
	}, "database.tls.secret=tls,database.tls.cert=tls.crt,database.tls.key=tls.key,nats.tls.secret=tls,nats.tls.cert=tls.crt,nats.tls.key=tls.key",
		"nats.auth.secret=user,nats.auth.type=nkey,nats.auth.key=seed,migration.database.secret=owner,migration.nats.secret=owner,migration.nats.auth.secret=")
	r.complete(migration)

	if p := r.launch(consumer, "doctor"); p.exit(t) == nil || !strings.Contains(p.log(), "lacks USAGE on schema") {
		t.Errorf("doctor misses the grants:\n%s", p.log())
	}
	must.Get(s.pool.Exec(t.Context(), "BEGIN; SET LOCAL ROLE settle_owner;"+read("grants.sql")+"COMMIT"))
	producer := must.Get(nats.Connect(s.nats.URL(), nats.UserInfo("producer", "p"), nats.CustomInboxPrefix("_INBOX.producer"),
		nats.RootCAs(certs.cert), nats.ClientCert(certs.cert, certs.key), nats.Timeout(testenv.Patience)))
	defer producer.Close()
	s.load.js = must.Get(jetstream.New(producer, jetstream.WithDefaultTimeout(testenv.Patience)))
	for _, p := range s.exercise(r) {
		if log := strings.ToLower(p.log()); strings.Contains(log, "permission") {
			t.Errorf("something was refused:\n%s", log)
		}
	}

	r.secrets["owner/NATS_URL"] = "tls://migrate:m@" + s.nats.Addr()
	if p := r.launch(migration, "doctor"); p.exit(t) == nil || !strings.Contains(p.log(), "$SYS.REQ.USER.INFO") {
		t.Errorf("doctor misses the permissions:\n%s", p.log())
	}
	err := pgx.BeginFunc(t.Context(), s.pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(t.Context(), `SET LOCAL ROLE settle_service; DELETE FROM settle.events`)
		return err
	})
	if err == nil || !strings.Contains(err.Error(), "permission denied") {
		t.Errorf("the service deleting events: %v", err)
	}
}

// pooled starts PgBouncer in transaction mode, which gives each transaction another server connection, and returns its URL.
func (s *site) pooled() string {
	t := s.t
	direct, port := must.Get(url.Parse(s.postgres.URL())), freePort()
	password, _ := direct.User.Password()
	cmd := exec.Command("pgbouncer", write(filepath.Join(openDir(t), "pgbouncer.ini"), fmt.Sprintf(
		"[databases]\npostgres = host=127.0.0.1 port=%s user=%s password=%s\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = %d\n"+
			"unix_socket_dir =\nauth_type = any\npool_mode = transaction\nserver_round_robin = 1\n", direct.Port(), direct.User.Username(), password, port)))
	if os.Geteuid() == 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(serverUser())}}
	}
	start(t, cmd)
	return fmt.Sprintf("postgres://app@127.0.0.1:%d/postgres?sslmode=disable", port)
}

func TestPgBouncerInTransactionMode(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		parameters string
		settings   map[string]string
	}{
		"by default":         {"", map[string]string{"DateStyle": "German", "bytea_output": "escape", "client_encoding": "LATIN1"}},
		"exec":               {"&default_query_exec_mode=exec", map[string]string{"DateStyle": "SQL, DMY", "standard_conforming_strings": "off"}},
		"exec with odd text": {"&default_query_exec_mode=exec", map[string]string{"bytea_output": "escape", "extra_float_digits": "0"}},
		"describe_exec":      {"&default_query_exec_mode=describe_exec", nil},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, c.settings, "")
			secrets := s.secrets()
			secrets["settle/DATABASE_URL"] = s.pooled() + c.parameters
			r := newRelease(t, secrets)
			r.complete(migration)
			s.exercise(r)
		})
	}
}

func TestPreparedStatementsThatPgBouncerLosesNameTheSettingAndSpendNoAttempt(t *testing.T) {
	t.Parallel()
	s := newSite(t, nil, "")
	relay, pooled := s.serve("outbox-relay"), s.pooled()
	s.sendRounds(10)
	insistent := s.launch(pooled+"&default_query_exec_mode=cache_statement", "consumer")
	insistent.awaitReadyz(t, `^503 [^\n]*default_query_exec_mode=cache_describe`)
	s.sendRounds(10)
	consumer := s.launch(pooled, "consumer")
	consumer.awaitReadyz(t, `^200`)
	must.Get(0, insistent.Stop(syscall.SIGTERM))
	s.awaitRecovery(consumer, relay)
}

func TestATokenAndACredentialsFileLogIn(t *testing.T) {
	t.Parallel()
	operator, system, account, user := must.Get(nkeys.CreateOperator()), must.Get(nkeys.CreateAccount()), must.Get(nkeys.CreateAccount()), must.Get(nkeys.CreateUser())
	id := func(key nkeys.KeyPair) string { return must.Get(key.PublicKey()) }
	claims := jwt.NewAccountClaims(id(account))
	claims.Limits.DiskStorage = jwt.NoLimit
	userJWT, seed := must.Get(jwt.NewUserClaims(id(user)).Encode(account)), must.Get(user.Seed())
	trust := fmt.Sprintf("operator: %q, system_account: %s, resolver: MEMORY, resolver_preload: {%[2]s: %q, %s: %q}",
		must.Get(jwt.NewOperatorClaims(id(operator)).Encode(operator)),
		id(system), must.Get(jwt.NewAccountClaims(id(system)).Encode(operator)), id(account), must.Get(claims.Encode(operator)))
	for _, c := range []struct {
		kind, config, secret string
		admin                nats.Option
	}{
		{"token", "authorization {token: s3cret}", "s3cret\n", nats.Token("s3cret")},
		{"creds", trust, string(must.Get(jwt.FormatUserConfig(userJWT, seed))), nats.UserJWTAndSeed(userJWT, string(seed))},
	} {
		t.Run(c.kind, func(t *testing.T) {
			s := newSite(t, nil, c.config, c.admin)
			secrets := s.secrets()
			secrets["user/nats.creds"] = c.secret
			r := newRelease(t, secrets, "nats.auth.secret=user,nats.auth.type="+c.kind)
			r.complete(migration)
			r.serve(consumer)
			r.serve(relay)
			must.Get(0, s.load.send(t.Context(), 0))
			s.verify()
		})
	}
}
