"""A summary as headline figures and small tables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from sandbox._text import plural
from sandbox.suite import Results, Summary
from sandbox.suite._results.summary import interval_text
from sandbox.suite._text import percent

_MOST_CASES = 5


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    value: str
    note: str


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def headline(summary: Summary) -> Iterator[Figure]:
    yield Figure("Pass rate", percent(summary.pass_rate), f"95% CI {interval_text(summary)}")
    if (k := max(summary.pass_hat, default=1)) > 1:
        yield Figure(f"pass^{k}", percent(summary.pass_hat[k]), f"all {k} trials pass")
        yield Figure(f"pass@{k}", percent(summary.pass_at[k]), f"any of {k} passes")
        yield Figure("Unstable", str(len(summary.unstable)), f"of {plural(summary.cases, 'case')}")
    yield Figure("Mean reward", f"{summary.mean_reward:.3f}", plural(summary.trials, "trial"))
    if cost := summary.cost:
        yield Figure("Cost", _amount(cost.total), f"{_amount(cost.total / cost.count)} a trial")


def tables(results: Results, summary: Summary) -> list[Table]:
    measures: list[tuple[str, Callable[[float], str]]] = [
        ("steps", "{:,.0f}".format),
        ("tokens", "{:,.0f}".format),
        ("cost", _amount),
        ("seconds", "{:,.3f}".format),
    ]
    spreads = [
        [name, *map(show, (spread.p50, spread.p99, spread.max, spread.total))]
        for name, show in measures
        if (spread := getattr(summary, name))
    ]
    uses = [[name, u.calls, u.empty, u.errors, u.faulted] for name, u in summary.tools.items()]
    repeats = [[k, percent(summary.pass_at[k]), percent(x)] for k, x in summary.pass_hat.items()]
    return [
        Table(
            "Where chains first break",
            ["Checkpoint or rule", "Trials"],
            [*summary.first_breaks.items()],
        ),
        Table("Per trial", ["Measure", "p50", "p99", "Max", "Total"], spreads),
        Table("Repeated trials", ["k", "pass@k", "pass^k"], repeats if len(repeats) > 1 else []),
        _failed_calls(results),
        Table("Tool use", ["Tool", "Calls", "Empty", "Errors", "Faulted"], uses),
    ]


def _failed_calls(results: Results) -> Table:
    """For each label that tools carry, the cases where those tools failed most."""
    steps = (step for trial in results.trials for step in trial.trace if step.status != "ok")
    labels = {f"{k}: {v}": {str(k): v} for step in steps for k, v in step.labels.items()}
    rows = [
        [case, name, calls]
        for name, label in labels.items()
        for case, calls in results.failed_calls(**label)[:_MOST_CASES]
    ]
    return Table("Failed calls by tool label", ["Case", "Label", "Failed calls"], rows)


def _amount(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:.3g}"
