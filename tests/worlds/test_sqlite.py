import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime

import pytest
import time_machine
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandbox import Sandbox, SandboxError
from sandbox.worlds import Change, SqliteWorld
from tests.worlds.capped import run_capped

SEED = """\
-- A semicolon here; and an apostrophe: it's a comment.
PRAGMA foreign_keys = ON;
CREATE TABLE shops (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE);
CREATE TABLE items (shop REFERENCES shops ON DELETE CASCADE, label, photo BLOB);
CREATE TABLE audit (what);
CREATE TABLE "Prix ""é"" " (code PRIMARY KEY, cents) WITHOUT ROWID;
CREATE VIRTUAL TABLE notes USING fts5(body);
CREATE TRIGGER renamed AFTER UPDATE ON shops BEGIN
    INSERT INTO audit VALUES (new.name);
END;
INSERT INTO shops (name) VALUES ('Café; one'), ('two
lines');
INSERT INTO items VALUES (1, 1, x'0000'), (2, 'b', NULL);
INSERT INTO notes VALUES ('hello there')
"""
WRITES = [
    "INSERT INTO shops (name) VALUES ('three')",
    "UPDATE shops SET name = 'uno' WHERE id = 1",
    "DELETE FROM shops WHERE id = 2",
    "DELETE FROM items",
    "REPLACE INTO shops VALUES (7, 'Café; one')",
    "UPDATE items SET rowid = 9 WHERE shop = 2",
    "UPDATE items SET label = 1.0 WHERE shop = 1",
    "UPDATE items SET label = x'62' WHERE shop = 2",
    "UPDATE items SET label = CAST(x'ff' AS TEXT)",
    "UPDATE sqlite_sequence SET seq = 50",
    """INSERT INTO "Prix ""é"" " VALUES ('a', 1)""",
    "INSERT INTO notes VALUES ('more words')",
    "CREATE TABLE copies AS SELECT * FROM items",
    "CREATE INDEX by_label ON items (label)",
    "ALTER TABLE items ADD COLUMN size",
    "DROP TABLE audit",
    "ANALYZE",
    "PRAGMA user_version = 3",
]
TEMPORARY = "CREATE TEMP TABLE scratch (id INTEGER PRIMARY KEY AUTOINCREMENT)"


@pytest.fixture
def seed(tmp_path):
    path = tmp_path / "seed.sql"
    path.write_text(SEED, encoding="utf-8")
    return path


@pytest.fixture
def world(seed):
    with SqliteWorld(seed) as world:
        yield world


def names(connection):
    return [name for (name,) in connection.execute("SELECT name FROM shops ORDER BY id")]


def other(world):
    return closing(sqlite3.connect(world.path, isolation_level=None))


def scans(world):
    """The tables of the user's that a fingerprint reads."""
    statements = []
    world.connection.set_trace_callback(statements.append)
    world.fingerprint()
    world.connection.set_trace_callback(None)
    tables = {sql.split('"')[1] for sql in statements if "NOT INDEXED" in sql}
    return tables - {"sqlite_sequence"}


@pytest.mark.parametrize("sql", [*WRITES, TEMPORARY])
def test_a_write_is_seen_committed_or_not_and_undone_by_a_rollback_or_a_reset(world, sql):
    db = world.connection
    db.execute("BEGIN")
    begun = world.fingerprint()
    db.execute(sql)
    pending = world.fingerprint()
    db.rollback()
    assert world.fingerprint() == world.seed_hash()
    db.execute(sql)
    db.commit()
    assert len({world.seed_hash(), begun, pending, world.fingerprint()}) == 4
    world.reset()
    assert world.fingerprint() == world.seed_hash()


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_writes_through_another_connection_are_seen_and_reset(world, journal):
    with other(world) as db:
        db.execute(f"PRAGMA journal_mode = {journal}")
        db.execute("PRAGMA synchronous = OFF")
        for sql in WRITES:
            assert world.fingerprint() == world.seed_hash()
            db.execute(sql)
            assert world.fingerprint() != world.seed_hash(), sql
            world.reset()
        assert names(db) == ["Café; one", "two\nlines"]


