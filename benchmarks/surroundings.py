"""What a tool's surroundings cost, as ratios of CPU time: python -m benchmarks.surroundings"""

import importlib
import pickle
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.object_world import cpu, flat
from sandbox import Sandbox

ROWS, ROUNDS, CALLS = 20_000, 15, 2_000


class Shop:
    def __init__(self):
        self.orders = {n: flat(n) for n in range(ROWS)}

    def find(self, n):
        return self.orders[n]

    def search(self, n):
        return next(order for order in self.orders.values() if order["id"] >= 0)

    def refund(self, n):
        self.orders[n]["status"] = "refunded"

    def refund_found(self, n):
        next(iter(self.orders.values()))["status"] = f"refunded {n}"

    def place(self, n):
        self.orders[ROWS + n] = {"id": n}


def on_large_object(cassette):
    """Each method's median recorded call, and the first search, in pickles of the object."""
    shop, names = Shop(), ["search", "find", "refund", "refund_found", "place"]
    with Sandbox(cassette, mode="record") as box:
        tools = box.wrap(shop)
        actions = [lambda _: pickle.dumps(shop), *(getattr(tools, name) for name in names)]
        rounds = [[cpu(action, n * 397) for action in actions] for n in range(ROUNDS)]
    pickled, *calls = map(median, zip(*rounds, strict=True))
    return {name: call / pickled for name, call in zip(names, calls, strict=True)} | {
        "the first search": rounds[0][1] / pickled
    }


def double(number):
    return 2 * number


def with_no_data(cassette):
    """The least µs a call, to record and to open and replay."""

    def run(mode):
        with Sandbox(cassette, mode=mode) as box:
            tool = box.wrap(double, writes=[])
            for number in range(CALLS):
                tool(number)

    return [min(cpu(run, mode) for _ in range(7)) / CALLS * 1e6 for mode in ("record", "replay")]


def with_methods(folder, count):
    """Seconds to wrap an object of that many methods, and to record a call of each."""
    methods = (f"    def get_{n}(self):\n        return self.user, {n}\n" for n in range(count))
    text = "class Api:\n    def __init__(self):\n        self.user = 'ann'\n" + "".join(methods)
    Path(folder, f"api_{count}.py").write_text(text)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    api = importlib.import_module(f"api_{count}").Api()

    def run():
        with Sandbox(Path(folder, f"{count}.jsonl"), mode="record") as box:
            tools = box.wrap(api, writes=[])
            for n in range(count):
                getattr(tools, f"get_{n}")()

    return cpu(run)


def main():
    with TemporaryDirectory() as folder:
        record, replay = with_no_data(Path(folder, "plain.jsonl"))
        print(f"A tool that reads no data: {record:.1f} µs to record, {replay:.1f} to replay.\n")
        print(f"| a recorded call on {ROWS:,} rows | pickles |\n|---|--:|")
        for name, pickles in on_large_object(Path(folder, "large.jsonl")).items():
            print(f"| {name} | {pickles:.2f} |")
        _, few, many = (with_methods(folder, count) for count in (10, 100, 1_000))
        print(f"\n1,000 methods take {many / few:.1f} times as long as 100.")


if __name__ == "__main__":
    main()
