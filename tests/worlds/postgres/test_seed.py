import gzip
import subprocess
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
    options = ["--encoding=UTF8", "--column-inserts", "--create", "--clean --if-exists", "-Fc"]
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
    "option", ["--encoding=UTF8", "--column-inserts", "--create", "--clean --if-exists"]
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
        ("SELECT 1;\n\\i more.sql\n", r"line 2: \\i more.sql is a command of psql"),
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
