// Package eventstore keeps streams of events in PostgreSQL.
//
// The consumer uses it for every command, and it also works alone, inside a
// transaction of your own: [Store.Append] adds to several streams atomically,
// each at an expected version, and [Store.Load] reads one back. Appended events
// are queued for the relay in the same transaction.
package eventstore
