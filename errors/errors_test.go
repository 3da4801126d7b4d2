package errors_test

import (
	"fmt"
	"io"
	"testing"

	"pgregory.net/rapid"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
)

func ExampleDescribe() {
	err := fmt.Errorf("withdraw: %w", errors.Rejected("balance is %d", 5))
	d := errors.Describe(err)
	fmt.Println(d.Code, d.Class, "-", err)
	d = errors.Describe(io.EOF)
	fmt.Println(d.Code, d.Class)
	// Output:
	// rejected permanent - withdraw: balance is 5
	// other retryable
}

func TestEveryCodeHasItsTypeAndClass(t *testing.T) {
	for _, group := range []struct {
		make      func(errors.Code) error
		is        func(error) bool
		retryable []errors.Code
		permanent []errors.Code
	}{
		{
			func(c errors.Code) error { return newerr.Repository(c, "op", io.EOF) }, is[*errors.RepositoryError],
			[]errors.Code{"concurrent_write", "not_found"},
			[]errors.Code{"model", "unreadable_history", "encoding", "invalid_identity", "invalid_state", "duplicate_in_batch"},
		},
		{
			func(c errors.Code) error { return newerr.Lock(c, "op", io.EOF) }, is[*errors.LockError],
			[]errors.Code{"lock_busy", "lock_expired", "lock_acquire_failed", "lock_release_failed"},
			[]errors.Code{"lock_poisoned"},
		},
		{
			func(c errors.Code) error { return newerr.Handler(c, io.EOF) }, is[*errors.HandlerError],
			[]errors.Code{"timeout", "unavailable", "other"},
			[]errors.Code{"rejected", "unauthorized", "unknown_command", "malformed", "invalid", "too_large", "id_conflict", "version_mismatch", "panic", "crashed"},
		},
	} {
		for class, codes := range map[errors.Class][]errors.Code{errors.Retryable: group.retryable, errors.Permanent: group.permanent} {
			for _, code := range codes {
				err := fmt.Errorf("wrapped: %w", group.make(code))
				if d := errors.Describe(err); d.Code != code || d.Class != class || !group.is(err) || !errors.Is(err, io.EOF) {
					t.Errorf("%s: got %+v", code, d)
				}
			}
		}
	}
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func TestDescribe(t *testing.T) {
	for name, c := range map[string]struct {
		err  error
		want string
	}{
		"nil":                  {nil, " "},
		"text is not read":     {errors.New("rejected: permanent"), "other retryable"},
		"typed nil":            {(*errors.LockError)(nil), "other retryable"},
		"literal":              {&errors.HandlerError{Detail: errors.Detail{Code: errors.CodeInvalid}}, "invalid permanent"},
		"outermost counts":     {errors.Unavailable("waiting: %w", errors.Rejected("no")), "unavailable retryable"},
		"storage":              {newerr.Storage(errors.Permanent, "", nil), "storage permanent"},
		"transport":            {errors.Transport(errors.Retryable, "", nil), "transport retryable"},
		"permanent part wins":  {errors.Join(io.EOF, errors.Rejected("no")), "rejected permanent"},
		"fault over rejection": {errors.Join(errors.Rejected("no"), errors.Unauthorized("no")), "unauthorized permanent"},
		"attempt over waiting": {fmt.Errorf("%w, %w", errors.Unavailable("later"), io.EOF), "other retryable"},
	} {
		if d := errors.Describe(c.err); fmt.Sprint(d.Code, " ", d.Class) != c.want {
			t.Errorf("%s: got %+v, want %s", name, d, c.want)
		}
	}
}

func TestOrderOfJoinedErrorsDoesNotMatter(t *testing.T) {
	parts := rapid.SampledFrom([]error{
		nil, io.EOF, errors.Rejected("a"), errors.Invalid("b"), errors.Unavailable("c"), errors.Unauthorized("d"),
		newerr.HandlerAt(errors.StageSchema, errors.CodeInvalid, nil), newerr.Lock(errors.CodeLockBusy, "", nil),
		newerr.Storage(errors.Retryable, "", nil), newerr.Storage(errors.Permanent, "", nil),
	})
	rapid.Check(t, func(t *rapid.T) {
		errs := rapid.SliceOfN(parts, 2, 6).Draw(t, "parts")
		shuffled := rapid.Permutation(errs).Draw(t, "shuffled")
		a, b := errors.Describe(errors.Join(errs...)), errors.Describe(errors.Join(shuffled[0], errors.Join(shuffled[1:]...)))
		if a.Code != b.Code || a.Class != b.Class || a.Stage != b.Stage {
			t.Fatalf("%+v, then %+v", a, b)
		}
	})
}
