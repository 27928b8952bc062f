"""Telling a library's object that is data, such as a search index, from one that is machinery."""

import re
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary

from sandbox._inspect.attributes import attributes_of, by_class, members_of
from sandbox._inspect.project import is_client
from sandbox._inspect.threads import first
from sandbox._redaction.names import test_for

_MOVING = re.compile(r"Logger|Random|Thread|Weak|Context|Client|Pool|^_?local$")
_SAMPLE, _MOST = 8, 256  # of a container's items, and of all that an object leads to

# By id. A verdict stands, so that an object's first use does not change how it is matched.
_data: WeakValueDictionary[int, Any] = WeakValueDictionary()
_machinery: WeakValueDictionary[int, Any] = WeakValueDictionary()


def is_data(value: Any) -> bool:
    """Unless it leads to code, to one object twice, or to what is open, random or remote."""
    if not _may_be_data(type(value)) or id(value) in _machinery:
        return False
    if id(value) not in _data:
        (_data if _is_inert(value) else _machinery)[id(value)] = value
    return id(value) in _data


def public_attributes(value: Any) -> dict[str, Any]:
    """The others are its caches, as is one that stands in front of a descriptor."""
    hidden, own = _descriptors(type(value)), attributes_of(value).items()
    return {name: each for name, each in own if not (name.startswith("_") or name in hidden)}


@by_class
def _may_be_data(kind: type) -> bool:
    is_active = not {"__call__", "__getattr__", "__get__"}.isdisjoint(dir(kind))
    is_ours = str(kind.__module__).partition(".")[0] == "sandbox"
    has_room = kind.__dictoffset__ and kind.__weakrefoffset__
    return bool(has_room) and not (is_active or is_ours or _moves(kind))


@by_class
def _moves(kind: type) -> bool:
    return is_client(kind) or any(_MOVING.search(cls.__name__) for cls in kind.__mro__)


@by_class
def _descriptors(kind: type) -> set[str]:
    return {name for name, member in members_of(kind.__mro__) if hasattr(type(member), "__get__")}


def _is_inert(root: Any) -> bool:
    pending, objects = [root], set[int]()
    for value in pending:  # which grows
        if issubclass(kind := type(value), (type, Enum)):
            continue
        if _moves(kind) or callable(value) or id(value) in objects:
            return False
        if own := attributes_of(value):
            objects.add(id(value))
        if any(_tells_where(name, each) for name, each in own.items()):
            return False
        items = dict.values(value) if issubclass(kind, dict) else value if kind is list else ()
        pending += [*own.values(), *first(items, _SAMPLE)][: _MOST - len(pending)]
    return bool(public_attributes(root))


def _tells_where(name: str, value: Any) -> bool:
    return type(value) in (str, bytes) and (bool(test_for(name)) or "://" in str(value[:16]))
