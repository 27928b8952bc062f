"""What must not grow with a cassette or its folder: python -m benchmarks.scale"""

import random
import tempfile
import threading
import urllib.request
import uuid
from contextlib import suppress
from http.server import HTTPServer
from pathlib import Path
from time import process_time

from benchmarks.contenders import Orders
from sandbox import CassetteMiss, Sandbox
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite
from sandbox.worlds import ObjectWorld

ROUNDS = 9
WORDS = [
    a + b for a in ("pre", "con", "dis", "re") for b in ("view", "form", "act", "port", "vent")
]


def ratio(slow, quick):
    """Of the best times, taken in turn so that a slow spell of the machine hits both."""
    times = {slow: [], quick: []}
    for _ in range(ROUNDS):
        for job, taken in times.items():
            started = process_time()
            job()
            taken.append(process_time() - started)
    return min(times[slow]) / min(times[quick])


def search(query):
    return {"query": query, "text": "x" * 1000}


def run(path, queries, mode="replay"):
    with suppress(CassetteMiss), Sandbox(path, mode=mode) as box:
        tool = box.wrap(search, writes=[])
        for query in queries:
            tool(query)


def among_files(folder):
    crowded, alone = folder / "crowded" / "calls.jsonl", folder / "alone" / "calls.jsonl"
    for path in crowded, alone:
        run(path, ["one"], "record")
    for number in range(9_000):
        crowded.with_name(f"test_{number}.jsonl").touch()
    return ratio(
        *(lambda p=path: [run(p, ["one"]) for _ in range(20)] for path in (crowded, alone))
    )


def prose_miss(folder):
    chance, path = random.Random(0), folder / "prose.jsonl"
    *queries, new = (" ".join(chance.choices(WORDS, k=25)) for _ in range(1_001))
    run(path, queries, "record")
    return ratio(lambda: run(path, [new]), lambda: run(path, queries))


def trials_of(folder, paths):
    """Twenty replayed trials of a case whose cassette holds that many paths of five writes."""
    world = ObjectWorld(lambda: {"total": 0})

    def add(amount):
        world.state["total"] += amount
        return search(str(world.state["total"]))

    def agent(box, first):
        tool = box.wrap(add)
        return [tool(amount) for amount in (first, 1, 2, 3, 4)]

    for first in range(1, paths + 1):
        with Sandbox(folder / "case.jsonl", mode="extend", world=world) as box:
            agent(box, first)
    case = Case("case", "", Chain(Checkpoint("added", checks.succeeded("add"))))
    suite = Suite("paths", lambda _, box: agent(box, 1), [case], cassettes=folder)
    return lambda: suite.run(trials=20, mode="replay", progress=False)


def many_paths(folder):
    return ratio(trials_of(folder / "many", 200), trials_of(folder / "few", 20))


def tenfold(make_job):
    return lambda folder: ratio(make_job(folder / "many", 5_000), make_job(folder / "few", 500))


def poll(folder, repeats):
    """Replay one call whose answer changed each time."""

    def job(mode="replay"):
        with Sandbox(folder / "poll.jsonl", mode=mode) as box:
            tool = box.wrap({"status": lambda: uuid.uuid4().hex}, writes=[])["status"]
            return [tool() for _ in range(repeats)]

    job("record")
    return job


def drawn_ids(folder, count):
    """Record a call that draws ids, and writes outside the world after each."""
    folder.mkdir()
    (log := folder / "log").touch()

    def draw():
        for _ in range(count):
            uuid.uuid4()
            with log.open("a") as file:
                file.write("drawn\n")

    def job():
        with Sandbox(folder / "ids.jsonl", mode="record", world=ObjectWorld(dict)) as box:
            box.wrap(draw)()

    return job


def own_requests(folder, count):
    """Catch up on a write whose requests are served."""
    world, server = ObjectWorld(list), HTTPServer(("127.0.0.1", 0), Orders)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def fetch():
        for number in range(count // 10):
            with urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/{number}") as reply:
                world.state.append(len(reply.read()))

    def job(mode="replay"):
        with Sandbox(folder / "requests.jsonl", mode=mode, world=world) as box:
            box.wrap(fetch, record_http="fetch")()
            box.catch_up()

    job("record")
    return job


if __name__ == "__main__":
    print("| times as slow | |\n|---|--:|")
    for name, measure in {
        "a suite's trial, at ten times the paths in its cassette": many_paths,
        "opening a cassette among 9,000 files, against alone": among_files,
        "a miss among 1,000 prose queries, against replaying them all": prose_miss,
        "ten times the repeats of a poll": tenfold(poll),
        "ten times the ids drawn in a call that writes outside": tenfold(drawn_ids),
        "ten times the requests that `record_http` serves": tenfold(own_requests),
    }.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {name} | {measure(Path(scratch)):.1f} |", flush=True)
