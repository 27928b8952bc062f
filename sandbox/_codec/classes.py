"""Finding a class by its name, and rebuilding an instance, with none of its code run."""

import dataclasses
import inspect
import sys
import threading
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache
from importlib import import_module
from types import MemberDescriptorType
from typing import Any

from sandbox._codec.tags import Unfit
from sandbox._inspect.attributes import members_of, native_base
from sandbox._inspect.signatures import hints_of

STANDS_FOR = "__stands_for__"  # in a subclass that the codec made, the class that was recorded

# The only modules that a cassette may have imported, for the classes of their errors and values.
_HOMES = frozenset(
    {"anthropic", "openai", "httpx", "httpx2", "requests.exceptions", "urllib3.exceptions"}
    | {"urllib.error", "http.client", "socket", "ssl", "subprocess", "sqlite3"}
    | {"psycopg", "psycopg.errors", "psycopg.types.range", "psycopg.types.multirange"}
    | {"psycopg2", "psycopg2.errors", "psycopg2._range"}
    | {"asyncpg.exceptions", "asyncpg.types", "asyncpg.pgproto.types"}
    | {"sqlalchemy.exc", "sqlalchemy.orm.exc", "sqlalchemy.dialects.postgresql.ranges"}
    | {"pydantic.types", "pydantic.networks", "pydantic_core._pydantic_core"}
)
_NOT_DATA = frozenset({"__dict__", "__weakref__", "__orig_class__", "__suppress_context__"})


class ClassChanged(Unfit):
    """A class has the recorded name but not the recorded fields or members."""


def name_of(cls: type) -> str:
    """The name that a cassette knows a class by."""
    return f"{cls.__module__}:{cls.__qualname__}"


def is_class(thing: object) -> bool:
    """Unlike `isinstance`, this does not ask a lazy proxy for its `__class__`."""
    return issubclass(type(thing), type)


class Classes:
    """The classes that one sandbox can rebuild. Several may share a name, if made at run time."""

    def __init__(self) -> None:
        self.last: dict[str, type] = {}  # for each name, the one that was last stored or rebuilt
        self.hints: list[Any] = []  # annotations, read only when a class is looked for
        self.tools: list[Any] = []  # whose annotations are to join those
        self._read: dict[int, Any] = {}  # holds each annotation, so that its id is not reused
        self._lock = threading.RLock()

    def remember(self, cls: type, name: str) -> None:
        """Make this the first class to try for its name."""
        if self.last.get(name) is not cls:
            self.last[name] = vars(cls).get(STANDS_FOR, cls)
            self.hints.append(self.last[name])

    def named(self, name: str) -> Iterator[type]:
        """The classes of this name, likeliest first. The slow search comes last, if at all."""
        if name in self.last:
            yield self.last[name]
        yield from (cls for cls in self._hinted() if name_of(cls) == name)
        module, _, qualname = name.partition(":")
        found: Any = import_module(module) if module in _HOMES else sys.modules.get(module)
        for part in qualname.split("."):  # getattr would run a module's __getattr__
            found = inspect.getattr_static(found, part, None)
        if is_class(found):
            yield found
        qualname_of = vars(type)["__qualname__"].__get__  # past any metaclass
        alike = (cls for cls in _every_class() if qualname_of(cls) == qualname)
        yield from (cls for cls in alike if name_of(cls) == name and STANDS_FOR not in vars(cls))

    def _hinted(self) -> list[type]:
        with self._lock:
            while self.tools:
                self.hints += hints_of(self.tools.pop(0)).values()
            while self.hints:
                if id(hint := self.hints.pop(0)) not in self._read:
                    self._read[id(hint)] = hint
                    with suppress(Exception):  # an annotation can be anything
                        for inner in _mentioned(hint):
                            self.hints.insert(0, inner)
            return list(filter(is_class, self._read.values()))


def _mentioned(hint: Any) -> Iterator[Any]:
    """The annotations one step inside this one."""
    if isinstance(hint, list | Enum):  # a Callable's parameters, or what a Literal holds
        yield from hint if isinstance(hint, list) else [type(hint)]
    elif not is_class(hint):
        yield from (typing.get_origin(hint), *typing.get_args(hint))
        yield getattr(hint, "__supertype__", None) or hint.__value__  # a NewType, or an alias
    elif hasattr(hint, "__pydantic_fields__"):
        yield from (field.annotation for field in hint.__pydantic_fields__.values())
    elif dataclasses.is_dataclass(hint) or issubclass(hint, tuple | dict):
        # One unresolved name fails get_type_hints, so first take what needs no resolving.
        yield from hint.__annotations__.values()
        yield from typing.get_type_hints(hint).values()


def _every_class() -> Iterable[type]:
    """Newest first."""
    seen: dict[int, type] = {}
    todo: list[type] = [object]
    while todo:
        if id(cls := todo.pop()) not in seen:
            seen[id(cls)] = cls
            todo += type.__subclasses__(cls)
    return seen.values()


@lru_cache(maxsize=512)
def layout(cls: type) -> tuple[dict[str, Any], frozenset[str]]:
    """A class's slots, and the names that are no part of an instance's value."""
    visible = dict(members_of(reversed(cls.__mro__)))
    # Whether a cached property has been read yet must not change an argument's key.
    skipped = _NOT_DATA.union(n for n, item in visible.items() if type(item) is cached_property)
    slots = {n: item for n, item in visible.items() if type(item) is MemberDescriptorType}
    return {name: slot for name, slot in slots.items() if name not in skipped}, skipped


def is_inert(cls: type) -> bool:
    """Whether dropping an instance runs nothing. A finalizer would act on the file's data."""
    return not any("__del__" in vars(base) for base in cls.__mro__)


def is_bare(cls: type) -> bool:
    """Whether an instance is its attributes and nothing more."""
    return native_base(cls) is object and is_inert(cls)


def attributes(value: Any) -> dict[str, Any]:
    """Everything that an object holds, in slots or in its `__dict__`."""
    cls: type = type(value)
    (slots, skipped), found = layout(cls), {}
    for name, slot in slots.items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    own = vars(value) if cls.__dictoffset__ else {}
    return found | {name: item for name, item in own.items() if name not in skipped}


def restore(blank: Any, fields: dict[str, Any]) -> Any:
    """Give a blank object its attributes, past any `__setattr__`, property or validator."""
    cls: type = type(blank)
    slots = layout(cls)[0]
    own = object.__getattribute__(blank, "__dict__") if cls.__dictoffset__ else None
    for name, item in fields.items():
        if name in slots:
            slots[name].__set__(blank, item)
        elif own is not None and type(name) is str:
            own[name] = item
        else:
            raise ClassChanged(f"it has no field {name!r}")
    return blank
