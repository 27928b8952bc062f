"""Every file is read here, within a limit, and written here, so that no crash can damage it.

Tests mock `open`, `os` and `pathlib` for their own tools, so this calls the modules beneath those.
"""
# ruff: noqa: PTH120

import io
import re
import stat
import sys
from _io import open as _open
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from os.path import dirname, realpath
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from sandbox._errors import SandboxError

if sys.platform == "win32":
    import nt as _os
else:
    import posix as _os

FORMAT = 3
MAX_FILE_BYTES = 256 * 2**20

names_in = _os.listdir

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
    try:
        with _open(path, "rb") as packed:
            file = gzip.GzipFile(fileobj=packed) if path.suffix.lower() == ".gz" else packed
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
    header, piece = None, min(_PIECE, kind.max_line)
    with (
        _explaining("read", path, kind.error),
        suppress(FileNotFoundError),
        _open(path, "rb", buffering=2**16) as file,
    ):
        for number, text in enumerate(iter(partial(file.readline, piece), b""), 1):
            try:
                if len(text) == piece:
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


def _whole_line(piece: bytes, file: BinaryIO, kind: Kind) -> bytes:
    line = bytearray(piece)
    while (
        len(line) <= kind.max_line and not line.endswith(b"\n") and (piece := file.readline(_PIECE))
    ):
        line += piece
    if len(line) > kind.max_line:
        raise SandboxError(f"the line is longer than the limit of {kind.max_line:,} bytes.")
    return bytes(line)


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
    if not stat.S_ISREG(_mode(path)):
        return None
    with _explaining("read", path, SandboxError), _open(path, "rb") as file:
        found = _MARKER.match(start := file.read(4096))
    return found[1].decode() if found else "" if start.strip() else None


def check_kind(path: Path, kind: Kind | None) -> None:
    """A file of a `kind` replaces only that kind, and any other, such as a report, none of ours."""
    error, held = kind.error if kind else SandboxError, marker_of(path)
    if stat.S_ISDIR(_mode(path)):
        raise error(f"{path} is a folder. Name a file in it.")
    if held not in (None, kind.marker if kind else ""):
        what = f"is not {kind.noun}" if kind else f"holds tool-sandbox's {held} data"
        raise error(f"{path} exists and {what}, so it is left alone. Choose another path.")


def check_writable(path: Path, kind: Kind | None = None) -> None:
    """Call it before the work, so that a slip in a path costs neither a file nor a long run."""
    check_kind(path, kind)
    if not _is_stream(path):
        place = _followed(path)
        while not exists(dirname(place)) and dirname(place) != place:
            place = dirname(place)
        with _explaining("write", path, kind.error if kind else SandboxError):
            _open(draft := _draft(place), "xb", buffering=0).close()
        remove(draft)


def write(
    path: Path, chunks: Iterable[bytes], error: Error = SandboxError, *, sync: bool = True
) -> None:
    """Replace the file in one step, keeping its mode and any link to it."""
    with _explaining("write", path, error):
        if _is_stream(path):
            with _open(path, "wb") as stream:
                return stream.writelines(chunks)
        _make_folder(dirname(target := _followed(path)))
        try:
            with _open(draft := _draft(target), "wb", buffering=2**16) as file:
                _copy_mode(target, draft)
                file.writelines(chunks)
                if sync:
                    file.flush()
                    _os.fsync(file.fileno())
            _os.replace(draft, target)
        except BaseException:
            remove(draft)
            raise


def write_lines(path: Path, kind: Kind, header: object, records: Iterable[object]) -> None:
    check_kind(path, kind)
    write(path, chain([kind.header(header)], map(kind.line, records)), kind.error)


class Appender:
    """Adds whole lines to a file, unbuffered, so that a killed process loses none."""

    def __init__(self, path: Path, error: Error = SandboxError) -> None:
        self.path, self._error = path, error
        with _explaining("write", path, error):
            self._file = _open(path, "ab", buffering=0)

    def append(self, text: bytes) -> None:
        written = 0
        try:
            while written < len(text):
                written += _os.write(self._file.fileno(), text[written:])
        except OSError:
            with _explaining("write", self.path, self._error):
                self._file.truncate(self._file.seek(-written, 2))  # half a line spoils the next
                raise

    def close(self, *, sync: bool = True) -> None:
        if sync and not self._file.closed:
            with suppress(OSError):  # the run's own failure matters more
                _os.fsync(self._file.fileno())
        self._file.close()

    def move_to(self, target: Path) -> None:
        """Close the file, and have it replace `target` in one step."""
        with _explaining("write", target, self._error):
            with self._file:
                _os.fsync(self._file.fileno())
            _copy_mode(target, self.path)
            _os.replace(self.path, _followed(target))


@contextmanager
def locked(path: Path, error: Error = SandboxError, *, wait: bool = True) -> Iterator[bool]:
    """Keep other processes off `path`, and tell whether the lock was had."""
    from filelock import lock_descriptor, unlock_descriptor  # slow to import, so not on replay

    marker = f"{_followed(path)}.lock"
    with ExitStack() as stack:
        with _explaining("write", path, error):
            _make_folder(dirname(marker))
            while True:  # until it is the marker that is there, not one that its holder removed
                number = stack.enter_context(_open(marker, "ab", buffering=0)).fileno()
                had = lock_descriptor(number, blocking=wait, poll_interval=0.005)
                if not had or version(marker)[-1:] == (_os.fstat(number).st_ino,):
                    break
                stack.close()
        if had:
            stack.callback(unlock_descriptor, number)
            stack.callback(remove, marker)
        yield had


def resolved(path: Path) -> Path:
    return Path(realpath(path))


def exists(path: Path | str) -> bool:
    return bool(_mode(path))


def version(path: Path | str) -> tuple[int, ...]:
    """Greater for a file that was changed later, and empty if there is none."""
    with suppress(OSError):
        found = _os.stat(path)
        return found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino
    return ()


def remove(path: Path | str) -> None:
    with suppress(OSError):
        _os.unlink(path)


def _mode(path: Path | str, *, follow: bool = True) -> int:
    try:
        return _os.stat(path, follow_symlinks=follow).st_mode
    except OSError:
        return 0


def _followed(path: Path) -> str:
    return realpath(path) if stat.S_ISLNK(_mode(path, follow=False)) else str(path.absolute())


def _is_stream(path: Path | str) -> bool:
    """Whether it is a pipe or a device, such as /dev/stdout, which no file may replace."""
    return not stat.S_ISREG(_mode(path) or stat.S_IFREG)


def _draft(path: str) -> str:
    return f"{path}.{_os.urandom(4).hex()}.tmp"


def _copy_mode(source: Path | str, target: Path | str) -> None:
    if mode := _mode(source):
        _os.chmod(target, stat.S_IMODE(mode))


def _make_folder(path: str) -> None:
    if not exists(path) and dirname(path) != path:
        _make_folder(dirname(path))
        with suppress(FileExistsError):  # another process was quicker
            _os.mkdir(path)


@contextmanager
def _explaining(verb: str, path: Path, error: Error) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        fix = " The file is as it was. Free some space, or fix the path or its permissions."
        reason = f"Can't {verb} {path}: {cause.strerror or cause}."
        raise error(reason + fix if verb == "write" else reason) from cause
