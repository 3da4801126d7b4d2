---- Finding dead letters

-- A hash of the code, stage, aggregate, command and the message's pattern.
ALTER TABLE settle.dead_letters ADD cause bigint NOT NULL DEFAULT 0;

-- Both leave out closed letters, which pile up for good. The second also
-- answers a grouping by itself, without the table and its bodies.
CREATE INDEX dead_letters_by_id ON settle.dead_letters (id) WHERE status IN ('open', 'redriving');
CREATE INDEX dead_letters_by_cause ON settle.dead_letters (code, cause, id) INCLUDE (status, failed_at)
    WHERE status IN ('open', 'redriving');

---- Actions

-- The identity that the letter had when it was acted on, which a redrive may
-- change, and the changes that a repair made.
ALTER TABLE settle.dead_letter_actions
    ADD from_stream     text COLLATE "C",
    ADD from_journal_id text COLLATE "C",
    ADD changes         json;

-- The producer's id, on a redrive. With it a redrive finds those of other
-- letters that are copies of the same command.
ALTER TABLE settle.dead_letter_actions ADD command_id text COLLATE "C";
CREATE INDEX dead_letter_actions_by_command ON settle.dead_letter_actions (stream, command_id, acted_at)
    WHERE command_id IS NOT NULL;

---- Repairs

-- The latest result of repairing a letter. It keeps a repeat from being counted
-- again, and the automatic repair from taking a letter twice.
CREATE TABLE settle.repair_attempts (
    dead_letter bigint PRIMARY KEY REFERENCES settle.dead_letters ON DELETE CASCADE,
    result      text NOT NULL
);

CREATE TABLE settle.repair_counts (
    stage    text   NOT NULL,
    strategy text   NOT NULL,
    result   text   NOT NULL,
    count    bigint NOT NULL,
    PRIMARY KEY (stage, strategy, result)
);
