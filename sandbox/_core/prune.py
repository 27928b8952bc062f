"""Dropping what a whole, passing run of tests or cases did not use."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sandbox import _files
from sandbox._cassette import store
from sandbox._cassette.format import CASSETTE, Line
from sandbox._core.session import Session
from sandbox._errors import CassetteError
from sandbox._text import plural

_WATCHED_HTTP = "http"  # a run that left its requests alone says nothing of which are needed


@dataclass(slots=True)
class Pruned:
    calls: int = 0
    requests: int = 0
    cassettes: int = 0

    def __str__(self) -> str:
        return (
            f"Pruned {plural(self.calls, 'call')}, {plural(self.requests, 'request')} and "
            f"{plural(self.cassettes, 'cassette')}."
        )


def used_by(session: Session) -> set[str] | None:
    """Names for the calls and requests of a run that has ended, or `None` if it had no cassette."""
    if session.path is None or session.mode == "live":
        return None
    requests = {_WATCHED_HTTP, *session.http.used} if session.http else ()
    return {*map(_name, session.used_lines()), *requests}


def prune(used: Mapping[Path, set[str]], gone: Iterable[Path] = ()) -> Pruned:
    """Keep only what is `used` of each cassette, and delete those that are `gone`."""
    from sandbox._http import file as http  # slow to import, and every pytest run loads this file

    pruned = Pruned()
    for path, names in used.items():
        pruned.calls += _prune_calls(path, names)
        if _WATCHED_HTTP in names and http.path_beside(path).exists():
            pruned.requests += http.prune(http.path_beside(path), names)
    for path in gone:
        if _files.marker_of(path) == CASSETTE.marker:
            http.path_beside(path).unlink(missing_ok=True)
            path.unlink()
            pruned.cassettes += 1
    return pruned


def _prune_calls(path: Path, used: set[str]) -> int:
    if not path.exists():
        return 0
    with _files.locked(path, CassetteError):
        held = store.read(path)
        kept, needed = [], set[str | None]()
        for line in reversed(held.lines):  # a write comes before the lines that need it
            if _name(line) in used or (
                line.id in needed and held.writes.get(line.id or "") is line
            ):
                kept.append(line)
                needed.add(line.after)
        if held.header and len(kept) < len(held.lines):
            _files.write_lines(path, CASSETTE, held.header.for_lines(kept), reversed(kept))
    return len(held.lines) - len(kept)


def _name(line: Line) -> str:
    """Shared by a call's repeats: a poll that kept only its first answer would seem not to vary."""
    call = f"{line.after} {line.tool} ".encode() + line.identity()
    return hashlib.sha256(call).hexdigest()[:16]
