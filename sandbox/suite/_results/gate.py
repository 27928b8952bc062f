"""Deciding whether a change may ship, with no verdict that chance explains, and how soon."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, count, takewhile
from statistics import NormalDist, fmean
from typing import Any, Literal

from sandbox._errors import SandboxError
from sandbox._text import clip, one_line, plural
from sandbox.scoring._statistics import Counts, chances_of_passes, fisher, fisher_corrected
from sandbox.suite._results.results import Results, Tally, spread_of, tally
from sandbox.suite._text import amount, listed, percent

Trend = Literal["gain", "loss", "noise"]

MARGIN = "margin"
_NOTABLE = 0.1  # the share by which tokens or cost must move to get a note
# It stops where the rest would fail the suite, and each case, with less than this chance divided by
# the number of rounds, since every round is one more chance to stop wrongly.
_RISK = 0.12
_quantile = NormalDist().inv_cdf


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

    `baseline_pass_rate` and its `change` are means over the `compared` cases, which both runs hold.
    `trend` says whether the test of the whole suite finds that change beyond chance, and
    `noise_floor` how far it could go and still be noise. Without a baseline all four are `None`.
    `regressions` fail the gate each by itself, and where the trend is a loss, `falls` are the other
    cases that fell, furthest first.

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
    compared: int = 0

    @property
    def passed(self) -> bool:
        """Whether there is no reason to stop the change."""
        return not self.reasons

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [f"{self._verdict}. Pass rate {percent(self.pass_rate)}.", self._movement]
        lines += [f"- {reason}" for reason in self.reasons]
        moves = {"Fell": self.falls, "Improved": self.improvements}
        lines += [f"{name}: {listed(changes)}." for name, changes in moves.items() if changes]
        return "\n".join(filter(None, [*lines, *(f"Note: {note}" for note in self.notes)]))

    @property
    def _verdict(self) -> str:
        doubt = f"is inconclusive{', which is allowed' if self else ''}"
        return "The gate " + {"pass": "passed", "fail": "failed"}.get(self.status, doubt)

    @property
    def _movement(self) -> str:
        was, change, floor = self.baseline_pass_rate, self.change, self.noise_floor
        if was is None or change is None or floor is None:
            return ""
        now = abs(round(was + change, 12))  # which may have fallen just short of 0 or 1
        return (
            f"The {plural(self.compared, 'case')} in both runs went from {percent(was)} to "
            f"{percent(now)} on average: {change * 100:+.1f} points, with a noise floor of "
            f"{floor * 100:.1f}: {'within the' if self.trend == 'noise' else 'a'} {self.trend}."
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
    max_growth: float | None = None,
) -> GateResult:
    """Judge a run. With neither a `baseline` nor a `min_pass_rate`, every trial must pass.

    Against a baseline it fails where the whole suite, or one case, is worse by an exact test. The
    two tests share `alpha`, so an unchanged agent fails at most that share of the time.

    It also fails on a changed set of cases, but for those tagged `"margin"`; one failed trial of a
    critical case; any miss or broken trial; an empty or unfinished run; a pass rate under
    `min_pass_rate`; a case whose pass rate fell by more than `max_drop`; a total cost over
    `max_cost`; and mean steps, tokens or cost a trial over `max_growth` times the baseline's.
    """
    if not (isinstance(results, Results) and isinstance(baseline, Results | None)):
        raise TypeError("gate takes Results. For a file, pass Results.load(path).")
    if not 0 < alpha < 1:
        raise SandboxError(f"alpha is a chance between 0 and 1, such as 0.05, not {alpha}.")
    for name, share in (("min_pass_rate", min_pass_rate), ("max_drop", max_drop)):
        if share is not None and not 0 <= share <= 1:
            raise SandboxError(f"{name} is a share from 0 to 1, such as 0.8 for 80%, not {share}.")
    if max_growth is not None and not (max_growth > 0 and baseline):
        raise SandboxError("max_growth is a multiple, such as 1.5, of a baseline. Give both.")
    check_max_cost(max_cost)
    reasons = [*_gaps(results, "The run"), *_broken_rules(results, min_pass_rate, max_cost)]
    found, notes = GateResult(), list(_errors(results))
    failed = [f"{case} ({c}/{n})" for case, (c, n) in tally(results.trials).items() if c < n]
    if baseline is not None:
        after, before = shared(results, baseline)
        found = _tested(tally(before.trials), tally(after.trials), alpha / 2, max_drop)
        reasons = [*found.reasons, *reasons, *_gaps(baseline, "The baseline")]
        if results.trials and baseline.trials:
            reasons += _changed_core(results, baseline, bool(after.trials))
        reasons += _grown(before, after, max_growth) if max_growth else ()
        notes += [*_what_was_changed(baseline, results), *_what_else_moved(before, after)]
    elif failed and min_pass_rate is None:
        way_on = "To allow some failures, give a baseline or a minimum pass rate."
        reasons.append(f"Not every trial passed: {listed(failed)}. {way_on}")
    status: Any = "fail" if reasons else "inconclusive" if found.suspects else "pass"
    if found.suspects:
        # A fall from n of n to none has p = 1 / C(2n, n), corrected to at most `cases` times that.
        enough = next(n for n in count(1) if math.comb(2 * n, n) * alpha / 2 >= len(results.cases))
        (notes if allow_inconclusive else reasons).append(
            f"Suspect: {listed(found.suspects)}. Chance could explain that in so few trials. "
            f"{enough} trials a case, in the run and in the baseline, would tell."
        )
    found = replace(found, pass_rate=results.pass_rate, status=status)
    return replace(found, reasons=reasons, notes=tuple(notes))


def check_max_cost(max_cost: float | None) -> None:
    if max_cost is not None and not max_cost >= 0:
        raise SandboxError(f"max_cost is an amount, 0 or more, not {max_cost}.")


def shared(results: Results, baseline: Results) -> tuple[Results, Results]:
    """The parts of a run and a baseline that stand against each other."""
    both = {t.case for t in results.trials} & {t.case for t in baseline.trials}
    # An edited case on the margin is one that went and another that came.
    both -= _margin(results, baseline).intersection(_edited(baseline.cases, results.cases))
    return results._only(both), baseline._only(both)


def _margin(*runs: Results) -> set[str]:
    """The cases that every run which holds them has on its margin."""
    trials = [trial for run in runs for trial in run.trials]
    return {t.case for t in trials} - {t.case for t in trials if MARGIN not in t.tags}


def _tested(before: Tally, after: Tally, level: float, max_drop: float | None) -> GateResult:
    if not (changes := [CaseChange(case, before[case], after[case]) for case in after]):
        return GateResult()
    gains = {change: Fraction(*change.after) - Fraction(*change.before) for change in changes}
    pairs = [(change.before, change.after) for change in changes]
    worse, better = fisher_corrected(pairs), fisher_corrected([(b, a) for a, b in pairs])
    limit = Fraction(1 if max_drop is None else str(max_drop))  # in floats, 4/5 - 3/5 is over 0.2
    regressed = [c for c, p in zip(changes, worse, strict=True) if p <= level or -gains[c] > limit]
    improved = [c for c, p in zip(changes, better, strict=True) if p <= level or gains[c] > limit]
    fell = [change for change in changes if gains[change] < 0 and change not in regressed]
    trend, noise_floor = _trend(pairs, level)
    overall = ["The suite as a whole fell by more than chance explains."] * (trend == "loss")
    return GateResult(
        [*(f"Regressed: {change}." for change in regressed), *overall],
        baseline_pass_rate=fmean(Fraction(*change.before) for change in changes),
        compared=len(changes),
        change=fmean(gains.values()),
        noise_floor=noise_floor,
        regressions=tuple(regressed),
        improvements=tuple(improved),
        suspects=tuple(change for change in fell if gains[change] == -1),
        trend=trend,
        falls=tuple(sorted(fell, key=gains.__getitem__)) if overall else (),
    )


def _trend(pairs: Sequence[tuple[Counts, Counts]], level: float) -> tuple[Trend, float]:
    """The test of the whole suite, and the largest mean change that it would call noise."""
    chances = chances_of_passes(pairs)
    least, most = (  # the totals of passes that chance explains
        totals[sum(tail <= level for tail in accumulate(chances[total] for total in totals))]
        for totals in (sorted(chances), sorted(chances, reverse=True))
    )
    passes = sum(after[0] for _, after in pairs)
    expected = sum(total * chance for total, chance in chances.items())
    one_pass = fmean(1 / before[1] + 1 / after[1] for before, after in pairs)
    floor = abs((least if passes < expected else most) - expected) * one_pass / len(pairs)
    return "loss" if passes < least else "gain" if passes > most else "noise", floor


def _gaps(results: Results, subject: str) -> list[str]:
    gaps = [f"{gap} Resume it." for gap in results._shortfall(subject) if results.missing]
    return gaps if results.trials else [f"{subject} holds no trial."]


def _broken_rules(results: Results, least: float | None, max_cost: float | None) -> Iterator[str]:
    for case, (passes, trials) in tally(t for t in results.trials if t.critical).items():
        if passes < trials:
            yield f"Critical: {one_line(case)} failed {trials - passes} of {trials}."
    for outcome, label in (("miss", "Missed the cassette"), ("broken", "Broken")):
        found = [trial for trial in results.trials if trial.outcome == outcome]
        reasons = {trial.case: trial.reason for trial in reversed(found)}
        for case, (_, trials) in tally(found).items():
            yield one_line(f"{label}: {case}, in {plural(trials, 'trial')}. {reasons[case]}")
    if least is not None and (rate := results.pass_rate) < least:
        yield f"The pass rate is {percent(rate)}, under the minimum of {percent(least)}."
    if max_cost is not None:
        replies = [(trial.case, trial.reply) for trial in results.trials if trial.reply]
        cost = sum(Fraction(str(reply.cost or 0)) for _, reply in replies)
        if math.isfinite(max_cost) and cost > Fraction(str(max_cost)):
            yield f"The run cost {float(cost):g}, over the budget of {max_cost:g}."
        silent = listed({case: None for case, reply in replies if reply.cost is None})
        if silent or not replies:
            problem = f"There is a budget, but no cost was reported for {silent or 'any case'}."
            yield f"{problem} Return Reply(answer, cost=...)."


def _grown(before: Results, after: Results, limit: float) -> Iterator[str]:
    for measure in ("steps", "tokens", "cost"):
        was, now = (spread_of(run.trials, measure) for run in (before, after))
        if was and not now:
            yield f"The baseline reports {measure} and the run does not, so its growth is unknown."
        elif was and now and now.mean > was.mean * limit * (1 + 1e-9):
            yield f"{_moved(measure, was.mean, now.mean)}, over {limit:g} times the baseline's."


def _moved(measure: str, was: float, now: float) -> str:
    return f"The {measure} of a trial went from {amount(was)} to {amount(now)}"


def _changed_core(results: Results, baseline: Results, any_shared: bool) -> Iterator[str]:
    core = {*results.cases, *baseline.cases} - _margin(results, baseline)
    if difference := _changes_among(core, results, baseline):
        way_on = f'If that is meant, save a new one. Cases tagged "{MARGIN}" may come and go.'
        yield f"The cases are not the baseline's ({difference}). {way_on}"
    elif not any_shared:
        yield "No case is in both the run and the baseline. Save a new one."


def _changes_among(cases: set[str], results: Results, baseline: Results) -> str:
    """A run that tags or ids narrowed has not removed the rest."""
    cases = cases & results.cases.keys() if results.selected else cases
    return describe_changes(baseline._only(cases).cases, results._only(cases).cases)


def same_hash(ours: str, theirs: str) -> bool:
    """What follows a dot pins the judges, which results of format 2 did not."""
    return all(a == b for a, b in zip(ours.split("."), theirs.split("."), strict=False))


def _edited(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [case for case in after if not same_hash(before.get(case, after[case]), after[case])]


def describe_changes(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    """How two sets of cases differ, given each case's hash. Empty if they don't."""
    kinds = {
        "added": [case for case in after if case not in before],
        "removed": [case for case in before if case not in after],
        "edited": _edited(before, after),
    }
    return "; ".join(f"{kind}: {listed(cases)}" for kind, cases in kinds.items() if cases)


def _errors(results: Results) -> Iterator[str]:
    """A crash, or a trial past a limit, counts as one more failure, so it could go unseen."""
    errors = [trial for trial in results.trials if trial.outcome == "error"]
    for reason, n in Counter(trial.reason for trial in errors).most_common(3):
        cases = dict.fromkeys(trial.case for trial in errors if trial.reason == reason)
        why = clip(one_line(reason), 300)
        yield f"{plural(n, 'trial')} of {listed(cases)} ended in an error: {why}"


def meta_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for name in {**before, **after}:
        if (was := before.get(name)) != (now := after.get(name)):
            yield one_line(f"{name} went from {clip(repr(was), 80)} to {clip(repr(now), 80)}")


def _what_was_changed(before: Results, after: Results) -> Iterator[str]:
    yield from (f"meta {change}." for change in meta_changes(before.meta, after.meta))
    if difference := _changes_among(_margin(before, after), after, before):
        yield f"The margin changed, and those cases are not compared ({difference})."
    for subject, run in (("The run", after), ("The baseline", before)):
        yield from () if run.missing else run._shortfall(subject)
    if before.seeds and after.seeds:
        seeds = [name for name, seed in after.seeds.items() if before.seeds.get(name, seed) != seed]
    else:  # format 2 has one hash of them all, which also covers the cases and what the mode told
        alike = (before.cases.keys(), before.mode) == (after.cases.keys(), after.mode)
        changed = alike and before.seed and after.seed and before.seed != after.seed
        seeds = ["a world's seed, now= or fault_seed="] if changed else []
    if seeds:
        yield f"The seed changed: {listed(seeds)}."


def _what_else_moved(before: Results, after: Results) -> Iterator[str]:
    for measure in ("tokens", "cost"):
        was, now = (spread_of(run.trials, measure) for run in (before, after))
        if was and now and abs(now.mean - was.mean) > was.mean * _NOTABLE > 0:
            yield f"{_moved(measure, was.mean, now.mean)}: {now.mean / was.mean - 1:+.0%}."
    abstained, wrong = (_rises(before, after, outcome) for outcome in ("abstained", "wrong"))
    if bolder := [case for case in wrong if wrong[case] > 0 > abstained[case]]:
        yield f"Abstentions became wrong answers in {listed(bolder)}."


def _rises(before: Results, after: Results, outcome: Any) -> dict[str, float]:
    """By case, how much the share of trials with this outcome rose."""
    was, now = (tally(run.trials, outcome) for run in (before, after))
    return {c: now[c][0] / now[c][1] - was[c][0] / was[c][1] for c in now if c in was}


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
