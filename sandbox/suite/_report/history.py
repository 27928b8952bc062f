"""A history as tables, for the terminal and the page."""

from sandbox._text import clip
from sandbox.suite._results.history import Fall, History, Point
from sandbox.suite._results.summary import rate_text
from sandbox.suite._text import Table, amount, listed


def tables(history: History) -> tuple[Table, Table]:
    """The runs, and the falls."""
    fell: dict[str, list[str]] = {}
    for fall in history.falls:
        fell.setdefault(fall.file, []).append(fall.case + "?" * (not fall.sure))
    runs = [[*_run(run), listed(fell.get(run.file, ())), _changes(run)] for run in history.runs]
    columns = ["Run", "Commit", "Started", "Passed", "Rate (95% CI)", "Cost", "Fell", "Changed"]
    falls = [_fall(fall) for fall in history.falls]
    return (
        Table("Runs", columns, runs),
        Table("Cases that fell", ["Case", "Fell at", "Before", "After", "Back at", ""], falls),
    )


def _run(run: Point) -> list[str]:
    cost = "" if run.cost is None else amount(run.cost)
    about = [run.file, (run.commit or "")[:10], run.started or ""]
    return [*about, f"{run.passes}/{run.trials}", rate_text(run), cost]


def _changes(run: Point) -> str:
    return clip("; ".join(run.changes), 500)


def _fall(fall: Fall) -> list[str]:
    counts = ("{}/{}".format(*each) for each in (fall.before, fall.after))
    doubt = "" if fall.sure else "too few trials to rule out chance"
    return [fall.case, fall.file, *counts, fall.back or "", doubt]
