import asyncio
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from sandbox import Sandbox, SandboxError
from sandbox.worlds import Change
from tests.worlds.postgres import server

psycopg = pytest.importorskip("psycopg")
from sandbox.worlds import PostgresWorld  # noqa: E402

NOW = datetime(2026, 5, 1, 9, tzinfo=UTC)
SEED = """
CREATE EXTENSION "uuid-ossp";
CREATE TYPE mood AS ENUM ('calm', 'cross');
CREATE TABLE shops (id serial PRIMARY KEY, name text UNIQUE, mood mood DEFAULT 'calm', t json);
CREATE TABLE items (
    shop int REFERENCES shops ON DELETE CASCADE, label text, price numeric DEFAULT 1.50,
    twice numeric GENERATED ALWAYS AS (price * 2) STORED, PRIMARY KEY (shop, label)
);
CREATE TABLE audit (what text, at timestamptz);
CREATE SCHEMA "Back Office";
CREATE TABLE "Back Office"."100% ""é"" " (id int GENERATED ALWAYS AS IDENTITY (CACHE 20), x int);
CREATE TABLE events (day int, what text, PRIMARY KEY (day)) PARTITION BY RANGE (day);
CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10);
CREATE TABLE late PARTITION OF events FOR VALUES FROM (10) TO (20);
CREATE TABLE stamps (
    a timestamptz DEFAULT now(), b timestamptz DEFAULT CURRENT_TIMESTAMP(0),
    c date DEFAULT CURRENT_DATE, d timestamp DEFAULT LOCALTIMESTAMP,
    e timestamptz DEFAULT clock_timestamp(), f text DEFAULT 'current_date',
    g uuid DEFAULT gen_random_uuid(), h uuid DEFAULT uuid_generate_v4(), i float DEFAULT random()
);
CREATE VIEW today WITH (security_barrier) AS SELECT CURRENT_DATE AS day;
CREATE FUNCTION renamed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    -- It's kept for ever.
    INSERT INTO audit SELECT NEW.name, CURRENT_TIMESTAMP AS current_time; RETURN NEW;
END $$;
CREATE TRIGGER renamed AFTER INSERT OR UPDATE OF name ON shops
    FOR EACH ROW EXECUTE FUNCTION renamed();
INSERT INTO shops (name) VALUES ('one'), ('two');
INSERT INTO items (shop, label) VALUES (1, 'cup'), (2, 'pot');
INSERT INTO events VALUES (1, 'opened');
ALTER TABLE items ADD CHECK (price > 2) NOT VALID;
"""
ODD = '"Back Office"."100% ""é"" "'
WRITES = [
    "INSERT INTO shops (name) VALUES ('three')",
    "UPDATE shops SET name = 'uno' WHERE id = 1",
    "UPDATE shops SET mood = mood WHERE id = 1",
    "DELETE FROM shops WHERE id = 2",
    "TRUNCATE shops RESTART IDENTITY CASCADE",
    "TRUNCATE events",
    "UPDATE events SET day = 11",
    f"INSERT INTO {ODD} (x) VALUES (1)",
    "SELECT nextval('shops_id_seq')",
    "SELECT setval('shops_id_seq', 2, false)",
    "BEGIN; INSERT INTO shops (name) VALUES ('a'), ('b'); ROLLBACK",
    "BEGIN; SET LOCAL session_replication_role = replica; DELETE FROM audit; COMMIT",
    "BEGIN; SAVEPOINT a; DELETE FROM items; ROLLBACK TO a; DELETE FROM items; COMMIT",
    "CREATE TABLE copies AS SELECT * FROM items",
    "CREATE INDEX by_label ON items (label)",
    "ALTER TABLE items ADD COLUMN size int",
    "DROP TABLE audit",
    "CREATE TEMP TABLE shops AS SELECT 1",
    "CREATE TEMP VIEW shops AS SELECT 1",
    "DROP TABLE shops CASCADE",
    "DROP SCHEMA public CASCADE",
]
READS = [
    "SELECT * FROM shops FOR UPDATE",
    "UPDATE shops SET name = 'x' WHERE id = 99",
    "BEGIN; DELETE FROM items; ROLLBACK",
    "INSERT INTO events VALUES (1, 'again') ON CONFLICT DO NOTHING",
    "CREATE TABLE IF NOT EXISTS audit (what text)",
    "DROP TABLE IF EXISTS absent",
    "CREATE TEMP TABLE scratch (id serial); INSERT INTO scratch DEFAULT VALUES; DROP TABLE scratch",
    "CREATE TEMP TABLE scratch ON COMMIT DROP AS SELECT 1",
    "BEGIN READ ONLY; SELECT * FROM shops ORDER BY random(); COMMIT",
]