def test_it_loads_no_other_worlds_driver(seed):
    code = f"""
import sys
from sandbox.worlds import SqliteWorld
SqliteWorld({str(seed)!r}).fingerprint()
assert not {{"pymongo", "psycopg"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


CONTROL = ["BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT a", "ROLLBACK TO a", "RELEASE a"]
OTHERS = [
    TEMPORARY,
    "INSERT INTO scratch DEFAULT VALUES",
    "INSERT OR ROLLBACK INTO shops VALUES (1, 'again')",
    "INSERT OR FAIL INTO shops VALUES (20, 'kept'), (1, 'again')",
    "SELECT * FROM notes('hello')",
]


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(st.sampled_from(WRITES + CONTROL * 3 + OTHERS), max_size=4), max_size=6))
def test_a_fingerprint_kept_up_call_by_call_equals_one_taken_at_the_end(world, seed, calls):
    world.reset()
    with SqliteWorld(seed) as twin:
        for call in calls:
            for db in world.connection, twin.connection:
                for sql in call:
                    with suppress(sqlite3.Error):
                        db.execute(sql)
            world.fingerprint()
        assert world.fingerprint() == twin.fingerprint()


def test_a_read_scans_nothing_and_a_write_only_the_tables_it_reached(world):
    db = world.connection
    db.execute("SELECT * FROM items, json_each('[1]')").fetchall()
    db.execute("CREATE TABLE IF NOT EXISTS items (shop)")
    with other(world) as reader:
        names(reader)
    assert scans(world) == set()
    for name in "ab":  # the second time, a cached statement would go unnoticed
        db.execute("UPDATE shops SET name = ? WHERE id = 1", [name])
        assert scans(world) == {"shops", "audit"}
    names(db)
    assert scans(world) == set()
    db.commit()
    world.fingerprint()
    db.executescript("DELETE FROM shops")
    assert scans(world) == {"shops", "items"}
    world.reset()
    assert scans(world) == set()


def test_a_pragma_that_a_tool_sets_is_a_write(world):
    def run(sql):
        return world.connection.execute(sql).fetchall()

    with Sandbox(world=world) as box:
        list(map(box.wrap(run), ["PRAGMA table_info(shops)", "PRAGMA case_sensitive_like = ON"]))
    assert [step.write for step in box.trace] == [False, True]


@pytest.mark.parametrize("own", [False, True], ids=["the world's connection", "the app's"])
@pytest.mark.parametrize(
    ("sets", "asks"),
    [
        ("PRAGMA case_sensitive_like = ON", "SELECT 'a' LIKE 'A'"),
        ("pragma main.cache_size = 7; PRAGMA cache_size = 8", "PRAGMA cache_size"),
        ("PRAGMA recursive_triggers(off)", "PRAGMA recursive_triggers"),
        (f"{WRITES[0]}; PRAGMA query_only = 1", "PRAGMA query_only"),
        ("PRAGMA foreign_keys = OFF; BEGIN", "PRAGMA foreign_keys"),
    ],
)
def test_the_next_run_has_the_pragmas_from_before_a_tool_set_them(world, sets, asks, own):
    db = sqlite3.connect(world.path) if own else world.connection
    db.executescript("PRAGMA recursive_triggers = ON; PRAGMA foreign_keys = ON")
    before = db.execute(asks).fetchall()

    def run(script):
        db.executescript(script)
        return db.execute(asks).fetchall()

    for _ in range(2):
        with Sandbox(world=world) as box:
            assert box.wrap(run)("") == before != box.wrap(run)(sets.removesuffix("; BEGIN" * own))
    if own:
        db.close()


def test_a_used_up_autoincrement_id_is_a_change(world):
    world.connection.executescript(f"{WRITES[0]}; DELETE FROM shops WHERE name = 'three'")
    assert world.fingerprint() != world.seed_hash()


def test_a_savepoint_is_a_change_and_so_is_a_commit_that_a_begin_follows(world):
    seen = []
    for call in ["BEGIN"], ["SAVEPOINT a"], ["RELEASE a", WRITES[0]], ["COMMIT", "BEGIN"]:
        for sql in call:
            world.connection.execute(sql)
        seen.append(world.fingerprint())
    assert len(set(seen)) == len(seen)


def test_a_write_to_a_blob_is_seen(world):
    with world.connection.blobopen("ITEMS", "photo", 1) as blob:
        blob.write(b"!")
    assert world.fingerprint() != world.seed_hash()


def test_the_users_factories_and_authorizer_work_and_do_not_blind_the_world(world):
    db = world.connection
    db.row_factory = lambda cursor, row: {"first": row[0]}
    db.text_factory = bytes
    db.set_authorizer(
        lambda action, table, *_: sqlite3.SQLITE_DENY if table == "items" else sqlite3.SQLITE_OK
    )
    with pytest.raises(sqlite3.DatabaseError, match="not authorized"):
        db.execute("DELETE FROM items")
    db.rollback()
    assert world.fingerprint() == world.seed_hash()
    db.executescript("INSERT INTO audit VALUES (1)")
    assert world.fingerprint() != world.seed_hash()
    world.reset()
    assert db.execute("SELECT name FROM shops").fetchone() == {"first": "Café; one".encode()}


def test_handles_survive_a_reset_even_with_a_half_read_cursor(world):
    db, path, cursor = world.connection, world.path, world.connection.cursor()
    db.execute(WRITES[0])
    cursor.execute("SELECT * FROM shops").fetchone()
    kept = db.execute("SELECT * FROM shops")
    world.reset()
    assert (world.connection, world.path) == (db, path)
    assert len(names(cursor)) == len(names(kept)) == 2


def test_a_reset_at_the_seed_writes_nothing(world):
    before = world.path.read_bytes()
    names(world.connection)
    world.reset()
    assert world.path.read_bytes() == before


def test_random_numbers_change_the_world_and_repeat_after_a_reset(world):
    def draw():
        return world.connection.execute("SELECT random(), randomblob(4)").fetchall()

    drawn = [draw(), draw()]
    assert drawn[0] != drawn[1]
    assert world.fingerprint() != world.seed_hash()
    world.reset()
    assert [draw(), draw()] == drawn


def test_sql_reads_the_pinned_clock_and_a_seed_reads_seeded_at(seed):
    seed.write_text("""
        CREATE TABLE log (at DEFAULT CURRENT_TIMESTAMP, id DEFAULT (random()));
        CREATE INDEX by_day ON log (date(at));
        INSERT INTO log DEFAULT VALUES;
    """)
    with SqliteWorld(seed) as unpinned, SqliteWorld(seed, seeded_at="2026-01-02") as world:
        expected = unpinned.seed_hash()
        with time_machine.travel(datetime(2026, 5, 1, 9, tzinfo=UTC), tick=False):
            assert SqliteWorld(seed).seed_hash() == expected
            db = world.connection
            db.execute("INSERT INTO log DEFAULT VALUES")
            query = "SELECT date('NOW', '+1 day'), strftime('%H'), time(), CURRENT_DATE, date(NULL)"
            assert db.execute(query).fetchall() == [
                ("2026-05-02", "09", "09:00:00", "2026-05-01", None)
            ]
        times, ids = zip(*db.execute("SELECT at, id FROM log"), strict=True)
        assert times == ("2026-01-02 00:00:00", "2026-05-01 09:00:00")
        assert ids[0] != ids[1]


def test_an_uncommitted_write_on_another_connection_stops_the_run(world):
    with other(world) as db:
        db.executescript(f"BEGIN; {WRITES[0]}")
        for method in world.fingerprint, world.reset:
            with pytest.raises(SandboxError, match="commit or roll back"):
                method()
    assert world.fingerprint() == world.seed_hash()


def test_a_reset_that_a_reader_blocks_gives_up(world):
    world.connection.executescript(f"PRAGMA busy_timeout = 1; {WRITES[0]}")
    with other(world) as db:
        cursor = db.execute("SELECT * FROM shops")
        with pytest.raises(SandboxError, match="unfinished read"):
            world.reset()
        cursor.close()
    world.reset()
    assert len(names(world.connection)) == 2


def test_a_write_hidden_behind_a_wal_snapshot_stops_the_run(world):
    world.connection.execute("PRAGMA journal_mode = WAL")
    world.fingerprint()
    cursor = world.connection.execute("SELECT * FROM shops")
    with other(world) as db:
        db.execute(WRITES[0])
    with pytest.raises(SandboxError, match="middle of a read"):
        world.fingerprint()
    cursor.close()
    assert world.fingerprint() != world.seed_hash()


def test_an_attached_database_stops_the_run_until_a_reset(world):
    world.connection.execute("ATTACH ':memory:' AS extra")
    with pytest.raises(SandboxError, match="'extra' is attached"):
        world.fingerprint()
    world.reset()
    assert world.fingerprint() == world.seed_hash()


def test_a_tool_that_closes_the_connection_is_told_what_to_do(world):
    world.connection.close()
    with pytest.raises(SandboxError, match=r"its own on world\.path"):
        world.fingerprint()


if sys.version_info >= (3, 12):  # which added autocommit

    def test_a_connection_that_is_always_in_a_transaction_can_be_reset(world):
        world.connection.autocommit = False
        assert world.fingerprint() == world.seed_hash()
        world.connection.execute(WRITES[0])
        pending = world.fingerprint()
        world.connection.commit()
        assert world.fingerprint() not in (pending, world.seed_hash())
        world.reset()
        assert world.fingerprint() == world.seed_hash()
        assert world.connection.in_transaction


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_file_is_read_whole_and_never_modified(tmp_path, journal):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    with closing(sqlite3.connect(tmp_path / "seed.db")) as source:
        source.executescript(
            f"PRAGMA page_size = 1024; PRAGMA synchronous = OFF; PRAGMA journal_mode = {journal};"
            + SEED
        )
        before = files()
        with SqliteWorld(tmp_path / "seed.db") as world:
            world.connection.executescript("DELETE FROM shops")
            world.reset()
            assert len(names(world.connection)) == 2
        assert files() == before


def test_a_script_with_a_byte_order_mark_and_crlf_reads_like_a_clean_one(world, tmp_path):
    saved = tmp_path / "windows.sql"
    saved.write_text(f"\n\n{SEED}\n\n", encoding="utf-8-sig", newline="\r\n")
    with SqliteWorld(saved) as twin:
        assert twin.seed_hash() == world.seed_hash()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"CREATE TABLE t (a);\n-- note\n\nINSERT INTO u VALUES (1);", "line 4: no such table: u"),
        (b"SELECT 1;\nSELECT 'open;\nSELECT 2;", "line 2: unrecognized token"),
        (b"SELECT 1;\nSELECT 'caf\xe9';", "line 2: .* Save it as UTF-8"),
        ("SELECT 1;".encode("utf-16-le"), "save it as UTF-8"),
        (b"BEGIN; CREATE TABLE t (a);", "Add COMMIT"),
        (b"SQLite format 3\0" + b"x" * 200, "export it again"),
        (b"", "is empty"),
        (None, "No such file"),
    ],
)
def test_a_bad_seed_is_reported_on_first_use_with_its_place(tmp_path, content, message):
    path = tmp_path / "bad.sql"
    if content is not None:
        path.write_bytes(content)
    world = SqliteWorld(path)
    with pytest.raises(SandboxError, match=rf"bad\.sql.*{message}"):
        world.fingerprint()


def test_closing_deletes_the_database(world):
    folder = world.path.parent
    world.close()
    assert not folder.exists()


def test_a_full_disk_stops_the_run_unrecorded_even_if_the_tool_catches_it(seed, cassette):
    output = run_capped(
        "RLIMIT_FSIZE",
        2**20,
        f"""
