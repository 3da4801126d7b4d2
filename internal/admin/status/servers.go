package status

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// askTimeout bounds the requests that a NATS user may lack the permission for. NATS never answers those.
const askTimeout = time.Second

// Unreadable returns the problem that a failure to read PostgreSQL amounts to.
func Unreadable(err error) Problems {
	var found Problems
	if postgres.IsDiskFull(err) {
		found.add(KindPostgres, Outage, "PostgreSQL's disk is full", "Give it more room. Work then goes on by itself.", "%v", err)
	} else {
		found.add(KindPostgres, Outage, "PostgreSQL cannot be used",
			"See that it is up, and that DATABASE_URL leads to the primary. If it has stopped, its log says why; a full disk can stop it.", "%v", err)
	}
	return found
}

// databaseState is what PostgreSQL says of its own ability to commit.
type databaseState struct{ readOnly, awaitsStandby bool }

func (s *databaseState) queue(b *pgx.Batch) {
	b.Queue(`
		SELECT current_setting('transaction_read_only')::boolean, EXISTS (
			SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND datname = current_database() AND query_start < now() - interval '3 seconds')`,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&s.readOnly, &s.awaitsStandby) })
}

func (r *Report) judgeDatabase(s databaseState) {
	// A report from a standby shows live consumers if they have a primary.
	if s.readOnly && !r.running(lease.RoleConsumer) {
		r.Problems.add(KindPostgres, Outage, "PostgreSQL is read-only", "Promote a standby or point DATABASE_URL at the primary, and turn default_transaction_read_only off.",
			"PostgreSQL is read-only, and no consumer has a server that takes writes")
	}
	if s.awaitsStandby {
		r.Problems.add(KindPostgres, Outage, "PostgreSQL awaits a standby", "Bring the standby back, or name another in synchronous_standby_names.",
			"PostgreSQL's commits wait for a synchronous standby that does not answer")
	}
}

// probeDisk makes PostgreSQL write a temporary file of about 100 kB, which changes nothing and needs no privilege.
func probeDisk(ctx context.Context, db postgres.Querier) error {
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('work_mem', '64kB', true)`)
	b.Queue(`SELECT count(*) FROM generate_series(1, 8000)`)
	return postgres.Classify("write a temporary file", db.SendBatch(ctx, b).Close())
}

// examineNATS returns what keeps the streams from taking messages.
func examineNATS(ctx context.Context, js jetstream.JetStream, namespace wire.Namespace) (found Problems) {
	streams, err := lookUpStreams(ctx, js, namespace)
	switch {
	case errors.Is(err, jetstream.ErrStreamNotFound):
		found.add(KindNATS, Outage, "NATS lacks a stream", "A relay brings back one that it has seen. Otherwise run `consumer migrate`, or check --namespace and NATS_URL.", "%v", err)
		return found
	case err != nil:
		found.add(KindNATS, Outage, "NATS is not answering",
			"See that it is up, and that most servers of a cluster are. Their logs say why not; a full disk can stop JetStream.", "%v", err)
		return found
	}

	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	var asking sync.WaitGroup
	var account *jetstream.AccountInfo
	failures := make([]string, len(streams))
	asking.Go(func() { account, _ = js.AccountInfo(ctx) }) // without it, a relay still tells of a full account
	for i, stream := range streams {
		asking.Go(func() { failures[i] = broker.DiskFailure(ctx, stream) })
	}
	asking.Wait()

	for i, stream := range streams {
		info := stream.CachedInfo()
		if failures[i] != "" && !found.Has(KindNATSDisk) {
			found.add(KindNATSDisk, Outage, "NATS cannot write to its disk", "Give it more room or mend the disk, and then restart NATS, which refuses writes until then.",
				"NATS cannot write stream %s to its disk: %s", info.Config.Name, failures[i])
		}
		if limit := broker.StreamLimit(info); limit != "" {
			found.add(KindNATSFull, Outage, "A stream is full", "Raise its limit with `nats stream edit`. The command stream also empties as commands are decided.",
				"NATS refuses new messages, since stream %s is full: %s", info.Config.Name, limit)
		}
	}
	if account == nil {
		return found
	}
	if limit := broker.AccountLimit(account, streams[0].CachedInfo()); limit != "" {
		found.add(KindNATSFull, Outage, "The NATS account is full", "Raise the account's limit on file storage, or shorten the event stream's max_age.",
			"NATS refuses new messages, since the account is full: %s", limit)
	}
	return found
}

// judgeAgreement looks for the reason why no consumer or no relay is running.
func (r *Report) judgeAgreement(ctx context.Context, db postgres.Querier, js jetstream.JetStream) {
	if r.Problems.Has(KindNATS) || !r.Problems.Has(KindNoConsumer) && !r.Problems.Has(KindNoRelay) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, natsTimeout)
	defer cancel()
	if err := relay.CheckNotAhead(ctx, db, js, r.Namespace); errors.CodeOf(err) == errors.CodeInvalidState {
		r.Problems.add(KindAhead, Outage, "NATS is ahead of PostgreSQL", "Run `consumer reconcile`.", "%v", err)
	}
}

// lookUpStreams returns the command stream first.
func lookUpStreams(ctx context.Context, js jetstream.JetStream, namespace wire.Namespace) (streams []jetstream.Stream, _ error) {
	if js == nil || !js.Conn().IsConnected() {
		return nil, broker.Classify("", nats.ErrDisconnected)
	}
	ctx, cancel := context.WithTimeout(ctx, natsTimeout)
	defer cancel()
	for _, name := range []string{namespace.CommandStream(), namespace.EventStream(), namespace.DeadLetterStream()} {
		stream, err := js.Stream(ctx, name)
		if err != nil {
			return nil, broker.Classify("look up stream "+name, err)
		}
		streams = append(streams, stream)
	}
	return streams, nil
}
