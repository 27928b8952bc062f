"""Finding a passing run of each case, and playing it again with faults or a smaller budget."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from sandbox import faults
from sandbox._calls import Outcome, matches
from sandbox._errors import SandboxError
from sandbox._http.traffic import Made
from sandbox._text import plural
from sandbox._trace import Step, Trace
from sandbox.faults._fault import OnWire, Target
from sandbox.faults._plan import Injection
from sandbox.suite._cases.case import Case, require_positive
from sandbox.suite._results.trial import Trial, save_text
from sandbox.suite._running.cassettes import CaseCassette, Recordings, file_name, keep_for_sweeps
from sandbox.suite._running.plan import Broken, Played
from sandbox.suite._running.run import Watcher, reporting
from sandbox.suite._running.workers import Playing, Strand, Task, Workers
from sandbox.suite._sweep.sweep import Threshold, Unit

Trying = Generator[Task, Any, "Attempt"]

CONTROL = faults.Fault("control", "", _request=OnWire("delay"))  # it only marks a call or a request
_BUDGET_TRIES = 5


class Spot(NamedTuple):
    """A tool's `call`-th call; or the `call`-th such `request` inside a tool, or of the agent's."""

    tool: str
    request: str | None
    call: int

    @property
    def sends(self) -> bool:
        """Whether it is a tool's request that may write."""
        return bool(self.tool and self.request and not re.match("GET|HEAD|OPTIONS", self.request))

    def hit_by(self, fault: faults.Fault) -> Injection:
        return Injection(self.tool, fault, self.call, request=self.request)


def _spots(trace: Sequence[Step], requests: Iterable[Made]) -> dict[Spot, Made]:
    """A run's calls and requests, in order. The agent asks before a step, and a tool inside it."""
    made = [Made(number, step.tool, "", step.faults) for number, step in enumerate(trace)]
    made += [
        m._replace(faults=made[m.step].faults) if m.tool else m
        for m in requests
        if not m.tool or m.step < len(trace)
    ]
    counts, found = Counter[object](), {}
    for each in sorted(made, key=lambda each: (each.step, bool(each.tool))):
        counts[name := (each.tool or "", each.label or None)] += 1
        found[Spot(*name, counts[name])] = each
    return found


def fired(one: Injection, trace: Sequence[Step], requests: Iterable[Made]) -> bool:
    """Whether a fault has changed something or, for a control, its call has been made."""
    return any(
        matches(spot.tool, one.tool) and (one.fault == CONTROL or one.fault.name in made.faults)
        for spot, made in _spots(trace, requests).items()
        if spot.request == one.request and spot.call in (one.calls or [spot.call])
    )


class Fork(NamedTuple):
    """Once its injection has fired, a recorded model gives the answers of its `branch` alone."""

    injection: Injection
    branch: str


def _branch(forks: Sequence[Fork], trace: Sequence[Step], requests: Sequence[Made]) -> str:
    return next((name for one, name in reversed(forks) if fired(one, trace, requests)), "")


@dataclass(frozen=True)
class Attempt:
    """A run under the faults of its `forks`, with the recordings that broken runs start from."""

    case: Case
    trial: Trial
    played: Played
    cassette: CaseCassette
    forks: tuple[Fork, ...] = ()

    @cached_property
    def spots(self) -> dict[Spot, int]:
        """Each with its step."""
        made = _spots(self.trial.trace, self.played.requests)
        return {spot: each.step for spot, each in made.items()}


