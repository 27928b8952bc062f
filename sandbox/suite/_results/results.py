"""The trials of a run, with their figures and what they were run from."""

import math
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import msgspec

from sandbox import _files
from sandbox._codec import Codec, Coder
from sandbox._errors import CassetteMiss, SandboxError
from sandbox._redaction import Redactor
from sandbox._text import one_line, plural
from sandbox.scoring import pass_at_k, pass_hat_k
from sandbox.scoring._chain import CAUSES, Cause
from sandbox.scoring._statistics import Counts, clustered
from sandbox.suite._results import trial as stored
from sandbox.suite._results.trial import OUTCOMES, Count, SavedTrial, Trial, TrialOutcome, recast
from sandbox.suite._text import Table, amount, listed, percent, table

Tally = dict[str, Counts]  # by case

MEASURES: dict[str, Callable[[Trial], float | None]] = {
    "steps": lambda trial: len(trial.trace),
    "tokens": lambda trial: getattr(trial.reply, "tokens", None),
    "cost": lambda trial: getattr(trial.reply, "cost", None),
    "seconds": lambda trial: trial.seconds,
}
STATISTICS = ("mean", "p50", "p99", "max", "total")
_LARGEST_K = 10
H = TypeVar("H")

RESULTS = _files.Kind("results", "a results file", "run the suite again")

_FIELDS = ("case", "category", "cause", "critical", "outcome", "passed", "tags", "trial")
_FAILURES_SHOWN = 20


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


def _summarize(results: "Results") -> Summary:
    confident = is_confident(trials := results.trials, results.tells_abstention)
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
        pass_at={k: _mean_over_cases(pass_at_k, cases, k) for k in ks},
        pass_hat={k: _mean_over_cases(pass_hat_k, cases, k) for k in ks},
        mean_reward=math.fsum(trial.reward for trial in trials) / (len(trials) or 1),
        outcomes={outcome: outcomes[outcome] for outcome in OUTCOMES},
        unstable=tuple(case for case, (passes, count) in cases.items() if 0 < passes < count),
        first_breaks=dict(breaks.most_common()),
        **{measure: spread_of(trials, measure) for measure in MEASURES},
        tools={
            tool: ToolUse(calls, statuses[tool, "empty"], statuses[tool, "error"], faulted[tool])
            for tool, calls in Counter(step.tool for step in steps).most_common()
        },
        checkpoints=_checkpoint_rates(trials, cases, results.checkpoints),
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


def _mean_over_cases(estimator: Callable[[int, int, int], float], cases: Tally, k: int) -> float:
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


class ResultsHeader(msgspec.Struct):
    """`meta` holds stored trees, and `cases` each case's hash, in the order of the suite."""

    suite: str
    cases: dict[str, str]
    trials_per_case: Count | None = None
    mode: str | None = None
    commit: str | None = None
    seed: str | None = None
    started: str | None = None
    meta: dict[str, Any] = {}
    selected: bool = False
    tells_abstention: bool = False
    checks: dict[str, list[str]] = {}
    checkpoints: dict[str, list[str]] = {}
    planned: dict[str, Count] = {}
    seeds: dict[str, str] = {}
    sources: dict[str, dict[str, str]] = {}  # only for resuming, so `Results` has none


