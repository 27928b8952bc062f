"""Plain Python objects as a world: digesting them, and putting them back in place."""

import collections
import enum
import functools
import hashlib
import logging
import pathlib
import threading
import types
import uuid
import weakref
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sandbox._errors import SandboxError
from sandbox.worlds._shared import BaseWorld, fingerprint_of

_NO_IDENTITY = (tuple, frozenset, types.MethodType, types.BuiltinFunctionType)

_Trail = tuple["_Trail", Any] | None  # the labels that lead to an object, last one outermost


@dataclass(frozen=True, slots=True)
class Found:
    """An object that can change, numbered in the order of the walk."""

    number: int
    value: Any  # held so that no other object takes its id
    trail: _Trail

    @property
    def path(self) -> str:
        """Where it is, such as `state['orders'][0].lines`."""
        return _path(self.trail)


def digest(root: object) -> tuple[str, dict[int, Found]]:
    """The digest of everything that `root` leads to, and the mutable objects there, by id."""
    found: dict[int, Found] = {}
    walk = _Walk(found, 0)
    walk.add(root, None)
    # Sets go last, when most of their members have a number to be sorted by.
    while walk.sets:
        members, trail = walk.sets.popleft()
        walk.write(f"members {len(members)}")
        for member in sorted(members, key=lambda member: walk.preview(member, trail)):
            walk.add(member, trail)
    return walk.hasher.hexdigest(), found


class _Walk:
    """A depth-first walk without recursion, so that a long chain of objects is no trouble."""

    def __init__(self, found: MutableMapping[int, Found], count: int) -> None:
        self.hasher = hashlib.sha256()
        self.sets: deque[tuple[Any, _Trail]] = deque()
        self._found = found
        self._count = count

    def write(self, text: str) -> None:
        self.hasher.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))

    def preview(self, value: object, trail: _Trail) -> bytes:
        """A key to sort a set's member by, which leaves this walk as it is."""
        walk = _Walk(ChainMap({}, self._found), self._count)
        walk.add(value, trail)
        for members, _ in walk.sets:
            walk.write(ascii(sorted(constant(member) or "" for member in members)))
        return walk.hasher.digest()

    def add(self, value: object, trail: _Trail) -> None:
        stack: list[tuple[Iterator[tuple[Any, Any]], _Trail]] = [(iter([(None, value)]), trail)]
        while stack:
            children, parent = stack[-1]
            for label, child in children:
                if text := _COMMON.get(type(child)):
                    self.write(f"{type(child).__name__} {text(child)}")
                elif seen := self._found.get(id(child)):
                    # A write through one name shows through the other, so sharing is state.
                    self.write(f"same as {seen.number}")
                elif type(child) not in (dict, list) and (whole := constant(child)):
                    self.write(whole)
                else:
                    here = (parent, label)
                    stack.append((self._open(child, here), here))
                    break
            else:
                self.write("end")
                stack.pop()

    def _open(self, value: object, trail: _Trail) -> Iterator[tuple[Any, Any]]:
        cls = type(value)
        # The module is left out: one file is `__main__` in one process and imported in another.
        self.write(f"object {cls.__qualname__}")
        if cls is dict or cls is list:  # most of most states, so they take a short cut
            self._number(value, trail)
            return iter(contents(value))
        named = list(attributes(value))
        if named or not isinstance(value, _NO_IDENTITY):
            self._number(value, trail)
        if isinstance(value, set | frozenset):
            self.sets.append((value, trail))
        try:
            children = list(contents(value))
        except Exception as error:
            raise SandboxError(
                f"ObjectWorld can't digest {_path(trail)}, a {cls.__module__}.{cls.__qualname__}, "
                "because its state can't be read. Keep it outside the world, or keep plain data "
                "in its place (a list for a generator, a string for a file)."
            ) from error
        self.write(ascii([name for name, _ in named]))
        return iter(children + [(Attribute(name), item) for name, item in named])

    def _number(self, value: object, trail: _Trail) -> None:
        self._found[id(value)] = Found(self._count, value, trail)
        self._count += 1


def _path(trail: _Trail) -> str:
    steps = []
    while trail is not None:
        trail, label = trail
        if label is not None:
            steps.append(f".{label}" if isinstance(label, Attribute) else f"[{label!r}]")
    return "state" + "".join(reversed(steps))


T = TypeVar("T")
Children = Iterable[tuple[Any, Any]]  # each with a label for errors: a key, or an `Attribute`

_IMMUTABLE_TYPE = 1 << 8  # a type flag that no class written in Python has


class Attribute(str):
    """A label that is written `.name` in a path, where others are written `[key]`."""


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


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(function)


@_per_class
def native_base(cls: type) -> type[Any]:
    """The nearest ancestor not written in Python: the one whose state is not in attributes."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@_per_class
def slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    """The `__slots__` of a class and its ancestors, by their mangled names."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def instance_dict(value: object) -> dict[str, Any]:
    """The object's own `__dict__`, whatever its `__getattr__` does, or an empty stand-in."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def attributes(value: object) -> Iterator[tuple[str, Any]]:
    """The entries of the object's `__dict__`, then its filled slots."""
    yield from instance_dict(value).items()
    for name, slot in slots(type(value)).items():
        with suppress(AttributeError):
            yield name, slot.__get__(value)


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


