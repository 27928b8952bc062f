"""The report as GitHub-flavored Markdown, short enough for a job summary or a comment."""

import re
from collections.abc import Iterator, Sequence

from sandbox._text import clip, one_line
from sandbox.suite import Cell, Summary, Threshold
from sandbox.suite._report.report import Report, headline, swept
from sandbox.suite._results.results import interval_text
from sandbox.suite._sweep.sweep import odds
from sandbox.suite._text import Table, percent

_MOST_ROWS = 50


def render(report: Report) -> str:
    return "\n\n".join([f"## {_code(report.title)}", *filter(None, _blocks(report))]) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    if (gate := report.gate) is not None:
        yield f"**{gate._verdict}.** {gate._movement}".rstrip()
        rest = {"": gate.reasons, "Note: ": gate.notes, "Fell: ": gate.falls}
        rest["Improved: "] = gate.improvements
        yield _lines([f"- {label}{_code(item)}" for label in rest for item in rest[label]])
    if (results := report.results) is not None:
        summary = results.summary()
        yield from (f"**{gap}**" for gap in results._shortfall("This run"))
        yield _lines(["- {}: **{}** ({})".format(*figure) for figure in headline(results, summary)])
        yield ", ".join(f"{n:,} {ending}" for ending, n in summary.endings.items())
        causes = ", ".join(f"{n:,} {cause}" for cause, n in summary.causes.items())
        yield causes and f"Causes: {causes}"
        yield _table(results._failing())
        yield _lines([f"- {_code(note)}" for note in report.comparison.notes])
        yield from map(_table, report.tables)
    for name, sweep in report.sweeps.items():
        about = [name, *(f"{key}={value}" for key, value in sweep.meta.items())]
        yield f"## Sweep {' '.join(map(_code, about))}\n\n{sweep._totals()}"
        yield from map(_table, swept(sweep))
        yield _lines(list(map(_reproduction, sweep.failures)))
        yield _lines([f"- Skipped {_code(c)}: {_code(why)}" for c, why in sweep.skipped.items()])


def _reproduction(cell: Cell) -> str:
    lines = map(_code, cell.inject.split("\n") if cell.after else [cell.inject])
    return f"- {_code(cell.case)}, {cell.label}{odds(cell)}: {' and '.join(lines)}"


def _cell(value: object) -> str:
    match value:
        case Summary(passes=passes, trials=trials):
            return f"{percent(value.pass_rate)} ({passes}/{trials}, {interval_text(value)})"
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
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _table(table: Table) -> str:
    rows = [table.columns, ["---"] * len(table.columns), *table.rows]
    head, rule, *lines = (f"| {' | '.join(map(_cell, row))} |" for row in rows)
    return f"### {table.title}\n\n{head}\n{rule}\n{_lines(lines)}" if lines else ""


def _lines(lines: Sequence[str]) -> str:
    more = f"\n\nAnd {len(lines) - _MOST_ROWS:,} more." if len(lines) > _MOST_ROWS else ""
    return "\n".join(lines[:_MOST_ROWS]) + more
