-- Whether a redrive may run while an earlier letter of its aggregate is open.
-- The default is for the redrives that are under way, which were sent with that meaning.
ALTER TABLE settle.dead_letter_actions ADD COLUMN overtakes boolean NOT NULL DEFAULT true;
