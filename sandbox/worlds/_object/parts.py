"""Taking one Python object apart into what a read could see of it."""

import collections
import enum
import functools
import logging
import pathlib
import threading
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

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
