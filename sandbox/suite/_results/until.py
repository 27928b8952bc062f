"""Running in rounds, until the trials that are left could hardly fail the gate."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from statistics import NormalDist
from typing import Any

from sandbox.scoring._statistics import Counts, fisher
from sandbox.suite._results.gate import gate, shared
from sandbox.suite._results.results import Results
from sandbox.suite._results.summary import Tally, tally

# It stops where the rest would fail the suite, and each case, with less than this chance divided by
# the number of rounds, since every round is one more chance to stop wrongly.
_RISK = 0.12
_quantile = NormalDist().inv_cdf


@dataclass(frozen=True, slots=True)
class Until:
    """A baseline, and the options of the gate that will judge the run."""

    baseline: Results
    limits: Mapping[str, Any] = field(default_factory=dict)

    def rounds(
        self, least: Mapping[str, int], most: Mapping[str, int], so_far: Callable[[], Results]
    ) -> Iterator[dict[str, int]]:
        """How many trials each case is to have by the end of each round.

        A run that the gate does not pass goes on to its `most`, so stopping adds no false alarm.
        """
        level, max_drop = self.limits.get("alpha", 0.05) / 2, self.limits.get("max_drop")
        rounds = max((most[case] for case in most if least[case] < most[case]), default=1)
        wanted, risk = dict(least), _RISK / rounds
        for number in range(1, rounds):
            even = {case: min(max(number, least[case]), most[case]) for case in most}
            wanted = {case: max(wanted[case], even[case]) for case in most}
            while True:
                yield wanted
                results = replace(so_far(), planned=wanted)
                ours, theirs = shared(results, self.baseline)
                before, now = tally(theirs.trials), tally(ours.trials)
                # Not the trials that were run out of doubt, as choosing them would bias this.
                unchosen = tally(t for t in ours.trials if t.trial < even[t.case])
                if self._suite_may_fail(before, unchosen, most, level, risk):
                    break
                chances = {c: _of_a_fall(before[c], now[c], most[c], level, max_drop) for c in now}
                if doubts := {case for case in now if chances[case] > risk}:
                    wanted = {case: count + (case in doubts) for case, count in wanted.items()}
                elif gate(results, self.baseline, **self.limits).status == "pass":
                    return
                else:
                    break
        yield dict(most)

    def _suite_may_fail(
        self, before: Tally, now: Tally, most: Mapping[str, int], level: float, risk: float
    ) -> bool:
        """The stratified test as a normal one, and how far the trials to come could move it."""
        lead = noise = to_come = 0.0
        for case, (passed, ran) in now.items():
            (was, of), planned = before[case], max(most[case], ran)
            weight, rate = planned * of / (planned + of), (passed + was) / (ran + of)
            variance = rate * (1 - rate) * (ran + of) / (ran + of - 1) + 1e-9
            lead += weight * (passed / ran - was / of)
            noise += weight * variance
            to_come += weight**2 * variance * (1 / ran - 1 / planned)
        if lead - _quantile(level) * noise**0.5 + _quantile(risk) * to_come**0.5 < 0:
            return True
        if not (minimum := self.limits.get("min_pass_rate")):
            return False
        passes, ran = map(sum, zip((0, 0), *now.values(), strict=True))
        planned = sum(most[case] for case in now)
        return _chance_of((passes, ran), planned, lambda k: k < minimum * planned) > risk


@lru_cache(4096)
def _of_a_fall(
    before: Counts, now: Counts, planned: int, level: float, max_drop: float | None
) -> float:
    def falls(passes: int) -> bool:
        drop = before[0] / before[1] - passes / planned
        too_far = drop == 1 or (max_drop is not None and drop > max_drop)
        return too_far or fisher(before, (passes, planned)) <= level

    return _chance_of(now, planned, falls) if now[1] < planned else 0


def _chance_of(now: Counts, planned: int, too_few: Callable[[int], bool]) -> float:
    """That the passes will be too few in the end: the beta-binomial, from Jeffreys' prior."""

    def log_beta(passes: int, n: int) -> float:
        return math.lgamma(passes + 0.5) + math.lgamma(n - passes + 0.5) - math.lgamma(n + 1)

    left = planned - now[1]
    return sum(
        math.exp(math.log(math.comb(left, k - now[0])) + log_beta(k, planned) - log_beta(*now))
        for k in takewhile(too_few, range(now[0], now[0] + left + 1))
    )
