-- Read models follow the event log, and each declaration has its own copy of the tables.

-- One set of a read model's tables. The live copy is in the read schema, and any
-- other is in a schema of its own: it is being built, or kept for a rollback.
CREATE TABLE settle.model_copies (
    id          integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name        text    NOT NULL REFERENCES settle.subscriptions (name) ON DELETE CASCADE,
    kind        text    NOT NULL CHECK (kind IN ('inline', 'async')),
    fingerprint text    NOT NULL,               -- of its declaration
    events      text[],                         -- the "aggregate.type" that it handles; NULL if that is not known
    live        boolean NOT NULL DEFAULT false,
    tables      json,                           -- their names and primary keys; NULL until they exist
    declared    jsonb   NOT NULL DEFAULT '{}',  -- the definition of each part as the declaration made it: see table_parts
    additions   jsonb   NOT NULL DEFAULT '{}',  -- the declaration's indexes and comments that are in place
    seeded      boolean NOT NULL DEFAULT true,  -- the declaration may have given the tables rows, or moved a sequence
    position    bigint  NOT NULL,               -- events up to here are applied, held or skipped; unused while live and inline
    pace        real    NOT NULL DEFAULT 0,     -- positions a second while it was last behind
    retry_held  boolean NOT NULL DEFAULT false, -- its held events are to be tried again at the end of the log
    inherited   boolean NOT NULL DEFAULT false, -- from schema version 1, and no build has recognised it yet
    rebuilt_by  text,                           -- the build that an operator asked to rebuild it
    problem     text,                           -- why it cannot be written, or cannot go live
    waits_at    text,                           -- its next event, as stream@version, if the last build to try could not read it
    used_at     timestamptz NOT NULL DEFAULT now(),
    retired_at  timestamptz,                    -- when it last stopped being live
    UNIQUE (name, fingerprint, live)
);
CREATE UNIQUE INDEX model_copies_live ON settle.model_copies (name) WHERE live;

-- Events that a copy has passed and not applied: one that failed, and the later ones of its stream.
CREATE TABLE settle.held_events (
    copy      integer NOT NULL REFERENCES settle.model_copies ON DELETE CASCADE,
    stream    text COLLATE "C" NOT NULL,
    version   bigint  NOT NULL,
    position  bigint,                     -- in the log; NULL if schema version 1 held it
    held_at   timestamptz NOT NULL DEFAULT now(),
    due_at    timestamptz,                -- when to look at its stream again; NULL if it waits for something else
    attempts  integer NOT NULL DEFAULT 0,
    failed_at timestamptz,
    reason    text,                       -- NULL if it has not been tried
    letter    bigint REFERENCES settle.dead_letters ON DELETE SET NULL,
    PRIMARY KEY (copy, stream, version)
);
CREATE INDEX held_events_due ON settle.held_events (copy, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX held_events_by_letter ON settle.held_events (letter) WHERE letter IS NOT NULL;

CREATE FUNCTION settle.wake_held_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE settle.held_events SET due_at = now() WHERE letter = NEW.id;
    RETURN NULL;
END $$;

CREATE TRIGGER wake_held_event AFTER UPDATE OF status ON settle.dead_letters FOR EACH ROW
    WHEN (OLD.status = 'open' AND NEW.status <> 'open' AND starts_with(NEW.journal_id, 'event-'))
    EXECUTE FUNCTION settle.wake_held_event();

-- Events that an operator has told a read model to leave out.
CREATE TABLE settle.skipped_events (
    name       text   NOT NULL REFERENCES settle.subscriptions (name) ON DELETE CASCADE,
    stream     text COLLATE "C" NOT NULL,
    version    bigint NOT NULL,
    position   bigint NOT NULL, -- in the log; a later one if the held event had none
    actor      text   NOT NULL,
    note       text   NOT NULL,
    skipped_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (name, stream, version)
);

-- The skipped events that a copy has left out. It has applied any other that it has passed and does not hold.
CREATE TABLE settle.omitted_events (
    copy    integer NOT NULL REFERENCES settle.model_copies ON DELETE CASCADE,
    stream  text COLLATE "C" NOT NULL,
    version bigint  NOT NULL,
    PRIMARY KEY (copy, stream, version)
);

---- The gate

-- The live inline models, written as in a replica's catalog.
CREATE VIEW settle.live_inline AS
SELECT coalesce(string_agg(name || ' ' || fingerprint, ',' ORDER BY name COLLATE "C"), '') AS models
FROM settle.model_copies WHERE live AND kind = 'inline';

-- Every transaction that appends events starts here, and holds the gate until it
-- ends. Whoever takes the gate exclusively sees all their events, and no more arrive.
--
-- It fails if the caller lists other inline models than the live ones. NULL lists nothing.
CREATE FUNCTION settle.hold_gate(models text) RETURNS void LANGUAGE plpgsql AS $$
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
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM FROM settle.last_swap FOR SHARE; -- fails if the snapshot is older than the swap
    END IF;
    IF models <> (SELECT l.models FROM settle.live_inline l) THEN
        RAISE 'the live inline read models are not those of this build' USING ERRCODE = 'object_in_use';
    END IF;
END $$;

-- Holds the gate, and returns the live inline models.
DROP FUNCTION settle.pass_gate(text[]);
CREATE FUNCTION settle.pass_gate(models text) RETURNS TABLE (name text, tables text, events text[]) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM settle.hold_gate(models);
    RETURN QUERY SELECT c.name, c.tables::text, c.events FROM settle.model_copies c WHERE c.live AND c.kind = 'inline';
END $$;

-- One row, which each change of the live inline models updates.
CREATE TABLE settle.last_swap (
    only_row   boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    swapped_at timestamptz NOT NULL DEFAULT now()
);
INSERT INTO settle.last_swap DEFAULT VALUES;

---- Moving copies
--
-- The functions that are SECURITY DEFINER let a service that owns no table swap
-- copies, as a rollback needs. They take no SQL from the caller or from a row,
-- and touch only the read schema and the copies' schemas.

-- Fails unless the session's role may change the copies. Anyone may call a function, and
-- in one that is SECURITY DEFINER, current_user is its owner.
CREATE FUNCTION settle.check_caller() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT has_table_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user)::name, 'settle.model_copies', 'UPDATE') THEN
        RAISE 'permission denied to change the tables of read models' USING ERRCODE = 'insufficient_privilege';
    END IF;
