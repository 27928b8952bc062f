"""Data in memory: what it holds, what has changed in it, and how to change it again.

Whatever can change is a *holder*, and its `contents` are a dict: an object, a container, a
module's globals, a class, a closure's variable, a context variable and a cached getter alike.
"""

import functools
import gc
import inspect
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
from pathlib import Path, PurePath
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any, Literal, NamedTuple
from uuid import UUID
from weakref import ProxyTypes, ref

import msgspec

from sandbox._errors import CassetteMiss
from sandbox._inspect.attributes import (
    References,
    array_digest,
    attributes_of,
    by_class,
    closure_of,
    identical,
    instance_dict,
    members_of,
    set_attribute,
)
from sandbox._inspect.project import is_client, is_projects, is_projects_function
from sandbox._watch.code import wrapped_in
from sandbox._watch.installed import is_data, public_attributes

Contents = dict[Any, Any]
Form = Literal["scalar", "dict", "items", "object", "box", "code", "namespace", "opaque"]

SCALARS = (NoneType, str, bytes, Number, Decimal, Enum, UUID, date, time, timedelta)
PLAIN = {str, int, float, bool, bytes, NoneType}
ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "absent"})()
ITEMS, VALUE, VARS = "[]", "()", "__dict__"  # the keys of contents that have none of their own
SPREADS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
CACHED: Any = type(functools.cache(len))

_COLLECTIONS = (list, deque, set, bytearray, tuple, frozenset)
_COMPARED = {str, bytes, int, float, Decimal, UUID, date, timedelta}  # with no code of the user's
_RECORDS = ("__dataclass_fields__", "__pydantic_fields__", "__attrs_attrs__", "__struct_fields__")
# An array, a mock, Jinja's template and environment, and a graph of LangGraph's.
_BOXES = ("__array__", "assert_called", "render_async", "get_or_select_template", "attach_node")
_VIEWS: tuple[type, ...] = (MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))
_BOUND = (BuiltinMethodType, MethodWrapperType)
_MAX_ITEMS = 32  # in a tuple that counts as one scalar
_TRIES = 50
_BATCH = 256  # holders that are all gone over when one changes
# An edit is named by a dotted path. One of these follows, unless the value was simply set.
_EXTENDED, _REFILLED, _REMOVED = " extended", " refilled", " removed"


class Items(list[Any]):
    """A copy of the items of a list or a set."""


class Ambient(NamedTuple):
    """A holder that is no object, such as the working folder."""

    get: Callable[[], Any]
    set: Callable[[Any], object] = id


def form_of(value: Any) -> Form:
    """What is installed and is no data, such as a client, a lock or an iterator, is opaque."""
    if (form := _form(kind := type(value))) != "opaque":
        return form
    if kind in _BOUND:  # such as `prices.get`
        return "opaque" if form_of(value.__self__) in ("opaque", "namespace") else "box"
    return "object" if is_projects(kind) or is_data(value) else form


@by_class
def _form(kind: type) -> Form:
    is_named = kind.__name__ in ("ObjectId", "attrgetter", "itemgetter")
    if is_named or issubclass(kind, (*SCALARS, PurePath, re.Pattern, range, tzinfo)):
        return "scalar"
    is_box = kind in (CellType, ContextVar, Ambient, random.Random, ref, *_VIEWS) or is_proxy(kind)
    if is_box or any(hasattr(kind, name) for name in _BOXES):
        return "box"
    if issubclass(kind, (dict, *_COLLECTIONS)):
        return "dict" if issubclass(kind, dict) else "items"
    if issubclass(kind, (FunctionType, MethodType, functools.partial, CACHED)):
        return "code"
    if issubclass(kind, type | ModuleType):
        return "namespace"
    package = str(kind.__module__).partition(".")[0]
    if package == "sandbox":
        is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
        return "object" if is_frozen else "opaque"
    if is_client(kind) or package in ("os", "weakref", "_weakrefset"):
        return "opaque"
    is_value = type(kind.__eq__) is FunctionType and not hasattr(kind, "__getattr__")
    is_holder = issubclass(kind, (abc.Collection, threading.local, string.Template))
    is_record = kind.__name__ == "SimpleNamespace" or any(hasattr(kind, n) for n in _RECORDS)
    if not is_record and _is_native_value(kind):
        return "box"
    return "object" if is_value or is_holder or is_record else "opaque"


