"""A tool's surroundings: the data that it can read, and what its real calls do to that.

`reads` finds the data, `looks` makes values of it, and `memory` shows it as if this run's real
calls had not happened, since a replay makes none. While nothing changes, only this file runs.
"""

import contextvars
import functools
import marshal
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from operator import call, is_
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import msgspec
from msgspec import Raw

from sandbox._codec.ignore import Paths
from sandbox._inspect.project import installed_as, own_package, root_of
from sandbox._protocols import World, extras_of
from sandbox._redaction import Redactor
from sandbox._watch import acts, effects, hooks, inputs, scope
from sandbox._watch.code import Code, code_of, file_of
from sandbox._watch.frames import Place
from sandbox._watch.inputs import FILE, VARIABLE, Folders, Inputs
from sandbox._watch.looks import Difference, Lens, Look, Value, encoded, row_of
from sandbox._watch.memory import PRESENT, Memory, Moment, Whole, memos, unfill
from sandbox._watch.reads import WHOLE, Reach, Read, reach_of
from sandbox._watch.snapshot import (
    ABSENT,
    ENVIRON,
    ITEMS,
    PLAIN,
    VALUE,
    Change,
    Snapshot,
    View,
    code_among,
    contents,
    differing_keys,
    form_of,
    getter,
    redo,
    refill,
    same,
)
from sandbox._watch.values import ANYTHING, Masks

Args = Mapping[str, Any]
Watched = list[tuple[Place, Whole, Snapshot]]

_SMALL = 4096  # bytes of plain data, which are quicker to compare as bytes
_KEPT = 1024
_codes: OrderedDict[object, tuple[object, Code | None]] = OrderedDict()
_filled_from: OrderedDict[int, tuple[object, dict[str, Value]]] = OrderedDict()  # a memo's inputs


class Surroundings:
    """One run's."""

    def __init__(
        self, world: World | None, redactor: Redactor, reveal: object = (), *, checks_code: bool
    ) -> None:
        self.memory, self.checks_code = Memory(world), checks_code
        self.masks = Masks(redactor, "", repr(reveal))
        self._readers: dict[int, Reader] = {}

    def add(self, fn: object, ignored: Paths = (), entry: str | None = None) -> "Reader":
        """`entry` is the tool's name, where `fn` is a dispatcher."""
        reader = Reader(self, fn, ignored, entry)
        if fn is not None and id(fn) not in self._readers:
            # A dispatcher also reads for the tools that it has not been asked for yet.
            self._readers[id(fn)] = Reader(self, fn, ignored, None) if entry else reader
            self.memory.unread.clear()
        return reader

    @functools.cached_property
    def folders(self) -> Folders:
        start = Path(os.sep)
        with suppress(OSError):
            start = Path.cwd()
        return Folders(start, start, set(), extras_of(self.memory.world).places)

    def is_read(self, holder: Any, keys: list[Any]) -> bool:
        return any(reader.reads(holder, keys) for reader in list(self._readers.values()))


class Sources:
    """What a plain function, such as a check or a seed, depends on: a digest of each, by name."""

    def __init__(self, fn: object, world: World | None = None, redactor: Redactor | None = None):
        self._reader = Surroundings(world, redactor or Redactor(), checks_code=True).add(fn)

    def digests(self) -> dict[str, str]:
        """Of the code that it reaches and the values that it reads, less those of any world."""
        parts = code.parts if (code := self._reader.code) else {}
        values = self._reader.look({}, {}).values.items()
        return {f"code of {name}": digest for name, digest in parts.items()} | {
            name: value.digest for name, value in values if value.digest != ANYTHING
        }

    @contextmanager
    def reading(self) -> Iterator[dict[str, str]]:
        """At its end, the dict holds the project's files and the variables that the block read."""
        read, digests = Inputs(self._reader._folders), dict[str, str]()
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
                found[name] = inputs.digest_of(reader._folders.path_of(name))
            elif name.startswith(VARIABLE):
                found[name] = reader.lens.variable(name.removeprefix(VARIABLE), PRESENT).digest
        return found

    def may_reach_world(self) -> bool:
        """Whether it could, other than through its arguments."""
        with self._reader.looking():
            libraries = self._reader._reach().libraries
        return bool(libraries - (sys.stdlib_module_names - {"sqlite3", "pathlib", "os", "io"}))


