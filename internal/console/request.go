package console

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/base/timespec"
)

// How many rows a list gives at a time.
const (
	defaultLimit = 50
	maxLimit     = 500
)

// unreadable blames the sender for a request that could not be read.
func unreadable(err error) error {
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge || err == nil {
		return err
	}
	return errors.Invalid("the request cannot be read: %w", err)
}

func parseForm(r *http.Request) error { return unreadable(r.ParseForm()) }

var errAmbiguousPath = errors.Invalid(
	`the path has an empty, "." or ".." part, or a slash inside an id: percent-encode the whole id, with %%2F for a slash and %%2E for a dot`)

// checkPath refuses a path that net/http would redirect or split anew, since
// the result could name another aggregate.
func checkPath(u *url.URL) error {
	routed := u.EscapedPath() // it turns %2F into a slash if the path has a byte that should have been escaped
	if routed != path.Clean(routed) || u.RawPath != "" && strings.Count(u.RawPath, "/") != strings.Count(routed, "/") {
		return errAmbiguousPath
	}
	return nil
}

// checkEscapedID refuses a command whose id spans several parts of the path.
// The route cannot do that with {id}, which does not match the id "/".
func checkEscapedID(r *http.Request) error {
	if strings.Count(r.URL.EscapedPath(), "/") > strings.Count(r.Pattern, "/") {
		return errAmbiguousPath
	}
	return nil
}

// checkQuery refuses what would otherwise be ignored: a misspelt filter would list
// more than was meant, and a dry_run in the query of a POST would be no dry run.
func checkQuery(r *http.Request, keys []string) error {
	if len(keys) == 0 && r.URL.RawQuery != "" {
		return errors.Invalid("this request takes no query; a POST takes any options as JSON in its body")
	}
	query, err := url.ParseQuery(r.URL.RawQuery)
	for _, key := range slices.Sorted(maps.Keys(query)) {
		switch {
		case !slices.Contains(keys, key):
			return errors.Invalid("the query has the unknown key %.40q; its keys are %s", key, strings.Join(keys, ", "))
		case len(query[key]) > 1:
			return errors.Invalid("the query has %s more than once", key)
		}
	}
	return unreadable(err)
}

// decode reads a request's JSON, or takes an empty body for {}. It refuses an
// unknown key, since a misspelt filter or dry_run would change more than was meant.
func decode[T any](r *http.Request) (value T, err error) {
	data, err := io.ReadAll(r.Body)
	data = bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\uFEFF")))
	if err != nil || len(data) == 0 {
		return value, unreadable(err)
	}
	if err := decodeStrictly(data, &value); err != nil {
		return value, unreadable(err)
	}
	return value, checkRepeats(json.NewDecoder(bytes.NewReader(data)))
}

// checkRepeats refuses an object, at any depth of the next value, that has a key
// twice in any letter case. Package json would ignore the first.
func checkRepeats(decoder *json.Decoder) error {
	opening, err := decoder.Token()
	if _, nested := opening.(json.Delim); !nested {
		return unreadable(err)
	}
	seen := map[string]bool{}
	for decoder.More() {
		if opening == json.Delim('{') {
			token, _ := decoder.Token() // the text has been decoded once, so this is a key
			key, _ := token.(string)
			if seen[strings.ToLower(key)] {
				return errors.Invalid("the body has the key %.40q more than once", key)
			}
			seen[strings.ToLower(key)] = true
		}
		if err := checkRepeats(decoder); err != nil {
			return err
		}
	}
	_, err = decoder.Token() // the closing bracket
	return unreadable(err)
}

func decodeStrictly[T any](data []byte, into *T) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(into)
	if err == nil && decoder.InputOffset() < int64(len(data)) {
		return errors.New("text follows the JSON object")
	}
	return err
}

// A strictFilter refuses an empty value, which would count as no condition: a
// script whose list of ids came out empty must not change every letter.
type strictFilter deadletter.Filter

// A nonEmpty is any other filter that refuses an empty value.
type nonEmpty[F any] struct{ value F }

func (f *nonEmpty[F]) UnmarshalJSON(data []byte) error {
	return cmp.Or(refuseEmpty(data), decodeStrictly(data, &f.value))
}

func refuseEmpty(data []byte) error {
	var members map[string]json.RawMessage
	if err := json.Unmarshal(data, &members); err != nil {
		return err
	}
	for name, value := range members {
		if text := string(bytes.Join(bytes.Fields(value), nil)); string(value) == `""` || text == "[]" || text == "null" {
			return errors.Invalid("the filter's %.40q is empty: leave it out to match any", name)
		}
	}
	return nil
}

func (f *strictFilter) UnmarshalJSON(data []byte) error {
	if err := refuseEmpty(data); err != nil {
		return err
	}
	var given struct {
		deadletter.Filter
		Since timespec.Instant `json:"since"`
		Until timespec.Instant `json:"until"`
	}
	err := decodeStrictly(data, &given)
	*f = strictFilter(given.Filter)
	f.Since, f.Until = given.Since.At, given.Until.At
	return err
}

func integer(r *http.Request, name string, fallback int64) (int64, error) {
	text := r.FormValue(name)
	if text == "" {
		return fallback, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 {
		return 0, errors.Invalid("%s must be a whole number, 0 or more, and is %.40q", name, text)
	}
	return n, nil
}

func limitOf(r *http.Request) (int, error) {
	n, err := integer(r, "limit", defaultLimit)
	if err != nil || n < 1 || n > maxLimit {
		return 0, errors.Invalid("limit must be from 1 to %d", maxLimit)
	}
	return int(n), nil
}

// timeOf returns the zero time if the value is missing.
func timeOf(r *http.Request, name string) (time.Time, error) {
	var m timespec.Instant
	if text := r.FormValue(name); text != "" {
		if err := m.UnmarshalText([]byte(text)); err != nil {
			return time.Time{}, errors.Invalid("%s: %w", name, err)
		}
	}
	return m.At, nil
}
