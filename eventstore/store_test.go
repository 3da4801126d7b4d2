package eventstore_test

import (
	"context"
	"fmt"
	"log"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/eventstore"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func Example() {
	env, done := testenv.ForExample()
	defer done()
	ctx, pool := context.Background(), env.Pool

	store, err := eventstore.New(eventstore.Options{Namespace: string(env.Namespace)})
	if err != nil {
		log.Panic(err)
	}
	cart := event.StreamID{Aggregate: "cart", ID: "42"}
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, err := store.Append(ctx, tx, eventstore.Write{Stream: cart, ExpectedVersion: 0, Events: []event.Record{
			{Type: "item_added", Data: []byte(`{"sku":"tea"}`)},
		}})
		return err
	})
	if err != nil {
		log.Panic(err)
	}
	for e, err := range store.Load(ctx, pool, cart, 0) {
		if err != nil {
			log.Panic(err)
		}
		fmt.Println(e.Version, e.Type, string(e.Data))
	}
	// Output: 1 item_added {"sku":"tea"}
}

type fixture struct {
	*testenv.Env
	t     *testing.T
	store *eventstore.Store
}

func newFixture(t *testing.T) fixture {
	t.Parallel()
	env := testenv.New(t)
	store, err := eventstore.New(eventstore.Options{Namespace: string(env.Namespace), MaxEventBytes: 100})
	if err != nil {
		t.Fatal(err)
	}
	return fixture{env, t, store}
}

func write(id string, expected int, data ...string) eventstore.Write {
	w := eventstore.Write{Stream: event.StreamID{Aggregate: "thing", ID: id}, ExpectedVersion: int64(expected)}
	for _, d := range data {
		w.Events = append(w.Events, event.Record{Type: "happened", Data: []byte(d)})
	}
	return w
}

// append commits whatever Append leaves in the transaction, even after an error.
func (f fixture) append(writes ...eventstore.Write) (appendErr error) {
	err := pgx.BeginFunc(f.t.Context(), f.Pool, func(tx pgx.Tx) error {
		_, appendErr = f.store.Append(f.t.Context(), tx, writes...)
		return nil
	})
	if err != nil {
		f.t.Errorf("the transaction was left unusable: %v", err)
	}
	return appendErr
}

func (f fixture) want(id string, after int, data ...string) {
	f.t.Helper()
	var got []string
	for e, err := range f.store.Load(f.t.Context(), f.Pool, write(id, 0).Stream, int64(after)) {
		got = append(got, string(e.Data))
		if err != nil || e.Version != int64(after+len(got)) {
			f.t.Fatalf("version %d after %d: %v", e.Version, len(got)-1, err)
		}
	}
	if !slices.Equal(got, data) {
		f.t.Fatalf("stream %s holds %.200q", id, fmt.Sprint(got))
	}
}

func TestAppendIsAllOrNothing(t *testing.T) {
	f := newFixture(t)
	const exact = `{"b": 9223372036854775807, "a": "\u0000é"}`
	if err := f.append(write("a", 0, exact, "2"), write("b", 0, "1")); err != nil {
		t.Fatal(err)
	}
	for want, cases := range map[errors.Code][]eventstore.Write{
		errors.CodeConcurrentWrite:  {write("b", 0, "2"), write("b", 2, "2"), write("b", 0), write("absent", 1, "1")},
		errors.CodeDuplicateInBatch: {write("a", 3, "4")},
		errors.CodeEncoding:         {write("b", 1, "{"), write("b", 1, "\"\xff\"")},
		errors.CodeInvalidIdentity:  {write("", 0, "1"), write("a\x00", 0, "1")},
		errors.CodeTooLarge:         {write("b", 1, strings.Repeat("1", 101))},
		errors.CodeInvalidState:     {write("b", -1, "1")},
	} {
		for _, bad := range cases {
			if err := f.append(write("a", 2, "3"), bad); errors.CodeOf(err) != want {
				t.Errorf("%+v: got %v, want %s", bad, err, want)
			}
		}
	}
	if err := f.append(write("a", 2, "3"), write("b", 1), write("absent", 0)); err != nil {
		t.Fatal(err)
	}
	f.want("a", 0, exact, "2", "3")
	f.want("a", 2, "3")
	f.want("b", 0, "1")
	f.want("absent", 0)
}

func TestOneOfManyRacingWritersWins(t *testing.T) {
	f := newFixture(t)
	const writers = 8
	codes := make([]errors.Code, writers)
	var group errgroup.Group
	for i := range writers {
		group.Go(func() error {
			// Each writes one stream and reads the other, and they name them in both orders.
			ids := [2]string{"x", "y"}
			codes[i] = errors.CodeOf(f.append(write(ids[i%2], 0, "1"), write(ids[1-i%2], 0)))
			return nil
		})
	}
	_ = group.Wait()
	slices.Sort(codes)
	if want := append([]errors.Code{""}, slices.Repeat([]errors.Code{errors.CodeConcurrentWrite}, writers-1)...); !slices.Equal(codes, want) {
		t.Fatalf("got %q", codes)
	}
}

func TestLongStreamLoadsWhole(t *testing.T) {
	f := newFixture(t)
	data := make([]string, 4000)
	for i := range data {
		data[i] = fmt.Sprint(i)
	}
	if err := f.append(write("a", 0, data...)); err != nil {
		t.Fatal(err)
	}
	f.want("a", 0, data...)
}
