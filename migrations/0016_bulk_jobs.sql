-- The console's bulk changes. A row holds no body and no note, so an erasure need not visit it.
CREATE TABLE settle.bulk_jobs (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    verb       text NOT NULL,
    actor      text NOT NULL,
    request    json NOT NULL,
    report     json NOT NULL DEFAULT '{}',
    state      text NOT NULL DEFAULT 'queued' CHECK (state IN ('queued', 'running', 'finished', 'stopped', 'failed', 'interrupted')),
    problem    text NOT NULL DEFAULT '',      -- why it failed
    stop_asked boolean NOT NULL DEFAULT false,
    started_at timestamptz NOT NULL DEFAULT now(),
    seen_at    timestamptz NOT NULL DEFAULT now() -- when its replica last saved it
);

-- No foreign key: an action outlives its job.
ALTER TABLE settle.dead_letter_actions ADD COLUMN job bigint;
CREATE INDEX dead_letter_actions_by_job ON settle.dead_letter_actions (job) WHERE job IS NOT NULL;