END $$;

-- The name of a copy's own schema has spaces, so it cannot be another namespace's.
CREATE FUNCTION settle.copy_schema(copy integer, live boolean) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT (parse_ident('settle.outbox'))[1] || CASE WHEN live THEN '_read' ELSE ' copy ' || copy END
$$;

-- Lists those of a copy's tables that exist.
CREATE FUNCTION settle.copy_tables(copy integer) RETURNS TABLE (name text, id regclass) LANGUAGE sql STABLE AS $$
    SELECT r.relname::text, r.oid::regclass
    FROM settle.model_copies c, json_array_elements(c.tables) t, pg_namespace n, pg_class r
    WHERE c.id = copy AND n.nspname = settle.copy_schema(c.id, c.live)
      AND r.relnamespace = n.oid AND r.relname = t ->> 'name' AND r.relkind IN ('r', 'p')
$$;

-- Creates a copy's own schema, for the roles that may use Settle's.
CREATE FUNCTION settle.create_copy_schema(copy integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own CONSTANT text := settle.copy_schema(copy, false);
    role text;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = own) THEN
        EXECUTE format('CREATE SCHEMA %I', own);
    END IF;
    FOR role IN
        SELECT coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') FROM pg_namespace, aclexplode(coalesce(nspacl, acldefault('n', nspowner)))
        WHERE nspname = (parse_ident('settle.outbox'))[1] AND privilege_type = 'USAGE'
    LOOP
        EXECUTE format('GRANT USAGE ON SCHEMA %I TO %s', own, role);
    END LOOP;
END $$;

