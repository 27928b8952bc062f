import gzip
import subprocess
from contextlib import nullcontext
from datetime import date

import pytest

from sandbox import SandboxError
from tests.worlds.postgres import server

psycopg = pytest.importorskip("psycopg")
from sandbox.worlds import PostgresWorld  # noqa: E402

SOURCE = r"""
CREATE ROLE dumped_owner;
CREATE SCHEMA "Sales EU" AUTHORIZATION dumped_owner;
CREATE EXTENSION citext;
CREATE TYPE "Sales EU".state AS ENUM ('new', 'it''s; paid');
CREATE TABLE customers (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, "Full Name" citext, photo bytea, best int
);
CREATE TABLE "Sales EU"."Order" (
    id bigserial PRIMARY KEY, customer int NOT NULL REFERENCES customers, tags text[], doc jsonb,
    state "Sales EU".state DEFAULT 'new', note text, at timestamptz DEFAULT CURRENT_TIMESTAMP
);
ALTER TABLE customers ADD FOREIGN KEY (best) REFERENCES "Sales EU"."Order";
GRANT SELECT ON customers TO dumped_owner;
COMMENT ON TABLE customers IS 'Semicolons; and -- dashes';
CREATE FUNCTION size(n int) RETURNS text LANGUAGE sql BEGIN ATOMIC
    SELECT 1; SELECT CASE WHEN n > 1 THEN 'many' ELSE 'one' END;
END;
CREATE FUNCTION greet() RETURNS text LANGUAGE plpgsql AS $f$ BEGIN RETURN $$a;b$$; END $f$;
INSERT INTO customers ("Full Name", photo) VALUES ('Émile', '\x00ff'), (NULL, NULL);
INSERT INTO "Sales EU"."Order" (customer, tags, doc, state, note) VALUES
    (1, '{a,"b c"}', '{"n": 1}', 'it''s; paid', E'tab\there\r\nCRLF, \rCR;\n\\.\n-- 100%'),
    (2, NULL, NULL, 'new', '');
UPDATE customers SET best = 1 WHERE id = 1;
CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM customers;
"""
QUERIES = [
    "SELECT * FROM customers ORDER BY id",
    'SELECT * FROM "Sales EU"."Order" ORDER BY id',
    "SELECT size(2), greet(), * FROM totals",
    """INSERT INTO customers ("Full Name") VALUES ('Bo') RETURNING id""",
]


def answers(db):
    return [db.execute(query).fetchall() for query in QUERIES]


@pytest.fixture(scope="module")
def dumps(postgres_url):
    """What pg_dump writes under each option, and what its database answered."""
    options = ["--encoding=UTF8", "--column-inserts", "--create", "--clean", "-Fc"]
    options += ["--encoding=LATIN1"]
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE dumped")
        url = postgres_url.removesuffix("postgres") + "dumped"
        with psycopg.connect(url, autocommit=True) as db:
            db.execute(SOURCE)
            dump = [server.programs() / "pg_dump", "--dbname", url]
            files = {each: subprocess.check_output([*dump, *each.split()]) for each in options}
            expected = answers(db)
        admin.execute("DROP DATABASE dumped WITH (FORCE)")
        admin.execute("DROP ROLE dumped_owner")
    return files, expected


@pytest.mark.parametrize(
    "option", ["--encoding=UTF8", "--encoding=LATIN1", "--column-inserts", "--create", "--clean"]
)
def test_a_real_dump_loads_unchanged(dumps, postgres_url, tmp_path, option):
    files, expected = dumps
    (tmp_path / "dump.sql").write_bytes(files[option])
    with PostgresWorld(tmp_path / "dump.sql", postgres_url) as world:
        for _ in range(2):
            assert answers(world.connection) == expected
            with pytest.raises(psycopg.errors.ForeignKeyViolation):
                world.connection.execute("DELETE FROM customers")
            world.reset()


@pytest.mark.parametrize("option", ["--encoding=UTF8", "--column-inserts"])
def test_a_dump_saved_on_windows_or_gzipped_is_the_same_seed(dumps, tmp_path, option):
    dump = dumps[0][option]
    forms = {
        "plain.sql": dump,
        "windows.sql": b"\xef\xbb\xbf" + dump.replace(b"\n", b"\r\n"),
        "packed.sql.gz": gzip.compress(dump),
        "remarked.sql": b"-- Dumped again.\n" + dump,
    }
    for name, data in forms.items():
        (tmp_path / name).write_bytes(data)
    assert len({PostgresWorld(tmp_path / name).seed_hash() for name in forms}) == 1


