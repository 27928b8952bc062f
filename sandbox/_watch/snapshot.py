"""What a call does in place to data: seeing it, doing it again, and taking it back.

Whatever can change is a *holder*, and its `contents` are a dict: an object, a container, a
module's globals, a class, a closure's variable, a context variable and a cached getter alike.
"""

import functools
import marshal
import os
import random
import re
import string
import threading
from collections import OrderedDict, abc, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import CellType, FunctionType, MappingProxyType, MethodType, ModuleType, NoneType
from typing import Any, Literal, NamedTuple
from uuid import UUID

from sandbox._errors import CassetteMiss
from sandbox._inspect.attributes import (
    References,
    attributes_of,
    by_class,
    closure_of,
    identical,
    instance_dict,
    set_attribute,
)
from sandbox._inspect.project import in_project, is_client, is_projects
from sandbox._watch.code import wrapped_in

Contents = dict[Any, Any]
Form = Literal["scalar", "dict", "items", "object", "box", "code", "namespace", "opaque"]

SCALARS = (NoneType, str, bytes, Number, Decimal, Enum, UUID, date, time, timedelta)
PLAIN = {str, int, float, bool, bytes, NoneType}
ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "absent"})()
ITEMS, VALUE, VARS = "[]", "()", "__dict__"  # the keys of contents that have none of their own
ENVIRON: Any = vars(os.environ)["_data"]
CACHED: Any = type(functools.cache(len))

_COLLECTIONS = (list, deque, set, bytearray, tuple, frozenset)
_COMPARED = {str, bytes, int, float, Decimal, UUID, date, timedelta}  # with no code of the user's
_RECORDS = ("__dataclass_fields__", "__pydantic_fields__", "__attrs_attrs__")
_BATCH = 256  # holders that are all gone over when one changes
# An edit is named by a dotted path. One of these follows, unless the value was simply set.
_EXTENDED, _REFILLED, _REMOVED = " extended", " refilled", " removed"


class Items(list[Any]):
    """A copy of the items of a list or a set."""


class Ambient(NamedTuple):
    """A holder that is no object, such as the working folder."""

    get: Callable[[], Any]
    put: Callable[[Any], object] = id


def form_of(value: object) -> Form:
    """What is installed and is no data, such as a client, a lock or an iterator, is opaque."""
    form = _form(type(value))
    return "object" if form == "opaque" and is_projects(type(value)) else form


@by_class
def _form(kind: type) -> Form:
    if issubclass(kind, (*SCALARS, PurePath, re.Pattern, range, tzinfo)):
        return "scalar"
    if kind.__name__ == "ObjectId":
        return "scalar"
    if kind in (CellType, ContextVar, Ambient, random.Random) or hasattr(kind, "__array__"):
        return "box"
    if issubclass(kind, (dict, MappingProxyType, *_COLLECTIONS)):
        return "items" if issubclass(kind, _COLLECTIONS) else "dict"
    if issubclass(kind, (FunctionType, MethodType, functools.partial, CACHED)):
        return "code"
    if issubclass(kind, type | ModuleType):
        return "namespace"
    if is_client(kind) or kind.__module__.partition(".")[0] in (
        "os",
        "weakref",
        "_weakrefset",
        "sandbox",
    ):
        return "opaque"
    is_value = type(kind.__eq__) is FunctionType and not hasattr(kind, "__getattr__")
    is_holder = issubclass(kind, (abc.Collection, threading.local, string.Template))
    is_record = kind.__name__ == "SimpleNamespace" or any(hasattr(kind, n) for n in _RECORDS)
    return "object" if is_value or is_holder or is_record else "opaque"


