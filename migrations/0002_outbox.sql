-- Events that await the relay, one row for each append. A row takes its id
-- while its streams' heads are locked, so ids follow versions within a stream.
CREATE TABLE settle.event_outbox (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    streams    text[]   NOT NULL,
    versions   bigint[] NOT NULL
);

-- The sequence that each event has in the event stream: the i-th pair of a row
-- is at last_position - cardinality(streams) + i. Only the relay adds rows.
CREATE TABLE settle.event_log (
    last_position bigint PRIMARY KEY,
    streams       text[]   NOT NULL,
    versions      bigint[] NOT NULL
);

-- Any other message that awaits the relay.
CREATE TABLE settle.outbox (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    message_id text  NOT NULL,
    topic      text  NOT NULL,
    key        text COLLATE "C" NOT NULL, -- messages with one key leave in order
    headers    json  NOT NULL,
    body       bytea NOT NULL
);
