-- An aggregate's timeline finds most decisions through their events. This finds
-- the rest, and costs a command that appends an event nothing.
CREATE INDEX journal_eventless ON settle.journal (stream, seq) WHERE appended = 0;
