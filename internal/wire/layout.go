package wire

import (
	"hash/fnv"
	"slices"
	"strconv"
	"strings"
)

const (
	// firstToken is the Token of a stream whose count has never been changed.
	firstToken = "part"

	// strayFilter matches the subjects with too few or too many tokens, which the stream stores as
	// they came. It is not the stream's own subject: the server takes a consumer with that filter
	// to want every message, and then removes none that others ack.
	strayFilter = "*.cmd.>"
)

// A Partitioning is one way in which the command stream files commands. It stores each as
// "<namespace>.<Token>.<partition>.<aggregate>.<command>.<id>". A change of the count changes
// the token too, so a command's subject says by which count it was filed.
type Partitioning struct {
	Token string `json:"token"`
	Count int    `json:"count"`
}

// FirstPartitioning returns the partitioning of a new stream.
func FirstPartitioning(count int) Partitioning { return Partitioning{firstToken, count} }

// LaterPartitioning returns the partitioning of a stream whose count has been changed.
func LaterPartitioning(count int) Partitioning {
	return Partitioning{firstToken + strconv.Itoa(count), count}
}

// PartitioningOf returns a partitioning that would read a stored command. The first token
// names no count, so it gives one partition, which reads them all. A stray has none.
func (n Namespace) PartitioningOf(subject string) (_ Partitioning, ok bool) {
	token, _, _ := strings.Cut(strings.TrimPrefix(subject, string(n)+"."), ".")
	if token == firstToken {
		return FirstPartitioning(1), true
	}
	count, _ := strconv.Atoi(strings.TrimPrefix(token, firstToken)) // nonsense fails the comparison
	return LaterPartitioning(count), count > 0 && token == LaterPartitioning(count).Token
}

// StoredFilter matches the commands whose tail matches a filter, in any partition of any partitioning.
func (n Namespace) StoredFilter(tail string) string { return string(n) + ".*.*." + tail }

// A Layout says which stored commands each partition's owner reads. One NATS consumer gets all of
// an aggregate's commands, however they were filed, so the stream's own order holds for them.
type Layout struct {
	// Whole lists the partitionings of which every command is read. There are several while the count changes.
	Whole []Partitioning `json:"whole"`

	// Under the tokens of Earlier partitionings, only the Carried lanes are read. Those
	// are the lanes that still had a command at or below the sequence Through.
	Earlier []string `json:"earlier,omitempty"`
	Carried []string `json:"carried,omitempty"`
	Through uint64   `json:"through,omitempty"`
}

// Partitions returns how many partitions have an owner, besides the one for strays. It is the
// greatest common divisor of the counts: an aggregate's partitions all leave the same remainder by it.
func (l Layout) Partitions() (divisor int) {
	for _, p := range l.Whole {
		for count := p.Count; count != 0; {
			divisor, count = count, divisor%count
		}
	}
	return divisor
}

// With returns the layout that also reads every command of the partitionings.
func (l Layout) With(partitionings ...Partitioning) Layout {
	for _, p := range partitionings {
		if !slices.Contains(l.Whole, p) {
			l.Whole = append(slices.Clone(l.Whole), p)
			l.Earlier = slices.DeleteFunc(slices.Clone(l.Earlier), func(token string) bool { return token == p.Token })
		}
	}
	return l
}

// Only returns the layout that reads every command of one partitioning, and of the others only the
// lanes that have a command up to a sequence. It reports false if no filters can say that.
func (l Layout) Only(p Partitioning, lanes []string, through uint64) (_ Layout, ok bool) {
	next := Layout{Whole: []Partitioning{p}}
	if len(lanes) == 0 {
		return next, true
	}
	next.Earlier, next.Carried, next.Through = slices.Clone(l.Earlier), lanes, through
	for _, other := range l.Whole {
		if other != p && !slices.Contains(next.Earlier, other.Token) {
			next.Earlier = append(next.Earlier, other.Token)
		}
	}
	// A filter travels as JSON, which turns bytes that are not UTF-8 into U+FFFD.
	unnamed := func(lane string) bool {
		return strings.ContainsRune(lane, '\uFFFD') || slices.ContainsFunc(strings.Split(lane, "."), func(token string) bool { return token == "*" || token == ">" })
	}
	return next, !slices.Contains(next.Earlier, p.Token) && !slices.ContainsFunc(lanes, unnamed)
}

// Filters returns the subjects that a partition's consumer reads. The partition
// numbered [Layout.Partitions] is the one for strays.
func (l Layout) Filters(n Namespace, partition int) (filters []string) {
	partitions := l.Partitions()
	if partition == partitions {
		return []string{strayFilter}
	}
	for _, p := range l.Whole {
		prefix := string(n) + "." + p.Token + "."
		if partitions == 1 {
			filters = append(filters, prefix+">")
			continue
		}
		for number := partition; number < p.Count; number += partitions {
			filters = append(filters, prefix+strconv.Itoa(number)+".>")
		}
	}
	for _, lane := range l.Carried {
		aggregate, id, _ := strings.Cut(lane, ".")
		if hash(aggregate, id)%uint32(partitions) != uint32(partition) {
			continue
		}
		for _, token := range l.Earlier {
			filters = append(filters, string(n)+"."+token+".*."+aggregate+".*."+id)
		}
	}
	slices.Sort(filters)
	return slices.Compact(filters)
}

// hash is that of NATS's subject mapping function "partition".
func hash(aggregate, id string) uint32 {
	h := fnv.New32a()
	_, _ = h.Write([]byte(aggregate + id)) // a hash takes any bytes
	return h.Sum32()
}

// Reads reports whether a stored command's token is read whole, or for its lane.
func (l Layout) Reads(n Namespace, subject string) bool {
	filed, ok := n.PartitioningOf(subject)
	return !ok || slices.ContainsFunc(l.Whole, func(p Partitioning) bool { return p.Token == filed.Token }) ||
		slices.Contains(l.Earlier, filed.Token) && slices.Contains(l.Carried, n.ParseAddress(subject).Lane())
}
