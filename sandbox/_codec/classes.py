"""What tags are made of: finding a class, and rebuilding an instance, with none of its code run."""

import dataclasses
import sys
import threading
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from types import MemberDescriptorType, ModuleType
from typing import Any

from sandbox._inspect.attributes import native_base

STANDS_FOR = "__stands_for__"  # in a subclass that the codec made, the class that was recorded


class Unfit(Exception):
    """A tag can't take this value or payload. The message is the cause, as a clause."""


class ClassChanged(Unfit):
    """A class has the recorded name but not the recorded fields or members."""


@dataclass(frozen=True, slots=True)
class Tag:
    """A tag for a fixed set of classes.

    `types` names them as "top-level package:class", so that none has to be imported to encode.
    `split` gives the payload, which may hold any storable value, and `build` undoes it.
    `shape` is the payload's type, or a tuple of types for a payload of positional parts. Parts
    reach `build` as separate arguments, and those at the end that are `None` are not written.
    """

    name: str
    types: str
    shape: Any
    split: Callable[[Any], Any]
    build: Callable[..., Any]
    paths: tuple[str, ...] = ()  # how messages spell the way into each part; "." for attributes


@dataclass(frozen=True, slots=True)
class ClassTag:
    """A tag for every class that `fits`. The class's name comes before the parts.

    `build` takes the class first, and must run none of its code: the file chose it.
    """

    name: str
    fits: Callable[[type], bool]
    shape: tuple[Any, ...]
    split: Callable[[Any], tuple[Any, ...]]
    build: Callable[..., Any]
    paths: tuple[str, ...] = ()
    home: str | None = None  # the module of this tag's usual classes, imported to find them


def lazy(module: str, name: str) -> Callable[..., Any]:
    """A function of a fixed module, which is imported only if a cassette needs it."""
    return lambda *args: getattr(import_module(module), name)(*args)


def name_of(cls: type) -> str:
    """The name that a cassette knows a class by."""
    return f"{cls.__module__}:{cls.__qualname__}"


def label_of(cls: type) -> str:
    """A library's class without its submodule, which changes between versions."""
    if cls.__module__ == "pytz.tzfile":
        return "pytz:zone"  # pytz makes a class for each zone
    if cls.__module__.startswith("PIL.") and inherits(cls, "PIL.Image:Image"):
        return "PIL:Image"  # and PIL one for each file format
    return f"{cls.__module__.partition('.')[0]}:{cls.__qualname__}"


def inherits(cls: type, *names: str) -> bool:
    """`issubclass` by name, for bases whose library may not be imported."""
    return any(name_of(base) in names for base in cls.__mro__)


def is_class(thing: object) -> bool:
    """Unlike `isinstance`, this does not ask a lazy proxy for its `__class__`."""
    return issubclass(type(thing), type)


class Classes:
    """The classes that one sandbox can rebuild. Several may share a name, if made at run time."""

    def __init__(self, given: Iterable[type]) -> None:
        self._lock = threading.RLock()
        self._known: dict[str, list[type]] = {}  # the likeliest first
        self._unread: list[Any] = list(given)
        self._read: dict[int, Any] = {}  # holds each annotation, so that its id is not reused

    def learn(self, annotation: Any) -> None:
        """Note an annotation. It is read only when a class is looked for."""
        with self._lock:
            self._unread.append(annotation)

    def remember(self, cls: type) -> str:
        """Make this the first class to try for its name, and return the name."""
        cls = vars(cls).get(STANDS_FOR, cls)
        name = name_of(cls)
        known = self._known.get(name)
        if not known or known[0] is not cls:
            with self._lock:
                others = [other for other in self._known.get(name, ()) if other is not cls]
                self._known[name] = [cls, *others]
        return name

    def named(self, name: str) -> Iterator[type]:
        """The classes of this name, likeliest first. The slow search comes last, if at all."""
        with self._lock:
            while self._unread:
                self._read_annotation(self._unread.pop(0))
            known = self._known.get(name, [])
        yield from known
        yield from _imported(name)
        yield from _live(name)

    def _read_annotation(self, annotation: Any) -> None:
        todo = [annotation]
        while todo:
            item = todo.pop()
            if id(item) in self._read:
                continue
            self._read[id(item)] = item
            with suppress(Exception):  # an annotation can be anything, and is only a hint
                if is_class(item):
                    known = self._known.get(name_of(item), [])
                    self._known[name_of(item)] = [*known, item]
                for inner in _mentioned(item):
                    todo.append(inner)