world = SqliteWorld({str(seed)!r})

def store():
    try:
        with world.connection as db:
            db.execute("INSERT INTO audit VALUES (zeroblob(4000000))")
    except Exception as error:
        return str(error)

try:
    with Sandbox({str(cassette)!r}, mode="record", world=world) as box:
        box.wrap(store)()
finally:
    world.reset()
    assert world.fingerprint() == world.seed_hash()
""",
    )
    assert "disk I/O error. That is no answer" in output
    assert not cassette.exists()


def test_four_threads_may_share_the_connection(seed):
    code = f"""
from concurrent.futures import ThreadPoolExecutor
from sandbox.worlds import SqliteWorld
db = SqliteWorld({str(seed)!r}).connection
query = "SELECT id, date('now') FROM shops WHERE id >= ?"
with ThreadPoolExecutor(4) as pool:
    print(sum(pool.map(lambda _: db.execute(query, [1]).fetchone()[0], range(3000))))
"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120).strip() == b"3000"


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_an_ignored_insert_does_not_report_the_rowid_of_an_earlier_run(world, end):
    def run(insert, end):
        with world.connection as db:
            rowid = db.execute(insert).lastrowid
            db.execute(end)
        return rowid

    with Sandbox(world=world) as box:
        assert box.wrap(run)(WRITES[0], end) == 3
    with Sandbox(world=world) as box:
        assert box.wrap(run)("INSERT OR IGNORE INTO shops VALUES (1, 'again')", "COMMIT") == 0


