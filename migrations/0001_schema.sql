-- Version 1. Once released, a migration never changes: add the next one instead.
--
-- The name "settle" stands for the namespace's schema.
-- Keys compare as bytes (COLLATE "C"): that is fast, and the same on every server.

---- Event store

-- The head of each stream, named "aggregate/id". A writer locks the heads of
-- all streams that it read or wrote, so a stream that was only looked for has
-- a head at version 0.
CREATE TABLE settle.streams (
    stream  text COLLATE "C" PRIMARY KEY,
    version bigint NOT NULL
) WITH (fillfactor = 70);

CREATE TABLE settle.events (
    version        bigint      NOT NULL,
    recorded_at    timestamptz NOT NULL,
    id             uuid        NOT NULL,
    schema_version integer     NOT NULL,
    stream         text COLLATE "C" NOT NULL,
    type           text        NOT NULL,
    data           json        NOT NULL, -- not jsonb, which refuses \u0000 and reorders keys
    command_id     text,
    correlation_id text,
    causation_id   text,
    traceparent    text,
    PRIMARY KEY (stream, version)
);

-- A cache of folded state. A row whose shape is not the reader's is ignored.
CREATE TABLE settle.snapshots (
    stream  text COLLATE "C" PRIMARY KEY,
    version bigint NOT NULL,
    shape   text   NOT NULL,
    state   bytea  NOT NULL
);

-- Returns those of the streams whose heads another transaction has locked.
-- SKIP LOCKED would miss a head that is being inserted.
CREATE FUNCTION settle.busy_streams(names text[]) RETURNS SETOF text LANGUAGE plpgsql SET lock_timeout = '1ms' AS $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY names LOOP
        BEGIN
            INSERT INTO settle.streams AS s VALUES (name, 0) ON CONFLICT (stream) DO UPDATE SET version = s.version WHERE false;
            RAISE SQLSTATE 'SE000'; -- lets go of the lock
        EXCEPTION
            WHEN SQLSTATE 'SE000' THEN NULL;
            WHEN lock_not_available THEN RETURN NEXT name;
        END;
    END LOOP;
END $$;

---- Journal

-- One row for each decision, never changed except to erase its body. The rows
-- of one (stream, command_id) are that command's inbox entry and its history.
CREATE TABLE settle.journal (
    seq         bigint GENERATED ALWAYS AS IDENTITY, -- orders the decisions of a stream
    decided_at  timestamptz NOT NULL,                -- the time that the handler saw
    version     bigint,                              -- of the stream as read; NULL if it was not read
    n           integer     NOT NULL,                -- 1, 2, 3… for one command
    attempt     integer     NOT NULL,                -- restarts at 1 with a redrive
    appended    integer     NOT NULL,                -- events added to this stream, after version
    handled     boolean     NOT NULL,                -- the command reached its handler
    stream      text COLLATE "C" NOT NULL,
    command_id  text COLLATE "C" NOT NULL,
    command     text        NOT NULL,
    outcome     text        NOT NULL CHECK (outcome IN ('applied', 'rejected', 'dead_lettered', 'retry')),
    build       text        NOT NULL,
    digest      bytea       NOT NULL,                -- of everything that the handler saw
    body        bytea,                               -- exact bytes; NULL once erased
    body_digest bytea,                               -- SHA-256 of an erased body
    detail      json,                                -- headers, other streams, lookups, messages, failure; mostly NULL
    PRIMARY KEY (stream, command_id, n)
);
CREATE INDEX journal_by_time ON settle.journal USING brin (decided_at timestamptz_minmax_multi_ops) WITH (autosummarize = on);

-- An aggregate's timeline finds most decisions through their events. This finds
-- the rest, and costs a command that appends an event nothing.
CREATE INDEX journal_eventless ON settle.journal (stream, seq) WHERE appended = 0;

-- Committed just before a suspect command runs, and deleted with its decision.
-- A row that outlives its replica means that the command may have killed it.
CREATE TABLE settle.start_markers (
    stream     text COLLATE "C" NOT NULL,
    command_id text COLLATE "C" NOT NULL,
    member     uuid NOT NULL,
    PRIMARY KEY (stream, command_id, member)
);

---- Dead letters