def is_proxy(kind: type) -> bool:
    """Whether it stands for another object, as Flask's `g` and `current_user` do."""
    is_werkzeugs = kind.__name__ == "LocalProxy" and kind.__module__ == "werkzeug.local"
    return is_werkzeugs or kind in ProxyTypes


def _is_native_value(kind: type) -> bool:
    """Such as a protobuf message, whose text shows it all. A hash table's text has no set order."""
    compares = type(kind.__eq__) is WrapperDescriptorType and kind.__eq__ is not object.__eq__
    is_ordered = issubclass(kind, abc.Sequence | abc.MutableMapping) or not hasattr(kind, "__len__")
    return compares and is_ordered and kind.__module__ != "builtins"


def is_scalar(value: Any, depth: int = 3) -> bool:
    if type(value) in (tuple, frozenset):
        is_small = depth > 0 and len(value) <= _MAX_ITEMS
        return is_small and all(is_scalar(item, depth - 1) for item in value)
    return _form(type(value)) == "scalar"


def contents(holder: Any) -> Contents:
    """A shallow copy."""
    kind = type(holder)
    if kind is dict or kind is list:
        return dict(holder) if kind is dict else {ITEMS: Items(holder)}
    for _ in range(_TRIES):
        with suppress(RuntimeError, KeyError):  # another thread has changed it meanwhile
            return _copied(holder, kind)
    return _copied(holder, kind)


def _copied(holder: Any, kind: type) -> Contents:
    if holder is os.environ:
        return {os.fsdecode(k): os.fsdecode(v) for k, v in vars(holder)["_data"].items()}
    match form_of(holder):
        case "box" if hasattr(kind, "assert_called"):
            return dict(_answers(holder, "mock"))
        case "box" if hasattr(kind, "get_or_select_template"):
            own = {name: fn for name, fn in holder.filters.items() if is_projects_function(fn)}
            return own | {VARS: holder.globals, VALUE: getattr(holder.loader, "mapping", None)}
        case "box" if hasattr(kind, "attach_node"):
            return {part: getattr(holder.builder, part) for part in ("nodes", "edges", "branches")}
        case "box" if hasattr(kind, "render_async"):
            return {VALUE: _unboxed(holder), "environment": getattr(holder, "environment", None)}
        case "box" if issubclass(kind, abc.MutableMapping):
            return {str(key): value for key, value in holder.items()}
        case form if form == "box" or kind is CACHED:
            return {} if (value := _unboxed(holder)) is ABSENT else {VALUE: value}
        case "namespace":
            return dict(vars(holder))
        case "code":
            return _code_contents(holder)
        case "dict":
            found = dict((OrderedDict if issubclass(kind, OrderedDict) else dict).items(holder))
        case "items" if hasattr(kind, "_fields"):
            found = dict(zip(holder._fields, tuple.__iter__(holder), strict=False))
        case "items":
            base: Any = next(base for base in _COLLECTIONS if issubclass(kind, base))
            found = {ITEMS: Items(base.__iter__(holder))}
        case "object" if _form(kind) == "opaque" and not is_projects(kind):
            return public_attributes(holder)
        case _:
            return attributes_of(holder)
    own = instance_dict(holder)
    return found | {VARS: own} if own and own is not holder else found


def _unboxed(box: Any) -> Any:
    kind = type(box)
    if kind is CACHED:  # asking a full cache runs nothing
        held = box.cache_info()
        return ABSENT if not held.currsize else box() if is_getter(box) else held.misses
    if kind is random.Random:
        return marshal.dumps(box.getstate(), 2)
    if kind in (*_VIEWS, ref):
        return box() if kind is ref else gc.get_referents(box)[0]
    if kind in _BOUND:
        return box.__self__
    with suppress(Exception):  # it is empty
        if kind in ProxyTypes:
            return box.__repr__.__self__
        if is_proxy(kind):  # the project's own getter may connect, so it is read and not run
            find = object.__getattribute__(box, "_LocalProxy__wrapped")
            return find if is_projects_function(find) else box._get_current_object()
        if hasattr(kind, "render_async"):
            code = box.root_render_func.__code__
            texts = sorted({repr(each) for each in code.co_consts if type(each) in PLAIN})
            return Path(box.filename).read_text("utf-8") if box.name else " ".join(texts)
        if hasattr(kind, "__array__"):
            return array_digest(box)
        if kind in (CellType, ContextVar, Ambient):
            return box.cell_contents if kind is CellType else box.get()
        return re.sub(r" at 0x\w+", "", str(box))
    return None if kind is ContextVar else ABSENT


