"""Tools that know nothing of the sandbox, on each kind of world."""

import asyncio
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

import pymongo
import pytest
from pymongo.errors import DuplicateKeyError

from sandbox import Sandbox, SandboxError, WorldDiverged, verify, worlds
from tests.worlds.capped import run_capped
from tests.worlds.test_object import Car

NOW = "2026-05-01T09:00Z"
pytestmark = pytest.mark.filterwarnings("ignore:Tools were wrapped")


def test_a_replayed_path_leads_into_this_runs_folder(cassette):
    def run(mode, text):
        with worlds.DirectoryWorld({"a.txt": "old"}) as world:

            def ls():
                return [str(path) for path in world.path.iterdir()]

            def edit(path, text):
                Path(path).write_text(text)

            def read(path):
                return Path(path).read_text()

            with Sandbox(cassette, mode=mode, world=world) as box:
                [path] = box.wrap(ls)()
                box.wrap(edit)(path, text)
                with pytest.raises(FileNotFoundError) as caught:
                    box.wrap(read)(f"{path}.bak")
                assert caught.value.filename == f"{path}.bak" in str(caught.value)
                assert (box.catch_up().path / "a.txt").read_text() == text
            return [step.source for step in box.trace]

    assert run("record", "first") == ["live"] * 3
    assert run("extend", "second") == ["cassette", "live", "live"]
    assert run("replay", "second") == ["cassette"] * 3
    assert "tool-sandbox-files" not in cassette.read_text()


def test_wrapping_an_object_that_a_reset_left_behind_stops():
    world = worlds.ObjectWorld(lambda: {"garage": [Car()]})
    [car] = world.state["garage"]
    with Sandbox(world=world) as box:
        box.wrap(car).fill(10)
    with pytest.raises(SandboxError, match="reset"), Sandbox(world=world) as box:
        box.wrap(car).fill(5)
    assert car.fuel == 10


@pytest.mark.parametrize(
    "write",
    [
        "sqlite3.connect(db.path).executescript('INSERT INTO t VALUES (zeroblob(4000000))')",
        "(files.path / 'big').write_bytes(bytes(4000000))",
    ],
)
def test_a_full_disk_under_the_apps_own_handle_stops_the_run_unrecorded(tmp_path, cassette, write):
    (tmp_path / "seed.sql").write_text("CREATE TABLE t (a);")
    code = f"""
import sqlite3
from sandbox.worlds import DirectoryWorld, Worlds
db, files = SqliteWorld({str(tmp_path / "seed.sql")!r}), DirectoryWorld({{}})
with Sandbox({str(cassette)!r}, mode="record", world=Worlds(db=db, files=files)) as box:
    box.wrap({{"store": lambda: {write}}})["store"]()
"""
    assert "disk" in run_capped("RLIMIT_FSIZE", 2**20, code)
    assert not cassette.exists()


@pytest.mark.parametrize("pooled", [False, True])
def test_the_clock_reaches_a_sqlite_connection_that_a_tool_opens(tmp_path, cassette, pooled):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    (tmp_path / "seed.sql").write_text(
        "CREATE TABLE log (at DEFAULT CURRENT_TIMESTAMP, id DEFAULT (hex(randomblob(8))));"
    )

    def log():
        with closing(engine.raw_connection() if pooled else sqlite3.connect(world.path, 9)) as db:
            db.execute("PRAGMA trusted_schema = OFF")
            [row] = db.execute("INSERT INTO log DEFAULT VALUES RETURNING *").fetchall()
            db.commit()
        return row

    for mode, count in ("record", 1), ("extend", 2):
        with worlds.SqliteWorld(tmp_path / "seed.sql") as world:
            engine = sqlalchemy.create_engine(f"sqlite:///{world.path}")
            with Sandbox(cassette, mode=mode, world=world, now=NOW) as box:
                wrapped = box.wrap(log)
                times, ids = zip(*(wrapped() for _ in range(count)), strict=True)
            engine.dispose()
    assert (set(times), len(set(ids))) == ({"2026-05-01 09:00:00"}, 2)


