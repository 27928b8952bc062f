"""Plain Python objects as a world: digesting them, and putting them back in place."""

import collections
import difflib
import enum
import functools
import gc
import hashlib
import logging
import operator
import pathlib
import sys
import threading
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

from sandbox._errors import SandboxError
from sandbox._inspect.attributes import (
    References,
    array_digest,
    attributes,
    by_class,
    identical,
    instance_dict,
    native_base,
    set_attribute,
    slots,
)
from sandbox._protocols import Change
from sandbox._watch import hooks, ids
from sandbox._watch.memory import object_worlds
from sandbox._watch.scope import Scope
from sandbox._watch.snapshot import PLAIN, code_among
from sandbox.worlds._shared import BaseWorld, fingerprint_of, portable

State = TypeVar("State")
Children = Iterable[tuple[Any, Any]]  # each with a label for errors: a key, or an `Attribute`

_NO_IDENTITY = (tuple, frozenset, types.MethodType, types.BuiltinFunctionType)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_SEQUENCES = (list, collections.deque, bytearray)
_REFILLABLE = (*_MAPPINGS, *_SEQUENCES, set, object, types.SimpleNamespace)
# These hold nothing but references, all of which the garbage collector can list.
_TRANSPARENT = {*_REFILLABLE, tuple, frozenset} - {bytearray}
_SIZED = _TRANSPARENT - {object, types.SimpleNamespace}
_NO_CODE = {dict, list, *PLAIN}
_BATCH = 64  # objects to a snapshot or a stretch, all of which are gone over when one changes
_SEEDED_AT = 946_684_800  # the time in the ids that a factory draws


class ObjectWorld(BaseWorld, Generic[State]):
    """In-memory state that `factory()` builds afresh: a dict, a list, a model, any instance."""

    def __init__(self, factory: Callable[[], State]) -> None:
        if not callable(factory):
            raise TypeError(
                f"ObjectWorld takes a function that builds the state, not a "
                f"{type(factory).__name__}. Try ObjectWorld(lambda: copy.deepcopy(state))."
            )
        super().__init__()
        self._factory = factory
        self._seeded: _Seeded | None = None
        object_worlds.append(weakref.ref(self, object_worlds.remove))

    @property
    def state(self) -> State:
        """The state. A reset refills it and the objects directly in it, and replaces the rest."""
        state: State = self._seed().graph.root
        return state

    def fingerprint(self) -> str:
        """Digest the state, taking apart again only the objects that changed."""
        with self._lock:
            return fingerprint_of(self._seed().digest(), self._uuids)

    def seed_hash(self) -> str:
        """The fingerprint that `reset()` leads to."""
        return fingerprint_of(self._seed().value)

    def changes(self) -> list[Change]:
        """What differs from the seed under each top-level key or attribute, as plain copies."""
        with self._lock:
            seeded = self._seed()
            if seeded.digest() == seeded.value:
                return []
            before, after = _tables(seeded.twin), _tables(self.state)
        return [
            change
            for name in before | after
            for change in _changes(str(name), before.get(name, _ABSENT), after.get(name, _ABSENT))
        ]

    def left_behind(self, value: object) -> bool:
        """Whether `value` was part of the state, and no longer is."""
        with self._lock:
            return self._seeded is not None and self._seeded.left_behind(value)

    def reset(self) -> None:
        """Go back to the seed, in place."""
        with self._lock:
            self._uuids = 0
            if self._seeded is not None:
                self._seeded.restore(self._build)

    def close(self) -> None:
        """Let go of the state. Using the world again builds a new one."""
        with self._lock:
            self._seeded, self._uuids = None, 0

    def _holds(self, value: object) -> bool:
        """Whether `value` is part of the state, and so no part of a tool's surroundings."""
        return self._seeded is not None and self._seeded.graph.holds(value)

    def _code(self) -> list[Any]:
        """The project's code in the state, whose own surroundings count for a tool that uses it."""
        return self._seed().code

    def _build(self) -> Any:
        # A factory draws the same ids each time, and none that a tool will.
        drawn, self._uuids = self._uuids, -(2**32)
        pinned = ids.Pinned(types.SimpleNamespace(running=True), "", b"factory", 0, _SEEDED_AT)
        try:
            with hooks.in_place(ids.hooks):
                return hooks.within(Scope(None, None, ids=pinned, is_worlds=True), self._factory)
        finally:
            self._uuids = drawn

    def _seed(self) -> "_Seeded":
        with self._lock:
            if self._seeded is None:
                self._seeded = _Seeded(self._build)
            return self._seeded


