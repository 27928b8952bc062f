"""The report as GitHub-flavored Markdown, short enough for a job summary or a comment."""

import re
from collections.abc import Iterable, Iterator, Sequence

from sandbox._text import clip, one_line, plural
from sandbox.suite import GateResult, Results, Sweep
from sandbox.suite._report.report import Report, headline
from sandbox.suite._results.gate import status_text, trend_text
from sandbox.suite._results.summary import first_failures, interval_text, tally
from sandbox.suite._sweep.sweep import odds
from sandbox.suite._text import percent

_MOST_ROWS = 50


def render(report: Report) -> str:
    blocks = [f"## {_code(report.title)}"]
    if report.gate is not None:
        blocks += _gate(report.gate)
    if report.results is not None:
        blocks += _results(report, report.results)
    for sweep in report.sweeps:
        blocks += _sweep(sweep)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _gate(gate: GateResult) -> Iterator[str]:
    yield f"**{status_text(gate)}.** {trend_text(gate)}".rstrip()
    rest = {"Note": gate.notes, "Fell": gate.falls[:10], "Improved": gate.improvements}
    labelled = (f"{name}: {_code(item)}" for name, items in rest.items() for item in items)
    yield _list([*map(_code, gate.reasons), *labelled])


def _results(report: Report, results: Results) -> Iterator[str]:
    summary, comparison = results.summary(), report.comparison
    if results.missing:
        yield f"**This run is unfinished: it lacks {plural(results.missing, 'trial')}.**"
    yield _list([f"{f.name}: **{f.value}** ({f.note})" for f in headline(results, summary)])
    yield ", ".join(f"{n:,} {ending}" for ending, n in summary.endings.items())
    parts = [(_code(name), part) for name, part in comparison.categories.items()]
    rates = [
        [label]
        + [
            f"{percent(s.pass_rate)} ({s.passes}/{s.trials}, {interval_text(s)})" if s else "none"
            for s in map(part.get, comparison.names)
        ]
        for label, part in [("**all**", comparison.overall), *parts]
    ]
    yield _table(["category", *map(_code, comparison.names)], rates)
    yield _list(list(map(_code, comparison.notes)))
    counts, first = tally(results.trials), first_failures(results.trials)
    failing = [
        [_code(case), "{}/{}".format(*counts[case]), _code(first[case].reason)]
        for case in sorted(counts, key=lambda case: counts[case][0] / counts[case][1])
        if case in first
    ]
    yield _table(["failing case", "passed", "first failure"], failing)
    missed = sorted((rate, name) for name, rate in summary.checkpoints.items() if rate < 1)
    yield _table(["checkpoint", "pass rate"], [[_code(n), percent(rate)] for rate, n in missed])


def _sweep(sweep: Sweep) -> Iterator[str]:
    yield f"### {'Budget' if sweep.thresholds else 'Fault'} sweep"
    rows = [
        [*map(_code, call)]
        + [(f"**{c.label}**" if c.failed else c.label) if c else "" for c in cells]
        for call, cells in sweep._rows().items()
    ]
    yield _table(["case", "call", *map(_code, sweep.faults)], rows)
    yield _list([f"{_code(c.case)}, {c.label}{odds(c)}: {_code(c.inject)}" for c in sweep.failures])
    budgets = [
        [
            _code(t.case),
            str(t.passes_at),
            "never" if t.fails_at is None else str(t.fails_at),
            t.unit,
        ]
        for t in sweep.thresholds
    ]
    yield _table(["case", "passes at", "fails at", "unit"], budgets)
    yield _list([f"Skipped {_code(case)}: {_code(why)}" for case, why in sweep.skipped.items()])


def _code(value: object) -> str:
    """A code span, the one place where no link, mention, emoji or HTML is read."""
    text = one_line(clip(str(value), 500))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text or not text else ""
    return f"{fence}{space}{text}{space}{fence}"


def _list(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items[:_MOST_ROWS]) + _rest(items)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    lines = map(line, [header, ["---"] * len(header), *rows[:_MOST_ROWS]])
    return "\n".join(lines) + _rest(rows) if rows else ""


def _rest(items: Sequence[object]) -> str:
    return f"\n\nAnd {len(items) - _MOST_ROWS:,} more." if len(items) > _MOST_ROWS else ""