-- Describes what a table has, with the statements that would give each part to
-- the table named by target, and take it away. A part without them cannot be copied.
-- A definition is only for comparing, and is the same in whichever copy the table is.
-- Added is true if a later transaction than the table's made the part.
CREATE FUNCTION settle.table_parts(source regclass, target text)
RETURNS TABLE (step integer, part text, definition text, make text, unmake text, added boolean) LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp SET timezone = 'UTC' SET datestyle = 'ISO' SET intervalstyle = 'postgres' AS $$
    SELECT step, format('%s on %I', part, t.relname),
           replace(replace(definition, t.relnamespace::regnamespace || '.', ''), quote_ident(settle.copy_schema(0, true)) || '.', ''),
           make, unmake, coalesce(NOT made = born.xmin, false)
    FROM pg_class t JOIN pg_attribute born ON born.attrelid = t.oid AND born.attname = 'ctid', LATERAL (
        SELECT 1, format('%scolumn %I', what, attname), definition, NULL, NULL, NULL::xid
        FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum), LATERAL (VALUES
            ('', concat_ws(' ', format_type(atttypid, atttypmod), nullif(attcollation, 0)::regcollation, attidentity, attgenerated)),
            ('NOT NULL of ', CASE WHEN attnotnull THEN '' END),
            ('default of ', pg_get_expr(adbin, adrelid))) c (what, definition)
        WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped AND definition IS NOT NULL
        UNION ALL
        SELECT 1, format('rule %I', rulename), concat_ws(' ', pg_get_ruledef(oid), ev_enabled), NULL, NULL, xmin FROM pg_rewrite WHERE ev_class = t.oid
        UNION ALL
        SELECT 1, 'replica identity', t.relreplident::text, NULL, NULL, '0' WHERE t.relreplident <> 'd'
        UNION ALL
        SELECT 1, format('trigger %I', tgname), concat_ws(' ', pg_get_triggerdef(oid), tgenabled), NULL, NULL, xmin
        FROM pg_trigger WHERE tgrelid = t.oid AND NOT tgisinternal AND tgparentid = 0
        UNION ALL
        SELECT 2, format('constraint %I', conname), pg_get_constraintdef(k.oid),
               format('ALTER TABLE %s ADD CONSTRAINT %I %s', target, conname, pg_get_constraintdef(k.oid)),
               format('ALTER TABLE %s DROP CONSTRAINT %I', target, conname),
               (SELECT d.xmin FROM pg_depend d WHERE d.classid = 'pg_constraint'::regclass AND d.objid = k.oid AND d.deptype = 'a' LIMIT 1)
        FROM pg_constraint k WHERE conrelid = t.oid AND contype IN ('c', 'f', 'p', 'u', 'x') AND conislocal AND conparentid = 0
        UNION ALL
        SELECT 3, format('index %I', i.relname), pg_get_indexdef(i.oid),
               replace(replace(pg_get_indexdef(i.oid), format(' ON ONLY %s ', source), format(' ON %s ', source)), format(' ON %s ', source), format(' ON %s ', target)),
               format('DROP INDEX %s', i.oid::regclass), (SELECT a.xmin FROM pg_attribute a WHERE a.attrelid = i.oid AND a.attnum = 1)
        FROM pg_index x JOIN pg_class i ON i.oid = x.indexrelid
        WHERE x.indrelid = t.oid AND x.indisvalid AND NOT i.relispartition
          AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = t.oid AND conindid = i.oid AND contype <> 'f')
        UNION ALL
        SELECT 4, format('policy %I', polname), terms, format('CREATE POLICY %I ON %s %s', polname, target, terms),
               format('DROP POLICY %I ON %s', polname, target), xmin
        FROM pg_policy, concat(
            'AS ', CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
            ' FOR ', CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
            ' TO ', (SELECT string_agg(coalesce(nullif(r, 0)::regrole::text, 'PUBLIC'), ', ' ORDER BY r) FROM unnest(polroles) r),
            ' USING (' || pg_get_expr(polqual, polrelid) || ')', ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')') terms
        WHERE polrelid = t.oid
        UNION ALL
        SELECT 5, part, '', format('ALTER TABLE %s %s ROW LEVEL SECURITY', target, make), format('ALTER TABLE %s %s ROW LEVEL SECURITY', target, unmake), '0'
        FROM (VALUES (t.relrowsecurity, 'row security', 'ENABLE', 'DISABLE'), (t.relforcerowsecurity, 'forced row security', 'FORCE', 'NO FORCE'))
             s (present, part, make, unmake)
        WHERE present
        UNION ALL
        SELECT 6, format('grant of %s to %s', what, role), is_grantable::text,
               format('GRANT %s ON %s TO %s%s', what, target, role, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END),
               format('REVOKE %s ON %s FROM %s CASCADE', what, target, role), '0'
        FROM (SELECT t.relacl, '' UNION ALL SELECT attacl, format(' (%I)', attname) FROM pg_attribute WHERE attrelid = t.oid AND NOT attisdropped) a (acl, columns),
             aclexplode(acl), LATERAL (SELECT privilege_type || columns, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')) g (what, role)
        WHERE grantee <> t.relowner
        UNION ALL
        SELECT 7, format('owner %s', t.relowner::regrole), '', format('ALTER TABLE %s OWNER TO %s', target, t.relowner::regrole), NULL, '0'
    ) p (step, part, definition, make, unmake, made)
    WHERE t.oid = source
