"""Dropping what a whole, passing run of tests or cases did not use."""

import hashlib
import os
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from sandbox import _files
from sandbox._cassette import store
from sandbox._cassette.format import CASSETTE, Line
from sandbox._errors import CassetteError
from sandbox._text import plural

_OPENINGS = "TOOL_SANDBOX_OPENINGS"
_WATCHED_HTTP = "http"  # a run that left its requests alone says nothing of which are needed


class Openings:
    """Until it is closed, each sandbox in this process and its children notes its cassette."""

    def __init__(self) -> None:
        import tempfile

        self._folder, self._outer = tempfile.TemporaryDirectory(), os.environ.get(_OPENINGS)
        os.environ[_OPENINGS] = self._folder.name

    def by_others(self, ours: Container[int]) -> set[str]:
        """Those of any other process, of which it is not known what they used."""
        logs = (log for log in Path(self._folder.name).iterdir() if int(log.name) not in ours)
        return {os.fsdecode(path) for log in logs for path in log.read_bytes().split(b"\0")}

    def close(self) -> None:
        os.environ.pop(_OPENINGS, None)
        os.environ.update({_OPENINGS: self._outer} if self._outer else {})
        self._folder.cleanup()


def note_opening(cassette: Path) -> None:
    if (folder := os.environ.get(_OPENINGS)) and _files.exists(Path(folder)):
        log = _files.Appender(Path(folder, str(os.getpid())))
        log.append(os.fsencode(cassette) + b"\0")
        log.close(sync=False)


def names_of(lines: Iterable[Line], requests: Iterable[str] | None) -> set[str]:
    """What `prune` takes for a run that used these."""
    return {*map(_name, lines), *(() if requests is None else (_WATCHED_HTTP, *requests))}


def prune(used: Mapping[Path, set[str]], gone: Iterable[Path] = ()) -> str:
    """Keep only what is `used` of each cassette, delete those that are `gone`, and say so."""
    from sandbox._http import file as http  # slow to import

    went = dict.fromkeys(["call", "request", "cassette"], 0)
    for path, names in used.items():
        went["call"] += _prune_calls(path, names) if path.exists() else 0
        if _WATCHED_HTTP in names and http.path_beside(path).exists():
            went["request"] += http.prune(http.path_beside(path), names)
    for path in gone:
        if _files.marker_of(path) == CASSETTE.marker:
            http.path_beside(path).unlink(missing_ok=True)
            path.unlink()
            went["cassette"] += 1
    return "Pruned {}, {} and {}.".format(*map(plural, went.values(), went))


def _prune_calls(path: Path, used: set[str]) -> int:
    with _files.locked(path, CassetteError):
        held = store.read(path)
        kept, needed = [], set[str | None]()
        for line in reversed(held.lines):  # a write comes before the lines that need it
            is_needed = line.id in needed and held.writes.get(line.id or "") is line
            if is_needed or _name(line) in used:
                kept.append(line)
                needed.add(line.after)
        if held.header and len(kept) < len(held.lines):
            _files.write_lines(path, CASSETTE, held.header.for_lines(kept), reversed(kept))
    return len(held.lines) - len(kept)


def _name(line: Line) -> str:
    """Shared by a call's repeats: a poll that kept only its first answer would seem not to vary."""
    call = f"{line.after} {line.tool} ".encode() + line.identity()
    return hashlib.sha256(call).hexdigest()[:16]
