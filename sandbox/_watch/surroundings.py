"""A tool's surroundings: the data that it can read, and what its real calls do to that.

`reads` finds the data, `values` tells what a line holds of it, and `memory` shows it as if this
run's real calls had not happened, since a replay makes none. While a tool's surroundings are
scalars and stay as they are, only this file runs.
"""

import contextvars
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from itertools import chain
from operator import call, is_
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from sandbox._codec.ignore import Paths
from sandbox._inspect.attributes import keep, lazy
from sandbox._inspect.project import own_package, root_of
from sandbox._protocols import World, extras_of
from sandbox._redaction import Redactor
from sandbox._watch import acts, effects, hooks, inputs, scope
from sandbox._watch.code import Code, code_of, file_of, part_of
from sandbox._watch.inputs import FILE, VARIABLE, Folders, Inputs
from sandbox._watch.memory import PRESENT, Memory, Moment, View, memos
from sandbox._watch.reads import ANY, FOLDER, WORLD, Place, Reach, Read, Slot, Subject
from sandbox._watch.snapshot import (
    ABSENT,
    ITEMS,
    PLAIN,
    VALUE,
    Change,
    Snapshot,
    all_same,
    code_among,
    contents,
    differing_keys,
    edits_of,
    form_of,
    getter,
    is_holder,
    put,
    redo,
    refill,
)
from sandbox._watch.values import ANYTHING, Difference, Lens, Look, Value, encoded

Args = Mapping[str, Any]
Watched = list[tuple[Place, Snapshot]]

_codes: dict[object, tuple[object, Code | None]] = {}  # by the ids of what each is made from
_known: dict[object, "_Sight"] = {}  # the last runs', as each test and trial wraps its tools anew
_filled_from: dict[object, tuple[object, dict[str, Value]]] = {}  # a memo's files and variables


class Surroundings:
    """One run's."""

    def __init__(
        self, world: World | None, redactor: Redactor, reveal: object = (), *, checks_code: bool
    ) -> None:
        self.memory, self.redactor, self.reveal = Memory(world), redactor, repr(reveal)
        self.checks_code = checks_code
        self.written: set[Path] = set()  # by its calls
        self._readers: dict[int, Reader] = {}

    def add(self, fn: object, ignored: Paths = (), entry: str | None = None) -> "Reader":
        """`entry` is the tool's name, where `fn` is a dispatcher."""
        reader = Reader(self, fn, ignored, entry)
        if fn is not None and id(fn) not in self._readers:
            # A dispatcher also reads for the tools that it has not been asked for yet.
            self._readers[id(fn)] = Reader(self, fn, ignored, None) if entry else reader
            self.memory.unread.clear()
        return reader

    def is_read(self, holder: Any, keys: list[Any]) -> bool:
        """Whether any of its tools reads the holder at one of those keys."""
        slots = {(id(holder), key) for key in keys}
        if not self.memory.unread.issuperset(slots):
            if any(reader.reads(holder, slots) for reader in list(self._readers.values())):
                return True
            self.memory.unread.update(slots)
        return False

    def asked(self) -> dict[tuple[int, bool], Place]:
        """What any of its tools takes from a library's keeping."""
        reaches = (reader.reach() for reader in list(self._readers.values()))
        return {at: place for reach in reaches for at, place in reach.asked.items() if place.name}


class _Sight:
    """A tool's reach, which stands while nothing that it passed or read has changed."""

    def __init__(self, reach: Reach, memory: Memory) -> None:
        self.reach = reach
        self.wholes = _snapshots(reach.wholes, memory)
        self._versions = [snapshot.version for _, snapshot in self.wholes]
        self._getters = [getter(p.holder.value, p.key) for p in reach.steps.values() if p.holder]
        self._found = list(map(call, self._getters))
        self._checks = [check for _, snapshot in self.wholes if (check := snapshot.quick_check())]
        self.is_quick = len(self._checks) == len(self.wholes) and not (reach.rows or reach.contexts)

    def holds(self, epoch: object = None) -> bool:
        """One that `is_quick` needs no epoch."""
        try:
            now = self._getters and [*map(call, self._getters)]
        except ValueError:  # a closure's variable was deleted
            return False
        if now and not (all(map(is_, now, self._found)) or all_same(now, self._found)):
            return False
        if self.is_quick:
            return all(map(call, self._checks))
        return self._versions == [snapshot.update(epoch).version for _, snapshot in self.wholes]


