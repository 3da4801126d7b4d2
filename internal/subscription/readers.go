package subscription

import (
	"context"
	"fmt"
	"time"

	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/engine"
)

// A LongReaderError names a PostgreSQL process whose transaction would keep a swap out.
type LongReaderError struct{ PID int }

func (e *LongReaderError) Error() string {
	return fmt.Sprintf("a long query or transaction of PostgreSQL process %d is using the live tables, and would hold up the swap", e.PID)
}

// CheckNoLongReader fails if a transaction, such as a backup's, keeps using live tables that
// [Survey.TakeOver] would move. It watches for a while, since a role cannot see
// when the transactions of another role began.
func (v *Survey) CheckNoLongReader(ctx context.Context) error {
	s := v.store
	var ids []int
	for _, c := range v.copies {
		mine := s.Registry.Subscriber(c.Name)
		if c.Live && (mine == nil && c.Kind == engine.Inline || mine != nil && v.Gated(mine)) {
			ids = append(ids, c.ID)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, storageTimeout)
	defer cancel()
	var (
		suspects []string // nil at first, for any transaction
		pid      *int
	)
	for deadline := time.Now().Add(maxLockTimeout); time.Now().Before(deadline); wait.Sleep(ctx, swapLockTimeout, nil) {
		err := s.Pool.QueryRow(ctx, s.Schema.SQL(`
			SELECT array_agg(virtualtransaction), min(coalesce(pid, 0)) FROM pg_locks
			WHERE granted AND mode <> 'ShareUpdateExclusiveLock' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
			  AND relation IN (SELECT t.id::oid FROM unnest($1::integer[]) AS copy, settle.copy_tables(copy) t)
			  AND ($2::text[] IS NULL OR virtualtransaction = ANY ($2::text[]))`), ids, suspects).Scan(&suspects, &pid)
		if err != nil || pid == nil {
			return classify("look for long queries on the read models", err)
		}
	}
	return &LongReaderError{PID: *pid}
}
