// Package respond writes the answers of the JSON API.
package respond

import (
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

const maxMessage = 2000

// A ProblemError is why a request was not carried out.
type ProblemError struct {
	Status  int    `json:"-"`
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (p *ProblemError) Error() string { return p.Message }

var codes = map[int]string{
	http.StatusBadRequest:            "bad_request",
	http.StatusUnauthorized:          "unauthorized",
	http.StatusForbidden:             "forbidden",
	http.StatusNotFound:              "not_found",
	http.StatusMethodNotAllowed:      "method_not_allowed",
	http.StatusConflict:              "conflict",
	http.StatusRequestEntityTooLarge: "too_large",
	http.StatusUnsupportedMediaType:  "unsupported_media_type",
	http.StatusServiceUnavailable:    "unavailable",
	http.StatusInternalServerError:   "internal",
}

// Problemf returns a ProblemError with the code that goes with an HTTP status.
func Problemf(status int, format string, args ...any) *ProblemError {
	return &ProblemError{Status: status, Code: codes[status], Message: wire.Printable(fmt.Sprintf(format, args...), maxMessage)}
}

// ProblemOf gives any error a status, from its type and class.
func ProblemOf(err error) *ProblemError {
	if problem, ok := errors.AsType[*ProblemError](err); ok {
		return problem
	}
	if limit, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return Problemf(http.StatusRequestEntityTooLarge, "the request's body is over the limit of %d bytes", limit.Limit)
	}
	detail, status := errors.Describe(err), http.StatusInternalServerError
	switch detail.Code {
	case errors.CodeNotFound:
		status = http.StatusNotFound
	case errors.CodeInvalid, errors.CodeInvalidIdentity, errors.CodeMalformed:
		status = http.StatusBadRequest
	case errors.CodeTooLarge:
		status = http.StatusRequestEntityTooLarge
	case errors.CodeInvalidState:
		status = http.StatusConflict
	default:
		if detail.Class == errors.Retryable {
			status = http.StatusServiceUnavailable
		}
	}
	return Problemf(status, "%v", err)
}

// Error answers with {"error": {"code", "message"}}.
func Error(w http.ResponseWriter, err error) {
	problem := ProblemOf(err)
	JSON(w, problem.Status, struct {
		Error *ProblemError `json:"error"`
	}{problem})
}

// JSON answers with one value.
func JSON[T any](w http.ResponseWriter, status int, value T) {
	data, err := json.Marshal(value)
	if err != nil {
		status, data = http.StatusInternalServerError, []byte(`{"error":{"code":"internal","message":"the answer cannot be written as JSON"}}`)
	}
	w.Header().Set("Content-Type", "application/json")
	if status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	w.WriteHeader(status)
	_, _ = w.Write(append(data, '\n')) // the caller may have hung up
}
