-- Run once in a world's own database, before the seed. It notes every write, and makes the clock
-- and random values repeat. All of it goes in information_schema, which an app that lists its
-- tables leaves out. The world's own statements run with sandbox.own on, and leave no notes.

-- A row names a table that was written, a statement that changed the schema, or a temporary table
-- that came or went. The app only adds rows, so its transactions never wait for each other here.
-- No publication takes in an unlogged table.
CREATE UNLOGGED TABLE information_schema.sandbox_log (
    relation oid, ddl text, made oid, dropped oid);
CREATE UNLOGGED TABLE information_schema.sandbox_clock (pinned timestamptz, resets int);
INSERT INTO information_schema.sandbox_clock VALUES (NULL, 0);
CREATE VIEW information_schema.sandbox_schemas AS
    SELECT oid, nspname FROM pg_namespace WHERE nspname !~ '^pg_|^information_schema$';
CREATE SEQUENCE information_schema.sandbox_draws;
GRANT ALL ON information_schema.sandbox_log, information_schema.sandbox_clock,
    information_schema.sandbox_draws TO PUBLIC;

CREATE FUNCTION information_schema.sandbox_note_write() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- Once for each table and transaction. A rollback takes back the setting with the row.
    IF current_setting('sandbox.t' || TG_RELID, true) IS DISTINCT FROM 'noted' THEN
        PERFORM set_config('sandbox.t' || TG_RELID, 'noted', true);
        INSERT INTO information_schema.sandbox_log (relation) VALUES (TG_RELID);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION information_schema.sandbox_watch(relation regclass) RETURNS void
LANGUAGE plpgsql SET sandbox.own = 'on' AS $$
BEGIN
    EXECUTE format($sql$
        CREATE OR REPLACE TRIGGER sandbox_rows AFTER INSERT OR UPDATE OR DELETE ON %1$s
            FOR EACH ROW WHEN (current_setting('sandbox.own', true) IS DISTINCT FROM 'on')
            EXECUTE FUNCTION information_schema.sandbox_note_write();
        CREATE OR REPLACE TRIGGER sandbox_truncate AFTER TRUNCATE ON %1$s
            EXECUTE FUNCTION information_schema.sandbox_note_write();
        -- A vacuum would change plans, and so the order of rows, at a moment of its own choosing.
        ALTER TABLE %1$s ENABLE ALWAYS TRIGGER sandbox_rows, ENABLE ALWAYS TRIGGER sandbox_truncate,
            SET (autovacuum_enabled = false)
    $sql$, relation);
END $$;

-- An approximate index is built by chance, so no two copies of it answer alike. Searches skip it.
CREATE PROCEDURE information_schema.sandbox_search_exactly() LANGUAGE sql AS $$
    UPDATE pg_index SET indisvalid = false, indisready = false
    FROM pg_class c JOIN pg_am am ON am.oid = relam
    WHERE c.oid = indexrelid AND indisvalid AND relkind = 'i' AND amname IN ('ivfflat', 'hnsw')
$$;

-- The built-in functions are renamed, in this database alone, and ours take their names. So they
-- are found whatever the search_path.
CREATE FUNCTION information_schema.sandbox_draw() RETURNS text LANGUAGE sql AS $$
    -- A read-only transaction can't move a sequence, and can't store what it draws either.
    SELECT encode(sha256(int8send(CASE current_setting('transaction_read_only')
        WHEN 'on' THEN (sandbox_random() * 1e15)::bigint
        ELSE nextval('information_schema.sandbox_draws') END)), 'hex')
$$;

-- Until the next reset, a session that chose a seed gets PostgreSQL's own numbers.
ALTER FUNCTION pg_catalog.setseed RENAME TO sandbox_setseed;
CREATE FUNCTION pg_catalog.setseed(float8) RETURNS void LANGUAGE sql STRICT AS $$
    SELECT set_config('sandbox.seeded', resets::text, false), information_schema.sandbox_draw()
    FROM information_schema.sandbox_clock;
    SELECT sandbox_setseed($1)
$$;