CREATE TABLE settle.dead_letters (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    status      text NOT NULL DEFAULT 'open' CHECK (status IN ('open', 'redriving', 'resolved', 'discarded')),
    redrive     uuid CHECK ((redrive IS NOT NULL) = (status = 'redriving')), -- the one action that may run it
    -- The message as it first arrived. These never change.
    subject     bytea NOT NULL,            -- as the producer wrote it
    headers     bytea NOT NULL,            -- "Name: value\r\n" lines, credentials masked
    body        bytea NOT NULL,
    command_id  text  NOT NULL,            -- as the producer gave it, made printable if it cannot be stored
    -- The latest failure, which is the journal row (stream, journal_id, n).
    -- journal_id differs from command_id after an id_conflict or an unusable id.
    stream      text COLLATE "C" NOT NULL,
    journal_id  text COLLATE "C" NOT NULL,
    n           integer NOT NULL,
    command     text    NOT NULL,
    edited_body bytea,                     -- the body that failed last, if it was not the original
    code        text    NOT NULL,
    class       text    NOT NULL,
    stage       text    NOT NULL,
    message     text    NOT NULL,
    attempts    integer NOT NULL,
    failed_at   timestamptz NOT NULL,
    closed_at   timestamptz,               -- when it was resolved or discarded
    cause       bigint  NOT NULL DEFAULT 0 -- a hash of the code, stage, aggregate, command and the message's pattern
);

-- These leave out closed letters, which pile up. The last also answers a
-- grouping by itself, without the table and its bodies.
CREATE INDEX dead_letters_unresolved ON settle.dead_letters (stream, id) WHERE status IN ('open', 'redriving');
CREATE INDEX dead_letters_by_id ON settle.dead_letters (id) WHERE status IN ('open', 'redriving');
CREATE INDEX dead_letters_by_cause ON settle.dead_letters (code, cause, id) INCLUDE (status, failed_at)
    WHERE status IN ('open', 'redriving');

-- Who did what to a dead letter, and when.
CREATE TABLE settle.dead_letter_actions (
    token           uuid PRIMARY KEY,
    dead_letter     bigint NOT NULL REFERENCES settle.dead_letters ON DELETE CASCADE,
    action          text   NOT NULL CHECK (action IN ('redrive', 'discard')),
    actor           text   NOT NULL,
    acted_at        timestamptz NOT NULL DEFAULT now(),
    note            text   NOT NULL DEFAULT '',
    -- What a redrive runs. Its message carries only the token.
    stream          text COLLATE "C",
    journal_id      text COLLATE "C",
    command         text,
    body            bytea,
    -- The identity that the letter had before, which a redrive may change.
    from_stream     text COLLATE "C",
    from_journal_id text COLLATE "C",
    changes         json,             -- that a repair made
    command_id      text COLLATE "C", -- the producer's, by which a redrive finds those of other copies of its command
    CHECK (action <> 'redrive' OR num_nulls(stream, journal_id, command, body) = 0)
);
CREATE INDEX dead_letter_actions_by_letter ON settle.dead_letter_actions (dead_letter);
CREATE INDEX dead_letter_actions_by_command ON settle.dead_letter_actions (stream, command_id, acted_at)
    WHERE command_id IS NOT NULL;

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

---- Replicas and their leases

-- A running consumer or relay. Its leases last as long as it renews this row.
CREATE TABLE settle.members (
    id         uuid PRIMARY KEY,
    role       text NOT NULL,
    name       text NOT NULL, -- host and process id
    build      text NOT NULL,
    catalog    jsonb NOT NULL, -- the commands and events that its build knows
    leaving    boolean NOT NULL DEFAULT false,
    started_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);

CREATE TABLE settle.leases (
    id      integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY, -- names its advisory lock
    role    text    NOT NULL,
    slot    integer NOT NULL,           -- the partition, for a consumer
    owner   uuid,
    epoch   bigint  NOT NULL DEFAULT 0, -- raised by each new owner
    unclean integer NOT NULL DEFAULT 0, -- takeovers from dead owners since the last progress
    UNIQUE (role, slot)
);