def test_the_ids_and_errors_of_the_apps_own_mongo_client_repeat_in_another_world(
    mongo_uri, cassette
):
    def add(name):
        return client.get_default_database().users.insert_one({"name": name}).inserted_id

    def ids():
        return client.get_default_database().users.distinct("_id")

    indexes = {"users": [pymongo.IndexModel("name", unique=True)]}
    for mode in "record", "extend", "verify":
        world = worlds.MongoWorld({}, mongo_uri, indexes=indexes)
        with world, pymongo.MongoClient(world.uri) as client:
            if mode == "verify":
                drift = verify(cassette, [add, ids], world)
                assert drift.passed, str(drift)
                continue
            with Sandbox(cassette, mode=mode, world=world, now=NOW) as box:
                wrapped = box.wrap(add)
                new = wrapped("Ann")
                with pytest.raises(DuplicateKeyError, match=world.db.name):
                    wrapped("Ann")
                assert mode == "record" or box.wrap(ids)() == [new]


def test_the_end_state_is_read_after_replayed_writes_by_an_async_client_in_use(mongo_uri, cassette):
    async def main(world):
        async with pymongo.AsyncMongoClient(world.uri) as client:
            notes = client.get_default_database().notes

            async def note(text):
                await notes.insert_one({"text": text})

            for mode in "record", "replay":
                with Sandbox(cassette, mode=mode, world=world, now=NOW) as box:
                    await box.wrap(note)("hello")
                    await box.acatch_up()
                assert await notes.distinct("text") == ["hello"]
                world.reset()

    with worlds.MongoWorld({}, mongo_uri) as world:
        asyncio.run(main(world))


@pytest.fixture
def postgres(postgres_url):
    """A world that migrations seed, and the app's async engine."""
    sqlalchemy = pytest.importorskip("sqlalchemy")
    from sqlalchemy.ext.asyncio import create_async_engine

    metadata, column = sqlalchemy.MetaData(), sqlalchemy.Column
    notes = sqlalchemy.Table(
        "notes",
        metadata,
        column("id", sqlalchemy.Uuid, primary_key=True, default=uuid.uuid4),
        column("at", sqlalchemy.DateTime, server_default=sqlalchemy.func.current_timestamp()),
        column("body", sqlalchemy.Text),
    )

    def migrate(url):
        metadata.create_all(sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool))

    with worlds.PostgresWorld(migrate, postgres_url.replace("://", "+psycopg://")) as world:
        engine = create_async_engine(world.url)

        async def note(body, *, with_time=False):
            async with engine.begin() as db:
                body = sqlalchemy.text("CURRENT_TIMESTAMP") if with_time else body
                return await db.scalar(notes.insert().values(body=body).returning(notes.c.id))

        with asyncio.Runner() as loop:
            yield world, note, loop.run
            loop.run(engine.dispose())


def test_extend_goes_on_past_defaults_of_now_and_uuid4(postgres, cassette):
    world, note, run = postgres
    with Sandbox(cassette, mode="record", world=world, now=NOW) as box:
        first = run(box.wrap(note)("a"))
    for mode in "extend", "replay":
        with Sandbox(cassette, mode=mode, world=world) as box:
            wrapped = box.wrap(note)
            ids = {run(wrapped("a")), run(wrapped("a"))}
            run(box.acatch_up())
        assert first in ids == {change.key for change in world.changes()}
        assert len(ids) == 2


def test_a_catch_up_that_diverges_names_the_column(postgres, cassette):
    world, note, run = postgres
    with Sandbox(cassette, mode="record", world=world, now=NOW) as box:
        run(box.wrap(note)("a", with_time=True))
    diverged = pytest.raises(WorldDiverged, match=r"(?s)notes.*body")
    with diverged, Sandbox(cassette, mode="extend", world=world) as box:
        wrapped = box.wrap(note)
        run(wrapped("a", with_time=True))
        run(wrapped("b"))


def test_a_row_that_a_fixture_inserted_is_not_wiped_in_silence(postgres):
    world, note, run = postgres
    world.reset()
    run(note("set-up"))
    with pytest.raises(SandboxError, match=r"box\.arrange"), Sandbox(world=world):
        pass
    assert len(world.changes()) == 1
