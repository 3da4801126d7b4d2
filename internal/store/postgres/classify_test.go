package postgres_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/postgres"
)

func TestClassify(t *testing.T) {
	states := func(list string) (errs []error) {
		for code := range strings.FieldsSeq(list) {
			errs = append(errs, &pgconn.PgError{Code: code, Message: "connection time-out"})
		}
		return errs
	}
	for want, errs := range map[string][]error{
		"storage retryable": append(
			states("08006 53100 53300 40001 40003 40P01 55006 57014 57P01 57P02 57P03 57P05 25006 25P03 58000 58030 58P01 42501 42P01 XX000 26000 42P05 55000 57P04"),
			&pgconn.PgError{Code: "P0001", Severity: "FATAL"},
			&pgconn.PgError{Code: "0A000", Routine: "RevalidateCachedQuery"},
			pgconn.ErrConnClosed, io.EOF, io.ErrUnexpectedEOF, context.DeadlineExceeded, &net.OpError{Err: io.ErrClosedPipe}),
		"storage permanent":      append(states("23505 23514 22021 0A000 P0001 ZZ999"), errors.New("cannot encode")),
		"lock_busy retryable":    states("55P03"),
		"lock_expired retryable": states("SE001"),
		"rejected permanent":     {errors.Rejected("typed already")},
	} {
		for _, cause := range errs {
			err := postgres.Classify("op", fmt.Errorf("wrapped: %w", cause))
			if d := errors.Describe(err); fmt.Sprint(d.Code, " ", d.Class) != want || !errors.Is(err, cause) {
				t.Errorf("%v: got %s %s, want %s", cause, d.Code, d.Class, want)
			}
		}
	}
	if postgres.Classify("op", nil) != nil {
		t.Error("nil became an error")
	}
}