@pytest.fixture(scope="module")
def seed(tmp_path_factory):
    path = tmp_path_factory.mktemp("postgres") / "seed.sql"
    path.write_text(SEED, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def _world(seed, postgres_url):
    with PostgresWorld(seed, postgres_url) as world:
        yield world


@pytest.fixture
def world(_world):
    _world.reset()
    return _world


@pytest.fixture
def app(world):
    """A connection of the app's own."""
    with psycopg.connect(world.url, autocommit=True) as connection:
        yield connection


def contents(db):
    """Every row, in the order in which they lie."""
    tables = ("shops", "items", "audit", "events", ODD, "shops_id_seq")
    rows = [db.execute(f"SELECT * FROM {table}").fetchall() for table in tables]
    return [*rows[:-1], rows[-1][0][::2]]


@pytest.mark.parametrize("sql", WRITES)
def test_a_write_on_any_connection_is_seen_repeats_and_is_undone(world, app, sql):
    seeded, seen = contents(app), set()
    for _ in range(2):
        with Sandbox(world=world, now=NOW) as box:
            box.wrap({"run": lambda: app.execute(sql).rowcount})["run"]()
        seen.add(world.fingerprint())
        world.reset()
        assert world.fingerprint() == world.seed_hash()
        assert contents(app) == seeded
    assert len(seen) == 1
    assert world.seed_hash() not in seen


@pytest.mark.parametrize("sql", READS)
def test_what_leaves_no_trace_is_a_read(world, app, sql):
    app.execute(sql)
    assert world.fingerprint() == world.seed_hash()


def test_a_table_that_a_tool_made_is_watched_too(world, app):
    seen = set()
    for sql in "CREATE TABLE notes (id serial)", *["INSERT INTO notes VALUES (1)"] * 2:
        app.execute(sql)
        seen.add(world.fingerprint())
    assert len(seen) == 3
    assert world.changes() == [Change("notes", None, None, {"id": 1})] * 2


def test_extend_catches_up_on_a_temporary_table_that_outlasts_its_call(world, app, cassette):
    def run(sql):
        cursor = app.execute(sql)
        return cursor.fetchall() if cursor.description else None

    steps = ["CREATE TEMP TABLE picks (n int)", "INSERT INTO picks VALUES (1)", "TABLE picks"]
    for mode, count in ("record", 2), ("extend", 3):
        with Sandbox(cassette, mode=mode, world=world) as box:
            answers = list(map(box.wrap(run), steps[:count]))
    assert answers == [None, None, [(1,)]]


def test_a_reader_that_sits_in_a_transaction_does_not_hold_up_a_reset(world):
    with psycopg.connect(world.url) as db:
        seeded = contents(db)
        db.execute(WRITES[1])
        db.commit()
        assert contents(db) != seeded
        world.reset()
        assert contents(db) == seeded


def test_a_write_left_uncommitted_stops_the_run(world):
    with psycopg.connect(world.url) as db:
        db.execute(WRITES[1])
        with pytest.raises(SandboxError, match="commit or roll back"):
            world.fingerprint()
    assert world.fingerprint() != world.seed_hash()


def test_the_apps_own_list_of_tables_shows_nothing_of_ours(app):
    listed = app.execute(
        "SELECT table_name FROM information_schema.tables "
        "WHERE table_schema NOT IN ('pg_catalog', 'information_schema')"
    ).fetchall()
    assert len(listed) == 9
    assert not [name for (name,) in listed if "sandbox" in name]


def test_the_clock_and_generated_values_repeat_in_defaults_views_and_triggers(world, app):
    def stamp():
        app.execute(WRITES[0])
        return [
            app.execute(sql).fetchone()
            for sql in (
                "INSERT INTO stamps DEFAULT VALUES RETURNING *",
                "SELECT day, pg_catalog.now(), statement_timestamp() FROM today",
                "SELECT min(at), max(at) FROM audit",
            )
        ]

    runs = []
    for _ in range(2):
        with Sandbox(world=world, now=NOW) as box:
            runs.append(box.wrap(stamp)())
    row, clock, audit = runs[0]
    assert runs[1] == runs[0]
    assert row[:6] == (NOW, NOW, NOW.date(), NOW.replace(tzinfo=None), NOW, "current_date")
    assert (row[6].version, row[7].version, row[6] != row[7], 0 < row[8] < 1) == (4, 4, True, True)
    assert clock == (date(2026, 5, 1), NOW, NOW)
    assert audit == (datetime(2000, 1, 1, tzinfo=UTC), NOW)
    world.reset()
    assert app.execute("SELECT now() = CURRENT_TIMESTAMP").fetchone() == (True,)


def test_extend_goes_on_past_a_failed_insert_that_used_up_a_serial(world, app, cassette):
    def add(name):
        try:
            query = "INSERT INTO shops (name) VALUES (%s) RETURNING id"
            return app.execute(query, [name]).fetchone()[0]
        except psycopg.errors.UniqueViolation:
            return "taken"

    with Sandbox(cassette, mode="record", world=world, now=NOW) as box:
        assert box.wrap(add)("one") == "taken"
    with Sandbox(cassette, mode="extend", world=world) as box:
        assert list(map(box.wrap(add), ["one", "three"])) == ["taken", 4]


def test_changes_pair_rows_by_their_primary_key(world, app):
    app.execute("UPDATE shops SET mood = mood")
    assert world.changes() == []
    app.execute("UPDATE items SET price = 3 WHERE shop = 1; DELETE FROM events")
    app.execute(f"INSERT INTO {ODD} (x) VALUES (7)")
    cup = {"shop": 1, "label": "cup", "price": Decimal("1.50"), "twice": 3}
    assert world.changes() == [
        Change('Back Office.100% "é" ', None, None, {"id": 1, "x": 7}),
        Change("events", 1, {"day": 1, "what": "opened"}, None),
        Change("items", (1, "cup"), cup, cup | {"price": 3, "twice": 6}),
    ]


def test_a_row_that_moves_between_partitions_is_one_table_changing(world, app):
    app.execute("UPDATE events SET day = 11")
    assert [(change.table, change.key) for change in world.changes()] == [
        ("events", 1),
        ("events", 11),
    ]


def test_a_function_seeds_it_and_its_rows_are_in_the_fingerprint(postgres_url):
    def migrations(rows):
        def migrate(url):
            with psycopg.connect(url) as db:
                db.execute("CREATE TABLE t (n int, at timestamp DEFAULT CURRENT_TIMESTAMP)")
                db.execute("INSERT INTO t SELECT generate_series(1, %s)", [rows])
                db.execute("CREATE TABLE schema_migrations AS SELECT pg_backend_pid()")

        return migrate

    seen = []
    for rows in (1, 1, 2):
        with PostgresWorld(migrations(rows), postgres_url) as world:
            assert world.seed_hash() is None
            seen.append(world.fingerprint())
            assert world.seed_hash() == seen[-1]
    assert seen[0] == seen[1] != seen[2]


@pytest.mark.parametrize(
    "before",
    ["-- it's\n", "/* it's */", r"PERFORM E'it\'s';", "PERFORM $m$it's$m$;", "PERFORM 'it''s';"],
)
def test_the_clock_reaches_what_a_migration_or_a_tool_defines(world, app, before):
    def define():
        app.execute(f"""
            CREATE FUNCTION day() RETURNS text LANGUAGE plpgsql AS $$
                BEGIN {before} RETURN CURRENT_DATE || ' current_date'; END $$;
            CREATE MATERIALIZED VIEW made WITH (fillfactor = 50) AS SELECT CURRENT_DATE, day();
            CREATE MATERIALIZED VIEW refreshed AS SELECT CURRENT_DATE WITH NO DATA;
            REFRESH MATERIALIZED VIEW refreshed;
        """)
        return app.execute("SELECT * FROM made, refreshed").fetchone()

    with Sandbox(world=world, now=NOW) as box:
        assert box.wrap(define)() == (NOW.date(), "2026-05-01 current_date", NOW.date())


def test_setseed_gives_postgresqls_own_numbers_until_a_reset(world, app, postgres_url):
    def draw(db):
        return db.execute("SELECT random() FROM generate_series(1, 3)").fetchall()

    unseeded = draw(app)
    with psycopg.connect(postgres_url) as plain:
        for seed in 0.5, 0.5, -0.25:
            for db in app, plain:
                db.execute("SELECT setseed(%s)", [seed])
            assert draw(app) == draw(plain)
    world.reset()
    assert draw(app) == unseeded


def test_changes_give_as_text_the_times_that_python_lacks(world, app):
    app.execute("""CREATE TABLE spans AS SELECT 'infinity'::timestamptz AS a, '24:00'::time AS b,
        '{2020-01-02, 0044-03-15 BC, -infinity}'::date[] AS c""")
    days = [date(2020, 1, 2), "0044-03-15 BC", "-infinity"]
    assert world.changes()[0].after == {"a": "infinity", "b": "24:00:00", "c": days}


def test_asyncpgs_types_and_statements_outlast_a_reset_that_follows_ddl(seed, postgres_url):
    pytest.importorskip("asyncpg")
    sqlalchemy = pytest.importorskip("sqlalchemy")
    from sqlalchemy.ext.asyncio import create_async_engine

    async def main(world):
        engine = create_async_engine(world.url, pool_size=1)
        for _ in range(2):
            world.reset()
            async with engine.begin() as db:
                query = sqlalchemy.text("SELECT mood FROM shops WHERE mood = :mood")
                assert (await db.scalars(query, {"mood": "calm"})).all() == ["calm"] * 2
            world.connection.execute("DROP TYPE mood CASCADE")
        await engine.dispose()

    url = (
        postgres_url.replace("://", "+asyncpg://") + "?ssl=disable&prepared_statement_cache_size=9"
    )
    with PostgresWorld(seed, url) as world:
        asyncio.run(main(world))


def test_a_role_with_few_rights_is_watched_and_sees_the_pinned_clock(tmp_path):
    server.programs()
    (tmp_path / "seed.sql").write_text("""
        CREATE ROLE clerk;
        CREATE TABLE t (id uuid DEFAULT gen_random_uuid(), at timestamptz DEFAULT now());
        GRANT INSERT ON t TO clerk;
    """)
    with PostgresWorld(tmp_path / "seed.sql") as world, Sandbox(world=world, now=NOW) as box:
        sql = "SET ROLE clerk; INSERT INTO t DEFAULT VALUES"
        box.wrap({"add": lambda: world.connection.execute(sql).rowcount})["add"]()
        assert [change.after["at"] for change in world.changes()] == [NOW]