# Resetting


class _Seeded:
    """The state, and what it takes to put it back."""

    def __init__(self, build: Callable[[], Any]) -> None:
        # Building twice finds a faulty factory now, before a recording rests on it.
        self.twin, state = build(), build()
        self._is_installed = _holder_counts(state) != _holder_counts(self.twin)  # as in a global
        if not _is_refillable(state):
            raise SandboxError(
                f"ObjectWorld can't reset a {type(state).__name__} in place. Have the "
                "factory return a dict, a list or an instance that holds it."
            )
        self.graph, twin = _Graph(state), _Graph(self.twin)
        self.value = twin.digest()
        self._require_seed(self.graph)
        # What the factory hands out every time is harmless until it is written.
        self._shared = _Graph([item for item in self.graph.objects() if twin.holds(item)])
        self._shared_value = self._shared.digest()
        self._kept = {
            place: item
            for place, item in enumerate(_inside(state))
            if _is_refillable(item) and not twin.holds(item)
        }
        self._first = {id(item): item for item in self.graph.objects()}
        self._later: MutableMapping[int, Any] = weakref.WeakValueDictionary()

    @functools.cached_property
    def code(self) -> list[Any]:
        objects = self.graph.objects()
        own = (instance_dict(each) for each in objects if type(each) is not dict)
        held, left_out = objects + gc.get_referents(*objects, *own), {*map(id, map(type, objects))}
        code = code_among(value for value in held if type(value) not in _NO_CODE)
        return [each for each in code.values() if id(each) not in left_out]

    def digest(self) -> str:
        self._require_shared_unchanged()
        return self.graph.digest()

    def left_behind(self, value: object) -> bool:
        if id(value) not in self._first and id(value) not in self._later:
            return False
        self.graph.digest()
        return not self.graph.holds(value)

    def restore(self, build: Callable[[], Any]) -> None:
        self._require_shared_unchanged()
        graph, state = self.graph, self.graph.root
        with suppress(SandboxError):  # a tool may have stored what can't be digested
            if graph.digest() == self.value:
                inside = _inside(state)
                if all(inside[place] is item for place, item in self._kept.items()):
                    return
        self._require_seed(fresh := _Graph(build()))
        inside = _inside(fresh.root)
        pairs = [(fresh.root, state), *((inside[at], item) for at, item in self._kept.items())]
        holders = gc.get_referrers(*(twin for twin, _ in pairs)) if self._is_installed else []
        holders = [each for each in holders if type(each) is not list and each is not fresh]
        _redirect(fresh.objects() + holders, {id(twin): item for twin, item in pairs})
        for twin, item in pairs:
            _refill(item, twin)
        fresh.root, self.graph = state, fresh
        if fresh.digest() == self.value:
            self._later.update((id(v), v) for v in fresh.objects() if type(v).__weakrefoffset__)
            return
        # What is also held by something that can't be changed, such as a tuple, can't be kept.
        stuck = [place for place in self._kept if fresh.holds(inside[place])]
        if not stuck or fresh.holds(pairs[0][0]):
            raise SandboxError(
                "ObjectWorld can't reset its state in place, because "
                f"{_path(state, pairs[0][0])} refers back to the state and can't be changed. "
                "Put the state one level down: ObjectWorld(lambda: {'app': build()})."
            )
        for place in stuck:
            del self._kept[place]
        self.restore(build)

    def _require_seed(self, built: "_Graph") -> None:
        if built.digest() != self.value:
            where = _difference(_plain(self.twin, set()), _plain(built.root, set()))
            raise SandboxError(
                f"ObjectWorld's factory built a different state this time, at state{where}, so a "
                "reset can't reach the seed. If it reads the clock, pass now= and first use the "
                "world inside the sandbox. Else have it build everything anew from fixed values: "
                "copy.deepcopy what it takes from outside, and take no order from a set."
            )

    def _require_shared_unchanged(self) -> None:
        shared = self._shared.root
        if shared and self._shared.digest() != self._shared_value:
            paths = ", ".join(_path(self.graph.root, item) for item in shared[:3])
            raise SandboxError(
                f"ObjectWorld's factory hands out the same objects every time ({paths}"
                f"{', ...' if len(shared) > 3 else ''}), and one was changed, so no reset can "
                "undo it. Build them inside the factory, or use lambda: copy.deepcopy(seed)."
            )


