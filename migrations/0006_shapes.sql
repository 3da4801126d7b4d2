-- Each shape in which an event has been stored. A row commits with the first such event.
CREATE TABLE settle.event_shapes (
    aggregate      text    NOT NULL,
    type           text    NOT NULL,
    schema_version integer NOT NULL,
    shape          json    NOT NULL,
    digest         bytea   NOT NULL,          -- SHA-256 of shape
    stream         text COLLATE "C" NOT NULL, -- with version, an event of this shape
    version        bigint  NOT NULL,
    since          timestamptz,               -- NULL if the shape was inferred from older events
    PRIMARY KEY (aggregate, type, schema_version, digest)
);

-- What the builds that have started declared. Builds that declare the same share a row.
CREATE TABLE settle.releases (
    declared         json NOT NULL,
    digest           bytea PRIMARY KEY, -- SHA-256 of declared
    build            text NOT NULL, -- the latest
    first_started_at timestamptz NOT NULL DEFAULT now(),
    last_started_at  timestamptz NOT NULL DEFAULT now()
);