@dataclass(frozen=True, repr=False)
class Results:
    """A run's `trials`, by case and then by number. `print(results)` gives its figures.

    The rest says what was run: the `commit`, the user's `meta`, a hash of each of the `cases` and
    of each of their `checks`, and the names of their `checkpoints`. `seed` is a hash of the worlds,
    `now` and `fault_seed`, and `seeds` has one for each of those that was known. `planned` holds
    the cases that were to have other than `trials_per_case` trials. `selected` says that tags or
    ids narrowed the run, and `tells_abstention` that the suite had `abstained=`.
    """

    trials: Sequence[Trial]
    _: KW_ONLY
    suite: str = ""
    meta: Mapping[str, Any] = field(default_factory=dict)
    commit: str | None = None
    mode: str | None = None
    started: str | None = None
    seed: str | None = None
    cases: Mapping[str, str] = field(default_factory=dict)
    trials_per_case: int | None = None
    selected: bool = False
    tells_abstention: bool = False
    checks: Mapping[str, list[str]] = field(default_factory=dict)
    checkpoints: Mapping[str, list[str]] = field(default_factory=dict)
    planned: Mapping[str, int] = field(default_factory=dict)
    seeds: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        trials = list(self.trials)
        cases = {**self.cases, **{t.case: "" for t in trials if t.case not in self.cases}}
        places = {case: place for place, case in enumerate(cases)}
        trials.sort(key=lambda trial: (places[trial.case], trial.trial))
        object.__setattr__(self, "trials", trials)
        object.__setattr__(self, "cases", cases)

    @property
    def missing(self) -> int:
        """How many of the planned trials are absent, as after a run was killed."""
        plan = {case: self.planned.get(case, self.trials_per_case or 0) for case in self.cases}
        return sum(plan.values()) - sum(trial.trial < plan[trial.case] for trial in self.trials)

    @property
    def pass_rate(self) -> float:
        """The share of trials that passed, or 0 if there are none."""
        return sum(trial.passed for trial in self.trials) / (len(self.trials) or 1)

    @property
    def requests(self) -> Counter[str]:
        """How many HTTP requests were `"live"`, `"replayed"` and `"missed"`."""
        return sum((Counter(trial.requests) for trial in self.trials), Counter())

    def pass_at(self, k: int) -> float:
        """The chance that at least one of `k` trials of a case passes, as a mean over cases."""
        return _mean_over_cases(pass_at_k, tally(self.trials), k)

    def pass_hat(self, k: int) -> float:
        """The chance that all of `k` trials of a case pass, as a mean over cases."""
        return _mean_over_cases(pass_hat_k, tally(self.trials), k)

    def summary(self) -> Summary:
        """Every figure of these trials."""
        return _summarize(self)

    def by(self, field: str) -> dict[Any, "Results"]:
        """Split the trials by one of their fields, such as `"category"`, or a key of their `meta`.

        By `"tags"`, a trial is in the part for each tag that it has.
        """
        keys = dict.fromkeys(key for trial in self.trials for key in trial.meta)
        if self.trials and field not in _FIELDS and field not in keys:
            raise SandboxError(f"Trials have no {field!r}. Use {', '.join([*_FIELDS, *keys])}.")
        parts: dict[Any, list[Trial]] = {}
        for trial in self.trials:
            value = getattr(trial, field) if field in _FIELDS else trial.meta.get(field)
            for item in value if isinstance(value, tuple | list) else [value]:
                parts.setdefault(item, []).append(trial)
        return {value: self._part(trials) for value, trials in parts.items()}

    def failed_calls(self, **labels: Any) -> list[tuple[str, int]]:
        """Rank cases by their empty or failed calls to tools that have these `labels`.

        `failed_calls(tier="fallback")` tells which tools are worth building next. With labels,
        every such call in a trial that failed counts too. Injected faults and misses never do.
        """
        return Counter(
            trial.case
            for trial in self.trials
            for step in trial.trace
            if (step.status != "ok" or (labels and not trial.passed))
            and not (step.faults or isinstance(step.error, CassetteMiss))
            and labels.items() <= step.labels.items()
        ).most_common()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a results file, as `suite.run(out=...)` does."""
        header = recast(self, ResultsHeader, meta=stored.save_meta(self.meta, Coder(), Redactor()))
        _files.write_lines(Path(path), RESULTS, header, map(stored.save_again, self.trials))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, types: Iterable[Codec | type] = ()) -> "Results":
        """Read a results file. A value whose class is not at hand stays as tagged JSON."""
        (header, saved), coder = read_results(Path(path)), Coder(types)
        return with_trials(header, [stored.load_trial(row, coder) for row in saved], coder)

    def __repr__(self) -> str:
        passes = sum(trial.passed for trial in self.trials)
        return f"<Results of {self.suite!r}: {passes} of {len(self.trials)} trials passed>"

    def __str__(self) -> str:
        facts = [plural(len(self.cases), "case"), self.mode, self.commit and self.commit[:10]]
        facts += [f"{name}={value}" for name, value in self.meta.items()]
        title = f"{one_line(self.suite or 'Results')}: {listed(filter(None, facts))}"
        title = "\n".join([title, *self._shortfall("This run")])
        if asked := self.requests:
            real = sum(step.source == "live" for trial in self.trials for step in trial.trace)
            counts = (f"{asked[kind]:,} {kind}" for kind in ("live", "replayed", "missed"))
            title += f"\nRequests: {', '.join(counts)}. Tools: {plural(real, 'real call')}."
        rates = [["category", "passed", "rate", "reward"]]
        for name, s in ((name, part.summary()) for name, part in self.by("category").items()):
            rates.append([name, f"{s.passes}/{s.trials}", rate_text(s), f"{s.mean_reward:.3f}"])
        parts = [title, str(self.summary()), *[table(rates)] * (len(rates) > 2)]
        if (failing := self._failing()).rows:
            rest = len(failing.rows[_FAILURES_SHOWN:])
            more = f"\nand {rest:,} more" if rest else ""
            parts.append(table([failing.columns, *failing.rows[:_FAILURES_SHOWN]]) + more)
        return "\n\n".join(parts)

    def _shortfall(self, subject: str) -> Iterator[str]:
        """A sentence on the trials that it lacks, if it does."""
        if self.missing:
            yield f"{subject} is unfinished: it lacks {plural(self.missing, 'trial')}."
        elif saved := sum(max(0, (self.trials_per_case or 0) - n) for n in self.planned.values()):
            yield f"{subject} stopped early to pass its gate, which saved {plural(saved, 'trial')}."

    def _only(self, cases: Container[str]) -> "Results":
        kept = {case: digest for case, digest in self.cases.items() if case in cases}
        return replace(self, trials=[t for t in self.trials if t.case in cases], cases=kept)

    def _part(self, trials: list[Trial]) -> "Results":
        cases = {trial.case: self.cases[trial.case] for trial in trials}
        return replace(self, trials=trials, cases=cases, trials_per_case=None, planned={})

    def _failing(self) -> Table:
        """The cases that did not always pass, worst first."""
        first = {trial.case: trial for trial in reversed(self.trials) if not trial.passed}
        counts = sorted(tally(self.trials).items(), key=lambda item: item[1][0] / item[1][1])
        rows = [
            [case, f"{passes}/{count}", first[case].outcome, first[case].reason]
            for case, (passes, count) in counts
            if case in first
        ]
        return Table("Failing cases", ["case", "passed", "first failure", ""], rows)


def read_records(
    path: Path, kind: _files.Kind, header_type: type[H], record_type: Any
) -> tuple[H, list[Any]]:
    """Only results grow line by line, so only there may a killed run have torn the last."""
    records, decode = list[Any](), msgspec.json.Decoder(record_type).decode
    header = _files.read_lines(
        path, kind, header_type, lambda text, _: records.append(decode(text)), torn=kind is RESULTS
    )
    if header is None:
        problem = "it is empty, or no line ends in LF" if path.exists() else "there is no such file"
        raise SandboxError(f"Can't read {path}: {problem}. Check the path, or {kind.remake}.")
    return header, records


def read_results(path: Path, record: type = SavedTrial) -> tuple[ResultsHeader, list[Any]]:
    header, saved = read_records(path, RESULTS, ResultsHeader, record)
    for (case, trial), count in Counter((row.case, row.trial) for row in saved).most_common(1):
        if count > 1:
            raise SandboxError(
                f"{path} holds trial {trial} of {case!r} {count} times, which would skew every "
                "figure. Give each run a file of its own."
            )
    return header, saved


def with_trials(header: ResultsHeader, trials: Sequence[Trial], coder: Coder) -> Results:
    return recast(header, Results, trials=trials, meta=stored.load_meta(header.meta, coder))