def _is_refillable(value: object) -> bool:
    return native_base(type(value)) in _REFILLABLE and constant(value) is None


def _inside(state: object) -> list[Any]:
    own = () if _library_state(state) is not None else chain(contents(state), attributes(state))
    return [item for _, item in own]


def _holder_counts(state: object) -> list[int]:
    parts = [state, *_inside(state)] if _is_refillable(state) else []
    return [sys.getrefcount(part) for part in parts if _is_refillable(part)]


def _redirect(objects: Iterable[Any], heirs: dict[int, Any]) -> None:
    """Point references, such as a child's to its parent, at the objects that outlast a reset."""

    def moved(pairs: Children) -> list[tuple[Any, Any]]:
        found = []
        for key, item in pairs:
            if id(item) in heirs:
                found.append((key, heirs[id(item)]))
            elif type(item) is types.MethodType and id(item.__self__) in heirs:
                found.append((key, types.MethodType(item.__func__, heirs[id(item.__self__)])))
        return found

    for value in objects:
        base = native_base(type(value))
        if type(value) not in (dict, list):
            for name, item in moved(attributes(value)):
                set_attribute(value, name, item)
        if base is types.CellType:
            value.cell_contents = heirs.get(id(value.cell_contents), value.cell_contents)
        elif base in _MAPPINGS or base in _SEQUENCES:
            for key, item in moved(base.items(value) if base in _MAPPINGS else enumerate(value)):
                base.__setitem__(value, key, item)


def _refill(state: Any, fresh: Any) -> None:
    """Move the contents of `fresh` into `state`, past any validation or freezing."""
    if (old := _mock_databases(state)) and (new := _mock_databases(fresh)):
        for name in {*getattr(old, "_databases", [""]), *getattr(new, "_databases", [""])}:
            old[name]._collections = new[name]._collections  # which the app's own handles lead to
        return
    if type(state).__qualname__ != type(fresh).__qualname__:
        object.__setattr__(state, "__class__", type(fresh))
    base = native_base(type(state))
    if base not in (object, types.SimpleNamespace):
        base.clear(state)
    if base in _MAPPINGS:
        for key, item in base.items(fresh):
            base.__setitem__(state, key, item)
    elif base in _SEQUENCES:
        base.extend(state, fresh)
    elif base is set:
        base.update(state, fresh)
    if base is collections.defaultdict:
        state.default_factory = fresh.default_factory
    instance_dict(state).clear()
    for slot in slots(type(state)).values():
        with suppress(AttributeError):
            slot.__delete__(state)
    for name, item in attributes(fresh):
        set_attribute(state, name, item)


# Listing changes

_ABSENT: Any = object()


class _Fields(dict[str, Any]):
    """An instance's attributes: one row, where a dict is a table of rows."""


def _tables(state: object) -> dict[Any, Any]:
    plain = _plain(state, set())
    return plain if isinstance(plain, dict) else {"state": plain}


def _plain(value: Any, above: set[int]) -> Any:
    """A copy in dicts, lists and constants. A reference back to what holds it is `...`."""
    if type(value) in _COMMON or (text := constant(value)) not in (None, "lock", "logger"):
        return value
    if hasattr(type(value), "__array__"):
        return value.to_dict("index") if hasattr(value, "columns") else value.tolist()
    if text or id(value) in above:
        return text or "..."
    base, above = native_base(type(value)), above | {id(value)}
    if base in _MAPPINGS:
        return {key: _plain(item, above) for key, item in base.items(value)}
    if base in (set, frozenset):
        return sorted((_plain(member, above) for member in value), key=repr)
    if base not in (object, types.SimpleNamespace):
        return [_plain(item, above) for _, item in contents(value)]
    fields = _Fields()
    state = _library_state(value)
    for name, item in attributes(value) if state is None else state:
        if not name.startswith("__"):
            fields[name] = _plain(item, above)
        elif isinstance(item, dict):  # where pydantic keeps extra and private fields
            fields |= _plain(item, above)
    return fields


