"""What a report is about, and the rows, figures and text that every format makes of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from sandbox._text import clip, plural
from sandbox._trace import SavedError, Step
from sandbox.suite import Comparison, GateResult, Results, Summary, Sweep, compare
from sandbox.suite._results.summary import interval_text
from sandbox.suite._text import percent

_MOST_CASES = 5
LONGEST_VALUE = 10_000


@dataclass(frozen=True)
class Report:
    """The first of `runs` is the subject. The others stand beside it, per category."""

    runs: Mapping[str, Results] = field(default_factory=dict)
    sweeps: Sequence[Sweep] = ()
    gate: GateResult | None = None
    baseline: Results | None = None
    gate_only: bool = False  # in JUnit, a failed trial that the gate allows is no failure

    @property
    def results(self) -> Results | None:
        return next(iter(self.runs.values()), None)

    @property
    def title(self) -> str:
        suites = [run.suite for run in self.runs.values()] + [sweep.suite for sweep in self.sweeps]
        return next(filter(None, suites), "Results")

    @cached_property
    def comparison(self) -> Comparison:
        """The runs, and the baseline too unless it is one of them."""
        runs = dict(self.runs)
        if self.baseline is not None and self.baseline not in runs.values():
            runs.setdefault("baseline", self.baseline)
        return compare(runs)


class Figure(NamedTuple):
    name: str
    value: str
    note: str


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def headline(results: Results, summary: Summary) -> Iterator[Figure]:
    yield Figure("Pass rate", percent(summary.pass_rate), f"95% CI {interval_text(summary)}")
    if (k := max(summary.pass_hat, default=1)) > 1:
        yield Figure(f"pass^{k}", percent(summary.pass_hat[k]), f"all {k} trials pass")
        yield Figure(f"pass@{k}", percent(summary.pass_at[k]), f"any of {k} passes")
        yield Figure("Unstable", str(len(summary.unstable)), f"of {plural(summary.cases, 'case')}")
    yield Figure("Mean reward", f"{summary.mean_reward:.3f}", plural(summary.trials, "trial"))
    if cost := summary.cost:
        yield Figure("Cost", _amount(cost.total), f"{_amount(cost.total / cost.count)} a trial")
    if asked := results.requests:
        rest = f"{asked['replayed']:,} replayed, {asked['missed']:,} missed"
        yield Figure("Live requests", f"{asked['live']:,}", rest)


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


def shown(value: Any) -> str:
    """Text as it is, and anything else as Python prints it, with a long list one item a line."""
    if isinstance(value, str) and value.strip():
        return clip(value, LONGEST_VALUE)
    text = repr(value)
    if len(text) > 160 and type(value) is list:
        text = "[" + ",\n ".join(map(repr, value)) + "]"
    return clip(text, LONGEST_VALUE)


def arguments(args: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={clip(repr(value), 1000)}" for name, value in args.items())


def ending(step: Step) -> str:
    """A step's error, its result, or for a stream that failed both."""
    if step.error is None:
        return shown(step.result)
    kind = "" if isinstance(step.error, SavedError) else f"{type(step.error).__name__}: "
    error = clip(f"{kind}{step.error}", LONGEST_VALUE)
    return error if step.result is None else f"{shown(step.result)}\n{error}"
