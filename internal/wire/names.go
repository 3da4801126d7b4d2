// Package wire is Settle as seen from NATS: the names of subjects, streams and
// headers. It does no I/O and links no NATS client; package broker does.
package wire

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// DefaultNamespace is the namespace of a service that names none.
const DefaultNamespace Namespace = "settle"

// A Namespace prefixes a service's subjects and streams, and names its
// PostgreSQL schema.
type Namespace string

var namespacePattern = regexp.MustCompile(`^[a-z][a-z0-9_]{0,30}$`)

// ParseNamespace checks a namespace. The empty string gives the default.
func ParseNamespace(s string) (Namespace, error) {
	s = cmp.Or(s, string(DefaultNamespace))
	if !namespacePattern.MatchString(s) {
		return "", fmt.Errorf("namespace %q must be a lower-case letter followed by up to 30 lower-case letters, digits or underscores", s)
	}
	if strings.HasPrefix(s, "pg_") {
		return "", fmt.Errorf("namespace %q starts with pg_, which PostgreSQL keeps for its own schemas", s)
	}
	return Namespace(s), nil
}

// CommandStream names the work queue of commands.
func (n Namespace) CommandStream() string { return n.stream("COMMANDS") }

// EventStream names the stream of published events.
func (n Namespace) EventStream() string { return n.stream("EVENTS") }

// DeadLetterStream names the stream of unresolved dead letters.
func (n Namespace) DeadLetterStream() string { return n.stream("DEAD_LETTERS") }

func (n Namespace) stream(kind string) string { return strings.ToUpper(string(n)) + "_" + kind }

// Source returns the ce-source of the namespace's events and verdicts.
func (n Namespace) Source() string { return "/" + string(n) }

// CommandSubject returns the canonical subject of a command.
func (n Namespace) CommandSubject(aggregate, command, id string) string {
	return string(n) + ".cmd." + aggregate + "." + command + "." + EscapeID(id)
}

// EventSubject returns the subject of an event.
func (n Namespace) EventSubject(aggregate, event, id string) string {
	return string(n) + ".evt." + aggregate + "." + event + "." + EscapeID(id)
}

// DeadLetterSubject returns the subject of a dead letter. The code may be "*".
func (n Namespace) DeadLetterSubject(code string, id int64) string {
	return string(n) + ".dlq." + code + "." + strconv.FormatInt(id, 10)
}
