"""The paths that real tests take, as ratios of CPU time within one process."""

import gc
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time

import agenttape

from benchmarks.contenders import ROWS, orders
from sandbox import Sandbox, faults

ROUNDS, CALLS, TESTS = 7, 2_000, 40


@dataclass
class Order:
    order_id: int
    placed_on: str
    status: str
    total: float
    note: str


def typed_orders(customer: int, status: str = "open", limit: int = 10) -> list[Order]:
    return [Order(**row) for row in ROWS * 2]


class Shop:
    def __init__(self):
        self.region = "north"

    def orders(self, customer: int, status: str = "open", limit: int = 10) -> dict:
        return orders(customer) | {"region": self.region}


def ours(tools, *, fault=None, **options):
    @contextmanager
    def session(folder, mode):
        with Sandbox(folder / "calls.jsonl", mode=mode) as box:
            if fault:
                box.inject("*", fault)
            yield box.wrap(tools, **options)

    return session


def theirs(tools):
    @contextmanager
    def session(folder, mode):
        mode = "all" if mode == "record" else "none"
        with agenttape.use_cassette("calls", mode=mode, cassette_dir=folder, format="json"):
            if isinstance(tools, dict):
                yield {name: agenttape.tool(fn, name=name) for name, fn in tools.items()}
            else:
                yield agenttape.tool(tools)

    return session


def many_calls(session, folder, mode):
    with session(folder, mode) as tool:
        tool = getattr(tool, "orders", tool)
        for customer in range(CALLS):
            tool(customer)


def small_tests(session, folder, mode):
    for test in range(TESTS):
        with session(folder / str(test), mode) as tools:
            for customer in range(5):
                tools[f"tool_{customer}"](customer)


def seconds(job, session):
    """To record, and then to open and replay."""
    taken = []
    with TemporaryDirectory() as folder:
        for mode in "record", "replay":
            gc.collect()
            started = process_time()
            job(session, Path(folder), mode)
            taken.append(process_time() - started)
    return taken


def main():
    twenty = {f"tool_{number}": orders for number in range(20)}
    jobs = {
        "plain": partial(seconds, many_calls, ours(orders, writes=[])),
        "no writes=": partial(seconds, many_calls, ours(orders)),
        "method": partial(seconds, many_calls, ours(Shop(), writes=[])),
        "fault": partial(
            seconds, many_calls, ours(orders, writes=[], fault=faults.truncate(items=2))
        ),
        "dataclasses": partial(seconds, many_calls, ours(typed_orders, writes=[])),
        "agenttape": partial(seconds, many_calls, theirs(orders)),
        "small": partial(seconds, small_tests, ours(twenty)),
        "small agenttape": partial(seconds, small_tests, theirs(twenty)),
    }
    rounds = [{name: job() for name, job in jobs.items()} for _ in range(1 + ROUNDS)][1:]
    rows = [
        ("open and replay with no `writes=`, as fast as agenttape", "agenttape", "no writes=", 1),
        ("record a test of 20 tools and 5 calls, the same", "small agenttape", "small", 0),
        ("replay that test, the same", "small agenttape", "small", 1),
        ("replay a method, as slow as a function", "method", "plain", 1),
        ("replay under `truncate(items=2)`, the same", "fault", "plain", 1),
        ("replay 12 dataclasses, the same", "dataclasses", "plain", 1),
    ]
    print("| times | median (range) |\n|---|--:|")
    for label, top, bottom, job in rows:
        ratios = [taken[top][job] / taken[bottom][job] for taken in rounds]
        print(f"| {label} | {median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f}) |")
    print("\n| least µs | record | open and replay |\n|---|--:|--:|")
    for name in jobs:
        count = TESTS if "small" in name else CALLS
        least = (min(taken[name][job] for taken in rounds) / count * 1e6 for job in (0, 1))
        print(f"| {name} |", " | ".join(f"{figure:,.1f}" for figure in least), "|")


if __name__ == "__main__":
    main()
