"""What a user of the league suite feels: python -m benchmarks.league"""

import tempfile
from pathlib import Path
from time import perf_counter

from examples.league.suite import make_suite
from tests import mongod

TRIALS = 10


def seconds(suite, mode):
    def once():
        started = perf_counter()
        suite.run(TRIALS, mode=mode, progress=False)
        return perf_counter() - started

    return min(once() for _ in range(3))


def print_live_against_replay():
    times = {}
    if mongod.installed():
        with mongod.running() as uri:
            times["live, on a real mongod"] = seconds(make_suite("better", uri=uri), "live")
    else:
        print(f"The real server's row {mongod.MISSING}.\n")
    times["live, embedded"] = seconds(make_suite("better"), "live")
    times["replay"] = seconds(make_suite("better"), "replay")
    print(f"| 25 cases, {TRIALS} trials each | seconds |\n|---|--:|")
    for name, taken in times.items():
        print(f"| {name} | {taken:.2f} |")


def print_live_share():
    """From no cassette at all, the share of each trial's calls that `extend` ran for real."""
    with tempfile.TemporaryDirectory() as folder:
        suite = make_suite("better", cassettes=Path(folder))
        trials = suite.run(TRIALS, mode="extend", progress=False).trials
    shares = []
    for number in range(TRIALS):
        sources = [step.source for t in trials if t.trial == number for step in t.trace]
        shares.append(f"{sources.count('live') / len(sources):.0%}")
    print(f"| trial | {' | '.join(str(number + 1) for number in range(TRIALS))} |")
    print(f"|---|{'--:|' * TRIALS}\n| calls run live | {' | '.join(shares)} |")


def main():
    print_live_against_replay()
    print()
    print_live_share()


if __name__ == "__main__":
    main()
