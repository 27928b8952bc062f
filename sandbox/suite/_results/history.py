"""A folder of results files as one series of runs, and where in it each case fell."""

import datetime as dt
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from sandbox import _files
from sandbox._errors import SandboxError
from sandbox._text import plural
from sandbox.scoring._statistics import Counts, clustered
from sandbox.suite._results.gate import describe_changes, meta_changes
from sandbox.suite._results.results import ResultsHeader, read_results
from sandbox.suite._results.summary import Tally, tally
from sandbox.suite._results.trial import Amount, Count, TrialOutcome

_ALPHA = 0.05  # how often a history in which nothing changed may show a fall


class _Paid(msgspec.Struct):
    cost: Amount | None = None


class _Brief(msgspec.Struct):
    """What a history reads of a trial. Its trace is passed over, which is most of the file."""

    case: str
    trial: Count
    outcome: TrialOutcome
    reply: _Paid | None = None

    @property
    def passed(self) -> bool:
        return self.outcome == "correct"


@dataclass(frozen=True, slots=True)
class Point:
    """One run. `changes` says how it was not the run before."""

    file: str
    commit: str | None
    started: str | None
    passes: int
    trials: int
    interval: tuple[float, float]
    cost: float | None
    changes: list[str]

    @property
    def pass_rate(self) -> float:
        return self.passes / self.trials


@dataclass(frozen=True, slots=True)
class Fall:
    """A case did worse from the run in `file` on, until the run that it was `back` at, if any.

    It is not `sure` where it went from all passes to none, in too few trials to rule out chance.
    """

    case: str
    file: str
    before: Counts
    after: Counts
    back: str | None
    sure: bool


class History(NamedTuple):
    suite: str
    case: str | None  # if it follows only one
    runs: list[Point]
    falls: list[Fall]

    @property
    def title(self) -> str:
        names = ", ".join(filter(None, [self.suite, self.case and f"case {self.case}"]))
        return f"{names or 'Results'}: {plural(len(self.runs), 'run')}"


class _Run(NamedTuple):
    order: tuple[str, int, str]
    header: ResultsHeader
    counts: Tally
    cost: float | None
    missing: int


def read_histories(folder: Path, case: str | None = None) -> tuple[list[History], list[str]]:
    """A history for each suite, or for one `case` of it, and what is wrong with each other file."""
    if not folder.is_dir():
        raise SandboxError(f"{folder} is not a folder. Name one that holds results files.")
    suites: dict[str, list[_Run]] = {}
    problems = []
    for path in sorted(folder.rglob("*")):
        try:
            marker = _files.marker_of(path)
            if marker == "results" or (not marker and path.suffix == ".jsonl"):
                run = _read(path, path.relative_to(folder).as_posix(), case)
                if run.counts:
                    suites.setdefault(run.header.suite, []).append(run)
                elif case is None:
                    problems.append(f"{path} holds no trial.")
        except SandboxError as error:
            problems.append(str(error))
    return [_history(suite, case, runs) for suite, runs in sorted(suites.items())], problems


def _read(path: Path, name: str, case: str | None) -> _Run:
    header, trials = read_results(path, _Brief)
    cases = {id: digest for id, digest in header.cases.items() if case in (None, id)}
    trials = [trial for trial in trials if case in (None, trial.case)]
    costs = [trial.reply.cost for trial in trials if trial.reply and trial.reply.cost is not None]
    planned = sum(header.planned.get(id, header.trials_per_case or 0) for id in cases)
    written = path.stat()
    started = header.started or f"{dt.datetime.fromtimestamp(written.st_mtime, dt.UTC):%FT%TZ}"
    return _Run(
        (started, written.st_mtime_ns, name),
        msgspec.structs.replace(header, cases=cases, checks={}, checkpoints={}, seeds={}),
        tally(trials),
        math.fsum(costs) if costs else None,
        max(0, planned - len(trials)),
    )