def contents(holder: Any) -> Contents:
    """A shallow copy."""
    kind = type(holder)
    if kind is dict or kind is list:
        return holder.copy() if kind is dict else {ITEMS: Items(holder)}
    if (form := form_of(holder)) == "box" or kind is CACHED:
        return {} if (value := _boxed(holder)) is ABSENT else {VALUE: value}
    if form == "namespace" or kind is MappingProxyType:
        return dict(vars(holder) if form == "namespace" else holder)
    if form == "code":
        return _code_contents(holder)
    if form == "dict":
        found = dict((OrderedDict if issubclass(kind, OrderedDict) else dict).items(holder))
    elif form != "items":
        return attributes_of(holder)
    elif hasattr(kind, "_fields"):
        found = dict(zip(holder._fields, tuple.__iter__(holder), strict=False))
    else:
        base: Any = next(base for base in _COLLECTIONS if issubclass(kind, base))
        found = {ITEMS: Items(base.__iter__(holder))}
    own = instance_dict(holder)
    return found | {VARS: own} if own and own is not holder else found


def _boxed(box: Any) -> Any:
    kind = type(box)
    if kind is CACHED:  # asking a full cache runs nothing
        return box() if is_getter(box) and box.cache_info().currsize else ABSENT
    if kind is random.Random:
        return marshal.dumps(box.getstate(), 2)
    if hasattr(kind, "to_json"):  # pandas
        return box.to_json(orient="split", double_precision=15, default_handler=str)
    if hasattr(kind, "tolist"):  # numpy
        return repr(box.tolist())
    with suppress(ValueError, LookupError, AttributeError):
        return box.cell_contents if kind is CellType else box.get()
    return None if kind is ContextVar else ABSENT


def _code_contents(fn: Any) -> Contents:
    if type(fn) is MethodType:
        return {"__self__": fn.__self__, "__func__": fn.__func__}
    if type(fn) is not FunctionType:
        return {"func": fn.func, "args": fn.args, "keywords": fn.keywords}
    if not in_project(fn.__code__.co_filename):
        return dict(enumerate(wrapped_in(fn)))
    defaults = {"__defaults__": fn.__defaults__, "__kwdefaults__": fn.__kwdefaults__}
    return closure_of(fn) | defaults | {k: v for k, v in vars(fn).items() if k[:2] != "__"}


def is_getter(cached: Any) -> bool:
    code = getattr(cached.__wrapped__, "__code__", None)
    return code is not None and not (code.co_argcount or code.co_kwonlyargcount)


def refill(holder: Any, new: Contents) -> None:
    """Give a holder those contents, as far as it can be changed."""
    kind, form, now = type(holder), form_of(holder), contents(holder)
    if alike(now, new):
        return
    if form == "dict" and holder is not ENVIRON and list(now) != list(new):
        now, own = {}, new.get(VARS, ABSENT)
        holder.clear()  # to have the keys in their order
        now |= {} if own is ABSENT else {VARS: own}
    for key in differing_keys(now, new):
        value = new.get(key, ABSENT)
        if holder is ENVIRON:
            name = os.fsdecode(key)
            os.environ.pop(name) if value is ABSENT else os.environ.update(
                {name: os.fsdecode(value)}
            )
        elif form == "dict":
            holder[key] = value
        elif form == "items" and key == ITEMS:
            holder.clear()
            (holder.update if issubclass(kind, set) else holder.extend)(value)
        elif kind is CACHED or form == "box":
            _put_in_box(holder, value)
        elif value is ABSENT:
            delattr(holder, key)
        elif form == "namespace":
            type.__setattr__(holder, key, value)
        elif hasattr(kind, "__pydantic_fields__") and key not in instance_dict(holder):
            setattr(holder, key, value)  # an extra or private field
        else:
            set_attribute(holder, key, value)


def _put_in_box(box: Any, value: Any) -> None:
    if type(box) is CACHED:
        box.cache_clear()
    elif type(box) is CellType:
        box.cell_contents = value
        if value is ABSENT:
            del box.cell_contents
    elif type(box) is random.Random:
        box.setstate(marshal.loads(value))
    elif type(box) in (ContextVar, Ambient):
        (box.set if type(box) is ContextVar else box.put)(value)


