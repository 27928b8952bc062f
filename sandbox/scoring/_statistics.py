"""Figures over many trials or labels."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from statistics import NormalDist

from sandbox.scoring._judge import Judgement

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
    if n == 0:
        return 0.0, 1.0
    middle = (passes + _Z**2 / 2) / (n + _Z**2)
    reach = _Z * math.sqrt(passes * (n - passes) / n + _Z**2 / 4) / (n + _Z**2)
    return middle - reach, (middle + reach if passes < n else 1.0)  # rounding may miss 1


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
    return Agreement(
        true_positive_rate=_share(pairs[True, True], truth.count(True)),
        true_negative_rate=_share(pairs[False, False], truth.count(False)),
        kappa=kappa,
        unknown=ours.count(None),
        n=len(ours),
    )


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