DO $$
DECLARE
    name text;
    result text;
    traits text;
    body text;
    clock text := '(SELECT pinned FROM information_schema.sandbox_clock)';
    draw text := 'information_schema.sandbox_draw()';
    uuid4 text := format(
        $f$overlay(overlay(left(%s, 32) PLACING '4' FROM 13) PLACING 'a' FROM 17)::uuid$f$, draw);
BEGIN
    FOR name, result, traits, body IN VALUES
        ('now', 'timestamptz', 'STABLE PARALLEL SAFE', NULL),
        ('transaction_timestamp', 'timestamptz', 'STABLE PARALLEL SAFE', NULL),
        ('statement_timestamp', 'timestamptz', 'STABLE PARALLEL SAFE', NULL),
        ('clock_timestamp', 'timestamptz', 'VOLATILE', NULL),
        ('timeofday', 'text', 'VOLATILE',
            $f$to_char(clock_timestamp(), 'Dy Mon DD HH24:MI:SS.US YYYY TZ')$f$),
        ('random', 'float8', 'VOLATILE', format($f$CASE
            WHEN current_setting('sandbox.seeded', true) IS DISTINCT FROM resets::text
                THEN ('x' || left(%1$s, 13))::bit(52)::bigint / 2 ^ 52
            WHEN current_setting('transaction_read_only')::bool OR %1$s > '' THEN sandbox_random()
            END FROM information_schema.sandbox_clock$f$, draw)),
        ('gen_random_uuid', 'uuid', 'VOLATILE', uuid4),
        ('uuidv4', 'uuid', 'VOLATILE', uuid4),
        ('uuidv7', 'uuid', 'VOLATILE', $f$(
            lpad(to_hex((extract(epoch FROM clock_timestamp()) * 1000)::bigint), 12, '0') || '7000a'
            || lpad(to_hex(nextval('information_schema.sandbox_draws')), 15, '0'))::uuid$f$)
    LOOP
        CONTINUE WHEN to_regprocedure(name || '()') IS NULL;
        EXECUTE format('ALTER FUNCTION pg_catalog.%s() RENAME TO sandbox_%1$s', name);
        EXECUTE format('CREATE FUNCTION pg_catalog.%s() RETURNS %s LANGUAGE sql %s AS %L',
            name, result, traits,
            'SELECT ' || coalesce(body, format('coalesce(%s, sandbox_%s())', clock, name)));
    END LOOP;
END $$;

