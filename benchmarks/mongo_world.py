"""What a Mongo world costs as its seed grows: python -m benchmarks.mongo_world"""

import statistics
import time

from sandbox import Sandbox
from sandbox.worlds import MongoWorld
from tests import mongod

SIZES = (1_000, 100_000)
READS = 1_000
WRITES = 5


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(size, uri):
    """Each figure's median, in seconds."""
    seed = {
        "innings": [{"_id": n, "player": f"p{n % 500}", "runs": n % 150} for n in range(size)],
        "notes": [{"_id": 0, "edits": 0}],
    }
    figures = {}

    def note(name, seconds):
        figures.setdefault(name, []).append(seconds)

    def read(n):
        return world.db.innings.find_one({"_id": n})

    def write(collection):
        world.db[collection].update_one({"_id": 0}, {"$inc": {"edits": 1}})

    start = time.perf_counter()
    with MongoWorld(seed, uri) as world:
        read(0)
        note("build and seed", time.perf_counter() - start)
        for _ in range(READS // 10):
            with Sandbox(world=world) as box:
                wrapped = box.wrap(read)
                for n in range(10):
                    bare = timed(lambda n=n: read(n))
                    note("a read, bare", bare)
                    note("its overhead in a sandbox", timed(lambda n=n, f=wrapped: f(n)) - bare)
            note("reset after a read-only trial", timed(world.reset))
        for collection, which in [("notes", "a small"), ("innings", "the large")] * WRITES:
            with Sandbox(world=world) as box:
                wrapped = box.wrap(write)
                note(f"a write to {which} collection", timed(lambda c=collection, f=wrapped: f(c)))
            note(f"reset after a write to {which} one", timed(world.reset))
    return {name: statistics.median(seconds) for name, seconds in figures.items()}


def print_table(uri=None):
    """Print a Markdown table for the embedded Mongo and, given a `uri`, for that server."""
    backends = {"embedded": None} | ({"real": uri} if uri else {})
    columns = {
        f"{backend}, {size:,} documents": measure(size, address)
        for backend, address in backends.items()
        for size in SIZES
    }
    print("| median, in ms |", " | ".join(columns), "|")
    print("|---|" + "--:|" * len(columns))
    for name in next(iter(columns.values())):
        print(f"| {name} |", " | ".join(f"{c[name] * 1000:,.3f}" for c in columns.values()), "|")


def main():
    if mongod.installed():
        with mongod.running() as uri:
            print_table(uri)
    else:
        print(f"Measuring a real server {mongod.MISSING}.\n")
        print_table()


if __name__ == "__main__":
    main()
