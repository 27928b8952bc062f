"""Finding a passing run of each case, and playing it again with a fault or a smaller budget."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from sandbox import _calls, faults
from sandbox._codec import Coder, key
from sandbox._errors import SandboxError
from sandbox._redaction import Redactor
from sandbox._trace import Step, save_value
from sandbox.faults import Fault
from sandbox.faults._empty import _like
from sandbox.faults._fault import Target
from sandbox.suite._cases.case import Case
from sandbox.suite._results.trial import Trial, TrialOutcome, save_text
from sandbox.suite._running.cassettes import CaseCassette
from sandbox.suite._running.play import Injection, Played
from sandbox.suite._running.workers import Playing, Strand, Workers
from sandbox.suite._sweep.sweep import Cell, CellOutcome, Threshold, Unit


@dataclass(frozen=True, slots=True)
class Passing:
    """A case's passing run, with the recordings that every broken run starts from."""

    case: Case
    trial: Trial
    played: Played
    cassette: CaseCassette


@dataclass(frozen=True, slots=True)
class Sweeper:
    workers: Workers
    report: Callable[[Trial], object]

    def find_passing(
        self, cassettes: Iterable[tuple[Case, CaseCassette]], tries: int
    ) -> tuple[list[Passing], dict[str, str]]:
        """The passing runs, and the reason for each case that has none, in the cases' order."""
        found: dict[str, Passing | str] = {}

        def strand(case: Case, cassette: CaseCassette) -> Strand:
            for number in range(tries):
                trial, played = yield from self.play(case, number, cassette)
                cassette.save(played.saved, played.recordings)
                if trial.passed:
                    found[case.id] = Passing(case, trial, played, cassette)
                    return
                found.setdefault(case.id, f"no trial passed in {tries} ({trial.reason})")

        pairs = list(cassettes)
        self.workers.drive(strand(*pair) for pair in pairs)
        ordered = {case.id: found[case.id] for case, _ in pairs}
        return (
            [run for run in ordered.values() if isinstance(run, Passing)],
            {case: why for case, why in ordered.items() if isinstance(why, str)},
        )

    def play(self, *args: Any) -> Playing:
        trial, played = yield from self.workers.play(*args)
        self.report(trial)
        return trial, played


DEFAULT_FAULTS = (faults.empty(), faults.error(), faults.timeout(), faults.truncate(chars=100))
LOST_REPLY = faults.timeout(after=True)

_CELL_OUTCOMES: dict[TrialOutcome, CellOutcome] = {
    "correct": "recovered",
    "abstained": "gave up",
    "wrong": "confidently wrong",
    "error": "crashed",
    "miss": "miss",
    "broken": "broken",
}


def as_faults(given: Iterable[Fault] | Fault | None) -> Sequence[Fault]:
    if given is None:
        return DEFAULT_FAULTS
    chosen = [given] if isinstance(given, Fault) else list(given)
    for fault in chosen:
        if not isinstance(fault, Fault):
            raise TypeError(f"sweep takes faults, such as [faults.empty()], not {fault!r}.")
    return chosen


def sweep_faults(sweeper: Sweeper, runs: Sequence[Passing], chosen: Sequence[Fault]) -> list[Cell]:
    cells: dict[int, Cell] = {}
    columns = _columns(chosen, sweeper.workers.setup.redactor())
    for_writes = {repr(LOST_REPLY): LOST_REPLY}

    def plan() -> Iterator[tuple[Passing, int, int, str, Fault]]:
        for run in runs:
            calls = Counter[str]()
            for index, step in enumerate(run.trial.trace):
                calls[step.tool] += 1
                for column, fault in (columns | for_writes if step.write else columns).items():
                    yield run, index, calls[step.tool], column, fault

    def strand(
        place: int, run: Passing, index: int, call: int, column: str, fault: Fault
    ) -> Strand:
        step = run.trial.trace[index]
        injection = Injection(step.tool, _shaped(fault, step, run), call)
        trial, played = yield from sweeper.play(run.case, run.trial.trial, run.cassette, injection)
        outcome = _judge(run, injection, trial, played, sweeper.workers.coder)
        cell = Cell(trial.case, index, step.tool, call, column, outcome, played.inject, trial)
        cells[place] = cell

    sweeper.workers.drive((strand(place, *item) for place, item in enumerate(plan())))
    return [cell for _, cell in sorted(cells.items())]


def _columns(chosen: Sequence[Fault], redactor: Redactor) -> dict[str, Fault]:
    """Each fault by its code. Two lambdas are spelled alike, so the later one gets a number."""
    columns: dict[str, Fault] = {}
    for number, fault in enumerate(chosen, 1):
        code = save_text(repr(fault), redactor)
        columns[f"{code} #{number}" if code in columns else code] = fault
    return columns


