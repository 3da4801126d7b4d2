-- What lets a commit go in one round trip, and sets it up cheaply.

-- The commands of these aggregates are looked for in the journal first, so that a resend kills no process.
CREATE INDEX dead_letters_crashed ON settle.dead_letters (stream) WHERE code = 'crashed';

-- The same checks as before, in the statements that cost least for one lease.
CREATE OR REPLACE FUNCTION settle.fence(ids integer[], epochs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    locked text; -- an assignment, unlike PERFORM, starts no executor
BEGIN
    FOR i IN 1..cardinality(ids) LOOP
        locked := pg_advisory_xact_lock_shared('settle.leases'::regclass::oid::integer, ids[i]);
        PERFORM FROM settle.leases WHERE id = ids[i] AND epoch = epochs[i] AND owner IS NOT NULL;
        IF NOT FOUND THEN
            RAISE 'the lease has passed to another owner' USING ERRCODE = 'SE001';
        END IF;
    END LOOP;
END $$;

-- Ends a transaction that was sent whole, once it is clear that it rests on stale states.
CREATE FUNCTION settle.fail_as_stale() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'a stream has moved since it was read, so the commands will be decided again' USING ERRCODE = 'SE002';
END $$;

-- Says what could tell folded writes to a read model's tables from single ones.
-- Foreign keys and deferrable constraints are triggers. What is built into
-- PostgreSQL is not in pg_depend, so a dependency of a default or a CHECK on
-- anything but its own table is a sequence or the application's code.
--
-- It is IMMUTABLE so that it runs when a statement is planned. PostgreSQL plans
-- a statement anew whenever a table that it names in a regclass constant changes.
CREATE FUNCTION settle.describe_tables(VARIADIC tables regclass[]) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT json_agg(json_build_object(
        'Entangled', c.relkind <> 'r' OR c.relhastriggers OR c.relhasrules OR c.relrowsecurity OR c.relhassubclass OR c.relispartition
            OR i.exclusive OR a.identity OR k.opaque
            OR EXISTS (SELECT FROM pg_attrdef f JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = f.oid
                       WHERE f.adrelid = c.oid AND d.refobjid <> c.oid AND d.refclassid <> 'pg_type'::regclass),
        'Deferred', (c.relhastriggers AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tginitdeferred)) OR c.relhassubclass,
        'Computed', i.computed OR a.generated, 'Checks', k.checks, 'Columns', a.columns) ORDER BY given.n)::text
    FROM unnest(tables) WITH ORDINALITY AS given (id, n) JOIN pg_class c ON c.oid = given.id,
    LATERAL (SELECT bool_or(indisexclusion OR indisunique AND NOT indisprimary) AS exclusive,
                    bool_or(indexprs IS NOT NULL OR indpred IS NOT NULL) AS computed,
                    string_to_array(string_agg(indkey::text, ' '), ' ') AS columns
             FROM pg_index WHERE indrelid = c.oid) i,
    LATERAL (SELECT array_agg(pg_get_expr(conbin, conrelid) ORDER BY conname) AS checks,
                    bool_or(0 >= ANY (conkey) OR EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_constraint'::regclass AND d.objid = k.oid
                                                         AND d.refobjid <> c.oid AND d.refclassid <> 'pg_type'::regclass)) AS opaque
             FROM pg_constraint k WHERE conrelid = c.oid AND contype = 'c') k,
    LATERAL (SELECT bool_or(attidentity <> '') AS identity, bool_or(attgenerated <> '') AS generated,
                    json_object_agg(attname, json_build_object(
                        'Type', format_type(atttypid, atttypmod), 'NotNull', attnotnull,
                        'Collate', ' COLLATE ' || nullif(attcollation, 0)::regcollation::text,
                        'Loose', attcollation <> 0 AND (SELECT NOT collisdeterministic FROM pg_collation WHERE oid = attcollation),
                        'Guarded', attlen < 0 AND attnum::text = ANY (i.columns) OR (SELECT typtype = 'd' FROM pg_type WHERE oid = atttypid)
                    ) ORDER BY attnum) AS columns
             FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) a
$$;
