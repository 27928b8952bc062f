"""A case's recordings, which travel to each trial and back as bytes.

A trial works on a scratch copy, so workers need no shared disk and only the caller writes.
"""

import hashlib
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sandbox._cassette import store
from sandbox._core.session import Mode
from sandbox._errors import CassetteError, SandboxError
from sandbox._http import file as http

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
        return cls(_content(path), _content(http.path_beside(path)))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tool-sandbox-") as folder:
            path = Path(folder).resolve() / "cassette.jsonl"
            for target, content in ((path, self.calls), (http.path_beside(path), self.requests)):
                if content:
                    target.write_bytes(content)
            yield path

    def now(self) -> str | None:
        """The clock that a sandbox would adopt. It reports a damaged header itself."""
        first_line = Recordings(self.calls[: self.calls.find(b"\n") + 1])
        with suppress(CassetteError), first_line.on_disk() as copy:
            header = store.read(copy).header
            return header.now if header else None
        return None


class Shelf:
    """Holds what the case's next trial starts from, and the mode that it runs in."""

    def __init__(self, path: Path | None, mode: Mode) -> None:
        self.path = path
        self.mode = mode
        self.recordings = Recordings.read(path) if path else Recordings()
        self.replaces = mode == "record"  # until it has
        self._has_old = bool(self.recordings.calls)

    def hold(self, recordings: Recordings | None) -> None:
        """Go on from what a trial recorded, leaving the files alone."""
        if recordings is not None:
            self.recordings, self.mode = recordings, "extend"

    def save(self, recordings: Recordings | None, *, crashed: bool) -> None:
        """Put what a trial recorded into the case's files."""
        grew = recordings not in (None, self.recordings)
        self.hold(recordings)
        if self.path is None or self.mode != "extend":
            return
        # An agent that can't even start must not wipe out good recordings.
        if self.replaces and not (crashed and self._has_old):
            self._replace(self.path)
        elif grew and not self.replaces:
            self._extend(self.path)

    def require_known_effects(self) -> None:
        if b'"effect":"unknown"' not in self.recordings.calls:
            return
        with self.recordings.on_disk() as copy:
            lines = store.read(copy).lines
        if tool := next((line.tool for line in lines if line.effect == "unknown"), None):
            raise SandboxError(
                f"The trials of a case share {self.path}, which needs to know which calls change "
                f"state, and the effects of {tool} are unknown. Pass world= to the suite, or "
                "writes=[...] to wrap (writes=[] if no tool writes)."
            )

    def _replace(self, path: Path) -> None:
        with self.recordings.on_disk() as copy:
            cassette = store.read_existing(copy)
            assert cassette.header is not None
            store.replace(path, cassette.header, cassette.lines)
            if self.recordings.requests or http.path_beside(path).exists():
                http.replace(http.path_beside(path), http.read(http.path_beside(copy)), "")
        self.replaces = False

    def _extend(self, path: Path) -> None:
        with self.recordings.on_disk() as copy:
            cassette = store.read(copy)
            if cassette.header is not None:
                store.extend(path, cassette.header, cassette.lines)
            http.merge_into(http.path_beside(path), http.path_beside(copy))


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise CassetteError(f"Can't read {path}: {error.strerror}.") from error
