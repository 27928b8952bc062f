"""Every file is read here, within a limit, and written here, so that no crash can damage it."""

import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from sandbox._errors import SandboxError

FORMAT = 2
MAX_FILE_BYTES = 256 * 2**20

_PIECE = 2**20
_MARKER = re.compile(rb'\W*\{.*?"(\w+)"\s*:\s*"tool-sandbox"')
_encode = msgspec.json.Encoder().encode

Error = type[SandboxError]
H = TypeVar("H")


@dataclass(frozen=True, slots=True)
class Kind:
    """One of our JSON Lines files: `{marker: "tool-sandbox", "format": N, ...}`, then records."""

    marker: str
    noun: str  # with its article: "a cassette"
    remake: str  # how to get a new one: "record again"
    max_line: int = MAX_FILE_BYTES
    error: Error = SandboxError

    def header(self, fields: object = None) -> bytes:
        start = {self.marker: "tool-sandbox", "format": FORMAT}
        return self.line(start | (msgspec.to_builtins(fields) or {}) | start)

    def line(self, record: object) -> bytes:
        text = _encode(record) + b"\n"
        if len(text) > self.max_line:
            raise self.error(
                f"{len(text):,} bytes can't be saved, as a line of {self.noun} may hold "
                f"{self.max_line:,}. Have the tool return less."
            )
        return text


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES, error: Error = SandboxError) -> bytes:
    """A name that ends in `.gz` is unpacked, and the limit is on what comes out."""
    import gzip
    import zlib

    content = io.BytesIO()
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            while content.write(file.read(_PIECE)):
                if content.tell() > limit:
                    raise error(f"{path} holds more than the limit of {limit:,} bytes. Split it.")
    except (OSError, EOFError, zlib.error) as cause:
        raise error(f"Can't read {path}: {getattr(cause, 'strerror', None) or cause}.") from None
    return content.getvalue()


def read_text(path: Path, limit: int = MAX_FILE_BYTES, error: Error = SandboxError) -> str:
    """UTF-8, with its line ends as they are."""
    try:
        return read_bytes(path, limit, error).decode("utf-8-sig")
    except UnicodeDecodeError as cause:
        number = cause.object.count(b"\n", 0, cause.start) + 1
        raise error(
            f"{path}, line {number}: the text is not UTF-8. Save it as UTF-8, or end its name in "
            ".gz if it is gzipped."
        ) from None


def read_lines(
    path: Path,
    kind: Kind,
    header_type: type[H],
    add: Callable[[bytes, int], object],
    *,
    torn: bool = False,
) -> H | None:
    """Give each record's line and its number to `add`, and return the header, if there is a file.

    `add` refuses a line with a `ValueError` or a `SandboxError`. With `torn`, a last line that a
    killed process left half written is passed over.
    """
    header = None
    with (
        _explaining("read", path, kind.error),
        suppress(FileNotFoundError),
        path.open("rb", buffering=_PIECE) as file,
    ):
        for number, text in enumerate(iter(lambda: file.readline(_PIECE), b""), 1):
            try:
                if len(text) >= _PIECE or len(text) > kind.max_line:
                    text = _whole_line(text, file, kind)
                if not text.isascii():
                    text = text.decode("utf-8-sig").encode() or b"\n"
                if text.isspace():
                    continue
                if header is None:
                    header = msgspec.convert(_header_fields(text, kind), header_type)
                else:
                    add(text, number)
            except (ValueError, RecursionError, SandboxError) as error:
                whole_json = isinstance(error, msgspec.ValidationError | SandboxError)
                if not torn or whole_json or text.endswith(b"\n"):
                    reason = _explain(error, text, kind)
                    raise kind.error(f"{path}, line {number}: {reason}") from None
    return header


def _whole_line(start: bytes, file: BinaryIO, kind: Kind) -> bytes:
    line, piece = io.BytesIO(), start
    while line.write(piece):
        if line.tell() > kind.max_line:
            raise SandboxError(f"the line is longer than the limit of {kind.max_line:,} bytes.")
        piece = b"" if piece.endswith(b"\n") else file.readline(_PIECE)
    return line.getvalue()


def _header_fields(text: bytes, kind: Kind) -> dict[str, Any]:
    fields = msgspec.json.decode(text)
    if type(fields) is not dict or fields.get(kind.marker) != "tool-sandbox":
        raise SandboxError(
            f'this is not {kind.noun}, which starts {{"{kind.marker}":"tool-sandbox". '
            "Check the path, or restore that line."
        )
    version = fields.get("format")
    if type(version) is not int or version < 1:
        raise SandboxError(f'the header needs "format":{FORMAT}.')
    if version > FORMAT:
        raise SandboxError(
            f"the file has format {version}, and this release reads up to format {FORMAT}: "
            "upgrade tool-sandbox."
        )
    return fields


