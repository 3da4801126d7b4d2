package postgres

import (
	"bytes"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
	"pgregory.net/rapid"
)

func TestColumnCodecsSendWhatPgxWould(t *testing.T) {
	quick := pgtype.NewMap()
	useColumnCodecs(quick)
	instant := rapid.Map(rapid.Int64(), func(n int64) time.Time { return time.Unix(0, n) })
	blob := rapid.OneOf(rapid.Just([]byte(nil)), rapid.SliceOf(rapid.Byte()))
	rapid.Check(t, func(t *rapid.T) {
		for oid, column := range map[uint32]any{
			pgtype.TextArrayOID:        rapid.SliceOf(rapid.String()).Draw(t, "texts"),
			pgtype.Int8ArrayOID:        rapid.SliceOf(rapid.Int64()).Draw(t, "numbers"),
			pgtype.TimestamptzArrayOID: rapid.SliceOf(instant).Draw(t, "times"),
			pgtype.ByteaArrayOID:       rapid.SliceOf(blob).Draw(t, "blobs"),
		} {
			for _, format := range []int16{pgtype.BinaryFormatCode, pgtype.TextFormatCode} {
				got, err := quick.Encode(oid, format, column, []byte("before"))
				want, _ := pgtype.NewMap().Encode(oid, format, column, []byte("before"))
				if err != nil || !bytes.Equal(got, want) {
					t.Fatalf("%T: got %x, %v; want %x", column, got, err, want)
				}
			}
		}
	})
}
