package postgres

import (
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Calls are SQL functions that run in order as one statement, after [PinPlans]. A
// statement costs both sides more than most functions do, so a transaction is set up by one.
type Calls struct {
	sql  string
	args []any
}

// Add appends a call, in which each ? stands for the next argument.
func (c *Calls) Add(call string, args ...any) {
	for _, arg := range args {
		c.args = append(c.args, arg)
		call = strings.Replace(call, "?", "$"+strconv.Itoa(len(c.args)), 1)
	}
	c.sql += ", " + call
}

// Begin queues the start of a transaction, and the calls. Each later statement sees
// what committed while the one before it waited for a lock, whatever the database's default is.
func (c *Calls) Begin(b *pgx.Batch, schema Schema) {
	b.Queue(`BEGIN ISOLATION LEVEL READ COMMITTED`)
	c.Queue(b, schema)
}

// Queue adds the statement that makes the calls.
func (c *Calls) Queue(b *pgx.Batch, schema Schema) { b.Queue(PinPlans+schema.SQL(c.sql), c.args...) }
