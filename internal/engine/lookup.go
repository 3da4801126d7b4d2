package engine

import (
	"context"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine/lossless"
	"github.com/settle/settle/internal/wire"
)

// maxLookupKeyBytes limits the stored key of a lookup.
const maxLookupKeyBytes = 4 << 10

// LookupKey gives a key its stored form: plain text as it is, other strings
// quoted, and anything else as JSON.
func LookupKey(key any) (string, error) {
	if v := reflect.ValueOf(key); v.Kind() == reflect.String {
		text := v.String()
		if strings.HasPrefix(text, `"`) || wire.Printable(text, len(text)) != text {
			text = strconv.Quote(text)
		}
		return text, nil
	}
	data, err := lossless.Encode(key, lossless.Publish)
	return string(data), err
}

// LookupValue gives the value of a lookup its stored form, unless a part would be lost.
func LookupValue(pointer any) ([]byte, error) { return lossless.Encode(pointer, lossless.Store) }

// Lookup answers a lookup through the Env, and decodes the value into result.
// Fetch returns a pointer of the same type as result. The handler gets the value
// or the error only in its stored form, as it will in replay.
//
// A key or value that would not survive JSON fails the command, even if the
// handler ignores the error.
func (run *Run) Lookup(name string, key, result any, fetch func(context.Context) (any, error)) error {
	if err := wire.CheckName("lookup name", name); err != nil {
		return run.fail(err)
	}
	if _, err := lossless.For(reflect.TypeOf(result).Elem(), lossless.Store); err != nil {
		return run.fail(newerr.Repository(errors.CodeEncoding, "encode the value of the lookup "+name, err))
	}
	text, err := LookupKey(key)
	if err != nil {
		return run.fail(newerr.Repository(errors.CodeEncoding, "encode the key of the lookup "+name, readable(err)))
	}
	if len(text) > maxLookupKeyBytes {
		return run.fail(tooLarge("the key of the lookup %s is %d bytes, and the limit is %d", name, len(text), maxLookupKeyBytes))
	}
	answer, err := run.answer(name, text, func() (Lookup, error) {
		return run.env.Lookup(run.ctx, name, text, func(ctx context.Context) Lookup {
			value, err := fetchJSON(ctx, name, run.registry.MaxEventBytes, fetch)
			return Lookup{Name: name, Key: text, Value: value, Failure: FailureOf(err)}
		})
	})
	if err != nil {
		return err
	}
	if failure := answer.Failure; failure != nil {
		if failure.Code == errors.CodeEncoding {
			return run.fail(failure.Err())
		}
		return failure.Err()
	}
	if err := unmarshalAny(answer.Value, result); err != nil {
		return run.fail(newerr.Repository(errors.CodeEncoding, "decode the value of the lookup "+name, readable(err)))
	}
	return nil
}

// answer records what the Env says to a question, and asks it only once.
func (run *Run) answer(name, key string, ask func() (Lookup, error)) (Lookup, error) {
	if i := slices.IndexFunc(run.lookups, func(l Lookup) bool { return l.Name == name && l.Key == key }); i >= 0 {
		return run.lookups[i], nil
	}
	if run.envErr != nil {
		return Lookup{}, run.envErr
	}
	if len(run.lookups) == MaxLookups {
		return Lookup{}, run.fail(tooLarge("one command may make at most %d lookups, claims and releases", MaxLookups))
	}
	answer, err := ask()
	if err != nil {
		run.envErr = err
		return Lookup{}, err
	}
	answer.Name, answer.Key = name, key
	run.lookups = append(run.lookups, answer)
	return answer, run.fail(run.spend(len(answer.Value)))
}

func fetchJSON(ctx context.Context, name string, limit int, fetch func(context.Context) (any, error)) (data []byte, err error) {
	defer catch(&err, errors.CodePanic)
	value, err := fetch(ctx)
	if err != nil {
		return nil, err
	}
	data, err = LookupValue(value)
	if err != nil {
		return nil, newerr.Repository(errors.CodeEncoding, "encode the value of the lookup "+name, err)
	}
	if len(data) > limit {
		return nil, tooLarge("the value of the lookup %s is %d bytes, and the limit is %d", name, len(data), limit)
	}
	return data, nil
}
