"""A run's data in memory: which of it is a world's, and how it was before real calls changed it."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import ref

from sandbox._inspect.attributes import attributes_of, identical, keep, lazy
from sandbox._inspect.project import installed_as, is_projects, own_package
from sandbox._protocols import World, is_world
from sandbox._watch import hooks
from sandbox._watch.reads import FOLDER, Reach, Slot, Subject
from sandbox._watch.snapshot import (
    ABSENT,
    ITEMS,
    VALUE,
    Contents,
    Held,
    Items,
    Snapshot,
    alike,
    contents,
    differing_keys,
    form_of,
    getter,
    is_scalar,
    put,
    refill,
    same,
)

Seen = dict[int, tuple[Any, Contents]]  # each holder in a digest, with what it held

_KEPT = 1024

object_worlds: list[ref[Any]] = []
memos: deque[Callable[[], object]] = deque(maxlen=10_000)  # each empties one that a call filled
_earlier: deque["Ledger"] = deque(maxlen=32)  # of the last runs that changed anything
_last: dict[object, "_Whole"] = {}  # the last run's, as the next mostly has the same data
_lock = threading.RLock()


class Ledger:
    """What real calls did: each holder, with its contents as they found and as they left them."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[Any, Contents, Contents]] = {}

    def note(self, holder: Any, old: Contents, new: Contents) -> None:
        self.entries[id(holder)] = holder, self.undone(holder, old), new

    def undone(self, holder: Any, now: Contents) -> Contents:
        entry = self.entries.get(id(holder))
        return _carried(now, entry[2], entry[1]) if entry else now


class View(NamedTuple):
    """Holders less what some runs' calls did to them, the latest run first."""

    ledgers: tuple[Ledger, ...] = ()

    def contents(self, holder: Any) -> Contents:
        found = contents(holder)
        for ledger in self.ledgers:
            found = ledger.undone(holder, found)
        return found

    def get(self, holder: Any, key: object) -> Any:
        value = getter(holder, key)()
        for ledger in self.ledgers:
            if entry := ledger.entries.get(id(holder)):
                value = _moved(value, entry[2].get(key, ABSENT), entry[1].get(key, ABSENT))
        return value


PRESENT = View()


def _carried(now: Contents, start: Contents, end: Contents) -> Contents:
    """`now` with the change from `start` to `end`, wherever nothing else has changed it."""
    if alike(now, start):
        return end
    merged = {k: _moved(*(each.get(k, ABSENT) for each in (now, start, end))) for k in end | now}
    return {key: value for key, value in merged.items() if value is not ABSENT}


def _moved(now: Any, start: Any, end: Any) -> Any:
    if same(now, start):
        return end
    if type(now) is type(start) is type(end) is Items:
        gone = set(map(id, start)) - set(map(id, end))
        if identical(start, end[: len(start)]):
            return Items(now + end[len(start) :])
        if identical(start, now[: len(start)]):
            return Items(end + now[len(start) :])
        if gone and gone <= set(map(id, now)) and len(start) - len(end) == len(gone):
            return Items(item for item in now if id(item) not in gone)
    return now


class Moment(NamedTuple):
    """The values and context variables that a call had."""

    file: str  # the tool's
    slots: list[tuple[Any, object, Any]]  # a holder, a key, and what was there
    changed: Callable[[], list[Seen]]  # the digested holders, if any has been changed since


class _Whole(NamedTuple):
    snapshot: Snapshot
    size: int  # at first, since it also keeps the holders that have left
    digests: dict[object, tuple[str, Seen, View]]


