"""What a tool can read and change, among the live objects that its source names.

The analysis only narrows. It follows attributes, keys and calls into the project's own code, and
a value that it loses sight of counts whole, with the code that such a value leads to.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import cached_property, partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from sandbox._inspect.attributes import instance_dict, slots
from sandbox._inspect.project import home_of, in_project, is_projects
from sandbox._protocols import IfNamed
from sandbox._watch.code import definitions, wrapped_in
from sandbox._watch.frames import ANY, LOST, Argument, Call, Frame, Path, Place, Slot
from sandbox._watch.snapshot import (
    ABSENT,
    CACHED,
    ENVIRON,
    VALUE,
    Ambient,
    View,
    form_of,
    is_getter,
)
from sandbox._watch.source import literal_of, source_of
from sandbox._watch.uses import ADDERS, How
from sandbox._watch.values import frozen_time, is_scalar

# How much of a value counts: its class; also its keys, as each field counts by itself; all of it.
THERE, FIELDS, WHOLE = range(3)

_CLOCK = Place(("the clock",), Ambient(frozen_time))
_FOLDER = Place(("the working folder",), Ambient(os.getcwd, os.chdir))
_VARIABLES = Place(("os", "environ"), ENVIRON)
_CLOCKS = {"now", "utcnow", "today", "time", "time_ns", "localtime", "gmtime"}
_CHANGERS = {*ADDERS, "pop", "popitem", "popleft", "remove", "clear", "sort", "reverse"}
_MAKERS = {"__init__", "__new__", "__post_init__"}
_LATER = ""  # names the rest of a class that the tool makes, which a later call may use
_MAX_FIELDS, _MAX_DEPTH, _MAX_CALLS = 32, 3, 40
# What a cached getter may use, if we are to run it for its value; and what it may not name.
_PURE = {"builtins", "dataclasses", "decimal", "json", "pathlib", "pydantic", "tomllib", "types"}
_PURE |= {"pydantic_settings", "posixpath", "yaml"}
_IMPURE = {"write", "write_text", "write_bytes", "dump", "mkdir", "touch", "unlink", "rename"}


class Row(NamedTuple):
    """The row that an argument names. It stands for all that is in the row."""

    table: Place
    argument: str


class Read(NamedTuple):
    place: Place
    extent: int
    lax: bool = False  # `None` may stand for a container


class Step(NamedTuple):
    holder: Any
    key: object
    value: Any
    path: Path


class Subject(NamedTuple):
    """A tool. `entry` is its name, if `fn` is a dispatcher that looks it up."""

    fn: object
    entry: str | None = None
    opened: frozenset[Path] = frozenset()  # the dicts in which a key is ignored
    in_world: Callable[[Any], bool] = lambda value: False
    world_slots: frozenset[Slot] = frozenset()
    code_in: Callable[[Any], Iterable[Any]] = lambda value: ()


def reach_of(
    subject: Subject, view: View, contexts: Mapping[str, Any], also: Iterable[Any] = ()
) -> "Reach":
    """Memos are known only at the end, and are no memos if what they hold is changed."""
    reach = Reach(subject, view, contexts, also, set())
    if reach.memos:
        reach = Reach(subject, view, contexts, also, reach.memos)
    if reach.memos and reach.changes_memo:
        reach = Reach(subject, view, contexts, also, None)
    return reach


class Reach:
    """`also` is more code that the call reaches. `memos` is `None` if there are to be none."""

    def __init__(
        self,
        subject: Subject,
        view: View,
        contexts: Mapping[str, Any],
        also: Iterable[Any],
        memos: set[Slot] | None,
    ) -> None:
        self.subject, self.view, self._known_memos = subject, view, memos
        self.contexts = {name: [Place((name,), v, public=True)] for name, v in contexts.items()}
        self.places: dict[Path, Place] = {}
        self.steps: dict[Slot, Step] = {}
        self.reads: dict[Path, Read] = {}
        self.rows: dict[Path, Read] = {}
        self.leading: set[Slot | None] = set()  # the steps that lead to a read
        self.watched: dict[tuple[int, bool], Place] = {}  # what it may change, and whether deeply
        self.assigned: dict[Slot, Place] = {}
        self.stored: set[Slot] = set()  # those, and the ones that it updates
        self.memos: set[Slot] = set()  # a table of them has the key `None`
        self.caches: dict[int, Any] = {}
        self.pure: set[int] = set()  # the cached getters that only read settings
        self.functions: dict[int, FunctionType] = {}
        self.libraries: set[str] = set()
        self.unloaded: set[str] = set()
        self.named: set[str] = set()  # the attributes that the code names
        self.set_by_name: set[str] = set()  # those that it sets on what we have lost sight of
        self.changes_memo = self.stores = False
        self._waiting: dict[str, list[Callable[[], object]]] = defaultdict(list)
        self._met: dict[object, object] = {}
        self._returned: dict[object, list[Place]] = {}
        self._open: dict[object, bool] = {}  # the calls being followed, and whether they recur
        self._calls: dict[int, int] = defaultdict(int)
        self._owners: dict[int, Place] = {}  # by one name each, as objects lead back to themselves
        self._in_getter = False
        tool = Place(("self",), subject.fn, public=True)
        self.read_all(self.call(tool, Call((), self.contexts, is_tool=True)) or ())
        self._meet_all(also)
        while ready := [name for name in self._waiting if self._is_named(name)]:
            for step in [step for name in ready for step in self._waiting.pop(name)]:
                step()
        for holder, key, _, path in list(self.steps.values()) if self.set_by_name else ():
            if key in self.set_by_name and (_is_globals(holder) or form_of(holder) == "namespace"):
                self.watch(Place(path[:-1] or ("",), holder))

    def sources(self) -> list[object]:
        """All that the digest of the tool's code is made from."""
        held: list[Any] = [*(step.holder for step in self.steps.values()), *self._met.values()]
        spaces = [*filter(_is_globals, held), *(f.__globals__ for f in self.functions.values())]
        return [
            *(function.__code__ for function in self.functions.values()),
            *(each for each in held if issubclass(type(each), type)),
            *(space.get("__spec__") for space in spaces),
        ]

    def _is_named(self, name: str) -> bool:
        by_getattr = ANY in self.named and (self.subject.entry or "") in name
        return self.stores if name == _LATER else name in self.named or by_getattr

    # Narrowing

    def step(self, holder: Place, key: Any, path: Path | None = None) -> Place:
        slot, value = (id(holder.value), key), self.view.get(holder.value, key)
        path = holder.path and (*holder.path, str(key)) if path is None else path
        self.steps[slot] = Step(holder.value, key, value, path)
        path = () if slot in self.subject.world_slots else path
        while path and _clashes(self.places.get(path), slot, value):
            path = (f"{path[0]}'", *path[1:])  # another variable of that name
        table = holder.literal[0] if holder.literal else None
        literal = (table.get(key, ABSENT),) if type(table) is dict else ()
        is_memo = slot in (self._known_memos or ()) or (slot[0], None) in self.memos
        value = value.value if type(value) is IfNamed else value
        place = Place(path, value, holder.public, literal, is_memo, holder.in_memo or is_memo, slot)
        self.places[path] = place
        return place

    def global_(self, namespace: dict[str, Any], name: str) -> Place:
        value, file = namespace.get(name, ABSENT), namespace.get("__file__") or ""
        if name.startswith("__") or (value is ABSENT and hasattr(sys.modules["builtins"], name)):
            return LOST
        folder, stem = os.path.split(file.removesuffix(".py"))
        module = os.path.basename(folder) if stem == "__init__" else stem  # noqa: PTH119
        is_own = not module or any(
            f.__globals__ is namespace for f in [*self.functions.values()][:1]
        )
        source = form_of(value) not in ("code", "namespace") and source_of(file, namespace)
        place = self.step(Place((), namespace), name, (name,) if is_own else (module, name))
        return place._replace(literal=literal_of(source, source.tree, name) if source else ())

    def item(self, place: Place, key: Any, *, there: bool = False) -> list[Place]:
        """`there` asks only whether the key is there."""
        table, entry = place.value, self.subject.entry
        if (ended := self._end(place)) is not None:
            return ended
        if table is os.environ:
            self.watch(_VARIABLES)
            return [self.variable(key)] if type(key) is str else []
        if self.is_table(table):
            key = entry if entry and key is ABSENT and callable(table.get(entry)) else key
            if hasattr(type(table), "__missing__"):
                self.watch(place)
            if _is_globals(table) and type(key) is str:
                return [self.global_(table, key)]
            if type(key) is Argument and place.path:
                path = (*place.path[:-1], f"{place.path[-1]}[{key.name}]")
                row = place._replace(path=path, value=Row(place, key.name))
                _note(self.rows, Read(row, THERE if there else WHOLE))
                return [row]
            if key is not ABSENT and type(key) is not Argument and not place.is_memo:
                found = self.step(place, key)
                return [found._replace(value=True) if there and found.value is None else found]
        self.read(place, "passed")
        return []

    def variable(self, name: str) -> Place:
        place = self.step(_VARIABLES, os.environ.encodekey(name), (*_VARIABLES.path, name))
        return place if place.value is ABSENT else place._replace(value=os.fsdecode(place.value))

    def attribute(self, place: Place, name: str, *, every: bool = False) -> list[Place]:
        """`every` is for `super()`, which may mean the method of any base."""
        value, kind, form = place.value, type(place.value), form_of(place.value)
        self.changes_memo |= place.in_memo and name in _CHANGERS
        if (ended := self._end(place)) is not None:
            return ended
        if name == "__class__":
            return [class_of(place)]
        if form == "scalar" or name == "__dict__" or self.subject.in_world(value):
            self.read(place)
            return []
        if issubclass(kind, ModuleType) and _is_projects_module(value):
            if name not in vars(value) and "__getattr__" in vars(value):
                self.read(place)
            return [self.global_(vars(value), name)]
        if issubclass(kind, type) and is_projects(value):
            return self._members(Place((value.__name__,), value), value, name, None, every=every)
        if form in ("opaque", "namespace") or kind is ContextVar:
            return self._installed(place, name)
        own = None
        if form in ("object", "code") or hasattr(kind, "_fields"):
            own = self.step(place, name)
        elif name in instance_dict(value):
            own = self.step(place._replace(value=instance_dict(value)), name)
        if own is None or own.value is ABSENT or is_cached(kind, name):
            return self._members(place, kind, name, own, every=every)
        return [own._replace(literal=_class_literal(kind, name)) if name.isupper() else own]

    def _end(self, place: Place) -> list[Place] | None:
        """What stands for anything that the code takes from a place, if no data leads on."""
        self.leading.add(None if place.is_memo else place.slot)
        if place.value is None or place.value is ABSENT:
            self.read(place, "passed")
            return [LOST._replace(in_memo=place.in_memo)]
        return [place] if type(place.value) is Row else None

    def _members(
        self, place: Place, kind: type, name: str, own: Place | None, *, every: bool
    ) -> list[Place]:
        """What a class gives for a name that its object lacks. `own` is that lack."""
        found: list[Place] = []
        self.leading.add(own and own.slot)
        for cls in kind.__mro__:
            if not is_projects(cls):
                if name in vars(cls):  # a library's method may read anything
                    self._uses_library(cls.__module__)
                    self.read(place)
                    return found
                continue
            path = (*place.path, name) if place.path and own else (cls.__name__, name)
            member = self.step(Place((), cls, place.public and not name.isupper()), name, path)
            self.leading.add(member.slot if member.value is ABSENT else None)
            if member.value is not ABSENT and name not in slots(cls):
                literal = () if member.public else _class_literal(cls, name)
                found += self._bound(member._replace(literal=literal), place, kind)
                if place.value is not kind and place.path != ("self",):
                    self.read(place, "there", lax=True)
                if not every:
                    return found
        if place.value is kind:
            return found or [self.step(place, name)]
        is_view = kind is SimpleNamespace and self.is_injected(place)
        if not found and (own is None or is_view or _has_hook(kind, "__getattr__")):
            self.read(place)
        return found or [own or LOST]

    def _bound(self, member: Place, owner: Place, kind: type) -> list[Place]:
        value, form, cls = member.value, type(member.value), Place((kind.__name__,), kind)
        if form in (staticmethod, classmethod):
            first = cls if form is classmethod else None
            return [member._replace(value=value.__func__, public=False, owner=first)]
        if issubclass(form, property | cached_property):
            getter = Place(member.path, value.func if form is cached_property else value.fget)
            found = self.call(getter, Call(([LOST if owner.value is kind else owner],))) or []
            if form is cached_property and form_of(owner.value) == "object":
                found = [*found, self.step(owner, value.attrname)._replace(is_memo=True)]
            return found
        if not hasattr(form, "__get__"):
            return [member]
        if form_of(value) == "code" or wrapped_in(value):
            return [member._replace(public=False, owner=None if owner.value is kind else owner)]
        self.read_all([owner, member])  # a descriptor of another kind
        return []

    def _installed(self, place: Place, name: str) -> list[Place]:
        """A library's module, class or client. Of a client, only what the code takes counts."""
        value = place.value
        if type(value) is ContextVar:
            box = place._replace(path=place.path if place.public else place.path[-1:], public=True)
            self.places.pop(box.path, None)
            held = self.step(box, VALUE, box.path)
            if name != "get":
                self.assign(held, "set")
            return [Place((), ContextVar.get, owner=held)] if name == "get" else []
        if value is os.environ:
            self.watch(_VARIABLES)
            return []
        if form_of(value) != "namespace":
            self.read(place)
            spaces = [place._replace(value=space) for space in _spaces(value) if name in space]
            found = [self.step(space, name) for space in spaces[:1] if not name.startswith("_")]
            return [each for each in found if type(each.value) is not bool]
        if name in _CLOCKS:
            self.read(self.step(_CLOCK, VALUE, _CLOCK.path)._replace(literal=(None,)))
        elif name in ("getcwd", "cwd"):
            self.read(self.step(_FOLDER, VALUE, _FOLDER.path))
        member = vars(value).get(name)
        if not (member is os.environ or member is os.getenv or type(member) is ModuleType):
            self._uses_library(value.__name__ if type(value) is ModuleType else value.__module__)
        return [] if member is None else [Place((), member)]

    def _uses_library(self, module: object) -> None:
        self.libraries.add(str(module).partition(".")[0])

    def is_table(self, value: object) -> bool:
        is_dict = issubclass(type(value), dict) and not is_projects(type(value))
        return is_dict and not self.subject.in_world(value)

    def is_injected(self, place: Place) -> bool:
        return bool(place.path) and place.path[0] in self.contexts

    def memo(self, place: Place, *, is_table: bool) -> Place:
        if self._known_memos is None or self.is_injected(place) or not place.slot:
            return place
        self.memos.add((id(place.value), None) if is_table else place.slot)
        return place._replace(is_memo=True, in_memo=True)

    # Changing

    def watch(self, place: Place, *, deep: bool = False) -> None:
        if place.path:
            self.watched.setdefault((id(place.value), deep), place)

    def moves(self) -> None:
        self.watch(_FOLDER)

    def set_attribute(self, holder: Place, name: str) -> Place:
        """The place that is set, or else `LOST`, and then the holder counts whole."""
        value, kind, form = holder.value, type(holder.value), form_of(holder.value)
        is_computed = _has_hook(kind, "__setattr__") or hasattr(getattr(kind, name, None), "fset")
        if (
            form not in ("object", "code", "namespace")
            or is_computed
            or self.subject.in_world(value)
        ):
            self.set_by_name.add(name)
            self.read(holder, "passed")
            return LOST
        if issubclass(kind, ModuleType):
            return self.global_(vars(value), name) if _is_projects_module(value) else LOST
        return self.step(holder, name) if form != "namespace" or is_projects(value) else LOST

    def set_item(self, holder: Place, key: Any, how: How, *, needs_key: bool) -> None:
        if holder.value is os.environ:
            self.watch(_VARIABLES)
        elif not self.is_table(holder.value) or (how == "updated" and self.is_injected(holder)):
            self.read(holder, "passed")
        elif type(key) in (str, int):
            self.assign(self.step(holder, key), how)
        else:
            self.watch(holder, deep=how == "updated" and key is ABSENT)
            if needs_key and not hasattr(type(holder.value), "__missing__") and holder.path:
                if key is ABSENT:
                    _note(self.reads, Read(holder, FIELDS, lax=True))
                    self.watch(holder)
                else:
                    self.item(holder, key, there=True)

    def assign(self, place: Place, how: How) -> None:
        if not (place.path and place.slot):
            return
        holder = self.steps[place.slot].holder
        self.stored.add(place.slot)
        is_variable = type(holder) in (CellType, ContextVar)
        self.watch(Place(place.path if is_variable else place.path[:-1] or ("",), holder))
        if how == "set":
            self.assigned[place.slot] = place
            return
        is_number = is_scalar(place.value) or place.value is ABSENT
        # A context's edit is replayed as a new value, so the old one counts.
        if self.is_injected(place) or not (is_number or self.add_to(place, "extend")):
            self.read(place)

    def add_to(self, place: Place, method: str) -> bool:
        """Whether that only adds to a container, which is then watched and not read."""
        value, self.changes_memo = place.value, self.changes_memo or place.in_memo
        is_plain = form_of(value) in ("dict", "items") and not is_projects(type(value))
        if not is_plain or type(value) is Row or self.subject.in_world(value):
            return False
        self.watch(place)
        return method in ("append", "extend") or not self.is_injected(place)

    # Losing sight

    def read_all(self, places: Iterable[Place], how: How = "seen") -> None:
        for place in places:
            self.read(place, how)

    def read(self, place: Place, how: How = "seen", *, lax: bool = False, depth: int = 0) -> None:
        value, kind, form = place.value, type(place.value), form_of(place.value)
        self.leading.add(None if place.is_memo else place.slot)
        if kind is Row or (value is ABSENT and not place.path):
            return
        if place.is_memo and (id(value), None) in self.memos:
            self.watch(place, deep=True)
            return
        if self.subject.in_world(value):
            self._uses_library("sandbox")
            self._meet_all(self.subject.code_in(value))
            how = "there"
        is_sized = hasattr(kind, "__len__") or hasattr(kind, "__bool__")
        extent = THERE if how == "there" or (how == "tested" and not is_sized) else WHOLE
        fields = self._fields(place) if extent and depth < _MAX_DEPTH else None
        if (
            fields is not None
            and (first := self._owners.setdefault(id(value), place)).path != place.path
        ):
            self.read(first, how, lax=lax, depth=depth)
            fields, extent = None, THERE
        extent = extent if fields is None else FIELDS
        if place.path and not _note(self.reads, Read(place, extent, lax or how == "passed")):
            return
        if fields is not None:
            self.watch(place)
            self._meet(kind, place)
            for field in (self.step(place, name) for name in fields):
                cached = is_cached(kind, field.path[-1]) if field.path else False
                self.read(
                    field._replace(is_memo=field.is_memo or cached), "passed", depth=depth + 1
                )
        elif extent == THERE:
            return
        elif form in ("code", "opaque") or place.owner:
            self.read_all(self.call(place, Call()) or ())
        elif form == "namespace" or _is_globals(value):
            self._meet_all([value])
            if _is_globals(value) or (kind is ModuleType and _is_projects_module(value)):
                self.named.add(ANY)
        elif form == "scalar":
            self._meet(kind, None)
        else:
            self.watch(place, deep=True)
            self._meet_all(self.subject.code_in(value))

    def _fields(self, place: Place) -> list[str] | None:
        """Those of a small record, which then count by name. A table's keys are data."""
        kind, step = type(place.value), place.slot and self.steps.get(place.slot)
        in_variable = step and type(step.holder) is ContextVar
        is_named = self.is_injected(place) or in_variable or place.path in self.subject.opened
        form = form_of(place.value)
        if place.path and (
            form == "object" or hasattr(kind, "_fields") or (form == "dict" and is_named)
        ):
            held = self.view.contents(place.value)
            if len(held) <= _MAX_FIELDS and all(type(k) is str and k.isidentifier() for k in held):
                return fields_in(kind, held)
        return None

    def _meet_all(self, code: Iterable[Any]) -> None:
        """Functions, modules, classes, and instances that stand for their classes."""
        for each in code:
            if id(each) in self._met:
                continue
            self._met[id(each)], kind = each, type(each)
            if issubclass(kind, type):
                self._meet(each, None, made=True)
            elif kind is ModuleType and not _is_projects_module(each):
                self._uses_library(each.__name__)
            elif kind is ModuleType or _is_globals(each):
                space = vars(each) if kind is ModuleType else each
                for name in space:
                    self._waiting[name].append(partial(self._read_global, space, name))
            elif form_of(each) == "code":
                self.read_all(self.call(Place((), each), Call()) or ())
            else:
                self._meet(kind, None)
                self._meet_all(self.subject.code_in(each) if self.subject.in_world(each) else ())

    def _read_global(self, space: dict[str, Any], name: str) -> None:
        self.read(self.global_(space, name))

    def _meet(self, kind: type, owner: Place | None, *, made: bool = False) -> None:
        """A class's members count once the code names them, or if a library may call them."""
        key = id(kind), owner and owner.path, made
        if not is_projects(kind):
            self.libraries.update([kind.__module__.partition(".")[0]] if made else ())
        if key in self._met or not is_projects(kind):
            return
        self._met[key] = kind
        bases = {cls.__module__.partition(".")[0] for cls in kind.__mro__ if not is_projects(cls)}
        bases -= {"builtins", "abc", "typing", "enum"}
        self.libraries.update(bases if made else ())
        for cls in filter(is_projects, kind.__mro__):
            for name, value in vars(cls).items():
                is_code = hasattr(type(value), "__get__") and (callable(value) or name[-1] != "_")
                if (
                    name in slots(cls)
                    or (name in _MAKERS and not made)
                    or (name[-1] == "_" and not is_code)
                ):
                    continue
                step = partial(self._read_member, owner or LOST, kind, cls, name)
                self._waiting[name].append(step)
                self._waiting[_LATER] += [step] if made and is_code else []
                if is_code and (name.endswith("__") or (bases and made)):
                    self.named.add(name)
        fields = getattr(kind, "__dataclass_fields__", None) or getattr(
            kind, "__pydantic_fields__", {}
        )
        self.read_all(Place((), field.default_factory) for field in fields.values() if made)

    def _read_member(self, owner: Place, kind: type, cls: type, name: str) -> None:
        member = self.step(Place((), cls), name, (cls.__name__, name))
        self.read_all(self._bound(member._replace(literal=_class_literal(cls, name)), owner, kind))
        if type(member.value) is property:
            self.call(Place((), member.value.fset), Call(([owner],)))

    # Calling

    def call(self, callee: Place, call: Call) -> list[Place] | None:
        """What it may return. `None` if we can't see what it does with its arguments."""
        value, kind, form = callee.value, type(callee.value), form_of(callee.value)
        if value is ContextVar.get and callee.owner:
            return [callee.owner, *(place for places in call.args for place in places)]
        if callee.owner:
            return self.call(callee._replace(owner=None), call.after([callee.owner]))
        if issubclass(kind, partial):
            args = [[Place(callee.path and (ANY,), arg, callee.public)] for arg in value.args]
            given = Place((), value.keywords, callee.public)
            named = {k: [self.step(given, k, callee.path and (k,))] for k in value.keywords}
            call = call.after(*args)._replace(named=named | dict(call.named))
            return self.call(callee._replace(value=value.func), call)
        if kind is MethodType:
            is_first = callee.public and self.places.get(("self",), LOST).value is ABSENT
            path = ("self",) if is_first else callee.path and (*callee.path, "__self__")
            owner = Place(path, value.__self__, callee.public)
            owner = self._owners.setdefault(id(owner.value), owner) if path else owner
            self.places.setdefault(owner.path, owner)
            return self.call(callee._replace(value=value.__func__, public=False, owner=owner), call)
        if kind is FunctionType and in_project(value.__code__.co_filename):
            return self._enter(callee, call)
        if form == "object" and is_projects(kind) and callable(value):
            self.places.setdefault(callee.path, callee)
            return self.call_all(self.attribute(callee, "__call__"), call)
        if form != "namespace" and (inner := wrapped_in(value)):
            return self._call_wrapped(callee, inner, call)
        if issubclass(kind, type) and _is_settings(value) and not (call.args or call.named):
            self._meet(value, None, made=True)
            made = ABSENT if self._in_getter else _attempt(value)
            return [Place((f"{value.__name__}()",), made, is_memo=True)]
        if kind is type(len) and form_of(value.__self__) in ("dict", "items"):
            self.read(
                callee._replace(
                    value=value.__self__, path=callee.path and (*callee.path, "__self__")
                )
            )
        elif form not in ("code", "opaque"):
            self.read(callee, "passed")
        elif value is not ABSENT and value is not os.getenv:
            self._uses_library((value if kind in (FunctionType, type(len)) else kind).__module__)
        return None

    def call_all(self, callees: list[Place], call: Call) -> list[Place] | None:
        """Any of them may be the one."""
        results = [self.call(callee, call) for callee in callees]
        if results and all(places is not None for places in results):
            return [place for places in results for place in places or [LOST]]
        self.read_all(place for places in results for place in places or ())
        return None

    def _call_wrapped(self, wrapper: Place, inner: list[Any], call: Call) -> list[Place] | None:
        """A library's wrapper may change the arguments, unless it is a cache, and the result."""
        cache = wrapper.value if type(wrapper.value) is CACHED else None
        outer, self._in_getter = self._in_getter, bool(cache and is_getter(cache))
        call = call if cache else call._replace(keys={}, is_tool=False)
        results = self.call_all([wrapper._replace(value=fn) for fn in inner], call)
        self._in_getter = outer
        self.read_all(results or ())
        self.caches |= {id(cache): cache} if cache else {}
        if cache and is_getter(cache) and wrapper.path != ("self",):
            return [self._cached(wrapper)]
        return None if results is None else []

    def _cached(self, getter: Place) -> Place:
        """A getter that has not run yet is run for its value, if all it does is read settings."""
        path, fn = getter.path or (getter.value.__name__,), getter.value.__wrapped__
        getter = getter._replace(path=(*path[:-1], f"{path[-1]}()"), public=False)
        self.watch(getter)
        place = self.memo(self.step(getter, VALUE, getter.path), is_table=False)
        if place.value is ABSENT and fn is not self.subject.fn:
            alone = Reach(self.subject._replace(fn=fn, entry=None), self.view, {}, (), None)
            if alone.libraries <= _PURE and not (alone.stores or alone.named & _IMPURE):
                self.pure.add(id(getter.value))
                return place._replace(value=_attempt(fn))
        return place

    def _enter(self, callee: Place, call: Call) -> list[Place] | None:
        function: FunctionType = callee.value
        code = id(function.__code__)
        given = [[(p.path, id(p.value)) for p in ps] for ps in (*call.args, *call.named.values())]
        key = function, bool(callee.path), repr((given, [*call.named], call.keys))
        if key in self._open:
            self._open[key] = True
        if key in self._returned or key in self._open:
            return self._returned.get(key, [LOST])
        self.functions[code], self._calls[code] = function, self._calls[code] + 1
        if self._calls[code] > _MAX_CALLS and (given or call.keys):
            self.read_all(self._enter(callee, Call()) or ())
            return None
        self._open[key] = False
        if call.is_tool and self.contexts and (inner := vars(function).get("__wrapped__")):
            self.read_all(
                self.call(callee._replace(value=inner), call._replace(is_tool=False)) or ()
            )
        returned = self._returned[key] = Frame(self, callee, call).follow()
        if self._open.pop(key):
            self.read_all(returned)
        return returned