$$;

-- The value of model_copies.declared for tables that were just created. It leaves out the
-- owner and the grants from default privileges, in which a copy is to follow the live tables.
CREATE FUNCTION settle.declared_parts(copy integer) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_object_agg(part, definition), '{}')
    FROM settle.copy_tables(copy) t JOIN pg_class c ON c.oid = t.id, settle.table_parts(t.id, '')
    WHERE step < 7 AND NOT EXISTS (
        SELECT FROM pg_default_acl, aclexplode(defaclacl)
        WHERE (defaclrole, defaclnamespace, defaclobjtype) = (c.relowner, 0::oid, 'r')
          AND part = format('grant of %s to %s on %I', privilege_type, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), t.name))
$$;

-- Does to a copy what administrators have done to the tables that it is to replace:
-- what they have added, changed and removed. It fails with the name of anything
-- that a swap would lose. Its locks hold up no command, and make autovacuum give way.
CREATE FUNCTION settle.carry_over(copy integer) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    next     settle.model_copies;
    previous settle.model_copies;
    tables   regclass[];
    t        record;
    change   record;
    lost     text;
    damaged  boolean;
BEGIN
    PERFORM settle.check_caller();
    SELECT * INTO STRICT next FROM settle.model_copies WHERE id = copy;
    SELECT * INTO previous FROM settle.model_copies
    WHERE name = next.name AND (live OR retired_at IS NOT NULL) ORDER BY live DESC, retired_at DESC LIMIT 1;
    IF previous.id IS NULL OR previous.id = copy THEN
        RETURN;
    END IF;
    tables := ARRAY(SELECT id FROM settle.copy_tables(previous.id));
    FOR t IN SELECT id FROM settle.copy_tables(copy) UNION ALL SELECT unnest(tables) LOOP
        EXECUTE format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE', t.id);
    END LOOP;

    -- Tables that have lost a column or a primary key cannot be written. A swap mends them, with whatever else went.
    damaged := EXISTS (
        SELECT key FROM jsonb_each_text(previous.declared) WHERE next.declared ? key AND (key LIKE 'column %' OR value LIKE 'PRIMARY KEY %')
        EXCEPT SELECT part FROM unnest(tables) id, settle.table_parts(id, ''));

    FOR t IN SELECT old.id AS old, new.id AS new FROM settle.copy_tables(previous.id) old JOIN settle.copy_tables(copy) new USING (name) LOOP
        FOR change IN
            -- Each part has four definitions, of which '-' means none: in the old and the new tables, and in their declarations.
            WITH parts AS (
                SELECT step, part, o.make, n.unmake, coalesce(o.definition, '-') AS in_old, coalesce(n.definition, '-') AS in_new,
                       -- Inherited tables may have had their columns changed before the definitions were recorded.
                       coalesce(CASE WHEN step = 1 AND previous.fingerprint = next.fingerprint THEN next.declared ELSE previous.declared END ->> part, '-') AS was,
                       coalesce(next.declared ->> part, '-') AS will_be
                FROM settle.table_parts(t.old, t.new::text) o FULL JOIN settle.table_parts(t.new, t.new::text) n USING (step, part)
            ), decided AS (
                SELECT *, CASE
                    WHEN step >= 6 AND in_old <> '-' THEN 'carry' -- even if equal: revoking on a table revokes on its columns too
                    WHEN in_old = in_new THEN 'leave'
                    WHEN in_old = '-' AND will_be <> '-' AND (damaged OR was <> will_be) THEN 'leave'
                    WHEN in_old = '-' AND will_be = '-' AND unmake IS NULL THEN 'leave'
                    WHEN will_be IN (was, in_old) THEN 'carry'
                    WHEN in_old = was THEN 'leave' -- only the declaration has changed
                    WHEN will_be <> '-' THEN 'refuse' -- both have, in different ways
                    WHEN step = 1 AND was <> '-' THEN 'leave' -- the declaration has dropped it
                    ELSE 'carry' END AS action
                FROM parts
            )
            SELECT s.step, part, will_be, s.statement FROM decided, LATERAL (
                SELECT 0, NULL WHERE action = 'refuse' OR action = 'carry' AND step = 1
                UNION ALL SELECT -step, unmake WHERE action = 'carry' AND unmake IS NOT NULL AND in_old <> in_new
                UNION ALL SELECT step, make WHERE action = 'carry' AND make IS NOT NULL) s (step, statement)
            ORDER BY s.step, part
        LOOP
            IF change.statement IS NULL AND change.will_be = '-' THEN
                RAISE 'the new tables would lack the %, which is not in the declaration: declare it, or drop it', change.part USING ERRCODE = 'SE002';
            ELSIF change.statement IS NULL THEN
                RAISE 'the new tables would lose what was done by hand to the %: declare it as it is now, or undo that', change.part USING ERRCODE = 'SE002';
            END IF;
            BEGIN
                EXECUTE change.statement;
            EXCEPTION WHEN syntax_error_or_access_rule_violation OR integrity_constraint_violation OR data_exception OR dependent_objects_still_exist THEN
                RAISE 'cannot carry the % over to the new tables: %', change.part, SQLERRM USING ERRCODE = 'SE002';
            END;
        END LOOP;
    END LOOP;

    -- If one name goes and another comes, the rows may have moved, and nothing says what is to move with them.
    WITH old AS (SELECT * FROM settle.copy_tables(previous.id)), new AS (SELECT * FROM settle.copy_tables(copy)),
         come AS (SELECT c.* FROM new JOIN pg_class c ON c.oid = new.id WHERE name NOT IN (SELECT name FROM old))
    SELECT min(p.part) INTO lost FROM old, settle.table_parts(old.id, '') p
    WHERE old.name NOT IN (SELECT name FROM new) AND EXISTS (SELECT FROM come) AND p.step < 7
      AND p.definition IS DISTINCT FROM previous.declared ->> p.part
      AND NOT EXISTS (SELECT FROM come, settle.table_parts(come.oid, '') n WHERE n.make = p.make OR p.make LIKE ('GRANT % TO ' || come.relowner::regrole));
    IF lost IS NOT NULL THEN
        RAISE 'the new tables would lack the %, since they have other names: drop it, and add it again after the swap', lost USING ERRCODE = 'SE002';
    END IF;

    SELECT min(pg_describe_object(d.classid, d.objid, 0)) INTO lost FROM pg_depend d
    WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = ANY (tables::oid[])
      AND (d.classid = 'pg_publication_rel'::regclass OR d.deptype = 'n' AND NOT EXISTS (
          SELECT FROM pg_depend own
          WHERE (own.classid, own.objid, own.refclassid) = (d.classid, d.objid, d.refclassid) AND own.deptype IN ('a', 'i') AND own.refobjid = ANY (tables::oid[])));
    IF lost IS NOT NULL THEN
        RAISE 'the % would go on using the old tables: drop it, and create it again after the swap', lost USING ERRCODE = 'SE002';
    END IF;
