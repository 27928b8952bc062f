"""The figures of a set of trials."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any

from sandbox._text import plural
from sandbox.scoring import pass_at_k, pass_hat_k
from sandbox.scoring._chain import CAUSES, Cause
from sandbox.scoring._statistics import Counts, clustered
from sandbox.suite._results.trial import OUTCOMES, Trial, TrialOutcome
from sandbox.suite._text import amount, listed, percent, table

Tally = dict[str, Counts]  # by case

MEASURES: dict[str, Callable[[Trial], float | None]] = {
    "steps": lambda trial: len(trial.trace),
    "tokens": lambda trial: getattr(trial.reply, "tokens", None),
    "cost": lambda trial: getattr(trial.reply, "cost", None),
    "seconds": lambda trial: trial.seconds,
}
STATISTICS = ("mean", "p50", "p99", "max", "total")
_LARGEST_K = 10


@dataclass(frozen=True, slots=True)
class Spread:
    """One measure over the `count` trials that reported it. Percentiles are by nearest rank.

    In the `mean`, each case weighs the same however often it was run.
    """

    count: int
    total: float
    p50: float
    p99: float
    max: float
    mean: float

    def __str__(self) -> str:
        return ", ".join(f"{name} {amount(getattr(self, name))}" for name in STATISTICS)


@dataclass(frozen=True, slots=True)
class ToolUse:
    """A tool's `calls`, and how many were `empty`, were `errors` or were `faulted`."""

    calls: int
    empty: int
    errors: int
    faulted: int


@dataclass(frozen=True, slots=True)
class Summary:
    """The figures of a run, or of a part of one. Every trial is in every denominator.

    `interval` is the 95% interval of `pass_rate`, clustered by case. `pass_at` and `pass_hat` go by
    k, up to 10. `unstable` cases both passed and failed. `first_breaks` counts failed trials by the
    checkpoint or rule that failed first, and `checkpoints` gives each one's pass rate over the
    cases that have it. `endings` is `outcomes` in a report's words, which tell the kinds of wrong
    apart, and `causes` counts failed trials by their `cause`. A spread is `None` if no trial
    reported that measure.
    """

    cases: int
    trials: int
    passes: int
    pass_rate: float
    interval: tuple[float, float]
    pass_at: Mapping[int, float]
    pass_hat: Mapping[int, float]
    mean_reward: float
    outcomes: Mapping[TrialOutcome, int]
    unstable: tuple[str, ...]
    first_breaks: Mapping[str, int]
    steps: Spread | None
    tokens: Spread | None
    cost: Spread | None
    seconds: Spread | None
    tools: Mapping[str, ToolUse]
    checkpoints: Mapping[str, float] = field(default_factory=dict)
    endings: Mapping[str, int] = field(default_factory=dict)
    causes: Mapping[Cause, int] = field(default_factory=dict)

    def __str__(self) -> str:
        missed = sorted((rate, name) for name, rate in self.checkpoints.items() if rate < 1)
        rows = {
            "passed": f"{self.passes:,} of {plural(self.trials, 'trial')}, {rate_text(self)}",
            "pass@k": "  ".join(f"{k}: {value:.3f}" for k, value in self.pass_at.items()),
            "pass^k": "  ".join(f"{k}: {value:.3f}" for k, value in self.pass_hat.items()),
            "mean reward": f"{self.mean_reward:.3f}",
            "outcomes": listed(f"{n:,} {ending}" for ending, n in self.endings.items()),
            "causes": listed(f"{n:,} {cause}" for cause, n in self.causes.items()),
            "unstable": listed(self.unstable),
            "breaks first at": listed(f"{name} ({n})" for name, n in self.first_breaks.items()),
            "checkpoints": listed(f"{name} ({percent(rate)})" for rate, name in missed),
            **{measure: getattr(self, measure) for measure in MEASURES},
            "tools": listed(f"{name} ({use.calls:,})" for name, use in self.tools.items()),
        }
        return table(row for row in rows.items() if row[1])


