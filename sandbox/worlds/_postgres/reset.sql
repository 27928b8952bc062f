-- Run once in a world's own database, before the seed. It keeps the seed, and puts it back.

-- A check that reads the clock would refuse a seed's rows as coming from the future. So while a
-- seed runs, such a table's checks are on only for the length of a statement that may change them.
CREATE PROCEDURE information_schema.sandbox_check(enforced bool) LANGUAGE sql AS $$
    UPDATE pg_class SET relchecks = enforced::int * checks FROM (
        SELECT conrelid, count(*) FROM pg_constraint WHERE contype = 'c' GROUP BY conrelid
        HAVING bool_or(conbin::text ~ format(':funcid %s ', 'now'::regproc::oid))
    ) timed (relation, checks) WHERE oid = relation
$$;

-- A seed that is run again gives each type the number that it had, by which connections know it.
CREATE UNLOGGED TABLE information_schema.sandbox_types (name text, number oid, taken bool);

CREATE FUNCTION information_schema.sandbox_seeding() RETURNS event_trigger LANGUAGE plpgsql
SECURITY DEFINER AS $$
DECLARE
    made record;
    old oid;
    place record;
BEGIN
    IF TG_TAG ~ 'TABLE|SCHEMA' THEN
        CALL information_schema.sandbox_check(TG_EVENT = 'ddl_command_start');
    END IF;
    FOR made IN SELECT t.oid, format('%I.%I %s', nspname, typname, typtype) AS name
        FROM pg_type t JOIN information_schema.sandbox_schemas n ON n.oid = typnamespace
        WHERE t.oid >= 16384
            AND t.oid NOT IN (SELECT number FROM information_schema.sandbox_types WHERE taken)
    LOOP
        SELECT coalesce(min(number), made.oid) INTO old FROM information_schema.sandbox_types
        WHERE name = made.name AND NOT taken;
        DELETE FROM information_schema.sandbox_types WHERE number = old;
        INSERT INTO information_schema.sandbox_types VALUES (made.name, old, true);
        CONTINUE WHEN old = made.oid;
        -- It was made by this very command, so no row or stored expression holds its number yet.
        FOR place IN SELECT fktable, fkcols[1] AS field FROM pg_get_catalog_foreign_keys()
            WHERE pktable = 'pg_type'::regclass AND NOT is_array
                AND (TG_TAG ~ 'TYPE|DOMAIN|FUNCTION' OR fktable::text IN ('pg_type', 'pg_class'))
            UNION ALL VALUES ('pg_type'::regclass, 'oid'), ('pg_depend', 'objid'),
                ('pg_depend', 'refobjid'), ('pg_shdepend', 'objid')
        LOOP
            EXECUTE format('UPDATE %s SET %I = $2 WHERE %2$I = $1', place.fktable, place.field)
            USING made.oid, old;
        END LOOP;
        -- A range comes with functions.
        UPDATE pg_proc SET proallargtypes = array_replace(proallargtypes, made.oid, old),
            proargtypes = array_to_string(array_replace(proargtypes, made.oid, old), ' ')::oidvector
        WHERE oid >= 16384 AND made.oid = ANY (proargtypes);
    END LOOP;
END $$;

CREATE EVENT TRIGGER sandbox_seed_start ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE')
    EXECUTE FUNCTION information_schema.sandbox_seeding();
CREATE EVENT TRIGGER sandbox_seed_end ON ddl_command_end
    EXECUTE FUNCTION information_schema.sandbox_seeding();

CREATE UNLOGGED TABLE information_schema.sandbox_public AS
SELECT nspowner, nspacl FROM pg_namespace WHERE nspname = 'public';

-- Drops all that the seed made. A new database would cut off the app's connections.
CREATE PROCEDURE information_schema.sandbox_empty() LANGUAGE plpgsql AS $$
DECLARE
    object text;
BEGIN
    FOR object IN SELECT 'TABLE ' || oid::regclass FROM pg_class WHERE relname ~ '^sandbox_seed_'
        UNION ALL SELECT format('PUBLICATION %I', pubname) FROM pg_publication
        UNION ALL SELECT format('SCHEMA IF EXISTS %I', nspname)
        FROM information_schema.sandbox_schemas
    LOOP
        EXECUTE format('DROP %s CASCADE', object);
    END LOOP;
    CREATE SCHEMA public;
    COMMENT ON SCHEMA public IS 'standard public schema';
    UPDATE pg_namespace SET (nspowner, nspacl) = (TABLE information_schema.sandbox_public)
    WHERE nspname = 'public';
    EXECUTE format('ALTER DATABASE %I RESET role', current_database());
    ALTER SEQUENCE information_schema.sandbox_draws RESTART;
    UPDATE information_schema.sandbox_types SET taken = false;
    ALTER EVENT TRIGGER sandbox_seed_start ENABLE;
    ALTER EVENT TRIGGER sandbox_seed_end ENABLE;
END $$;

CREATE PROCEDURE information_schema.sandbox_keep() LANGUAGE plpgsql
SET allow_system_table_mods = on AS $$
DECLARE
    relation regclass;
BEGIN
    ALTER EVENT TRIGGER sandbox_seed_start DISABLE;
    ALTER EVENT TRIGGER sandbox_seed_end DISABLE;
    FOR relation IN SELECT oid FROM pg_class WHERE relname ~ '^pg_(class|statistic(_ext_data)?)$'
        OR relkind = 'r' AND relnamespace IN (SELECT oid FROM information_schema.sandbox_schemas)
    LOOP
        EXECUTE format('CREATE UNLOGGED TABLE information_schema.sandbox_seed_%s AS TABLE ONLY %s',
            relation::oid, relation);
    END LOOP;
    -- A copy must not stand in the way of a tool's DROP TYPE.
    UPDATE pg_depend SET deptype = 'a' WHERE deptype = 'n' AND objsubid > 0
        AND objid IN (SELECT oid FROM pg_class WHERE relname ~ '^sandbox_seed_');
