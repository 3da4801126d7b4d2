package deadletter

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
)

// Limits on the letters of a Page, and on groups.
const (
	DefaultLimit = 100
	MaxLimit     = 1000
)

// A Page says where a listing starts. Letters come in the order of their ids,
// which for one aggregate is the order of its commands.
type Page struct {
	After  int64 `json:"after,omitempty"` // the Next of the page before
	Limit  int   `json:"limit,omitempty"`
	Newest bool  `json:"newest,omitempty"` // highest ids first
}

// A Listing is one page of letters.
type Listing struct {
	Letters []Letter `json:"letters"`
	Next    int64    `json:"next,omitempty,string"` // 0 on the last page
}

// List returns a page of the letters that match.
func (s *Service) List(ctx context.Context, f Filter, page Page) (Listing, error) {
	limit, err := checkLimit(page.Limit)
	if err := cmp.Or(f.Validate(), err); err != nil {
		return Listing{}, err
	}
	var listing Listing
	b := newSearch()
	sql, args := listQuery(f, page, limit+1)
	b.Queue(s.schema.SQL(sql), args...).Query(postgres.CollectInto(&listing.Letters, rowToLetter))
	if err := s.send(ctx, "list dead letters", b); err != nil {
		return Listing{}, err
	}
	if len(listing.Letters) > limit {
		listing.Letters = listing.Letters[:limit]
		listing.Next = listing.Letters[limit-1].ID
	}
	return listing, nil
}

func rowToLetter(row pgx.CollectableRow) (Letter, error) { return scanLetter(row) }

func listQuery(f Filter, page Page, limit int) (sql string, args []any) {
	where, beyond, order := f.clause(), `d.id > ?::bigint`, "ASC"
	if page.Newest {
		beyond, order = `d.id < ?::bigint`, "DESC"
	}
	if page.After != 0 {
		where.and(beyond, page.After)
	}
	return `SELECT ` + letterColumns + ` FROM settle.dead_letters d WHERE ` + where.String() +
		` ORDER BY d.id ` + order + ` LIMIT ` + strconv.Itoa(limit), where.args
}

func checkLimit(limit int) (int, error) {
	if limit < 0 || limit > MaxLimit {
		return 0, errors.Invalid("the limit must be from 1 to %d, not %d", MaxLimit, limit)
	}
	return cmp.Or(limit, DefaultLimit), nil
}

// A Closing says when a letter was resolved or discarded, and who last acted on it.
type Closing struct {
	Time  time.Time
	Actor string
}

// Closings returns, by id, those of the letters that are closed.
func (s *Service) Closings(ctx context.Context, letters []Letter) (map[int64]*Closing, error) {
	var (
		closings = map[int64]*Closing{}
		id       int64
		closing  Closing
	)
	rows, _ := s.config.Pool.Query(ctx, s.schema.SQL(`
		SELECT d.id, d.closed_at, coalesce((SELECT actor FROM settle.dead_letter_actions WHERE dead_letter = d.id ORDER BY acted_at DESC LIMIT 1), '')
		FROM settle.dead_letters d WHERE d.id = ANY ($1::bigint[]) AND d.closed_at IS NOT NULL`),
		postgres.Column(letters, func(l *Letter) int64 { return l.ID })) // ForEachRow returns the error
	_, err := pgx.ForEachRow(rows, []any{&id, &closing.Time, &closing.Actor}, func() error {
		closings[id] = new(closing)
		return nil
	})
	return closings, postgres.Classify("read who closed dead letters", err)
}

// A Group is the letters that have one cause.
type Group struct {
	Cause     string       `json:"cause"` // for [Filter]
	Code      errors.Code  `json:"code"`
	Stage     errors.Stage `json:"stage"`
	Aggregate string       `json:"aggregate"`
	Command   string       `json:"command"`
	Pattern   string       `json:"pattern"` // the message, without its variable parts

	Count     int64     `json:"count"`
	Redriving int64     `json:"redriving"` // of Count
	FirstAt   time.Time `json:"first_at"`
	LastAt    time.Time `json:"last_at"`
	Example   int64     `json:"example"`   // the id of its oldest letter
	NextStep  Advice    `json:"next_step"` // for those that are open
}

// A Grouping is the largest groups, largest first, and the totals of all.
type Grouping struct {
	Groups  []Group `json:"groups"`
	Causes  int64   `json:"causes"`
	Letters int64   `json:"letters"`
}

// Groups sorts the letters that match by their cause.
func (s *Service) Groups(ctx context.Context, f Filter, limit int) (Grouping, error) {
	limit, err := checkLimit(limit)
	if err := cmp.Or(f.Validate(), err); err != nil {
		return Grouping{}, err
	}
	var all Grouping
	b := newSearch()
	sql, args := groupQuery(f, limit)
	b.Queue(s.schema.SQL(sql), args...).Query(postgres.CollectInto(&all.Groups, func(row pgx.CollectableRow) (Group, error) {
		var g Group
		l, err := scanLetter(row, &g.Count, &g.Redriving, &g.FirstAt, &g.LastAt, &all.Causes, &all.Letters)
		g.Cause, g.Code, g.Stage, g.Aggregate, g.Command, g.Example = l.Cause, l.Code, l.Stage, l.Aggregate, l.Command, l.ID
		g.Pattern, g.FirstAt, g.LastAt = journal.Pattern(l.Message), g.FirstAt.UTC(), g.LastAt.UTC()
		l.Status = Open
		g.NextStep = s.advise(&l, false)
		return g, err
	}))
	err = s.send(ctx, "group dead letters", b)
	return all, err
}

// groupQuery counts on the index alone, and reads one row for each group that it returns.
func groupQuery(f Filter, limit int) (sql string, args []any) {
	where := f.clause()
	return `
		SELECT ` + letterColumns + `, g.count, g.redriving, g.first_at, g.last_at, g.causes, g.letters
		FROM (
			SELECT min(d.id) AS example, count(*), count(*) FILTER (WHERE d.status = 'redriving') AS redriving,
			       min(d.failed_at) AS first_at, max(d.failed_at) AS last_at,
			       count(*) OVER () AS causes, (sum(count(*)) OVER ())::bigint AS letters
			FROM settle.dead_letters d WHERE ` + where.String() + `
			GROUP BY d.code, d.cause ORDER BY count DESC, example LIMIT ` + strconv.Itoa(limit) + `
		) g JOIN settle.dead_letters d ON d.id = g.example
		ORDER BY g.count DESC, g.example`, where.args
}