def test_changes_pair_rows_by_their_primary_key(world):
    assert world.changes() == []
    with other(world) as db:
        db.executescript(f"{WRITES[1]}; {WRITES[11]}; DELETE FROM items WHERE shop = 2")
    assert world.changes() == [
        Change("audit", None, None, {"what": "uno"}),
        Change("items", None, {"shop": 2, "label": "b", "photo": None}, None),
        Change("notes", None, None, {"body": "more words"}),
        Change("shops", 1, {"id": 1, "name": "Café; one"}, {"id": 1, "name": "uno"}),
    ]


def test_an_untrusted_schema_still_has_its_default_time(seed):
    seed.write_text("""
        PRAGMA trusted_schema = OFF;
        CREATE TABLE log (at DEFAULT CURRENT_TIMESTAMP); INSERT INTO log DEFAULT VALUES;
    """)
    with SqliteWorld(seed) as world:
        world.connection.executescript("PRAGMA trusted_schema=0; INSERT INTO log DEFAULT VALUES")
        assert world.connection.execute("SELECT count(at) FROM log").fetchone() == (2,)


TEXT = "a\r\nb\rc;\r\n\\u0041\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "literal",
    [
        f"'{TEXT}'",
        r"replace(replace('a\r\nb\rc;\r\n\u0041\n','\r',char(13)),'\n',char(10))",
        r"unistr('a\u000d\u000ab\u000dc;\u000d\u000a\\u0041\u000a')",
    ],
    ids=["iterdump", "sqlite3 before 3.50", "sqlite3 since 3.50"],
)
def test_line_ends_in_a_dumped_string_load_unchanged(seed, literal, line_end):
    seed.write_text(f"CREATE TABLE t (s);\nINSERT INTO t VALUES({literal});\n", newline=line_end)
    with SqliteWorld(seed) as world:
        assert world.connection.execute("SELECT s FROM t").fetchall() == [(TEXT,)]


def test_a_script_with_mixed_line_ends_has_the_schema_of_a_clean_one(world, tmp_path):
    (tmp_path / "mixed.sql").write_bytes(SEED.replace("BEGIN\n", "BEGIN\r\n").encode())
    with SqliteWorld(tmp_path / "mixed.sql") as twin:
        assert twin.seed_hash() == world.seed_hash()


def test_a_dump_with_a_virtual_table_statistics_and_infinity_loads(world, tmp_path):
    db, dump = world.connection, tmp_path / "dump.sql"
    db.executescript("INSERT INTO audit VALUES ('Inf'), (-9e999); ANALYZE")
    foreign = "INSERT INTO sqlite_stat4 VALUES('items','i','1','0','0',X'00');"
    dump.write_text("\n".join([*db.iterdump(), foreign]), encoding="utf-8")
    with SqliteWorld(dump) as twin:
        for query in "SELECT * FROM audit", "SELECT * FROM notes('hello')":
            assert twin.connection.execute(query).fetchall() == db.execute(query).fetchall() != []
        twin.connection.executescript("DELETE FROM notes")
        assert twin.changes() == [Change("notes", None, {"body": "hello there"}, None)]
