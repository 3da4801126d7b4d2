-- Indexes by which a trace finds its way up a saga. They hold only the decisions that have
-- a correlation id, their own or their messages', so a plain command gets no entry.
--
-- The keys are cut from the detail as text, since PostgreSQL's JSON operators refuse a
-- document that has \u0000 anywhere. A reader checks each row that it finds.

CREATE FUNCTION settle.is_correlated(detail json) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT strpos(detail::text, '"Settle-Correlation-Id":"') > 0
$$;

-- A hash of the correlation id as JSON writes it, up to its first double quote.
CREATE FUNCTION settle.correlation_key(detail json) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(split_part(split_part(detail::text, '"Settle-Correlation-Id":"', 2), '"', 1), 0)
$$;

-- A hash of the id that a decision's messages give as their cause: its command's, or for a reaction its event's.
CREATE FUNCTION settle.cause_key(command_id text, detail json) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(CASE
        WHEN starts_with(command_id, 'event-') AND command_id ~ '^event-[0-9]+-[0-9]+-[0-9a-f]{24}$'
        THEN split_part(split_part(detail::text, '"Settle-Causation-Id":"', 2), '"', 1)
        ELSE command_id END, 0)
$$;

CREATE INDEX journal_by_correlation ON settle.journal (settle.correlation_key(detail), seq) WHERE settle.is_correlated(detail);
CREATE INDEX journal_by_cause ON settle.journal (settle.cause_key(command_id, detail), seq) WHERE settle.is_correlated(detail);

-- These grow only when a dead letter is closed or redriven.
CREATE INDEX dead_letters_closed_by_command ON settle.dead_letters (stream, journal_id) WHERE status IN ('resolved', 'discarded');
CREATE INDEX dead_letter_actions_by_origin ON settle.dead_letter_actions (from_stream, from_journal_id) WHERE from_stream IS NOT NULL;
