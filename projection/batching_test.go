package projection_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/client"
	"github.com/settle/settle/event"
	"github.com/settle/settle/eventstore"
	"github.com/settle/settle/projection"
)

// A change is one random write to the table t, both as calls and as plain SQL.
type change struct {
	write func(*projection.Writer)
	sql   string // an UPDATE or DELETE
	orNew string // runs if sql finds no row
}

func randomChange(random *rand.Rand, verbs []string) change {
	id, n := random.IntN(3), int64(random.IntN(9)-3)
	where := fmt.Sprint(" WHERE id = ", id)
	upsert := func(value any, from string, write func(*projection.Writer)) change {
		return change{write, fmt.Sprint("UPDATE t SET n = ", from, value, where), fmt.Sprintf("INSERT INTO t (id, n) VALUES (%d, %v)", id, value)}
	}
	const sum = "coalesce(n, 0) + "
	switch verbs[random.IntN(len(verbs))] {
	case "set":
		return upsert(n, "", func(w *projection.Writer) { w.Row("t", id).Set("n", n) })
	case "respell":
		return upsert(n, "", func(w *projection.Writer) { w.Row("t", fmt.Sprint("0", id)).Set("n", n) })
	case "null":
		return upsert("NULL", "", func(w *projection.Writer) { w.Row("t", id).Set("n", nil) })
	case "add":
		return upsert(n, sum, func(w *projection.Writer) { w.Row("t", id).Add("n", n) })
	case "decimal":
		amount := fmt.Sprint(n, ".26")
		return upsert(amount+"::numeric(2, 1)", sum, func(w *projection.Writer) { w.Row("t", id).AddDecimal("n", amount) })
	case "float":
		amount := float64(n) * 1e7 / 3
		return upsert(fmt.Sprintf("'%v'::real", amount), sum, func(w *projection.Writer) { w.Row("t", id).AddFloat("n", amount) })
	case "update":
		return change{write: func(w *projection.Writer) { w.Update("t", id).Add("n", n) }, sql: fmt.Sprint("UPDATE t SET n = ", sum, n, where)}
	case "exec":
		const halve = "UPDATE t SET n = n / 2"
		return change{write: func(w *projection.Writer) { w.Exec(halve) }, sql: halve}
	default:
		return change{write: func(w *projection.Writer) { w.Row("t", id).Delete() }, sql: "DELETE FROM t" + where}
	}
}

// The oracle runs each command as plain SQL, in a transaction and a schema of its own.
func TestAnyBatchingGivesTheSameVerdictsAndRows(t *testing.T) {
	t.Parallel()
	const table = `CREATE TABLE t (id int PRIMARY KEY, `
	for name, c := range map[string]batchingCase{
		"check":             {tables: table + `n int CHECK (n >= -2))`, verbs: "set"},
		"check of sums":     {tables: table + `n int, most int DEFAULT 6, CHECK (n BETWEEN -2 AND most))`, verbs: "add"},
		"every verb":        {tables: table + `n int CHECK (n < 7))`, verbs: "set add add update delete"},
		"not null":          {tables: table + `n int NOT NULL)`, verbs: "set set set null"},
		"overflow":          {tables: table + `n numeric(1))`, verbs: "add"},
		"rounding":          {tables: table + `n numeric(2, 1))`, verbs: "decimal add"},
		"floats":            {tables: table + `n real)`, verbs: "float add add"},
		"spellings":         {tables: table + `n int)`, verbs: "set respell add"},
		"statements":        {tables: table + `n int CHECK (n < 7))`, verbs: "add add exec"},
		"generated":         {tables: table + `n int, g int GENERATED ALWAYS AS (6 / n) STORED)`, verbs: "set"},
		"expression index":  {tables: table + `n int); CREATE INDEX ON t ((6 / n))`, verbs: "set"},
		"unique":            {tables: table + `n int UNIQUE)`, verbs: "set set set delete"},
		"partial unique":    {tables: table + `n int); CREATE UNIQUE INDEX ON t ((true)) WHERE n > 3`, verbs: "set"},
		"exclusion":         {tables: table + `n int, EXCLUDE (n WITH =))`, verbs: "set"},
		"deferred":          {tables: table + `n int UNIQUE DEFERRABLE INITIALLY DEFERRED)`, verbs: "set"},
		"foreign key":       {tables: table + `n int REFERENCES t)`, verbs: "set null delete"},
		"index added later": {tables: table + `n int)`, verbs: "set", addedLater: `DELETE FROM t; CREATE UNIQUE INDEX ON t (n)`},
		"trigger added later": {tables: table + `n int, seen bigint)`, verbs: "set add", addedLater: `
			CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN NEW.seen := coalesce(OLD.seen, 0) + (SELECT coalesce(sum(n), 0) FROM t); RETURN NEW; END';
			CREATE TRIGGER see BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION see()`},
	} {
		t.Run(name, func(t *testing.T) {
			eachKind(t, func(t *testing.T, kind declare) { c.run(t, kind, uint64(len(name))) })
		})
	}
}

type batchingCase struct{ tables, verbs, addedLater string }

