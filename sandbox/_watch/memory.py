"""A run's data in memory: which of it is a world's, and what real calls have done to the rest."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

from sandbox._inspect.attributes import attributes_of
from sandbox._inspect.project import is_projects, own_package
from sandbox._protocols import World, is_world
from sandbox._watch import hooks
from sandbox._watch.frames import Slot
from sandbox._watch.reads import Subject, reach_of
from sandbox._watch.snapshot import (
    ABSENT,
    ITEMS,
    VALUE,
    Change,
    Contents,
    Ledger,
    Snapshot,
    View,
    alike,
    carried,
    contents,
    differing_keys,
    form_of,
    refill,
    same,
)
from sandbox._watch.values import Seen, is_scalar

PRESENT = View()

object_worlds: WeakSet[Any] = WeakSet()
memos: deque[Callable[[], object]] = deque(maxlen=10_000)  # each empties one that a call filled
_earlier: deque[Ledger] = deque(maxlen=32)  # of the last runs that changed anything
_last: dict[object, "Whole"] = {}  # the last run's, as the next mostly has the same data
_lock = threading.RLock()


class Whole:
    """A value that is watched, and digested again only when it was changed, and not by a call."""

    def __init__(self, snapshot: Snapshot, epoch: object) -> None:
        self.snapshot, self._epoch = snapshot, epoch
        self._last: tuple[Snapshot | None, list[Change]] = None, []
        self._digests: dict[object, tuple[str, Seen, View, set[int]]] = {}

    def at(self, epoch: object) -> Snapshot:
        """It is looked at only once in an epoch."""
        with _lock:
            if epoch is not self._epoch and (changes := self.snapshot.changes()):
                self._last, self.snapshot = (self.snapshot, changes), self.snapshot.after(changes)
                for *_, changed in self._digests.values():
                    changed.update(id(change.held.value) for change in changes)
            self._epoch = epoch
            return self.snapshot

    def changes_since(self, before: Snapshot, epoch: object) -> list[Change]:
        if self.at(epoch) is before:
            return []
        return self._last[1] if before is self._last[0] else before.changes()

    def digest(self, key: object, view: View, make: Callable[[Seen], str]) -> tuple[str, Seen]:
        digest, seen, was, changed = self._digests.get(key) or ("", {}, view, set())
        if was != view:
            changed.update(*(ledger.entries for ledger in (*was.ledgers, *view.ledgers)))
        suspects = (seen[each] for each in changed & seen.keys())
        if not (digest and all(alike(old, view.contents(holder)) for holder, old in suspects)):
            digest = make(seen := {})
        self._digests[key] = digest, seen, view, set()
        return digest, seen


class Moment(NamedTuple):
    """The values and context variables that a call had."""

    package: Path | None
    slots: list[tuple[Any, object, Any]]  # a holder, a key, and what was there
    changed: Callable[[], list[Seen]]  # the digested holders, if any has been changed since


class Memory:
    def __init__(self, world: World | None) -> None:
        self.world = world
        self.view = PRESENT  # as if this run's real calls had not happened
        self.epoch = object()  # a new one begins whenever the user's code may have run
        self.version = 0  # of the view
        self.unread: set[object] = set()  # the holders and slots that calls only add to
        self._ledger, self._lasting = Ledger(), Ledger()  # the second also has what replay edits
        self._wholes: dict[object, Whole] = {}
        self._object_worlds: list[Any] = []

    def close(self) -> None:
        global _last
        _last = self._wholes if self._wholes and self.world is None else _last

    @contextmanager
    def looking(self, package: Path | None) -> Iterator[None]:
        """Around our own work, which is no call's. `package` is the tool's, if it is installed."""
        with _lock:
            own, scope = own_package.set(package), hooks.current.set(None)
            self._object_worlds = list(object_worlds)
            try:
                yield
            finally:
                hooks.current.reset(scope)
                own_package.reset(own)

    def whole(self, value: Any, *, deep: bool = True) -> Whole:
        key = id(value), deep, own_package.get()
        if key not in self._wholes:
            known = _last.get(key) if self.world is None else None
            self._wholes[key] = known or Whole(
                Snapshot(value, self.in_world, deep=deep), self.epoch
            )
        self._wholes[key].at(self.epoch)
        return self._wholes[key]

    # Worlds

    def in_world(self, value: object) -> bool:
        kind = type(value)
        if kind is not dict and hasattr(kind, "fingerprint") and hasattr(kind, "reset"):
            return True
        return id(value) in self._own_world[0] or any(w._holds(value) for w in self._object_worlds)

    @functools.cached_property
    def _own_world(self) -> tuple[dict[int, object], frozenset[Slot]]:
        """A world of the user's own consists of what its fingerprint reads."""
        held: dict[int, object] = {}
        slots: set[Slot | None] = set()
        for world in (self.world, *attributes_of(self.world).values()):
            reads = (
                is_projects(type(world))
                and is_world(world)
                and reach_of(Subject(world.fingerprint), PRESENT, {})
            )
            for place, extent, _ in reads.reads.values() if reads else ():
                slots.add(place.slot if form_of(place.value) != "code" else None)
                if extent and form_of(place.value) in ("dict", "items", "object"):
                    inside = (
                        each.value for each in Snapshot(place.value, lambda _: False).holders()
                    )
                    held |= {id(value): value for value in inside if not is_scalar(value)}
        return held, frozenset(filter(None, slots))

    def subject(self, fn: object, entry: str | None, opened: frozenset[tuple[str, ...]]) -> Subject:
        return Subject(fn, entry, opened, self.in_world, self._own_world[1], self.code_in)

    def code_in(self, value: Any) -> Iterable[Any]:
        for world in self._object_worlds:
            if world is value or world._holds(value):
                return [value, *world._code()]
        if self.in_world(value) and form_of(value) == "opaque":
            return list(filter(self.in_world, attributes_of(value).values()))
        return list(self.whole(value).snapshot.code.values())

    # What calls have changed

    def note(self, holder: Any, old: Contents, new: Contents, *, replayed: bool = False) -> None:
        """If a replay makes the change too, as it does in a context, it counts in this run."""
        if self._lasting not in _earlier:
            _earlier.appendleft(self._lasting)
        self._lasting.note(holder, old, new)
        if not replayed:
            self._ledger.note(holder, old, new)
            self.view, self.version = View((self._ledger,)), self.version + 1

    def earlier_views(self, holders: set[int]) -> Iterator[View]:
        """As each earlier run that has changed any of them found the data, the latest first."""
        ledgers: tuple[Ledger, ...] = (self._ledger,)
        for ledger in list(_earlier):
            if ledger is not self._lasting and not holders.isdisjoint(ledger.entries):
                holders = holders.union(ledger.entries)
                yield View(ledgers := (*ledgers, ledger))

    def restore(self) -> None:
        """Take back what the run's real calls did."""
        for holder, *_ in list(self._ledger.entries.values()):
            refill(holder, self.view.contents(holder))
            self._lasting.entries.pop(id(holder), None)
        self._ledger.entries, self.version = {}, self.version + 1

    @contextmanager
    def kept(self) -> Iterator[None]:
        """At the end, whatever real calls change meanwhile is as it is now."""
        entries = dict(self._ledger.entries), dict(self._lasting.entries)
        now = [(holder, contents(holder)) for holder, *_ in entries[0].values()]
        try:
            yield
        finally:
            self.restore()
            for holder, held in now:
                refill(holder, held)
            self._ledger.entries, self._lasting.entries = entries

    @contextmanager
    def rewinding(self) -> Iterator[Callable[[Moment], None]]:
        """Gives a function that undoes, until the end, what the test has changed since a call."""
        undo: list[Callable[[], object]] = []

        def displace(holder: Any, now: Contents, then: Contents) -> None:
            if type(holder) is ContextVar:
                undo.append(functools.partial(holder.reset, holder.set(then[VALUE])))
            else:
                undo.append(functools.partial(_move, holder, then, _move(holder, now, then)))

        def back_to(moment: Moment) -> None:
            with self.looking(moment.package):
                for holder, key, then in moment.slots:
                    now = self.view.get(holder, key)
                    if not same(now, then) and (id(holder), key) not in self.unread:
                        displace(holder, {key: now}, {key: then})
                for holder, held in (each for seen in moment.changed() for each in seen.values()):
                    if not alike(now := self.view.contents(holder), held):
                        displace(holder, now, held)

        try:
            yield back_to
        finally:
            for step in reversed(undo):
                step()


def _move(holder: Any, start: Contents, end: Contents) -> Contents:
    """Make the change from `start` to `end`, and give `start` with what was there in fact."""
    now, keys = contents(holder), [key for key in differing_keys(start, end) if key != ITEMS]
    new = carried(now, start, end) if len(start) > 1 or ITEMS in start else now
    new = new | {key: end.get(key, ABSENT) for key in keys}
    refill(holder, {key: value for key, value in new.items() if value is not ABSENT})
    return start | {key: now.get(key, ABSENT) for key in keys}


def forget_memos() -> None:
    """What real calls have memoized may be of a state that a world's reset has undone."""
    while memos:
        memos.pop()()


def unfill(table: Any, filled: Contents) -> None:
    refill(table, {k: v for k, v in contents(table).items() if filled.get(k, ABSENT) is not v})
