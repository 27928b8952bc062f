"""What a call does in place to plain data: seeing it, doing it again, and taking it back."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

from sandbox._errors import CassetteMiss
from sandbox._inspect.attributes import attributes_of, by_class
from sandbox._inspect.project import is_projects

SCALARS = (NoneType, str, bytes, Number, Decimal, Enum, UUID, date, time, timedelta)

_COLLECTIONS = (list, deque, set, bytearray, tuple, frozenset)
_COMPARED = {str, bytes, int, float, Decimal, UUID, date, timedelta}  # with no code of the user's
_ABSENT: Any = object()
# An edit is named by a dotted path. One of these follows, unless the value was simply set.
_EXTENDED, _REFILLED, _REMOVED = " extended", " refilled", " removed"


class _Held(NamedTuple):
    value: Any
    contents: Any  # a shallow copy: a dict of its items or attributes, or else a list
    holder: "_Held | None"
    step: object

    def lineage(self) -> list["_Held"]:
        lineage = [self]
        while holder := lineage[-1].holder:
            lineage.append(holder)
        return lineage[::-1]


class Snapshot:
    """The data that `roots` lead to, through collections and the project's own objects.

    A client, a lock or whatever else is installed is not looked into, and nor is what `skip` says.
    """

    def __init__(self, roots: Mapping[str, Any], skip: Callable[[Any], bool]) -> None:
        self._held: list[_Held] = []
        pending: list[tuple[Any, _Held | None, object]] = [(v, None, k) for k, v in roots.items()]
        seen: set[int] = set()
        for value, holder, step in pending:
            if not _can_change(type(value)) or id(value) in seen or skip(value):
                continue
            seen.add(id(value))
            self._held.append(held := _Held(value, _contents(value), holder, step))
            items = (
                held.contents.items() if type(held.contents) is dict else enumerate(held.contents)
            )
            pending += [(item, held, key) for key, item in items if _can_change(type(item))]

    def edits(self, counts: Callable[[tuple[str, ...]], bool]) -> dict[str, Any]:
        """What has changed since, as new values by dotted name, for `redo`."""
        found: dict[str, Any] = {}
        whole: set[tuple[str, ...]] = set()  # whose edits hold all that is inside them
        for held in self._held:
            for path, how, value in _differences(held):
                steps = tuple(map(str, path))
                if counts(steps) and whole.isdisjoint(steps[: n + 1] for n in range(len(steps))):
                    found[".".join(steps) + how] = value
                    whole.update([] if how == _EXTENDED else [steps])
        return found

    def restore(self) -> None:
        for held in self._held:
            _refill(held.value, held.contents)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """At the end, put the same data back as it is now."""
        now = [(held.value, _contents(held.value)) for held in self._held]
        try:
            yield
        finally:
            for value, contents in now:
                _refill(value, contents)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Put the data back as it was, for a while."""
        with self.kept():
            self.restore()
            yield


def redo(edits: Mapping[str, Any], roots: Mapping[str, Any]) -> None:
    """Make `edits` in place."""
    for name, value in edits.items():
        how = next((how for how in (_EXTENDED, _REFILLED, _REMOVED) if name.endswith(how)), "")
        steps = name.removesuffix(how).split(".")
        last = steps.pop() if how in ("", _REMOVED) else None
        target: Any = dict(roots)
        for step in steps:
            target = dict(_items(target)).get(step)
        if target is None:  # as when a replay is given no client
            continue
        if not _can_change(type(target)) or (type(_contents(target)) is list and last):
            raise CassetteMiss(
                f"The recorded call changed {name.removesuffix(how)}, which this one does not "
                "have. Pass what was passed when recording, or record again."
            )
        contents = _contents(target)
        if how == _REMOVED:
            contents.pop(last, None)
        elif last is not None:
            contents[last] = value
        else:
            contents = contents + value if how == _EXTENDED else _contents(value)
        _refill(target, contents)


def path_of(edit: str) -> str:
    return edit.removesuffix(_EXTENDED).removesuffix(_REFILLED).removesuffix(_REMOVED)


def _differences(held: _Held) -> Iterator[tuple[list[object], str, Any]]:
    old, new = held.contents, _contents(held.value)
    if type(old) is dict:
        if _identical(old, new) and _identical(old.values(), new.values()):
            return
        keys = [k for k in old | new if _differs(old.get(k, _ABSENT), new.get(k, _ABSENT))]
        keys = [key for key in keys if not _is_cache(held.value, key)]
        if not keys:
            return
    elif _identical(old, new) or (len(old) == len(new) and not any(map(_differs, old, new))):
        return
    lineage = held.lineage()
    path = [part.step for part in lineage]
    for depth, part in enumerate(lineage[1:], 1):
        holder = lineage[depth - 1]
        if type(holder.contents) is dict and not _is_name(part.step):
            yield path[:depth], _REFILLED, holder.value
            return
    if type(old) is dict and all(map(_is_name, keys)):
        for key in keys:
            yield [*path, key], "" if key in new else _REMOVED, new.get(key)
    elif isinstance(held.value, list | deque) and _identical(old, new[: len(old)]):
        yield path, _EXTENDED, new[len(old) :]
    else:
        yield path, _REFILLED, held.value


def _identical(old: Any, new: Any) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _differs(old: Any, new: Any) -> bool:
    """Opening a connection on first use, or closing it, changes no data."""
    if old is new or (type(old) is type(new) and type(old) in _COMPARED and old == new):
        return False
    sides = [side for side in (old, new) if side is not None and side is not _ABSENT]
    data = (_can_change(type(s)) or issubclass(type(s), (*SCALARS, PurePath)) for s in sides)
    return not sides or any(data)


def _is_cache(holder: object, key: object) -> bool:
    member = getattr(type(holder), key, None) if type(key) is str else None
    return isinstance(member, functools.cached_property)


def _is_name(key: object) -> bool:
    return type(key) is str and "." not in key and path_of(key) == key


@by_class
def _can_change(kind: type) -> bool:
    """Whether it is data that can change in place, or may hold some."""
    if issubclass(kind, (dict, SimpleNamespace, *_COLLECTIONS)):
        return True
    return is_projects(kind) and not issubclass(kind, (*SCALARS, type))


def _contents(value: Any) -> Any:
    if issubclass(type(value), dict):
        return dict(dict.items(value))
    base: Any = next((base for base in _COLLECTIONS if issubclass(type(value), base)), None)
    return list(base.__iter__(value)) if base else attributes_of(value)


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    contents = _contents(value) if _can_change(type(value)) else {}
    for key, item in contents.items() if type(contents) is dict else enumerate(contents):
        yield str(key), item


def _refill(value: Any, contents: Any) -> None:
    kind, now = type(value), _contents(value)
    if _identical(now, contents) and (
        type(now) is list or _identical(now.values(), contents.values())
    ):
        return
    if issubclass(kind, (dict, *_COLLECTIONS)):
        value.clear()
        (value.update if issubclass(kind, dict | set) else value.extend)(contents)
        return
    for name in now.keys() - contents.keys():
        delattr(value, name)
    for name, item in contents.items():
        if now.get(name, _ABSENT) is not item:
            setattr(value, name, item)