def _difference(one: Any, other: Any) -> str:
    """The way to the first thing in which two plain copies differ."""
    if isinstance(one, dict | list) and type(one) is type(other):
        for key in one if isinstance(one, dict) else range(min(len(one), len(other))):
            if (isinstance(one, list) or key in other) and repr(one[key]) != repr(other[key]):
                step = f".{key}" if type(one) is _Fields else f"[{key!r}]"
                return step + _difference(one[key], other[key])
    return ""


def _changes(table: str, before: Any, after: Any) -> Iterator[Change]:
    kinds = {type(side) for side in (before, after) if side is not _ABSENT}
    empty: Any = {} if kinds == {dict} else []
    old, new = (empty if side is _ABSENT else side for side in (before, after))
    if kinds == {dict} and (old or new):
        for key in old | new:
            if repr(old.get(key, _ABSENT)) != repr(new.get(key, _ABSENT)):
                yield Change(table, key, old.get(key), new.get(key))
    elif kinds == {list} and (old or new):
        matcher = difflib.SequenceMatcher(None, list(map(repr, old)), list(map(repr, new)))
        for what, start, end, new_start, new_end in matcher.get_opcodes():
            if what != "equal":
                for pair in zip_longest(old[start:end], new[new_start:new_end]):
                    yield Change(table, None, *pair)
    elif repr(before) != repr(after):
        yield Change(table, None, *(None if side is _ABSENT else side for side in (before, after)))


# Digesting


class _Node(NamedTuple):
    """One object, taken apart."""

    value: Any  # held, so that no other object takes its id
    parts: list[Any]  # bytes to hash, and between them the objects that it holds
    numbered: bool  # it can change, so it matters who else holds it
    members: list[Any] | None  # a set's, which have no order yet
    transparent: bool


class _Stretch:
    """Some items of a long list or dict, and all that came of walking them the last time."""

    def __init__(self, items: list[Any]) -> None:
        self.items, self.parts = items, _parts([], items, end=False)
        self.walked: tuple[bytes, dict[int, _Node], list[int], list[list[Any]]] | None = None


class _Graph:
    """Digests all that `root` leads to, owing nothing to addresses or the hash seed.

    Nothing tells it of a write, so it keeps a snapshot of the references that each object holds.
    """

    def __init__(self, root: Any) -> None:
        self.root = root
        self._nodes: dict[int, _Node] = {}
        self._snapshots: list[_Snapshot] = []
        self._last: tuple[Any, str] | None = None

    def objects(self) -> list[Any]:
        """Those that can change, as of the last digest."""
        return [node.value for node in self._nodes.values() if node.numbered]

    def holds(self, value: object) -> bool:
        return id(value) in self._nodes and self._nodes[id(value)].numbered

    def digest(self) -> str:
        true = [snapshot for snapshot in self._snapshots if snapshot.is_true()]
        if len(true) == len(self._snapshots) and self._last and self._last[0] is self.root:
            return self._last[1]
        false = set(self._snapshots).difference(true)
        outdated = {key: self._nodes.pop(key) for snapshot in false for key in snapshot.ids}
        self._snapshots, self._last = true, None

        walk = _Walk(self._nodes, outdated)
        try:
            walk.add(self.root)
            walk.add_sets()
        except _Unreadable as error:
            cls = type(error.args[0])
            raise SandboxError(
                f"ObjectWorld can't digest {_path(self.root, error.args[0])}, a {cls.__module__}."
                f"{cls.__qualname__}, because its state can't be read. Keep it outside the world, "
                "or keep plain data in its place (a list for a generator, a string for a file)."
            ) from error.__cause__
        self._watch(walk)
        self._last = self.root, hashlib.sha256(b"".join(walk.chunks)).hexdigest()
        return self._last[1]

    def _watch(self, walk: "_Walk") -> None:
        """Take snapshots of the new objects, and let go of those that have left."""
        nodes, new = walk.nodes, list(walk.new.values())
        if len(nodes) - len(new) < len(self._nodes):
            gone = self._nodes.keys() - nodes.keys()
            for snapshot in [s for s in self._snapshots if not gone.isdisjoint(s.ids)]:
                self._snapshots.remove(snapshot)
                new += [nodes[key] for key in snapshot.ids if key in nodes]
        self._snapshots += [_Snapshot(new[at : at + _BATCH]) for at in range(0, len(new), _BATCH)]
        self._nodes = nodes