-- CURRENT_TIMESTAMP and its kin are syntax, so they can only be rewritten. Comments and strings
-- are passed over, as is text in dollar quotes, inside a body, that has an apostrophe.
CREATE FUNCTION information_schema.sandbox_pinned(source text) RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(coalesce('(now()::' || CASE lower(token[2])
        WHEN 'current_timestamp' THEN 'timestamptz'
        WHEN 'current_time' THEN 'timetz'
        WHEN 'current_date' THEN 'date'
        WHEN 'localtimestamp' THEN 'timestamp'
        WHEN 'localtime' THEN 'time' END || coalesce(token[3], '') || ')', token[1]), '' ORDER BY n)
    FROM regexp_matches(source, $r$(--[^\n]*|/\*(?:[^*]|\*+[^*/])*\*+/
        |'[^']*'|e'(?:[^'\\]|\\.|'')*'|(?<=.)(?<!\nAS\ )\$\w*\$[^$']*'[^$']*\$\w*\$
        |"[^"]*"|\.\w+|as\s+\w+|(\w+)(\(\d\))?|.)$r$, 'gix'
    ) WITH ORDINALITY AS tokens (token, n)
$$;

CREATE FUNCTION information_schema.sandbox_pin(object oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET sandbox.own = 'on' SET check_function_bodies = off AS $$
DECLARE
    head text;
    source text;
    stored pg_class := (SELECT c FROM pg_class c WHERE oid = object AND relkind = 'm');
BEGIN
    CALL information_schema.sandbox_search_exactly();
    FOR head, source IN
        SELECT format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT ', adrelid::regclass, attname),
            pg_get_expr(adbin, adrelid)
        FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
        WHERE adrelid = object
        UNION ALL
        SELECT format('CREATE OR REPLACE VIEW %s %s AS ', oid::regclass,
            CASE relkind WHEN 'v' THEN 'WITH (' || array_to_string(reloptions, ', ') || ')' END
        ), pg_get_viewdef(oid)
        FROM pg_class WHERE oid = object AND relkind IN ('v', 'm')
        UNION ALL
        SELECT format('ALTER POLICY %I ON %s ', polname, polrelid::regclass),
            concat('USING (' || pg_get_expr(polqual, polrelid) || ') ',
                'WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')')
        FROM pg_policy WHERE oid = object
        UNION ALL
        SELECT '', pg_get_functiondef(p.oid) FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        WHERE p.oid = object AND lanname IN ('sql', 'plpgsql')
    LOOP
        CONTINUE WHEN source !~* 'current_(date|time)|localtime'
            OR source = information_schema.sandbox_pinned(source);
        -- A materialized view's query can be replaced only while it passes for a plain view.
        UPDATE pg_class SET relkind = 'v', reloptions = NULL WHERE oid = stored.oid;
        EXECUTE head || information_schema.sandbox_pinned(source);
        UPDATE pg_class SET relkind = 'm', reloptions = stored.reloptions WHERE oid = stored.oid;
        CONTINUE WHEN stored.relispopulated IS NOT true;
        EXECUTE 'REFRESH MATERIALIZED VIEW ' || object::regclass;
    END LOOP;

    -- uuid-ossp and pgcrypto bring generators of their own.
    FOR head IN
        SELECT objid::regprocedure FROM pg_depend JOIN pg_proc p ON p.oid = objid
        WHERE refobjid = object AND deptype = 'e'
            AND proname IN ('uuid_generate_v4', 'gen_random_uuid')
    LOOP
        EXECUTE format('CREATE OR REPLACE FUNCTION %s RETURNS uuid LANGUAGE sql AS %L',
            head, 'SELECT pg_catalog.gen_random_uuid()');
    END LOOP;
END $$;

CREATE FUNCTION information_schema.sandbox_note_ddl() RETURNS event_trigger LANGUAGE plpgsql AS $$
DECLARE
    object oid;
BEGIN
    IF current_setting('sandbox.own', true) = 'on' THEN
        RETURN;
    ELSIF TG_EVENT = 'sql_drop' THEN
        INSERT INTO information_schema.sandbox_log (dropped)
        SELECT objid FROM pg_event_trigger_dropped_objects()
        WHERE is_temporary AND object_type IN ('table', 'view');
        PERFORM FROM pg_event_trigger_dropped_objects() WHERE original AND NOT is_temporary;
    ELSE
        FOR object IN SELECT objid FROM pg_event_trigger_ddl_commands()
            WHERE schema_name = 'pg_temp' AND object_type IN ('table', 'view')
                AND command_tag ~ '^(CREATE|SELECT)' AND current_query() !~* 'ON\s+COMMIT\s+D'
        LOOP
            INSERT INTO information_schema.sandbox_log (made) VALUES (object);
            PERFORM information_schema.sandbox_watch(oid) FROM pg_class
            WHERE oid = object AND relkind = 'r';
        END LOOP;
        FOR object IN SELECT objid FROM pg_event_trigger_ddl_commands()
            WHERE NOT in_extension AND schema_name IS DISTINCT FROM 'pg_temp'
        LOOP
            PERFORM information_schema.sandbox_pin(object);
        END LOOP;
    END IF;
    IF FOUND THEN
        INSERT INTO information_schema.sandbox_log (ddl) VALUES (current_query());
    END IF;
END $$;

CREATE EVENT TRIGGER sandbox_ddl ON ddl_command_end
    EXECUTE FUNCTION information_schema.sandbox_note_ddl();
CREATE EVENT TRIGGER sandbox_drop ON sql_drop
    EXECUTE FUNCTION information_schema.sandbox_note_ddl();
ALTER EVENT TRIGGER sandbox_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER sandbox_drop ENABLE ALWAYS;
