-- The commands that commits owe: follow-ups, timers that have fallen due, redrives
-- and deliveries to reactions. The relay adds a row before it sends the command,
-- and the transaction that gives the command its verdict deletes the row.
CREATE TABLE settle.obligations (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, -- rows commit in this order
    created_at timestamptz NOT NULL,
    sequence   bigint,                     -- of its message in the command stream; NULL until it is sent
    failed_at  timestamptz,                -- when it first failed for the reason below
    nonce      integer NOT NULL DEFAULT floor(random() * 2147483647), -- tells its message from another that names this id
    lane       text COLLATE "C" NOT NULL,  -- "aggregate.id"; the rows of one lane are decided in order
    reaction   text,                       -- the name of the reaction that it delivers an event to
    message_id text  NOT NULL,
    topic      text  NOT NULL,
    headers    json  NOT NULL,
    body       bytea NOT NULL,
    reason     text                        -- why it waits; NULL if it has not failed
) WITH (fillfactor = 50);                  -- leaves room to set the sequence without touching an index
CREATE INDEX obligations_by_lane ON settle.obligations (lane, id);

-- Each stream as the relay last saw it: enough to notice a loss, and to create the stream again.
CREATE TABLE settle.seen_streams (
    name          text PRIMARY KEY,
    config        text   NOT NULL, -- JSON
    last_sequence bigint NOT NULL,
    seen_at       timestamptz NOT NULL -- by NATS's clock
);

-- The times that NATS was found to have lost data.
CREATE TABLE settle.stream_losses (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    noticed_at timestamptz NOT NULL DEFAULT now(),
    stream     text NOT NULL,
    evidence   text NOT NULL
);

-- Copies of the messages that others have published to the event stream.
CREATE TABLE settle.stray_events (
    stored_at timestamptz NOT NULL,
    sequence  bigint NOT NULL,
    subject   bytea  NOT NULL,
    headers   bytea  NOT NULL, -- credentials masked
    body      bytea  NOT NULL,
    PRIMARY KEY (stored_at, sequence)
);

-- Strays take sequences of the event stream, so later events are stored above their
-- positions. After this sequence, the stream goes on with the event after this position.
CREATE TABLE settle.event_offsets (
    sequence  bigint PRIMARY KEY,
    position  bigint NOT NULL,
    stream_at timestamptz NOT NULL -- by NATS's clock; the row says nothing about a stream that was created later
);
ALTER TABLE settle.relay_state DROP COLUMN displaced;

-- A key's commands are held apart from its other messages, so that neither waits for the other.
ALTER TABLE settle.outbox ADD COLUMN hold text COLLATE "C"; -- of a held row: its key in outbox_holds
UPDATE settle.outbox
SET hold = CASE WHEN starts_with(topic, (parse_ident('settle.outbox'))[1] || '.cmd.') THEN 'commands to ' || key ELSE key END
WHERE held;
DROP INDEX settle.outbox_held_by_key;
CREATE INDEX outbox_by_hold ON settle.outbox (hold, id) WHERE held;
DELETE FROM settle.outbox_holds h USING settle.outbox o WHERE o.held AND o.id = h.outbox_id AND o.hold <> h.key;
INSERT INTO settle.outbox_holds (key, outbox_id, attempts, error, retry_at)
SELECT hold, min(id), 0, '', now() FROM settle.outbox WHERE held GROUP BY hold
ON CONFLICT (key) DO NOTHING;

-- The events that each subscription handles, by the catalogs of the replicas that were
-- running in the last five minutes. Only time tells a restart in mid-rollout from a rollback.
--
-- A subscription is left out as soon as later replicas have replaced all that declare it.
-- That skips nothing, since a reaction that is not listed keeps its position.
CREATE OR REPLACE VIEW settle.subscribers AS
SELECT split_part(entry, ' ', 2) AS name, array_agg(DISTINCT split_part(entry, ' ', 3)) AS events
FROM settle.members m, jsonb_object_keys(CASE jsonb_typeof(m.catalog) WHEN 'object' THEN m.catalog END) AS entry
WHERE entry LIKE 'subscriber % %' AND m.expires_at > now() - interval '5 minutes'
GROUP BY 1
HAVING bool_or(m.expires_at > now() OR NOT EXISTS (
    SELECT FROM settle.members later WHERE later.role = m.role AND later.started_at > m.started_at AND later.expires_at > now()));