class _Snapshot:
    """What some objects hold. While they hold the very same, their nodes are true."""

    def __init__(self, nodes: list[_Node]) -> None:
        self.ids = [id(node.value) for node in nodes]
        self._opaque = [node for node in nodes if not node.transparent]
        self._references = References([node.value for node in nodes if node.transparent])

    def is_true(self) -> bool:
        return self._references.hold() and all(map(_is_unchanged, self._opaque))


def _is_unchanged(node: _Node) -> bool:
    with suppress(_Unreadable):
        again = _open(node.value)
        return all(
            old is new or (type(old) is type(new) is bytes and old == new)
            for old, new in zip_longest(
                chain(node.parts, node.members or ()), chain(again.parts, again.members or ())
            )
        )
    return False


class _Unreadable(Exception):
    """The object that this is raised with gives no way to see its state."""


class _Walk:
    """A depth-first walk without recursion, so that a long chain of objects is no trouble."""

    def __init__(self, known: dict[int, _Node], outdated: dict[int, _Node]) -> None:
        self.chunks: list[bytes] = []
        self.nodes: dict[int, _Node] = {}
        self.new: dict[int, _Node] = {}
        self._known, self._outdated = known, outdated
        self._numbers: MutableMapping[int, int] = {}
        self._count = self._shared = 0
        self._sets: list[list[Any]] = []

    def add(self, value: object) -> None:
        self._add(_parts([], [value]), self.nodes, by_stretch=True)

    def _add(self, first: list[Any], nodes: dict[int, _Node], *, by_stretch: bool) -> None:
        write, numbers = self.chunks.append, self._numbers
        stack = [iter(first)]
        while stack:
            for part in stack[-1]:
                if type(part) is bytes:
                    write(part)
                elif type(part) is _Stretch:
                    if not by_stretch:
                        stack.append(iter(part.parts))
                        break
                    self._add_stretch(part)
                elif (key := id(part)) in numbers:
                    # A write through one name shows through the other, so sharing is state.
                    write(_token(f"same as {numbers[key]}"))
                    self._shared += 1
                else:
                    node = nodes[key] = self._known.get(key) or self._first_sight(part)
                    _, parts, numbered, members, _ = node
                    if numbered:
                        numbers[key] = self._count
                        self._count += 1
                    if members is not None:
                        self._sets.append(members)
                    if len(parts) > 1:
                        stack.append(iter(parts))
                        break
                    write(parts[0])
            else:
                stack.pop()

    def add_sets(self) -> None:
        """They go last, when most of their members have a number to be sorted by."""
        for members in self._sets:
            self.chunks.append(_token(f"members {len(members)}"))
            if all(type(member) is str for member in members):
                self.chunks.append(_strings(frozenset(members)))
                continue
            for member in sorted(members, key=self._preview):
                self.add(member)

    def _add_stretch(self, stretch: _Stretch) -> None:
        if stretch.walked:
            text, nodes, numbered, sets = stretch.walked
            unchanged = all(map(operator.is_, map(self._known.get, nodes), nodes.values()))
            if unchanged and self._numbers.keys().isdisjoint(numbered):
                self.chunks.append(text)
                self.nodes |= nodes
                self._numbers.update(
                    zip(numbered, range(self._count, self._count + len(numbered)), strict=True)
                )
                self._count += len(numbered)
                self._sets += sets
                return
        chunks, set_count, shared, nodes = len(self.chunks), len(self._sets), self._shared, {}
        self._add(stretch.parts, nodes, by_stretch=False)
        self.nodes |= nodes
        numbered = [key for key, node in nodes.items() if node.numbered]
        walked = b"".join(self.chunks[chunks:]), nodes, numbered, self._sets[set_count:]
        stretch.walked = walked if shared == self._shared else None  # numbers may shift

    def _first_sight(self, value: object) -> _Node:
        if (key := id(value)) not in self.new:
            self.new[key] = _open(value, self._outdated.get(key))
        return self.new[key]

    def _preview(self, value: object) -> bytes:
        """A key to sort a set's member by, which leaves this walk as it is."""
        walk = _Walk(self._known, {})
        walk._numbers, walk._count = collections.ChainMap({}, self._numbers), self._count
        walk._add(_parts([], [value]), {}, by_stretch=False)
        for members in walk._sets:
            walk.chunks.append(_token(ascii(sorted(constant(item) or "" for item in members))))
        return hashlib.sha256(b"".join(walk.chunks)).digest()


