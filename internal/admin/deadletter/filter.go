package deadletter

import (
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/wire"
)

// MaxIDs is the most ids that a Filter takes.
const MaxIDs = 100_000

// AnyStatus makes a Filter take closed letters too.
const AnyStatus Status = "any"

// A Filter chooses the letters that meet all its conditions.
type Filter struct {
	IDs         []int64      `json:"ids,omitempty"`
	Cause       string       `json:"cause,omitempty"`
	Code        errors.Code  `json:"code,omitempty"`
	Stage       errors.Stage `json:"stage,omitempty"`
	Aggregate   string       `json:"aggregate,omitempty"`
	AggregateID string       `json:"aggregate_id,omitempty"`
	Command     string       `json:"command,omitempty"`
	CommandID   string       `json:"command_id,omitempty"`
	Since       time.Time    `json:"since,omitzero"` // failed at or after
	Until       time.Time    `json:"until,omitzero"` // failed before

	// Status, if empty, stands for the unresolved letters, or with IDs for any.
	Status Status `json:"status,omitempty"`

	// Through leaves out letters with a higher id. See [Report.Filter].
	Through int64 `json:"through,omitempty"`

	// FailedBy leaves out letters that failed later, such as those whose redrive
	// was under way. See [Report.Filter].
	FailedBy time.Time `json:"failed_by,omitzero"`

	// All lets a change apply to a filter that has no condition.
	All bool `json:"all,omitempty"`
}

// Narrowed reports whether f has a condition other than the status.
func (f Filter) Narrowed() bool {
	return len(f.IDs) > 0 || !f.Since.IsZero() || !f.Until.IsZero() || slices.ContainsFunc(f.texts(), func(s string) bool { return s != "" })
}

func (f Filter) texts() []string {
	return []string{f.Cause, string(f.Code), string(f.Stage), f.Aggregate, f.AggregateID, f.Command, f.CommandID}
}

// Validate returns an invalid error if f could match nothing, whatever is stored.
func (f Filter) Validate() error {
	const maxText = 8 * wire.MaxIDBytes // an unusable id is stored with escapes
	for _, text := range f.texts() {
		if len(text) > maxText || !utf8.ValidString(text) || strings.IndexByte(text, 0) >= 0 {
			return errors.Invalid("the filter %.80q must be at most %d bytes of UTF-8 without NUL", text, maxText)
		}
	}
	stages := []errors.Stage{"", errors.StageSyntax, errors.StageSchema, errors.StageSemantic, errors.StageExecution}
	switch _, _, isCause := parseCause(f.Cause); {
	case len(f.IDs) > MaxIDs:
		return errors.Invalid("%d ids are given, and the limit is %d", len(f.IDs), MaxIDs)
	case !slices.Contains([]Status{"", Open, Redriving, Resolved, Discarded, AnyStatus}, f.Status):
		return errors.Invalid("the status must be open, redriving, resolved, discarded or any, not %.40q", f.Status)
	case !slices.Contains(stages, f.Stage):
		return errors.Invalid("the stage must be syntax, schema, semantic or execution, not %.40q", f.Stage)
	case f.Cause != "" && !isCause:
		return errors.Invalid("a cause is the name of a group, such as malformed-0123456789ab, not %.80q", f.Cause)
	}
	return nil
}

// names reports whether f asks for the letters with a code explicitly: by id, code or cause.
func (f Filter) names(code errors.Code) bool {
	ofCause, _, _ := parseCause(f.Cause)
	return len(f.IDs) > 0 || f.Code == code || ofCause == code
}

func parseCause(name string) (code errors.Code, hash int64, ok bool) {
	at := strings.LastIndexByte(name, '-')
	hash, err := strconv.ParseInt(name[at+1:], 16, 64)
	if at < 1 || err != nil {
		return "", 0, false
	}
	return errors.Code(name[:at]), hash, true
}

// A clause is a WHERE clause on dead_letters under the alias d.
type clause struct {
	terms []string
	args  []any
}

// and adds a term, in which ? stands for the argument.
func (c *clause) and(term string, arg any) {
	c.args = append(c.args, arg)
	c.terms = append(c.terms, strings.ReplaceAll(term, "?", "$"+strconv.Itoa(len(c.args))))
}

func (c *clause) andText(term, text string) {
	if text != "" {
		c.and(term, text)
	}
}

func (c *clause) String() string { return strings.Join(c.terms, " AND ") }

// clause must be given a valid filter.
func (f Filter) clause() *clause {
	c := &clause{terms: []string{"true"}}
	switch {
	case f.Status == "" && len(f.IDs) == 0:
		c.terms[0] = `d.status IN ('open', 'redriving')`
	case f.Status != "" && f.Status != AnyStatus:
		c.and(`d.status = ?::text`, string(f.Status))
	}
	if len(f.IDs) > 0 {
		c.and(`d.id = ANY (?::bigint[])`, f.IDs)
	}
	if code, hash, ok := parseCause(f.Cause); ok {
		c.and(`d.code = ?::text`, string(code))
		c.and(`d.cause = ?::bigint`, hash)
	}
	if f.Aggregate != "" && f.AggregateID != "" {
		c.and(`d.stream = ?::text`, f.Aggregate+"/"+f.AggregateID)
	} else {
		c.andText(`d.stream >= ?::text || '/' AND d.stream < ?::text || '0'`, f.Aggregate) // '0' follows '/'
		c.andText(`substr(d.stream, strpos(d.stream, '/') + 1) = ?::text`, f.AggregateID)
	}
	c.andText(`d.code = ?::text`, string(f.Code))
	c.andText(`d.stage = ?::text`, string(f.Stage))
	c.andText(`d.command = ?::text`, f.Command)
	c.andText(`d.command_id = ?::text`, f.CommandID)
	if !f.Since.IsZero() {
		c.and(`d.failed_at >= ?::timestamptz`, f.Since)
	}
	if !f.Until.IsZero() {
		c.and(`d.failed_at < ?::timestamptz`, f.Until)
	}
	if !f.FailedBy.IsZero() {
		c.and(`d.failed_at <= ?::timestamptz`, f.FailedBy)
	}
	if f.Through != 0 {
		c.and(`d.id <= ?::bigint`, f.Through)
	}
	return c
}
