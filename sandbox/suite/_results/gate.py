"""Deciding whether a change may ship."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from statistics import NormalDist, fmean
from typing import Literal

from sandbox._errors import SandboxError
from sandbox._text import one_line, plural
from sandbox.suite._results.results import Results
from sandbox.suite._results.summary import tally
from sandbox.suite._text import listed, percent

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True, slots=True)
class CaseChange:
    """A case's passes and trials, `before` in the baseline and `after` in this run."""

    case: str
    before: tuple[int, int]
    after: tuple[int, int]

    def __str__(self) -> str:
        return "{}: {}/{} to {}/{}".format(one_line(self.case), *self.before, *self.after)


@dataclass(frozen=True, slots=True)
class GateResult:
    """What `gate` found. Each of `reasons` fails it.

    `change` is the mean change in pass rate over the cases that both runs hold, and `noise_floor`
    is the change that chance alone stays within 19 times in 20. Without a baseline both are `None`.
    """

    reasons: list[str] = field(default_factory=list)
    pass_rate: float = 0.0
    baseline_pass_rate: float | None = None
    change: float | None = None
    noise_floor: float | None = None
    regressions: tuple[CaseChange, ...] = ()
    improvements: tuple[CaseChange, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether there is no reason to fail."""
        return not self.reasons

    @property
    def trend(self) -> Literal["gain", "loss", "noise"] | None:
        """What the change amounts to, next to the noise floor."""
        if self.change is None or self.noise_floor is None:
            return None
        if abs(self.change) <= self.noise_floor:
            return "noise"
        return "gain" if self.change > 0 else "loss"

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        verdict = "passed" if self else "failed"
        lines = [f"The gate {verdict}. Pass rate {percent(self.pass_rate)}.", trend_text(self)]
        lines += [f"- {reason}" for reason in self.reasons]
        if self.improvements:
            lines.append(f"Improved: {listed(self.improvements)}.")
        return "\n".join(filter(None, lines))


def trend_text(found: GateResult) -> str:
    if found.change is None or found.noise_floor is None or found.baseline_pass_rate is None:
        return ""
    meaning = "within the noise" if found.trend == "noise" else f"a {found.trend}"
    return (
        f"Baseline {percent(found.baseline_pass_rate)}. The cases in both runs moved "
        f"{found.change * 100:+.1f} points, with a noise floor of {found.noise_floor * 100:.1f}: "
        f"{meaning}."
    )


def gate(
    results: Results,
    baseline: Results | None = None,
    *,
    min_pass_rate: float | None = None,
    max_drop: float = 0.2,
    max_cost: float | None = None,
) -> GateResult:
    """Judge a run, alone or against a baseline.

    It fails on a case whose pass rate fell by more than `max_drop`, a changed set of cases, one
    failed trial of a critical case, any miss or broken trial, an empty or unfinished run, a pass
    rate under `min_pass_rate`, and a total cost over `max_cost`.
    """
    _check_arguments(results, baseline, min_pass_rate, max_drop, max_cost)
    reasons = [*_gaps(results, "The run"), *_failed_trials(results)]
    if min_pass_rate is not None and results.pass_rate < min_pass_rate:
        reasons.append(
            f"The pass rate is {percent(results.pass_rate)}, under the minimum of "
            f"{percent(min_pass_rate)}."
        )
    if max_cost is not None:
        reasons += _over_budget(results, max_cost)
    if baseline is None:
        return GateResult(reasons, results.pass_rate)

    before, after = tally(baseline.trials), tally(results.trials)
    changes = [CaseChange(case, before[case], after[case]) for case in after if case in before]
    limit = Fraction(str(max_drop))  # as typed: in floats, 4/5 - 3/5 is more than 0.2
    regressions = tuple(change for change in changes if -_gain(change) > limit)
    reasons = [*(f"Regressed: {change}." for change in regressions), *reasons]
    reasons += _gaps(baseline, "The baseline")
    if results.trials and baseline.trials:
        reasons += _changed_cases(baseline.cases, results.cases)
    return GateResult(
        reasons,
        results.pass_rate,
        baseline.pass_rate,
        fmean(map(_gain, changes)) if changes else None,
        _noise_floor(changes) if changes else None,
        regressions,
        tuple(change for change in changes if _gain(change) > limit),
    )


def _check_arguments(
    results: object,
    baseline: object,
    min_pass_rate: float | None,
    max_drop: float,
    max_cost: float | None,
) -> None:
    if not (isinstance(results, Results) and isinstance(baseline, Results | None)):
        raise TypeError("gate takes Results. For a file, pass Results.load(path).")
    for name, share in (("min_pass_rate", min_pass_rate), ("max_drop", max_drop)):
        if share is not None and not 0 <= share <= 1:
            raise SandboxError(f"{name} is a share from 0 to 1, such as 0.8 for 80%, not {share}.")
    if max_cost is not None and not max_cost >= 0:
        raise SandboxError(f"max_cost is an amount, 0 or more, not {max_cost}.")


def _gaps(results: Results, subject: str) -> Iterator[str]:
    if not results.trials:
        yield f"{subject} holds no trial."
    elif results.missing:
        yield f"{subject} is unfinished: it lacks {plural(results.missing, 'trial')}. Resume it."


def _failed_trials(results: Results) -> Iterator[str]:
    for case, (passes, trials) in tally(t for t in results.trials if t.critical).items():
        if passes < trials:
            yield f"Critical: {one_line(case)} failed {trials - passes} of {trials}."
    for outcome, label in (("miss", "Missed the cassette"), ("broken", "Broken")):
        found = [trial for trial in results.trials if trial.outcome == outcome]
        reasons = {trial.case: trial.reason for trial in reversed(found)}
        for case, (_, trials) in tally(found).items():
            yield one_line(f"{label}: {case}, in {plural(trials, 'trial')}. {reasons[case]}")


def _over_budget(results: Results, max_cost: float) -> Iterator[str]:
    replies = [(trial.case, trial.reply) for trial in results.trials if trial.reply]
    cost = sum(Fraction(str(reply.cost or 0)) for _, reply in replies)
    if math.isfinite(max_cost) and cost > Fraction(str(max_cost)):
        yield f"The run cost {float(cost):g}, over the budget of {max_cost:g}."
    silent = dict.fromkeys(case for case, reply in replies if reply.cost is None)
    if silent or not replies:
        yield (
            f"There is a cost budget, but no cost was reported for {listed(silent) or 'any case'}. "
            "Return Reply(answer, cost=...)."
        )


def _changed_cases(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    if difference := describe_changes(before, after):
        yield f"The cases are not the baseline's ({difference}). If that is meant, save a new one."


def describe_changes(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    """How two sets of cases differ, given each case's hash. Empty if they don't."""
    kinds = {
        "added": [case for case in after if case not in before],
        "removed": [case for case in before if case not in after],
        "edited": [case for case in after if before.get(case, after[case]) != after[case]],
    }
    return "; ".join(f"{kind}: {listed(cases)}" for kind, cases in kinds.items() if cases)


def _gain(change: CaseChange) -> Fraction:
    return Fraction(*change.after) - Fraction(*change.before)


def _noise_floor(changes: list[CaseChange]) -> float:
    """How far the mean moves when each case's trials are dealt to the two runs at random.

    This is the normal approximation with a continuity correction. At one trial a case, it is
    McNemar's test.
    """
    variance, steps = 0.0, []
    for change in changes:
        trials = change.before[1] + change.after[1]
        rate = (change.before[0] + change.after[0]) / trials
        steps.append(1 / change.before[1] + 1 / change.after[1])  # one pass changing sides
        variance += rate * (1 - rate) * steps[-1] * trials / (trials - 1)
    return min((_Z * math.sqrt(variance) + fmean(steps) / 2) / len(changes), 1.0)
