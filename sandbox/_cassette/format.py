"""Format 1: a header, then one call a line. docs/cassette-format.md is its specification."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Raw

from sandbox._codec import MAX_JSON_DEPTH, key
from sandbox._codec.ignore import Paths, without
from sandbox._codec.stored import ABSENT, Stored, parse
from sandbox._errors import CassetteError, UnstorableValue

FORMAT = 1
MAX_LINE_BYTES = 64 * 2**20
MAX_LINE_DEPTH = MAX_JSON_DEPTH + 1

Effect = Literal["write", "external", "unknown"]


class Seed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kind: str
    seed: str


class Header(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    cassette: Literal["tool-sandbox"] = "tool-sandbox"
    format: int = FORMAT
    now: str | None = None
    world: Seed | None = None

    def fits(self, other: "Header") -> bool:
        """Whether calls recorded under both may share a file."""
        ours, theirs = self.world and self.world.seed, other.world and other.world.seed
        return (self.now, ours) == (other.now, theirs)


class Line(Stored, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """One recorded call. A write has an `effect` and an `id`, which `after` points at."""

    tool: str
    args: Raw
    vary: Raw = ABSENT
    after: str | None = None
    effect: Effect | None = None
    id: str | None = None
    world: str | None = None  # the new fingerprint, if the call changed the world
    tests: tuple[str, ...] = ()

    def key(self, ignored: Paths = ()) -> bytes:
        args = key(without(parse(self.args), ignored))
        return args + key(parse(self.vary)) if self.vary else args

    def same_ending(self, other: "Line") -> bool:
        """Whether two recordings of a call lead to one state."""
        return self.world == other.world and self.same_outcome(other)

    def make_id(self, call_key: bytes) -> str:
        """Made from the content, so that any process gives one write the same id."""
        content = (self.after, self.tool, Raw(call_key), self.parts(), self.world)
        return hashlib.sha256(_encode(content)).hexdigest()[:16]


@dataclass(slots=True)
class Cassette:
    """A file's lines. `header` is `None` where there is no file yet."""

    path: Path
    header: Header | None = None
    lines: list[Line] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    writes: dict[str, Line] = field(default_factory=dict)
    children: dict[str | None, list[int]] = field(default_factory=dict)  # indexes, by `after`

    def where(self, index: int) -> str:
        return f"{self.path}, line {self.numbers[index]}"

    def writes_before(self, line: Line) -> list[Line]:
        path = []
        while line.after is not None:
            line = self.writes[line.after]
            path.append(line)
        return path[::-1]


_encode = msgspec.json.Encoder().encode
_decode_line = msgspec.json.Decoder(Line).decode
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def render(record: msgspec.Struct) -> bytes:
    text = _encode(record) + b"\n"
    if len(text) > MAX_LINE_BYTES:
        raise UnstorableValue(
            f"The call takes {len(text):,} bytes, and a line may hold {MAX_LINE_BYTES:,}. "
            "Have the tool return less, or name it in passthrough=."
        )
    return text


def parse_cassette(path: Path, texts: Iterable[bytes], *, partial: bool = False) -> Cassette:
    """Read a file's lines. A `partial` one may point at writes that it does not hold."""
    cassette = Cassette(path)
    for number, text in _numbered(texts):
        try:
            if len(text) > 2 * MAX_LINE_DEPTH:
                _check_limits(text)
            if not text.isascii():
                text.decode()
            if cassette.header is None:
                cassette.header = _parse_header(text)
            else:
                _add(cassette, _decode_line(text), number, partial)
        except (ValueError, RecursionError, CassetteError) as error:
            if partial and not text.endswith(b"\n"):
                break  # the process died while it wrote this line
            raise CassetteError(f"{path}, line {number}: {_explain(error, text)}") from None
    return cassette


def _numbered(texts: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    for number, text in enumerate(texts, 1):
        if number == 1:
            text = text.removeprefix(b"\xef\xbb\xbf")
        if text and (not text.isspace() or len(text) > MAX_LINE_BYTES):
            yield number, text


def _check_limits(text: bytes) -> None:
    if len(text) > MAX_LINE_BYTES:
        raise CassetteError(f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes.")
    # Deleting the opening brackets counts them in less than half the time of `count`.
    if len(text) - len(text.replace(b"[", b"").replace(b"{", b"")) <= MAX_LINE_DEPTH:
        return
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(marks.split(b'"')[::2])
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if any(depth > MAX_LINE_DEPTH for depth in depths):
        raise CassetteError(f"the line is nested deeper than the limit of {MAX_LINE_DEPTH} levels.")


def _parse_header(text: bytes) -> Header:
    fields = msgspec.json.decode(text)
    if type(fields) is not dict or fields.get("cassette") != "tool-sandbox":
        raise CassetteError(
            "this is not a cassette's header, which comes first and starts "
            '{"cassette":"tool-sandbox". Check the path, or restore that line.'
        )
    version = fields.get("format")
    if type(version) is not int or version < 1:
        raise CassetteError(f'the header needs "format":{FORMAT}.')
    if version > FORMAT:
        raise CassetteError(
            f"the file has format {version}, and this release reads format {FORMAT}: "
            "upgrade tool-sandbox."
        )
    return msgspec.convert(fields, Header)


def _add(cassette: Cassette, line: Line, number: int, partial: bool) -> None:
    if bool(line.result) == bool(line.items or line.error):
        raise CassetteError('a call needs one of "result", "error" and "items".')
    if line.returned and (line.error or not line.items):
        raise CassetteError('"returned" goes only with the "items" of a stream that did not fail.')
    if memoryview(line.args)[0] != ord("{"):
        raise CassetteError('"args" must be an object of arguments by name.')
    if line.after is not None and line.after not in cassette.writes and not partial:
        raise CassetteError(
            f'"after" names the write {line.after!r}, which no earlier line holds. '
            "Restore that line above this one, or delete the lines that follow from it."
        )
    if line.id is not None or line.effect is not None or line.world is not None:
        _add_write(cassette, line)
    cassette.children.setdefault(line.after, []).append(len(cassette.lines))
    cassette.lines.append(line)
    cassette.numbers.append(number)


def _add_write(cassette: Cassette, line: Line) -> None:
    if line.id is None or line.effect is None or line.id == line.after:
        raise CassetteError('a write needs both an "effect" and an "id" of its own.')
    first = cassette.writes.setdefault(line.id, line)
    if first is not line and not (
        (first.after, first.tool, first.key()) == (line.after, line.tool, line.key())
        and first.same_ending(line)
    ):
        raise CassetteError(f"another write has the id {line.id!r}. Give this one a new id.")


def _explain(error: Exception, text: bytes) -> str:
    if isinstance(error, CassetteError):
        return str(error)
    if text.startswith((b"<<<<<<<", b"=======", b">>>>>>>", b"|||||||")):
        return "a merge conflict is unresolved. Keep one side, or delete the file and record again."
    if isinstance(error, UnicodeDecodeError) or b"\0" in text:
        return "the text is not UTF-8. Save the file as UTF-8."
    if b"\r" in text.strip():
        return "the lines end in CR alone. Save the file with LF or CRLF line endings."
    if isinstance(error, msgspec.ValidationError):
        return f"{error}. Correct the line, or delete the file and record again."
    return (
        f"the line is cut short or is not one JSON object ({error}). Each call stays on one line. "
        "Restore the file, or delete it and record again."
    )
