-- When an event was brought from elsewhere; NULL for any other. Reactions pass over
-- such an event, and its recorded_at is the time that it came with.
ALTER TABLE settle.events ADD COLUMN imported_at timestamptz;
