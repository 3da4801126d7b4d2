package errors

import (
	"cmp"
	"reflect"
)

// Describe classifies any error. It returns the zero Detail for nil.
//
// In a chain of wrapped errors, the outermost of this package's errors decides.
// A chain with none is a retryable [CodeOther]. Among joined errors a permanent
// part wins, since no retry can cure it, and the order of the parts never
// matters.
func Describe(err error) Detail {
	if err == nil {
		return Detail{}
	}
	for e := err; e != nil && !isNilPointer(e); {
		switch link := e.(type) { //nolint:errorlint // This is the walk that errors.As would do, with a rule for joins.
		case interface{ detail() Detail }:
			return link.detail().complete()
		case interface{ Unwrap() []error }:
			if d := gravest(link.Unwrap()); d.Code != "" {
				return d
			}
			e = nil
		default:
			e = Unwrap(e)
		}
	}
	return detailFor(CodeOther, "", err)
}

// CodeOf returns the code that [Describe] finds.
func CodeOf(err error) Code { return Describe(err).Code }

// IsRetryable reports whether err is an error that trying again may cure.
func IsRetryable(err error) bool { return Describe(err).Class == Retryable }

// complete fills in the fields that a Detail written as a literal may lack.
func (d Detail) complete() Detail {
	d.Code = cmp.Or(d.Code, CodeOther)
	if d.Class != Retryable && d.Class != Permanent {
		d.Class = d.Code.class()
	}
	d.Stage = cmp.Or(d.Stage, d.Code.stage())
	return d
}

func gravest(parts []error) Detail {
	var worst Detail
	for _, part := range parts {
		d := Describe(part)
		if cmp.Or(cmp.Compare(d.severity(), worst.severity()), cmp.Compare(worst.Code, d.Code), cmp.Compare(worst.Stage, d.Stage),
			cmp.Compare(d.RetryAfter, worst.RetryAfter)) > 0 {
			worst = d
		}
	}
	return worst
}

// severity ranks the parts of a join. A fault outranks a business rejection, so
// that the fault is never recorded as a mere rejection. An error that spends
// attempts outranks one that waits, so that a join cannot wait for ever by accident.
func (d Detail) severity() int {
	switch {
	case d.Code == "":
		return 0
	case d.Class == Permanent && d.Code != CodeRejected:
		return 5
	case d.Class == Permanent:
		return 4
	case d.Code == CodeUnavailable:
		return 1
	case d.Code == CodeOther:
		return 2
	default:
		return 3
	}
}

func isNilPointer(err error) bool {
	v := reflect.ValueOf(err)
	return v.Kind() == reflect.Pointer && v.IsNil()
}
