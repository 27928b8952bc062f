"""What an object holds. No property and no `__getattr__` runs."""

import functools
import gc
import hashlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_MANY = 256
_IMMUTABLE_TYPE = 1 << 8  # a type flag that no class written in Python has


def by_class(ask: Callable[[type], T]) -> Callable[[type], T]:
    """Remember the answers, but not for ever, as tests make classes by the thousand."""
    return functools.lru_cache(maxsize=4096)(ask)


def keep(cache: dict[Any, Any], key: object, value: object, most: int = 1024) -> None:
    """Store it, and drop the oldest once there are many."""
    cache[key] = value
    if len(cache) > most:
        del cache[next(iter(cache))]


class lazy(Generic[T]):
    """A cached property without the lock that Python 3.11 shares among a class's instances."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: object, owner: object = None) -> T:
        found: T = vars(instance).setdefault(self._make.__name__, self._make(instance))
        return found


@by_class
def native_base(cls: type) -> type[Any]:
    """The nearest ancestor not written in Python: the one whose state is not in attributes."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE
        or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    )


def members_of(classes: Iterable[type]) -> Iterator[tuple[str, Any]]:
    """What each class itself defines, from a copy, as another thread may add to it."""
    return (member for cls in classes for member in vars(cls).copy().items())


@by_class
def slots(cls: type) -> dict[str, MemberDescriptorType]:
    """The `__slots__` of a class and its ancestors, by their mangled names."""
    members = members_of(base for base in reversed(cls.__mro__) if "__slots__" in vars(base))
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def instance_dict(value: object) -> dict[str, Any]:
    """The object's own `__dict__`, or an empty stand-in."""
    base: Any = threading.local if issubclass(type(value), threading.local) else object
    try:
        found = base.__getattribute__(value, "__dict__")
    except Exception:  # a proxy may make a property of it
        return {}
    return found if issubclass(type(found), dict) else {}


def attributes(value: object) -> Iterator[tuple[str, Any]]:
    """The entries of the object's `__dict__`, then its filled slots."""
    yield from instance_dict(value).items()
    for name, slot in slots(type(value)).items():
        with suppress(AttributeError):
            yield name, slot.__get__(value)


def attributes_of(value: object) -> dict[str, Any]:
    """The same by name, with pydantic's extra and private fields in place of its bookkeeping."""
    if not slots(type(value)):
        return dict(instance_dict(value))
    found = dict(attributes(value))
    for name in "__pydantic_extra__", "__pydantic_private__":
        found |= found.pop(name, None) or {}
    found.pop("__pydantic_fields_set__", None)
    return found


def set_attribute(value: object, name: str, item: Any) -> None:
    """Past any validation or freezing."""
    if slot := slots(type(value)).get(name):
        slot.__set__(value, item)
    else:
        instance_dict(value)[name] = item


def closure_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def array_digest(value: Any) -> str:
    """Of a numpy array, or of a pandas frame, series or index, by what a read could see of it."""
    if hasattr(type(value), "axes"):
        columns = value.items() if value.ndim == 2 else [(value.name, value)]
        parts = [*((axis.names, axis) for axis in value.axes), *((n, c.array) for n, c in columns)]
        data = repr([(name, str(part.dtype), array_digest(part)) for name, part in parts]).encode()
    else:
        array = value.__array__()
        held = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        data = f"{array.dtype} {array.shape}".encode() + held
    return hashlib.sha256(data).hexdigest()


def identical(old: Any, new: Any) -> bool:
    """Whether two collections hold the very same objects, in the same order."""
    if len(old) != len(new) or len(old) < _MANY:
        return len(old) == len(new) and all(map(operator.is_, old, new))
    return _addresses(tuple(old)) == _addresses(tuple(new))


def _addresses(items: tuple[Any, ...]) -> bytes:
    import ctypes  # slow to import, and five times as quick as `is` on each item

    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


class References:
    """What some containers and instances hold, to tell later whether any of it was changed.

    The garbage collector lists it in C, some fifty times as quickly as Python takes them apart.
    """

    def __init__(self, holders: list[Any]) -> None:
        instances = [item for item in holders if type(item).__dictoffset__]
        self._holders = [*holders, *map(instance_dict, instances)]
        # A dict of strings does not list its keys, and an item may move to the next list along.
        self._dicts = [dict.keys(item) for item in self._holders if issubclass(type(item), dict)]
        sized = (item for item in self._holders if hasattr(native_base(type(item)), "__len__"))
        self._sized = list(sized)
        self._held, self._shape = tuple(gc.get_referents(*self._holders)), self._look()

    def hold(self) -> bool:
        held = gc.get_referents(*self._holders)
        return identical(self._held, held) and self._shape == self._look()

    def _look(self) -> tuple[list[Any], list[int]]:
        return list(chain.from_iterable(self._dicts)), list(map(len, self._sized))
