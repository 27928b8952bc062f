"""Telling the changes of one stretch of a run from those that the world held before it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sandbox._errors import SandboxError
from sandbox._protocols import Change, World
from sandbox._text import clip

_WIDTH = 120


class Arranged:
    """Keeps what `box.arrange` did out of what the agent is said to have changed."""

    def __init__(self, world: World | None) -> None:
        self._world = world
        self._earlier: list[Change] = []  # the agent's, from before the last set-up
        self._base: list[Change] = []

    def agents_changes(self) -> list[Change]:
        if not (changes := getattr(self._world, "changes", None)):
            raise SandboxError(
                f"This {type(self._world).__name__} can't list its changes. Give it a changes() "
                "that returns each Change from the seed, or check its state with checks.state."
            )
        return self._earlier + since(self._base, changes())

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        changes = getattr(self._world, "changes", None)
        earlier = self.agents_changes() if changes else []
        yield
        self._earlier, self._base = earlier, changes() if changes else []


def since(base: list[Change], now: list[Change]) -> list[Change]:
    """What leads from one list of a world's changes to a later one."""
    held: dict[str, list[Change]] = {}
    for change in base:
        held.setdefault(_identity(change), []).append(change)
    found = []
    for change in now:
        if not (earlier := held.get(_identity(change))):
            found.append(change)
        elif (was := earlier.pop().after) != change.after:
            found.append(Change(change.table, change.key, was, change.after))
    undone = (change for changes in held.values() for change in changes)
    return found + [Change(each.table, each.key, each.after, each.before) for each in undone]


def _identity(change: Change) -> str:
    """A row with no key is known only by what it holds."""
    is_row = change.key is None and isinstance(change.before or change.after, Mapping)
    return repr(change if is_row else (change.table, change.key))


def describe_changes(changes: list[Change], redact: Callable[[Any], Any]) -> list[str]:
    described = []
    for change in changes:
        place = change.table if change.key is None else f"{change.table}[{change.key!r}]"
        pairs = {place: (change.before, change.after)}
        if isinstance(change.before, Mapping) and isinstance(change.after, Mapping):
            names = {**change.before, **change.after}
            pairs = {f"{place}.{n}": (change.before.get(n), change.after.get(n)) for n in names}
        for name, (before, after) in pairs.items():
            if before != after:
                field = name.rpartition(".")[2]
                was, now = (redact({field: repr(value)})[field] for value in (before, after))
                described.append(f"{name}: {clip(was, _WIDTH)}, then {clip(now, _WIDTH)}")
    return described