@functools.lru_cache(maxsize=256)
def _strings(members: frozenset[str]) -> bytes:
    """A short cut for sets of strings, since every pydantic model has one."""
    texts = (_parts([], [member])[0] for member in members)
    return b"".join(sorted(texts, key=lambda text: hashlib.sha256(text).digest()))


def _open(value: Any, earlier: _Node | None = None) -> _Node:
    cls = type(value)
    # The module is left out: one file is `__main__` in one process and imported in another.
    head = f"object {cls.__qualname__}"
    if cls is dict or cls is list:  # most of most states, so they take a short cut
        items = list(chain.from_iterable(value.items())) if cls is dict else value
        parts = _parts([head], items) if len(items) <= _BATCH else _stretches(head, items, earlier)
        return _Node(value, parts, True, None, True)
    if (state := _library_state(value)) is not None:
        return _Node(value, _parts([head], chain.from_iterable(state)), True, None, False)
    named = list(attributes(value))
    try:
        children = [item for _, item in chain(contents(value), named)]
    except Exception as error:
        raise _Unreadable(value) from error
    base = native_base(cls)
    return _Node(
        value,
        _parts([head, ascii([name for name, _ in named])], children),
        numbered=bool(named) or not isinstance(value, _NO_IDENTITY),
        members=list(value) if isinstance(value, set | frozenset) else None,
        transparent=base in _TRANSPARENT
        and len(named) == len(instance_dict(value)) + len(slots(cls))
        and (base not in _SIZED or (cls.__iter__, cls.__len__) == (base.__iter__, base.__len__)),
    )


def _stretches(head: str, items: list[Any], earlier: _Node | None) -> list[Any]:
    old = (part for part in earlier.parts if type(part) is _Stretch) if earlier else iter(())
    parts: list[Any] = [_token(head)]
    for start in range(0, len(items), _BATCH):
        some, stretch = items[start : start + _BATCH], next(old, None)
        parts.append(stretch if stretch and identical(stretch.items, some) else _Stretch(some))
    return [*parts, _token("end")]


def _parts(texts: list[str], children: Iterable[Any], *, end: bool = True) -> list[Any]:
    parts = []
    for child in children:
        cls = type(child)
        if text := _COMMON.get(cls):
            texts.append(f"{cls.__name__} {text(child)}")
        elif cls is not dict and cls is not list and (whole := constant(child)):
            texts.append(whole)
        else:
            parts += [_token(*texts), child] if texts else [child]
            texts = []
    return [*parts, _token(*texts, "end") if end else _token(*texts)]


def _token(*texts: str) -> bytes:
    joined = "".join([f"{len(text)}:{text}" for text in texts])
    if portable(joined) is not joined:
        joined = "".join([f"{len(text)}:{text}" for text in map(portable, texts)])
    return joined.encode(errors="surrogatepass")


def _path(root: object, target: object) -> str:
    """Where an object is, such as `state['orders'][0].lines`."""
    queue, seen = collections.deque([(root, "state")]), {}
    while queue:
        value, path = queue.popleft()
        if value is target:
            return path
        if id(value) not in seen and constant(value) is None:
            seen[id(value)] = value
            with suppress(Exception):
                for label, item in attributes(value):
                    queue.append((item, f"{path}.{label}"))
                for label, item in contents(value):
                    step = f".{label}" if isinstance(label, Attribute) else f"[{label!r}]"
                    queue.append((item, path if label is None else path + step))
    return "something in the state"


# Taking one object apart into what a read could see of it


def _moment(value: Any) -> str:
    zone = getattr(value, "tzinfo", None)
    name = zone and (getattr(zone, "key", None) or getattr(zone, "zone", None) or value.tzname())
    return f"{value.isoformat()} {getattr(value, 'fold', 0)} {name}"


