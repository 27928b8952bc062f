"""Figures over many trials or labels."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from operator import mul
from statistics import NormalDist

from sandbox.scoring._judge import Judgement

Counts = tuple[int, int]  # passes and trials

_NEGLIGIBLE = 1e-18
_Z = NormalDist().inv_cdf(0.975)
_LABELS: dict[object, bool | None] = {"yes": True, "no": False, "unknown": None}
_LABELS |= {True: True, False: False, None: None}


def pass_at_k(n: int, c: int, k: int) -> float:
    """The chance that at least one of `k` trials passes, drawn from `n` of which `c` passed."""
    draws = _draws(n, c, k)
    return (draws - math.comb(n - c, k)) / draws


def pass_hat_k(n: int, c: int, k: int) -> float:
    """The chance that all of `k` trials pass, drawn from `n` of which `c` passed."""
    draws = _draws(n, c, k)
    return math.comb(c, k) / draws


def wilson(passes: int, n: int) -> tuple[float, float]:
    """The 95% Wilson interval of a pass rate, low then high. With no trials it is 0 to 1."""
    _require_passes(passes, n)
    return _wilson(passes / n, n) if n else (0.0, 1.0)


def clustered(cases: Sequence[Counts]) -> tuple[float, float]:
    """Wilson's interval, on as many independent trials as those of the `cases` are worth.

    Half a case that always passes and half one that never does are added in finding that worth,
    since a few cases, or a run with no failure, can't show that their trials are independent.
    """
    passes, n = sum(c for c, _ in cases), sum(trials for _, trials in cases)
    if n == len(cases):
        return wilson(passes, n)
    size = n / len(cases)
    rate = (passes + size / 2) / (n + size)
    scatter = sum((c - rate * trials) ** 2 for c, trials in cases)
    scatter += size**2 * (rate**2 + (1 - rate) ** 2) / 2
    return _wilson(passes / n, n / max(1, scatter / ((n + size) * rate * (1 - rate))))


def _wilson(rate: float, n: float) -> tuple[float, float]:
    middle = (rate * n + _Z**2 / 2) / (n + _Z**2)
    reach = _Z * math.sqrt(n * rate * (1 - rate) + _Z**2 / 4) / (n + _Z**2)
    return middle - reach, (middle + reach if rate < 1 else 1.0)  # rounding may miss 1


# The exact tests ask one question: had each case's trials been dealt to the two runs at random,
# how often would the second have got so few of the passes?


def fisher(before: Counts, after: Counts) -> float:
    """The one-sided p-value of Fisher's exact test that `after` is worse."""
    return _tails(before[0] + after[0], before[1], after[1])[after[0]]


def fisher_corrected(cases: Sequence[tuple[Counts, Counts]]) -> list[float]:
    """For each case, the chance that any of them would get a p-value as low as its own.

    A case that can't get one so low, such as one that always passes, costs the others nothing.
    """
    shapes = Counter((before[0] + after[0], before[1], after[1]) for before, after in cases)
    tails = [([0.0, *_tails(*shape)], count) for shape, count in shapes.items()]
    own = [fisher(*case) for case in cases]
    corrected = {
        p: 1 - math.prod((1 - tail[bisect_right(tail, p) - 1]) ** count for tail, count in tails)
        for p in set(own)
    }
    return [corrected[p] for p in own]


def chances_of_passes(cases: Sequence[tuple[Counts, Counts]]) -> dict[int, float]:
    """The chance of each total of passes in the second run: the exact test, stratified by case."""
    if len(cases) == 1:
        [(before, after)] = cases
        total = sum(ways := _ways(before[0] + after[0], before[1], after[1]))
        chances = {passes: count / total for passes, count in enumerate(ways)}
    else:  # by halves, so that few of the convolutions are long
        half = len(cases) // 2
        chances = _convolve(chances_of_passes(cases[:half]), chances_of_passes(cases[half:]))
    return {passes: chance for passes, chance in chances.items() if chance > _NEGLIGIBLE}


def _convolve(first: dict[int, float], second: dict[int, float]) -> dict[int, float]:
    ours, theirs = list(first.values()), list(second.values())[::-1]
    least = min(first) + min(second)
    return {
        least + n: sum(map(mul, ours[max(0, n + 1 - len(theirs)) :], theirs[-n - 1 :]))
        for n in range(len(ours) + len(theirs) - 1)
    }


@lru_cache(1024)
def _ways(passes: int, before: int, after: int) -> tuple[int, ...]:
    """In how many ways 0, 1, 2 ... of the `passes` can fall among the trials `after`."""
    return tuple(
        math.comb(after, n) * math.comb(before, passes - n) for n in range(min(passes, after) + 1)
    )


def _tails(passes: int, before: int, after: int) -> list[float]:
    at_most = list(accumulate(_ways(passes, before, after)))
    return [ways / at_most[-1] for ways in at_most]  # from whole numbers, so that ties stay ties


def cohen_kappa(a: Iterable[Hashable], b: Iterable[Hashable]) -> float:
    """How far two lists of labels agree beyond chance: 1 is fully, and 0 is no more than chance.

    It is NaN where both give one and the same label throughout, as chance then explains it all.
    """
    ours, theirs = list(a), list(b)
    n = len(ours)
    if n != len(theirs) or n == 0:
        raise ValueError(
            f"Agreement needs two labels for each item, but the lists hold {n} and {len(theirs)}."
        )
    agreed = sum(one == other for one, other in zip(ours, theirs, strict=True))
    counts = Counter(theirs)
    by_chance = sum(counts[one] for one in ours)
    return _share(n * agreed - by_chance, n * n - by_chance)


@dataclass(frozen=True, slots=True)
class Agreement:
    """How a judge's `n` labels, `unknown` of them unknown, compare with reference labels.

    The rates are the shares of the reference's yeses and of its noes that the judge got right.
    A rate is NaN if the reference has none of that kind.
    """

    true_positive_rate: float
    true_negative_rate: float
    kappa: float
    unknown: int
    n: int


def agreement(
    judged: Iterable[Judgement | str | bool | None], reference: Iterable[str | bool]
) -> Agreement:
    """Compare a judge's labels with the right ones. An unknown is right for neither.

    A label is `"yes"` or `True`, `"no"` or `False`, `"unknown"` or `None`, or a `Judgement`.
    """
    ours, truth = list(map(_truth, judged)), list(map(_truth, reference))
    if None in truth:
        raise ValueError(
            f"The reference label at index {truth.index(None)} is unknown. Label it yes or no, "
            "or leave that item out."
        )
    kappa = cohen_kappa(ours, truth)
    pairs = Counter(zip(ours, truth, strict=True))
    yeses, noes = (_share(pairs[label, label], truth.count(label)) for label in (True, False))
    return Agreement(yeses, noes, kappa, ours.count(None), len(ours))


def _truth(label: object) -> bool | None:
    if isinstance(label, Judgement):
        label = label.label
    try:
        return _LABELS[label.strip().lower() if isinstance(label, str) else label]
    except KeyError:
        raise ValueError(f'A label is "yes", "no", "unknown" or a bool, not {label!r}.') from None


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan


def _draws(n: int, c: int, k: int) -> int:
    _require_passes(c, n)
    if not 1 <= k <= n:
        raise ValueError(f"k must be from 1 to the {n} trials run, not {k}.")
    return math.comb(n, k)


def _require_passes(passes: int, n: int) -> None:
    if not 0 <= passes <= n:
        raise ValueError(f"Passes must be from 0 to the {n} trials run, not {passes}.")
