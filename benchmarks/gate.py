"""How often the gate is wrong on simulated agents, and how long it takes on a large suite.

    python -m benchmarks.gate

Each figure is the share of 1,000 seeded pairs of runs, in which each trial passes by a coin toss
at its case's rate. Exits 1 if a gate on 1,000 cases of 20 trials takes a second or more, or if
`until=` saves under 40% of an unchanged agent's trials or costs over 2 points of power.
"""

import random
import sys
import time
from collections import Counter
from functools import cache

from sandbox.suite import Results, Trial, gate
from sandbox.suite._results.gate import Until

PAIRS = 1000
# How many of 4 trials gpt-4o passed on each of tau-bench's 50 airline tasks.
TAU = [0.0] * 14 + [0.25] * 12 + [0.5] * 10 + [0.75] * 4 + [1.0] * 10
UNCHANGED = {
    "tau-bench's 50 cases": TAU,
    "50 cases at 0.9": [0.9] * 50,
    "50 cases at 0.5": [0.5] * 50,
    "three cases, at 0.5, 0.7 and 0.9": [0.5, 0.7, 0.9],
}
WORSE = {
    "one of tau-bench's falls from 1 to 0": (TAU, [*TAU[:-1], 0.0]),
    "25 cases fall from 0.9 to 0.72": ([0.9] * 25, [0.72] * 25),
}
SLIGHTLY_WORSE = {  # where the gate has about half its power, and stopping early costs most
    "25 cases fall from 0.9 to 0.8": ([0.9] * 25, [0.8] * 25),
    "one of tau-bench's falls from 1 to 0.25": (TAU, [*TAU[:-1], 0.25]),
}


@cache
def trial(case: int, number: int, passed: bool) -> Trial:
    return Trial(f"case-{case}", number, "correct" if passed else "wrong")


def sample(rates: list[float], trials: int, luck: random.Random) -> Results:
    return Results(
        [trial(c, n, luck.random() < rate) for c, rate in enumerate(rates) for n in range(trials)]
    )


def statuses(before: list[float], after: list[float], trials: int, pairs: int) -> Counter[str]:
    luck = random.Random(trials)
    return Counter(
        gate(sample(after, trials, luck), sample(before, trials, luck)).status for _ in range(pairs)
    )


def in_rounds(before: list[float], after: list[float], trials: int, pairs: int) -> Counter[str]:
    """Of the same pairs: how many fail whole, how many fail with `until=`, and its trials."""
    luck, found = random.Random(trials), Counter[str]()
    for _ in range(pairs):
        whole, baseline = sample(after, trials, luck), sample(before, trials, luck)
        least, most = (dict.fromkeys(whole.cases, count) for count in (1, trials))
        run = whole
        for wanted in Until(baseline).rounds(least, most, lambda: run):  # noqa: B023
            run = Results([each for each in whole.trials if each.trial < wanted[each.case]])
        found["whole"] += gate(whole, baseline).status == "fail"
        found["until"] += gate(run, baseline).status == "fail"
        found["saved"] += 1 - len(run.trials) / len(whole.trials)
    return found


def main() -> int:
    print("| agent | 1 trial | 3 | 5 | 10 |\n|---|---|---|---|---|")
    agents = {f"unchanged: {name}": (rates, rates) for name, rates in UNCHANGED.items()} | WORSE
    for name, rates in agents.items():
        counts = (statuses(*rates, trials, PAIRS) for trials in (1, 3, 5, 10))
        cells = (f"{c['fail'] / PAIRS:.1%} ({c['inconclusive'] / PAIRS:.0%})" for c in counts)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("\n| agent, with `until=` | 5 trials | 10 |\n|---|---|---|")
    amiss = False
    for name, rates in (agents | SLIGHTLY_WORSE).items():
        cells = []
        for trials in (5, 10):
            found = {key: n / PAIRS for key, n in in_rounds(*rates, trials, PAIRS).items()}
            cells.append("saves {saved:.0%}, fails {until:.1%} ({whole:.1%})".format(**found))
            amiss |= found["whole"] - found["until"] > 0.02
            amiss |= rates[0] is rates[1] and (found["saved"] < 0.4 or found["until"] > 0.05)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    runs = [sample([0.5] * 1000, 20, random.Random(seed)) for seed in (1, 2)]
    started = time.process_time()
    gate(*runs)
    seconds = time.process_time() - started
    print(f"\nFails (and is inconclusive). A gate on 20,000 trials: {seconds:.2f} s")
    return int(amiss or seconds >= 1)


if __name__ == "__main__":
    sys.exit(main())