def _snapshots(places: Mapping[tuple[int, bool], Place], memory: Memory) -> Watched:
    return [(place, memory.snapshot(place.value, deep=deep)) for (_, deep), place in places.items()]


class Reader:
    """One tool's surroundings in one run."""

    def __init__(self, run: Surroundings, fn: object, ignored: Paths, entry: str | None) -> None:
        self.run, self.memory, self._ignored = run, run.memory, set(map(".".join, ignored))
        opened = (".".join(path[:size]) for path in ignored for size in range(1, len(path)))
        self._subject = Subject(fn, entry, frozenset(opened))
        self._sights: dict[object, tuple[_Sight, int]] = {}  # with the version of the view
        self._last: tuple[_Sight, Look, int] | None = None  # a look, less its rows

    @lazy
    def _file(self) -> str:
        return file_of(self._subject.fn)

    @lazy
    def folders(self) -> Folders:
        memory = self.memory
        project = root_of(self._file) if self._file.startswith(os.sep) else Path(os.sep)
        return Folders(project, memory.folder, self.run.written, extras_of(memory.world).places)

    @lazy
    def lens(self) -> Lens:
        run = self.run
        code = self.code if run.checks_code else None
        return Lens(self.memory, run.redactor, run.reveal, self.folders, self.counts, code)

    @lazy
    def code(self) -> Code | None:
        """It is found once for the same functions, classes and modules."""
        fn, entry, *_ = self._subject
        if fn is None:
            return None
        with self.looking():
            sources = (reach := self.reach()).sources()
            key = entry, *map(id, sources)
            if key not in _codes or not reach.functions or reach.unloaded:
                keep(_codes, key, (sources, code_of(fn, entry)))
            return _codes[key][1]

    def looking(self) -> AbstractContextManager[None]:
        return self.memory.looking(self._file)

    def counts(self, name: str) -> bool:
        """A constant may be ignored without its module, and a file by its path alone."""
        if not self._ignored:
            return True
        last = name.rpartition(".")[2]
        names = {name, last if last.isupper() else name.removeprefix(FILE).removeprefix("./")}
        return not any(
            each == pattern or fnmatchcase(each, pattern) or fnmatchcase(each, f"{pattern}[.[/]*")
            for pattern in self._ignored
            for each in names
        )

    # What a call would read

    def look(self, args: Args, contexts: Args) -> Look:
        memory = self.memory
        memory.epoch = object()
        if self._last and not contexts:
            sight, look, version = self._last
            if sight.is_quick and version == memory.version and sight.holds():
                return look
        with self.looking():
            return self.look_at(memory.view, args, contexts)

    def look_at(self, view: View, args: Args, contexts: Args) -> Look:
        sight, rows = self.find(view, args, contexts)
        last = self._last
        look = last[1] if last and last[0] is sight else self.lens.look(sight.reach)
        if view is self.memory.view:
            self._last = sight, look, self.memory.version
        return self.lens.with_rows(look, rows) if rows else look

    def find(self, view: View, args: Args, contexts: Args) -> tuple[_Sight, list[Read]]:
        """The rows that the arguments name, and a sight that has the code in those too."""
        sight = self._sight(view, contexts, {})
        rows = [sight.reach.resolved(read, args) for read in sight.reach.rows]
        held = [r.place.value for r in rows if r.extent and type(r.place.value) not in PLAIN]
        also = code_among(code for value in held for code in self.memory.code_in(value))
        return self._sight(view, contexts, also) if also else sight, rows

    def reach(self) -> Reach:
        with self.looking():
            return self._sight(PRESENT, {}, {}).reach

    def _sight(self, view: View, contexts: Args, also: Mapping[object, Any]) -> _Sight:
        memory, key, (fn, *options) = self.memory, (view, *also), self._subject
        sight, version = self._sights.get(key, (None, 0))
        is_common = key == (PRESENT,) and memory.world is None
        known_as = (id(fn), *options) if is_common and not contexts else None
        sight = sight or _known.get(known_as)
        is_outdated = contexts or (view is not PRESENT and version != memory.version)
        if is_outdated or not (sight and sight.holds(memory.epoch)):
            sight = _Sight(Reach(self._subject, memory, view, contexts, also.values()), memory)
            if known_as and sight.is_quick and not sight.reach.pure:
                keep(_known, known_as, sight, most=64)
        self._sights |= {} if contexts else {key: (sight, memory.version)}
        return sight

    def moment(self, args: Args, contexts: Args) -> Moment:
        """A context is left out, as `apply` sees to that."""
        look, view, args = self.look(args, contexts), self.memory.view, dict(args)
        slots = [
            (place.holder.value, place.key, place.value)
            for place in look.places()
            if place.name and place.holder and place.root not in contexts
            if not look.reach.is_memo(place.holder.value, place.key)
            if not self.memory.in_world(place.value, place.slot)
        ]
        variables = set(contextvars.copy_context()) - {hooks.current, own_package}
        slots += [(variable, VALUE, view.get(variable, VALUE)) for variable in variables]

        def changed() -> list[Any]:
            return look.seen if look.seen and self.look(args, {}).values != look.values else []

        return Moment(self._file, slots, changed)

    def differences(
        self, lines: list[tuple[Raw, Raw]], args: Args, contexts: Args
    ) -> list[list[Difference]]:
        """How each line's `bound` and `digests` differ from a call's surroundings.

        If none fits, one may that fits what an earlier run's real calls found.
        """
        if self._subject.fn is None or not any(bound or digests for bound, digests in lines):
            return [[] for _ in lines]

        def compared(look: Look, *, earlier: bool) -> list[list[Difference]]:
            return [[*self.lens.differences(*line, look, args, earlier=earlier)] for line in lines]

        look = self.look(args, contexts)
        with self.looking():
            if not all(found := compared(look, earlier=False)):
                return found
            holders = {slot[0] for slot in look.reach.stored}.union(*look.seen)
            holders.update(place.slot[0] for place in look.places())
            for view in (self.memory.view, *self.memory.earlier_views(holders)):
                others = compared(self.look_at(view, args, contexts), earlier=True)
                if not all(others):
                    return [now if was else [] for now, was in zip(found, others, strict=True)]
        return found

    # What other tools have to do with it

    def reads(self, holder: Any, slots: set[Slot]) -> bool:
        with self.looking():
            sight = self._sight(PRESENT, {}, {})
            reach, at = sight.reach, id(holder)
            taken = [s for s in reach.steps if s[0] == at and (s in slots or (at, ANY) in slots)]
            names = [reach.steps[s].name for s in taken if not reach.is_memo(holder, s[1])]
            inside = (place.name for place, each in self._wholes(sight) if at in each.held)
            return any(map(self.counts, chain(names, inside)))

    def _wholes(self, sight: _Sight) -> Iterator[tuple[Place, Snapshot]]:
        yield from sight.wholes
        for table in filter(None, (row.place.holder for row in sight.reach.rows)):
            yield table, self.memory.snapshot(table.value)

    def touches_nothing(self) -> bool:
        reach = self.reach()
        return bool(reach.functions) and not (reach.steps or reach.libraries or reach.stores)

    def may_see(self, other: "Reader") -> bool:
        """Whether this tool could see, in memory or through a library, what another has done."""
        if self._subject.fn is None or other._subject.fn is None:
            return True
        return not self._footprint(stores=False).isdisjoint(other._footprint(stores=True))

    def _footprint(self, *, stores: bool) -> set[object]:
        with self.looking():
            sight = self._sight(PRESENT, {}, {})
            reach, forms = sight.reach, ("opaque", "dict", "items")
            values = (p.value for p in reach.places.values() if form_of(p.value) in forms)
            held = (v for v in values if not (callable(v) or self.memory.in_world(v)))
            deep = (each.held for _, each in self._wholes(sight) if each.deep)
            libraries = reach.libraries - sys.stdlib_module_names - {"sandbox", WORLD}
            slots = reach.stored if stores else reach.steps
            return {*map(id, held), *libraries, *slots, *chain(*deep)} - {id(ABSENT)}

    # A real call, and what stands for one

    def watching(self, args: Args, contexts: Args) -> "Watching":
        memory, look, given = self.memory, self.look(args, contexts), None
        has_objects = contexts or not PLAIN.issuperset(map(type, args.values()))
        assert self._last is not None
        sight = self._last[0]
        is_present = sight.reach is look.reach and (memory.view is PRESENT or not look.reach.steps)
        only_reads = sight.is_quick and len(sight.wholes) == len(look.reach.watched)
        if is_present and only_reads and not (has_objects or look.reach.uses_keeper):
            watched = sight.wholes
        else:
            with self.looking():
                roots = {k: v for k, v in {**contexts, **args}.items() if self.counts(k)}
                given = Snapshot(roots, memory.in_world) if has_objects else None
                sight = sight if is_present else self.find(PRESENT, args, contexts)[0]
                watched = self._watched(sight.reach, args)
        read = Inputs(self.folders)
        return Watching(self, args, contexts, look, sight, watched, given, read, *look[-2:])

    def _watched(self, reach: Reach, args: Args) -> Watched:
        """All that a call may change, less a log that nothing reads."""
        memory, reads = self.memory, [*reach.rows, *(each.read for each in reach.shared.values())]
        rows = (reach.resolved(read, args).place for read in reads if read.place.is_row)
        places = reach.watched | {(id(p.value), True): p for p in rows if is_holder(p.value)}
        places |= self.run.asked() if reach.uses_keeper else {}
        for at, place in list(places.items()):
            if (at[0], ITEMS) in memory.unread or memory.in_world(place.value, place.slot):
                del places[at]
        return _snapshots(places, memory)

    def apply(
        self, args: Args, contexts: Args, edits: Args
    ) -> Callable[[], AbstractContextManager[None]]:
        """Replay a call's edits. To catch up, run it again inside the block that this gives."""
        with self.looking():
            snapshot = Snapshot({**contexts, **(args if edits else {})}, self.memory.in_world)
            before = [(held.value, held.contents) for held in snapshot.held.values()]
            changes = snapshot.listeners[self] = {}
            redo(edits, {**contexts, **args})
            snapshot.update()
            for held, old in changes.values() if contexts else ():
                self.memory.note(held.value, old, held.contents, replayed=True)

        def swap(holders: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
            with self.looking():
                now = [(holder, contents(holder)) for holder, _ in holders]
                for holder, held in holders:
                    refill(holder, held)
            return now

        @contextmanager
        def rewound() -> Iterator[None]:
            now = swap(before)
            try:
                yield
            finally:
                swap(now)

        return rewound


class Watching(msgspec.Struct, eq=False):
    """One real call. Once it has ended, this holds what its line is to say."""

    reader: Reader
    args: Args
    contexts: Args
    look: Look
    sight: _Sight  # of the data as it is in fact
    watched: Watched
    given: Snapshot | None  # of its arguments and contexts
    inputs: Inputs
    bound: Raw
    digests: Raw
    own: tuple[str, ...] = ()  # the attributes of its own object that it changed
    changed: tuple[str, ...] = ()  # whatever else it changed that a tool reads
    edits: dict[str, Any] | None = None  # of its arguments and contexts

    def __post_init__(self) -> None:
        for _, snapshot in self.watched:
            snapshot.listeners[self] = {}

    def end(self, may_write: bool, sets_session: bool) -> None:
        """`may_write` is false where `writes=` leaves the call out."""
        read, sight, self.reader.memory.epoch = self.inputs, self.sight, object()
        has_more = read.files or read.variables or read.written or self.given or sight.reach.memos
        if has_more or self.watched is not sight.wholes or (sight.wholes and not sight.holds()):
            with self.reader.looking():
                self._settle()
        for _, snapshot in self.watched:
            snapshot.listeners.pop(self, None)
        if sets_session:
            self.changed += ("the database session",)
        if not may_write:
            self.changed = ()

    def _settle(self) -> None:
        reader, reach, memory = self.reader, self.sight.reach, self.reader.memory
        if self.given:
            edited = self.given.listeners[self] = {}
            self.given.update()
            self.edits = edits_of(edited.values(), reader.counts)
        changes: dict[int, tuple[Place, Change]] = {}
        for place, snapshot in sorted(self.watched, key=lambda each: each[0].root == "self"):
            heard = snapshot.update(memory.epoch).listeners[self]
            changes |= {at: (place, change) for at, change in heard.items()}
        keys = {at: differing_keys(c.old, c.held.contents) for at, (_, c) in changes.items()}
        touched = {(at, key) for at in keys for key in (*keys[at], ANY)}
        touched.update(slot for slot in reach.unloaded if slot[1] in sys.modules)
        filled = touched & reach.memos.keys()
        self.changed = hidden = self._unwatched_changes() if filled else ()
        for at, (place, change) in changes.items():
            if not (self.given and at in self.given.held):
                fills = [key for key in keys[at] if reach.is_memo(change.held.value, key)]
                self._judge(place, change, [] if hidden else fills)
            elif self.contexts:
                memory.note(change.held.value, change.old, change.held.contents, replayed=True)
        more = self._inputs(filled) | self._shared(touched)
        if hidden:
            more |= {p.name: Value("absent") for slot, p in reach.steps.items() if slot in filled}
        elif filled:  # so that a later run can compare its own
            more |= reader.look_at(memory.view, self.args, {}).values
        if more := {name: value for name, value in more.items() if name and reader.counts(name)}:
            self.bound, self.digests = encoded(more | self.look.values)

    def _unwatched_changes(self) -> tuple[str, ...]:
        """What it may have changed inside a memo that it has just filled, or in a new module."""
        after = self.reader.find(PRESENT, self.args, {})[0].reach
        stored = [(p, p.holder.value, p.key) for p in after.stored.values() if p.holder]
        added = [(p, p.value, ANY) for p in after.changed if form_of(p.value) in ("dict", "items")]
        seen, is_read = [each.held for _, each in self.watched], self.reader.run.is_read
        new = (each for each in stored + added if all(id(each[1]) not in held for held in seen))
        return tuple(sorted({p.name for p, holder, key in new if is_read(holder, [key])} - {""}))

    def _shared(self, touched: set[Slot]) -> dict[str, Value]:
        """What it set to what was there, which on other data is a change; and a shared memo."""
        found, reach, reader = {}, self.look.reach, self.reader
        for name, (read, holder, key) in reach.shared.items():
            is_own = read.place.root in ("self", *self.contexts) and not reach.is_memo(holder, key)
            if (id(holder), key) not in touched and (is_own or reader.run.is_read(holder, [key])):
                found[name] = reader.lens.look_up(name, self.look, self.args)
        return found

    def _judge(self, place: Place, change: Change, fills: list[Any]) -> None:
        """Tell whether one holder's change is a write, and note it unless it is to stand."""
        reader, reach, memory = self.reader, self.sight.reach, self.reader.memory
        (held, old), holder, new = change, change.held.value, change.held.contents
        path = [place.name, *(str(each.key) for each in held.lineage()[1:])]
        steps = {key: reach.stored.get((id(holder), key)) for key in change.data_keys()}
        names = {k: step.name if step else ".".join([*path, str(k)]) for k, step in steps.items()}
        keys = [key for key, name in names.items() if reader.counts(name)]
        is_table, is_always_read = (id(holder), ANY) in reach.memos, holder is FOLDER.value
        if own := [key for key in keys if place.root == "self" and (is_table or key not in fills)]:
            self.own = tuple(sorted({*self.own, *(re.split(r"[.[]", names[k])[1] for k in own)}))
        elif keys and (is_always_read or reader.run.is_read(holder, keys)):
            self.changed = tuple(sorted({*self.changed, *((steps[k] or place).name for k in keys)}))
        elif fills or (keys and len(keys) == len(names) and not reach.is_memo(holder, keys[0])):
            if memory.world is not None and id(holder) not in reach.pure:
                data = (key for key in fills if key in new and form_of(new[key]) != "opaque")
                memos.extend(functools.partial(put, holder, k, old.get(k, ABSENT)) for k in data)
            return
        memory.note(holder, old, new)

    def _inputs(self, filled: set[Slot]) -> dict[str, Value]:
        """Its files and variables, and those that were read to fill a memo which it found full."""
        own = {name: Value(digest) for name, digest in self.inputs.settled().items()}
        for name in self.inputs.variables:
            own[VARIABLE + name] = self.reader.lens.look_up(VARIABLE + name, self.look, {})
        inherited: dict[str, Value] = {}
        for slot, holder in self.sight.reach.memos.items():
            inherited |= (earlier := _filled_from.get(slot, (holder, {}))[1])
            if own and slot in filled:
                keep(_filled_from, slot, (holder, earlier | own))
        return inherited | own


class Sources:
    """What a plain function, such as a check or a seed, depends on: a digest of each, by name."""

    def __init__(self, fn: object, world: World | None = None, redactor: Redactor | None = None):
        self._reader = Surroundings(world, redactor or Redactor(), checks_code=True).add(fn)

    def digests(self) -> dict[str, str]:
        """Of the code that it reaches and the values that it reads, less those of any world."""
        look, code = self._reader.look({}, {}), self._reader.code
        parts = dict(map(part_of, look.reach.functions.values()))  # some may have no source
        parts.update(code.parts if code else {})
        values = {n: v.digest for n, v in look.values.items() if n not in look.reach.shared}
        values |= {f"code of {name}": digest for name, digest in parts.items()}
        return {name: digest for name, digest in values.items() if digest != ANYTHING}

    @contextmanager
    def reading(self) -> Iterator[dict[str, str]]:
        """At its end, the dict holds the project's files and the variables that the block read."""
        read, digests = Inputs(self._reader.folders), dict[str, str]()
        watch = effects.Watch(None, lambda *_: None, lambda: [None], guarded=False)
        with hooks.in_place(scope.hooks, acts.hooks, inputs.hooks):
            token = hooks.current.set(scope.Scope(None, None, watch, files=read))
            try:
                yield digests
            finally:
                hooks.current.reset(token)
        digests |= read.settled() | self.now(VARIABLE + name for name in read.variables)

    def now(self, names: Iterable[str]) -> dict[str, str]:
        """Today's digests of the files and variables among those names."""
        reader, found = self._reader, {}
        for name in names:
            if name.startswith(FILE):
                found[name] = inputs.digest_of(reader.folders.path_of(name))
            elif name.startswith(VARIABLE):
                found[name] = reader.lens.look_up(name, reader.look({}, {}), {}).digest
        return found

    def may_reach_world(self) -> bool:
        """Whether it could, other than through its arguments."""
        harmless = {"sandbox", *sys.stdlib_module_names} - {"sqlite3", "pathlib", "os", "io"}
        return not harmless.issuperset(self._reader.reach().libraries)