def test_a_dump_in_the_custom_format_is_named(dumps, tmp_path):
    (tmp_path / "dump.sql").write_bytes(dumps[0]["-Fc"])
    with pytest.raises(SandboxError, match="pg_restore"):
        PostgresWorld(tmp_path / "dump.sql").seed_hash()


def test_a_script_as_people_write_one_loads_and_sees_seeded_at(postgres_url, tmp_path):
    (tmp_path / "init.sql").write_text(r"""
        DROP DATABASE IF EXISTS postgres; create database shop;
        \c shop
        alter database postgres set search_path = app;
        /* One /* nested; */ comment's end; */
        begin;
        create schema app; create table app.t (s text, day date);
        grant all on app.t to nobody_here;
        insert into app.t values (E'it\'s; current_date', current_date - 1); -- yesterday's
        do $$ begin insert into app.t values ('$1', CURRENT_DATE); end $$;
        commit;
        copy app.t from stdin with (format csv);
"a,b",2020-01-02
\.
        insert into app.t values ($q$current_date$q$, null)
    """)
    with PostgresWorld(tmp_path / "init.sql", postgres_url, seeded_at="2026-05-02") as world:
        assert world.connection.execute("SELECT * FROM t").fetchall() == [
            ("it's; current_date", date(2026, 5, 1)),
            ("$1", date(2026, 5, 2)),
            ("a,b", date(2020, 1, 2)),
            ("current_date", None),
        ]
    with psycopg.connect(postgres_url) as untouched:
        assert untouched.execute("SHOW search_path").fetchone() == ('"$user", public',)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("SELECT 1;\n-- note\n\nINSERT INTO u VALUES (1);", 'line 4: relation "u" does not exist'),
        ("CREATE TABLE t (\na int,\nb int,,\nc int);", "line 3: syntax error"),
        ("SELECT 1;\nSELECT 'open;\nSELECT 2;", "line 2: unterminated quoted string"),
        ("SELECT 1;\n/* open\nSELECT 2;", "line 2: unterminated /\\* comment"),
        ("CREATE TABLE t (a int);\nCOPY t FROM stdin;\n1\nx\n\\.\n", "line 4: invalid input"),
        ("CREATE TABLE t (a int);\nCOPY t FROM stdin;\n1\n", "line 2: .*cut short"),
        ("SELECT 1;\n\\i more.sql\n", "line 2: there is no file more.sql"),
        ("SELECT 1;\n\\ir bad.sql\n", "line 2: .*includes itself"),
        ("SELECT 1;\n\\endif\n", r"line 2: .*has no \\if"),
        (
            "CREATE TABLE t (a int);\nCREATE INDEX ON t (a)\nINSERT INTO t VALUES (1);",
            "line 3: syn",
        ),
        ("CREATE TABLE t (a int);\n\\copy t from bad.sql", r"line 2: .*See .*bad\.sql, line 1"),
        ("SELECT 1;\nCREATE UNLOGGED TABLE t (a nothing);", 'line 2: type "nothing"'),
        ("SELECT 1;\nCREATE OR REPLACE VIEW v AS TABLE u;", 'line 2: relation "u"'),
        ("SELECT 1;\nALTER TABLE u ADD size int;", 'line 2: relation "u"'),
        ("SELECT 1;\nCREATE ROLE boss BYPASSRLS;", "line 2: .*the whole server"),
        ("SELECT 1;\nALTER ROLE postgres PASSWORD 'x';", "line 2: .*the whole server"),
        ("BEGIN; CREATE TABLE t (a int);", "Add COMMIT"),
    ],
)
def test_a_bad_seed_names_its_file_and_line(postgres_url, tmp_path, script, message):
    (tmp_path / "bad.sql").write_text(script)
    world = PostgresWorld(tmp_path / "bad.sql", postgres_url)
    with pytest.raises(SandboxError, match=rf"bad\.sql.*{message}"):
        world.reset()
    with pytest.raises(psycopg.OperationalError, match="does not exist"):
        psycopg.connect(world.url)


