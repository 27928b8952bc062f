"""Finding a passing run of each case, and playing it again with a fault or a smaller budget."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from sandbox import faults
from sandbox._calls import Outcome, matches
from sandbox._codec import Coder, key
from sandbox._errors import SandboxError
from sandbox._redaction import Redactor
from sandbox._trace import Step, Trace, save_value
from sandbox.faults import Fault
from sandbox.faults._fault import Target
from sandbox.faults._results import emptied
from sandbox.scoring._statistics import fisher
from sandbox.suite._cases.case import Case, require_positive
from sandbox.suite._results.summary import is_confident, wording
from sandbox.suite._results.trial import Trial, save_text
from sandbox.suite._running.cassettes import CaseCassette, Recordings, file_name, keep_for_sweeps
from sandbox.suite._running.plan import Injection, Played
from sandbox.suite._running.workers import Playing, Strand, Workers
from sandbox.suite._sweep.sweep import Cell, CellOutcome, Threshold, Unit

DEFAULT_FAULTS = (faults.empty(), faults.error(), faults.timeout(), faults.truncate(chars=100))
LOST_REPLY = faults.timeout(after=True)

# A failing cell and its controls are compared at each of these numbers of trials. The level is
# low as a sweep has many cells, and 5 against 5 can still reach it.
_LOOKS = (5, 10, 20)
_ALPHA = 0.005
_HOPEFUL = 0.25  # above this p-value, more trials are not worth their cost

_CELL_OUTCOMES: dict[str, CellOutcome] = {
    "correct": "recovered",
    "abstained": "gave up",
    "error": "crashed",
    "no answer": "no answer",
    "over budget": "over budget",
    "miss": "miss",
    "broken": "broken",
}
_HELD = ("recovered", "gave up")
_CERTAIN = ("repeated a write", "broken", "miss", "external call")  # which no control explains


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
    external: bool

    def find_passing(
        self, cassettes: Iterable[tuple[Case, CaseCassette]], tries: int
    ) -> tuple[list[Passing], dict[str, str]]:
        """The passing runs, and the reason for each case that has none, in the cases' order."""
        require_positive("tries", tries)
        pairs = list(cassettes)
        found: dict[str, Passing | str] = {case.id: "" for case, _ in pairs}

        def strand(case: Case, cassette: CaseCassette) -> Strand:
            # A live run is recorded on the side, so that its external calls need not be repeated.
            aside = cassette.mode == cassette.http == "live" and not self.external
            aside &= not self.workers.setup.offline
            for number in range(tries):
                used = cassette
                if aside:
                    used = CaseCassette(Path(file_name(case.id)), "record", "live", keep=False)
                    used.now, used.draft = cassette.now, Recordings()
                trial, played = yield from self._play(case, number, used)
                if aside and trial.outcome == "broken":  # perhaps at what only a cassette refuses
                    aside, used = False, cassette
                    trial, played = yield from self._play(case, number, used)
                if played.saved:
                    used.save(played.recordings)
                if trial.passed:
                    found[case.id] = _passing(Passing(case, trial, played, used), cassette)
                    return
                found[case.id] = found[case.id] or f"no trial passed in {tries} ({trial.reason})"

        self.workers.drive(strand(*pair) for pair in pairs)
        return (
            [run for run in found.values() if isinstance(run, Passing)],
            {case: why for case, why in found.items() if isinstance(why, str)},
        )

    def again(self, run: Passing, injection: Injection) -> Playing:
        """A recorded model is followed up to the fault. Any other agent plays a later trial."""
        number = run.trial.trial + (injection.sample if run.cassette.http == "live" else 0)
        return self._play(
            run.case, number, run.cassette, replace(injection, external=self.external)
        )

    def _play(self, case: Case, number: int, cassette: CaseCassette, *more: Injection) -> Playing:
        trial, played = yield from self.workers.play(case, number, cassette, *more)
        if played.recordings and cassette.path and "live" in trial.requests:
            keep_for_sweeps(played.recordings, cassette.path)
        self.report(trial)
        return trial, played


