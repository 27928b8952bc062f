"""Breaking each call of a passing run with each fault."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from sandbox import faults
from sandbox._codec import Coder, key
from sandbox._redaction import Redactor
from sandbox._trace import Step, save_value
from sandbox.faults import Fault
from sandbox.faults._empty import _like
from sandbox.suite._results.saved import save_text
from sandbox.suite._results.trial import Outcome, Trial
from sandbox.suite._running.play import Injection, Played
from sandbox.suite._running.schedule import Strand, drive
from sandbox.suite._sweep.passing import Passing, Sweeper
from sandbox.suite._sweep.sweep import Cell, CellOutcome

DEFAULT_FAULTS = (faults.empty(), faults.error(), faults.timeout(), faults.truncate(chars=100))
LOST_REPLY = faults.timeout(after=True)

_CELL_OUTCOMES: dict[Outcome, CellOutcome] = {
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
    columns = _columns(chosen, Redactor(sweeper.stage.setup.options.get("redact", ())))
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
    ) -> Strand[Played]:
        step = run.trial.trace[index]
        injection = Injection(step.tool, _shaped(fault, step, run), call)
        trial, played = yield from sweeper.again(run, injection)
        outcome = _judge(run, injection, trial, played, sweeper.stage.coder)
        cell = Cell(trial.case, index, step.tool, call, column, outcome, played.inject, trial)
        cells[place] = cell

    drive((strand(place, *item) for place, item in enumerate(plan())), sweeper.stage.executor)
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
    recorded = run.shelf.mode != "live" and step.error is None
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