// run makes random changes in bursts of random sizes. Where an inline model refuses a
// command, an async one holds the event, which has an aggregate to itself.
func (c batchingCase) run(t *testing.T, kind declare, seed uint64) {
	random := rand.New(rand.NewPCG(1, seed))
	commands := make([][]change, 48)
	for i := range commands {
		for range 1 + random.IntN(4)/3 {
			commands[i] = append(commands[i], randomChange(random, strings.Fields(c.verbs)))
		}
	}
	m := kind("m", c.tables)
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
		for _, change := range commands[e.Data.N] {
			change.write(w)
		}
	})
	r := newRig(t)
	r.Serve(app(m))
	oracle := r.Namespace + "_oracle"
	in := func(schema string, changes ...change) error {
		return pgx.BeginFunc(t.Context(), r.Pool, func(tx pgx.Tx) error {
			for _, change := range append([]change{{sql: "SET LOCAL search_path TO " + schema}}, changes...) {
				tag, err := tx.Exec(t.Context(), change.sql)
				if err == nil && tag.RowsAffected() == 0 && change.orNew != "" {
					_, err = tx.Exec(t.Context(), change.orNew)
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	r.must(in(oracle, change{sql: "CREATE SCHEMA " + oracle}, change{sql: c.tables}))
	t.Cleanup(func() {
		_, err := r.Pool.Exec(context.Background(), "DROP SCHEMA "+oracle+" CASCADE")
		r.must(err)
	})

	send, selectApplied := r.sendBurst, `SELECT data ->> 'n' FROM settle.events`
	if r.rows(`SELECT kind FROM settle.subscriptions`) == "(async)" {
		send, selectApplied = r.appendBurst, selectApplied+` WHERE stream NOT IN (SELECT stream FROM settle.held_events)`
	}

	var applied []string
	for from := 0; from < len(commands); {
		to := min(from+1+random.IntN(12), len(commands))
		for i := from; i < to; i++ {
			if in(oracle, commands[i]...) == nil {
				applied = append(applied, fmt.Sprintf("(%d)", i))
			}
		}
		send(from, to)
		slices.Sort(applied)
		r.expect(selectApplied, strings.Join(applied, " "))
		r.expect(`SELECT * FROM t`, r.rows(`SELECT * FROM `+oracle+`.t`))
		if t.Failed() {
			t.Fatalf("after commands %d to %d", from, to-1)
		}
		if from == 0 && c.addedLater != "" {
			r.must(in(oracle, change{sql: c.addedLater}))
			r.must(in(r.Namespace+"_read", change{sql: c.addedLater}))
		}
		from = to
	}
}

// sendBurst returns once the commands with some numbers have their verdicts.
func (r rig) sendBurst(from, to int) {
	var burst []client.Command
	for i := from; i < to; i++ {
		burst = append(burst, client.Command{Aggregate: "counter", Name: "count", AggregateID: "a", Body: count{N: int64(i)}})
	}
	for result := range r.Client.PublishAll(r.t.Context(), slices.Values(burst)) {
		r.must(result.Err)
	}
	r.await(`SELECT (SELECT count(*) FROM settle.events) + (SELECT count(*) FROM settle.dead_letters)`, fmt.Sprintf("(%d)", to))
}

// appendBurst commits the events with some numbers at once, and returns when the async model has passed them.
func (r rig) appendBurst(from, to int) {
	var burst []eventstore.Write
	for i := from; i < to; i++ {
		burst = append(burst, eventstore.Write{
			Stream: event.StreamID{Aggregate: "counter", ID: fmt.Sprintf("%02d", i)},
			Events: []event.Record{{Type: "counted", Data: fmt.Appendf(nil, `{"n":%d}`, i)}},
		})
	}
	store, err := eventstore.New(eventstore.Options{Namespace: r.Namespace})
	r.must(err)
	r.must(pgx.BeginFunc(r.t.Context(), r.Pool, func(tx pgx.Tx) error {
		_, err := store.Append(r.t.Context(), tx, burst...)
		return err
	}))
	r.await(`SELECT position FROM settle.model_copies`, fmt.Sprintf("(%d)", to))
}

func TestAnEventsWritesMeetAUniqueIndexInTheirOrder(t *testing.T) {
	eachKind(t, testWritesMeetAUniqueIndexInOrder)
}

func testWritesMeetAUniqueIndexInOrder(t *testing.T, kind declare) {
	m := kind("m", `
		CREATE TABLE cards (id bigint PRIMARY KEY, customer text NOT NULL, main boolean NOT NULL);
		CREATE UNIQUE INDEX ON cards (customer) WHERE main`)
	projection.On(m, func(w *projection.Writer, e event.Of[counted]) {
		w.Update("cards", e.Data.N+1).Set("main", false)
		w.Row("cards", e.Data.N).Set("customer", e.AggregateID)
		w.Row("cards", e.Data.N).Set("main", true)
	})
	r := newRig(t)
	r.Serve(app(m))
	for _, card := range []int64{3, 2, 1} {
		r.Send("counter", "count", "ann", count{N: card})
	}
	r.Wait()
	r.expect(`SELECT id, main FROM cards`, "(1,t) (2,f) (3,f)")
}

func TestARenameThroughATakenAddressIsRefusedInAnyBatch(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	stop := r.Serve(app(users(projection.Inline, uniqueUsers)))
	r.must(r.claim("bob", "x"))
	stop() // so that Ann's commands wait together
	for _, address := range []string{"a", "x", "y"} {
		_, err := r.Client.Publish(t.Context(), client.Command{Aggregate: "counter", Name: "count", AggregateID: "ann", Body: count{Note: address}})
		r.must(err)
	}
	r.Serve(app(users(projection.Inline, uniqueUsers)))
	r.Wait()
	r.expect(`SELECT data ->> 'note' FROM settle.events WHERE stream = 'counter/ann'`, "(a) (y)")
	r.expect(`SELECT * FROM users`, "(ann,y) (bob,x)")
}