def same(old: Any, new: Any) -> bool:
    kind = type(old)
    if old is new or kind is not type(new):
        return old is new
    if kind is Items:
        return identical(old, new) or (len(old) == len(new) and all(map(same, old, new)))
    return kind in _COMPARED and bool(old == new)


def alike(old: Contents, new: Contents) -> bool:
    if len(old) != len(new) or not (identical(old, new) or all(map(same, old, new))):
        return False
    return identical(old.values(), new.values()) or all(map(same, old.values(), new.values()))


def differing_keys(old: Contents, new: Contents) -> list[Any]:
    return [
        key
        for key, value in (old | new).items()
        if key not in new
        or (old.get(key, ABSENT) is not value and not same(old.get(key, ABSENT), value))
    ]


def carried(now: Contents, start: Contents, end: Contents) -> Contents:
    """`now` with the change from `start` to `end`, wherever nothing else has changed it."""
    if alike(now, start):
        return end
    merged = {key: _carried(*(c.get(key, ABSENT) for c in (now, start, end))) for key in end | now}
    return {key: value for key, value in merged.items() if value is not ABSENT}


def _carried(now: Any, start: Any, end: Any) -> Any:
    if same(now, start):
        return end
    if type(now) is type(start) is type(end) is Items:
        gone, kept = set(map(id, start)) - set(map(id, end)), set(map(id, now))
        if identical(start, end[: len(start)]):
            return Items(now + end[len(start) :])
        if identical(start, now[: len(start)]):
            return Items(end + now[len(start) :])
        if gone and gone <= kept and len(start) - len(end) == len(gone):
            return Items(item for item in now if id(item) not in gone)
    return now


class Held(NamedTuple):
    value: Any
    contents: Contents
    parent: "Held | None"
    key: object

    def lineage(self) -> list["Held"]:
        lineage = [self]
        while parent := lineage[-1].parent:
            lineage.append(parent)
        return lineage[::-1]


class Change(NamedTuple):
    held: Held
    new: Contents

    def data_keys(self) -> list[Any]:
        """Those whose data changed, or all that moved. Opening a connection changes no data."""
        old, kind = self.held.contents, type(self.held.value)
        keys = differing_keys(old, self.new)
        return [key for key in keys if _is_data(kind, key, old.get(key), self.new.get(key))] or (
            [] if keys else [key for key, other in zip(old, self.new, strict=True) if key != other]
        )


def _is_data(kind: type, key: object, *sides: object) -> bool:
    if type(key) is str and type(getattr(kind, key, None)) is functools.cached_property:
        return False
    return {form_of(side) for side in sides if side is not None} != {"opaque"}


class _Batch:
    def __init__(self, held: list[Held]) -> None:
        self.held = held
        plain = [each.value for each in held if _is_transparent(each.value)]
        self._others = [each for each in held if not _is_transparent(each.value)]
        self._references = References(plain)

    def changes(self) -> list[Change]:
        suspects = self._others if self._references.hold() else self.held
        found = (Change(each, contents(each.value)) for each in suspects)
        return [change for change in found if not alike(change.held.contents, change.new)]


def _is_transparent(value: object) -> bool:
    kind = type(value)
    if kind in (dict, list, tuple, set, frozenset, deque, CellType):
        return True
    return form_of(value) == "object" and not (
        hasattr(kind, "__pydantic_fields__") or issubclass(kind, threading.local)
    )


