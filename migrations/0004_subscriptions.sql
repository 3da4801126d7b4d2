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
