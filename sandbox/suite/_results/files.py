"""Results files and sweep files: a header, then one record a line.

docs/results-format.md is their specification.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from sandbox._errors import SandboxError

FORMAT = 1
MAX_LINE_BYTES = 256 * 2**20

Kind = Literal["results", "sweep"]
H = TypeVar("H")
R = TypeVar("R")

_encode = msgspec.json.Encoder().encode


class _WrongFile(ValueError):
    """Its text is the whole explanation."""


def read(
    path: Path, kind: Kind, header_type: type[H], parse: Callable[[str], R]
) -> tuple[H, list[R]]:
    """A last line that a killed run left half written is passed over. Other damage raises."""
    header, records = None, []
    with _explaining("read", path), path.open("rb") as file:
        for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            try:
                if len(raw) > MAX_LINE_BYTES:
                    raise ValueError(f"a line may hold {MAX_LINE_BYTES:,} bytes")
                if not (text := raw.decode("utf-8-sig").strip()):
                    continue
                if header is None:
                    header = msgspec.convert(_header(text, kind), header_type)
                else:
                    records.append(parse(text))
            except (ValueError, RecursionError) as error:
                if header is None or kind != "results" or not _is_torn(raw, error):
                    raise SandboxError(f"{path}, line {number}: {_explain(error, raw)}") from None
    if header is None:
        raise SandboxError(f"{path} is empty, so it holds no {kind}. Run the suite again.")
    return header, records


def write(path: Path, kind: Kind, header: msgspec.Struct, records: Iterable[object]) -> None:
    """Replace the file in one step."""
    check_replaceable(path, kind)
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    with _explaining("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                fields = {kind: "tool-sandbox", "format": FORMAT, **msgspec.to_builtins(header)}
                file.write(_encode(fields) + b"\n")
                file.writelines(_encode(record) + b"\n" for record in records)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def append(path: Path, record: object) -> None:
    with _explaining("write", path), path.open("ab") as file:
        file.write(_encode(record) + b"\n")


def is_blank(path: Path) -> bool:
    with _explaining("read", path):
        return not path.exists() or path.stat().st_size == 0


def check_replaceable(path: Path, kind: Kind) -> None:
    """A slip of the hand must not cost a cassette or a case file."""
    if is_blank(path):
        return
    with _explaining("write", path), path.open("rb") as file:
        start = b"".join(file.read(256).split())
    if b'{"%b":"tool-sandbox"' % kind.encode() not in start:
        raise SandboxError(
            f"{path} exists and is not a {kind} file, so it is left alone. Choose another path."
        )


def _header(text: str, kind: Kind) -> dict[str, Any]:
    fields = msgspec.json.decode(text)
    if type(fields) is not dict or fields.get(kind) != "tool-sandbox":
        raise _WrongFile(
            f'this is not a {kind} file, which starts {{"{kind}":"tool-sandbox". Check the path.'
        )
    version = fields.get("format")
    if type(version) is not int or version < 1:
        raise _WrongFile(f'the header needs "format":{FORMAT}.')
    if version > FORMAT:
        raise _WrongFile(
            f"the file has format {version}, and this release reads format {FORMAT}: "
            "upgrade tool-sandbox."
        )
    return fields


def _is_torn(raw: bytes, error: Exception) -> bool:
    whole_json = isinstance(error, msgspec.ValidationError)
    return not (raw.endswith(b"\n") or whole_json or len(raw) > MAX_LINE_BYTES)


def _explain(error: Exception, raw: bytes) -> str:
    if isinstance(error, _WrongFile):
        return str(error)
    if raw.startswith((b"<<<<<<<", b"=======", b">>>>>>>", b"|||||||")):
        return "a merge conflict is unresolved. Keep one side, or run the suite again."
    if isinstance(error, UnicodeDecodeError) or b"\0" in raw:
        return "the text is not UTF-8. Save the file as UTF-8."
    return f"{error}. Each line is one JSON object. Restore the file, or run the suite again."


@contextmanager
def _explaining(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError(f"Can't {verb} {path}: {error.strerror or error}.") from error
