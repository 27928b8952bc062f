"""The report as GitHub-flavored Markdown, short enough for a job summary or a comment."""

import re
from collections.abc import Iterator, Sequence

from sandbox._text import clip, one_line
from sandbox.suite import Cell, GateResult, Results, Summary, Sweep, Threshold
from sandbox.suite._report.report import Report, compared, headline, swept
from sandbox.suite._results.gate import status_text, trend_text
from sandbox.suite._results.summary import interval_text
from sandbox.suite._sweep.sweep import odds
from sandbox.suite._text import Table, percent

_MOST_ROWS = 50


def render(report: Report) -> str:
    blocks = [f"## {_code(report.title)}"]
    if report.gate is not None:
        blocks += _gate(report.gate)
    if report.results is not None:
        blocks += _results(report.results)
        blocks += [_list(list(map(_code, report.comparison.notes)))]
        blocks += map(_table, compared(report.comparison))
    for name, sweep in report.sweeps.items():
        blocks += _sweep(name, sweep)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _gate(gate: GateResult) -> Iterator[str]:
    yield f"**{status_text(gate)}.** {trend_text(gate)}".rstrip()
    rest = {"Note": gate.notes, "Fell": gate.falls, "Improved": gate.improvements}
    labelled = (f"{name}: {_code(item)}" for name, items in rest.items() for item in items)
    yield _list([*map(_code, gate.reasons), *labelled])


def _results(results: Results) -> Iterator[str]:
    summary = results.summary()
    yield from (f"**{gap}**" for gap in results._shortfall("This run"))
    yield _list([f"{f.name}: **{f.value}** ({f.note})" for f in headline(results, summary)])
    yield ", ".join(f"{n:,} {ending}" for ending, n in summary.endings.items())
    if summary.causes:
        yield "Causes: " + ", ".join(f"{n:,} {cause}" for cause, n in summary.causes.items())
    yield _table(results._failing())


def _sweep(name: str, sweep: Sweep) -> Iterator[str]:
    about = [name, *(f"{key}={value}" for key, value in sweep.meta.items())]
    yield f"## Sweep {' '.join(map(_code, about))}"
    yield from map(_table, swept(sweep))
    yield _list([f"{_code(c.case)}, {c.label}{odds(c)}: {_code(c.inject)}" for c in sweep.failures])
    yield _list([f"Skipped {_code(case)}: {_code(why)}" for case, why in sweep.skipped.items()])


def _cell(value: object) -> str:
    match value:
        case Summary():
            figures = f"{value.passes}/{value.trials}, {interval_text(value)}"
            return f"{percent(value.pass_rate)} ({figures})"
        case Cell():
            return f"**{value.label}**" if value.failed else value.label
        case Threshold():
            return f"{value.fails_at} {value.unit}"
        case float():
            return percent(value)
    text = "" if value is None else str(value)
    return text if re.fullmatch(r"[\d.,/ -]*", text) else _code(text).replace("|", "\\|")


def _code(value: object) -> str:
    """A code span, the one place where no link, mention, emoji or HTML is read."""
    text = one_line(clip(str(value), 500))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text or not text else ""
    return f"{fence}{space}{text}{space}{fence}"


def _list(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items[:_MOST_ROWS]) + _rest(items)


def _table(table: Table) -> str:
    title, columns, rows = table
    lines = (
        "| " + " | ".join(map(_cell, row)) + " |"
        for row in [columns, ["---"] * len(columns), *rows[:_MOST_ROWS]]
    )
    return f"### {title}\n\n" + "\n".join(lines) + _rest(rows) if rows else ""


def _rest(items: Sequence[object]) -> str:
    return f"\n\nAnd {len(items) - _MOST_ROWS:,} more." if len(items) > _MOST_ROWS else ""
