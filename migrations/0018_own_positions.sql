-- Lets a commit of commands give its events their positions, which spares the relay's commit.
--
-- Whoever adds to event_log holds the log's lock, the advisory lock (event_log, 1), until it commits.

-- The relay's watermark, below which event_outbox has no row and never will have. A look at the outbox starts
-- there, and so passes no deleted rows. It holds for one file of that table, since a TRUNCATE can bring ids back.
CREATE TABLE settle.event_watermark (
    file oid,
    id   bigint,
    PRIMARY KEY (file, id)
);

-- Puts events in the log, and returns the last one's position. If that would mean waiting, or
-- passing events that await the relay, it puts them in the outbox and returns 0.
CREATE FUNCTION settle.place_events(streams text[], versions bigint[]) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    placed bigint;
BEGIN
    IF pg_try_advisory_xact_lock('settle.event_log'::regclass::oid::integer, 1) THEN
        INSERT INTO settle.event_log (last_position, streams, versions)
        SELECT coalesce((SELECT last_position FROM settle.event_log ORDER BY 1 DESC LIMIT 1), 0) + cardinality(versions), streams, versions
        WHERE (SELECT id FROM settle.event_outbox WHERE id >= coalesce((
            SELECT w.id FROM settle.event_watermark w WHERE w.file = pg_relation_filenode('settle.event_outbox') ORDER BY 1 DESC LIMIT 1), 0)
            ORDER BY 1 LIMIT 1) IS NULL
        RETURNING last_position INTO placed;
        IF FOUND THEN
            RETURN placed;
        END IF;
    END IF;
    INSERT INTO settle.event_outbox (streams, versions) VALUES (streams, versions);
    RETURN 0;
END $$;

-- Waits for the log's lock. A holder has only its COMMIT left to send, so one that keeps the server waiting has frozen.
CREATE FUNCTION settle.await_log() RETURNS void LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
DECLARE
    log CONSTANT oid := 'settle.event_log'::regclass;
BEGIN
    LOOP
        BEGIN
            PERFORM pg_advisory_xact_lock(log::integer, 1);
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_stat_clear_snapshot();
            PERFORM pg_terminate_backend(pid) FROM pg_locks l JOIN pg_stat_activity a USING (pid)
            WHERE l.locktype = 'advisory' AND l.granted AND (l.classid, l.objid, l.objsubid) = (log, 1::oid, 2)
              AND a.datname = current_database() AND a.wait_event_type = 'Client';
        END;
    END LOOP;
END $$;
