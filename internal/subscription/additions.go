package subscription

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"

	"github.com/jackc/pgx/v5"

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
	schema, key := s.target(c).schema, additionKey(a)
	if a.Table != "" {
		if err := s.addIndex(ctx, quote(schema, a.Table), quote(schema, key), a, redefined); err != nil {
			return err
		}
	}
	b := &pgx.Batch{}
	if a.Table == "" {
		b.Queue(prependPath, quote(schema))
		b.Queue(a.SQL)
	}
	b.Queue(s.Schema.SQL(`
		UPDATE settle.model_copies
		SET additions = additions || jsonb_build_object($2::text, $3::text), declared = declared || format('index %I on %I', $2::text, $4::text)
		WHERE id = $1::integer`), c.ID, key, a.SQL, a.Table)
	return s.Pool.SendBatch(ctx, b).Close()
}

// addIndex keeps a valid index of that name which an administrator made.
func (s Store) addIndex(ctx context.Context, table, index string, a engine.Addition, redefined bool) error {
	var (
		valid *bool
		how   string
	)
	err := s.Pool.QueryRow(ctx, `
		SELECT (SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass($2::text) AND indrelid = t.oid),
		       CASE relkind WHEN 'p' THEN '' ELSE 'CONCURRENTLY' END
		FROM pg_class t WHERE oid = $1::text::regclass`, table, index).Scan(&valid, &how)
	if err != nil || valid != nil && *valid && !redefined {
		return err
	}
	if valid != nil {
		if _, err := s.Pool.Exec(ctx, fmt.Sprintf("DROP INDEX %s %s", how, index)); err != nil {
			return err
		}
	}
	_, err = s.Pool.Exec(ctx, fmt.Sprintf("CREATE INDEX %s %s ON %s %s", how, quote(additionKey(a)), table, a.Definition))
	return err
}