class Memory:
    def __init__(self, world: World | None) -> None:
        self.world = world
        self.view = PRESENT  # as if this run's real calls had not happened
        self.version = 0  # of the view
        self.epoch = object()  # a new one begins whenever the user's code may have run
        self.unread: set[Slot] = set()  # what calls only add to
        self._ledger, self._lasting = Ledger(), Ledger()  # the second also has what replay edits
        self._wholes: dict[object, _Whole] = {}

    def close(self) -> None:
        global _last
        _last, self._wholes = self._wholes or _last, {}

    @contextmanager
    def looking(self, file: str) -> Iterator[None]:
        """Around our own work, which is no call's. `file` is the tool's, and so the project's."""
        with _lock:
            scope = hooks.current.set(None)
            own = own_package.set(installed_as(file) if file else None)
            try:
                yield
            finally:
                hooks.current.reset(scope)
                own_package.reset(own)

    def folder(self) -> str:
        """The working folder, as if no call had changed it."""
        return str(self.view.get(FOLDER.value, VALUE))

    def snapshot(self, value: Any, *, deep: bool = True) -> Snapshot:
        return self._whole(value, deep).snapshot

    def digest(
        self, value: Any, view: View, key: object, make: Callable[[Seen], str]
    ) -> tuple[str, Seen]:
        """It is made again only once a holder in it looks different in that view."""
        snapshot, _, digests = self._whole(value, deep=True)
        digest, seen, was = digests.get(key) or ("", {}, view)
        changed = set(snapshot.listeners.get(key, ()))
        changed.update(*(each.entries for each in (*was.ledgers, *view.ledgers) if was != view))
        suspects = (seen[each] for each in changed & seen.keys())
        if not (digest and all(alike(old, view.contents(holder)) for holder, old in suspects)):
            digest = make(seen := {})
        digests[key], snapshot.listeners[key] = (digest, seen, view), {}
        return digest, seen

    def _whole(self, value: Any, deep: bool) -> _Whole:
        key = id(value), deep, own_package.get(), id(self.world)
        whole = self._wholes.pop(key, None) or _last.get(key)
        if not whole or len(whole.snapshot.held) > 2 * whole.size + _KEPT:
            snapshot = Snapshot(value, self.in_world, deep=deep)
            whole = _Whole(snapshot, len(snapshot.held), {})
        whole.snapshot.update(self.epoch)
        keep(self._wholes, key, whole)
        return whole

    # Worlds

    def in_world(self, value: object, slot: Slot | None = None) -> bool:
        kind, (holders, slots) = type(value), self._own_world
        if kind is not dict and hasattr(kind, "fingerprint") and hasattr(kind, "reset"):
            return True
        if slot in slots or id(value) in holders:
            return True
        return _object_world(value) is not None

    @lazy
    def _own_world(self) -> tuple[dict[int, object], set[Slot]]:
        """A world of the user's own consists of what its fingerprint reads."""
        holders, slots = dict[int, Held](), set[Slot]()
        for world in (self.world, *attributes_of(self.world).values()):
            if is_projects(type(world)) and is_world(world):
                reach = Reach(Subject(world.fingerprint), apart := Memory(None), PRESENT)
                data = (read.place for read in reach.reads.values() if read.extent)
                slots.update(place.slot for place in data if form_of(place.value) != "code")
                for (_, deep), place in reach.wholes.items():
                    holders |= apart.snapshot(place.value, deep=deep).held
        return {at: held.value for at, held in holders.items() if not is_scalar(held.value)}, slots

    def code_in(self, value: Any) -> Iterable[Any]:
        if (world := _object_world(value)) is not None:
            return [value, *world._code()]
        if self.in_world(value) and form_of(value) == "opaque":
            return list(filter(self.in_world, attributes_of(value).values()))
        return list(self.snapshot(value).code.values())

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

        def back_to(moment: Moment) -> None:
            with self.looking(moment.file):
                for holder, key, then in moment.slots:
                    if same(self.view.get(holder, key), then) or (id(holder), key) in self.unread:
                        continue
                    if type(holder) is ContextVar:
                        undo.callback(holder.reset, holder.set(then))
                    else:
                        undo.callback(put, holder, key, getter(holder, key)())
                        put(holder, key, then)
                for holder, then in (each for seen in moment.changed() for each in seen.values()):
                    if not alike(now := self.view.contents(holder), then):
                        undo.callback(_move, holder, then, _move(holder, now, then))

        with ExitStack() as undo:
            yield back_to


def _object_world(value: object) -> Any:
    for each in object_worlds[:]:  # a copy, as the collector takes them out
        if (world := each()) is not None and (world is value or world._holds(value)):
            return world
    return None


def _move(holder: Any, start: Contents, end: Contents) -> Contents:
    """Make the change from `start` to `end`, and give `start` with what was there in fact."""
    now, keys = contents(holder), [key for key in differing_keys(start, end) if key != ITEMS]
    new = _carried(now, start, end) | {key: end.get(key, ABSENT) for key in keys}
    refill(holder, {key: value for key, value in new.items() if value is not ABSENT})
    return start | {key: now.get(key, ABSENT) for key in keys}


def forget_memos() -> None:
    """What real calls have memoized may be of a state that a world's reset has undone."""
    while memos:
        memos.pop()()