def _explain(error: Exception, text: bytes, kind: Kind) -> str:
    otherwise = f"or delete the file and {kind.remake}."
    if isinstance(error, SandboxError):
        return str(error)
    if text.startswith((b"<<<<<<<", b"=======", b">>>>>>>", b"|||||||")):
        return f"a merge conflict is unresolved. Keep one side, {otherwise}"
    if isinstance(error, UnicodeDecodeError) or b"\0" in text:
        return "the text is not UTF-8. Save the file as UTF-8."
    if b"\r" in text.strip():
        return "the lines end in CR alone. Save the file with LF or CRLF line endings."
    if isinstance(error, RecursionError):
        return f"the line is nested too deeply. Correct it, {otherwise}"
    if type(error) is not msgspec.DecodeError:
        return f"{error}. Correct the line, {otherwise}"
    return (
        f"the line is cut short or is not one JSON object ({error}). Each record stays on one "
        f"line. Restore it, {otherwise}"
    )


def marker_of(path: Path) -> str | None:
    """Which of our files this is. It is "" for any other, and `None` if there is nothing in it."""
    with _explaining("read", path, SandboxError):
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(4096)
    found = _MARKER.match(start)
    return found[1].decode() if found else "" if start.strip() else None


def check_writable(path: Path, kind: Kind | None = None) -> None:
    """Call it before the work, so that a slip in a path costs neither a file nor a long run.

    A file of a `kind` replaces only that kind, and any other, such as a report, none of ours.
    """
    import tempfile

    error, held = kind.error if kind else SandboxError, marker_of(path)
    if path.is_dir():
        raise error(f"{path} is a folder. Name a file in it.")
    if held not in (None, kind.marker if kind else ""):
        what = f"is not {kind.noun}" if kind else f"holds tool-sandbox's {held} data"
        raise error(f"{path} exists and {what}, so it is left alone. Choose another path.")
    with _explaining("write", path, error):
        if not _is_stream(path):
            folder = next(folder for folder in path.resolve().parents if folder.exists())
            tempfile.TemporaryFile(dir=folder).close()


def write(
    path: Path, chunks: Iterable[bytes], error: Error = SandboxError, *, sync: bool = True
) -> None:
    """Replace the file in one step, keeping its mode and any link to it."""
    with _explaining("write", path, error):
        if _is_stream(path):
            path.write_bytes(b"".join(chunks))
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"{target.name}.{os.urandom(4).hex()}.tmp")
        try:
            with draft.open("wb", buffering=_PIECE) as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
                file.writelines(chunks)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write_lines(path: Path, kind: Kind, header: object, records: Iterable[object]) -> None:
    check_writable(path, kind)
    write(path, chain([kind.header(header)], map(kind.line, records)), kind.error)


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, such as /dev/stdout, which no file may replace."""
    return path.exists() and not path.is_file()


class Appender:
    """Adds whole lines to a file, unbuffered, so that a killed process loses none."""

    def __init__(self, path: Path, error: Error = SandboxError) -> None:
        self.path, self._error = path, error
        with _explaining("write", path, error):
            self._file = path.open("ab", buffering=0)
        self._size = self._file.tell()

    def append(self, text: bytes) -> None:
        try:
            written = self._file.write(text)
            while written < len(text):
                written += self._file.write(text[written:])
        except OSError:
            with _explaining("write", self.path, self._error):
                self._file.truncate(self._size)  # half a line would spoil the next one
                raise
        self._size += written

    def close(self, *, sync: bool = True) -> None:
        with self._file, suppress(OSError):  # the run's own failure matters more
            if sync:
                os.fsync(self._file.fileno())


@contextmanager
def locked(path: Path, error: Error = SandboxError, *, wait: bool = True) -> Iterator[bool]:
    """Keep other processes off `path`, and tell whether the lock was had."""
    from filelock import FileLock, Timeout  # slow to import, and replay never needs it

    marker = Path(f"{path.resolve()}.lock")
    lock = FileLock(marker, thread_local=False)
    with _explaining("write", path, error), suppress(Timeout):
        marker.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=wait, poll_interval=0.005)
    with ExitStack() as stack:
        if lock.is_locked:
            stack.callback(lock.release)
            stack.callback(_remove, marker)  # safe while held: a waiter that gets it tries again
        yield lock.is_locked


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@contextmanager
def _explaining(verb: str, path: Path, error: Error) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        fix = " The file is as it was. Free some space, or fix the path or its permissions."
        reason = f"Can't {verb} {path}: {cause.strerror or cause}."
        raise error(reason + fix if verb == "write" else reason) from cause
