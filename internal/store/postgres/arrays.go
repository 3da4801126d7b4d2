package postgres

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// useColumnCodecs makes a connection encode the slices that [Column] returns in
// one pass, into a buffer grown once. pgx's own array codec boxes each element,
// which costs a tenth of a consumer's time. The bytes sent are the same.
func useColumnCodecs(types *pgtype.Map) {
	const y2kMicros = 946_684_800_000_000 // PostgreSQL's epoch
	putInt64 := func(b []byte, n int64) []byte { return binary.BigEndian.AppendUint64(b, uint64(n)) }

	useColumnCodec(types, pgtype.TextArrayOID, func(s string) int { return len(s) }, func(b []byte, s string) []byte { return append(b, s...) })
	useColumnCodec(types, pgtype.Int8ArrayOID, func(int64) int { return 8 }, putInt64)
	useColumnCodec(types, pgtype.TimestamptzArrayOID, func(time.Time) int { return 8 },
		func(b []byte, t time.Time) []byte { return putInt64(b, t.UnixMicro()-y2kMicros) })
	useColumnCodec(types, pgtype.UUIDArrayOID, func(id pgtype.UUID) int {
		if !id.Valid {
			return null
		}
		return len(id.Bytes)
	}, func(b []byte, id pgtype.UUID) []byte { return append(b, id.Bytes[:]...) })
	useColumnCodec(types, pgtype.ByteaArrayOID, func(data []byte) int {
		if data == nil {
			return null
		}
		return len(data)
	}, func(b, data []byte) []byte { return append(b, data...) })
}

// null is the length that stands for NULL.
const null = -1

// A columnCodec is an array codec with a quicker way to send a []T.
type columnCodec[T any] struct {
	*pgtype.ArrayCodec
	size func(T) int
	put  func([]byte, T) []byte
}

func useColumnCodec[T any](types *pgtype.Map, oid uint32, size func(T) int, put func([]byte, T) []byte) {
	t, _ := types.TypeForOID(oid)
	if general, ok := t.Codec.(*pgtype.ArrayCodec); ok {
		types.RegisterType(&pgtype.Type{Name: t.Name, OID: oid, Codec: &columnCodec[T]{general, size, put}})
	}
}

func (c *columnCodec[T]) PlanEncode(types *pgtype.Map, oid uint32, format int16, value any) pgtype.EncodePlan {
	if _, ok := value.([]T); ok && format == pgtype.BinaryFormatCode {
		return c
	}
	return c.ArrayCodec.PlanEncode(types, oid, format, value)
}

// Encode implements [pgtype.EncodePlan].
func (c *columnCodec[T]) Encode(value any, b []byte) ([]byte, error) {
	column, _ := value.([]T)
	if column == nil {
		return nil, nil
	}
	total, hasNull := 20, 0
	for _, element := range column {
		n := c.size(element)
		total += 4 + max(n, 0)
		if n == null {
			hasNull = 1
		}
	}
	if cap(b)-len(b) < total { // the buffer is shared by all parameters, so leave room for the next
		b = slices.Grow(b, total+len(b))
	}
	for _, word := range [...]int{1, hasNull, int(c.ElementType.OID), len(column), 1} { // one dimension, counted from 1
		b = binary.BigEndian.AppendUint32(b, uint32(word))
	}
	for _, element := range column {
		n := c.size(element)
		b = binary.BigEndian.AppendUint32(b, uint32(n))
		if n != null {
			b = c.put(b, element)
		}
	}
	return b, nil
}
