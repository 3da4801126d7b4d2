package subscription

import (
	"slices"
	"strings"

	"github.com/settle/settle/internal/engine"
)

// netEffect joins the changes to each row into one, so that constraints see only
// the result. It joins nothing across a statement of the application's.
func netEffect(writes []engine.Write) []engine.Write {
	type rowKey struct{ table, key string }
	var (
		net  []engine.Write
		rows = map[rowKey]int{}
	)
	for _, w := range writes {
		w.Unit = writes[0].Unit
		row := rowKey{w.Table, strings.Join(w.Key, ",")}
		switch i, seen := rows[row]; {
		case w.Table == "":
			clear(rows)
			net = append(net, w)
		case seen && w.Verb == engine.Delete:
			net[i] = w
		case seen && (net[i].Verb == engine.Upsert || net[i].Verb == w.Verb):
			net[i].Cells = slices.Concat(net[i].Cells, w.Cells)
		default:
			rows[row], net = len(net), append(net, w)
		}
	}
	return net
}
