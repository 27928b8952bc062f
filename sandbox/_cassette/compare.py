"""A cassette as short lines of text, and what differs between two cassettes.

A call is known by the calls that lead to it, not by ids, which change with every answer.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

import msgspec

from sandbox._cassette.diff import brief, describe_line, shared_start
from sandbox._cassette.format import Cassette, Line
from sandbox._codec.stored import parse

_WIDTH = 100
_WRITES_SHOWN = 3
# Long text breaks after a clause where it can, so that an edit leaves the other pieces alone.
_PIECE = re.compile(rf".{{20,{_WIDTH}}}?[.,;!?](?: |(?=\"))|.{{1,{_WIDTH}}}(?: |$)|.{{{_WIDTH}}}")
_INDEX = re.compile(r"\[\d+\]")


class _Row(NamedTuple):
    field: str
    text: str

    def __str__(self) -> str:
        return f"{self.field}: {self.text}".rstrip(" ")

    def unnumbered(self) -> str:
        """So that one more item in a list does not change all that follow."""
        return str(self._replace(field=_INDEX.sub("[]", self.field)))


class _Entry(NamedTuple):
    call: str
    after: str
    rows: list[_Row]

    def heading(self) -> str:
        return f"{self.call} after {self.after}" if self.after else self.call


@dataclass(frozen=True, slots=True)
class Difference:
    """`after` names the last writes before the call, and each of `lines` starts with + or -."""

    kind: Literal["added", "removed", "changed"]
    call: str
    after: str
    lines: list[str]


def outline(cassette: Cassette) -> Iterator[str]:
    """In an order of its own and with one value a line, for a line diff such as git's."""
    for entry in _entries(cassette, {}, worlds=True).values():
        yield entry.heading()
        yield from (f"    {row.unnumbered()}" for row in entry.rows)


def compare(old: Cassette, new: Cassette) -> Iterator[Difference]:
    paths: dict[object, int] = {}
    # From another seed every fingerprint differs, which the header says once.
    worlds = bool(old.header and new.header and old.header.world == new.header.world)
    was, now = _entries(old, paths, worlds=worlds), _entries(new, paths, worlds=worlds)
    for path, entry in (now | was).items():
        before, after = (side[path].rows if path in side else [] for side in (was, now))
        if before != after:
            kind: Any = "added" if path not in was else "removed" if path not in now else "changed"
            yield Difference(kind, entry.call, entry.after, list(_changed(before, after)))


def _entries(cassette: Cassette, paths: dict[object, int], *, worlds: bool) -> dict[int, _Entry]:
    """By a number for each call's path, which `paths` makes the same in two cassettes."""
    entries = {-1: _Entry("header", "", _header(cassette))}
    pending: list[tuple[str | None, int, list[str]]] = [(None, -1, [])]
    while pending:
        state, here, writes = pending.pop()
        lines = (cassette.lines[index] for index in cassette.children.get(state, ()))
        calls = [((line.tool, line.key(), bytes(line.bound), line.under), line) for line in lines]
        after, repeats, branches = ", ".join(writes), Counter[object](), []
        for call, line in sorted(calls, key=lambda pair: pair[0]):
            repeats[call] += 1
            path = paths.setdefault((here, call, repeats[call]), len(paths))
            entries[path] = _Entry(_name(line), after, _fields(line, worlds))
            if line.id and cassette.writes[line.id] is line:
                shown = ["...", *writes[1 - _WRITES_SHOWN :]] if writes[2:] else writes
                branches.append((line.id, path, [*shown, describe_line(line)]))
        pending += reversed(branches)
    return entries


def _name(line: Line) -> str:
    callers = (f" for {brief(parse(raw))}" for raw in (line.vary, line.bound) if raw)
    return describe_line(line) + "".join(callers) + (line.under and f" under {line.under}")


def _header(cassette: Cassette) -> list[_Row]:
    if (header := cassette.header) is None:
        return []
    facts = {"now": header.now, "seed": header.world and header.world.seed}
    parts = {part for code in header.code.values() for part in code.parts.items()}
    code = [_Row(f"code of {name}", digest) for name, digest in sorted(parts)]
    return [*(_Row(name, value) for name, value in facts.items() if value), *code]


def _fields(line: Line, worlds: bool) -> list[_Row]:
    fields = msgspec.json.decode(msgspec.json.encode(line))
    named = len(line.args) + len(line.vary) + len(line.bound) <= _WIDTH  # whole, in the heading
    hidden = ["tool", "after", "id", "code", "under", *["world"] * (not worlds)]
    hidden += ["args", "vary", "bound"] * named
    return [row for name in fields if name not in hidden for row in _rows(fields[name], name)]


def _rows(tree: Any, field: str) -> Iterator[_Row]:
    if tree and isinstance(tree, dict):
        for name, value in tree.items():
            yield from _rows(value, f"{field}.{name}")
    elif tree and isinstance(tree, list):
        for index, value in enumerate(tree):
            if value and isinstance(value, dict | list):
                yield _Row(f"{field}[{index}]", "")
            yield from _rows(value, f"{field}[{index}]")
    elif isinstance(tree, str) and (len(tree) > _WIDTH or "\n" in tree):
        for text in tree.split("\n"):
            for number, piece in enumerate(_PIECE.findall(text) or [""]):
                yield _Row(field, f"{'+' if number else '|'} {piece}")
    else:
        yield _Row(field, msgspec.json.encode(tree).decode())


def _changed(before: list[_Row], after: list[_Row]) -> Iterator[str]:
    old, new = ([row.unnumbered() for row in rows] for rows in (before, after))
    start = shared_start(old, new)  # the matcher is slow on long runs of equal rows
    end = shared_start(old[start:][::-1], new[start:][::-1])
    matcher = SequenceMatcher(None, old[start : len(old) - end], new[start : len(new) - end])
    for tag, a, b, c, d in matcher.get_opcodes():
        if tag != "equal":
            yield from (f"- {row}" for row in before[start + a : start + b])
            yield from (f"+ {row}" for row in after[start + c : start + d])
