package postgres

import (
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
)

// If a commit's wait for a synchronous standby is cancelled, PostgreSQL
// sends a warning and reports success, though a failover could still lose the commit.

const unconfirmedKey = "settle.unconfirmed" // marks a connection that has had that warning

var errUnconfirmed = newerr.Storage(errors.Retryable, "commit", errors.New("PostgreSQL's wait for a synchronous standby was cancelled"))

func noteUnconfirmed(conn *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.Routine == "SyncRepWaitForLSN" {
		conn.CustomData()[unconfirmedKey] = true
	}
}

// QueueCommit queues a COMMIT. On a pool from [Open] it fails if no standby that had
// to confirm it has. As after a lost answer, the transaction may then be visible.
func QueueCommit(b *pgx.Batch) {
	b.Queue("COMMIT").Query(func(rows pgx.Rows) error {
		rows.Close()
		if err := rows.Err(); err != nil {
			return err
		}
		marks := rows.Conn().PgConn().CustomData()
		if marks[unconfirmedKey] == nil {
			return nil
		}
		delete(marks, unconfirmedKey)
		return errUnconfirmed
	})
}