END $$;

-- Runs a statement clear of the table's triggers, rules, checks, generated columns and
-- publications. Seeded rows may break a check that is NOT VALID, or one that reads the clock.
CREATE PROCEDURE information_schema.sandbox_force(relation regclass, statement text)
LANGUAGE plpgsql AS $$
DECLARE
    was pg_class := (SELECT pg_class FROM pg_class WHERE oid = relation);
    computed smallint[] := ARRAY(
        SELECT attnum FROM pg_attribute WHERE attrelid = relation AND attgenerated = 's');
    publications oid[] := ARRAY(SELECT oid FROM pg_publication WHERE pubdelete);
BEGIN
    UPDATE pg_publication SET pubdelete = false WHERE oid = ANY (publications);
    UPDATE pg_attribute SET attgenerated = '' WHERE attrelid = relation AND attnum = ANY (computed);
    UPDATE pg_class SET (relchecks, relhastriggers, relhasrules) = (0, false, false)
    WHERE oid = relation;
    EXECUTE statement;
    UPDATE pg_class SET (relchecks, relhastriggers, relhasrules)
        = (was.relchecks, was.relhastriggers, was.relhasrules) WHERE oid = relation;
    UPDATE pg_attribute SET attgenerated = 's'
    WHERE attrelid = relation AND attnum = ANY (computed);
    UPDATE pg_publication SET pubdelete = true WHERE oid = ANY (publications);
END $$;

-- Copies the seed's rows into an empty table, and gives the id of the transaction that did it.
CREATE FUNCTION information_schema.sandbox_refill(relation regclass) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    columns text := (
        SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
        WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v');
BEGIN
    CALL information_schema.sandbox_search_exactly();
    CALL information_schema.sandbox_force(relation, format(
        'INSERT INTO %s %s OVERRIDING SYSTEM VALUE SELECT %s FROM %s', relation,
        '(' || columns || ')', columns, 'information_schema.sandbox_seed_' || relation::oid));
    RETURN pg_current_xact_id()::xid;
END $$;

-- Ends a reset. Plans, and so the order of rows, depend on the statistics.
CREATE PROCEDURE information_schema.sandbox_settle() LANGUAGE plpgsql AS $$
DECLARE
    catalog regclass;
    owner text;
BEGIN
    FOR catalog, owner IN VALUES ('pg_statistic', 'starelid'), ('pg_statistic_ext_data', 'stxoid')
    LOOP
        EXECUTE format($sql$
            DELETE FROM %1$s live WHERE %3$s >= 16384 AND NOT EXISTS (
                SELECT FROM %2$s kept WHERE kept.%3$s = live.%3$s AND kept *= live);
            INSERT INTO %1$s SELECT * FROM %2$s kept WHERE %3$s >= 16384 AND NOT EXISTS (
                SELECT FROM %1$s live WHERE kept.%3$s = live.%3$s AND kept *= live)
        $sql$, catalog, 'information_schema.sandbox_seed_' || catalog::oid, owner);
    END LOOP;
    UPDATE pg_class live SET (relpages, reltuples, relallvisible)
        = (kept.relpages, kept.reltuples, kept.relallvisible)
    FROM information_schema.sandbox_seed_1259 kept -- of pg_class
    WHERE live.oid = kept.oid AND kept.oid >= 16384
        AND (live.relpages, live.reltuples, live.relallvisible)
            <> (kept.relpages, kept.reltuples, kept.relallvisible);
    UPDATE information_schema.sandbox_clock SET resets = resets + 1;
END $$;

-- Has every later connection act as a role. One that was given no table is given them all, and
-- owns them if the policies bind an owner too.
CREATE PROCEDURE information_schema.sandbox_connect_as(app name) LANGUAGE plpgsql AS $$
DECLARE
    each record;
BEGIN
    IF NOT EXISTS (
        SELECT FROM pg_shdepend JOIN pg_database d ON d.oid = dbid
        WHERE datname = current_database() AND classid = 'pg_class'::regclass
            AND pg_has_role(app, refobjid, 'USAGE')
    ) THEN
        FOR each IN SELECT nspname, what FROM information_schema.sandbox_schemas,
            unnest('{"", ALL TABLES IN, ALL SEQUENCES IN, ALL ROUTINES IN}'::text[]) what
        LOOP
            EXECUTE format('GRANT ALL ON %s SCHEMA %I TO %I', each.what, each.nspname, app);
        END LOOP;
        FOR each IN SELECT oid::regclass FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm')
            AND relnamespace IN (SELECT oid FROM information_schema.sandbox_schemas)
            AND NOT EXISTS (SELECT FROM pg_class WHERE relrowsecurity > relforcerowsecurity)
        LOOP
            EXECUTE format('ALTER TABLE %s OWNER TO %I', each.oid, app);
        END LOOP;
    END IF;
    FOR each IN SELECT * FROM pg_options_to_table(
        (SELECT rolconfig FROM pg_roles WHERE rolname = app))
    LOOP
        PERFORM set_config(each.option_name, each.option_value, true);
        EXECUTE format('ALTER DATABASE %I SET %s FROM CURRENT',
            current_database(), each.option_name);
    END LOOP;
    EXECUTE format('ALTER DATABASE %I SET role = %L', current_database(), app);
END $$;
