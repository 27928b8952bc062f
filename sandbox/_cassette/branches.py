"""Joining the versions of a cassette that two branches made from one base.

A call that one side added was answered by that side's tools and seed. Where the other side changed
those, the answer may no longer hold, so it is left out, and a note says so.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import structs

from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import Cassette, CassetteHeader, Line, grouped, in_order
from sandbox._cassette.merge import agree
from sandbox._text import plural

_SHOWN = 10
_Call = tuple[str | None, str, bytes]  # state, tool and identity


@dataclass(frozen=True, slots=True)
class Joined:
    header: CassetteHeader
    lines: list[Line]
    notes: list[str]  # what was left out, and why


class _Side:
    def __init__(self, cassette: Cassette) -> None:
        self.cassette, self.header = cassette, cassette.header or CassetteHeader()
        self.calls = grouped(cassette.lines, _call)
        self.parts = {part for code in self.header.code.values() for part in code.parts.items()}

    def edits(self, base: "_Side") -> dict[str, set[str]]:
        """The new digests of each function or constant."""
        edits = grouped(self.parts - base.parts, lambda part: part[0])
        return {name: {digest for _, digest in parts} for name, parts in edits.items()}

    def moved(self, base: "_Side", other: "_Side") -> Line | None:
        """An answer that only this side changed, where no edit of its tool shows why."""
        for call, lines in self.calls.items():
            was = base.calls.get(call) or base.calls.get(
                _call(structs.replace(lines[0], code=None))
            )
            shared = call in other.calls and _agree(lines, other.calls[call])
            if was and not _agree(was, lines) and not shared:
                return lines[0]
        return None


def join(base: Cassette, ours: Cassette, theirs: Cassette) -> Joined:
    was, here, there = map(_Side, (base, ours, theirs))
    if not here.header.fits(there.header):
        changed = [side for side in (here, there) if not side.header.fits(was.header)]
        return _one_side(changed, was, here, there, "the seed or the clock")
    if not was.header.fits(here.header):  # both changed it alike, so they share no line with it
        was.calls = {}
    moved = {here: here.moved(was, there), there: there.moved(was, here)}
    if line := moved[here] or moved[there]:
        changed = [side for side in moved if moved[side]]
        return _one_side(changed, was, here, there, f"answers, such as to {describe_line(line)}")
    our_edits, their_edits = here.edits(was), there.edits(was)
    if clashes := [
        n for n in our_edits if their_edits.get(n, our_edits[n]).isdisjoint(our_edits[n])
    ]:
        return _one_side([here, there], was, here, there, min(clashes))
    return _both_sides(was, here, there)


def _one_side(changed: list[_Side], was: _Side, here: _Side, there: _Side, what: str) -> Joined:
    """Any answer may depend on `what`, so none is taken from the side that saw no change."""
    kept, other = (there, here) if changed == [there] else (here, there)
    lost = [
        line
        for call, lines in other.calls.items()
        if not any(call in side.calls and _covers(side.calls[call], lines) for side in (was, kept))
        for line in lines
    ]
    if len(changed) == 2:
        why = f"Both sides changed {what}. Ours is kept: refresh it"
        return Joined(kept.header, kept.cassette.lines, [f"{why}.", *_left_out(lost, "of theirs")])
    why = f"that {'we' if other is here else 'they'} added, as the other side changed {what}"
    return Joined(kept.header, kept.cassette.lines, _left_out(lost, why))


def _both_sides(was: _Side, here: _Side, there: _Side) -> Joined:
    stale = _stale_code(here, there.edits(was)) | _stale_code(there, here.edits(was))
    chosen: dict[int, Line] = {}  # by the identity of the line whose place it takes
    pruned: dict[str | None, Line] = {}
    disputed: list[Line] = []
    for call in here.calls | there.calls:
        old, our, their = (side.calls.get(call, []) for side in (was, here, there))
        lines = our or their
        if our and their:
            if not _agree(our, their):
                disputed += their
                their = []
            chosen |= {id(line): line for line in [*our, *their[len(our) :]]}
            for line, twin in zip(our, their, strict=False):
                tests = line.tests and twin.tests and tuple(sorted({*line.tests, *twin.tests}))
                chosen[id(line)] = structs.replace(twin if line in old else line, tests=tests)
        elif lines[0].code in stale and lines[0].effect != "external":
            continue  # an external call is never asked again, and a refresh carries it over
        elif old and _covers(old, lines):  # the other side removed it
            pruned |= {line.id: line for line in lines if line.id}
        else:
            chosen |= {id(line): line for line in lines}
    for line in list(chosen.values()):
        while write := pruned.pop(line.after, None):
            chosen[id(write)] = line = write
    everything = [*here.cassette.lines, *there.cassette.lines]
    lines = in_order(chosen[id(line)] for line in everything if id(line) in chosen)
    known = {*was.calls, *map(_call, lines)}
    lost = [line for line in everything if _call(line) not in known]
    notes = _left_out(disputed, "of theirs with another answer than ours")
    notes += _left_out(lost, "whose tool, or a write before it, the other side changed")
    return Joined(here.header.for_lines(lines, there.header), lines, notes)


def _stale_code(side: _Side, edits: dict[str, set[str]]) -> set[str]:
    return {
        name
        for name, code in side.header.code.items()
        if any(digest not in edits.get(part, [digest]) for part, digest in code.parts.items())
    }


def _call(line: Line) -> _Call:
    return line.after, line.tool, line.identity()


def _agree(ours: list[Line], theirs: list[Line]) -> bool:
    """One may have been asked more often than the other."""
    return all(map(agree, ours, theirs))


def _covers(ours: list[Line], theirs: list[Line]) -> bool:
    return len(ours) >= len(theirs) and _agree(ours, theirs)


def _left_out(lines: Iterable[Line], why: str) -> list[str]:
    calls = [f"  {describe_line(line)}" for line in lines]
    more = ["  ..."] * (len(calls) > _SHOWN)
    return calls and [f"Left out {plural(len(calls), 'call')} {why}:", *calls[:_SHOWN], *more]