class _Sight:
    """A tool's reach, which stands while nothing that it passed or read has changed."""

    def __init__(self, memory: Memory, reach: Reach) -> None:
        self.reach, self.version, self._memory = reach, memory.version, memory
        self.look: Look | None = None
        fixed = (ModuleType, BuiltinFunctionType)
        self._getters = [
            getter(h, k) for h, k, v, _ in reach.steps.values() if type(v) not in fixed
        ]
        self._found = list(map(call, self._getters))
        read = {(id(r.place.value), r.extent == WHOLE) for r in reach.reads.values() if r.extent}
        self.unread = [(place, at[1]) for at, place in reach.watched.items() if at not in read]
        self.read = _watched(memory, [(p, at[1]) for at, p in reach.watched.items() if at in read])
        self._small = [snapshot.root for *_, snapshot in self.read if _is_small(snapshot)]
        self._large = [(whole, each) for _, whole, each in self.read if not _is_small(each)]
        self._bytes = marshal.dumps(self._small, 2)

    def holds(self) -> bool:
        try:
            if self._getters and not all(map(is_, map(call, self._getters), self._found)):
                return False
            if self._small and marshal.dumps(self._small, 2) != self._bytes:
                return False
        except ValueError:  # it is no longer plain data, or no longer there
            return False
        return not self._large or all(w.at(self._memory.epoch) is s for w, s in self._large)


def _watched(memory: Memory, places: list[tuple[Place, bool]]) -> Watched:
    wholes = [(place, memory.whole(place.value, deep=deep)) for place, deep in places]
    return [(place, whole, whole.snapshot) for place, whole in wholes]


def _is_small(snapshot: Snapshot) -> bool:
    with suppress(ValueError):
        kinds = (type(each.value) for each in snapshot.holders())
        is_plain = len(snapshot.ids) < 64 and {dict, list, tuple}.issuperset(kinds)
        return is_plain and len(marshal.dumps(snapshot.root, 2)) < _SMALL
    return False


