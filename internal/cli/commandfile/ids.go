package commandfile

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/settle/settle/client"
	"github.com/settle/settle/internal/engine/lossless"
)

type digest [16]byte

// ids derives command ids. Changing how would make a file that one release began
// and the next finished take effect twice.
type ids struct {
	batch string
	seen  map[digest]int // one entry for each distinct row, so the file's size bounds it
}

func newIDs(batch string) *ids { return &ids{batch: batch, seen: map[digest]int{}} }

// derive numbers equal rows, since two equal payments in one file are two payments.
func (s *ids) derive(command client.Command) string {
	var value any = map[string]any{}
	if raw, ok := command.Body.(json.RawMessage); ok {
		_ = lossless.Unmarshal(raw, &value) // it has been parsed before
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%+q %+q %+q %+q %s", s.batch, command.Aggregate, command.Name, command.AggregateID, canonical(value)))
	key := digest(sum[:len(digest{})])
	s.seen[key]++
	return fmt.Sprintf("file-%x-%d", key[:], s.seen[key])
}

// canonical gives one spelling to values that an editor may turn into each other,
// such as 100 and 1e2. Merging too many is safe: different commands under one id are refused
// as an id_conflict, whereas one command under two ids would apply twice.
func canonical(value any) string {
	switch value := value.(type) {
	case map[string]any:
		var fields []string
		for key, field := range value {
			if field != nil {
				fields = append(fields, canonical(strings.ToLower(key))+":"+canonical(field))
			}
		}
		slices.Sort(fields)
		return "{" + strings.Join(fields, ",") + "}"
	case []any:
		items := make([]string, len(value))
		for i, item := range value {
			items[i] = canonical(item)
		}
		return "[" + strings.Join(items, ",") + "]"
	case json.Number:
		if n, err := value.Int64(); err == nil {
			return strconv.FormatInt(n, 10)
		}
		if f, err := value.Float64(); err == nil {
			return strconv.FormatFloat(f, 'f', -1, 64)
		}
		return value.String()
	case string:
		return strconv.QuoteToASCII(norm.NFC.String(value))
	default:
		return fmt.Sprint(value)
	}
}
