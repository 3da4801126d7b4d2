package subscription

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
)

// additionKey is the name of the addition's index, if it has or gets one.
func additionKey(a engine.Addition) string {
	if a.Index != "" {
		return a.Index
	}
	return fmt.Sprintf("%.40s_%.6x_idx", asciiName(a.Table), sha256.Sum256([]byte(a.SQL)))
}

// asciiName keeps a generated name within PostgreSQL's 63 bytes.
func asciiName(name string) string {
	if len(name) != len([]rune(name)) {
		return "table"
	}
	return name
}

func additionsOf(m *engine.Subscriber) map[string]string {
	additions := map[string]string{}
	for _, a := range m.Additions {
		additions[additionKey(a)] = a.SQL
	}
	return additions
}

func encodeAdditions(m *engine.Subscriber) string {
	data, _ := json.Marshal(additionsOf(m)) // strings always encode
	return string(data)
}

// AddInPlace gives m's tables the indexes and comments that its declaration has
// gained. It holds up no write, unless the table is partitioned.
func (s Store) AddInPlace(ctx context.Context, m *engine.Subscriber) error {
	if len(m.Additions) == 0 {
		return nil
	}
	all, err := s.copiesOf(ctx, s.Pool, m.Name)
	c := all.aside(m.Name, m.Fingerprint)
	if all.serves(m) {
		c = all.live(m.Name)
	}
	if c == nil || c.Tables == nil {
		return err
	}
	// This transaction only makes processes take turns: CREATE INDEX CONCURRENTLY can be in none.
	return s.transact(ctx, "add the indexes of read model "+m.Name, func(tx pgx.Tx) error {
		var (
			locked  bool
			present map[string]string
		)
		err := tx.QueryRow(ctx, s.Schema.SQL(`SELECT pg_try_advisory_xact_lock('settle.model_copies'::regclass::oid::integer, -$1::integer)`), c.ID).Scan(&locked)
		if err != nil {
			return err
		}
		if err := tx.QueryRow(ctx, s.Schema.SQL(`SELECT additions FROM settle.model_copies WHERE id = $1::integer`), c.ID).Scan(&present); err != nil {
			return err
		}
		wanted := maps.Clone(present)
		maps.Copy(wanted, additionsOf(m))
		switch {
		case maps.Equal(wanted, present):
			return nil
		case !locked:
			return errBusy
		}
		if err := execDDL(ctx, tx, `SELECT`); err != nil { // lets go of the last snapshot, which the index would wait for
			return err
		}
		for _, a := range m.Additions {
			if before := present[additionKey(a)]; before != a.SQL {
				if err := s.add(ctx, c, a, before != ""); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func (s Store) add(ctx context.Context, c *modelCopy, a engine.Addition, redefined bool) error {
	b := &pgx.Batch{}
	if a.Table == "" {
		b.Queue(prependPath, quote(s.target(c).schema))
		b.Queue(a.SQL)
	} else if err := s.addIndex(ctx, b, c, a, redefined); err != nil {
		return err
	}
	b.Queue(s.Schema.SQL(`UPDATE settle.model_copies SET additions = additions || jsonb_build_object($2::text, $3::text) WHERE id = $1::integer`),
		c.ID, additionKey(a), a.SQL)
	return s.Pool.SendBatch(ctx, b).Close()
}

// selectIndexPart gives the index $3 on the table $2 of the copy $1 as in model_copies.declared, or NULL.
const selectIndexPart = `
	SELECT jsonb_object_agg(part, definition) FROM settle.copy_tables($1::integer) t, settle.table_parts(t.id, '')
	WHERE part = format('index %I on %I', $3::text, $2::text)`

// addIndex creates an index, and queues the record that it is the declaration's.
// A valid index of that name which an administrator made is kept, and stays theirs.
func (s Store) addIndex(ctx context.Context, b *pgx.Batch, c *modelCopy, a engine.Addition, redefined bool) error {
	var (
		schema, key  = s.target(c).schema, additionKey(a)
		table, index = quote(schema, a.Table), quote(schema, key)

		valid  *bool
		how    string
		byHand bool
	)
	err := s.Pool.QueryRow(ctx, s.Schema.SQL(`
		SELECT (SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass($5::text) AND indrelid = r.oid),
		       CASE relkind WHEN 'p' THEN '' ELSE 'CONCURRENTLY' END,
		       EXISTS (SELECT FROM settle.model_copies WHERE id = $1::integer AND NOT declared @> (`+selectIndexPart+`))
		FROM pg_class r WHERE oid = $4::text::regclass`), c.ID, a.Table, key, table, index).Scan(&valid, &how, &byHand)
	switch {
	case err != nil:
		return err
	case byHand && redefined:
		return newerr.InvalidState("read model %s redefines the index %q, which was made or changed by hand: drop it first", c.Name, key)
	case valid != nil && *valid && !redefined:
		return nil
	}
	if valid != nil {
		if _, err := s.Pool.Exec(ctx, fmt.Sprintf("DROP INDEX %s %s", how, index)); err != nil {
			return err
		}
	}
	b.Queue(s.Schema.SQL(`UPDATE settle.model_copies SET declared = declared || coalesce((`+selectIndexPart+`), '{}') WHERE id = $1::integer`), c.ID, a.Table, key)
	_, err = s.Pool.Exec(ctx, fmt.Sprintf("CREATE INDEX %s %s ON %s %s", how, quote(key), table, a.Definition))
	return err
}
