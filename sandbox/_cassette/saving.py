"""The ways that a run's calls enter a cassette, each under the cassette's lock."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from sandbox._cassette import files, journal
from sandbox._cassette.format import Header, Line
from sandbox._cassette.merge import Merged, merge, release
from sandbox._errors import CassetteError, SandboxWarning


def replace(path: Path, header: Header, lines: Sequence[Line]) -> None:
    with files.locked(path):
        files.write(path, header, lines)


def extend(path: Path, header: Header, lines: Sequence[Line]) -> int:
    """Merge `lines` into the file as it is now, and count those that were new."""
    with files.locked(path):
        current = files.read(path)
        if current.header and not current.header.fits(header):
            raise CassetteError(
                f"{path} was recorded with another seed or clock than these calls, so they can't "
                "join it. Delete the cassette first if they should replace it."
            )
        merged = merge(current.lines, lines)
        if merged.lines != current.lines:
            files.write(path, current.header or header, merged.lines)
    _warn_of_dropped(path, merged, "new")
    return len(merged.lines) - len(current.lines)


def replace_share(path: Path, header: Header, lines: Sequence[Line], test: str) -> None:
    """Replace one test's calls in a cassette that other tests may use too."""
    with files.locked(path):
        current = files.read(path)
        others = release(current.lines, test)
        fits = current.header is None or current.header.fits(header)
        merged = merge(lines, others) if fits else Merged(list(lines), others)
        files.write(path, header, merged.lines)
    _warn_of_dropped(path, merged, "older")


def recover(path: Path) -> int:
    """Merge each abandoned partial recording into its cassette, and count the calls added."""
    added = 0
    for partial in reversed(journal.abandoned(path)):
        found = files.read(partial, partial=True)
        if found.header:
            added += extend(path, found.header, found.lines)
        journal.discard([partial])
    return added


def _warn_of_dropped(path: Path, merged: Merged, age: str) -> None:
    if merged.dropped:
        warnings.warn(
            f"{path}: two recordings of {merged.dropped[0].tool} disagree, so "
            f"{len(merged.dropped)} {age} call(s) were left out and a replay of them may miss. "
            "Make the tool repeatable (now=, world.uuid()), or use separate cassettes.",
            SandboxWarning,
            stacklevel=3,
        )
