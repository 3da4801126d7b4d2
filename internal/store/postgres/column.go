package postgres

import "github.com/jackc/pgx/v5/pgtype"

// Column picks one field from each row, as an array parameter for unnest.
func Column[Row, Field any](rows []Row, field func(*Row) Field) []Field {
	column := make([]Field, len(rows))
	for i := range rows {
		column[i] = field(&rows[i])
	}
	return column
}

// Repeated is [Column] for a field that is often the same in every row, and then has one element.
// The statement gets NULL for the other rows from unnest, and puts that element in its place.
func Repeated[Row any, Field comparable](rows []Row, field func(*Row) Field) []Field {
	first := field(&rows[0])
	for i := range rows {
		if field(&rows[i]) != first {
			return Column(rows, field)
		}
	}
	return []Field{first}
}

// UUIDColumn is [Column] for UUIDs, in a type that pgx can send in every query mode.
func UUIDColumn[Row any](rows []Row, field func(*Row) [16]byte) []pgtype.UUID {
	return Column(rows, func(row *Row) pgtype.UUID { return pgtype.UUID{Bytes: field(row), Valid: true} })
}
