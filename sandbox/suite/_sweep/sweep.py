"""What a sweep found, in memory and on disk."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import msgspec

from sandbox import _files
from sandbox._codec import Codec, Coder
from sandbox._redaction import Redactor
from sandbox._text import one_line, plural
from sandbox.suite._results.results import read_records, wording
from sandbox.suite._results.trial import (
    SavedTrial,
    Trial,
    load_meta,
    load_trial,
    recast,
    save_again,
    save_meta,
)
from sandbox.suite._text import listed, table

SWEEP = _files.Kind("sweep", "a sweep file", "sweep again")

CellOutcome = Literal[
    "recovered",
    "gave up",
    "no effect",
    "chance",
    "confidently wrong",
    "no answer",
    "over budget",
    "external call",
    "repeated a write",
    "gave up after a write",
    "crashed",
    "miss",
    "broken",
]
Unit = Literal["chars", "bytes", "tokens", "items"]


@dataclass(frozen=True, slots=True)
class Cell:
    """What came of one `fault`, given as its code, on one call of a passing run.

    The call is that run's step number `step`, from 0, and the `call`-th to its `tool`, from 1. Or
    it is the `call`-th such `request`, made inside that step or, with no `tool`, by the agent
    before it. At depth 2, `after` names the first fault, and the run is the recovery from that.
    `inject` has a line for each fault, to do it again, and `trial` is the run with the faults.

    `faulted` counts the trials that held up, and all in which the fault changed something.
    `controls` counts the same of the unfaulted trials that it was compared with, if any.
    """

    case: str
    step: int
    tool: str
    call: int
    fault: str
    outcome: CellOutcome
    inject: str
    trial: Trial
    faulted: tuple[int, int] | None = None
    controls: tuple[int, int] | None = None
    confident: bool = True  # whether the suite can tell a false answer from an honest "I could not"
    request: str | None = None
    after: str | None = None

    @property
    def place(self) -> str:
        """The table's row, such as `3. refund`."""
        place = f"{self.step + 1}. {self.tool}"
        if self.request:
            place = f"{place if self.tool else 'agent'}: {self.request} #{self.call}"
        return f"{place}, after {self.after}" if self.after else place

    @property
    def label(self) -> str:
        """The outcome, worded for no more than is known."""
        wrong = self.outcome == "confidently wrong" and self.trial.outcome == "wrong"
        return wording(self.trial, self.confident) if wrong else self.outcome

    @property
    def failed(self) -> bool:
        """Whether this needs a fix. Giving up, and saying so, does not."""
        return self.outcome not in ("recovered", "gave up", "no effect", "chance")


@dataclass(frozen=True, slots=True)
class Threshold:
    """A case passes with results cut to `passes_at` of `unit`, and fails at `fails_at`, one less.

    `inject` is the line that gives the failing `trial`. For a case that passes even at 0, those
    two and `fails_at` are `None`.
    """

    case: str
    unit: Unit
    passes_at: int
    fails_at: int | None = None
    inject: str | None = None
    trial: Trial | None = None