class Sweeper:
    """Plays a sweep's trials. A fault may lead to a new external call only with `external`."""

    def __init__(self, workers: Workers, progress: Watcher, external: bool) -> None:
        self.workers, self._progress, self._external = workers, progress, external
        self._bar, self._done = ExitStack(), 0
        self._report = self._bar.enter_context(reporting(progress, None))

    def close(self) -> None:
        self._bar.close()

    def drive(self, strands: Iterable[Strand], trials: int, why: str) -> None:
        """Say how many trials come next, and play them."""
        if trials:
            self._bar.close()
            if self._progress in (None, True):
                print(f"About to run {plural(trials, 'trial')}, {why}.", file=sys.stderr)
            bar = reporting(self._progress, self._done + trials, self._done)
            self._report = self._bar.enter_context(bar)
        self.workers.drive(strands)

    def find_passing(
        self, cassettes: Sequence[tuple[Case, CaseCassette]], tries: int
    ) -> tuple[list[Attempt], dict[str, str]]:
        """The passing runs, and the reason for each case that has none, in the cases' order."""
        require_positive("tries", tries)
        found: dict[str, Attempt | str] = {case.id: "" for case, _ in cassettes}

        def strand(case: Case, cassette: CaseCassette) -> Strand:
            # A live run is recorded on the side, so that its external calls need not be repeated.
            aside = cassette.mode == cassette.http == "live" and not self._external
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
                    found[case.id] = _passing(Attempt(case, trial, played, used), cassette)
                    return
                found[case.id] = found[case.id] or f"no trial passed in {tries} ({trial.reason})"

        self.workers.drive(strand(*pair) for pair in cassettes)
        return _apart(found)

    def again(self, run: Attempt, injection: Injection, sample: int) -> Trying:
        """A recorded model is followed up to the fault. Any other agent plays a later trial."""
        number = run.trial.trial + (sample if run.cassette.http == "live" else 0)
        line = save_text(f"{injection} #{sample}", self.workers.setup.redactor())
        names = [*(fork.branch for fork in run.forks), line.replace(repr(CONTROL), "None")]
        forks = (*run.forks, Fork(injection, " ".join(names)))
        injections = tuple(one for one, _ in forks if one.fault != CONTROL)
        broken = Broken(injections, partial(_branch, forks), self._external)
        trial, played = yield from self._play(run.case, number, run.cassette, broken)
        return replace(run, trial=trial, played=played, forks=forks)

    def _play(self, case: Case, number: int, cassette: CaseCassette, *broken: Broken) -> Playing:
        trial, played = yield from self.workers.play(case, number, cassette, *broken)
        if played.recordings and cassette.path and "live" in trial.requests:
            keep_for_sweeps(played.recordings, cassette.path)
        self._done += 1
        self._report(trial)
        return trial, played


def _apart(found: dict[str, Any]) -> tuple[list[Any], dict[str, str]]:
    """What was found, and by case the reasons why nothing was."""
    reasons = {case: why for case, why in found.items() if isinstance(why, str)}
    return [item for case, item in found.items() if case not in reasons], reasons


def _passing(run: Attempt, cassette: CaseCassette) -> Attempt | str:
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


def budget_of(
    tool: str, unit: Unit, count: Callable[[str], int] | None
) -> Callable[[int], Injection]:
    """What cuts a tool's results to a size."""
    if unit not in get_args(Unit):
        raise SandboxError(f"{unit!r} is not a unit. Use one of {', '.join(get_args(Unit))}.")
    if (unit == "tokens") != (count is not None):
        raise SandboxError('"tokens" goes with count= or --count, a function of a text.')
    truncate: Any = partial(faults.truncate, count=count)
    return lambda size: Injection(tool, truncate(**{unit: size}))


def sweep_budget(
    sweeper: Sweeper, runs: Sequence[Attempt], unit: Unit, cut_to: Callable[[int], Injection]
) -> tuple[list[Threshold], dict[str, str]]:
    """Each case's threshold, and the reason for each case that has none."""
    found: dict[str, Threshold | str] = {run.case.id: "" for run in runs}

    def largest(run: Attempt) -> int:
        cuts = (
            cut_to(0).fault._apply(Outcome(step.result), Target(step.tool, False, list, list)).cut
            for step in run.trial.trace
            if step.error is None and matches(step.tool, cut_to(0).tool)
        )
        return max((cut.total for cut in cuts if cut), default=0)

    def best_at(run: Attempt, size: int) -> Trying:
        """One failure may be chance, and would send the halving the wrong way for good."""
        first = yield from sweeper.again(run, cut_to(size), 0)
        for sample in range(
            1, 1 if first.trial.outcome in ("correct", "broken") else _BUDGET_TRIES
        ):
            if (later := (yield from sweeper.again(run, cut_to(size), sample))).trial.passed:
                return later
        return first

    def strand(run: Attempt, size: int) -> Strand:
        case, passes_at, failing = run.case.id, None, None
        while True:
            best = yield from best_at(run, size)
            if (trial := best.trial).passed:
                passes_at = size
            elif trial.outcome == "broken":
                found[case] = f"broken at {size} {unit} ({trial.reason})"
                return
            else:
                failing = Threshold(case, unit, size + 1, size, best.played.inject, trial)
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
                found[case] = failing or Threshold(case, unit, 0)
                return
            size = (lowest + passes_at) // 2

    sizes = list(map(largest, runs))
    halvings = sum(max(1, size.bit_length()) for size in sizes)
    sweeper.drive(map(strand, runs, sizes), halvings, "and more for each size that fails")
    return _apart(found)
