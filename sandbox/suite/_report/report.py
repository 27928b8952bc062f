"""What a report is about, and the rows, figures and text that every format makes of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from sandbox._text import clip, plural
from sandbox._trace import SavedError, Step
from sandbox.suite import Comparison, GateResult, Results, Summary, Sweep, compare
from sandbox.suite._results.gate import shared
from sandbox.suite._results.history import History
from sandbox.suite._results.results import MEASURES, STATISTICS, interval_text
from sandbox.suite._text import Table, amount, percent

BASELINE = "baseline"  # which no run may be named
LONGEST_VALUE = 10_000


@dataclass(frozen=True)
class Report:
    """The first of `runs` is the subject, and the others stand beside it. Each has its name."""

    runs: Mapping[str, Results] = field(default_factory=dict)
    sweeps: Mapping[str, Sweep] = field(default_factory=dict)
    gate: GateResult | None = None
    baseline: Results | None = None
    gate_only: bool = False  # in JUnit, a failed trial that the gate allows is no failure
    histories: Sequence[History] = ()
    problems: Sequence[str] = ()  # with the files that a history leaves out

    @property
    def results(self) -> Results | None:
        return next(iter(self.runs.values()), None)

    @property
    def title(self) -> str:
        parts: list[Any] = [*self.runs.values(), *self.sweeps.values(), *self.histories]
        return next((part.suite for part in parts if part.suite), "Results")

    @cached_property
    def comparison(self) -> Comparison:
        """Beside a baseline, every run is cut to the cases that the gate compares."""
        if self.baseline is None or self.results is None:
            return compare(self.runs)
        before = shared(self.results, self.baseline)[1]
        runs = {name: run._only(before.cases) for name, run in self.runs.items()}
        found, cases = compare(runs | {BASELINE: before}), plural(len(before.cases), "case")
        is_cut = len(before.cases) < max(len(self.baseline.cases), len(self.results.cases))
        scope = [f"These figures are of the {cases} that the gate compares."] if is_cut else []
        return replace(found, notes=(*scope, *found.notes))

    @property
    def tables(self) -> list[Table]:
        """The pass rates and, where there is another run to stand beside, the other figures."""
        return self.comparison._tables()[: None if self.comparison.names[1:] else 2]

    def data(self) -> dict[str, Any]:
        """For `--json`. The traces are only in the results file."""
        return {
            "runs": [{"name": name, **_run_data(run)} for name, run in self.runs.items()],
            "sweeps": [_data(sweep, "passed") for sweep in self.sweeps.values()],
            "comparison": self.comparison if len(self.comparison.names) > 1 else None,
            "gate": None if self.gate is None else _data(self.gate, "passed"),
        }


def _run_data(results: Results) -> dict[str, Any]:
    about = ("suite", "mode", "commit", "started", "meta", "missing", "requests")
    return {name: getattr(results, name) for name in about} | {
        "summary": results.summary(),
        "categories": {name: part.summary() for name, part in results.by("category").items()},
        "cases": [
            {"case": case, "outcomes": [trial.outcome for trial in part.trials]}
            | {"reason": next(filter(None, (trial.reason for trial in part.trials)), None)}
            for case, part in results.by("case").items()
        ],
    }


def _data(record: Any, *properties: str) -> dict[str, Any]:
    names = [each.name for each in fields(record) if each.name not in ("trial", "runs")]
    data = {name: getattr(record, name) for name in (*properties, *names)}
    if isinstance(record, Sweep):
        data["cells"] = [_data(cell, "failed") for cell in record.cells]
        data["thresholds"] = list(map(_data, record.thresholds))
    return data


def headline(results: Results, summary: Summary) -> Iterator[tuple[str, str, str]]:
    """Each figure's name, its value and a note."""
    yield "Pass rate", percent(summary.pass_rate), f"95% CI {interval_text(summary)}"
    if (k := max(summary.pass_hat, default=1)) > 1:
        yield f"pass^{k}", percent(summary.pass_hat[k]), f"all {k} trials pass"
        yield f"pass@{k}", percent(summary.pass_at[k]), f"any of {k} passes"
        yield "Unstable", str(len(summary.unstable)), f"of {plural(summary.cases, 'case')}"
    yield "Mean reward", f"{summary.mean_reward:.3f}", plural(summary.trials, "trial")
    if cost := summary.cost:
        yield "Cost", amount(cost.total), f"{amount(cost.mean)} a trial"
    if asked := results.requests:
        rest = f"{asked['replayed']:,} replayed, {asked['missed']:,} missed"
        yield "Live requests", f"{asked['live']:,}", rest


def details(results: Results, summary: Summary) -> list[Table]:
    spreads = {measure: spread for measure in MEASURES if (spread := getattr(summary, measure))}
    usage = [[name, *(amount(getattr(s, n)) for n in STATISTICS)] for name, s in spreads.items()]
    uses = [[name, u.calls, u.empty, u.errors, u.faulted] for name, u in summary.tools.items()]
    repeats = [[k, percent(summary.pass_at[k]), percent(x)] for k, x in summary.pass_hat.items()]
    steps = (step for trial in results.trials for step in trial.trace)
    labels = {f"{k}: {v}": {str(k): v} for step in steps for k, v in step.labels.items()}
    failed = [[c, name, n] for name in labels for c, n in results.failed_calls(**labels[name])]
    breaks = list(summary.first_breaks.items())
    return [
        Table("Where chains first break", ["Checkpoint or rule", "Trials"], breaks),
        Table("Per trial", ["Measure", *STATISTICS], usage),
        Table("Repeated trials", ["k", "pass@k", "pass^k"], repeats if len(repeats) > 1 else []),
        Table("Calls that did not help, by tool label", ["Case", "Label", "Calls"], failed),
        Table("Tool use", ["Tool", "Calls", "Empty", "Errors", "Faulted"], uses),
    ]


def swept(sweep: Sweep) -> list[Table]:
    """A cell holds text, a `Cell`, a failing `Threshold`, or `None`."""
    cells = [[*call, *row] for call, row in sweep._rows().items()]
    faults = (fault.removeprefix("faults.") for fault in sweep.faults)
    sizes = [
        [t.case, f"{t.passes_at} {t.unit}", t if t.trial else "never"] for t in sweep.thresholds
    ]
    return [
        Table("Fault sweep", ["Case", "Call", *faults], cells),
        Table("Budget sweep", ["Case", "Passes at", "Fails at"], sizes),
    ]


def shown(value: Any) -> str:
    """Text as it is, and anything else as Python prints it, with a long list one item a line."""
    text = value if isinstance(value, str) and value.strip() else repr(value)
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