END $$;

-- Moves a copy's tables into the read schema, or out of it.
CREATE FUNCTION settle.move_copy(copy integer, to_live boolean) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t regclass;
BEGIN
    PERFORM settle.check_caller();
    IF NOT to_live THEN
        PERFORM settle.create_copy_schema(copy);
    END IF;
    FOREACH t IN ARRAY ARRAY(SELECT id FROM settle.copy_tables(copy)) LOOP
        EXECUTE format('ALTER TABLE %s SET SCHEMA %I', t, settle.copy_schema(copy, to_live));
    END LOOP;
    UPDATE settle.model_copies
    SET live = to_live, problem = NULL, rebuilt_by = NULL, used_at = now(), retired_at = CASE WHEN to_live THEN retired_at ELSE now() END
    WHERE id = copy;
END $$;

-- Drops a copy's tables and its own schema, unless something else depends on them.
CREATE FUNCTION settle.drop_copy_tables(copy integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    tables CONSTANT text := (SELECT string_agg(id::text, ', ') FROM settle.copy_tables(copy));
BEGIN
    IF tables IS NOT NULL THEN
        EXECUTE 'DROP TABLE ' || tables;
    END IF;
    EXECUTE format('DROP SCHEMA IF EXISTS %I', settle.copy_schema(copy, false));
END $$;

-- Takes a copy that is not live back to the start of its model. Its tables stay if they can, since a
-- service may have no right to create any. Otherwise they are dropped, and the copy's next turn creates them.
CREATE FUNCTION settle.empty_copy(copy integer) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    ids  regclass[];
    keep boolean;
BEGIN
    PERFORM settle.check_caller();
    IF current_setting('transaction_isolation') <> 'read committed' THEN -- an older snapshot could hide a trigger
        RAISE 'a copy can be emptied only at READ COMMITTED' USING ERRCODE = 'invalid_transaction_state';
    END IF;
    UPDATE settle.model_copies c
    SET position = CASE c.kind WHEN 'inline' THEN 0 ELSE s.origin END, retry_held = false, problem = NULL, waits_at = NULL
    FROM settle.subscriptions s WHERE c.id = copy AND NOT c.live AND s.name = c.name RETURNING NOT c.seeded INTO keep;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM settle.held_events h WHERE h.copy = empty_copy.copy;
    DELETE FROM settle.omitted_events o WHERE o.copy = empty_copy.copy;

    ids := ARRAY(SELECT id FROM settle.copy_tables(copy));
    IF keep AND ids <> '{}' THEN
        EXECUTE 'LOCK TABLE ' || array_to_string(ids, ', ');
        -- TRUNCATE would run a TRUNCATE trigger with the owner's rights, and reach partitions that are not the copy's.
        IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (ids::oid[]) AND tgtype & 32 <> 0)
           AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = ANY (ids::oid[]) AND inhrelid <> ALL (ids::oid[])) THEN
            EXECUTE 'TRUNCATE ' || array_to_string(ids, ', ') || ' RESTART IDENTITY';
            RETURN;
        END IF;
    END IF;
    PERFORM settle.drop_copy_tables(copy);
    UPDATE settle.model_copies SET tables = NULL, retired_at = NULL WHERE id = copy;
