"""What a database world costs as its seed grows: python -m benchmarks.server_worlds"""

import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pymongo
import redis

from sandbox import Sandbox
from sandbox.worlds import MongoWorld, PostgresWorld, RedisWorld
from tests import mongod

SIZES = (100_000, 1_000_000)
READS = 500
WRITES = 3


@contextmanager
def postgres(size):
    with tempfile.TemporaryDirectory() as folder:
        seed = Path(folder, "seed.sql")
        seed.write_text(f"""
            CREATE TABLE large (id serial PRIMARY KEY, player text, edits int);
            INSERT INTO large (player, edits)
                SELECT 'p' || n % 500, 0 FROM generate_series(1, {size}) n;
            CREATE TABLE small (id serial PRIMARY KEY, edits int);
            INSERT INTO small (edits) VALUES (0);
        """)
        with PostgresWorld(seed) as world:
            world.reset()
            with psycopg.connect(world.url, autocommit=True) as db:

                def read(n):
                    return db.execute("SELECT * FROM large WHERE id = %s", [n]).fetchone()

                def write(table):
                    db.execute(f"UPDATE {table} SET edits = edits + 1 WHERE id = 1")

                yield world, read, write


def mongo_seed(size):
    large = ({"_id": n, "player": f"p{n % 500}", "edits": 0} for n in range(size))
    return {"large": large, "small": [{"_id": 1, "edits": 0}]}


def mongo_app(world, db):
    def read(n):
        return db.large.find_one({"_id": n})

    def write(table):
        db[table].update_one({"_id": 1}, {"$inc": {"edits": 1}})

    world.reset()
    return world, read, write


@contextmanager
def mongo(size):
    with (
        mongod.running() as uri,
        MongoWorld(mongo_seed(size), uri) as world,
        pymongo.MongoClient(world.uri) as client,
    ):
        yield mongo_app(world, client.get_default_database())


@contextmanager
def embedded(size):
    with MongoWorld(mongo_seed(size)) as world:
        yield mongo_app(world, world.db)


@contextmanager
def redis_keys(size):
    seed = {f"large:{n}": 0 for n in range(size)} | {"small:1": 0}
    with RedisWorld(seed) as world, redis.Redis.from_url(world.url) as db:
        world.reset()

        def read(n):
            return db.get(f"large:{n}")

        def write(table):
            db.incr(f"{table}:1")

        yield world, read, write


def timed(action, *args):
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


def time_looks(world):
    """A list that gains the seconds of each later `fingerprint()`."""
    looks, fingerprint = [], world.fingerprint

    def timed_fingerprint():
        start = time.perf_counter()
        found = fingerprint()
        looks.append(time.perf_counter() - start)
        return found

    world.fingerprint = timed_fingerprint
    return looks


def measure(app, size):
    """Each figure's median, in seconds of wall time, since the server's work counts."""
    figures = {}

    def note(name, seconds):
        figures.setdefault(name, []).append(seconds)

    with app(size) as (world, read, write):
        looks = time_looks(world)
        with Sandbox(world=world) as box:
            wrapped = box.wrap(read)
            for n in range(READS):
                note("a read, bare", bare := timed(read, n))
                looks.clear()
                note("what a sandbox adds to it", timed(wrapped, n) - bare)
                note("of that, finding that it was a read", sum(looks))
        for table in ["small", "large"] * WRITES:
            with Sandbox(world=world) as box:
                note(f"a write to a {table} table", timed(box.wrap(write), table))
            note(f"a reset after a write to a {table} table", timed(world.reset))
    return {name: statistics.median(seconds) for name, seconds in figures.items()}


def main():
    apps = {"PostgreSQL": postgres, "MongoDB": mongo}
    columns = {f"{name}, {size:,}": measure(apps[name], size) for name in apps for size in SIZES}
    columns[f"embedded Mongo, {SIZES[0]:,}"] = measure(embedded, SIZES[0])
    columns[f"Redis, {SIZES[0]:,}"] = measure(redis_keys, SIZES[0])
    print("| median, in ms |", " | ".join(columns), "|")
    print("|---|" + "--:|" * len(columns))
    for name in next(iter(columns.values())):
        print(f"| {name} |", " | ".join(f"{c[name] * 1000:,.2f}" for c in columns.values()), "|")


if __name__ == "__main__":
    main()
