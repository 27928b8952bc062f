"""Adding one recording's calls to another's, where the first wins every disagreement."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache

from msgspec.structs import replace

from sandbox._cassette.format import Line, grouped


def merge(base: Sequence[Line], incoming: Iterable[Line]) -> tuple[list[Line], list[Line]]:
    """All the lines; and those that disagreed, with what followed from them."""
    merged, dropped = list(base), []
    states = {line.id: line.id for line in base} | {None: None}  # incoming id to merged id
    by_state = grouped(range(len(base)), lambda index: (base[index].after, base[index].tool))
    by_key = cache(lambda at: grouped(by_state.get(at, ()), lambda index: base[index].identity()))
    repeats, disputed = Counter[object](), set[object]()
    for line in incoming:
        call = (at := (states.get(line.after), line.tool)), line.identity()
        if line.after not in states or call in disputed:
            dropped.append(line)
            continue
        places = by_key(at).get(call[1], [])[repeats[call] : repeats[call] + 1]
        repeats[call] += 1
        if not places:
            states[line.id] = line.id
            merged.append(replace(line, after=at[0]))
        elif agree(twin := merged[places[0]], line):
            states[line.id] = twin.id
            tests = twin.tests and tuple(sorted({*twin.tests, *line.tests}))
            merged[places[0]] = replace(twin, tests=tests)
        else:
            disputed.add(call)
            dropped.append(line)
    return merged, dropped


def agree(ours: Line, theirs: Line) -> bool:
    """Replies to the same request differ in their dates and ids, which no answer shows."""
    kinds = {(line.id is None, bool(line.requests)) for line in (ours, theirs)}
    return len(kinds) == 1 and ours.same_ending(theirs)
