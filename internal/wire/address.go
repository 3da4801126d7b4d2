package wire

import (
	"fmt"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
)

// An Address is a command's subject, taken apart. Nothing in it has been checked.
type Address struct {
	Aggregate string
	Command   string
	Spelling  string // of the id, as the producer wrote it
	Tail      string // the three together: all that follows "<namespace>.cmd."
}

// ParseAddress takes apart a command's subject, either as it was published or
// as the stream stored it. Parts that the subject lacks are empty.
func (n Namespace) ParseAddress(subject string) Address {
	rest := strings.TrimPrefix(subject, string(n))
	if stored, ok := strings.CutPrefix(rest, "."+firstToken); ok {
		_, stored, _ = strings.Cut(stored, ".") // the rest of the partitioning's token
		_, rest, _ = strings.Cut(stored, ".")
	} else {
		rest = strings.TrimPrefix(rest, ".cmd.")
	}
	a := Address{Tail: rest}
	a.Aggregate, rest, _ = strings.Cut(rest, ".")
	a.Command, a.Spelling, _ = strings.Cut(rest, ".")
	return a
}

// Lane names the queue in which the command keeps its order.
func (a Address) Lane() string { return a.Aggregate + "." + a.Spelling }

// Subject returns the subject that the producer published to.
func (n Namespace) Subject(a Address) string { return string(n) + ".cmd." + a.Tail }

// RedriveSubject returns where to send the redrive of a command. If no subject
// could name the aggregate, it returns one that lands in the extra partition.
func (n Namespace) RedriveSubject(aggregate, command, id string) string {
	if CheckName("", aggregate) != nil || CheckID("", id) != nil {
		return string(n) + ".cmd.redrive"
	}
	if CheckName("", command) != nil {
		command = "redrive"
	}
	return n.CommandSubject(aggregate, command, id)
}

// ID decodes the aggregate's id, and says whether its spelling is the canonical one.
func (a Address) ID() (id string, canonical bool, err error) {
	if a.Spelling == "" {
		return "", false, newerr.Repository(errors.CodeInvalidIdentity, "",
			fmt.Errorf("the subject ends in %q, and must end in <aggregate>.<command>.<id>", Printable(a.Tail, MaxIDBytes)))
	}
	id = UnescapeID(a.Spelling)
	if err := CheckID("aggregate id", id); err != nil {
		return "", false, err
	}
	return id, EscapeID(id) == a.Spelling, nil
}
