-- Each command that has failed and will be tried again. The owner of its partition copies
-- it here from its scheduler, for operators to read. No decision depends on a row.
CREATE TABLE settle.waits (
    partition    integer NOT NULL,
    sequence     bigint  NOT NULL,     -- in the command stream
    since        timestamptz NOT NULL, -- when its first try that failed began
    tried_at     timestamptz NOT NULL, -- when its latest try began
    due_at       timestamptz NOT NULL,
    asked_at     timestamptz,          -- when an operator asked for a try; NULL once that has been made
    heard        boolean NOT NULL DEFAULT false, -- the partition's owner has been told of asked_at
    behind       integer NOT NULL,     -- commands that are queued behind it
    attempts     integer NOT NULL,
    n            integer NOT NULL,     -- of its latest journal row, or 0; a verdict with a higher one ends the wait
    lane         bytea   NOT NULL,
    stream       text COLLATE "C" NOT NULL,
    command_id   text COLLATE "C" NOT NULL,
    kind         text NOT NULL,
    aggregate    text NOT NULL,        -- of a reaction: that of its event
    aggregate_id text COLLATE "C" NOT NULL,
    handler      text NOT NULL,        -- the name of the command, the reaction or the source
    command      text NOT NULL,
    state        text NOT NULL CHECK (state IN ('retrying', 'unavailable')),
    cause        text COLLATE "C" NOT NULL, -- the code, "-" and a hash, as for a dead letter
    error        text NOT NULL,
    about        text[] NOT NULL,      -- the streams whose data the error may quote
    PRIMARY KEY (partition, sequence)
) WITH (fillfactor = 70);              -- a further try changes no indexed column
CREATE INDEX waits_by_age ON settle.waits (since);
CREATE INDEX waits_by_cause ON settle.waits (cause, since);
CREATE INDEX waits_by_aggregate ON settle.waits (aggregate_id);
CREATE INDEX waits_unheard ON settle.waits (partition, sequence) WHERE asked_at IS NOT NULL AND NOT heard;

ALTER TABLE settle.held_events ADD COLUMN cause text COLLATE "C" NOT NULL DEFAULT 'other-000000000000'; -- as in waits
CREATE INDEX held_events_retrying ON settle.held_events (held_at) WHERE reason IS NOT NULL AND letter IS NULL;

-- What operators have done to waiting commands, timers and held messages. No body is kept.
CREATE TABLE settle.operator_actions (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    acted_at     timestamptz NOT NULL DEFAULT now(),
    action       text NOT NULL,
    actor        text NOT NULL,
    note         text NOT NULL,
    aggregate    text NOT NULL, -- empty, as is aggregate_id, if it concerned no one aggregate
    aggregate_id text COLLATE "C" NOT NULL,
    message_id   text NOT NULL, -- of the command or message; empty if there were several
    target       text NOT NULL  -- what it was done to, in words
);
CREATE INDEX operator_actions_by_aggregate ON settle.operator_actions (aggregate_id, id);

-- Deletes a message that was refused, and lets the rest of its key go. False for any other id:
-- while a key drains, its hold names a message that has not been tried, and has no error.
CREATE OR REPLACE FUNCTION settle.outbox_drop(outbox_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM settle.outbox_holds h WHERE h.outbox_id = outbox_drop.outbox_id AND h.error <> '';
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM settle.outbox o WHERE o.held AND o.id = outbox_drop.outbox_id;
    RETURN settle.outbox_retry(outbox_id);
END $$;
