-- The people who have been forgotten, or are being.
CREATE TABLE settle.erasures (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subject      text COLLATE "C" NOT NULL, -- the person's stream
    actor        text NOT NULL,
    requested_at timestamptz NOT NULL DEFAULT now(),
    finished_at  timestamptz,
    salt         bytea CHECK ((salt IS NULL) = (finished_at IS NOT NULL)), -- of its placeholders, until it has finished
    strings      bytea[] CHECK (strings IS NULL OR finished_at IS NULL)      -- that it has blanked, and must find elsewhere if it is resumed
);
CREATE INDEX erasures_by_subject ON settle.erasures (subject);

-- Each event settle-erased. Replicas follow this table to empty their caches.
CREATE TABLE settle.erased_streams (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, -- rows commit in this order
    erasure bigint NOT NULL REFERENCES settle.erasures,
    stream  text COLLATE "C" NOT NULL,
    version bigint NOT NULL,
    events  text[] NOT NULL -- the "aggregate.type" of the events that were blanked
);
CREATE INDEX erased_streams_by_erasure ON settle.erased_streams (erasure);
