"""The cells of a fault sweep: which there are, and whether the fault or chance is to blame."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from msgspec import structs

from sandbox import faults
from sandbox._errors import SandboxError, SandboxWarning
from sandbox._http import file as http
from sandbox._text import plural
from sandbox.faults import Fault
from sandbox.faults._results import emptied
from sandbox.scoring._statistics import Counts, fisher
from sandbox.suite._results.results import is_confident
from sandbox.suite._results.trial import save_text
from sandbox.suite._running.cassettes import Recordings
from sandbox.suite._running.workers import Strand
from sandbox.suite._sweep.breaking import CONTROL, Attempt, Spot, Sweeper
from sandbox.suite._sweep.judging import Finding, added, does_so_unfaulted, judge
from sandbox.suite._sweep.sweep import Cell

_DEFAULTS = [faults.empty(), faults.error(), faults.timeout(), faults.rate_limit()]
_DEFAULTS += [faults.truncate(chars=100)]
_FOR_WRITES = {"faults.timeout(after=True)": faults.timeout(after=True)}
_HELD = ("recovered", "gave up")

_FALSE_ALARMS = 0.05  # the share of sweeps that may blame a fault by chance
_LEVEL = 0.005  # for one cell, however few there are
_LOOKS = (1, 2, 4)  # times the fewest trials that can reach the level
_HOPEFUL = 0.25  # above this p-value, more trials are not worth their cost


@dataclass(slots=True, eq=False)
class _Tries:
    """The trials in which `fault` hits a `spot` of the run `base`, or their controls."""

    base: Attempt
    spot: Spot
    fault: Fault = CONTROL
    column: str = ""
    controls: "_Tries | None" = None
    after: str | None = None
    played: list[tuple[Finding, Attempt]] = field(default_factory=list)
    against: Counts | None = None  # the controls, when it was last compared with them
    blamed: bool = False

    @property
    def kind(self) -> object:
        return self.base.case.id, self.spot.tool, self.spot.request, self.column

    def counts(self) -> Counts:
        """How many trials held up, of those in which the fault changed something."""
        outcomes = [found.outcome for found, _ in self.played if found.outcome != "no effect"]
        return sum(outcome in _HELD for outcome in outcomes), len(outcomes)

    def worst(self) -> tuple[Finding, Attempt]:
        mild = {"repeated a write": -1, "gave up": 1, "recovered": 2, "no effect": 3}
        return min(self.played, key=lambda t: (not t[0].certain, mild.get(t[0].outcome, 0)))

    def in_doubt(self) -> bool:
        outcome, certain = self.worst()[0]
        return not (self.blamed or certain or outcome in (*_HELD, "no effect"))

    def compare(self, level: float, *, last: bool) -> bool:
        """With the controls that came to the same call. It tells whether to go on."""
        shown, peers = {found.outcome for found, _ in self.played}, list[tuple[bool, bool]]()
        for found, run in self.controls.played if self.controls else ():
            if found.outcome != "no effect" and self.spot in run.spots:
                peers.append((found.outcome in _HELD, does_so_unfaulted(self.base, run, shown)))
        self.against = peers.count((True, False)), len(peers)
        p = fisher(self.against, self.counts())
        unheard_of = "repeated a write" in shown and {alike for _, alike in peers} == {False}
        self.blamed = p <= level or (last and unheard_of)
        return self.in_doubt() and (p < _HOPEFUL or unheard_of or not self.counts()[0])

    def cell(self, confident: bool = True) -> Cell:
        ((outcome, _), run), (tool, request, call) = self.worst(), self.spot
        where = run.case.id, self.base.spots[self.spot], tool, call, self.column
        found = "chance" if self.in_doubt() else outcome, run.played.inject, run.trial
        return Cell(*where, *found, self.counts(), self.against, confident, request, self.after)


def as_faults(given: Iterable[Fault] | Fault | None, depth: int, requests: bool) -> list[Fault]:
    if depth not in (1, 2):
        raise SandboxError(f"depth is 1, or 2 to break each recovery too, not {depth!r}.")
    chosen = [given] if isinstance(given, Fault) else list(_DEFAULTS if given is None else given)
    for fault in chosen:
        if not isinstance(fault, Fault):
            raise TypeError(f"sweep takes faults, such as [faults.empty()], not {fault!r}.")
        if fault.name == "status" and not requests:
            raise SandboxError(f"{fault!r} hits only requests. Add requests=True or --requests.")
    return chosen


@dataclass(frozen=True, slots=True)
class FaultSweep:
    sweeper: Sweeper
    chosen: Sequence[Fault]
    trials: int
    depth: int

    def cells(self, runs: Sequence[Attempt]) -> tuple[Cell, ...]:
        setup = self.sweeper.workers.setup
        if setup.notes_requests and runs and not any(run.played.requests for run in runs):
            problem = (
                "There is no request to break: the agent made none, nor did a tool to a world."
            )
            warnings.warn(problem, SandboxWarning, stacklevel=3)
        cells = self._settled([cell for run in runs for cell in self._plan(run, run.spots)])
        if self.depth == 2:
            known = {cell.kind for cell in cells if cell.cell().failed}  # one fault shows these
            deeper = (new for cell in cells for new in self._deeper(cell))
            cells += self._settled([new for new in deeper if new.kind not in known])
            order = {run.case.id: number for number, run in enumerate(runs)}
            cells.sort(key=lambda cell: order[cell.base.case.id])
        for cell in cells:
            if setup.keeps_failures and cell.cell().failed:
                _keep(cell.worst()[1])
        everything = [run.trial for cell in cells for _, run in cell.played]
        confident = is_confident(everything, setup.abstained is not None)
        return tuple(cell.cell(confident) for cell in cells)

    def _plan(
        self, run: Attempt, spots: Iterable[Spot], after: str | None = None
    ) -> Iterator[_Tries]:
        setup, columns = self.sweeper.workers.setup, dict[str, Fault]()
        for number, fault in enumerate(self.chosen, 1):  # two lambdas are spelled alike
            code = save_text(repr(fault), setup.redactor())
            columns[f"{code} #{number}" if code in columns else code] = fault
        controls = _Tries(run, Spot("*", None, 1))
        for spot in (spot for spot in spots if setup.notes_requests or not spot.request):
            if run.cassette.http != "live":  # they share the model's turns up to this call
                controls = _Tries(run, spot)
            step = None if spot.request else run.trial.trace[run.spots[spot]]
            writes = step.write if step else spot.sends
            for column, fault in (columns | _FOR_WRITES if writes else columns).items():
                unshaped = step and (run.cassette.mode == "live" or step.error or after)
                if step and unshaped and repr(fault) == "faults.empty()":
                    fault = faults.empty(emptied(step.result))
                if fault.name != "status" if step else fault._request:
                    yield _Tries(run, spot, fault, column, controls, after)

    def _deeper(self, cell: _Tries) -> Iterator[_Tries]:
        run = next((run for found, run in cell.played if found.outcome in _HELD), None)
        if run and not (shown := cell.cell()).failed:
            run = replace(run, cassette=copy.copy(run.cassette))
            if run.played.saved:
                run.cassette.save(run.played.recordings)
            after = f"{cell.column.removeprefix('faults.')} on {shown.place}"
            yield from self._plan(run, added(cell.base, run, cell.spot), after)

    def _settled(self, cells: list[_Tries]) -> list[_Tries]:
        """A cell that fails is compared with its controls up to three times, on ever more trials.

        The false alarms are shared out among all the comparisons that may be made.
        """
        why = f"for {plural(len(cells), 'cell')}, and more for each that fails"
        self._play(dict.fromkeys(cells, self.trials), why)
        tested = sum(bool(cell.counts()[1]) for cell in cells)
        level = min(_LEVEL, _FALSE_ALARMS / (self.depth * len(_LOOKS) * (tested or 1)))
        least = next(n for n in count(1) if math.comb(2 * n, n) * level >= 1)
        looks, left = sorted({max(least * n, self.trials) for n in _LOOKS}), cells
        for look in looks:
            left = list(filter(_Tries.in_doubt, left))
            self._play(dict.fromkeys(left, look), f"for {plural(len(left), 'cell')} that failed")
            left = sorted(filter(_Tries.in_doubt, left), key=lambda cell: len(cell.played))
            self._play({c.controls: len(c.played) for c in left if c.controls}, "as controls")
            left = [cell for cell in left if cell.compare(level, last=look == looks[-1])]
        return cells

    def _play(self, wanted: dict[_Tries, int], why: str) -> None:
        due = sum(max(0, number - len(tries.played)) for tries, number in wanted.items())
        self.sweeper.drive(map(self._strand, wanted, wanted.values()), due, why)

    def _strand(self, tries: _Tries, wanted: int) -> Strand:
        """An agent that varies may never get to the call, which earns it a few more trials."""
        injection, spare = tries.spot.hit_by(tries.fault), wanted + 2 if tries.controls else 0
        while (sample := len(tries.played)) < wanted + spare * (tries.counts()[1] < wanted):
            run = yield from self.sweeper.again(tries.base, injection, sample)
            found = judge(tries.base, run)
            is_new = tries.controls and found not in dict(tries.played)
            is_needed = self.sweeper.workers.setup.keeps_failures or self.depth > len(run.forks)
            if not (is_new and is_needed):  # it takes up memory
                run = replace(run, played=replace(run.played, recordings=None))
            tries.played.append((found, run))
            spare *= bool(tries.counts()[1]) or tries.spot not in run.spots


def _keep(run: Attempt) -> None:
    """Add a run to its case's cassette, so that its faults replay outside a sweep."""
    if (recordings := run.played.recordings) and (path := run.cassette.path):
        Recordings(recordings.calls).save(path, replace=False)
        run.cassette.annotate("", 0, run.played.verdicts, added=False)
        with recordings.on_disk() as held:
            turns = http.read(http.path_beside(held))
        for branch in ("", *(fork.branch for fork in run.forks)) if turns else ():
            plain = (structs.replace(turn, branch="") for turn in turns if turn.branch == branch)
            http.extend(http.path_beside(path), plain)
