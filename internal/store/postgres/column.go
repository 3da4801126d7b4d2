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

// UUIDColumn is [Column] for UUIDs, in a type that pgx can send in every query mode.
func UUIDColumn[Row any](rows []Row, field func(*Row) [16]byte) []pgtype.UUID {
	return Column(rows, func(row *Row) pgtype.UUID { return pgtype.UUID{Bytes: field(row), Valid: true} })
}
