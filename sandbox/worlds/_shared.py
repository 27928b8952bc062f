"""What every shipped world has in common."""

import atexit
import hashlib
import os
import re
import tempfile
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from sandbox._errors import SandboxError
from sandbox._files import read_text
from sandbox._protocols import Change

Row = dict[str, Any]
Place = Path | tuple[str, int] | tuple[str, int, str]  # a folder; a host, a port and a database

FOLDER_PREFIX = "tool-sandbox-files-"
_GZIP = b"\x1f\x8b\x08"
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    _GZIP: "gzipped. End its name in .gz, or unpack it",
    b"PK\x03\x04": "a zip archive. Unpack it",
    b"BZh91AY": "packed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or use gzip",
    b"PGDMP": "in pg_dump's custom format. Make it plain SQL with `pg_restore -f seed.sql`",
    b"\x6d\xe2\x99\x81": "a mongodump archive. Dump to a folder, without --archive",
}


class SeedError(SandboxError):
    """A seed can't be read or loaded."""


class BaseWorld(ABC):
    """A context manager with a sequence of UUIDs, whose position is part of the state."""

    def __init__(self) -> None:
        self._uuids = 0
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    def places(self) -> list[Place]:
        """The folders and servers that hold the state. A tool that uses them stays inside."""
        return []

    def uuid(self) -> UUID:
        """The next of a sequence that starts again at each reset. Drawing one is a write."""
        with self._lock:
            number, self._uuids = self._uuids, self._uuids + 1
        return _uuid(number)

    def _drawn(self) -> Iterator[str]:
        """A piece of each id that it has pinned, by which to know one in an idempotency key."""
        return (_uuid(number).hex[:8] for number in range(self._uuids))


def _uuid(number: int) -> UUID:
    return UUID(bytes=hashlib.sha256(b"tool-sandbox uuid %d" % number).digest()[:16], version=4)


class Held(ExitStack):
    """What a world must give back, at the latest when its process ends. A forked child doesn't."""

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._pid == os.getpid():
            super().close()


def fingerprint_of(state: str, uuids: int = 0) -> str:
    return hashlib.sha256(f"{state} {uuids}".encode()).hexdigest()[:32]


def portable(text: str) -> str:
    """Without the path of any `DirectoryWorld`, which differs by run and which apps store."""
    return re.sub(folder_pattern(), "<folder>", text) if FOLDER_PREFIX in text else text


def folder_pattern() -> str:
    return re.escape(str(temporary(FOLDER_PREFIX).parent / FOLDER_PREFIX)) + "[0-9a-f]{16}"


def temporary(prefix: str) -> Path:
    """A name for a new folder. Nothing is made, so that building a world does no work."""
    return Path(tempfile.gettempdir()).resolve() / f"{prefix}{os.urandom(8).hex()}"


def text_or_bytes(data: bytes) -> str | bytes:
    with suppress(UnicodeDecodeError):
        return data.decode()
    return data


def in_utc(moment: str | datetime) -> datetime:
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def row_changes(
    table: str, key: Sequence[str], before: Iterable[Row], after: Iterable[Row]
) -> list[Change]:
    """Rows are paired by the fields in `key`. With none, a row can only come or go."""

    def form(row: Row) -> str:
        return repr(sorted(row.items()))  # unlike ==, it tells 1 from True, and a NaN is itself

    def keyed(rows: list[Row], surplus: Counter[str]) -> Iterator[tuple[Any, Row]]:
        for row in rows:
            if surplus[form(row)] > 0:
                surplus[form(row)] -= 1
                values = tuple(row.get(field) for field in key)
                yield values[0] if len(values) == 1 else values or None, row

    old, new = list(before), list(after)
    old_forms, new_forms = Counter(map(form, old)), Counter(map(form, new))
    gone = {
        at if name is None else repr(name): Change(table, name, row, None)
        for at, (name, row) in enumerate(keyed(old, old_forms - new_forms))
    }
    come = [
        Change(table, name, gone.pop(repr(name)).before if repr(name) in gone else None, row)
        for name, row in keyed(new, new_forms - old_forms)
    ]
    return [*gone.values(), *come]


def check_seed_file(path: Path) -> None:
    """Name what a file is, where reading it as a seed would give a puzzling error."""
    with suppress(OSError), path.open("rb") as file:  # the reader explains a missing file
        start = file.read(64)
        for mark, what in _IMPOSTORS.items():
            if start.startswith(mark) and not (mark == _GZIP and path.suffix.lower() == ".gz"):
                raise SeedError(f"The seed {path} is {what}.")


def read_script(path: Path, decoded: str | None = None) -> str:
    """SQL text. A CR in a string is data, unless an editor gave the whole file that line end."""
    check_seed_file(path)
    script = decoded or read_text(path, error=SeedError)
    if not script.strip():
        raise SeedError(
            f"The seed {path} is empty. Export it again or, to start with no tables, put a "
            "comment in it."
        )
    if "\0" in script:
        raise SeedError(
            f"The seed {path} holds NUL bytes. If it is a script, save it as UTF-8; if it is a "
            "database, dump it as SQL."
        )
    for end in ("\r\n", "\r"):
        if f";{end}" in script and "\n" not in script.replace(end, ""):
            return script.replace(end, "\n")
    return script
