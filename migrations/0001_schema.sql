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
    closed_at   timestamptz                -- when it was resolved or discarded
);
CREATE INDEX dead_letters_unresolved ON settle.dead_letters (stream, id) WHERE status IN ('open', 'redriving');

-- Who did what to a dead letter, and when.
CREATE TABLE settle.dead_letter_actions (
    token       uuid PRIMARY KEY,
    dead_letter bigint NOT NULL REFERENCES settle.dead_letters ON DELETE CASCADE,
    action      text   NOT NULL CHECK (action IN ('redrive', 'discard')),
    actor       text   NOT NULL,
    acted_at    timestamptz NOT NULL DEFAULT now(),
    note        text   NOT NULL DEFAULT '',
    -- What a redrive runs. Its message carries only the token.
    stream      text COLLATE "C",
    journal_id  text COLLATE "C",
    command     text,
    body        bytea,
    CHECK (action <> 'redrive' OR num_nulls(stream, journal_id, command, body) = 0)
);
CREATE INDEX dead_letter_actions_by_letter ON settle.dead_letter_actions (dead_letter);

---- Leases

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

-- One row: what operators have decided for the whole service.
CREATE TABLE settle.service (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    paused_at timestamptz,
    paused_by text
);
INSERT INTO settle.service DEFAULT VALUES;