# Values that can't change, by the name of their built-in base. Names hold while freezegun swaps
# the date classes, and spare us from importing the rest.
SCALARS: dict[str, Callable[[Any], str]] = {
    "builtins.NoneType": repr,
    "builtins.bool": repr,
    "builtins.bytes": bytes.hex,
    "builtins.complex": complex.__repr__,
    "builtins.ellipsis": repr,
    "builtins.float": float.__repr__,
    "builtins.int": hex,  # repr refuses very long numbers
    "builtins.range": repr,
    "builtins.str": str.__str__,
    "datetime.date": _moment,
    "datetime.datetime": _moment,
    "datetime.time": _moment,
    "datetime.timedelta": lambda value: f"{value.days} {value.seconds} {value.microseconds}",
    "datetime.timezone": repr,
    "decimal.Decimal": str,
    "re.Pattern": lambda value: f"{value.pattern!a} {value.flags}",
    "zoneinfo.ZoneInfo": str,
}
_COMMON = {cls: SCALARS[f"builtins.{cls.__name__}"] for cls in (str, int, float, bool, type(None))}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class Attribute(str):
    """A label that is written `.name` in a path, where others are written `[key]`."""


def constant(value: object) -> str | None:
    """Text that stands for the whole of an object that holds no state, else `None`."""
    cls = type(value)
    if isinstance(value, enum.Enum):
        return f"{cls.__qualname__}.{value.name or value.value}"
    if isinstance(value, type):
        return f"class {value.__qualname__}"
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}"
    if isinstance(value, logging.Logger):
        return "logger"
    if isinstance(value, _LOCKS):
        return "lock"
    if isinstance(value, pathlib.PurePath):
        return f"path {value.as_posix()}"
    if isinstance(value, uuid.UUID):
        return f"uuid {value}"
    base = native_base(cls)
    text = SCALARS.get(f"{base.__module__}.{base.__name__}")
    if text and next(attributes(value), None) is None:
        name = base.__name__ if cls.__module__.startswith("freezegun") else cls.__qualname__
        return f"{name} {text(value)}"
    return None


def contents(value: Any) -> Children:
    """What an object holds besides attributes. Raises if it gives no way to find out."""
    base = native_base(type(value))
    if base in (object, types.SimpleNamespace, set, frozenset):  # members have no order to give
        return ()
    if base in (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType):
        pairs = [(key, part) for key, item in base.items(value) for part in (key, item)]
        if base is collections.defaultdict:
            pairs.append((Attribute("default_factory"), value.default_factory))
        return pairs
    if base in (list, tuple):
        return enumerate(base.__iter__(value))
    if base is collections.deque:
        return [*enumerate(value), (Attribute("maxlen"), value.maxlen)]
    return ((None, part) for part in _hidden_parts(value, base))


def _library_state(value: Any) -> list[tuple[str, Any]] | None:
    """The data of pandas or mongomock, whose objects also hold caches, locks and counters."""
    cls, own = type(value), instance_dict(value)
    if not (package := _package_of(cls)):
        return None
    if package == "pandas":
        return [("data", array_digest(value))] if hasattr(cls, "__array__") else None
    if "_documents" in own:
        return [("documents", own["_documents"]), ("indexes", own["indexes"])]
    if databases := _mock_databases(value):
        stores = sorted(getattr(databases, "_databases", databases).items())
        found = ((f"{db}.{n}", each) for db, s in stores for n, each in s._collections.items())
        return sorted((name.lstrip("."), each) for name, each in found if each.is_created)
    return None


@by_class
def _package_of(cls: type) -> str | None:
    packages = (str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return next((package for package in packages if package in ("pandas", "mongomock")), None)


def _mock_databases(handle: object) -> Any:
    """The stores of mongomock's client, or the one of its database or collection, by name."""
    own = instance_dict(handle) if _package_of(type(handle)) == "mongomock" else {}
    store = own.get("_store") or own.get("_db_store")
    return store and (store if hasattr(store, "_databases") else {"": store})


def _hidden_parts(value: Any, base: type) -> Iterable[Any]:
    name = f"{base.__module__}.{base.__name__}"
    if name in SCALARS:
        return [SCALARS[name](value)]
    if name == "itertools.count":
        return [repr(value)]  # it can't be pickled from Python 3.14 on
    if name == "_random.Random":
        return [repr(value.getstate())]
    if base is bytearray:
        return [bytes(value)]
    if base is types.FunctionType:
        return [value.__qualname__, value.__defaults__, value.__kwdefaults__, value.__closure__]
    if base is types.CellType:
        return [value.cell_contents]
    if base is types.MethodType:
        return [value.__func__, value.__self__]
    if base is types.BuiltinFunctionType:
        return [value.__name__, value.__self__]
    if base is weakref.ref:
        return [value()]
    # Any other built-in or extension type: what pickle would keep of it.
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
