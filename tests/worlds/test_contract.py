"""What holds of every world, through its public names alone."""

import inspect
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pytest

from sandbox import Sandbox, SandboxError, verify, worlds

pytestmark = pytest.mark.filterwarnings("ignore:Tools were wrapped")

SEED = {"cups": 3, "pots": 1}


@dataclass
class App:
    """A stock of items, kept in a world. It takes its handle once, as an app does."""

    world: worlds.World
    put: Callable[[str, int], object]
    read: Callable[[], dict[str, int]]


def in_sql(world_class, stock, folder, *url):
    rows = ", ".join(f"('{name}', {count})" for name, count in stock.items())
    seed = folder / f"{sum(stock.values())}.sql"
    seed.write_text(
        f"CREATE TABLE stock (name text PRIMARY KEY, n int); INSERT INTO stock VALUES {rows};"
    )
    world = world_class(seed, *url)
    db = world.connection

    def put(name, count):
        db.execute(
            f"INSERT INTO stock VALUES ('{name}', {count}) "
            "ON CONFLICT (name) DO UPDATE SET n = excluded.n"
        )
        db.commit()

    return App(world, put, lambda: dict(db.execute("SELECT * FROM stock").fetchall()))


def in_sqlite(stock, folder):
    return in_sql(worlds.SqliteWorld, stock, folder)


def in_postgres(stock, folder, url):
    return in_sql(worlds.PostgresWorld, stock, folder, url)


def in_mongo(stock, folder, uri=None):
    world = worlds.MongoWorld({"stock": [{"_id": k, "n": n} for k, n in stock.items()]}, uri)
    items = world.db.stock

    def put(name, count):
        items.replace_one({"_id": name}, {"n": count}, upsert=True)

    return App(world, put, lambda: {item["_id"]: item["n"] for item in items.find()})


def in_redis(stock, folder, url):
    import redis

    world = worlds.RedisWorld(stock)  # a private server, as several of these are open at once
    world.reset()
    db = redis.Redis.from_url(world.url, decode_responses=True)

    def put(name, count):
        db.set(name, count)

    return App(world, put, lambda: {name: int(db.get(name)) for name in sorted(db.keys())})


def in_service(stock, folder):
    from tests.worlds.fake import Fake, ask

    url = Fake().url

    def put(name, count):
        ask(f"{url}/{name}", count)

    def reset():
        ask(url, dict(stock))

    world = worlds.ServiceWorld(url, reset=reset, state=lambda: {"stock": ask(url)})
    world.reset()
    return App(world, put, lambda: ask(url))


def in_files(stock, folder):
    world = worlds.DirectoryWorld({name: str(count) for name, count in stock.items()})
    root = world.path

    def put(name, count):
        (root / name).write_text(str(count))

    return App(world, put, lambda: {f.name: int(f.read_text()) for f in sorted(root.iterdir())})


def in_objects(stock, folder):
    world = worlds.ObjectWorld(lambda: {"stock": dict(stock)})
    items = world.state["stock"]

    def put(name, count):
        items[name] = count

    return App(world, put, lambda: dict(items))


def in_several(stock, folder):
    app = in_sqlite(stock, folder)
    return App(worlds.Worlds(db=app.world, files=worlds.DirectoryWorld({})), app.put, app.read)


KINDS = {
    "sqlite": (in_sqlite,),
    "postgres": (in_postgres, "postgres_url"),
    "embedded mongo": (in_mongo,),
    "mongo": (in_mongo, "mongo_uri"),
    "redis": (in_redis, "redis_url"),
    "service": (in_service,),
    "files": (in_files,),
    "objects": (in_objects,),
    "several": (in_several,),
}


@pytest.fixture(params=KINDS)
def kind(request):
    """The function that builds an app, and the server that it needs."""
    build, *servers = KINDS[request.param]
    return build, list(map(request.getfixturevalue, servers))


