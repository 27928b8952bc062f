"""Name classes, and find them again by name without importing or calling anything."""

import dataclasses
import sys
import threading
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any


def name_of(cls: type) -> str:
    """The name that a cassette knows a class by."""
    return f"{cls.__module__}:{cls.__qualname__}"


def label_of(cls: type) -> str:
    """A library's class without its submodule, which changes between versions."""
    if cls.__module__ == "pytz.tzfile":
        return "pytz:zone"  # pytz makes a class for each zone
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
            if qualname_of(cls) == qualname and name_of(cls) == name:
                found.append(cls)
    return found
