package deadletter

import (
	"context"
	"slices"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/postgres"
)

const (
	// KeptJobs is how many of the latest jobs are on record.
	KeptJobs = 100

	// JobBeat is how often a replica saves a job. After jobSilence without that, the job counts as interrupted.
	JobBeat    = time.Second
	jobSilence = 15 * JobBeat
)

// A JobState says where a job stands.
type JobState string

// The states of a job.
const (
	JobQueued      JobState = "queued"
	JobRunning     JobState = "running"
	JobWaiting     JobState = "waiting_for_verdicts" // never stored: it has finished, and some redrives have not run
	JobFinished    JobState = "finished"
	JobStopped     JobState = "stopped" // by an operator
	JobFailed      JobState = "failed"
	JobInterrupted JobState = "interrupted" // its replica has stopped, or died
)

// Active reports whether a replica is still to work on the job.
func (s JobState) Active() bool { return s == JobQueued || s == JobRunning }

// EndedEarly reports whether the job may have left letters that it was meant to change.
func (s JobState) EndedEarly() bool { return s == JobStopped || s == JobFailed || s == JobInterrupted }

// A Job is the record of an operation that runs in the background. Every replica
// can read it and ask it to stop, and it outlives the one that runs it.
type Job struct {
	ID        int64
	Request   Request
	Report    Report // as last saved, with no proposals or predictions
	State     JobState
	Problem   string // why it failed
	StartedAt time.Time
	Pending   int64 // redrives that have no verdict yet

	// Erased says that an erasure has run since the job started, so what a replica remembers of it must not be shown.
	Erased bool
}

// AddJob records a queued job, forgets the oldest, and returns the id for [Request.Job].
// The note is stored only with the letters that the job changes, where an erasure finds it.
func (s *Service) AddJob(ctx context.Context, r Request) (int64, error) {
	r.Note = ""
	return postgres.SelectValue[int64](ctx, s.config.Pool, "record a job", s.schema.SQL(`
		WITH added AS (INSERT INTO settle.bulk_jobs (verb, actor, request) VALUES ($1::text, $2::text, $3::json) RETURNING id),
		forgotten AS (
			DELETE FROM settle.bulk_jobs WHERE id <= (SELECT id FROM added) - $4::bigint AND seen_at < now() - make_interval(secs => $5::float8))
		SELECT id FROM added`), r.Verb, r.Actor, r, KeptJobs, jobSilence.Seconds())
}

// SaveJob records a job's state and progress, and reports whether it has been asked to stop.
// It leaves out proposals and predictions, which quote bodies.
func (s *Service) SaveJob(ctx context.Context, o *Operation, state JobState, problem string) (stopAsked bool, err error) {
	report := o.Report()
	report.Results = slices.DeleteFunc(report.Results, func(r Result) bool { return r.Receipt == nil })
	for i := range report.Results {
		report.Results[i].Proposal = nil
	}
	return postgres.SelectValue[bool](ctx, s.config.Pool, "save a job", s.schema.SQL(`
		UPDATE settle.bulk_jobs SET state = $2::text, problem = $3::text, report = $4::json, seen_at = now()
		WHERE id = $1::bigint RETURNING stop_asked`), o.Job, state, problem, report)
}

// StopJob asks a job to stop, which its replica sees when it next saves it.
func (s *Service) StopJob(ctx context.Context, id int64) error {
	_, err := s.config.Pool.Exec(ctx, s.schema.SQL(`UPDATE settle.bulk_jobs SET stop_asked = true WHERE id = $1::bigint`), id)
	return postgres.Classify("stop a job", err)
}

// Jobs returns the jobs on record, newest first, or only those with the ids given.
func (s *Service) Jobs(ctx context.Context, ids ...int64) ([]Job, error) {
	return postgres.Select(ctx, s.config.Pool, "read jobs", scanJob, s.schema.SQL(`
		SELECT j.id, j.request, j.verb, j.actor, j.report, j.state, j.problem, j.started_at, coalesce(pending.count, 0),
		       j.seen_at < now() - make_interval(secs => $2::float8),
		       coalesce((SELECT note FROM settle.dead_letter_actions WHERE job = j.id LIMIT 1), ''),
		       EXISTS (SELECT FROM settle.erasures WHERE coalesce(finished_at, 'infinity') > j.started_at)
		FROM settle.bulk_jobs j LEFT JOIN (
			SELECT a.job, count(*) FROM settle.dead_letters d JOIN settle.dead_letter_actions a ON a.token = d.redrive
			WHERE d.status = 'redriving' GROUP BY a.job) pending ON pending.job = j.id
		WHERE coalesce(j.id = ANY ($1::bigint[]), true) ORDER BY j.id DESC`), ids, jobSilence.Seconds())
}

func scanJob(row pgx.CollectableRow) (j Job, err error) {
	var silent bool
	err = row.Scan(&j.ID, &j.Request, &j.Request.Verb, &j.Request.Actor, &j.Report, &j.State, &j.Problem, &j.StartedAt, &j.Pending, &silent,
		&j.Request.Note, &j.Erased)
	j.Report.Filter = j.Request.Filter
	switch {
	case j.State.Active() && silent:
		j.State = JobInterrupted
	case j.State == JobFinished && j.Pending > 0:
		j.State = JobWaiting
	}
	return j, err
}

// ReadVerdicts brings a job's report up to date with what its changes have come to.
func (s *Service) ReadVerdicts(ctx context.Context, j *Job) error {
	var (
		report         = &j.Report
		outcome        Outcome
		count, changed int64
	)
	// An empty outcome is a discard, or a decision that retention has pruned.
	rows, _ := s.config.Pool.Query(ctx, s.schema.SQL(`
		SELECT CASE WHEN d.redrive = a.token THEN 'pending'
		            WHEN j.outcome IS NOT NULL THEN j.outcome
		            WHEN EXISTS (SELECT FROM settle.journal WHERE stream = a.stream AND command_id = a.journal_id AND outcome = 'applied' OFFSET 0)
		            THEN 'duplicate' ELSE '' END, count(*)
		FROM settle.dead_letter_actions a `+decisionOfAction+` WHERE a.job = $1::bigint GROUP BY 1`), j.ID) // ForEachRow returns the error
	report.Verdicts = map[Outcome]int64{}
	_, err := pgx.ForEachRow(rows, []any{&outcome, &count}, func() error {
		changed += count
		if outcome != "" {
			report.Verdicts[outcome] = count
		}
		return nil
	})
	if err != nil {
		return postgres.Classify("count verdicts", err)
	}
	if missed := changed - report.Effects[Changed]; missed > 0 { // they were committed after the report was made
		add(&report.Effects, Changed, missed)
	}

	var receipts []Receipt
	for _, result := range report.Results {
		if result.Receipt != nil && result.Receipt.Token != uuid.Nil {
			receipts = append(receipts, *result.Receipt)
		}
	}
	verdicts, err := s.verdicts(ctx, receipts)
	for _, receipt := range receipts {
		if verdict, known := verdicts[receipt.Token]; known {
			i, _ := report.find(receipt.ID)
			report.Results[i].Verdict = &verdict
		}
	}
	return err
}
