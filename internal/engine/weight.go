package engine

import "reflect"

// Limits on the work of weighing a state.
const (
	weightSample = 8   // entries looked at in each slice or map
	weightBudget = 512 // values looked at in all
)

// mapEntryOverhead is about what a map spends on an entry beside its key and value.
const mapEntryOverhead = 16

// weigh estimates the bytes that v refers to, not counting v itself.
func weigh(v reflect.Value) int {
	budget := scale(weightBudget)
	return budget.weigh(v)
}

// A scale counts down the values that may still be looked into.
type scale int

func (s *scale) weigh(v reflect.Value) int {
	switch kind := v.Kind(); {
	case kind == reflect.String:
		return v.Len()
	case kind == reflect.Slice:
		return v.Cap()*size(v.Type().Elem()) + s.items(v)
	case kind == reflect.Map:
		return v.Len()*(size(v.Type().Key())+size(v.Type().Elem())+mapEntryOverhead) + s.entries(v)
	case kind == reflect.Array:
		return s.items(v)
	case kind == reflect.Struct:
		total := 0
		for i := range v.NumField() { //nolint:modernize // Fields also describes each field, which costs time on every command.
			total += s.weigh(v.Field(i))
		}
		return total
	case kind != reflect.Pointer && kind != reflect.Interface, v.IsNil(), isFlat(v.Type()), !s.spend():
		return 0
	default:
		return size(v.Elem().Type()) + s.weigh(v.Elem())
	}
}

func (s *scale) spend() bool {
	*s--
	return *s >= 0
}

func (s *scale) items(v reflect.Value) int {
	total, seen, sample := 0, 0, min(v.Len(), weightSample)
	for ; seen < sample && s.spend(); seen++ {
		total += s.weigh(v.Index(seen * v.Len() / sample))
	}
	return total / max(seen, 1) * v.Len()
}

func (s *scale) entries(v reflect.Value) int {
	total, seen := 0, 0
	for entry := v.MapRange(); seen < weightSample && entry.Next() && s.spend(); seen++ {
		total += s.weigh(entry.Key()) + s.weigh(entry.Value())
	}
	return total / max(seen, 1) * v.Len()
}

func size(t reflect.Type) int { return int(t.Size()) }