def _mentioned(annotation: Any) -> Iterator[Any]:
    """The annotations one step inside this one."""
    if isinstance(annotation, list):  # a Callable's parameters
        yield from annotation
    elif isinstance(annotation, typing.NewType):
        yield annotation.__supertype__
    elif type(annotation).__name__ == "TypeAliasType":
        yield annotation.__value__
    elif typing.get_origin(annotation) is typing.Literal:
        yield from map(type, typing.get_args(annotation))
    elif not is_class(annotation):
        yield typing.get_origin(annotation)
        yield from typing.get_args(annotation)
    elif hasattr(annotation, "__pydantic_fields__"):
        yield from (field.annotation for field in annotation.__pydantic_fields__.values())
    elif dataclasses.is_dataclass(annotation) or issubclass(annotation, tuple | dict):
        # One unresolved name fails get_type_hints, so first take what needs no resolving.
        yield from annotation.__annotations__.values()
        yield from typing.get_type_hints(annotation).values()


def _imported(name: str) -> Iterator[type]:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    if not issubclass(type(found), ModuleType):
        return
    # getattr would run a module's __getattr__, and even vars() would load a lazy module.
    namespace = object.__getattribute__(found, "__dict__")
    for part in qualname.split("."):
        found = namespace.get(part)
        if not is_class(found):
            return
        namespace = vars(found)
    yield found


def _live(name: str) -> list[type]:
    """Every class of this name in the process, newest first."""
    qualname = name.partition(":")[2]
    qualname_of = vars(type)["__qualname__"].__get__  # past any metaclass
    found, seen = [], set()
    todo: list[type] = [object]
    while todo:
        cls = todo.pop()  # subclasses are listed oldest first
        if id(cls) not in seen:
            seen.add(id(cls))
            todo += type.__subclasses__(cls)
            if (
                qualname_of(cls) == qualname
                and name_of(cls) == name
                and STANDS_FOR not in vars(cls)
            ):
                found.append(cls)
    return found


_NOT_DATA = frozenset({"__dict__", "__weakref__", "__orig_class__", "__suppress_context__"})


@lru_cache(maxsize=512)
def _layout(cls: type) -> tuple[dict[str, Any], frozenset[str]]:
    """A class's slots, and the names that are no part of an instance's value."""
    visible = {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}
    # Whether a cached property has been read yet must not change an argument's key.
    skipped = _NOT_DATA.union(n for n, item in visible.items() if type(item) is cached_property)
    slots = {n: item for n, item in visible.items() if type(item) is MemberDescriptorType}
    return {name: slot for name, slot in slots.items() if name not in skipped}, skipped


def slots(cls: type) -> dict[str, Any]:
    """The attributes that instances hold outside their `__dict__`."""
    return _layout(cls)[0]


def is_inert(cls: type) -> bool:
    """Whether dropping an instance runs nothing. A finalizer would act on the file's data."""
    return not any("__del__" in vars(base) for base in cls.__mro__)


def is_bare(cls: type) -> bool:
    """Whether an instance is its attributes and nothing more."""
    return native_base(cls) is object and is_inert(cls)


def attributes(value: Any) -> dict[str, Any]:
    """Everything that an object holds, in slots or in its `__dict__`."""
    cls: type = type(value)
    own_slots, skipped = _layout(cls)
    found = {}
    for name, slot in own_slots.items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    if cls.__dictoffset__:
        found.update((name, item) for name, item in vars(value).items() if name not in skipped)
    return found


def restore(blank: Any, fields: dict[str, Any]) -> Any:
    """Give a blank object its attributes, past any `__setattr__`, property or validator."""
    cls: type = type(blank)
    own_slots = slots(cls)
    for name, item in fields.items():
        if name in own_slots:
            own_slots[name].__set__(blank, item)
        elif cls.__dictoffset__ and type(name) is str:
            object.__getattribute__(blank, "__dict__")[name] = item
        else:
            raise ClassChanged(f"it has no field {name!r}")
    return blank


def require(names: Iterable[str], fields: dict[str, Any]) -> None:
    """Refuse to make an object that lacks a field which its class declares."""
    for name in names:
        if name not in fields:
            raise ClassChanged(f"there is no value for its field {name!r}")