def summarize(
    trials: Sequence[Trial], tells_abstention: bool, checkpoints: Mapping[str, Sequence[str]]
) -> Summary:
    confident = is_confident(trials, tells_abstention)
    in_order = sorted(trials, key=lambda trial: OUTCOMES.index(trial.outcome))
    cases, outcomes = tally(trials), Counter(trial.outcome for trial in trials)
    fewest = min((count for _, count in cases.values()), default=0)
    ks = range(1, min(fewest, _LARGEST_K) + 1)
    causes, steps = Counter(t.cause for t in trials), [step for t in trials for step in t.trace]
    statuses = Counter((step.tool, step.status) for step in steps)
    faulted = Counter(step.tool for step in steps if step.faults)
    breaks = Counter(t.score.first_failed for t in trials if t.score and t.score.first_failed)
    return Summary(
        cases=len(cases),
        trials=len(trials),
        passes=outcomes["correct"],
        pass_rate=outcomes["correct"] / (len(trials) or 1),
        interval=clustered(list(cases.values())),
        pass_at={k: mean_over_cases(pass_at_k, cases, k) for k in ks},
        pass_hat={k: mean_over_cases(pass_hat_k, cases, k) for k in ks},
        mean_reward=math.fsum(trial.reward for trial in trials) / (len(trials) or 1),
        outcomes={outcome: outcomes[outcome] for outcome in OUTCOMES},
        unstable=tuple(case for case, (passes, count) in cases.items() if 0 < passes < count),
        first_breaks=dict(breaks.most_common()),
        **{measure: spread_of(trials, measure) for measure in MEASURES},
        tools={
            tool: ToolUse(calls, statuses[tool, "empty"], statuses[tool, "error"], faulted[tool])
            for tool, calls in Counter(step.tool for step in steps).most_common()
        },
        checkpoints=_checkpoint_rates(trials, cases, checkpoints),
        causes={cause: causes[cause] for cause in CAUSES if causes[cause]},
        endings=dict(Counter(wording(trial, confident) for trial in in_order)),
    )


def is_confident(trials: Iterable[Trial], tells_abstention: bool) -> bool:
    """Whether a wrong answer is known not to be an honest "I could not"."""
    return tells_abstention or any(trial.outcome == "abstained" for trial in trials)


def wording(trial: Trial, confident: bool) -> str:
    """A trial's outcome, with a wrong one worded for what happened."""
    if trial.outcome != "wrong":
        return trial.outcome
    if (score := trial.score) and score.first_failed not in score.verdicts:
        broken = [name for name, verdict in score.rules.items() if not verdict]
        return "over budget" if all(name.startswith("max_") for name in broken) else "broke a rule"
    if trial.reply and (trial.reply.answer is None or not str(trial.reply.answer).strip()):
        return "no answer"
    return "confidently wrong" if confident else "wrong"


def tally(trials: Iterable[Trial], outcome: TrialOutcome = "correct") -> Tally:
    cases: Tally = {}
    for trial in trials:
        passes, count = cases.get(trial.case, (0, 0))
        cases[trial.case] = (passes + (trial.outcome == outcome), count + 1)
    return cases


def mean_over_cases(estimator: Callable[[int, int, int], float], cases: Tally, k: int) -> float:
    if not cases:
        raise ValueError("There is no trial to estimate from.")
    return fmean(estimator(count, passes, k) for passes, count in cases.values())


def interval_text(summary: Any) -> str:
    return "{:.0%} to {:.0%}".format(*summary.interval)


def rate_text(summary: Any) -> str:
    """Of anything with a `pass_rate` and its `interval`."""
    return f"{percent(summary.pass_rate)} ({interval_text(summary)})"


def _checkpoint_rates(
    trials: Sequence[Trial], cases: Tally, planned: Mapping[str, Sequence[str]]
) -> dict[str, float]:
    """A trial with no score, such as a crash, earned none of its case's checkpoints."""
    names = {case: planned[case] for case in cases if case in planned}
    names |= {trial.case: list(trial.score.verdicts) for trial in trials if trial.score}
    earned = Counter(n for t in trials if t.score for n, held in t.score.verdicts.items() if held)
    tried = Counter(name for case, own in names.items() for name in [*own] * cases[case][1])
    # Older results don't list a case's checkpoints, so one with no score may have had any.
    unknown = sum(count - passes for case, (passes, count) in cases.items() if case not in names)
    return {name: earned[name] / (count + unknown) for name, count in tried.items()}


def spread_of(trials: Iterable[Trial], measure: str) -> Spread | None:
    by_case: dict[str, list[float]] = {}
    for trial in trials:
        if (value := MEASURES[measure](trial)) is not None:
            by_case.setdefault(trial.case, []).append(value)
    if not (values := sorted(chain(*by_case.values()))):
        return None
    p50, p99 = (values[math.ceil(len(values) * rank / 100) - 1] for rank in (50, 99))
    mean = fmean(map(fmean, by_case.values()))
    return Spread(len(values), math.fsum(values), p50, p99, values[-1], mean)