T = "CREATE TABLE t (n int, s text);\n"
ROW = "INSERT INTO t VALUES (1, 'é');\n"
UNACCENTED = """
    CREATE EXTENSION unaccent;
    CREATE FUNCTION plain(text) RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT unaccent($1)';
"""
BESIDE = {
    "rows.csv": '\ufeffn,s\r\n1,"é,\r\nb"\r\n2,\r\n'.encode(),
    "latin rows.txt": "3\tçà\n".encode("latin-1"),
    "parts/more.sql": b"\\ir last.sql\n\\if true\n\\quit\n\\endif\nDELETE FROM t;",
    "parts/last.sql": ROW.encode(),
}
SCRIPTS = {
    "LATIN1": f"SET client_encoding = 'LATIN1';\n{T}{ROW}".encode("latin-1"),
    "WIN1251": f"\\encoding WIN1251\n{T}INSERT INTO t VALUES (1, 'я');".encode("cp1251"),
    "copy": rf"""{T}\copy t (n, s) FROM 'rows.csv' WITH (FORMAT csv, HEADER);
        \copy t from 'latin rows.txt' encoding 'latin1'
        SET client_encoding TO latin1;
        \copy t from './latin rows.txt'
        \copy (SELECT * FROM t) TO stdout
        \copy t from stdin csv
4,d
\.
""",
    "include": f"{T}\\i parts/more.sql\n{ROW}",
    "variables": rf"""\set name t
        \set text 'it''s ' :name
        CREATE TABLE :"name" (n int, s text); -- :name
        SELECT 6 * 7 AS n, false AS no \gset my_
        INSERT INTO :name VALUES (:my_n::int, :'text' || ':name');
        \if :my_no
            DELETE FROM t;
            \if true
                DROP TABLE t;
            \endif
        \elif :{{?text}}
            {ROW}
        \else
            DELETE FROM t;
        \endif
        SELECT format('INSERT INTO t VALUES (%s)', n) FROM generate_series(2, 3) n \gexec
        \dt+ public.*
        \x on
    """,
    "drops first": f"DROP TABLE t; DROP VIEW v; ALTER TABLE t DROP CONSTRAINT c;\n{T}{ROW}",
    "an old dump": f"""SET default_with_oids = true; CREATE PROCEDURAL LANGUAGE plpgsql;
        CREATE SCHEMA public; COMMENT ON EXTENSION gone IS ''; {T}{ROW}
        ALTER TABLE t OWNER TO long_gone;""",
    "a policy for nobody": f"{T}{ROW} CREATE POLICY p ON t TO long_gone USING (true);",
    "a check on the clock": """CREATE TABLE t (n int, s text, id serial,
            born date CHECK (born < CURRENT_DATE - 6000), CONSTRAINT small CHECK (n < 10));
        INSERT INTO t (born) VALUES ('2001-02-03'); ALTER TABLE t DROP CONSTRAINT small;
        BEGIN; INSERT INTO t (n, born) VALUES (10, '2002-03-04'); COMMIT;""",
    "a publication": f"{T}{ROW} CREATE PUBLICATION p FOR ALL TABLES;",
    "unaccent": f"""{UNACCENTED} {T}{ROW} CREATE INDEX ON t (plain(s));
        ALTER TABLE t ADD bare text GENERATED ALWAYS AS (plain(s)) STORED;""",
    "setseed": f"{T} SELECT setseed(0.5); INSERT INTO t VALUES (1, random()), (2, random());",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
@pytest.mark.filterwarnings("error", "ignore:.*unaccent")  # PostgreSQL 17 refuses that index
def test_what_psql_loads_loads_alike(postgres_url, tmp_path, script):
    (tmp_path / "parts").mkdir()
    for name, data in {**BESIDE, "seed.sql": script}.items():
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    with (
        server.loaded_by_psql(postgres_url, tmp_path / "seed.sql") as url,
        psycopg.connect(url) as fresh,
    ):
        expected = fresh.execute("TABLE t").fetchall()
    with PostgresWorld(tmp_path / "seed.sql", postgres_url) as world:
        for write in "INSERT INTO t VALUES (9, 'ü')", "DROP TABLE t", "SELECT":
            assert world.connection.execute("TABLE t").fetchall() == expected != []
            world.connection.execute(write)
            world.reset()


def test_a_check_on_the_clock_holds_once_the_seed_is_in(postgres_url, tmp_path):
    (tmp_path / "seed.sql").write_text(SCRIPTS["a check on the clock"])
    with PostgresWorld(tmp_path / "seed.sql", postgres_url) as world:
        for write in "ALTER TABLE t ADD size int", "DELETE FROM t", "SELECT":
            world.connection.execute(write)
            with pytest.raises(psycopg.errors.CheckViolation):
                world.connection.execute("INSERT INTO t (born) VALUES ('2999-01-01')")
            world.reset()


def test_an_edit_to_a_file_that_the_seed_names_changes_its_hash(tmp_path):
    (tmp_path / "seed.sql").write_text("\\i schema.sql\n\\copy t from rows.csv csv")
    hashes = set()
    for schema, rows in (T, "1,a"), (T, "1,b"), (T.replace("text", "name"), "1,b"):
        (tmp_path / "schema.sql").write_text(schema)
        (tmp_path / "rows.csv").write_text(rows)
        hashes.add(PostgresWorld(tmp_path / "seed.sql").seed_hash())
    assert len(hashes) == 3


@pytest.mark.parametrize(
    "failing",
    [
        "CREATE EXTENSION not_installed",
        "CREATE UNIQUE INDEX ON t (n)",
        "ALTER TABLE t ADD PRIMARY KEY (n)",
        "CREATE PUBLICATION p FOR TABLE absent",
    ],
)
def test_an_error_that_loses_no_row_is_a_warning_with_its_line(postgres_url, tmp_path, failing):
    (tmp_path / "seed.sql").write_text(f"BEGIN; {T}{ROW}{ROW}{failing}; COMMIT;", encoding="utf-8")
    warns = pytest.warns(UserWarning, match=r"seed\.sql, line 4: .*the rest is loaded")
    with warns, PostgresWorld(tmp_path / "seed.sql", postgres_url) as world:
        assert world.connection.execute("SELECT count(*) FROM t").fetchone() == (2,)


@pytest.mark.parametrize(
    ("reach", "loads"),
    [
        ("DROP /* yes */ DATABASE kept;", True),
        ("SELECT 'DROP DATABASE kept', 'create database made' \\gexec", True),
        ("\\set drop 'DROP DATABASE kept'\n:drop;", True),
        ("\\connect kept\nCREATE TABLE intruder ();", True),
        ("CREATE USER clerk WITH PASSWORD 'x'; GRANT CREATE ON SCHEMA public TO clerk;", True),
        ("\\! touch MARK", False),
        ("\\set x `touch MARK`", False),
        ("SELECT 1 \\g MARK", False),
        ("\\o MARK", False),
        ("\\copy t from program 'touch MARK'", False),
        ("\\copy t to 'MARK'", True),
    ],
)
def test_a_seed_reaches_only_the_worlds_database(postgres_url, tmp_path, reach, loads):
    names = "SELECT datname FROM pg_database UNION ALL SELECT rolname FROM pg_roles ORDER BY 1"
    (tmp_path / "seed.sql").write_text(T + reach.replace("MARK", str(tmp_path / "mark")))
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE kept")
        before = admin.execute(names).fetchall()
        outcome = (
            nullcontext() if loads else pytest.raises(SandboxError, match=r"line 2: .*can't run")
        )
        with outcome, PostgresWorld(tmp_path / "seed.sql", postgres_url) as world:
            world.reset()
        assert admin.execute(names).fetchall() == before
        with psycopg.connect(postgres_url, dbname="kept") as kept:
            assert kept.execute("SELECT to_regclass('intruder')").fetchone() == (None,)
        admin.execute("DROP DATABASE kept WITH (FORCE)")
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ("LC_COLLATE = 'C' LC_CTYPE = 'C'", "Baä"),
        ("LOCALE_PROVIDER = icu LOCALE = 'C' ICU_LOCALE = 'sv-SE'", "aBä"),
        ("LOCALE = 'de_DE.not-installed'", "aäB"),
    ],
)
@pytest.mark.filterwarnings("ignore:The server can't give")
def test_text_sorts_by_the_locale_that_a_dump_names(postgres_url, tmp_path, options, order):
    (tmp_path / "seed.sql").write_text(f"CREATE DATABASE shop WITH ENCODING = 'UTF8' {options};")
    with PostgresWorld(tmp_path / "seed.sql", postgres_url) as world:
        query = "SELECT string_agg(s, '' ORDER BY s) FROM unnest('{ä,B,a}'::text[]) s"
        has_icu = world.connection.info.server_version >= 150000
        assert world.connection.execute(query).fetchone() == (order if has_icu else "Baä",)