def _passing(run: Passing, cassette: CaseCassette) -> Passing | str:
    """A live run goes on from what was recorded on the side only if it made an external call."""
    steps, unknown = run.trial.trace, run.played.unknown
    if run.cassette is cassette:
        return run
    if not any(step.tool in run.played.external for step in steps):
        # A cassette takes a call of unknown effect for a write, as a live run does not.
        live = (replace(step, write=step.write and step.tool not in unknown) for step in steps)
        return replace(run, trial=replace(run.trial, trace=Trace(live)), cassette=cassette)
    if unknown:
        return (
            f"its external calls must be replayed, and the effects of {min(unknown)} are unknown. "
            "Pass world= to the suite or writes=[...] to wrap, or sweep with external=True"
        )
    return run


def as_faults(given: Iterable[Fault] | Fault | None) -> Sequence[Fault]:
    if given is None:
        return DEFAULT_FAULTS
    chosen = [given] if isinstance(given, Fault) else list(given)
    for fault in chosen:
        if not isinstance(fault, Fault):
            raise TypeError(f"sweep takes faults, such as [faults.empty()], not {fault!r}.")
    return chosen


class _Try(NamedTuple):
    outcome: CellOutcome
    trial: Trial
    inject: str


@dataclass(slots=True)
class _Tries:
    """The trials of one cell, or the controls that it is compared with."""

    run: Passing
    injection: Injection
    judged: list[_Try] = field(default_factory=list)  # those in which the fault changed something
    idle: _Try | None = None  # the first in which it did not
    played: int = 0

    def counts(self) -> tuple[int, int]:
        return sum(each.outcome in _HELD for each in self.judged), len(self.judged)

    def worst(self) -> _Try:
        order = [*_CERTAIN, None, *reversed(_HELD)]
        ranked = sorted(
            self.judged, key=lambda t: order.index(t.outcome if t.outcome in order else None)
        )
        first = ranked[0] if ranked else self.idle
        assert first is not None
        return first

    def up_to(self, count: int, sweeper: Sweeper) -> Strand:
        """An agent that varies may never get to the call, which earns it a few more trials."""
        spare, injection = count + 2, self.injection
        while self.played < count + (spare if len(self.judged) < count else 0):
            sample, self.played = self.played, self.played + 1
            trial, played = yield from sweeper.again(self.run, replace(injection, sample=sample))
            outcome = _judge(self.run, injection, trial, played, sweeper.workers.coder)
            if outcome != "no effect":
                self.judged.append(_Try(outcome, trial, played.inject))
                continue
            self.idle = self.idle or _Try(outcome, trial, played.inject)
            if replace(injection, fault=None).landed(trial.trace) and not self.judged:
                spare = 0


def sweep_faults(
    sweeper: Sweeper, runs: Sequence[Passing], chosen: Sequence[Fault], trials: int
) -> list[Cell]:
    columns = _columns(chosen, sweeper.workers.setup.redactor())
    for_writes = {repr(LOST_REPLY): LOST_REPLY}
    cells: list[tuple[int, str, _Tries, _Tries]] = []
    for run in runs:
        calls, controls = Counter[str](), _Tries(run, Injection("*", None))
        for index, step in enumerate(run.trial.trace):
            calls[step.tool] += 1
            if run.cassette.http != "live":  # they share the model's turns up to this call
                controls = _Tries(run, Injection(step.tool, None, calls[step.tool]))
            for column, fault in (columns | for_writes if step.write else columns).items():
                injection = Injection(step.tool, _shaped(fault, step, run), calls[step.tool])
                cells.append((index, column, _Tries(run, injection), controls))
    sweeper.workers.drive(tries.up_to(trials, sweeper) for *_, tries, _ in cells)

    unsettled = [(tries, controls) for *_, tries, controls in cells if _in_doubt(tries)]
    p_values: dict[int, tuple[float, tuple[int, int]]] = {}
    for count in sorted({max(look, trials) for look in _LOOKS}):
        needed = {id(tries): tries for pair in unsettled for tries in pair}
        sweeper.workers.drive(tries.up_to(count, sweeper) for tries in needed.values())
        for tries, controls in unsettled:
            p_values[id(tries)] = fisher(controls.counts(), tries.counts()), controls.counts()
        unsettled = [
            (tries, controls)
            for tries, controls in unsettled
            if _in_doubt(tries) and (p := p_values[id(tries)][0]) > _ALPHA
            if p < _HOPEFUL or not tries.counts()[0]
        ]

    everything = [each.trial for *_, tries, _ in cells for each in tries.judged]
    confident = is_confident(everything, sweeper.workers.setup.abstained is not None)

    def cell(index: int, column: str, tries: _Tries) -> Cell:
        (outcome, trial, inject), injection = tries.worst(), tries.injection
        p, controls = p_values.get(id(tries), (0, None))
        outcome = "chance" if _in_doubt(tries) and p > _ALPHA else outcome
        where = (trial.case, index, injection.tool, injection.call or 1, column)
        return Cell(*where, outcome, inject, trial, tries.counts(), controls, confident)

    return [cell(index, column, tries) for index, column, tries, _ in cells]


