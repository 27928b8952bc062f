"""The partial recording that holds each finished call until the cassette is saved."""

import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from sandbox._cassette import files
from sandbox._errors import CassetteError


class Journal:
    """A file beside the cassette, locked for as long as its run is alive."""

    def __init__(self, cassette: Path) -> None:
        self.path = cassette.with_name(f"{cassette.name}.{os.urandom(4).hex()}.partial")
        with ExitStack() as stack, files.writing(self.path):
            stack.enter_context(files.locked(self.path))
            # Unbuffered, so that a killed process loses nothing.
            self._file = stack.enter_context(self.path.open("ab", buffering=0))
            self._held = stack.pop_all()
        self._size = 0

    def append(self, text: bytes) -> None:
        try:
            written = self._file.write(text)
            while written < len(text):
                written += self._file.write(text[written:])
        except OSError:
            with files.writing(self.path):
                self._file.truncate(self._size)  # half a line would spoil the next one
                raise
        self._size += written

    def close(self, *, keep: bool) -> None:
        with self._held:
            if keep:
                with suppress(OSError):  # the run's own failure matters more
                    os.fsync(self._file.fileno())
            else:
                self._file.close()
                self.path.unlink(missing_ok=True)


def abandoned(cassette: Path) -> list[Path]:
    """The partial recordings of runs that are over, oldest first."""
    pattern = re.compile(rf"{re.escape(cassette.name)}\.[0-9a-f]{{8}}\.partial")
    found = []
    with suppress(OSError, CassetteError):  # no folder yet, or a read-only one
        for name in filter(pattern.fullmatch, os.listdir(cassette.parent)):  # noqa: PTH208
            path = cassette.with_name(name)
            with files.locked(path, blocking=False) as free, suppress(FileNotFoundError):
                if free:
                    found.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(found)]


def discard(partials: Iterable[Path]) -> None:
    for path in partials:
        path.unlink(missing_ok=True)
