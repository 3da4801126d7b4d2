-- One row: which stored commands each partition's owner reads, and the count that an operator has asked for.
CREATE TABLE settle.partition_layout (
    only_row  boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    layout    text,   -- JSON; NULL until a consumer has started
    epoch     bigint, -- every lease had it when the layout began, so the layout's terms are above it
    wanted    text,   -- JSON; NULL if the count has never been changed
    wanted_by text,
    wanted_at timestamptz,
    waits_for text NOT NULL DEFAULT '' -- what keeps a change from ending
);
INSERT INTO settle.partition_layout DEFAULT VALUES;

-- A slot that its role no longer has keeps its row, since epochs must never go back.
ALTER TABLE settle.leases
    ADD COLUMN retired boolean NOT NULL DEFAULT false,
    ADD COLUMN revoked bigint  NOT NULL DEFAULT 0; -- a change of the layout has ended the terms below this epoch

-- Replaces the layout if it is still the one of known_epoch, and ends every term of the consumers.
-- It is one statement so that a client which freezes holds no lock.
CREATE FUNCTION settle.change_layout(known_epoch bigint, next_layout text, slots integer, asked text, asked_by text) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    next_epoch bigint;
BEGIN
    PERFORM FROM settle.partition_layout WHERE epoch IS NOT DISTINCT FROM known_epoch FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO settle.leases (role, slot)
    SELECT 'consumer', n FROM generate_series(0, slots - 1) AS n
    WHERE NOT EXISTS (SELECT FROM settle.leases WHERE role = 'consumer' AND slot = n);

    SELECT max(epoch) INTO next_epoch FROM (SELECT epoch FROM settle.leases WHERE role = 'consumer' FOR UPDATE) locked;
    IF next_epoch > 0 OR known_epoch IS NOT NULL THEN
        next_epoch := next_epoch + 1;
    END IF;
    UPDATE settle.leases SET owner = NULL, epoch = next_epoch, revoked = next_epoch, retired = slot >= slots WHERE role = 'consumer';
    UPDATE settle.partition_layout SET layout = next_layout, epoch = next_epoch, waits_for = '';
    IF asked IS NOT NULL THEN
        UPDATE settle.partition_layout SET wanted = asked, wanted_by = asked_by, wanted_at = now();
    END IF;
    RETURN true;
END $$;
