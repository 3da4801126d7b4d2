-- The keys that aggregates hold, each of which has one holder. A free key has no row.
CREATE TABLE settle.claims (
    key    bytea PRIMARY KEY, -- SHA-256 of the scope and the key
    holder text COLLATE "C"   -- "aggregate/id"; NULL only inside a transaction that has locked a free key
);
CREATE INDEX claims_by_holder ON settle.claims (holder) WHERE holder IS NOT NULL;

-- Returns those of the keys that another transaction has locked, as busy_streams does for heads.
CREATE FUNCTION settle.busy_claims(keys bytea[]) RETURNS SETOF bytea LANGUAGE plpgsql SET lock_timeout = '1ms' AS $$
DECLARE
    wanted bytea;
BEGIN
    FOREACH wanted IN ARRAY keys LOOP
        BEGIN
            INSERT INTO settle.claims (key) VALUES (wanted) ON CONFLICT (key) DO UPDATE SET holder = NULL WHERE false;
            RAISE SQLSTATE 'SE000'; -- lets go of the lock
        EXCEPTION
            WHEN SQLSTATE 'SE000' THEN NULL;
            WHEN lock_not_available THEN RETURN NEXT wanted;
        END;
    END LOOP;
END $$;

-- The headers that an event has from its command, such as its tenant, as a JSON object. NULL if there are none.
ALTER TABLE settle.events ADD COLUMN headers json;
