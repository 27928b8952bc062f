"""Adding one recording's calls to another's, where the first wins every disagreement."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from sandbox._cassette.format import Line
from sandbox._codec import key
from sandbox._codec.stored import parse

_Call = tuple[str | None, str, bytes]  # state, tool and key


@dataclass(frozen=True, slots=True)
class Merged:
    lines: list[Line]
    dropped: list[Line]  # those that disagreed, and what followed from them


def merge(base: Sequence[Line], incoming: Iterable[Line]) -> Merged:
    merged = Merged(list(base), [])
    states = {line.id: line.id for line in base} | {None: None}  # incoming id to merged id
    by_state: defaultdict[tuple[str | None, str], list[int]] = defaultdict(list)
    for index, line in enumerate(base):
        by_state[line.after, line.tool].append(index)

    @cache
    def by_key(state: str | None, tool: str) -> dict[bytes, list[int]]:
        found: dict[bytes, list[int]] = {}
        for index in by_state.get((state, tool), ()):
            found.setdefault(base[index].identity(), []).append(index)
        return found

    repeats: Counter[_Call] = Counter()
    disputed: set[_Call] = set()
    for line in incoming:
        if line.after not in states:
            merged.dropped.append(line)
            continue
        call = (states[line.after], line.tool, line.identity())
        held = by_key(*call[:2]).get(call[2], [])
        repeat = repeats[call]
        repeats[call] += 1
        twin = merged.lines[held[repeat]] if repeat < len(held) else None
        if call in disputed or (twin and not agree(twin, line)):
            disputed.add(call)
            merged.dropped.append(line)
        elif twin:
            if line.id:
                states[line.id] = twin.id
            if twin.tests and (tests := {*twin.tests, *line.tests}) != set(twin.tests):
                merged.lines[held[repeat]] = replace(twin, tests=tuple(sorted(tests)))
        else:
            states[line.id] = line.id
            merged.lines.append(replace(line, after=call[0]))
    return merged


def release(lines: Iterable[Line], test: str) -> list[Line]:
    """What is left of a shared cassette when `test` no longer needs its calls."""
    return [
        replace(line, tests=tuple(name for name in line.tests if name != test))
        for line in lines
        if line.tests != (test,)
    ]


def agree(ours: Line, theirs: Line) -> bool:
    requests = (key(parse(line.requests or b"[]")) for line in (ours, theirs))
    alike = (ours.id is None) == (theirs.id is None) and ours.same_ending(theirs)
    return alike and (ours.requests == theirs.requests or len({*requests}) == 1)
