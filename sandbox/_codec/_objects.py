"""Read an object's attributes, and set them on a blank one, without running its class's code."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from sandbox._codec._tag import ClassChanged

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


def native_base(cls: Any) -> Any:
    """The class written in C that allocates instances of this one."""
    while type(vars(cls).get("__new__")) is not BuiltinFunctionType and cls.__base__:
        cls = cls.__base__
    return cls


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
