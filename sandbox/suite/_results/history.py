"""A folder of results files as one series of runs, and where in it each case fell."""

import datetime as dt
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec

from sandbox import _files
from sandbox._errors import SandboxError
from sandbox._text import clip, one_line, plural
from sandbox.scoring._statistics import Counts, clustered
from sandbox.suite._results.gate import describe_changes, meta_changes
from sandbox.suite._results.results import Results, Tally, rate_text, read_results, spread_of, tally
from sandbox.suite._results.trial import Amount, Count, TrialOutcome, recast
from sandbox.suite._text import Table, amount, listed, table

_ALPHA = 0.05  # how often a history in which nothing changed may show a fall


class _Paid(msgspec.Struct):
    cost: Amount | None = None


class _Brief(msgspec.Struct):
    """What a history reads of a trial. Its trace is passed over, which is most of the file."""

    case: str
    trial: Count
    outcome: TrialOutcome
    reply: _Paid | None = None


class Point(msgspec.Struct):
    """One run. `changes` says how it was not the run before."""

    file: str
    commit: str | None
    started: str | None
    passes: int
    trials: int
    pass_rate: float
    interval: tuple[float, float]
    cost: float | None
    changes: list[str]


class Fall(msgspec.Struct):
    """A case did worse from the run in `file` on, until the run that it was `back` at, if any."""

    case: str
    file: str
    before: Counts
    after: Counts
    back: str | None
    sure: bool  # else it went from all passes to none, in too few trials to rule out chance


@dataclass(frozen=True)
class History:
    suite: str
    case: str | None  # if it follows only one
    runs: list[Point]
    falls: list[Fall]

    def tables(self) -> tuple[Table, Table]:
        """The runs, and the falls."""
        fell, falls, runs = defaultdict(list), [], []
        for fall in self.falls:
            fell[fall.file].append(fall.case + "?" * (not fall.sure))
            counts = ("{}/{}".format(*each) for each in (fall.before, fall.after))
            doubt = "" if fall.sure else "too few trials to rule out chance"
            falls.append([fall.case, fall.file, *counts, fall.back or "", doubt])
        for run in self.runs:
            row = [run.file, (run.commit or "")[:10], run.started or ""]
            row += f"{run.passes}/{run.trials}", rate_text(run)
            row += ["" if run.cost is None else amount(run.cost)]
            runs.append([*row, listed(fell[run.file]), clip("; ".join(run.changes), 500)])
        title = (self.suite or "Results") + ("" if self.case is None else f", case {self.case}")
        columns = ["Run", "Commit", "Started", "Passed", "Rate (95% CI)", "Cost", "Fell", "Changed"]
        return (
            Table(f"{title}: {plural(len(runs), 'run')}", columns, runs),
            Table("Cases that fell", ["Case", "Fell at", "Before", "After", "Back at", ""], falls),
        )

    def __str__(self) -> str:
        (title, columns, runs), falls = self.tables()
        bars = ["", *("#" * round(run.pass_rate * 20) for run in self.runs)]
        chart = table([*r[:5], bar, *r[5:]] for r, bar in zip([columns, *runs], bars, strict=True))
        fell = table([falls.columns, *falls.rows]) if self.falls else "No case fell beyond chance."
        return f"{one_line(title)}\n{chart}\n\n{fell}\n"


class _Run(NamedTuple):
    order: tuple[str, str, str]
    point: Point
    about: Results  # less its trials, which are only counted
    counts: Tally


def read_histories(folder: Path, case: str | None = None) -> tuple[list[History], list[str]]:
    """A history for each suite, or for one `case` of it, and what is wrong with each other file."""
    if not folder.is_dir():
        raise SandboxError(f"{folder} is not a folder. Name one that holds results files.")
    suites, problems = defaultdict(list), []
    for path in sorted(folder.rglob("*")):
        try:
            marker = _files.marker_of(path)
            is_ours = marker == "results" or (not marker and path.suffix == ".jsonl")
            if is_ours and (run := _read(path, path.relative_to(folder).as_posix(), case)):
                suites[run.about.suite].append(run)
            elif is_ours and case is None:
                problems.append(f"{path} holds no trial.")
        except SandboxError as error:
            problems.append(str(error))
    return [_history(suite, case, sorted(suites[suite])) for suite in sorted(suites)], problems


def _read(path: Path, name: str, case: str | None) -> _Run | None:
    header, trials = read_results(path, _Brief)
    run = recast(header, Results, trials=trials, checks={}, checkpoints={}, seeds={})
    run = run if case is None else run._only({case})
    if not (counts := tally(run.trials)):
        return None
    (passes, ran), cost = _sum([*counts.values()]), spread_of(run.trials, "cost")
    changes = ["only some cases were selected"] * run.selected + ["unfinished"] * bool(run.missing)
    figures = passes, ran, passes / ran, clustered([*counts.values()]), cost.total if cost else None
    written = f"{dt.datetime.fromtimestamp(path.stat().st_mtime, dt.UTC):%FT%T.%fZ}"
    point = Point(name, run.commit, run.started, *figures, changes)
    order = run.started or written, written, name
    return _Run(order, point, recast(run, Results, trials=[]), counts)


def _history(suite: str, only: str | None, runs: list[_Run]) -> History:
    meta, cases = runs[0].about.meta, dict[str, str](runs[0].about.cases)
    series = defaultdict[str, dict[str, Counts]](dict)  # by case, and then by file
    for _, point, run, counts in runs:
        now = (cases if run.selected else {}) | dict(run.cases)
        difference = [f"cases {what}" for what in [describe_changes(cases, now)] if what]
        point.changes[:0] = [*meta_changes(meta, run.meta), *difference]
        meta, cases = run.meta, now
        for case in counts:
            series[case][point.file] = counts[case]
    # A case that always ends alike can show no fall, so it costs the others nothing.
    varied = [case for case in series if _fit(_sum([*series[case].values()]))]
    falls = [fall for case in varied for fall in _falls(case, series[case], _ALPHA / len(varied))]
    places = {run.point.file: place for place, run in enumerate(runs)}
    falls.sort(key=lambda fall: places[fall.file])
    return History(suite, only, [run.point for run in runs], falls)


def _falls(case: str, by_file: Tally, level: float) -> Iterator[Fall]:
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
