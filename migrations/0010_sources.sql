-- How far each source has read its stream. The relay moves a row on in the transaction
-- that turns the messages into obligations.
CREATE TABLE settle.sources (
    name        text PRIMARY KEY,
    declared_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    sequence    bigint NOT NULL DEFAULT 0, -- of the last message taken; 0 if none has been
    stored      bigint NOT NULL DEFAULT 0, -- its time in Unix nanoseconds, which tells it from another at that sequence
    stream      text   NOT NULL DEFAULT '', -- the name and creation time of the stream that was seen last
    passed      bigint NOT NULL DEFAULT 0, -- no message of that stream up to this sequence is still to be taken
    unread      bigint,                    -- messages that wait in the stream; NULL if that is not known
    problem     text,                      -- why the stream cannot be read
    missed      text,                      -- the latest messages that left the stream unread
    missed_at   timestamptz
);

-- A new source starts from the moment that a consumer first declares it, even if no relay is running then.
CREATE FUNCTION settle.register_sources() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO settle.sources (name)
    SELECT split_part(entry, ' ', 2) FROM jsonb_object_keys(NEW.catalog) entry WHERE entry LIKE 'source %' ORDER BY 1
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER register_sources AFTER INSERT ON settle.members FOR EACH ROW
    WHEN (jsonb_typeof(NEW.catalog) = 'object') EXECUTE FUNCTION settle.register_sources();

-- Each source as the newest of the running consumers that have it declares it.
CREATE VIEW settle.declared_sources AS
SELECT DISTINCT ON (s.name) s.name, m.catalog ->> ('source ' || s.name) AS declaration
FROM settle.sources s JOIN settle.members m ON m.catalog ? ('source ' || s.name) AND m.expires_at > now()
ORDER BY s.name, m.started_at DESC;

-- The body of a source's message that is too large to send. The consumer reads it from here.
ALTER TABLE settle.obligations ADD COLUMN withheld bytea;
