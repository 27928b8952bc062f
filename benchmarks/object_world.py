"""What a call costs on an ObjectWorld, against pickling it: python -m benchmarks.object_world"""

import pickle
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from sandbox import Sandbox
from sandbox.worlds import ObjectWorld

RECORDS = 12_000
ROUNDS = 30


@dataclass
class Order:
    id: int
    customer: str
    status: str
    total: float
    note: str | None


def flat(n):
    return {"id": n, "customer": f"c{n % 900}", "status": "paid", "total": n / 4, "note": None}


def nested(n):
    return flat(n) | {"lines": [{"sku": f"s{n % 70 + k}", "count": k} for k in (1, 2)]}


SHAPES = {"flat dicts": flat, "nested dicts": nested, "dataclasses": lambda n: Order(**flat(n))}


def cpu(action, *args):
    start = time.process_time()
    action(*args)
    return time.process_time() - start


def measure(record):
    """The median CPU time of each kind of call while recording, and of one `pickle.dumps`."""
    world = ObjectWorld(lambda: {"orders": {f"o{n}": record(n) for n in range(RECORDS)}})

    def read(n):
        return f"o{n}" in world.state["orders"]

    def update(n):
        order = world.state["orders"][f"o{n}"]
        (order if isinstance(order, dict) else vars(order))["status"] = "refunded"

    def insert(n):
        world.state["orders"][f"new{n}"] = record(n)

    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox(Path(folder, "calls.jsonl"), mode="record", world=world) as box,
    ):
        actions = [lambda _: pickle.dumps(world.state), *box.wrap([read, update, insert])]
        rounds = [[cpu(action, n * 397) for action in actions] for n in range(ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def main():
    print(f"| {RECORDS:,} records | `pickle.dumps`, ms | a read | an update | an insert |")
    print("|---|--:|--:|--:|--:|")
    for name, record in SHAPES.items():
        pickled, *calls = measure(record)
        ratios = " | ".join(f"{call / pickled:.1f}x" for call in calls)
        print(f"| {name} | {pickled * 1000:.1f} | {ratios} |")


if __name__ == "__main__":
    main()