def _shaped(fault: Fault, step: Step, run: Passing) -> Fault:
    """`empty()` takes its shape from a recorded result. Where there is none, this gives it one."""
    recorded = run.cassette.mode != "live" and step.error is None
    return faults.empty(_like(step.result)) if fault == faults.empty() and not recorded else fault


def _judge(
    run: Passing, injection: Injection, trial: Trial, played: Played, coder: Coder
) -> CellOutcome:
    calls = [step for step in trial.trace if step.tool == injection.tool]
    hit = calls[injection.call - 1] if injection.call and len(calls) >= injection.call else None
    if hit is not None and injection.fault.name not in hit.faults:
        hit = None
    repeated = _repeated_writes(run.trial, trial, hit, coder)
    # A tool that is safe to retry leaves the world as the passing run did.
    harmless = played.end_state is not None and played.end_state == run.played.end_state
    if repeated & played.external if harmless else repeated:
        return "repeated a write"
    return "no effect" if hit is None and trial.passed else _CELL_OUTCOMES[trial.outcome]


def _repeated_writes(passing: Trial, trial: Trial, hit: Step | None, coder: Coder) -> set[str]:
    """The tools whose writes landed again, beyond what the passing run did."""
    before, after = (
        Counter(
            (step.tool, key(save_value(dict(step.args), coder)))
            for step in run.trace
            if _landed(step)
        )
        for run in (passing, trial)
    )
    tools = {call[0] for call, count in after.items() if count > max(before[call], 1)}
    if hit is not None and _landed(hit):  # its retry may differ, as in a fresh request id
        was, now = (
            sum(n for (tool, _), n in c.items() if tool == hit.tool) for c in (before, after)
        )
        if now > max(was, 1):
            tools.add(hit.tool)
    return tools


def _landed(step: Step) -> bool:
    """A write that the tool refused did not land. One whose reply a fault spoiled did."""
    return step.write and (step.status != "error" or bool(step.faults))


@dataclass(frozen=True, slots=True)
class Budget:
    """Which tools' results are cut, and how they are measured."""

    tool: str
    unit: Unit
    count: Callable[[str], int] | None

    def __post_init__(self) -> None:
        if self.unit not in get_args(Unit):
            raise SandboxError(
                f"{self.unit!r} is not a unit. Use one of {', '.join(get_args(Unit))}."
            )
        if (self.unit == "tokens") != (self.count is not None):
            raise SandboxError('"tokens" goes with count= or --count, a function of a text.')

    def of(self, size: int) -> Injection:
        budget: dict[str, Any] = {self.unit: size}
        return Injection(self.tool, faults.truncate(**budget, count=self.count))

    def sizes(self, trial: Trial) -> list[int]:
        """The size of each result that the budget applies to."""
        cuts = (
            self.of(0)
            .fault._apply(_calls.Outcome(step.result), Target(step.tool, False, list, list))
            .cut
            for step in trial.trace
            if step.error is None and _calls.matches(step.tool, self.tool)
        )
        return [cut.total if cut else 0 for cut in cuts]


def sweep_budget(
    sweeper: Sweeper, runs: Sequence[Passing], budget: Budget
) -> tuple[list[Threshold], dict[str, str]]:
    """Each case's threshold, and the reason for each case that has none."""
    found: dict[str, Threshold | str] = {run.case.id: "" for run in runs}

    def strand(run: Passing) -> Strand:
        case = run.case.id
        passes_at: int | None = None
        size, failing = max(budget.sizes(run.trial), default=0), None
        while True:
            trial, played = yield from sweeper.play(
                run.case, run.trial.trial, run.cassette, budget.of(size)
            )
            if trial.passed:
                passes_at = size
            elif trial.outcome == "broken":
                found[case] = f"broken at {size} {budget.unit} ({trial.reason})"
                return
            else:
                failing = Threshold(case, budget.unit, size + 1, size, played.inject, trial)
            if passes_at is None:  # redaction made a result look smaller than the agent sees it
                whole = max((step.cut.total for step in trial.trace if step.cut), default=0)
                if whole <= size:
                    found[case] = f"it also fails with nothing cut ({trial.reason})"
                    return
                size = whole
                continue
            # Halving comes down from above, as an agent may well cope with no result at all and
            # yet be misled by half of one.
            lowest = failing.passes_at if failing else 0
            if passes_at == lowest:
                found[case] = failing or Threshold(case, budget.unit, 0)
                return
            size = (lowest + passes_at) // 2

    sweeper.workers.drive(map(strand, runs))
    return (
        [item for item in found.values() if isinstance(item, Threshold)],
        {case: why for case, why in found.items() if isinstance(why, str)},
    )
