"""Random runs of apps that own their connections agree live, in `extend` and in replay."""

import asyncio
import inspect
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pymongo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import Sandbox, worlds

NOW = "2026-05-01T09:00:00Z"
pytestmark = pytest.mark.filterwarnings("ignore:Tools were wrapped")


@contextmanager
def postgres_app(request, folder):
    url = request.getfixturevalue("postgres_url")
    sqlalchemy = pytest.importorskip("sqlalchemy")
    (folder / "seed.sql").write_text("""
        CREATE TABLE stock (
            id serial PRIMARY KEY, item int UNIQUE, count int CHECK (count >= 0),
            ref uuid DEFAULT gen_random_uuid(), at timestamptz DEFAULT CURRENT_TIMESTAMP
        );
        INSERT INTO stock (item, count) VALUES (0, 3), (1, 1);
    """)
    with worlds.PostgresWorld(folder / "seed.sql", url) as world:
        engine = sqlalchemy.create_engine(world.url.replace("://", "+psycopg://"))

        def run(sql, item=None):
            try:
                with engine.begin() as db:
                    return [tuple(row) for row in db.execute(sqlalchemy.text(sql), {"item": item})]
            except sqlalchemy.exc.IntegrityError as error:
                return error.orig.sqlstate

        def add(item):
            return run("INSERT INTO stock (item, count) VALUES (:item, 2) RETURNING *", item)

        def take(item):
            return run("UPDATE stock SET count = count - 1 WHERE item = :item RETURNING id", item)

        def remove(item):
            return run("DELETE FROM stock WHERE item = :item RETURNING count", item)

        def look(item):
            return run("SELECT * FROM stock WHERE item <> :item", item)

        yield world, [add, take, remove, look]
        engine.dispose()


@contextmanager
def mongo_app(request, folder, client_class):
    seed = {"stock": [{"item": 0, "count": 3}, {"item": 1, "count": 1}]}
    with worlds.MongoWorld(seed, request.getfixturevalue("mongo_uri")) as world:
        client = client_class(world.uri)
        stock = client.get_default_database().stock

        async def done(result):
            return await result if inspect.isawaitable(result) else result

        async def add(item):
            update = {"$inc": {"count": 2}, "$currentDate": {"at": True}}
            return (await done(stock.update_one({"item": item}, update, upsert=True))).upserted_id

        async def take(item):
            query = {"item": item, "count": {"$gt": 0}}
            return await done(stock.find_one_and_update(query, {"$inc": {"count": -1}}))

        async def remove(item):
            return (await done(stock.delete_many({"item": item}))).deleted_count

        async def look(item):
            return await done(stock.find({"item": {"$ne": item}}).to_list())

        yield world, [add, take, remove, look]
        request.getfixturevalue("loop").run(done(client.close()))


@contextmanager
def folder_app(request, folder):
    with worlds.DirectoryWorld({"0/count": "xxx", "1/count": "x"}) as world:
        root = world.path

        def add(item):
            command = f"mkdir -p {item} && printf xx >> {item}/count"
            return subprocess.run(command, shell=True, cwd=root).returncode

        def take(item):
            file = root / f"{item}/count"
            return file.write_text(file.read_text()[1:]) if file.exists() else None

        def remove(item):
            return subprocess.run(["rm", "-rf", str(item)], cwd=root).returncode

        def look(item):
            files = sorted(root.glob(f"[!{item}]/count"))
            return [(str(file), file.read_text()) for file in files]

        yield world, [add, take, remove, look]


def motor_client(uri):
    return pytest.importorskip("motor.motor_asyncio").AsyncIOMotorClient(uri)


APPS = {
    "postgres": postgres_app,
    "MongoClient": lambda *given: mongo_app(*given, pymongo.MongoClient),
    "AsyncMongoClient": lambda *given: mongo_app(*given, pymongo.AsyncMongoClient),
    "motor": lambda *given: mongo_app(*given, motor_client),
    "folder": folder_app,
}
calls = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=5)


@pytest.fixture
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.mark.parametrize("app", APPS)
def test_live_extend_and_replay_agree(request, tmp_path, loop, app):
    async def play(tools, run):
        answers = []
        for tool, item in run:
            answer = tools[tool](item)
            answers.append(await answer if inspect.isawaitable(answer) else answer)
        return answers

    def bare(run):
        with Sandbox(now=NOW):  # for its clock alone
            world.reset()
            answers, changes = loop.run(play(tools, run)), world.changes()
            world.reset()
        return answers, changes

    @settings(max_examples=12)
    @given(calls, st.lists(calls, min_size=2, max_size=3))
    def check(start, endings):
        cassette = Path(tempfile.mkdtemp(dir=tmp_path), "calls.jsonl")
        runs = [start + ending for ending in endings]
        expected = [bare(run) for run in runs]
        for mode in "live", "extend", "replay":
            for run, (answers, changes) in zip(runs, expected, strict=True):
                with Sandbox(cassette, mode=mode, world=world, now=NOW) as box:
                    assert loop.run(play(box.wrap(tools), run)) == answers
                    if mode != "replay" and box.trace[-1].source == "live":
                        assert world.changes() == changes

    with APPS[app](request, tmp_path) as (world, tools):
        check()
