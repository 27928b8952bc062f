"""Taking a world to its seed, and telling what a stretch of a run has changed in it."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandbox._cassette.format import SeedId
from sandbox._errors import SandboxError, WorldDiverged
from sandbox._protocols import Change, World, extras_of
from sandbox._text import clip
from sandbox._watch.memory import forget_memos

__tracebackhide__ = True

_WIDTH = 120


@dataclass(slots=True)
class _Known:
    """What earlier sandboxes saw of a world."""

    seed: str | None = None
    last: str | None = None
    cut_short: bool = False  # the last run was ended under its agent, in some unknown state


_known: dict[int, _Known] = {}  # by id, as a world need not be hashable


def _known_of(world: World) -> _Known:
    if id(world) not in _known:
        with suppress(TypeError):  # one that takes no weak reference is simply reset each time
            weakref.finalize(world, _known.pop, id(world), None)
            _known[id(world)] = _Known()
    return _known.get(id(world)) or _Known()


def known_seed(world: World) -> SeedId | None:
    """The world's seed, where that can be told without touching it."""
    seed = extras_of(world).seed_hash()
    return None if seed is None else SeedId(type(world).__name__, str(seed))


def changed_sources(world: World | None, recorded: SeedId) -> list[str]:
    """What a function seed was made from, and is now different. It needs no server."""
    now = extras_of(world).sources(recorded.sources) if recorded.sources else {}
    return [name for name, digest in recorded.sources.items() if now.get(name, digest) != digest]


def to_seed(world: World, *, spare_set_up: bool = False) -> SeedId:
    """Reset the world, or each of its members, unless it is known to be at its seed."""
    forget_memos()
    found = [_to_seed(member, spare_set_up) for member in extras_of(world).members()]
    seed = found[0] if extras_of(world).members()[0] is world else str(world.fingerprint())
    return SeedId(type(world).__name__, seed, extras_of(world).sources(()))


def _to_seed(world: World, spare_set_up: bool) -> str:
    told, known, found = known_seed(world), _known_of(world), None
    seed = told.seed if told else known.seed
    if seed is not None:
        with suppress(SandboxError):  # a refusal that is pending needs the reset too
            found = str(world.fingerprint())
    # A world of the user's own that no sandbox has used may simply not be seeded yet.
    was_seeded = known.last is not None or type(world).__module__.startswith("sandbox.")
    if (
        spare_set_up
        and was_seeded
        and not known.cut_short
        and found not in (None, seed, known.last)
    ):
        raise WorldDiverged(
            f"This {type(world).__name__} was changed outside any sandbox, and the reset on entry "
            "would wipe that out. Make a test's own data inside the sandbox, with "
            "box.arrange(fn, ...), or put it in the seed. To discard it, call world.reset() first."
        )
    if found is None or found != seed:
        world.reset()
        found = known.seed = str(world.fingerprint())
    if told and found != told.seed:
        raise WorldDiverged(
            f"After reset(), the fingerprint of this {told.kind} is not its seed_hash(). Have "
            "reset() restore all that fingerprint() covers, and seed_hash() give that fingerprint."
        )
    known.last, known.cut_short = found, False
    return found


def is_left_over(world: World) -> bool:
    """Whether an earlier run changed it, and a reset needs no server."""
    is_local = all(isinstance(place, Path) for place in extras_of(world).places())
    seen = [(_known_of(each).last, known_seed(each)) for each in extras_of(world).members()]
    can_tell = is_local and all(seed for _, seed in seen)
    return can_tell and any(seed and last not in (None, seed.seed) for last, seed in seen)


def leave(world: World, *, cut_short: bool) -> None:
    """Note how a run left the world, so that the next can tell that from a test's set-up."""
    for member in extras_of(world).members():
        if cut_short:  # a hung call may hold the world's lock
            _known_of(member).cut_short = True
        else:
            with suppress(Exception):  # it may have been closed, or lost its server
                _known_of(member).last = str(member.fingerprint())


class Arranged:
    """Keeps what `box.arrange` did out of what the agent is said to have changed."""

    def __init__(self, world: World | None) -> None:
        self._kind, self._changes = type(world).__name__, extras_of(world).changes
        self._earlier: list[Change] = []  # the agent's, from before the last set-up
        self._base: list[Change] = []

    def agents_changes(self) -> list[Change]:
        if not (changes := self._changes):
            raise SandboxError(
                f"This {self._kind} can't list its changes. Give it a changes() "
                "that returns each Change from the seed, or check its state with checks.state."
            )
        return self._earlier + since(self._base, changes())

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        changes = self._changes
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
