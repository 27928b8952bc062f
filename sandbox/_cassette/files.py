"""Reading a cassette, and replacing it so that no crash can damage it."""

import functools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from sandbox._cassette.format import MAX_LINE_BYTES, Cassette, parse_cassette, render
from sandbox._errors import CassetteError

_BUFFER = 2**20


def read(path: Path, *, partial: bool = False) -> Cassette:
    """A missing or empty file gives a cassette with no header; a damaged one raises."""
    try:
        with path.open("rb", buffering=_BUFFER) as file:
            texts = iter(functools.partial(file.readline, MAX_LINE_BYTES + 1), b"")
            return parse_cassette(path, texts, partial=partial)
    except FileNotFoundError:
        return Cassette(path)
    except OSError as error:
        raise CassetteError(f"Can't read the cassette {path}: {error.strerror}.") from error


def read_existing(path: str | os.PathLike[str]) -> Cassette:
    cassette = read(Path(path))
    if cassette.header is None:
        raise CassetteError(f"There is no cassette at {path}. Check the path, or record it first.")
    return cassette


def write(path: Path, header: Struct, lines: Iterable[Struct]) -> None:
    """Replace the file in one step. The caller holds `locked(path)`."""
    draft = path.with_name(f"{path.name}.tmp")
    try:
        with writing(path):
            with draft.open("wb", buffering=_BUFFER) as file:
                file.write(render(header))
                file.writelines(map(render, lines))
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CassetteError(
            f"Can't write {path}: {error.strerror or error}. The cassette is as it was. "
            "Free some space or fix the folder's permissions, and run again."
        ) from error


@contextmanager
def locked(path: Path, *, blocking: bool = True) -> Iterator[bool]:
    """Keep other processes off `path`, and tell whether the lock was had."""
    from filelock import FileLock, Timeout  # slow to import, and replay never needs it

    marker = path.with_name(f"{path.name}.lock")
    lock = FileLock(marker, thread_local=False)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            lock.acquire(blocking=blocking, poll_interval=0.005)
    if not lock.is_locked:
        yield False
        return
    try:
        yield True
    finally:
        # Safe while it is held: a waiter that gets an unlinked file tries again.
        with suppress(OSError):
            marker.unlink()
        lock.release()