def class_of(place: Place) -> Place:
    is_known = place.value is not ABSENT and type(place.value) is not Row
    return Place((type(place.value).__name__,), type(place.value)) if is_known else LOST


def fields_in(kind: type, held: Mapping[Any, Any]) -> list[Any]:
    """Less a method that is patched in place, and what counts only where the code names it."""
    patched = {k for k, v in held.items() if form_of(v) == "code" and hasattr(kind, str(k))}
    return [key for key, value in held.items() if type(value) is not IfNamed and key not in patched]


def is_cached(kind: type, name: object) -> bool:
    return type(name) is str and type(getattr(kind, name, None)) is cached_property


def _note(reads: dict[Path, Read], read: Read) -> bool:
    """Whether more of the place is read than was."""
    known = reads.setdefault(read.place.path, read)
    more = read.extent > known.extent or (known.place.is_memo and not read.place.is_memo)
    reads[read.place.path] = (read if more else known)._replace(lax=read.lax and known.lax)
    return more or known is read


def _clashes(known: Place | None, slot: Slot, value: object) -> bool:
    if known is None or known.value is ABSENT or known.slot == slot:
        return False
    return known.value is not value


def _attempt(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except Exception:  # as when a replay lacks a credential
        return ABSENT


def _is_settings(kind: type) -> bool:
    """Of pydantic-settings, which reads only variables and files unless it is told otherwise."""
    is_one = is_projects(kind) and any(cls.__name__ == "BaseSettings" for cls in kind.__mro__)
    return is_one and not _has_hook(kind, "settings_customise_sources")


def _is_globals(value: Any) -> bool:
    return type(value) is dict and "__builtins__" in value


def _is_projects_module(module: ModuleType) -> bool:
    space = vars(module)
    return in_project(space.get("__file__") or next(iter(space.get("__path__", ())), None))


def _has_hook(kind: type, name: str) -> bool:
    classes = (cls for cls in kind.__mro__ if name in vars(cls))
    is_lazy = name == "__getattr__"  # which pydantic's is only for extra fields
    return any(is_projects(c) or (is_lazy and "pydantic" not in c.__module__) for c in classes)


def _spaces(client: object) -> list[dict[str, Any]]:
    """Its attributes, and those that a lazy proxy such as Django's settings stands for."""
    own = instance_dict(client)
    behind = hasattr(type(client), "__getattr__") and own.get("_wrapped", own.get("_state"))
    return [own, behind if type(behind) is dict else instance_dict(behind)]


def _class_literal(kind: type, name: str) -> tuple[Any, ...]:
    cls = next((cls for cls in kind.__mro__ if name in vars(cls) and is_projects(cls)), None)
    source = cls and source_of(*home_of(cls))
    nodes = list(definitions(source, cls)) if source and cls else []
    return literal_of(source, nodes[0], name) if source and len(nodes) == 1 else ()