@pytest.fixture
def new_app(request, kind, tmp_path):
    def new_app(stock=SEED):
        app = kind[0](stock, tmp_path, *kind[1])
        request.addfinalizer(app.world.close)
        return app

    return new_app


@pytest.fixture
def app(new_app):
    return new_app()


def test_a_read_is_no_change_and_a_write_is_seen_repeats_and_is_undone(app):
    world, seen = app.world, []
    for name, count in [("cups", 4), ("jugs", 4)] * 2:
        assert app.read() == SEED
        assert (world.fingerprint(), world.changes()) == (world.seed_hash(), [])
        app.put(name, count)
        assert app.read() == SEED | {name: count}
        seen.append(world.fingerprint())
        world.reset()
    assert seen[:2] == seen[2:]
    assert len({*seen, world.seed_hash()}) == 3


def test_a_write_made_again_changes_nothing_more(app):
    app.put("cups", 4)
    once = app.world.fingerprint()
    app.put("cups", 4)
    assert app.world.fingerprint() == once


def test_changes_hold_each_row_before_and_after(app):
    app.put("cups", 4)
    app.put("jugs", 5)
    edited, added = sorted(app.world.changes(), key=lambda change: change.before is None)
    assert ("cups" in repr(edited), "3" in repr(edited.before)) == (True, True)
    assert ("4" in repr(edited.after), "5" in repr(added.after)) == (True, True)
    assert ("jugs" in repr(added), added.before) == (True, None)


def test_two_worlds_of_one_seed_share_nothing_and_any_thread_may_write(app, new_app):
    with ThreadPoolExecutor() as pool:
        pool.submit(app.put, "cups", 4).result()
    twin = new_app()
    assert twin.world.fingerprint() == app.world.seed_hash() != app.world.fingerprint()
    assert (app.read()["cups"], twin.read()) == (4, SEED)


def test_another_process_finds_the_same_fingerprints(app, kind, tmp_path):
    builders = (App, in_sql, in_sqlite, kind[0])
    code = f"""
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from sandbox import worlds
{"".join(map(inspect.getsource, builders))}
app = {kind[0].__name__}({SEED}, Path({str(tmp_path)!r}), *{kind[1]})
app.put("jugs", 5)
print(app.world.seed_hash(), app.world.fingerprint())
"""
    app.put("jugs", 5)
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    assert printed.split() == [app.world.seed_hash(), app.world.fingerprint()]


def test_drawing_a_uuid_is_a_write_that_repeats_after_a_reset(app):
    world = app.world
    draw = world.db.uuid if isinstance(world, worlds.Worlds) else world.uuid
    drawn = [draw(), draw()]
    assert drawn[0] != drawn[1]
    assert world.fingerprint() != world.seed_hash()
    world.reset()
    assert [draw(), draw()] == drawn


def run(app, cassette, mode, *names):
    with Sandbox(cassette, mode=mode, world=app.world) as box:
        tools = box.wrap({"put": app.put, "read": app.read})
        list(map(partial(tools["put"], count=9), names))
        assert tools["read"]() == SEED | dict.fromkeys(names, 9)
    return [(step.source, step.write) for step in box.trace]


def test_a_cassette_replays_extends_and_verifies_on_a_new_world(app, new_app, cassette):
    assert run(app, cassette, "record", "cups") == [("live", True), ("live", False)]
    app = new_app()
    extended = run(app, cassette, "extend", "cups", "jugs")
    assert extended == [("cassette", True), ("live", True), ("live", False)]
    assert {source for source, _ in run(app, cassette, "replay", "cups", "jugs")} == {"cassette"}
    drift = verify(cassette, {"put": app.put, "read": app.read}, app.world)
    assert drift.passed, str(drift)


def test_replay_notices_another_seed(app, new_app, cassette):
    run(app, cassette, "record")
    with pytest.raises(SandboxError, match="seed"):
        run(new_app({"cups": 7}), cassette, "replay")
