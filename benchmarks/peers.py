"""Record and replay beside the peers: python -m benchmarks.peers [CALLS...]"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.contenders import LIBRARIES

SIZES = (1_000, 10_000, 100_000)
ROUNDS, SLOW_ROUNDS = 9, 3
PATIENCE = 120  # seconds for one job, past which a library is not tried at a larger size
SLOW = 5  # seconds for one round, past which a library gets fewer


class Figures(NamedTuple):
    """One round, in seconds and bytes."""

    record: float
    open: float
    replay: float
    record_memory: int
    replay_memory: int
    size: int


def run(library, job, calls, folder):
    command = [sys.executable, "-m", "benchmarks.contenders", library, job, str(calls), folder]
    return json.loads(subprocess.check_output(command, timeout=PATIENCE))


def one_round(library, calls):
    with tempfile.TemporaryDirectory() as folder:
        record, replay = (run(library, job, calls, folder) for job in ("record", "replay"))
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    seconds = record["open"] + record["calls"], replay["open"], replay["calls"]
    return Figures(*seconds, record["memory"], replay["memory"], size)


def measure(libraries, calls):
    """Rounds take the libraries in turn, so that a slow spell of the machine hits them all."""
    rounds = {library: [] for library in libraries}
    for _ in range(ROUNDS):
        for library, done in list(rounds.items()):
            try:
                if len(done) < SLOW_ROUNDS or sum(done[0][:3]) < SLOW:
                    done.append(one_round(library, calls))
            except subprocess.TimeoutExpired:
                del rounds[library]
    return rounds


def import_seconds(statement):
    """With bytecode cached, as it is after an install."""
    code = f"from time import perf_counter as t; s = t(); {statement}; print(t() - s)"
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", code]
        return min(float(subprocess.check_output(command)) for _ in range(25))


def print_table(results):
    print("| calls | library | record, µs a call | open, ms | replay, µs a call |", end="")
    print(" record, MB | replay, MB | file, MB |\n|--:|---|--:|--:|--:|--:|--:|--:|")
    for calls, rounds in results.items():
        figures = {n: Figures(*map(median, zip(*done, strict=True))) for n, done in rounds.items()}
        for library in LIBRARIES:
            if not (f := figures.get(library)):
                cells = [f"over {PATIENCE} s", *[""] * 5]
            elif library == "floor":
                cells = ["", "", f"{f.replay / calls * 1e6:.1f}", "", "", ""]
            else:
                times = f.record / calls * 1e6, f.open * 1e3, f.replay / calls * 1e6
                sizes = f.record_memory / 1e6, f.replay_memory / 1e6, f.size / 1e6
                cells = [f"{figure:,.1f}" for figure in times + sizes]
            print(f"| {calls:,} | {library} | {' | '.join(cells)} |")


def print_ratios(results):
    """Each ratio is taken within a round, which the machine's changes of speed disturb least."""

    def row(name, ratio, theirs):
        cells = []
        for rounds in results.values():
            pairs = zip(rounds["tool-sandbox"], rounds.get(theirs, ()), strict=False)
            found = [ratio(*pair) for pair in pairs]
            cells.append(
                f"{median(found):.1f} ({min(found):.1f} to {max(found):.1f})" if found else ""
            )
        print(f"| {name} | {' | '.join(cells)} |")

    print(f"| median (range) | {' | '.join(f'{calls:,} calls' for calls in results)} |")
    print("|---|" + "--:|" * len(results))
    for peer in ("agenttape", "toolsnap", "vcrpy"):
        row(
            f"open plus replay, times as fast as {peer}",
            lambda us, them: (them.open + them.replay) / (us.open + us.replay),
            peer,
        )
        row(f"record, times as fast as {peer}", lambda us, them: them.record / us.record, peer)
    row("a replayed call, times the floor", lambda us, floor: us.replay / floor.replay, "floor")


def main(sizes):
    libraries, results = list(LIBRARIES), {}
    for calls in sizes:
        results[calls] = measure(libraries, calls)
        libraries = list(results[calls])
    print_table(results)
    print()
    print_ratios(results)
    print()
    for statement in ("import sandbox", "from sandbox import Sandbox", "import vcr"):
        print(f"{statement}: {import_seconds(statement) * 1e3:.0f} ms")


if __name__ == "__main__":
    main([int(calls) for calls in sys.argv[1:]] or SIZES)