@dataclass(frozen=True, repr=False)
class Sweep:
    """A fault sweep's `cells` or a budget sweep's `thresholds`. `print(sweep)` gives the table.

    `runs` holds each case's passing run, and `skipped` says why the other cases were not swept.
    `meta` is the suite's.
    """

    suite: str
    runs: Mapping[str, Trial] = field(default_factory=dict)
    cells: tuple[Cell, ...] = ()
    thresholds: tuple[Threshold, ...] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)

    @property
    def failures(self) -> list[Cell]:
        """The cells that failed."""
        return [cell for cell in self.cells if cell.failed]

    @property
    def faults(self) -> list[str]:
        """The table's columns."""
        return list(dict.fromkeys(cell.fault for cell in self.cells))

    @property
    def passed(self) -> bool:
        """Whether something was swept, no case was skipped and no cell failed."""
        return bool(self.cells or self.thresholds) and not (self.skipped or self.failures)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a sweep file, as `suite.sweep(out=...)` does."""
        header = recast(self, _SweepHeader, meta=save_meta(self.meta, Coder(), Redactor()))
        records = [_SavedRun(save_again(trial)) for trial in self.runs.values()]
        for kind, found in (_SavedCell, self.cells), (_SavedThreshold, self.thresholds):
            records += [recast(f, kind, trial=f.trial and save_again(f.trial)) for f in found]
        _files.write_lines(Path(path), SWEEP, header, records)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, types: Iterable[Codec | type] = ()) -> "Sweep":
        """Read a sweep file. A value whose class is not at hand stays as tagged JSON."""
        coder, kinds = Coder(types), _SavedRun | _SavedCell | _SavedThreshold
        header, records = read_records(Path(path), SWEEP, _SweepHeader, kinds)
        runs = [load_trial(run.trial, coder) for run in records if isinstance(run, _SavedRun)]

        def loaded(saved: type, kind: type) -> tuple[Any, ...]:
            found: list[Any] = [record for record in records if isinstance(record, saved)]
            return tuple(
                recast(f, kind, trial=f.trial and load_trial(f.trial, coder)) for f in found
            )

        return cls(
            header.suite,
            {trial.case: trial for trial in runs},
            loaded(_SavedCell, Cell),
            loaded(_SavedThreshold, Threshold),
            header.skipped,
            load_meta(header.meta, coder),
        )

    def __repr__(self) -> str:
        return f"<Sweep of {self.suite!r}: {self._totals()}>"

    def __str__(self) -> str:
        parts = [
            f"{one_line(self.suite)}: {self._totals()}",
            self._cell_table() if self.cells else "",
            "\n".join(map(_reproduction, self.failures)),
            table(map(_threshold_row, self.thresholds)),
            "\n".join(one_line(f"Skipped {case}: {why}") for case, why in self.skipped.items()),
        ]
        return "\n\n".join(filter(None, parts))

    def _totals(self) -> str:
        outcomes = Counter(cell.label for cell in self.cells).most_common()
        swept = f"{plural(len(self.runs), 'case')} swept"
        return f"{swept}; {listed(f'{n} {name}' for name, n in outcomes)}" if outcomes else swept

    def _rows(self) -> dict[tuple[str, str], list[Cell | None]]:
        """By case and call, the cell for each fault, or `None` where that does not apply."""
        rows: dict[tuple[str, str], dict[str, Cell]] = {}
        for cell in self.cells:
            rows.setdefault((cell.case, cell.place), {})[cell.fault] = cell
        faults = self.faults
        return {call: list(map(cells.get, faults)) for call, cells in rows.items()}

    def _cell_table(self) -> str:
        head = ["case", "call", *(fault.removeprefix("faults.") for fault in self.faults)]
        body = [
            [*call, *((c.label.upper() if c.failed else c.label) if c else "-" for c in cells)]
            for call, cells in self._rows().items()
        ]
        return table([head, *body])


def odds(cell: Cell) -> str:
    """What a cell's verdict rests on, where it was run again beside controls."""
    if not (cell.faulted and cell.controls):
        return ""
    return "; {}/{} held up, against {}/{} with no fault".format(*cell.faulted, *cell.controls)


def _reproduction(cell: Cell) -> str:
    where = f"{cell.case}, trial {cell.trial.trial}" if cell.trial.trial else cell.case
    reason = f" ({cell.trial.reason})" if cell.trial.reason else ""
    lines = [f"{where}: {cell.label}{reason}{odds(cell)}", *cell.inject.split("\n")]
    return "\n    ".join(map(one_line, lines))


def _threshold_row(found: Threshold) -> list[str]:
    if found.trial is None:
        return [found.case, f"passes even at 0 {found.unit}", ""]
    text = f"needs {found.passes_at:,} {found.unit}, else {found.trial.outcome}"
    return [found.case, text, found.inject or ""]


class _SweepHeader(msgspec.Struct, omit_defaults=True):
    suite: str
    skipped: dict[str, str] = {}
    meta: dict[str, Any] = {}


def _record_of(cls: type, trial: object) -> Any:
    """A line of the file has the fields of `cls`, with its trial in the saved form."""
    named = [(f.name, trial if f.name == "trial" else f.type, f.default) for f in fields(cls)]
    spec: Any = [item[:2] if item[2] is MISSING else item for item in named]
    return msgspec.defstruct(
        cls.__name__, spec, tag_field="kind", tag=str.lower, omit_defaults=True
    )


class _SavedRun(msgspec.Struct, tag_field="kind", tag="run"):
    trial: SavedTrial


_SavedCell, _SavedThreshold = _record_of(Cell, SavedTrial), _record_of(Threshold, SavedTrial | None)
