package subscription

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/settle/settle/internal/store/postgres"
)

// A catalog is what PostgreSQL's catalog said about a target's tables.
type catalog struct {
	text   string   // as selectCatalog returned it
	tables []traits // in the order of target.tables

	// unconfirmed says that statements were built from this catalog and no
	// inspection has answered since, as when they could not be prepared.
	unconfirmed bool
}

// The traits of a table say what could tell folded writes from single ones.
type traits struct {
	Entangled bool // a write to one row can affect or observe another row
	Deferred  bool // a constraint waits for the commit
	Computed  bool // an index or a generated column evaluates an expression on each version of a row
	Checks    []string
	Columns   map[string]column
}

type column struct {
	Type    string // as SQL, with its modifier
	Collate string // a COLLATE clause, or nothing
	NotNull bool
	Loose   bool // its collation takes different texts for equal
	Guarded bool // a domain or the size limit of an index may refuse a value
}

// catalogs holds the latest *catalog of each catalogKey. An entry is only a
// guess: every batch that depends on one has PostgreSQL confirm it under a lock.
var catalogs sync.Map

type catalogKey struct{ schema, model, tables string }

func (t target) catalogKey() catalogKey {
	return catalogKey{t.schema, t.model, strings.Join(t.qualifiedNames(), ", ")}
}

func (t target) qualifiedNames() []string {
	return postgres.Column(t.tables, func(table *table) string { return quote(t.schema, table.Name) })
}

// lastCatalog returns nil if the tables have not been inspected.
func (t target) lastCatalog() *catalog {
	entry, _ := catalogs.Load(t.catalogKey())
	known, _ := entry.(*catalog)
	return known
}

// selectCatalog returns SQL that describes the tables, and fails with stateChanged if $1 is another
// description. The tables are constants, so the catalog is read only after one of them has changed.
func (t target) selectCatalog() string {
	escape := strings.NewReplacer(`\`, `\\`, `'`, `''`)
	constants := postgres.Column(t.qualifiedNames(), func(name *string) string { return "E'" + escape.Replace(*name) + "'::regclass" })
	return t.service.SQL(`
		SELECT text, CASE WHEN text <> $1::text THEN ('the tables have changed to ' || text || left($1::text, 0))::integer END
		FROM settle.describe_tables(`) + strings.Join(constants, ", ") + `) AS text`
}

// stateChanged is the SQLSTATE of the cast by which selectCatalog fails. The cast
// takes $1 in, or the planner would evaluate it.
const stateChanged = "22P02"

// queueInspection locks the tables against new indexes, constraints and triggers, and reads the catalog.
// The writes that follow depend on the catalog expect, unless that is nil. With alone, they are one unit.
func (t target) queueInspection(b *pgx.Batch, expect *catalog, alone bool) {
	key := t.catalogKey()
	t.statement(b, "LOCK TABLE "+key.tables+" IN ROW EXCLUSIVE MODE")

	var expected *string
	if expect != nil {
		expected = &expect.text
	}
	b.Queue(t.selectCatalog(), expected).QueryRow(func(row pgx.Row) error {
		var found catalog
		err := row.Scan(&found.text, nil)
		switch {
		case postgres.State(err) == stateChanged:
			catalogs.Delete(key)
			changed := &pgconn.PgError{Severity: "ERROR", Code: stateChanged, Message: "the definition of its tables has changed"}
			if alone { // which cannot be tried in parts, and is not to blame
				changed.Code = "40001"
			}
			err = changed
		case err == nil && expect != nil:
			found.tables = expect.tables
		case err == nil:
			err = json.Unmarshal([]byte(found.text), &found.tables)
		}
		if err != nil {
			return fmt.Errorf("read model %s: %w", t.model, err)
		}
		catalogs.Store(key, &found)
		return nil
	})
}

func (c *catalog) deferred() bool {
	return slices.ContainsFunc(c.tables, func(t traits) bool { return t.Deferred })
}

// independent reports whether only the order of the steps within each row matters.
func (c *catalog) independent(t target, steps []step) bool {
	for i := range steps {
		if s := &steps[i]; !c.identifies(t, s) || c.tables[s.table].Entangled {
			return false
		}
	}
	return true
}

// identifies reports whether a step is to one row, which no step with another key can reach.
func (c *catalog) identifies(t target, s *step) bool {
	if s.Table == "" {
		return false
	}
	for part, name := range t.tables[s.table].Key {
		if !c.tables[s.table].Columns[name].canonical(s.Key[part]) {
			return false
		}
	}
	return true
}

// spellings match at most one JSON form of each value of a type.
var spellings = func() map[string]*regexp.Regexp {
	integer := regexp.MustCompile(`^(0|-?[1-9]\d*)$`)
	return map[string]*regexp.Regexp{
		"smallint": integer, "integer": integer, "bigint": integer, "numeric": integer,
		"boolean":                  regexp.MustCompile(`^(true|false)$`),
		"bytea":                    regexp.MustCompile(`^"\\\\x[0-9a-f]*"$`),
		"uuid":                     regexp.MustCompile(`^"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"$`),
		"date":                     regexp.MustCompile(`^"\d{4}-\d\d-\d\d"$`),
		"timestamp with time zone": regexp.MustCompile(`^"\d{4}-\d\d-\d\dT([01]\d|2[0-3]):\d\d:[0-5]\dZ"$`),
	}
}()

// canonical reports whether a JSON value is certain to differ, for PostgreSQL, from every other canonical one.
func (c column) canonical(value string) bool {
	if c.Type == "text" || strings.HasPrefix(c.Type, "character varying") { // which may cut trailing spaces
		return !c.Loose && strings.HasPrefix(value, `"`) && !strings.Contains(value, `\`) && !strings.HasSuffix(value, ` "`)
	}
	spelling := spellings[c.Type]
	return spelling != nil && spelling.MatchString(value)
}

// addsExactly reports whether adding integers to the column never rounds.
func (c column) addsExactly() bool {
	return c.Type == "bigint" || c.Type == "integer" || c.Type == "smallint" ||
		strings.HasPrefix(c.Type, "numeric") && !strings.ContainsAny(c.Type, "-[")
}
