-- Lets a commit of commands give its events their positions, which spares the relay's commit.
--
-- Whoever adds to event_log holds the log's lock, the advisory lock (event_log, 1), until it commits.

-- A relay that is at work lets commits place their events, for a few seconds at a time. Without one, the log must not
-- grow: the next relay takes a gap in the event stream for a published event if the log has one for it.
CREATE TABLE settle.placing_permits (
    expires_at timestamptz PRIMARY KEY,
    watermark  bigint NOT NULL -- event_outbox has no row below this id, so a look at it need pass no deleted rows
);

-- An earlier relay would not take the log's lock. If one outlives this migration, its claims now fail.
ALTER FUNCTION settle.relay_turn RENAME TO take_turn;

-- Puts events in the log, and returns the last one's position. If there is no permit, or if that would
-- mean waiting or passing events that await the relay, it puts them in the outbox and returns 0.
CREATE FUNCTION settle.place_events(streams text[], versions bigint[]) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    placed bigint;
BEGIN
    IF pg_try_advisory_xact_lock('settle.event_log'::regclass::oid::integer, 1) THEN
        INSERT INTO settle.event_log (last_position, streams, versions)
        SELECT coalesce((SELECT last_position FROM settle.event_log ORDER BY 1 DESC LIMIT 1), 0) + cardinality(versions), streams, versions
        FROM (SELECT * FROM settle.placing_permits ORDER BY expires_at DESC LIMIT 1) permit
        WHERE expires_at > clock_timestamp() AND (SELECT id FROM settle.event_outbox WHERE id >= watermark ORDER BY 1 LIMIT 1) IS NULL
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