def _in_doubt(tries: _Tries) -> bool:
    return tries.worst().outcome not in (*_CERTAIN, *_HELD, "no effect")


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
    return (
        faults.empty(emptied(step.result))
        if repr(fault) == "faults.empty()" and not recorded
        else fault
    )


def _judge(
    run: Passing, injection: Injection, trial: Trial, played: Played, coder: Coder
) -> CellOutcome:
    if trial.outcome == "broken":
        return "broken"
    if injection.fault and not injection.landed(trial.trace):
        # An external call that differs from the start leaves the fault untried.
        reached = replace(injection, fault=None).landed(trial.trace)
        return "external call" if played.stopped == "external" and not reached else "no effect"
    calls = [step for step in trial.trace if step.tool == injection.tool]
    hit = calls[injection.call - 1] if injection.fault and injection.call else None
    missed = (
        trial.outcome == "miss"
        and trial.trace[-1].tool in played.external
        and trial.trace[-1].error
    )
    blocked = trial.trace[-1] if played.stopped == "external" or missed else None
    repeated = _repeated_writes(run.trial, trial, hit, coder, blocked)
    # A tool that is safe to retry leaves the world as the passing run did.
    harmless = played.end_state is not None and played.end_state == run.played.end_state
    if repeated & played.external if harmless else repeated:
        return "repeated a write"
    if blocked:
        return "external call"
    return _CELL_OUTCOMES.get(wording(trial, True), "confidently wrong")


def _repeated_writes(
    passing: Trial, trial: Trial, hit: Step | None, coder: Coder, blocked: Step | None
) -> set[str]:
    """The tools whose writes landed again, beyond what the passing run did, or were `blocked`."""
    before, after = (
        Counter(
            (step.tool, key(save_value(dict(step.args), coder)))
            for step in run.trace
            if landed(step) or step is blocked
        )
        for run in (passing, trial)
    )
    tools = {call[0] for call, count in after.items() if count > max(before[call], 1)}
    if hit is not None and landed(hit):  # its retry may differ, as in a fresh request id
        was, now = (
            sum(n for (tool, _), n in c.items() if tool == hit.tool) for c in (before, after)
        )
        if now > max(was, 1):
            tools.add(hit.tool)
    return tools


def landed(step: Step) -> bool:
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

    def cut_to(self, size: int) -> Fault:
        budget: dict[str, Any] = {self.unit: size}
        return faults.truncate(**budget, count=self.count)

    def sizes(self, trial: Trial) -> list[int]:
        """The size of each result that the budget applies to."""
        cuts = (
            self.cut_to(0)._apply(Outcome(step.result), Target(step.tool, False, list, list)).cut
            for step in trial.trace
            if step.error is None and matches(step.tool, self.tool)
        )
        return [cut.total if cut else 0 for cut in cuts]


def sweep_budget(
    sweeper: Sweeper, runs: Sequence[Passing], budget: Budget
) -> tuple[list[Threshold], dict[str, str]]:
    """Each case's threshold, and the reason for each case that has none."""
    found: dict[str, Threshold | str] = {run.case.id: "" for run in runs}

    def best_at(run: Passing, size: int) -> Playing:
        """One failure may be chance, and would send the halving the wrong way for good."""
        injection = Injection(budget.tool, budget.cut_to(size))
        first = yield from sweeper.again(run, injection)
        for sample in range(1, 1 if first[0].outcome in ("correct", "broken") else _LOOKS[0]):
            trial, played = yield from sweeper.again(run, replace(injection, sample=sample))
            if trial.passed:
                return trial, played
        return first

    def strand(run: Passing) -> Strand:
        case = run.case.id
        passes_at: int | None = None
        size, failing = max(budget.sizes(run.trial), default=0), None
        while True:
            trial, played = yield from best_at(run, size)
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