class Snapshot:
    """The holders that a value leads to, as they are now. `skip` says what to stay out of."""

    def __init__(self, root: Any, skip: Callable[[Any], bool], *, deep: bool = True) -> None:
        self.root, self._skip, self._deep = root, skip, deep
        self.ids: set[int] = set()
        self.code: dict[object, Any] = {}  # the functions, classes and modules that it met
        self._batches: list[_Batch] = []
        self._add([(root, None, None)])

    def changes(self) -> list[Change]:
        return [change for batch in self._batches for change in batch.changes()]

    def after(self, changes: list[Change]) -> "Snapshot":
        """A snapshot of the present, which costs only as much as has changed."""
        later = object.__new__(Snapshot)
        vars(later).update(vars(self), ids=set(self.ids), code=dict(self.code), _batches=[])
        fresh = {id(held): held._replace(contents=new) for held, new in changes}
        for batch in self._batches:
            renewed = not fresh.keys().isdisjoint(map(id, batch.held))
            held = [fresh.get(id(each), each) for each in batch.held] if renewed else None
            later._batches.append(_Batch(held) if held else batch)
        later._add([child for held in fresh.values() for child in later._children(held)])
        return later

    def holders(self) -> Iterator[Held]:
        return (held for batch in self._batches for held in batch.held)

    def edits(self, counts: Callable[[tuple[str, ...]], bool]) -> dict[str, Any]:
        """What has changed under a dict's names, as new values by dotted name, for `redo`."""
        found: dict[str, Any] = {}
        whole: set[tuple[str, ...]] = set()  # whose edits hold all that is inside them
        for path, how, value in (edit for change in self.changes() for edit in _edits(change)):
            steps = tuple(map(str, path))
            if counts(steps) and whole.isdisjoint(steps[: n + 1] for n in range(len(steps))):
                found[".".join(steps) + how] = value
                whole.update([] if how == _EXTENDED else [steps])
        return found

    def _add(self, pending: list[tuple[Any, Held | None, object]]) -> None:
        new = []
        for value, parent, key in pending:
            if id(value) in self.ids or (parent and self._stops_at(value)):
                continue
            self.ids.add(id(value))
            new.append(held := Held(value, contents(value), parent, key))
            pending += self._children(held)
            if type(value) is not dict and type(value) is not list:
                self._meet(value)
        if new and self._batches and len(self._batches[-1].held) < _BATCH:
            new[:0] = self._batches.pop().held
        self._batches += [_Batch(new[at : at + _BATCH]) for at in range(0, len(new), _BATCH)]

    def _children(self, held: Held) -> list[tuple[Any, Held | None, object]]:
        items = held.contents.get(ITEMS)
        pairs = enumerate(items) if type(items) is Items else held.contents.items()
        found: list[Any] = [(v, held, k) for k, v in pairs if self._deep and type(v) not in PLAIN]
        return [child for child in found if id(child[0]) not in self.ids]

    def _stops_at(self, value: object) -> bool:
        stops = form_of(value) in ("scalar", "opaque", "namespace") or self._skip(value)
        if stops:
            self._meet(value)
        return stops

    def _meet(self, value: Any) -> None:
        met = {(id(type(value)),): value} if self._skip(value) else code_among([value])
        self.code.update((key, each) for key, each in met.items() if key not in self.code)


def code_among(values: Iterable[Any]) -> dict[object, Any]:
    """Their functions, classes and modules, and one instance of each of the project's classes."""
    found: dict[object, Any] = {}
    for value in values:
        if type(value) is FunctionType:
            found.setdefault((id(value.__code__), id(value.__globals__)), value)
        elif (form := form_of(value)) == "namespace" or type(value) is CACHED:
            found[id(value)] = value
        elif form == "opaque":
            found |= {id(fn): fn for fn in wrapped_in(value)}
        elif is_projects(type(value)):
            found.setdefault((id(type(value)),), value)
    return found


def redo(edits: Mapping[str, Any], roots: Mapping[str, Any]) -> None:
    """Make `edits` in place."""
    for name, value in edits.items():
        how = next((how for how in (_EXTENDED, _REFILLED, _REMOVED) if name.endswith(how)), "")
        steps = name.removesuffix(how).split(".")
        last = steps.pop() if how in ("", _REMOVED) else None
        target: Any = dict(roots)
        for step in steps:
            target = children_of(target).get(step)
        if target is None:  # as when a replay is given no client
            continue
        new = contents(target) if form_of(target) in ("dict", "items", "object") else None
        if new is None or (ITEMS in new if last else how == _EXTENDED and ITEMS not in new):
            raise CassetteMiss(
                f"The recorded call changed {name.removesuffix(how)}, which this one does not "
                "have. Pass what was passed when recording, or record again."
            )
        if last is None:
            new = {ITEMS: Items(new[ITEMS] + value)} if how == _EXTENDED else contents(value)
        elif how == _REMOVED:
            new.pop(last, None)
        else:
            new[last] = value
        refill(target, new)