def _answers(mock: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What a test has told a mock to give."""
    own = instance_dict(mock)
    given = {k: v for k, v in own.items() if k[0] != "_" and k != "method_calls"}
    given |= {k: v for k, v in own["_mock_children"].items() if k[0] != "_" or k.endswith("er__")}
    for key, value in sorted({**given, VALUE: own["_mock_return_value"]}.items()):
        if type(value).__module__ != "unittest.mock":
            yield f"{name}.{key}", value
        elif instance_dict(value).get("_mock_new_parent") is mock:
            yield from _answers(value, f"{name}.{key}")


def _code_contents(fn: Any) -> Contents:
    if type(fn) is MethodType:
        return {"__self__": fn.__self__, "__func__": fn.__func__}
    if type(fn) is not FunctionType:
        return {"func": fn.func, "args": fn.args, "keywords": fn.keywords}
    if not is_projects_function(fn):
        return dict(enumerate(wrapped_in(fn)))
    defaults = {"__defaults__": fn.__defaults__, "__kwdefaults__": fn.__kwdefaults__}
    return closure_of(fn) | defaults | {k: v for k, v in vars(fn).items() if k[:2] != "__"}


def is_getter(cached: Any) -> bool:
    code = getattr(cached.__wrapped__, "__code__", None)
    return bool(code and not (code.co_argcount + code.co_kwonlyargcount or code.co_flags & SPREADS))


@by_class
def cached_names(kind: type) -> frozenset[str]:
    members = members_of(kind.__mro__)
    return frozenset(name for name, value in members if type(value) is functools.cached_property)


def getter(holder: Any, key: Any) -> Callable[[], Any]:
    """Gives what the holder has there at any time, and is written in C where that can be."""
    kind = type(holder)
    if issubclass(kind, dict):
        return functools.partial(dict.get, holder, key, ABSENT)
    if issubclass(kind, type):
        return functools.partial(vars(holder).get, key, ABSENT)
    if holder is os.environ:
        return functools.partial(holder.get, key, ABSENT)
    if kind is CellType and contents(holder):
        return functools.partial(getattr, holder, "cell_contents")
    is_own = key in instance_dict(holder) or (kind is FunctionType and key != VALUE)
    if is_own and not issubclass(kind, threading.local):
        return functools.partial(dict.get, instance_dict(holder), key, ABSENT)
    return lambda: contents(holder).get(key, ABSENT)


def put(holder: Any, key: Any, value: Any) -> None:
    """Set or remove one of its contents, as far as it can be changed."""
    kind, form = type(holder), form_of(holder)
    if form == "dict" or holder is os.environ:
        holder.pop(key, None) if value is ABSENT else holder.__setitem__(key, value)
    elif form == "items":
        holder.clear()
        (holder.update if issubclass(kind, set) else holder.extend)(value)
    elif kind is CACHED:
        holder.cache_clear()
    elif kind is random.Random:
        holder.setstate(marshal.loads(value))
    elif kind in (ContextVar, Ambient):
        holder.set(value)
    elif kind is CellType:
        holder.cell_contents = value
        if value is ABSENT:
            del holder.cell_contents
    elif form == "box":
        return
    elif value is ABSENT:
        delattr(holder, key)
    elif form == "namespace":
        type.__setattr__(holder, key, value)
    elif hasattr(kind, "__pydantic_fields__") and key not in instance_dict(holder):
        setattr(holder, key, value)  # an extra or private field
    else:
        set_attribute(holder, key, value)


def refill(holder: Any, new: Contents) -> None:
    now = contents(holder)
    kept = [key for key in now if key in new]
    if form_of(holder) == "dict" and kept != list(new)[: len(kept)]:
        holder.clear()  # to have the keys in their order
        now = {}
    for key in differing_keys(now, new):
        if key != VARS:  # which is a holder of its own
            put(holder, key, new.get(key, ABSENT))


def same(old: Any, new: Any) -> bool:
    kind = type(old)
    if old is new or kind is not type(new):
        return old is new
    return all_same(old, new) if kind is Items else kind in _COMPARED and bool(old == new)


def all_same(old: Any, new: Any) -> bool:
    return identical(old, new) or (len(old) == len(new) and all(map(same, old, new)))


def alike(old: Contents, new: Contents) -> bool:
    return all_same(old, new) and all_same(old.values(), new.values())


def differing_keys(old: Contents, new: Contents) -> list[Any]:
    others = (key for key, value in new.items() if old.get(key, ABSENT) is not value)
    gone = [] if old.keys() <= new.keys() else [key for key in old if key not in new]
    return gone + [key for key in others if not same(old.get(key, ABSENT), new[key])]


class Held(msgspec.Struct, eq=False):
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
    old: Contents

    def data_keys(self) -> list[Any]:
        """Those whose data changed, or all that moved. Opening a connection changes no data."""
        old, new = self.old, self.held.contents
        if not (keys := differing_keys(old, new)):
            return [key for key, other in zip(old, new, strict=True) if key != other]
        return [
            key
            for key in keys
            if key not in cached_names(type(self.held.value))
            and {form_of(v) for v in (old.get(key), new.get(key)) if v is not None} != {"opaque"}
        ]


class _Batch:
    def __init__(self, held: list[Held]) -> None:
        self.held = held
        self.others = [each for each in held if not _is_transparent(type(each.value))]
        self.references = References([h.value for h in held if _is_transparent(type(h.value))])


@by_class
def _is_transparent(kind: type) -> bool:
    """Whether the garbage collector lists all that it holds."""
    is_plain = kind in (dict, list, tuple, set, frozenset, deque, CellType)
    is_object = _form(kind) in ("object", "opaque") and kind is not type(os.environ)
    return is_plain or (is_object and not issubclass(kind, threading.local))


class Snapshot:
    """The holders that a value leads to. `skip` says what to stay out of.

    `update` tells each of the `listeners` what has changed, by the holder's id.
    """

    def __init__(self, root: Any, skip: Callable[[Any], bool], *, deep: bool = True) -> None:
        self._skip, self.deep = skip, deep
        self.held: dict[int, Held] = {}
        self.code: dict[object, Any] = {}  # the functions, classes and modules that it met
        self.listeners: dict[object, dict[int, Change]] = {}
        self.version = 0
        self._batches: list[_Batch] = []
        self._epoch: object = None
        self._add([(root, None, None)])

    def update(self, epoch: object = None) -> "Snapshot":
        """It looks only once in an epoch, and takes apart again only what has changed."""
        if epoch is not None and epoch is self._epoch:
            return self
        self._epoch, changes = epoch, {}
        for at, batch in enumerate(self._batches):
            suspects = batch.others if batch.references.hold() else batch.held
            for held in suspects:
                if not alike(held.contents, now := contents(held.value)):
                    changes[id(held.value)], held.contents = Change(held, held.contents), now
            if suspects is batch.held:
                self._batches[at] = _Batch(batch.held)
        if changes:
            self.version += 1
            for heard in self.listeners.values():
                heard.update({at: each for at, each in changes.items() if at not in heard})
            self._add([child for held, _ in changes.values() for child in self._children(held)])
        return self

    def quick_check(self) -> Callable[[], bool] | None:
        """Tells whether all is as it is now, where that takes next to no time."""
        first, *rest = self._batches
        return None if rest or first.others else first.references.hold

    def _add(self, pending: list[tuple[Any, Held | None, object]]) -> None:
        new = []
        for value, parent, key in pending:
            if id(value) in self.held:
                continue
            is_skipped = parent and self._skip(value)
            if is_skipped:
                self.code.setdefault((id(type(value)),), value)
            elif type(value) is not dict and type(value) is not list:
                self.code |= {k: v for k, v in code_among([value]).items() if k not in self.code}
                is_skipped = parent and not is_holder(value)
            if not is_skipped:
                new.append(held := Held(value, contents(value), parent, key))
                self.held[id(value)] = held
                pending += self._children(held)
        if new and self._batches and len(self._batches[-1].held) < _BATCH:
            new[:0] = self._batches.pop().held
        self._batches += [_Batch(new[at : at + _BATCH]) for at in range(0, len(new), _BATCH)]

    def _children(self, held: Held) -> list[tuple[Any, Held | None, object]]:
        known, pairs = self.held, _pairs(held.contents) if self.deep else ()
        return [(v, held, k) for k, v in pairs if type(v) not in PLAIN and id(v) not in known]


def is_holder(value: object) -> bool:
    """Whether its contents are part of a whole that leads to it."""
    return form_of(value) not in ("scalar", "opaque", "namespace") and type(value) is not CACHED


def _pairs(held: Contents) -> Iterable[tuple[Any, Any]]:
    return enumerate(held[ITEMS]) if type(held.get(ITEMS)) is Items else held.items()


def children_of(value: Any, view: Callable[[Any], Contents] = contents) -> dict[str, Any]:
    """By the names that they have in a path."""
    is_named = form_of(value) in ("dict", "items", "object", "namespace")
    return {str(key): item for key, item in _pairs(view(value) if is_named else {})}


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


# What a call does to its arguments and its context, as a line holds it


def edits_of(changes: Iterable[Change], counts: Callable[[str], bool]) -> dict[str, Any]:
    """The changes under a dict's names, as new values by dotted name, for `redo`."""
    found: dict[str, Any] = {}
    whole: set[str] = set()  # whose edits hold all that is inside them
    outer_first = sorted(changes, key=lambda change: len(change.held.lineage()))
    for path, how, value in (edit for change in outer_first for edit in _edits(change)):
        names = [".".join(map(str, path[: size + 1])) for size in range(len(path))]
        if counts(names[-1]) and whole.isdisjoint(names):
            found[names[-1] + how] = value
            whole.update([] if how == _EXTENDED else names[-1:])
    return found


def _edits(change: Change) -> Iterator[tuple[list[object], str, Any]]:
    (held, old), keys, lineage = change, change.data_keys(), change.held.lineage()
    path, new = [each.key for each in lineage[1:]], held.contents
    if not keys or any(form_of(each.value) in ("box", "code") for each in lineage):
        return
    for depth, (parent, key) in enumerate(zip(lineage, path, strict=False)):
        if ITEMS not in parent.contents and not _is_name(key):
            yield path[:depth], _REFILLED, parent.value
            return
    was = old.get(ITEMS, ())
    if ITEMS not in old and all(map(_is_name, keys)) and differing_keys(old, new):
        yield from (([*path, key], "" if key in new else _REMOVED, new.get(key)) for key in keys)
    elif isinstance(held.value, list | deque) and identical(was, new[ITEMS][: len(was)]):
        yield path, _EXTENDED, new[ITEMS][len(was) :]
    else:
        yield path, _REFILLED, held.value


def redo(edits: Mapping[str, Any], roots: Mapping[str, Any]) -> None:
    for name, value in edits.items():
        steps, how = path_of(name).split("."), name.removeprefix(path_of(name))
        last = steps.pop() if how in ("", _REMOVED) else None
        target: Any = dict(roots)
        for step in steps:
            target = children_of(target).get(step)
        if target is None:  # as when a replay is given no client
            continue
        forms = ["dict", "object"] if last else ["dict", "object", "items"]
        if not (hasattr(target, "extend") if how == _EXTENDED else form_of(target) in forms):
            raise CassetteMiss(
                f"The recorded call changed {path_of(name)}, which this one does not "
                "have. Pass what was passed when recording, or record again."
            )
        if how == _EXTENDED:
            target.extend(value)
        elif how == _REFILLED:
            refill(target, contents(value))
        elif not how or last in contents(target):
            put(target, last, ABSENT if how else value)


def path_of(edit: str) -> str:
    return edit.removesuffix(_EXTENDED).removesuffix(_REFILLED).removesuffix(_REMOVED)


def _is_name(key: object) -> bool:
    return type(key) is str and "." not in key and path_of(key) == key
