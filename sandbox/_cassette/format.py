"""A header, then one call a line. docs/cassette-format.md is the specification.

Each format has only added fields, so the older ones are read as they are.
"""

import hashlib
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import msgspec
from msgspec import Raw

from sandbox._codec import MAX_JSON_DEPTH, call_key, key
from sandbox._codec.stored import ABSENT, Stored, parse
from sandbox._errors import CassetteError
from sandbox._files import FORMAT, Kind
from sandbox._watch.code import Code

MAX_LINE_BYTES = 64 * 2**20
MAX_LINE_DEPTH = MAX_JSON_DEPTH + 1
CASSETTE = Kind("cassette", "a cassette", "record again", MAX_LINE_BYTES, CassetteError)

K = TypeVar("K")
T = TypeVar("T")
Effect = Literal["write", "external", "local", "unknown"]
Slots = dict[bytes, list[int]]  # lines' indexes, by key and `under`


class SeedId(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    kind: str
    seed: str
    sources: dict[str, str] = {}  # digests of the code and files that a function seed came from


class CassetteHeader(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    cassette: Literal["tool-sandbox"] = "tool-sandbox"
    format: int = FORMAT
    now: str | None = None
    world: SeedId | None = None
    code: dict[str, Code] = {}  # by the id that lines give
    suites: dict[str, int] | msgspec.UnsetType = msgspec.UNSET  # who records here; their trials

    def for_lines(self, lines: Iterable["Line"], *others: "CassetteHeader | None") -> Self:
        """With just the code that `lines` name, from here or from the other headers."""
        known = ChainMap(self.code, *(other.code for other in others if other))
        used = sorted({line.code for line in lines if line.code} & known.keys())
        suites = dict(
            sorted(s for h in (self, *others) if h and h.suites for s in h.suites.items())
        )
        code = {name: known[name] for name in used}
        return msgspec.structs.replace(self, code=code, suites=suites or msgspec.UNSET)

    def fits(self, other: "CassetteHeader") -> bool:
        """Whether calls recorded under both may share a file."""
        ours, theirs = (header.world or SeedId("", "") for header in (self, other))
        edited = any(theirs.sources.get(name, was) != was for name, was in ours.sources.items())
        return (self.now, ours.seed) == (other.now, theirs.seed) and not edited


class Inside(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What a fault could be aimed at within a call."""

    tools: list[str] = []  # the wrapped ones that it called
    requests: list[str] = []  # to a world's server, each as "METHOD /path"
    counts: list[int] = []  # of the requests that each fault of the line's `under` matched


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
    code: str | None = None  # the tool's source, as an id in the header
    bound: Raw = ABSENT  # the scalars that it read from its object, closure or context
    digests: Raw = ABSENT  # of the rest of its surroundings
    reach: tuple[str, ...] = ()  # what it did outside the world, each as "kind target"
    own: tuple[str, ...] = ()  # the attributes of its own object that it changed
    changed: tuple[str, ...] = ()  # what else it changed that a tool reads
    edits: Raw = ABSENT  # what it did to its arguments and its context
    imported: bool = False  # it is from a log, so no refresh can ask it again
    under: str = ""  # the faults that were injected into its requests
    requests: Raw = ABSENT  # the HTTP exchanges that it made
    inside: Inside | None = None
    verdict: bool = False  # it is no call, but what a suite's check said of the state

    def key(self, matched: Callable[[Any], Any] | None = None) -> bytes:
        """`matched` gives the part of the arguments that counts in this run."""
        args = parse(self.args)
        args = call_key(matched(args) if matched else args)
        return args + key(parse(self.vary)) if self.vary else args

    def identity(self) -> bytes:
        """Equal for recordings of one call by one version of its tool, for one caller."""
        surroundings = (parse(raw or b"null") for raw in (self.bound, self.digests))
        return self.key() + key([self.code, *surroundings, self.under, self.verdict])

    def same_ending(self, other: "Line") -> bool:
        """Whether two recordings of a call lead to one state."""
        return self.world == other.world and self.same_outcome(other)

    def make_id(self, call_key: bytes) -> str:
        """Made from the content, so that any process gives one write the same id."""
        content = (self.after, self.tool, Raw(call_key), self.parts(), self.world)
        # With no fingerprint to tell, other code or data may have done anything under this reply.
        code = None if self.world else self.code
        data = None if self.world and not (self.own or self.changed) else self.digests
        cause = code, self.bound, self.edits, data, self.under
        return hashlib.sha256(_encode((*content, *filter(None, cause)))).hexdigest()[:16]


@dataclass(slots=True)
class Cassette:
    """A file's lines. `header` is `None` where there is no file yet."""

    path: Path
    header: CassetteHeader | None = None
    lines: list[Line] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    writes: dict[str, Line] = field(default_factory=dict)
    children: dict[str | None, list[int]] = field(default_factory=dict)  # indexes, by `after`
    verdicts: dict[tuple[str | None, str], list[int]] = field(default_factory=dict)  # and `tool`
    first_reads: dict[str, int] = field(default_factory=dict)  # by tool
    has_unknown: bool = False
    slots: dict[object, Slots] = field(default_factory=dict)  # the matcher's
    partial: bool = False  # a journal may point at writes that it does not hold

    @property
    def tools(self) -> set[str]:
        return {*self.first_reads, *(line.tool for line in self.writes.values())}

    def fits(self, header: CassetteHeader) -> bool:
        return self.header is None or self.header.fits(header)

    def add(self, text: bytes, number: int) -> None:
        if len(text) > 2 * MAX_LINE_DEPTH:
            _check_depth(text)
        line, index = _decode_line(text), len(self.lines)
        if not line.result or line.items or line.error or line.returned or line.requests:
            _check_outcome(line)
        if memoryview(line.args)[0] != _BRACE:
            raise CassetteError('"args" must be an object of arguments by name.')
        if line.after is not None and line.after not in self.writes and not self.partial:
            raise CassetteError(
                f'"after" names the write {line.after!r}, which no earlier line holds. '
                "Restore that line above this one, or delete the lines that follow from it."
            )
        if line.verdict:
            self.verdicts.setdefault((line.after, line.tool), []).append(index)
        else:
            if line.id is not None or line.effect or line.world is not None:
                self._add_write(line)
            elif line.tool not in self.first_reads:
                self.first_reads[line.tool] = index
            self.children.setdefault(line.after, []).append(index)
        self.lines.append(line)
        self.numbers.append(number)

    def _add_write(self, line: Line) -> None:
        if line.id is None or line.effect is None or line.id == line.after:
            raise CassetteError('a write needs both an "effect" and an "id" of its own.')
        self.has_unknown |= line.effect == "unknown"
        if (first := self.writes.setdefault(line.id, line)) is not line:
            calls = {(each.after, each.tool, each.under, each.key()) for each in (first, line)}
            if len(calls) > 1 or not first.same_ending(line):
                raise CassetteError(
                    f"another write has the id {line.id!r}. Give this one a new id."
                )

    def where(self, index: int) -> str:
        return f"{self.path}, line {self.numbers[index]}"

    def code_of(self, line: Line) -> Code | None:
        return self.header.code.get(line.code) if self.header and line.code else None


def code_id(code: Code) -> str:
    return hashlib.sha256(_encode(code)).hexdigest()[:8]


def grouped(items: Iterable[T], by: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(by(item), []).append(item)
    return groups


def in_order(lines: Iterable[Line]) -> list[Line]:
    """With each write ahead of what follows it, and less the lines whose write is gone."""
    ordered: list[Line] = []
    known: set[str | None] = {None}
    waiting: dict[str | None, list[Line]] = {}
    for line in lines:
        ready = [line] if line.after in known else []
        if not ready:
            waiting.setdefault(line.after, []).append(line)
        for each in ready:  # which grows
            known.add(each.id)
            ready += waiting.pop(each.id, [])
        ordered += ready
    return ordered


_encode = msgspec.json.Encoder().encode
_decode_line = msgspec.json.Decoder(Line).decode
_BRACE = ord("{")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def _check_depth(text: bytes) -> None:
    # Deleting the opening brackets counts them in less than half the time of `count`.
    if len(text) - len(text.replace(b"[", b"").replace(b"{", b"")) <= MAX_LINE_DEPTH:
        return
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(marks.split(b'"')[::2])
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if any(depth > MAX_LINE_DEPTH for depth in depths):
        raise CassetteError(f"the line is nested deeper than the limit of {MAX_LINE_DEPTH} levels.")


def _check_outcome(line: Line) -> None:
    if bool(line.result) == bool(line.items or line.error):
        raise CassetteError('a call needs one of "result", "error" and "items".')
    if line.returned and (line.error or not line.items):
        raise CassetteError('"returned" goes only with the "items" of a stream that did not fail.')
    if line.requests and memoryview(line.requests)[0] != ord("["):
        raise CassetteError('"requests" must be a list of exchanges.')
