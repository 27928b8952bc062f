"""What a report is about, and the rows that every format makes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sandbox.suite import Cell, Comparison, GateResult, Results, Sweep, Trial, compare


@dataclass(frozen=True, slots=True)
class Report:
    """The first of `runs` is the subject. The others stand beside it, per category."""

    runs: Mapping[str, Results] = field(default_factory=dict)
    sweeps: Sequence[Sweep] = ()
    gate: GateResult | None = None
    baseline: Results | None = None

    @property
    def results(self) -> Results | None:
        return next(iter(self.runs.values()), None)

    @property
    def title(self) -> str:
        suites = [run.suite for run in self.runs.values()] + [sweep.suite for sweep in self.sweeps]
        return next(filter(None, suites), "Results")

    def comparison(self) -> Comparison:
        """The runs, and the baseline too unless it is one of them."""
        runs = dict(self.runs)
        if self.baseline is not None and self.baseline not in runs.values():
            runs.setdefault("baseline", self.baseline)
        return compare(runs)


@dataclass(frozen=True, slots=True)
class CaseRow:
    case: str
    trials: Sequence[Trial]

    @property
    def passes(self) -> int:
        return sum(trial.passed for trial in self.trials)

    @property
    def failure(self) -> Trial | None:
        return next((trial for trial in self.trials if not trial.passed), None)


@dataclass(frozen=True, slots=True)
class CallRow:
    """One call of a sweep. `cells` go by its faults, with `None` where one does not apply."""

    case: str
    step: int
    tool: str
    cells: list[Cell | None]


def case_rows(results: Results) -> list[CaseRow]:
    by_case: dict[str, list[Trial]] = {}
    for trial in results.trials:
        by_case.setdefault(trial.case, []).append(trial)
    return [CaseRow(case, trials) for case, trials in by_case.items()]


def call_rows(sweep: Sweep) -> list[CallRow]:
    by_call: dict[tuple[str, int, str], dict[str, Cell]] = {}
    for cell in sweep.cells:
        by_call.setdefault((cell.case, cell.step, cell.tool), {})[cell.fault] = cell
    faults = sweep.faults
    return [CallRow(*call, list(map(cells.get, faults))) for call, cells in by_call.items()]
