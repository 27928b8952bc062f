"""Which cassette a trial opens, and in what mode.

As a rule it is the case's own, which the trial's sandbox journals and saves like any other. A copy
serves where that file is out of reach, or is not to change yet.
"""

import hashlib
import json
import platform
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sandbox import _clock, _files
from sandbox._cassette import store
from sandbox._cassette.format import CASSETTE, CassetteHeader, Line
from sandbox._errors import CassetteError
from sandbox._http import file as http
from sandbox._modes import Mode

_PORTABLE = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,79}", re.I | re.A)


def file_name(case: str) -> str:
    """The id itself where every file system allows it, else what is left of it and a digest."""
    if _PORTABLE.fullmatch(case):
        return f"{case}.jsonl"
    slug = re.sub(r"[^A-Za-z0-9]+", "-", case)[:60].strip("-")
    return f"{slug or 'case'}-{hashlib.sha256(case.encode()).hexdigest()[:10]}.jsonl"


@dataclass(frozen=True, slots=True)
class Recordings:
    """The content of a cassette and of its HTTP file. A file that is missing is empty."""

    calls: bytes = b""
    requests: bytes = b""

    @classmethod
    def read(cls, path: Path) -> "Recordings":
        both = (path, http.path_beside(path))
        return cls(
            *(_files.read_bytes(p, error=CassetteError) if p.exists() else b"" for p in both)
        )

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tool-sandbox-") as folder:
            path = Path(folder).resolve() / "cassette.jsonl"
            for target, content in ((path, self.calls), (http.path_beside(path), self.requests)):
                if content:
                    target.write_bytes(content)
            yield path

    def save(self, path: Path, *, replace: bool) -> None:
        """Only the part that differs from the files is written."""
        held = Recordings.read(path)
        with self.on_disk() as copy:
            if self.calls != held.calls and (cassette := store.read(copy)).header:
                (store.replace if replace else store.extend)(path, cassette.header, cassette.lines)
            if self.requests != held.requests:
                save = http.replace if replace else http.extend
                save(http.path_beside(path), http.read(http.path_beside(copy)))


@dataclass(frozen=True, slots=True)
class Source:
    """What a trial is told of its cassette."""

    name: Path  # as the user gave it
    path: Path
    copy: Recordings | None
    host: str | None  # a worker on this machine has no need of the copy
    keep: bool = False  # the copy is to replace the files

    @contextmanager
    def opened(self) -> Iterator[Path]:
        if self.copy is None or (self.host == platform.node() and self.path.parent.is_dir()):
            yield self.path
            return
        with self.copy.on_disk() as path:
            try:
                yield path
            finally:  # what an unfinished recording holds is for `sandbox recover`
                for partial in store.abandoned(path) if self.keep else ():
                    with suppress(OSError):
                        shutil.move(partial, f"{self.path}{partial.name.removeprefix(path.name)}")


class CaseCassette:
    """Follows a case's cassette from trial to trial: the first may replace it, and the rest extend.

    With `keep=False`, as in a sweep, they go on from a draft and the files never change.
    """

    def __init__(self, name: Path | None, mode: Mode, http: Mode, *, keep: bool = True) -> None:
        self.name, self.mode, self.http, self._keep = name, mode, http, keep
        self.path = name.resolve() if name else None
        self.now = _clock_of(self.path) if self.path else None
        self.writes = not {mode, http} <= {"replay", "live"}
        self.replaces = bool({mode, http} & {"record", "refresh"})  # until it has
        self.draft: Recordings | None = None
        self.unknown = frozenset[str]()  # the tools of which a recording can't tell the effect
        self.used: set[str] = set()  # the recordings that a prune must keep
        self.processes: set[int] = set()  # that played its trials
        self._verdicts: dict[tuple[str, str, bytes], Line] = {}
        if self.path and keep and self.writes and _files.marker_of(self.path) != "":
            _files.check_writable(self.path, CASSETTE)  # one of another kind breaks only its case
            self.path.parent.mkdir(parents=True, exist_ok=True)

    def source(self, *, remote: bool) -> Source | None:
        if self.name is None or self.path is None:
            return None
        if not (self.draft or self._keep):
            self.draft = _for_sweeps(self.path)
        # An agent that can't even start must not wipe out good recordings.
        if not self.draft and self.mode == "record" and self.path.exists():
            self.draft = Recordings.read(self.path)
        if self.draft or not remote:
            return Source(self.name, self.path, self.draft, None, self._keep)
        return Source(self.name, self.path, Recordings.read(self.path), platform.node())

    def save(self, copy: Recordings | None = None, *, crashed: bool = False) -> None:
        """Take note that a trial has saved its calls, into a `copy` or else into the files."""
        self.mode, self.http = (
            mode if mode in ("replay", "live") else "extend" for mode in (self.mode, self.http)
        )
        if self.draft and (crashed or not self._keep):
            self.draft = copy
            return
        if copy and self.path:
            copy.save(self.path, replace=self.replaces)
        self.draft, self.replaces = None, False

    def annotate(self, suite: str, trials: int, verdicts: Iterable[bytes], *, added: bool) -> None:
        """Add the verdicts so far, and note whose trials need the file, for a prune to go by."""
        new = (msgspec.json.decode(text, type=Line) for text in verdicts)
        self._verdicts |= {_slot(line): line for line in new}
        if self.path is None or (self.draft and not self._verdicts):
            return
        with _files.locked(self.path, CassetteError), suppress(CassetteError):  # the trial said so
            if not (header := (held := store.read(self.path)).header):
                return
            judged = {_slot(line): line for line in held.lines if line.verdict} | self._verdicts
            lines = [line for line in held.lines if not line.verdict]
            lines += (judged[at] for at in sorted(judged) if not at[0] or at[0] in held.writes)
            if (added or header.suites) and not self.draft:
                header = header.for_lines(lines, CassetteHeader(suites={suite: trials}))
            if (header, lines) != (held.header, held.lines):
                _files.write_lines(self.path, CASSETTE, header, lines)

    def recover(self) -> None:
        """Take in the calls of a trial that was killed, so that none is made twice."""
        if self.path and self._keep and self.mode == "extend":
            with suppress(CassetteError):  # the next trial names what is wrong
                store.recover(self.path)


def _slot(verdict: Line) -> tuple[str, str, bytes]:
    return verdict.after or "", verdict.tool, verdict.identity()


def _for_sweeps(path: Path) -> Recordings:
    """The cassette, with what earlier sweeps paid the model for, as far as that still fits it."""
    recordings, kept = Recordings.read(path), Recordings.read(_beside_for_sweeps(path))
    if not kept.requests:
        return recordings
    with recordings.on_disk() as copy, warnings.catch_warnings(action="ignore"):
        with suppress(CassetteError):
            kept.save(copy, replace=False)
        return Recordings.read(copy)


def keep_for_sweeps(recordings: Recordings, path: Path) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # two trials of a cell may well disagree
            recordings.save(_beside_for_sweeps(path), replace=False)
    except CassetteError:  # it is of another seed or clock
        recordings.save(_beside_for_sweeps(path), replace=True)


def _beside_for_sweeps(path: Path) -> Path:
    return path.parent / "sweeps" / path.name


def _clock_of(path: Path) -> str | None:
    """The clock that a sandbox would adopt. It reports a damaged header itself."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        return _clock.normalize(json.loads(file.readline(4096))["now"])
    return None