-- Marks the transaction as working under these leases, so that a successor can
-- find and end it, and fails unless each lease is still at its epoch.
CREATE FUNCTION settle.fence(ids integer[], epochs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared('settle.leases'::regclass::oid::integer, id) FROM unnest(ids) AS id;
    IF EXISTS (
        SELECT FROM unnest(ids, epochs) AS held (id, epoch)
        WHERE NOT EXISTS (SELECT FROM settle.leases l WHERE l.id = held.id AND l.epoch = held.epoch AND l.owner IS NOT NULL)
    ) THEN
        RAISE 'the lease has passed to another owner' USING ERRCODE = 'SE001';
    END IF;
END $$;

-- One row: what operators have decided for the whole service.
CREATE TABLE settle.service (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    paused_at timestamptz,
    paused_by text
);
INSERT INTO settle.service DEFAULT VALUES;

---- Outbox of events

-- Events that await the relay, one row for each append. A row takes its id
-- while its streams' heads are locked, so ids follow versions within a stream.
CREATE TABLE settle.event_outbox (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    streams    text[]   NOT NULL,
    versions   bigint[] NOT NULL
);
-- Its rows live for milliseconds, so compressing them is wasted. PostgreSQL 15
-- cannot say this in CREATE TABLE.
ALTER TABLE settle.event_outbox ALTER streams SET STORAGE EXTERNAL, ALTER versions SET STORAGE EXTERNAL;

-- The sequence that each event has in the event stream: the i-th pair of a row
-- is at last_position - cardinality(streams) + i. Only the relay adds rows.
CREATE TABLE settle.event_log (
    last_position bigint PRIMARY KEY,
    streams       text[]   NOT NULL,
    versions      bigint[] NOT NULL
);

-- One row: what a relay must tell its successor.
CREATE TABLE settle.relay_state (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    forwarded bigint NOT NULL DEFAULT 0, -- events up to this position have reached the other destination
    displaced bigint NOT NULL DEFAULT 0  -- a position where the event stream was seen to hold a stranger's message
);
INSERT INTO settle.relay_state DEFAULT VALUES;

-- Makes the relay's writes to one queue take turns. The caller has passed the
-- fence, so whoever has the turn is a transaction of its own that it gave up
-- on, and which may never end by itself.
CREATE FUNCTION settle.relay_turn(queue regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(queue::oid::integer, 0) THEN
        PERFORM pg_terminate_backend(pid) FROM pg_locks
        WHERE locktype = 'advisory' AND granted AND (classid, objid, objsubid) = (queue::oid, 0::oid, 2)
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
        PERFORM pg_advisory_xact_lock(queue::oid::integer, 0);
    END IF;
END $$;

---- Outbox of dead letters

-- Dead letters whose copy in the stream may be out of date. The relay looks at
-- the letter as it is by then, so a repeated row does no harm.
CREATE TABLE settle.dead_letter_outbox (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    letter     bigint NOT NULL,
    old_code   text -- the code in the subject of a copy that may have to go
);

CREATE FUNCTION settle.queue_dead_letter() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO settle.dead_letter_outbox (letter, old_code) VALUES (coalesce(NEW.id, OLD.id), OLD.code);
    RETURN NULL;
END $$;

CREATE TRIGGER queue_new AFTER INSERT ON settle.dead_letters FOR EACH ROW
    WHEN (NEW.status IN ('open', 'redriving'))
    EXECUTE FUNCTION settle.queue_dead_letter();
CREATE TRIGGER queue_changed AFTER UPDATE ON settle.dead_letters FOR EACH ROW
    WHEN ((OLD.status IN ('open', 'redriving'), OLD.code, OLD.class, OLD.stage, OLD.message, OLD.attempts, OLD.failed_at)
       <> (NEW.status IN ('open', 'redriving'), NEW.code, NEW.class, NEW.stage, NEW.message, NEW.attempts, NEW.failed_at))
    EXECUTE FUNCTION settle.queue_dead_letter();
CREATE TRIGGER queue_deleted AFTER DELETE ON settle.dead_letters FOR EACH ROW
    WHEN (OLD.status IN ('open', 'redriving'))
    EXECUTE FUNCTION settle.queue_dead_letter();

---- Outbox of other messages

-- Any other message that awaits the relay. The messages of a key that cannot be
-- published are marked as held, which takes them out of the other keys' way.
CREATE TABLE settle.outbox (
    id         bigint GENERATED ALWAYS AS IDENTITY,
    created_at timestamptz NOT NULL DEFAULT now(),
    held       boolean NOT NULL DEFAULT false,
    message_id text  NOT NULL,
    topic      text  NOT NULL,
    key        text COLLATE "C" NOT NULL, -- messages with one key leave in order
    headers    json  NOT NULL,
    body       bytea NOT NULL,
    PRIMARY KEY (held, id)
);
CREATE INDEX outbox_held_by_key ON settle.outbox (key, id) WHERE held;

-- The keys that have held messages, and why.
CREATE TABLE settle.outbox_holds (
    key       text COLLATE "C" PRIMARY KEY,
    outbox_id bigint  NOT NULL, -- the first of the key's messages
    attempts  integer NOT NULL, -- refusals of that message
    error     text    NOT NULL, -- the latest refusal
    retry_at  timestamptz       -- NULL: set aside until an operator retries or drops the message
);
CREATE INDEX outbox_holds_by_time ON settle.outbox_holds (retry_at);

-- Messages that join the outbox when they are due.
CREATE TABLE settle.outbox_schedule (
    id         bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
    due_at     timestamptz NOT NULL,    -- never before the row was written, so the relay need not look far back
    timer      text COLLATE "C" UNIQUE, -- the name by which it can be replaced or withdrawn
    message_id text  NOT NULL,
    topic      text  NOT NULL,
    key        text COLLATE "C" NOT NULL,
    headers    json  NOT NULL,
    body       bytea NOT NULL
);
CREATE INDEX outbox_schedule_by_time ON settle.outbox_schedule (due_at, id);

-- Enqueues a message in the caller's transaction, and returns its id. It checks
-- what outgoing.Check does, except for the size that the broker takes.
CREATE FUNCTION settle.enqueue(
    topic text, body bytea, key text DEFAULT NULL, headers jsonb DEFAULT NULL, id text DEFAULT NULL, due_at timestamptz DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    namespace CONSTANT text := (parse_ident('settle.outbox'))[1];
    problem text;
BEGIN
    body    := coalesce(body, '');
    key     := coalesce(nullif(key, ''), topic);
    headers := coalesce(headers, '{}');
    id      := coalesce(nullif(id, ''), gen_random_uuid()::text);
    problem := CASE
        WHEN octet_length(topic) > 1024 OR octet_length(key) > 1024 THEN 'the topic and the key may have 1024 bytes each'
        WHEN topic IS NULL OR topic ~ '[\x01-\x20\x7f]' OR string_to_array(topic || '.x', '.') && ARRAY['', '*', '>']
            THEN format('topic %s must be tokens joined by dots, with no wildcard, space or control character', coalesce(to_json(topic), 'null'))
        WHEN topic ~ ('^(\$|' || namespace || '\.((evt|dlq|part)\.|wake$))')
            THEN format('topic %s is reserved', to_json(topic))
        WHEN octet_length(id) > 256 OR id ~ '[\x01-\x1f\x7f]' THEN 'the id may have 256 bytes, and no control character'
        WHEN jsonb_typeof(headers) <> 'object' THEN 'headers must be a JSON object'
        WHEN octet_length(headers::text) > 61440 THEN 'the headers may have 61440 bytes in all'
        WHEN octet_length(body) > 67108864 THEN 'the body may have 67108864 bytes, which is the most that NATS can be set to take'
        WHEN NOT isfinite(due_at) THEN 'due_at must be finite'
        ELSE (SELECT format('header %s must have a string for a value, and a name of ASCII letters, digits and !#$%%&''*+-.^_`|~', to_json(h.key))
              FROM jsonb_each(headers) AS h
              WHERE jsonb_typeof(h.value) <> 'string' OR h.key COLLATE "C" !~ '^[A-Za-z0-9!#$%&''*+.^_`|~-]+$' LIMIT 1)
    END;
    IF problem IS NOT NULL THEN
        RAISE 'cannot enqueue: %', problem USING ERRCODE = 'invalid_parameter_value';
    END IF;

    IF due_at IS NULL THEN
        INSERT INTO settle.outbox (message_id, topic, key, headers, body) VALUES (id, topic, key, headers::json, body);
    ELSE
        INSERT INTO settle.outbox_schedule (due_at, message_id, topic, key, headers, body)
        VALUES (greatest(due_at, clock_timestamp()), id, topic, key, headers::json, body);
    END IF;
    RETURN id;
END $$;

-- Has the relay try a held message again. False if the id is not in outbox_holds.
CREATE FUNCTION settle.outbox_retry(outbox_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE settle.outbox_holds h SET retry_at = now(), attempts = 0 WHERE h.outbox_id = outbox_retry.outbox_id;
    RETURN FOUND;
END $$;

-- Deletes a held message, and lets the rest of its key go. False if the id is not in outbox_holds.
CREATE FUNCTION settle.outbox_drop(outbox_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM settle.outbox o USING settle.outbox_holds h
    WHERE h.outbox_id = outbox_drop.outbox_id AND o.held AND o.id = h.outbox_id;
    RETURN settle.outbox_retry(outbox_id);
END $$;

---- Read models and reactions

CREATE TABLE settle.subscriptions (
    id          integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name        text   NOT NULL UNIQUE,
    kind        text   NOT NULL CHECK (kind IN ('inline', 'async', 'reaction')),
    fingerprint text   NOT NULL,           -- of the declaration that its tables were built from
    tables      json   NOT NULL,           -- their names and primary keys, in order of creation
    generation  bigint NOT NULL DEFAULT 1, -- raised by each rebuild, which voids the deliveries under way
    stale       boolean NOT NULL,          -- an inline model that has missed events
    origin      bigint NOT NULL,           -- it covers the events after this position of event_log
    position    bigint NOT NULL,           -- events up to here are in the command stream, or dealt with
    secret      uuid   NOT NULL DEFAULT gen_random_uuid(), -- signs its deliveries
    problem     text                       -- why its latest rebuild failed
);

-- A rebuild under way. Its tables are in a schema of their own.
CREATE TABLE settle.rebuilds (
    subscription integer PRIMARY KEY REFERENCES settle.subscriptions ON DELETE CASCADE,
    attempt      uuid   NOT NULL DEFAULT gen_random_uuid(),
    fingerprint  text   NOT NULL,
    build        text   NOT NULL,
    tables       json   NOT NULL,
    position     bigint NOT NULL -- they hold the events up to here
);

-- What the replicas' catalogs say that each subscription handles. A replica that
-- has just died still counts unless a later one has taken its place, so that a
-- restart in mid-rollout skips nothing.
CREATE VIEW settle.subscribers AS
SELECT split_part(entry, ' ', 2) AS name, array_agg(DISTINCT split_part(entry, ' ', 3)) AS events
FROM settle.members m, jsonb_object_keys(CASE jsonb_typeof(m.catalog) WHEN 'object' THEN m.catalog END) AS entry
WHERE entry LIKE 'subscriber % %' AND m.expires_at > now() - interval '5 minutes'
  AND (m.expires_at > now() OR NOT EXISTS (
      SELECT FROM settle.members later WHERE later.role = m.role AND later.started_at > m.started_at AND later.expires_at > now()))
GROUP BY 1;

-- Every commit of commands starts here, and holds the gate until it ends. Whoever
-- takes the gate exclusively therefore sees all their events, and no more arrive.
--
-- The argument lists the caller's read models, as "name fingerprint". Those that
-- it may write are returned. An inline model that it lacks is about to miss events.
CREATE FUNCTION settle.pass_gate(models text[]) RETURNS TABLE (name text, generation bigint, tables text) LANGUAGE plpgsql AS $$
DECLARE
    gate CONSTANT oid := 'settle.subscriptions'::regclass;
BEGIN
    IF NOT pg_try_advisory_xact_lock_shared(gate::integer, 0) THEN
        -- No server time-out would end a holder that froze in mid-pipeline.
        PERFORM pg_terminate_backend(pid) FROM pg_locks l JOIN pg_stat_activity a USING (pid)
        WHERE l.locktype = 'advisory' AND l.granted AND l.mode = 'ExclusiveLock' AND (l.classid, l.objid, l.objsubid) = (gate, 0::oid, 2)
          AND a.datname = current_database() AND a.xact_start < now() - interval '30 seconds';
        PERFORM pg_advisory_xact_lock_shared(gate::integer, 0);
    END IF;
    UPDATE settle.subscriptions s SET stale = true
    WHERE s.kind = 'inline' AND NOT s.stale AND s.name || ' ' || s.fingerprint <> ALL (models);
    RETURN QUERY SELECT s.name, s.generation, s.tables::text FROM settle.subscriptions s
    WHERE NOT s.stale AND s.name || ' ' || s.fingerprint = ANY (models);
END $$;