class Reader:
    """One tool's surroundings in one run."""

    def __init__(self, run: Surroundings, fn: object, ignored: Paths, entry: str | None) -> None:
        self.run, self.memory, self._fn, self._entry = run, run.memory, fn, entry
        self._ignored = {".".join(path) for path in ignored}
        self._opened = frozenset(path[:n] for path in ignored for n in range(1, len(path)))
        self._sights: dict[object, _Sight] = {}
        self._steady: _Sight | None = None  # where neither arguments nor contexts matter

    @functools.cached_property
    def _package(self) -> Path | None:
        return installed_as(file) if (file := file_of(self._fn)) else None

    @functools.cached_property
    def _folders(self) -> Folders:
        file, folders = file_of(self._fn), self.run.folders
        is_file = os.path.isabs(file)  # noqa: PTH117
        return msgspec.structs.replace(folders, project=root_of(file)) if is_file else folders

    @functools.cached_property
    def lens(self) -> Lens:
        masks = self.run.masks._replace(root=str(self._folders.project))
        return Lens(self.memory, masks, self.counts, self.code if self.run.checks_code else None)

    @functools.cached_property
    def code(self) -> Code | None:
        """It is found once for the same functions, classes and modules."""
        if self._fn is None:
            return None
        with self.looking():
            reach = self._reach()
            sources = [type(self._fn), *reach.sources()]
            key = self._entry, *map(id, sources)
            if reach.unloaded or not reach.functions or key not in _codes:
                _keep(_codes, key, (sources, code_of(self._fn, self._entry)))
            return _codes[key][1]

    def looking(self) -> AbstractContextManager[None]:
        return self.memory.looking(self._package)

    def counts(self, name: str) -> bool:
        """A constant may be ignored without its module, and a file by its path alone."""
        last = name.rpartition(".")[2]
        names = {name, last if last.isupper() else name.removeprefix(FILE).removeprefix("./")}
        return not any(
            each == pattern or fnmatchcase(each, pattern) or fnmatchcase(each, f"{pattern}[.[/]*")
            for pattern in self._ignored
            for each in names
        )

    # What a call would read

    def look(self, args: Args, contexts: Args) -> Look:
        memory, sight = self.memory, self._steady
        memory.epoch = object()
        if (
            sight
            and sight.look
            and not contexts
            and sight.version == memory.version
            and sight.holds()
        ):
            return sight.look
        with self.looking():
            sight, rows = self._find(memory.view, args, contexts)
            self._steady = None if contexts or rows else sight
            return self._look(sight, rows)

    def look_at(self, view: View, args: Args, contexts: Args) -> Look:
        with self.looking():
            return self._look(*self._find(view, args, contexts))

    def _reach(self) -> Reach:
        return self._sight(PRESENT, {}, {}).reach

    def _sight(self, view: View, contexts: Args, also: Mapping[object, Any]) -> _Sight:
        memory, key = self.memory, (view, frozenset(also))
        sight = None if contexts else self._sights.get(key)
        if not (sight and (view is PRESENT or sight.version == memory.version) and sight.holds()):
            subject = memory.subject(self._fn, self._entry, self._opened)
            sight = _Sight(memory, reach_of(subject, view, contexts, also.values()))
            self._sights |= {} if contexts else {key: sight}
        return sight

    def _find(self, view: View, args: Args, contexts: Args) -> tuple[_Sight, list[Read]]:
        """The rows that the arguments name, and a sight that has the code in those too."""
        sight = self._sight(view, contexts, {})
        rows = [row_of(read, args, view) for read in sight.reach.rows.values()]
        held = [row.place.value for row in rows if row.extent and row.place.value is not ABSENT]
        also = code_among(c for v in held if type(v) not in PLAIN for c in self.memory.code_in(v))
        return self._sight(view, contexts, also) if also else sight, rows

    def _look(self, sight: _Sight, rows: list[Read]) -> Look:
        sight.look = sight.look or self.lens.look(sight.reach, list(sight.reach.reads.values()))
        return self.lens.look(sight.reach, rows, sight.look) if rows else sight.look

    def moment(self, args: Args, contexts: Args) -> Moment:
        """A context is left out, as `apply` sees to that."""
        look, view, args = self.look(args, contexts), self.memory.view, dict(args)
        slots = [(h, k, v) for h, k, v, path in look.slots if path and path[0] not in contexts]
        variables = set(contextvars.copy_context()) - {hooks.current, own_package}
        slots += [(variable, VALUE, view.get(variable, VALUE)) for variable in variables]

        def changed() -> list[Any]:
            return look.seen if look.seen and self.look(args, {}).values != look.values else []

        return Moment(self._package, slots, changed)

    def differences(
        self, lines: list[tuple[Raw, Raw]], args: Args, contexts: Args
    ) -> list[list[Difference]]:
        """How each line's `bound` and `digests` differ from a call's surroundings.

        If none fits, one may that fits what an earlier run's real calls found.
        """
        if self._fn is None or not any(bound or digests for bound, digests in lines):
            return [[] for _ in lines]
        look = self.look(args, contexts)
        found = [self._differences(*line, look, earlier=False) for line in lines]
        for then in self._earlier_looks(look, args, contexts) if all(found) else ():
            others = [self._differences(*line, then, earlier=True) for line in lines]
            if not all(others):
                return [now if was else [] for now, was in zip(found, others, strict=True)]
        return found

    def _earlier_looks(self, look: Look, args: Args, contexts: Args) -> Iterator[Look]:
        yield look  # whose files may have been changed since
        holders = {id(slot[0]) for slot in look.slots}.union(*look.seen)
        for view in self.memory.earlier_views(holders):
            yield self.look_at(view, args, contexts)

    def _differences(
        self, bound: Raw, digests: Raw, look: Look, *, earlier: bool
    ) -> list[Difference]:
        key = bytes(bound), bytes(digests)
        if key in look.verdicts and not look.verdicts[key][1]:
            return look.verdicts[key][0]

        def holds(name: str, was: str) -> bool:
            if name.startswith(FILE):
                return self._folders.holds(name, was, earlier=earlier)
            return self.lens.variable(name.removeprefix(VARIABLE), look.reach.view).matches(was)

        with self.looking():
            if key not in look.verdicts:
                look.verdicts[key] = self.lens.compare(bound, digests, look)
            found, inputs = look.verdicts[key]
            return found + [Difference(name) for name in inputs if not holds(name, inputs[name])]

    # What other tools have to do with it

    def reads(self, holder: Any, keys: list[Any]) -> bool:
        with self.looking():
            sight = self._sight(PRESENT, {}, {})
            if any((id(holder), key) in sight.reach.leading for key in keys):
                return True
            rows = (row.place for row in sight.reach.rows.values() if not row.place.is_memo)
            tables = _watched(self.memory, [(place.value.table, True) for place in rows])
            return any(
                id(holder) in snapshot.ids and self.counts(".".join(place.path))
                for place, _, snapshot in sight.read + tables
            )

    def touches_nothing(self) -> bool:
        with self.looking():
            reach = self._reach()
        return bool(reach.functions) and not (reach.steps or reach.libraries or reach.stores)

    def may_see(self, other: "Reader") -> bool:
        """Whether this tool could see, in memory or through a library, what another has done."""
        if self._fn is None or other._fn is None:
            return True
        with self.looking():
            ours = self._footprint().union(self._reach().steps)
        with other.looking():
            return not ours.isdisjoint(other._footprint().union(other._reach().stored))

    def _footprint(self) -> set[object]:
        reach, memory = self._reach(), self.memory
        values = (place.value for place in reach.places.values() if place.value is not ABSENT)
        shared = (
            v for v in values if form_of(v) in ("opaque", "dict", "items") and not callable(v)
        )
        deep = [place for (_, is_deep), place in reach.watched.items() if is_deep]
        deep += (row.place.value.table for row in reach.rows.values())
        found: set[object] = {id(value) for value in shared if not memory.in_world(value)}
        found.update(reach.libraries - sys.stdlib_module_names - {"sandbox"})
        return found.union(*(memory.whole(place.value).snapshot.ids for place in deep))

    # A real call, and what stands for one

    def watching(self, args: Args, contexts: Args) -> "Watching":
        look, sight, memory = self.look(args, contexts), self._steady, self.memory
        inputs, given = Inputs(self._folders), None
        if contexts or not PLAIN.issuperset(map(type, args.values())):
            with self.looking():
                roots = {k: v for k, v in {**contexts, **args}.items() if self.counts(k)}
                given = Snapshot(roots, memory.in_world)
        if sight and memory.view is PRESENT and not (sight.unread or sight.reach.caches):
            before, misses = sight.read, ()
        else:
            with self.looking():
                sight, rows = self._find(PRESENT, args, contexts)
                changing = (
                    r.place for r in rows if form_of(r.place.value) not in ("scalar", "opaque")
                )
                places = sight.unread + [(place, True) for place in changing]
                places = [p for p in places if id(p[0].value) not in memory.unread]
                before = sight.read + _watched(
                    memory, [p for p in places if not memory.in_world(p[0].value)]
                )
                misses = tuple(cache.cache_info().misses for cache in sight.reach.caches.values())
        return Watching(
            self,
            args,
            contexts,
            look,
            sight,
            before,
            misses,
            given,
            inputs,
            look.bound,
            look.digests,
        )

    def apply(
        self, args: Args, contexts: Args, edits: Args
    ) -> Callable[[], AbstractContextManager[None]]:
        """Replay a call's edits. To catch up, run it again inside the block that this gives."""
        with self.looking():
            before = Snapshot({**contexts, **(args if edits else {})}, self.memory.in_world)
            redo(edits, {**contexts, **args})
            for held, new in before.changes() if edits and contexts else ():
                self.memory.note(held.value, held.contents, new, replayed=True)

        def put(holders: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
            with self.looking():
                now = [(holder, contents(holder)) for holder, _ in holders]
                for holder, held in holders:
                    refill(holder, held)
            return now

        @contextmanager
        def rewound() -> Iterator[None]:
            now = put([(held.value, held.contents) for held in before.holders()])
            try:
                yield
            finally:
                put(now)

        return rewound


class Watching(msgspec.Struct):
    """One real call. Once it has ended, this holds what its line is to say."""

    reader: Reader
    args: Args
    contexts: Args
    look: Look
    sight: _Sight  # of the data as it is in fact
    before: Watched
    misses: Sequence[int]  # of each cache
    given: Snapshot | None
    inputs: Inputs
    bound: Raw
    digests: Raw
    own: tuple[str, ...] = ()  # the attributes of its own object that it changed
    changed: tuple[str, ...] = ()  # whatever else it changed that a tool reads
    edits: dict[str, Any] | None = None  # of its arguments and contexts

    def end(self, may_write: bool, sets_session: bool) -> None:
        """`may_write` is false where `writes=` leaves the call out."""
        inputs, sight, self.reader.memory.epoch = self.inputs, self.sight, object()
        has_more = self.given or inputs.files or inputs.variables or inputs.written
        if has_more or self.before is not sight.read or not sight.holds():
            with self.reader.looking():
                self._settle()
        if sets_session:
            self.changed += ("the database session",)
        if not may_write:
            self.changed = ()

    def _settle(self) -> None:
        reader, reach, epoch = self.reader, self.sight.reach, self.reader.memory.epoch
        if self.given:
            self.edits = self.given.edits(lambda path: reader.counts(".".join(path)))
        changes: dict[int, tuple[Place, Change]] = {}
        for place, whole, before in sorted(self.before, key=lambda w: w[0].path[0] == "self"):
            changes |= {id(c.held.value): (place, c) for c in whole.changes_since(before, epoch)}
        filled = [
            change.held.value for place, change in changes.values() if self._judge(place, change)
        ]
        more = self._inputs(filled) | self._set_in_vain()
        if filled or reach.unloaded:
            more |= self._first_values()
        known = self.look.values
        if more := {n: v for n, v in more.items() if n not in known or not known[n].stored}:
            counted = {n: v for n, v in more.items() if reader.counts(n) and v.digest != ANYTHING}
            self.bound, self.digests = encoded(known | counted)

    def _judge(self, place: Place, change: Change) -> bool:
        """Note one holder's change, and tell whether it filled a memo."""
        reader, memory, reach = self.reader, self.reader.memory, self.sight.reach
        holder, old, new = change.held.value, change.held.contents, change.new
        if self.given and id(holder) in self.given.ids:
            if self.contexts:
                memory.note(holder, old, new, replayed=True)
            return False
        path = (*place.path, *(each.key for each in change.held.lineage()[1:]))
        names = {key: _name_of(holder, (*path, key)) for key in change.data_keys()}
        keys = [key for key, name in names.items() if reader.counts(".".join(name))]
        is_table, is_own = (id(holder), None) in reach.memos, place.path[0] == "self"
        fills = [k for k in differing_keys(old, new) if is_table or (id(holder), k) in reach.memos]
        own = [key for key in keys if is_own and (is_table or key not in fills)]
        new_keys = not memory.unread.issuperset((id(holder), key) for key in keys)
        if is_read := bool(own) or (new_keys and reader.run.is_read(holder, keys)):
            attributes = (names[key][:2][-1].partition("[")[0] for key in own)
            others = (".".join(names[key][: len(place.path) + (not place.slot)]) for key in keys)
            self.own = tuple(sorted({*self.own, *attributes}))
            self.changed = self.changed if own else tuple(sorted({*self.changed, *others}))
        elif not is_own:
            memory.unread.update((id(holder), key) for key in keys)
            memory.unread.update([id(holder)] if keys == [ITEMS] and holder is place.value else [])
        if is_read or len(keys) < len(names) or not names:  # else the change stands
            memory.note(holder, old | {k: new[k] for k in fills if k in new and not is_read}, new)
        if is_table and not is_own and memory.world is not None:
            data = {k: new[k] for k in fills if k in new and form_of(new[k]) != "opaque"}
            memos.append(functools.partial(unfill, holder, data))
        return bool(fills)

    def _inputs(self, filled: list[Any]) -> dict[str, Value]:
        """Its files and variables, and those that were read to fill a memo which it found full."""
        reader, reach = self.reader, self.sight.reach
        own = {name: Value(digest) for name, digest in self.inputs.settled().items()}
        for name in self.inputs.variables:
            own[VARIABLE + name] = reader.lens.variable(name, reader.memory.view)
        for cache, misses in zip(reach.caches.values(), self.misses, strict=False):
            if cache.cache_info().misses != misses:
                filled.append(cache)
                is_client = any(form_of(value) == "opaque" for value in contents(cache).values())
                if reader.memory.world is not None and not (is_client or id(cache) in reach.pure):
                    memos.append(cache.cache_clear)
        full = {*reach.caches, *(holder for holder, _ in reach.memos)}.difference(map(id, filled))
        inherited = [_filled_from[memo][1] for memo in full & _filled_from.keys()]
        for memo in filled if own else ():
            _keep(_filled_from, id(memo), (memo, _filled_from.get(id(memo), (memo, {}))[1] | own))
        return {name: value for values in (*inherited, own) for name, value in values.items()}

    def _set_in_vain(self) -> dict[str, Value]:
        """What it may have set to the value that was there, which on other data is a write."""
        reach, found = self.sight.reach, {}
        for slot, place in reach.assigned.items():
            holder, key, was, _ = reach.steps[slot]
            value = self.look.values.get(name := ".".join(place.path))
            if value and not value.stored and same(getter(holder, key)(), was):
                is_own = place.path[0] in ("self", *self.contexts)
                if is_own or (slot not in reach.memos and self.reader.run.is_read(holder, [key])):
                    found[name] = value._replace(stored=True)
        return found

    def _first_values(self) -> dict[str, Value]:
        """Those of a memo that it has just filled, or of a module that it has just loaded."""
        reach = self.sight.reach
        after = self.reader.look_at(self.reader.memory.view, self.args, self.contexts)
        new = {name: value for name, value in after.values.items() if name not in self.look.values}
        if reach.unloaded and after.reach.stores:
            self.changed += tuple(name for name, value in new.items() if value.strict)
        return {
            n: v
            for n, v in new.items()
            if n not in self.changed and n.partition(".")[0] not in self.contexts
        }


def _name_of(holder: Any, path: tuple[Any, ...]) -> tuple[str, ...]:
    steps = (*path[:-1], os.fsdecode(path[-1])) if holder is ENVIRON else path
    return tuple(str(step) for step in steps if step not in ("", VALUE, ITEMS))


def _keep(cache: OrderedDict[Any, Any], key: object, value: object) -> None:
    cache[key] = value
    while len(cache) > _KEPT:
        cache.popitem(last=False)
