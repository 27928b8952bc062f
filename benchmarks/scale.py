"""What must not grow with a cassette or its folder: python -m benchmarks.scale"""

import random
import tempfile
from contextlib import suppress
from pathlib import Path
from time import process_time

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


if __name__ == "__main__":
    print("| times as slow | |\n|---|--:|")
    for name, measure in {
        "a suite's trial, at ten times the paths in its cassette": many_paths,
        "opening a cassette among 9,000 files, against alone": among_files,
        "a miss among 1,000 prose queries, against replaying them all": prose_miss,
    }.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {name} | {measure(Path(scratch)):.1f} |", flush=True)