def _history(suite: str, only: str | None, runs: list[_Run]) -> History:
    runs.sort(key=lambda run: run.order)
    points, meta, cases = [], runs[0].header.meta, dict(runs[0].header.cases)
    for run in runs:
        points.append(_point(run, meta, cases))
        meta, cases = run.header.meta, (cases if run.header.selected else {}) | run.header.cases
    series: dict[str, dict[str, Counts]] = {}  # by case, and then by file
    for point, run in zip(points, runs, strict=True):
        for case, counts in run.counts.items():
            series.setdefault(case, {})[point.file] = counts
    # A case that always ends alike can show no fall, so it costs the others nothing.
    varied = {case: by_file for case, by_file in series.items() if _varies(by_file)}
    falls = [fall for case in varied for fall in _falls(case, varied[case], _ALPHA / len(varied))]
    places = {point.file: place for place, point in enumerate(points)}
    return History(suite, only, points, sorted(falls, key=lambda fall: places[fall.file]))


def _point(run: _Run, meta: Mapping[str, Any], cases: Mapping[str, str]) -> Point:
    header, counts = run.header, list(run.counts.values())
    changes = list(meta_changes(meta, header.meta))
    if header.selected:
        changes.append("only some cases were selected")
        cases = {case: digest for case, digest in cases.items() if case in header.cases}
    changes += [f"cases {what}" for what in [describe_changes(cases, header.cases)] if what]
    changes += ["unfinished"] * bool(run.missing)
    figures = (*_sum(counts), clustered(counts), run.cost)
    return Point(run.order[-1], header.commit, header.started, *figures, changes)


def _varies(by_file: Mapping[str, Counts]) -> bool:
    passes, trials = _sum(list(by_file.values()))
    return 0 < passes < trials


def _falls(case: str, by_file: Mapping[str, Counts], level: float) -> Iterator[Fall]:
    """Find the worst stretch of runs and, if chance does not explain it, look in each part."""
    files, counts = list(by_file), list(by_file.values())
    # Among so many stretches, one is bound to look bad.
    needed = math.log(len(counts) * math.sqrt(len(counts)) / level)
    parts = [(0, len(counts))]
    for low, high in parts:
        start, end = (low + place for place in _worst(counts[low:high]))
        before, inside, later = (_sum(counts[a:b]) for a, b in pairwise((low, start, end, high)))
        outside = _sum([before, later])
        evidence = _fit(inside) + _fit(outside) - _fit(_sum([inside, outside]))
        sure, clean = evidence > needed, not inside[0] and outside[0] == outside[1]
        if sure:
            parts += [(a, b) for a, b in pairwise((low, start, end, high)) if b - a > 1]
        lasting = clean and not later[1] and len(parts) == 1
        if (sure or lasting) and before[0] * inside[1] > inside[0] * before[1]:
            yield Fall(case, files[start], before, inside, files[end] if end < high else None, sure)


def _worst(counts: Sequence[Counts]) -> tuple[int, int]:
    """The stretch that a lower pass rate fits best. Each guess at the rates gives a better one."""
    passes, trials = _sum(counts)
    between, stretch = passes / trials, (0, 0)
    for _ in range(4):
        best = lacking = 0.0
        start = 0
        for place, (passed, ran) in enumerate(counts):
            if lacking <= 0:
                start, lacking = place, 0.0
            if (lacking := lacking + between * ran - passed) > best:
                best, stretch = lacking, (start, place + 1)
        passed, ran = _sum(counts[slice(*stretch)])
        low, high = (passed + 0.5) / (ran + 1), (passes - passed + 0.5) / (trials - ran + 1)
        if not ran or low >= high:
            break
        # The pass rate of a run that both would explain equally well.
        between = math.log((1 - low) / (1 - high)) / math.log(high * (1 - low) / low / (1 - high))
    return stretch


def _fit(counts: Counts) -> float:
    """The log-likelihood of the counts at their own pass rate."""
    passes, trials = counts
    return sum(n * math.log(n / trials) for n in (passes, trials - passes) if n)


def _sum(counts: Sequence[Counts]) -> Counts:
    return sum(passes for passes, _ in counts), sum(trials for _, trials in counts)
