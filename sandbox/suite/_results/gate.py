"""Deciding whether a change may ship, with no verdict that chance explains."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from statistics import fmean
from typing import Literal

from sandbox._errors import SandboxError
from sandbox._text import clip, one_line, plural
from sandbox.scoring._statistics import Counts, chances_of_passes, fisher_corrected
from sandbox.suite._results.results import Results
from sandbox.suite._results.summary import tally
from sandbox.suite._text import listed, percent

Trend = Literal["gain", "loss", "noise"]

_NOTABLE = 0.1  # the share by which tokens or cost must move to get a note


@dataclass(frozen=True, slots=True)
class CaseChange:
    """A case's passes and trials, `before` in the baseline and `after` in this run."""

    case: str
    before: Counts
    after: Counts

    def __str__(self) -> str:
        return "{}: {}/{} to {}/{}".format(one_line(self.case), *self.before, *self.after)


@dataclass(frozen=True, slots=True)
class GateResult:
    """What `gate` found. Each of `reasons` stops the change, and `notes` tell what else moved.

    `change` is the mean change in pass rate over the cases that both runs hold. `trend` says
    whether the test of the whole suite finds it beyond chance, and `noise_floor` how far it could
    go and still be noise. Without a baseline all three are `None`. `regressions` fail the gate each
    by itself, and where the trend is a loss, `falls` are the other cases that fell, furthest first.

    `status` is `"inconclusive"` where only `suspects` speak against the run: cases that fell from
    all passes to none, in too few trials to rule out chance.
    """

    reasons: list[str] = field(default_factory=list)
    pass_rate: float = 0.0
    baseline_pass_rate: float | None = None
    change: float | None = None
    noise_floor: float | None = None
    regressions: tuple[CaseChange, ...] = ()
    improvements: tuple[CaseChange, ...] = ()
    suspects: tuple[CaseChange, ...] = ()
    trend: Trend | None = None
    status: Literal["pass", "fail", "inconclusive"] = "pass"
    notes: tuple[str, ...] = ()
    falls: tuple[CaseChange, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether there is no reason to stop the change."""
        return not self.reasons

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [f"{status_text(self)}. Pass rate {percent(self.pass_rate)}.", trend_text(self)]
        lines += [f"- {reason}" for reason in self.reasons]
        moves = {"Fell": self.falls, "Improved": self.improvements}
        lines += [f"{name}: {listed(changes)}." for name, changes in moves.items() if changes]
        return "\n".join(filter(None, [*lines, *(f"Note: {note}" for note in self.notes)]))


def status_text(found: GateResult) -> str:
    if found.status == "inconclusive":
        return f"The gate is inconclusive{', which is allowed' if found else ''}"
    return f"The gate {'passed' if found else 'failed'}"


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
    alpha: float = 0.05,
    allow_inconclusive: bool = False,
    min_pass_rate: float | None = None,
    max_drop: float | None = None,
    max_cost: float | None = None,
) -> GateResult:
    """Judge a run. With neither a `baseline` nor a `min_pass_rate`, every trial must pass.

    Against a baseline it fails where the whole suite, or one case, is worse by an exact test. The
    two tests share `alpha`, so an unchanged agent fails at most that share of the time.

    It also fails on a changed set of cases, one failed trial of a critical case, any miss or broken
    trial, an empty or unfinished run, a pass rate under `min_pass_rate`, a case whose pass rate
    fell by more than `max_drop`, and a total cost over `max_cost`.
    """
    if not (isinstance(results, Results) and isinstance(baseline, Results | None)):
        raise TypeError("gate takes Results. For a file, pass Results.load(path).")
    _check_limits(alpha, min_pass_rate, max_drop, max_cost)
    reasons = [*_gaps(results, "The run"), *_failed_trials(results)]
    if min_pass_rate is not None and results.pass_rate < min_pass_rate:
        reasons.append(
            f"The pass rate is {percent(results.pass_rate)}, under the minimum of "
            f"{percent(min_pass_rate)}."
        )
    if max_cost is not None:
        reasons += _over_budget(results, max_cost)
    found, notes = GateResult(), list(_errors(results))
    if baseline is not None:
        reasons += _gaps(baseline, "The baseline")
        before = _cases_of(baseline, results)
        if results.trials and baseline.trials:
            reasons += _changed_cases(before.cases, results.cases)
        found = _tested(before, results, alpha / 2, max_drop)
        reasons = found.reasons + reasons
        notes += _what_else_moved(before, results)
    elif min_pass_rate is None:
        reasons += _any_failure(results)
    if reasons:
        found = replace(found, status="fail")
    elif found.suspects:
        found = replace(found, status="inconclusive")
    if found.suspects:
        (notes if allow_inconclusive else reasons).append(_doubt(found, len(results.cases), alpha))
    return replace(found, reasons=reasons, pass_rate=results.pass_rate, notes=tuple(notes))


def _check_limits(
    alpha: float, min_pass_rate: float | None, max_drop: float | None, max_cost: float | None
) -> None:
    if not 0 < alpha < 1:
        raise SandboxError(f"alpha is a chance between 0 and 1, such as 0.05, not {alpha}.")
    for name, share in (("min_pass_rate", min_pass_rate), ("max_drop", max_drop)):
        if share is not None and not 0 <= share <= 1:
            raise SandboxError(f"{name} is a share from 0 to 1, such as 0.8 for 80%, not {share}.")
    if max_cost is not None and not max_cost >= 0:
        raise SandboxError(f"max_cost is an amount, 0 or more, not {max_cost}.")


def _cases_of(baseline: Results, results: Results) -> Results:
    """The part of the baseline that a run, which may be selected by tags or ids, stands against."""
    cases = {case: digest for case, digest in baseline.cases.items() if case in results.cases}
    if not results.selected or len(cases) == len(baseline.cases):
        return baseline
    trials = [trial for trial in baseline.trials if trial.case in cases]
    return replace(baseline, trials=trials, cases=cases, seed=None)  # which covers every case


def _tested(
    baseline: Results, results: Results, level: float, max_drop: float | None
) -> GateResult:
    before, after = tally(baseline.trials), tally(results.trials)
    changes = [CaseChange(case, before[case], after[case]) for case in after if case in before]
    if not changes:
        return GateResult(baseline_pass_rate=baseline.pass_rate)
    worse = fisher_corrected([(change.before, change.after) for change in changes])
    better = fisher_corrected([(change.after, change.before) for change in changes])
    # As typed: in floats, 4/5 - 3/5 is more than 0.2.
    limit = Fraction(1 if max_drop is None else str(max_drop))
    regressed = [c for c, p in zip(changes, worse, strict=True) if p <= level or -_gain(c) > limit]
    improved = [c for c, p in zip(changes, better, strict=True) if p <= level or _gain(c) > limit]
    trend, noise_floor = _trend(changes, level)
    reasons = [f"Regressed: {change}." for change in regressed]
    falls: list[CaseChange] = []
    if trend == "loss":
        reasons.append("The suite as a whole fell by more than chance explains.")
        falls = sorted((c for c in changes if _gain(c) < 0 and c not in regressed), key=_gain)
    return GateResult(
        reasons,
        baseline_pass_rate=baseline.pass_rate,
        change=fmean(map(_gain, changes)),
        noise_floor=noise_floor,
        regressions=tuple(regressed),
        improvements=tuple(improved),
        suspects=tuple(
            change for change in changes if _gain(change) == -1 and change not in regressed
        ),
        trend=trend,
        falls=tuple(falls),
    )


def _gain(change: CaseChange) -> Fraction:
    return Fraction(*change.after) - Fraction(*change.before)


def _trend(changes: Sequence[CaseChange], level: float) -> tuple[Trend, float]:
    """The test of the whole suite, and the largest mean change that it would call noise."""
    chances = chances_of_passes([(change.before, change.after) for change in changes])
    least, most = (_first_plausible(chances, level, backwards) for backwards in (False, True))
    passes = sum(change.after[0] for change in changes)
    expected = sum(total * chance for total, chance in chances.items())
    one_pass = fmean(1 / change.before[1] + 1 / change.after[1] for change in changes)
    floor = abs((least if passes < expected else most) - expected) * one_pass / len(changes)
    return "loss" if passes < least else "gain" if passes > most else "noise", floor


def _first_plausible(chances: Mapping[int, float], level: float, backwards: bool) -> int:
    totals = sorted(chances, reverse=backwards)
    tails = itertools.accumulate(chances[total] for total in totals)
    return next(total for total, tail in zip(totals, tails, strict=True) if tail > level)


def _doubt(found: GateResult, cases: int, alpha: float) -> str:
    # A fall from n of n to none has p = 1 / C(2n, n), corrected to at most `cases` times that.
    enough = next(n for n in itertools.count(1) if math.comb(2 * n, n) * alpha / 2 >= cases)
    return (
        f"Suspect: {listed(found.suspects)}. Chance could explain that in so few trials. "
        f"{enough} trials a case, in the run and in the baseline, would tell."
    )


def _any_failure(results: Results) -> Iterator[str]:
    failed = [f"{case} ({c}/{n})" for case, (c, n) in tally(results.trials).items() if c < n]
    if failed:
        yield (
            f"Not every trial passed: {listed(failed)}. To allow some failures, give a baseline or "
            "a minimum pass rate."
        )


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


def _errors(results: Results) -> Iterator[str]:
    """A crash, or a trial past a limit, counts as one more failure, so it could go unseen."""
    errors = [trial for trial in results.trials if trial.outcome == "error"]
    for reason, count in Counter(trial.reason for trial in errors).most_common(3):
        cases = dict.fromkeys(trial.case for trial in errors if trial.reason == reason)
        why = clip(one_line(reason), 300)
        yield f"{plural(count, 'trial')} of {listed(cases)} ended in an error: {why}"


def _what_else_moved(before: Results, after: Results) -> Iterator[str]:
    for name in {**before.meta, **after.meta}:
        if (was := before.meta.get(name)) != (now := after.meta.get(name)):
            yield one_line(f"meta {name} went from {clip(repr(was), 80)} to {clip(repr(now), 80)}.")
    if before.seed and after.seed and before.seed != after.seed:
        yield "The seed changed: a world's seed, now= or fault_seed=."
    for measure in ("tokens", "cost"):
        was, now = _mean(before, measure), _mean(after, measure)
        if was and now is not None and abs(now - was) > was * _NOTABLE:
            rise = now / was - 1
            yield f"The {measure} of a trial went from {was:,.6g} to {now:,.6g}: {rise:+.0%}."
    abstained, wrong = (_rises(before, after, outcome) for outcome in ("abstained", "wrong"))
    if bolder := [case for case in wrong if wrong[case] > 0 > abstained[case]]:
        yield f"Abstentions became wrong answers in {listed(bolder)}."


def _mean(results: Results, measure: str) -> float | None:
    reported = (getattr(trial.reply, measure, None) for trial in results.trials)
    amounts = [amount for amount in reported if amount is not None]
    return fmean(amounts) if amounts else None


def _rises(before: Results, after: Results, outcome: str) -> dict[str, float]:
    """By case, how much the share of trials with this outcome rose."""
    was, now = (tally(run.trials, lambda t: t.outcome == outcome) for run in (before, after))
    return {c: now[c][0] / now[c][1] - was[c][0] / was[c][1] for c in now if c in was}