END $$;

-- Drops a copy, unless something else depends on its tables.
CREATE FUNCTION settle.drop_copy(copy integer) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM settle.check_caller();
    PERFORM settle.drop_copy_tables(copy);
    DELETE FROM settle.model_copies WHERE id = copy;
END $$;

---- What version 1 stored

-- A stale model has missed events, so its fingerprint is one that no build has.
INSERT INTO settle.model_copies (name, kind, fingerprint, live, tables, position, inherited)
SELECT name, kind, CASE WHEN stale THEN 'incomplete' ELSE fingerprint END, true, tables, position, NOT stale
FROM settle.subscriptions WHERE kind <> 'reaction' ORDER BY id;

DO $$
DECLARE
    rebuild record;
    copy    integer;
BEGIN
    FOR rebuild IN SELECT r.*, s.name, s.kind FROM settle.rebuilds r JOIN settle.subscriptions s ON s.id = r.subscription LOOP
        INSERT INTO settle.model_copies (name, kind, fingerprint, tables, position, inherited, rebuilt_by)
        VALUES (rebuild.name, rebuild.kind, rebuild.fingerprint, rebuild.tables, rebuild.position, true, rebuild.build) RETURNING id INTO copy;
        EXECUTE format('ALTER SCHEMA %I RENAME TO %I', (parse_ident('settle.outbox'))[1] || ' rebuild ' || rebuild.subscription, settle.copy_schema(copy, false));
        PERFORM settle.create_copy_schema(copy);
    END LOOP;
END $$;

UPDATE settle.model_copies c
SET declared = (SELECT coalesce(jsonb_object_agg(part, definition), '{}') FROM settle.copy_tables(c.id) t, settle.table_parts(t.id, '') WHERE NOT added),
    events = (SELECT ARRAY(SELECT split_part(entry, ' ', 3) FROM jsonb_object_keys(m.catalog) entry WHERE starts_with(entry, 'subscriber ' || c.name || ' '))
              FROM settle.members m WHERE m.catalog ->> ('subscriber ' || c.name) = c.fingerprint ORDER BY m.started_at DESC LIMIT 1);

DROP TABLE settle.rebuilds;
ALTER TABLE settle.subscriptions DROP stale, DROP problem, DROP tables, ALTER position DROP NOT NULL;
UPDATE settle.subscriptions SET position = NULL WHERE kind <> 'reaction';