State = TypeVar("State")

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_SEQUENCES = (list, collections.deque, bytearray)
_REFILLABLE = (*_MAPPINGS, *_SEQUENCES, set, object, types.SimpleNamespace)
_UNREPEATABLE = (
    "ObjectWorld's factory built a different state this time, so a reset can't reach the seed. "
    "Have it build everything anew (copy.deepcopy what it takes from outside) from fixed values: "
    "no clock, uuid4() or unseeded random numbers, and no order taken from a set."
)


@dataclass(frozen=True, slots=True)
class _Seeded(Generic[State]):
    state: State
    digest: str
    shared: list[Found]  # what the factory hands out every time: harmless until it is written
    shared_digest: str


class ObjectWorld(BaseWorld, Generic[State]):
    """In-memory state that `factory()` builds afresh: a dict, a list, a model, any instance.

    Nothing tells this world of a write, so every fingerprint digests the whole state.
    """

    def __init__(self, factory: Callable[[], State]) -> None:
        if not callable(factory):
            raise TypeError(
                f"ObjectWorld takes a function that builds the state, not a "
                f"{type(factory).__name__}. Try ObjectWorld(lambda: copy.deepcopy(state))."
            )
        super().__init__()
        self._factory = factory
        self._seeded: _Seeded[State] | None = None

    @property
    def state(self) -> State:
        """The state. A reset refills this same object, and replaces the objects inside it."""
        return self._seed().state

    def fingerprint(self) -> str:
        """Digest the whole state."""
        seeded = self._seed()
        _require_shared_unchanged(seeded)
        return fingerprint_of(digest(seeded.state)[0], self._uuids)

    def seed_hash(self) -> str:
        """The fingerprint that `reset()` leads to."""
        return fingerprint_of(self._seed().digest)

    def reset(self) -> None:
        """Go back to the seed, in place."""
        with self._lock:
            self._uuids = 0
            if (seeded := self._seeded) is None:
                return
            _require_shared_unchanged(seeded)
            with suppress(SandboxError):  # a tool may have stored what can't be digested
                if digest(seeded.state)[0] == seeded.digest:
                    return
            fresh = self._build()
            value, found = digest(fresh)
            if value != seeded.digest:
                raise SandboxError(_UNREPEATABLE)
            _redirect((item.value for item in found.values()), fresh, seeded.state)
            _refill(seeded.state, fresh)
            value, found = digest(seeded.state)
            if value != seeded.digest:
                stray = found[id(fresh)].path if id(fresh) in found else "something in it"
                raise SandboxError(
                    f"ObjectWorld can't reset its state in place, because {stray} refers back to "
                    "the state and can't be changed. Put the state one level down: "
                    "ObjectWorld(lambda: {'app': build()})."
                )

    def close(self) -> None:
        """Let go of the state. Using the world again builds a new one."""
        with self._lock:
            self._seeded, self._uuids = None, 0

    def _build(self) -> State:
        # A factory that calls `uuid()` gets the same ones each time, and none that a tool will.
        drawn, self._uuids = self._uuids, -(2**32)
        try:
            return self._factory()
        finally:
            self._uuids = drawn

    def _seed(self) -> _Seeded[State]:
        with self._lock:
            if self._seeded is None:
                state = self._build()
                if native_base(type(state)) not in _REFILLABLE or constant(state) is not None:
                    raise SandboxError(
                        f"ObjectWorld can't reset a {type(state).__name__} in place. Have the "
                        "factory return a dict, a list or an instance that holds it."
                    )
                # Building twice finds a faulty factory now, before a recording rests on it.
                (value, found), (again, twin) = digest(state), digest(self._build())
                if value != again:
                    raise SandboxError(_UNREPEATABLE)
                shared = [item for key, item in found.items() if key in twin]
                self._seeded = _Seeded(state, value, shared, _digest_all(shared))
            return self._seeded


def _digest_all(found: list[Found]) -> str:
    return digest([item.value for item in found])[0]


def _require_shared_unchanged(seeded: _Seeded[Any]) -> None:
    if seeded.shared and _digest_all(seeded.shared) != seeded.shared_digest:
        paths = ", ".join(item.path for item in seeded.shared[:3])
        raise SandboxError(
            f"ObjectWorld's factory hands out the same objects every time ({paths}"
            f"{', ...' if len(seeded.shared) > 3 else ''}), and one was changed, so no reset can "
            "undo it. Build them inside the factory, or use lambda: copy.deepcopy(seed)."
        )


def _redirect(objects: Iterable[Any], old: Any, new: object) -> None:
    """Point references to `old`, such as a child's to its parent, at `new`."""

    def moved(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        return [
            (key, types.MethodType(item.__func__, new) if item is not old else new)
            for key, item in pairs
            if item is old or (isinstance(item, types.MethodType) and item.__self__ is old)
        ]

    for value in objects:
        base = native_base(type(value))
        _set_attributes(value, moved(attributes(value)))
        if base is types.CellType and value.cell_contents is old:
            value.cell_contents = new
        elif base in _MAPPINGS or base in _SEQUENCES:
            for key, item in moved(base.items(value) if base in _MAPPINGS else enumerate(value)):
                base.__setitem__(value, key, item)


def _refill(state: Any, fresh: Any) -> None:
    """Move the contents of `fresh` into `state`, past any validation or freezing."""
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
    _set_attributes(state, attributes(fresh))


def _set_attributes(value: object, pairs: Iterable[tuple[str, Any]]) -> None:
    for name, item in pairs:
        if slot := slots(type(value)).get(name):
            slot.__set__(value, item)
        else:
            instance_dict(value)[name] = item
