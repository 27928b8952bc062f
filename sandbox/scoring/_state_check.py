"""The check of what a run left in its world."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from sandbox._shapes import fields_of
from sandbox.scoring._check import (
    Ready,
    ReadyCheck,
    gold,
    key_of,
    require_function,
    require_gold,
    same,
)
from sandbox.scoring._run import Run, Verdict
from sandbox.scoring._spelling import label

_SHOWN = 3


def state(read: Callable[[Any], Any], expected: Any) -> ReadyCheck:
    """`read(world)` equals `expected`, whatever the order of its rows.

    Rows are a list, a cursor or the like, alone or in a dict of tables. Each row counts as often
    as it occurs, and order within a row matters.
    """
    require_function("state", read, "a function of the world first")
    require_gold(expected)
    # An iterator would be spent after the first run.
    return Ready(
        "state", _state, (read, list(expected) if isinstance(expected, Iterator) else expected)
    )


def _state(run: Run, read: Callable[[Any], Any], expected: Any) -> Verdict:
    if run.world is None:
        raise ValueError(
            "checks.state needs a world. Pass chain.score(..., world=box.catch_up()), "
            "or give the suite a world=."
        )
    differences = list(_differences(read(run.world), gold(expected), ""))
    if not differences:
        return Verdict(True, "the end state is as expected")
    more = len(differences) - _SHOWN
    return Verdict(False, "; ".join(differences[:_SHOWN]) + (f"; and {more} more" * (more > 0)))


def _differences(found: Any, expected: Any, path: str) -> Iterator[str]:
    at = f"{path}: " if path else ""
    ours, theirs = _tables(found), _tables(expected)
    if ours is not None and theirs is not None:
        for name in {**theirs, **ours}:
            inner = f"{path}.{name}" if path else str(name)
            if name in ours and name in theirs:
                yield from _differences(ours[name], theirs[name], inner)
            else:
                yield f"{inner} is {'unexpected' if name in ours else 'missing'}"
    elif _is_rows(found) and (_is_rows(expected) or isinstance(expected, tuple)):
        found, expected = list(found), list(expected)
        yield from (f"{at}missing row {_row(row)}" for row in _surplus(expected, found))
        yield from (f"{at}unexpected row {_row(row)}" for row in _surplus(found, expected))
    elif not same(found, expected):
        yield f"{at}found {_row(found)}, not {_row(expected)}"


def _tables(value: Any) -> dict[Any, Any] | None:
    return None if isinstance(value, tuple) else fields_of(value)


def _is_rows(value: Any) -> bool:
    if isinstance(value, str | bytes) or _tables(value) is not None:
        return False
    if isinstance(value, Sequence) and not isinstance(value, list):
        # A tuple of plain values is one row, as `fetchone()` gives it.
        return all(isinstance(item, tuple | list | Mapping) for item in value)
    if hasattr(value, "columns"):  # iterating a data frame gives only its column names
        raise TypeError('checks.state compares rows: pass frame.to_dict("records").')
    return isinstance(value, Iterable)


def _surplus(rows: list[Any], others: list[Any]) -> Iterator[Any]:
    unmatched = Counter(map(key_of, others))
    for row in rows:
        unmatched[key := key_of(row)] -= 1
        if unmatched[key] < 0:
            yield row


def _row(row: Any) -> str:
    # A `sqlite3.Row` does not show its values.
    plain = isinstance(row, str | bytes) or not isinstance(row, Sequence)
    return label(row if plain else list(row))