def children_of(value: Any, view: Callable[[Any], Contents] = contents) -> dict[str, Any]:
    """By the names that they have in a path."""
    found = view(value) if form_of(value) in ("dict", "items", "object") else {}
    pairs = enumerate(found[ITEMS]) if type(found.get(ITEMS)) is Items else found.items()
    return {str(key): item for key, item in pairs}


def path_of(edit: str) -> str:
    return edit.removesuffix(_EXTENDED).removesuffix(_REFILLED).removesuffix(_REMOVED)


def _edits(change: Change) -> Iterator[tuple[list[object], str, Any]]:
    (held, new), keys = change, change.data_keys()
    lineage = held.lineage()
    path = [each.key for each in lineage[1:]]
    if not keys or any(form_of(each.value) in ("box", "code") for each in lineage):
        return
    for depth, (parent, key) in enumerate(zip(lineage, path, strict=False)):
        if ITEMS not in parent.contents and not _is_name(key):
            yield path[:depth], _REFILLED, parent.value
            return
    old = held.contents.get(ITEMS)
    if old is None and all(map(_is_name, keys)) and differing_keys(held.contents, new):
        for key in keys:
            yield [*path, key], "" if key in new else _REMOVED, new.get(key)
    elif (
        isinstance(held.value, list | deque)
        and old is not None
        and identical(old, new[ITEMS][: len(old)])
    ):
        yield path, _EXTENDED, new[ITEMS][len(old) :]
    else:
        yield path, _REFILLED, held.value


def _is_name(key: object) -> bool:
    return type(key) is str and "." not in key and path_of(key) == key


class Ledger:
    """What real calls did to holders, to see those as if the calls had not happened."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[Any, Contents, Contents]] = {}  # a holder, as found and left

    def note(self, holder: Any, old: Contents, new: Contents) -> None:
        self.entries[id(holder)] = holder, self.undone(holder, old), new

    def undone(self, holder: Any, now: Contents) -> Contents:
        entry = self.entries.get(id(holder))
        return carried(now, entry[2], entry[1]) if entry else now

    def undone_at(self, holder: Any, key: object, now: Any) -> Any:
        if not (entry := self.entries.get(id(holder))):
            return now
        return _carried(now, entry[2].get(key, ABSENT), entry[1].get(key, ABSENT))


class View(NamedTuple):
    """Holders less what some runs' calls did to them, the latest run first."""

    ledgers: tuple[Ledger, ...] = ()

    def contents(self, holder: Any) -> Contents:
        found = contents(holder)
        for ledger in self.ledgers:
            found = ledger.undone(holder, found)
        return found

    def get(self, holder: Any, key: object) -> Any:
        value = getter(holder, key)()
        for ledger in self.ledgers:
            value = ledger.undone_at(holder, key, value)
        return value


def getter(holder: Any, key: object) -> Callable[[], Any]:
    """Gives what the holder has there at any time, and is written in C where that can be."""
    kind = type(holder)
    if issubclass(kind, dict):
        return functools.partial(dict.get, holder, key, ABSENT)
    if issubclass(kind, type):
        return functools.partial(vars(holder).get, key, ABSENT)
    if kind is CellType and _boxed(holder) is not ABSENT:
        return functools.partial(getattr, holder, "cell_contents")
    if (form_of(holder) == "code" and key != VALUE) or (
        _is_transparent(holder) and key in instance_dict(holder)
    ):
        return functools.partial(dict.get, instance_dict(holder), key, ABSENT)
    return lambda: contents(holder).get(key, ABSENT)
