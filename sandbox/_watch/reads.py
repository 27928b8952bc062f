"""What a tool can read and change, among the live objects that its source names.

The analysis only narrows. It follows attributes, keys and calls into the project's own code, and
a value that it loses sight of counts whole, with the code that such a value leads to.
"""

import ast
import importlib.util
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import cached_property, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from sandbox._inspect.attributes import attributes_of, closure_of, instance_dict, slots
from sandbox._inspect.project import home_of, in_project, is_projects, is_projects_function
from sandbox._inspect.threads import first
from sandbox._protocols import IfNamed
from sandbox._watch.asked import KEEPING, asked, can_ask, can_ask_by_key, is_store, own_headers
from sandbox._watch.code import definitions, special_names, wrapped_in
from sandbox._watch.inputs import frozen_time
from sandbox._watch.snapshot import (
    ABSENT,
    CACHED,
    SPREADS,
    VALUE,
    Ambient,
    cached_names,
    contents,
    form_of,
    is_getter,
    is_holder,
    is_proxy,
    is_scalar,
)
from sandbox._watch.source import bindings, literal_of, source_of, syntax_of
from sandbox._watch.uses import ADDERS, How, global_names, summary, uses_in, variables_in

if TYPE_CHECKING:
    from sandbox._watch.memory import Memory, View

Slot = tuple[int, object]  # a holder's id, and a key

# How much of a value counts: its class; also its keys, as each field counts by itself; all of it.
THERE, FIELDS, WHOLE = range(3)
ANY = "*"  # a name that is not known yet

WORLD = "a world"  # which counts among the libraries that a tool uses

_CLOCKS = {"now", "utcnow", "today", "time", "time_ns", "localtime", "gmtime"}
_CHANGERS = {"setdefault", "pop", "popitem", "popleft", "remove", "clear", "sort", "reverse"}
_MAKERS = {"__init__", "__new__", "__post_init__"}
_LOOKERS = {"str", "repr", "bool", "format"}  # which have an answer for `None`
_LAX = ("passed", "dropped")
_PLAIN_BASES = {"builtins", "abc", "typing", "enum"}  # which call nothing back by name
_MAX_FIELDS, _MAX_DEPTH, _MAX_CALLS, _MAX_OPEN = 32, 3, 40, 20
# What a cached getter may use, if we are to run it for its value; and what it may not name.
_PURE = {"builtins", "dataclasses", "decimal", "json", "pathlib", "pydantic", "tomllib", "types"}
_PURE |= {"pydantic_settings", "posixpath", "yaml"}
_IMPURE = {"write", "write_text", "write_bytes", "dump", "mkdir", "touch", "unlink", "rename"}


class Argument(NamedTuple):
    """A key that is one of the tool's arguments, and so is known only at each call."""

    name: str


class Place(msgspec.Struct, eq=False):
    """A value, and how the code came to it. With no name it does not count."""

    name: str
    value: Any
    public: bool = False  # it is the tool's own and no global, so it may be stored in clear
    holder: "Place | None" = None
    key: Any = ABSENT  # in its holder. With no holder, the constant or the argument that it is.
    literal: tuple[Any, ...] = ()  # what the source says that it is
    owner: "Place | None" = None  # a method's object

    @property
    def slot(self) -> Slot:
        return id(self.holder and self.holder.value), self.key

    @property
    def root(self) -> str:
        return self.name.partition(".")[0]

    @property
    def label(self) -> str:
        """The last part of its name, which may tell that it is harmless."""
        return self.name.partition("[")[0].rpartition(".")[2].rstrip("'")

    @property
    def is_row(self) -> bool:
        return self.name.endswith("]") and not self.name.endswith(f".{self.key}")

    def lineage(self) -> Iterator["Place"]:
        yield self
        yield from self.holder.lineage() if self.holder else ()

    def at(self, key: Any, view: "View", name: str) -> "Place":
        value, table = view.get(self.value, key), self.literal[0] if self.literal else None
        literal = (table.get(key, ABSENT),) if type(table) is dict else ()
        value = value.value if type(value) is IfNamed else value
        return Place(name, value, self.public, self, key, literal)


LOST = Place("", ABSENT)
FOLDER = Place("the working folder", Ambient(os.getcwd, os.chdir))
VARIABLES = Place("os.environ", os.environ)
CLOCK = Place("the clock", Ambient(frozen_time))


class Read(NamedTuple):
    place: Place
    extent: int
    lax: bool = False  # `None` may stand for a container


class Shared(NamedTuple):
    """A memo, or what a tool only sets. It counts if a tool reads that holder at that key."""

    read: Read
    holder: Any
    key: object


class Subject(NamedTuple):
    """A tool. `entry` is its name, if `fn` is a dispatcher that looks it up."""

    fn: object
    entry: str | None = None
    opened: frozenset[str] = frozenset()  # the dicts in which a key is ignored
    is_getter: bool = False  # no tool, but a cached getter that we might run


class _Call(NamedTuple):
    args: tuple[list[Place], ...] = ()
    named: Mapping[str, list[Place]] = {}
    is_tool: bool = False

    def places(self) -> list[Place]:
        return [place for places in (*self.args, *self.named.values()) for place in places]


class _Space(NamedTuple):
    """A module's globals or a class, whose members count once the code names them."""

    holder: Any
    kind: type = object  # of the object that has them
    owner: Place = LOST
    made: bool = False  # by the tool


class Reach:
    """`also` is more code that the call reaches."""

    def __init__(
        self,
        subject: Subject,
        memory: "Memory",
        view: "View",
        contexts: Mapping[str, Any] | None = None,
        also: Iterable[Any] = (),
    ) -> None:
        self.subject, self._memory, self.view = subject, memory, view
        self.contexts = {name: [Place(name, v, True)] for name, v in (contexts or {}).items()}
        self.places: dict[str, Place] = {}
        self.steps: dict[Slot, Place] = {}  # where it takes a value from
        self.reads: dict[str, Read] = {}
        self.shared: dict[str, Shared] = {}
        self.wholes: dict[tuple[int, bool], Place] = {}  # what it reads, by id and whether deeply
        self.asked: dict[tuple[int, bool], Place] = {}  # the holders that stand for a library's
        self.watched: dict[tuple[int, bool], Place] = {}  # those, and what it only changes
        self.stored: dict[Slot, Place] = {}
        self.memos: dict[Slot, Any] = {}  # their holders. A table of them has the key `ANY`.
        self.pure: set[int] = set()  # the cached getters that only read settings
        self.functions: dict[int, FunctionType] = {}
        self.spaces: dict[object, _Space] = {}
        self.libraries: set[str] = set()
        self.named: set[str] = set()
        self.changed: list[Place] = []  # the holders that it changes, other than to make an object
        self._met: dict[int, object] = {}
        self._returned: dict[object, list[Place]] = {}
        self._open: dict[object, bool] = {}  # the calls being followed, and whether they recur
        self._deferred: list[Place] = []  # callees too deep in a large app for Python's stack
        self._settings: list[Place] = []  # defaults that count once the code names their fields
        self._getters: dict[object, bool] = {}  # whether each may be run
        self._calls: Counter[int] = Counter()
        self._first: dict[int, Place] = {}  # by one name each, as objects lead back to themselves
        results = self.call(Place("self", subject.fn, True), call := _Call((), self.contexts, True))
        self.read_all(call.places() if results is None and subject.fn else results)
        self._meet_all(also)
        self._follow_names()
        self._settle()
        self.uses_keeper = not KEEPING.isdisjoint(self.libraries)
        self.rows = [read for read in self.reads.values() if read.place.is_row]
        modules = (slot for slot, holder in self.memos.items() if holder is sys.modules)
        self.unloaded = [slot for slot in modules if slot[1] not in sys.modules]

    @property
    def stores(self) -> bool:
        """Whether it may leave something behind, other than in a local variable."""
        places = (place for changed in self.changed for place in changed.lineage())
        return any(place.name or WORLD in self.libraries for place in places)

    def is_memo(self, holder: Any, key: object) -> bool:
        return (id(holder), key) in self.memos or (id(holder), ANY) in self.memos

    def is_empty_memo(self, place: Place) -> bool:
        value = place.value
        is_blank = type(value) in (dict, list, bool, NoneType) and not value
        is_slot = place.slot in self.memos and (id(value), ANY) not in self.memos
        return is_slot and (is_blank or value is ABSENT)

    def _follow_names(self) -> None:
        done: set[object] = set()
        while True:
            for callee in self._deferred:  # which grows
                self.read_all(self._enter(callee, _Call()))
            self._deferred.clear()
            named = ((k, n) for k, space in self.spaces.items() for n in self._names_in(space))
            if not (todo := [each for each in named if each not in done]):
                return
            done.update(todo)
            for key, name in todo:
                self._read_member(self.spaces[key], name)

    def _settle(self) -> None:
        takes_all = not self.named.isdisjoint({ANY, "model_dump", "model_dump_json"})
        self.read_all(each for each in self._settings if takes_all or each.label in self.named)
        if not _CLOCKS.isdisjoint(self.named):
            self.read(replace(self.step(CLOCK, VALUE, CLOCK.name), literal=(None,)), "passed")
        if "getcwd" in self.named or "cwd" in self.named:
            self.read(self.step(FOLDER, VALUE, FOLDER.name))
        if "chdir" in self.named:
            self.watch(FOLDER)
        # What it changes out of our sight may be a module or a class.
        if "setattr" in self.named or any(not place.name for place in self.changed):
            for space in self.spaces.values():
                self.watch(Place("a namespace", space.holder))
        for changed in self.changed if self.memos else ():
            for place in changed.lineage():  # a table whose rows it goes on to change is state
                if self.memos.pop((id(place.value), ANY), None) is not None:
                    self.memos.pop(place.slot, None)
        for name, read in list(self.reads.items()) if self.memos else ():
            for table in read.place.lineage():
                if table.holder and (id(table.value), ANY) in self.memos and name in self.reads:
                    self.shared[name] = Shared(self.reads.pop(name), table.holder.value, table.key)
                    self.wholes.pop((id(read.place.value), True), None)
                    self.watch(table, deep=True)

    def resolved(self, read: Read, args: Mapping[str, Any]) -> Read:
        """As it is now. A row is its whole table, if the argument may not be the key in fact."""
        place, table, key = read.place, read.place.holder, read.place.key
        if table is None or not (place.is_row or place.slot in self.stored):
            return read
        if place.is_row:
            is_changed = any(id(table.value) in each.entries for each in self.view.ledgers)
            keys = dict.keys(self.view.contents(table.value) if is_changed else table.value)
            key, kinds = args.get(key.name, ABSENT), {*map(type, first(keys, 8))}
            if not is_scalar(key) or (kinds and type(key) not in kinds):
                return Read(replace(table, name=place.name), WHOLE, lax=True)
        found = table.at(key, self.view, place.name)
        return Read(replace(found, public=False), read.extent)

    def sources(self) -> list[object]:
        """All that the digest of the tool's code is made from."""
        held = [place.holder.value for place in self.steps.values() if place.holder]
        held += [space.holder for space in self.spaces.values()]
        spaces = [*filter(_is_globals, held), *(f.__globals__ for f in self.functions.values())]
        return [
            type(self.places.get("self", LOST).value),
            *(function.__code__ for function in self.functions.values()),
            *(each for each in held if issubclass(type(each), type)),
            *(space.get("__spec__") for space in spaces),
        ]

    # Narrowing

    def step(self, holder: Place, key: Any, name: str | None = None, *, load: bool = True) -> Place:
        name = holder.name and f"{holder.name}.{key}" if name is None else name
        place = holder.at(key, self.view, name)
        while name and _clash(self.places.get(place.name), place):
            place.name += "'"  # another variable of that name
        (self.steps if load else self.stored)[place.slot] = place
        if load and is_proxy(type(place.value)):
            self.asked[id(place.value), True] = place
            self._uses_library(type(place.value).__module__)
            place = self.step(place, VALUE, name)
            return self._lose(place) if form_of(place.value) == "code" else place
        if type(place.value) is not ContextVar:  # whose name is left to its value
            self.places[place.name] = place
        return place

    def global_(self, namespace: dict[str, Any], name: str, *, load: bool = True) -> Place:
        value, file = namespace.get(name, ABSENT), namespace.get("__file__") or ""
        if name.startswith("__") or (value is ABSENT and hasattr(sys.modules["builtins"], name)):
            return Place("", ABSENT, key=value) if name == "__name__" else LOST
        module = file.removesuffix(".py").removesuffix(f"{os.sep}__init__").rpartition(os.sep)[2]
        tool = next(iter(self.functions.values()), None)
        is_own = not module or (tool and tool.__globals__ is namespace)
        label = name if is_own else f"{module}.{name}"
        place = self.step(Place("", namespace), name, label, load=load)
        source = form_of(value) not in ("code", "namespace") and source_of(file, namespace)
        place.literal = literal_of(source, source.tree, name) if source else ()
        return place

    def item(self, place: Place, key: Any, extent: int = WHOLE) -> Place:
        """`THERE` asks only whether the key is there."""
        table, entry = place.value, self.subject.entry
        if table is os.environ:
            self.watch(VARIABLES)
            return self.step(VARIABLES, key) if type(key) is str else LOST
        if type(key) is str and can_ask_by_key(type(table)):
            return self._ask(place, key)
        if not self.is_table(place):
            return self._lose(place)
        key = entry if entry and key is ABSENT and callable(dict.get(table, entry)) else key
        if hasattr(type(table), "__missing__"):
            self.watch(place)
            if is_projects_function(make := getattr(table, "default_factory", None)):
                self.read(Place(place.name and f"{place.name}.default_factory", make))
        if key is ABSENT or (type(key) is Argument and not place.name):
            return self._lose(place)
        if type(key) is Argument:
            self._note(Read(row := _row(place, key), extent))
            return Place("", ABSENT, holder=row)
        found = self.global_(table, str(key)) if _is_globals(table) else self.step(place, key)
        return replace(found, value=True) if not extent and found.value is None else found

    def attribute(self, place: Place, name: str, *, every: bool = False) -> list[Place]:
        """`every` is for `super()`, which may mean the method of any base."""
        value, kind, form = place.value, type(place.value), form_of(place.value)
        if name == "__class__" and value is not ABSENT:
            return [Place(kind.__name__, kind)]
        if issubclass(kind, Enum) and name == "value":  # which may have come from a setting
            self.read(Place(place.name and f"{place.name}.value", value._value_))
        if value is ABSENT or form == "scalar" or name == "__dict__" or self.in_world(place):
            return [self._lose(place)]
        if _has_hook(kind, "__getattribute__"):
            self.read(place)
        if kind is ContextVar:
            label = place.name if place.public else place.name.rpartition(".")[2]
            held = self.step(replace(place, public=True), VALUE, label, load=name == "get")
            if name == "get":
                return [Place("", ContextVar.get, owner=held)]
            self.assign(held, "set")
            return [LOST]
        if name == "get" and (self.is_table(place) or value is os.environ or can_ask_by_key(kind)):
            return [Place("", dict.get, owner=place)]
        if can_ask(kind, name):
            return [self._ask(place, name)]
        if issubclass(kind, ModuleType) and _is_projects_module(value):
            if name not in vars(value) and "__getattr__" in vars(value):
                self.read(place)
            return [self.global_(vars(value), name)]
        if issubclass(kind, type) and is_projects(value):
            self._meet(kind)  # its metaclass
            if name == "__subclasses__":
                self._meet_all(type.__subclasses__(value))
                names = Ambient(lambda: str(sorted({c.__name__ for c in value.__subclasses__()})))
                self.read(self.step(Place("", names), VALUE, f"{value.__name__}.{name}"))
            return self._members(Place(value.__name__, value), value, name, None, every=every)
        if form == "namespace":
            member = vars(value).get(name, ABSENT)
            if is_proxy(type(member)) or can_ask_by_key(type(member)):  # such as `flask.g`
                return [self.step(place, name, name)]
            if not (member is os.environ or member is os.getenv or type(member) is ModuleType):
                self._uses_library(value.__name__ if kind is ModuleType else value.__module__)
            return [Place("", member)]
        if form == "opaque":  # of a client, only what the code takes counts
            lost = self._lose(place)
            is_taken = name in (space := instance_dict(value)) and name[0] != "_"
            found = self.step(replace(place, value=space), name) if is_taken else lost
            return [lost if type(found.value) is bool else found]
        own = None
        if form in ("object", "code") or hasattr(kind, "_fields"):
            own = self.step(place, name)
        elif form != "box" and name in instance_dict(value):
            own = self.step(replace(place, value=instance_dict(value)), name)
        if own is None or own.value is ABSENT or name in cached_names(kind):
            return self._members(place, kind, name, own, every=every)
        own.literal = _class_literal(kind, name) if name.isupper() or not own.public else ()
        return [own]

    def _ask(self, place: Place, name: str, *, load: bool = True) -> Place:
        """It is never public, since a request holds cookies and personal data."""
        self._uses_library(type(place.value).__module__)
        holder = Place(place.name and f"{place.name}.{name}", asked(place.value, name))
        self.asked[id(holder.value), True] = holder
        return self.step(holder, VALUE, holder.name, load=load)

    def _members(
        self, place: Place, kind: type, name: str, own: Place | None, *, every: bool
    ) -> list[Place]:
        """What a class gives for a name that its object lacks. `own` is that lack."""
        found: list[Place] = []
        for cls in kind.__mro__:
            if not is_projects(cls):
                if name in vars(cls):  # a library's method may read anything
                    self._uses_library(cls.__module__)
                    return [*found, self._lose(place)]
                continue
            label = f"{place.name if place.name and own else kind.__name__}.{name}"
            member = self.step(Place("", cls, place.public and not name.isupper()), name, label)
            if member.value is not ABSENT and name not in slots(cls):
                member.literal = () if member.public else _class_literal(kind, name)
                found += self._bound(member, place, kind)
                if place.value is not kind and place.name != "self":
                    self.read(place, "there", lax=True)
                if not every:
                    return found
        if found or place.value is kind:
            return found or [self.step(place, name)]
        is_view = kind is SimpleNamespace and place.root in self.contexts
        if own is None or is_view or _has_hook(kind, "__getattr__"):
            self.read(place)
        return [own or LOST]

    def _bound(self, member: Place, owner: Place, kind: type) -> list[Place]:
        value, sort = member.value, type(member.value)
        if sort in (staticmethod, classmethod):
            cls = Place(kind.__name__, kind) if sort is classmethod else None
            return [replace(member, value=value.__func__, public=False, owner=cls)]
        if issubclass(sort, property | cached_property):
            getter = Place(member.name, value.func if sort is cached_property else value.fget)
            found = self.call(getter, _Call(([LOST if owner.value is kind else owner],))) or [LOST]
            if sort is cached_property and form_of(owner.value) == "object":
                self.watch(owner)
                return [*found, self.memo(self.step(owner, value.attrname), is_table=False)]
            return found
        if not hasattr(sort, "__get__"):
            return [member]
        if form_of(value) == "code" or wrapped_in(value):
            return [replace(member, public=False, owner=None if owner.value is kind else owner)]
        self.read_all([owner, member])  # a descriptor of another kind
        return [LOST]

    def _uses_library(self, module: object) -> None:
        self.libraries.add(str(module).partition(".")[0])

    def in_world(self, place: Place) -> bool:
        return self._memory.in_world(place.value, place.slot)

    def is_table(self, place: Place) -> bool:
        kind = type(place.value)
        return issubclass(kind, dict) and not is_projects(kind) and not self.in_world(place)

    def module(self, name: str) -> Place:
        """Nothing is imported: a module is a memo. A replay may lack it, so its variables count."""
        module = self.step(Place("", sys.modules), name)
        self.memos[module.slot], space = sys.modules, instance_dict(module.value)
        source = in_project(file := space.get("__file__", "")) and source_of(file, space)
        for variable in variables_in(source.tree) if source else ():
            self.read(self.step(VARIABLES, variable))
        return module

    def memo(self, place: Place, *, is_table: bool) -> Place:
        if place.holder and place.name and place.root not in self.contexts:
            self.memos[place.slot], place.public = place.holder.value, False
            self.memos |= {(id(place.value), ANY): place.value} if is_table else {}
        return place

    # Changing

    def watch(self, place: Place, *, deep: bool = False, read: bool = False) -> None:
        for kept in (self.watched, self.wholes)[: 1 + read] if place.name else ():
            kept.setdefault((id(place.value), deep), place)

    def set_attribute(self, holder: Place, name: str, how: How) -> None:
        value, kind, form = holder.value, type(holder.value), form_of(holder.value)
        if can_ask(kind, name):
            self.assign(self._ask(holder, name, load=False), how)
            return
        member = next((vars(cls)[name] for cls in kind.__mro__ if name in vars(cls)), None)
        if is_computed := hasattr(type(member), "__set__") and name not in slots(kind):
            self.read_all(self.attribute(holder, name))
        is_computed |= _has_hook(kind, "__setattr__")
        if form not in ("object", "code", "namespace") or is_computed or self.in_world(holder):
            self._lose(holder)
            self.changed.append(LOST)
        elif issubclass(kind, ModuleType):
            if _is_projects_module(value):
                self.assign(self.global_(vars(value), name, load=False), how)
        elif form != "namespace" or is_projects(value):
            self.assign(self.step(holder, name, load=False), how)

    def set_item(self, holder: Place, key: Any, how: How, *, needs_key: bool) -> None:
        """A context's edit may be replayed as a whole new table, so then the old one counts."""
        is_replaced = holder.root in self.contexts and (how == "updated" or type(key) is not str)
        if _is_globals(holder.value) and type(key) is str:
            self.assign(self.global_(holder.value, key, load=False), how)
        elif is_replaced or not self.is_table(holder) or _is_globals(holder.value):
            self._lose(holder)
        elif type(key) in (str, int):
            self.assign(self.step(holder, key, load=False), how)
        elif holder.name:
            self.watch(holder, deep=how == "updated" and key is ABSENT)
            changed = holder if key is ABSENT else _row(holder, key)
            self.shared[changed.name] = Shared(Read(changed, WHOLE), holder.value, ANY)
            if needs_key and not hasattr(type(holder.value), "__missing__"):
                self._note(Read(changed, FIELDS if key is ABSENT else THERE, lax=key is ABSENT))
                self.watch(holder, read=key is ABSENT)

    def assign(self, place: Place, how: How) -> None:
        if not (place.name and place.holder) or self.in_world(place):
            return
        self.watch(replace(place.holder, name=place.holder.name or place.name))
        if how == "set":
            self.shared[place.name] = Shared(Read(place, WHOLE), place.holder.value, place.key)
            return
        is_number = is_scalar(place.value) or place.value is ABSENT
        if place.root in self.contexts or not (is_number or self.add_to(place, "extend")):
            self.steps[place.slot] = place
            self.read(place)

    def add_to(self, place: Place, method: str) -> bool:
        """Whether that only adds to a container, which is then watched and not read."""
        is_plain = form_of(place.value) in ("dict", "items") and not is_projects(type(place.value))
        may_be_there = method not in ("append", "extend")
        is_plain &= not _is_globals(place.value)
        if not is_plain or self.in_world(place) or (may_be_there and place.root in self.contexts):
            return False
        self.watch(place)
        if place.name and may_be_there:
            self.shared[place.name] = Shared(Read(place, WHOLE), place.value, ANY)
        return True

    # Losing sight

    def _lose(self, place: Place) -> Place:
        self.read(place, "passed")
        return Place("", ABSENT, holder=place)

    def read_all(self, places: Iterable[Place] | None, how: How = "seen") -> None:
        for place in places or ():
            self.read(place, how)

    def read(self, place: Place, how: How = "seen", *, lax: bool = False, depth: int = 0) -> None:
        value, kind, form = place.value, type(place.value), form_of(place.value)
        if value is ABSENT and not place.name:
            return
        if self.in_world(place):
            self.libraries.add(WORLD)
            self._meet_all(self._memory.code_in(value))
            how = "there"
        is_sized, lax = hasattr(kind, "__len__") or hasattr(kind, "__bool__"), lax or how in _LAX
        is_whole = how not in ("there", "dropped") and (is_sized or how != "tested")
        fields = self._fields(place) if is_whole and depth < _MAX_DEPTH else None
        known = place if fields is None else self._first.setdefault(id(value), place)
        if known.name != place.name:
            self.read(known, how, lax=lax, depth=depth)
            is_whole = False
        extent = THERE if not is_whole else WHOLE if fields is None else FIELDS
        if (place.name and not self._note(Read(place, extent, lax))) or not is_whole:
            return
        if fields is not None:
            self.watch(place, read=True)
            self._meet(kind, place)
            for name in fields:
                self.read(self.step(place, name), "passed", depth=depth + 1)
        elif value is os.environ:  # a real call shows which variables it takes
            self.watch(VARIABLES)
        elif place.name and (headers := own_headers(value)):
            self.watch(holder := Place(f"{place.name}.headers", headers))
            self.read(replace(self.step(holder, VALUE, holder.name), literal=("",)))
        elif form == "opaque" and is_store(kind):
            for held in filter(is_holder, attributes_of(value).values()):
                self.watch(replace(place, value=held), deep=True, read=True)
        elif form in ("code", "opaque") or place.owner:
            self.read_all(self.call(place, _Call()))
        elif form == "namespace" or _is_globals(value):
            self._meet_all([value])
            if _is_globals(value) or (kind is ModuleType and _is_projects_module(value)):
                self.named.add(ANY)
                self.watch(Place("a module", self.spaces[id(value)].holder), read=True)
        elif form == "scalar":
            self._meet(kind)
        else:
            self.watch(place, deep=True, read=True)
            self._meet_all(self._memory.code_in(value))

    def _note(self, read: Read) -> bool:
        """Whether more of the place is read than was."""
        known = self.reads.setdefault(read.place.name, read)
        wider = read if read.extent > known.extent else known
        self.reads[read.place.name] = Read(wider.place, wider.extent, read.lax and known.lax)
        return wider is read

    def _fields(self, place: Place) -> list[str] | None:
        """Those of a small record, which then count by name. A table's keys are data."""
        kind, form = type(place.value), form_of(place.value)
        in_variable = place.holder and type(place.holder.value) is ContextVar
        is_named = place.root in self.contexts or in_variable or place.name in self.subject.opened
        is_record = form == "object" or (form == "items" and hasattr(kind, "_fields"))
        if place.name and (is_record or (form == "dict" and is_named)):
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
                self._meet(each, made=True)
            elif kind is ModuleType and not _is_projects_module(each):
                self._uses_library(each.__name__)
            elif kind is ModuleType or _is_globals(each):
                self.spaces[id(each)] = _Space(vars(each) if kind is ModuleType else each)
            elif form_of(each) == "code":
                self.read_all(self.call(Place("", each), _Call()))
            else:
                self._meet(kind)
                self._meet_all(self._memory.code_in(each) if self._memory.in_world(each) else ())

    def _meet(self, kind: type, owner: Place = LOST, *, made: bool = False) -> None:
        self.libraries.update(_bases(kind) if made else ())
        if not is_projects(kind) or (id(kind), id(kind), owner.name, made) in self.spaces:
            return
        for cls in filter(is_projects, kind.__mro__):
            self.spaces[id(kind), id(cls), owner.name, made] = _Space(cls, kind, owner, made)
        for fields in ("__dataclass_fields__", "__pydantic_fields__") if made else ():
            for name, field in getattr(kind, fields, {}).items():
                self._meet_field(kind, name, field)

    def _meet_field(self, kind: type, name: str, field: Any) -> None:
        """What goes into each new object, as it was computed when its class was defined."""
        label, default = f"{kind.__name__}.{name}", field.default
        self.named.add(getattr(field.default_factory, "__name__", ""))
        self.read(Place("", field.default_factory))
        is_computed = is_scalar(default) and not _class_literal(kind, name, is_field=True)
        if re.search("Settings|Config", kind.__name__):
            self._settings += [Place(label, default)] * is_computed
            return
        if is_computed:
            self.read(Place(label, default))
        parts = [field.annotation, *field.metadata] if hasattr(field, "annotation") else []
        for part in parts:  # which grows. Pydantic checks a value against each.
            parts += get_args(part)
        self._meet_all(p for p in parts if issubclass(type(p), type) and is_projects(p))
        if rules := [p for p in parts if form_of(p) != "namespace" and _is_rule(p)]:
            self.read(Place(f"{label}.rules", rules))

    def _names_in(self, space: _Space) -> list[str]:
        """Also what a library may call, or a later tool, on an object that this one makes."""
        is_class = type(space.holder) is not dict
        members = contents(space.holder)
        names = members.keys() & self.named
        if ANY in self.named:
            names.update(name for name in members if (self.subject.entry or "") in name)
        if is_class:
            names.update(special_names(space.holder))
            if space.made and (self.stores or _bases(space.kind)):
                names.update(name for name in members if hasattr(type(members[name]), "__get__"))
        names -= {"__annotate__", "__annotate_func__"}  # from Python 3.14, for annotations
        return sorted(names if space.made else names - _MAKERS)

    def _read_member(self, space: _Space, name: str) -> None:
        cls, kind, owner, _ = space
        if type(cls) is dict:
            self.read(self.global_(cls, name))
            return
        value = vars(cls).get(name)
        is_method = callable(value) and hasattr(type(value), "__get__")
        if name not in slots(cls) and (is_method or name[-1] != "_"):
            member = self.step(Place("", cls), name, f"{kind.__name__}.{name}")
            member.literal = _class_literal(kind, name)
            self.read_all(self._bound(member, owner, kind))
            if type(value) is property:
                self.call(Place("", value.fset), _Call(([owner],)))

    # Calling

    def call(self, callee: Place, call: _Call) -> list[Place] | None:
        """What it may return. `None` if we can't see what it does with its arguments."""
        value, kind, form = callee.value, type(callee.value), form_of(callee.value)
        if value is os.getenv or (value is dict.get and callee.owner):
            table, (key, *default) = callee.owner or VARIABLES, call.args or ([LOST],)
            self.read_all(key)
            return [self.item(table, _key_of(key, table)), *_Call((*default,), call.named).places()]
        if value is importlib.import_module and len(call.places()) == 1:
            self.read_all(call.places())
            key = _key_of(call.places(), LOST)
            return [self.module(key) if type(key) is str else self._lose(Place("", sys.modules))]
        if value is ContextVar.get and callee.owner:
            return [callee.owner, *call.places()]
        if callee.owner:
            return self._call_with(replace(callee, owner=None), _Call(([callee.owner],)), call)
        if issubclass(kind, partial):
            args = [[Place(callee.name and ANY, arg, callee.public)] for arg in value.args]
            given = Place("", value.keywords, callee.public)
            named = {k: [self.step(given, k, callee.name and k)] for k in value.keywords}
            return self._call_with(replace(callee, value=value.func), _Call((*args,), named), call)
        if kind is MethodType:
            is_first = callee.public and "self" not in self.places
            name = "self" if is_first else callee.name and f"{callee.name}.__self__"
            owner = Place(name, value.__self__, callee.public)
            owner = self._first.setdefault(id(owner.value), owner) if name else owner
            self.places.setdefault(owner.name, owner)
            return self.call(replace(callee, value=value.__func__, public=False, owner=owner), call)
        if is_projects_function(value):
            return self._enter(callee, call)
        if form == "object" and is_projects(kind) and callable(value):
            self.places.setdefault(callee.name, callee)
            return self.call_all(self.attribute(callee, "__call__"), call)
        if form != "namespace" and (inner := wrapped_in(value)):
            results = self.call_all([replace(callee, value=fn) for fn in inner], call)
            if kind is CACHED and results:
                return self._cached(callee, results)
            self.read_all(results)  # since a library's wrapper may do anything with them
            return results and [LOST]
        if issubclass(kind, type) and _is_settings(value) and not (call.args or call.named):
            self._meet(value, made=True)
            self.watch(VARIABLES, read=True)
            made = Place(name := f"{value.__name__}()", _attempt(value), holder=LOST, key=name)
            return [self.memo(made, is_table=False)]
        if form not in ("code", "opaque"):
            self.read(callee, "passed")
        elif value is not ABSENT:
            self._uses_library(
                (value if kind in (FunctionType, BuiltinMethodType) else kind).__module__
            )
        return None

    def _call_with(self, callee: Place, bound: _Call, call: _Call) -> list[Place] | None:
        """With the arguments that a method or a partial has bound."""
        call = _Call(bound.args + call.args, {**bound.named, **call.named}, call.is_tool)
        if (results := self.call(callee, call)) is None:
            for at, place in enumerate(bound.places()):
                name = f"{callee.name}.args{at}" if place.name == ANY else place.name
                self.read(replace(place, name=name), "passed")
        return results

    def call_all(self, callees: list[Place], call: _Call) -> list[Place] | None:
        """Any of them may be the one."""
        results = [self.call(callee, call) for callee in callees]
        if results and all(places is not None for places in results):
            return [place for places in results for place in places or [LOST]]
        self.read_all(place for places in results for place in places or ())
        return None

    def _cached(self, cache: Place, results: list[Place]) -> list[Place]:
        """A getter that has not run yet is run for its value, if all it does is read settings."""
        fn, name = cache.value.__wrapped__, f"{cache.name or cache.value.__name__}()"
        self.watch(cache := Place(name, cache.value))
        held = self.memo(self.step(cache, VALUE, name), is_table=False)
        if not is_getter(cache.value) or self.subject.fn is fn or self.subject.fn is cache.value:
            return [*results, Place("", ABSENT, holder=held)]
        if held.value is not ABSENT:
            return [held]
        if self.subject.is_getter or not self._only_reads_settings(fn):
            return [*results, held]
        self.pure.add(id(cache.value))
        return [replace(held, value=_attempt(fn))]

    def _only_reads_settings(self, fn: Any) -> bool:
        if fn not in self._getters:
            alone = Reach(Subject(fn, is_getter=True), self._memory, self.view)
            self._getters[fn] = not (
                alone.libraries - _PURE or alone.stores or alone.named & _IMPURE
            )
        return self._getters[fn]

    def _enter(self, callee: Place, call: _Call) -> list[Place] | None:
        function: FunctionType = callee.value
        given = [(p.name, id(p.value), p.key if not p.holder else 0) for p in call.places()]
        key = function, bool(callee.name), (*given, *map(len, call.args), *call.named)
        if key in self._open:
            self._open[key] = True
        if key in self._returned or key in self._open:
            return self._returned.get(key, [LOST])
        if self.subject.is_getter and self.libraries - _PURE:  # which settles it
            return None
        if len(self._open) >= _MAX_OPEN:
            self._deferred.append(callee)
            return None
        self.functions[code := id(function.__code__)] = function
        self._calls[code] += 1
        if self._calls[code] > _MAX_CALLS and given:
            self.read_all(self._enter(callee, _Call()))
            return None
        self._open[key] = False
        if call.is_tool and self.contexts and (inner := vars(function).get("__wrapped__")):
            self.read_all(self.call(replace(callee, value=inner), call._replace(is_tool=False)))
        returned = self._returned[key] = _distinct(_Frame(self, callee, call).follow())
        self.read_all(returned if self._open.pop(key) else ())
        return returned


class _Frame:
    """One function's source, with its names standing for places."""

    def __init__(self, reach: Reach, callee: Place, call: _Call) -> None:
        function = self._function = callee.value
        self._reach, self._callee, self._syntax = reach, callee, syntax_of(function)
        code = self._code = function.__code__
        self._summary = summary(self._syntax[1] if self._syntax else code)
        self._scope: dict[str, list[Place]] = {}
        count, size = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
        names, entry = code.co_varnames[:size], reach.subject.entry
        given = dict(zip(names[:count], call.args, strict=False)) | dict(call.named)
        defaults = dict(zip(names[:count][::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        for name in names:
            places = self._scope[name] = self._renamed(name, given.get(name, [LOST]))
            if call.is_tool and name not in given:  # a dispatcher's first is the tool's name
                places[0] = Place("", ABSENT, key=Argument(name) if entry is None else entry)
                entry = entry and ABSENT
            is_written = call.is_tool or name in self._summary.constants
            if name in defaults.keys() - given and not (is_written and is_scalar(defaults[name])):
                places.append(Place(self._within(name), defaults[name], callee.public))
            if name in self._summary.rebound:
                places.append(LOST)
        # What `*args` and `**kwargs` hold is followed only where they are simply passed on.
        self._spread = code.co_varnames[size : size + (code.co_flags & SPREADS).bit_count()]
        more = (self._renamed(f"args{n}", places) for n, places in enumerate(call.args[count:]))
        self._rest = _Call((*more,), {k: v for k, v in call.named.items() if k not in names})

    def _renamed(self, name: str, places: list[Place]) -> list[Place]:
        """A partial's positional arguments are named by their parameters."""
        named = [replace(place, name=name) if place.name == ANY else place for place in places]
        self._reach.places.update((name, place) for place in named if place.name == name)
        return named

    def _within(self, name: str) -> str:
        callee = self._callee
        return callee.name and (name if callee.public else f"{callee.name}.{name}")

    def follow(self) -> list[Place]:
        """Gives what it may return."""
        reach, code = self._reach, self._code
        reach.named |= self._summary.names
        if not self._syntax:  # so it may read all that it names
            reach.libraries.add(ANY)
            for name in (*code.co_varnames, *code.co_freevars, *sorted(global_names(code))):
                reach.read_all(self._name(name))
        return [place for node, how in self._summary.uses for place in self._use(node, how)]

    def _use(self, node: ast.AST, how: How) -> list[Place]:
        reach = self._reach
        match node:
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.Compare(key, [ast.In() | ast.NotIn()], [table]):
                reach.read_all(self._items(table, key, THERE), "there")
            case ast.Name() | ast.Attribute() | ast.Subscript() if how in ("set", "updated"):
                self._store(node, how)
            case ast.Call(ast.Attribute(holder, "setdefault")) if how == "dropped":
                self._add(holder, "setdefault", node)
            case _ if how == "returned":
                return self._eval(node)
            case _:
                reach.read_all(self._eval(node), how)
        return []

    def _eval(self, node: ast.AST) -> list[Place]:
        """The places that an expression may stand for. What is lost on the way is read."""
        reach, places = self._reach, []
        match node:
            case ast.Constant(str() | int() as key):
                return [Place("", ABSENT, key=key)]
            case ast.Name(name):
                places = self._name(name)
            case ast.Attribute(holder, name):
                holders = self._eval(holder)
                self._changes(holder, holders if name in _CHANGERS else [])
                places = [p for each in holders for p in reach.attribute(each, self._mangled(name))]
            case ast.Subscript(table, key):
                places = self._items(table, key, WHOLE)
            case ast.Call():
                places = self._call(node)
            case ast.BoolOp(_, [*tested, last]):
                reach.read_all(places := [p for each in tested for p in self._eval(each)], "tested")
                places = places + self._eval(last)
            case ast.IfExp(test, first, second):
                reach.read_all(self._eval(test), "tested")
                places = self._eval(first) + self._eval(second)
            case ast.Await(inner):
                places = self._eval(inner)
            case _:
                for part, how in uses_in(node):
                    self._use(part, how)
        if node in self._summary.memos:
            return [reach.memo(place, is_table=self._summary.memos[node]) for place in places]
        return places or [LOST]

    def _items(self, table: ast.AST, key: ast.AST, extent: int) -> list[Place]:
        self._reach.read_all(keys := self._eval(key))
        return [self._reach.item(each, _key_of(keys, each), extent) for each in self._eval(table)]

    def _name(self, name: str, *, load: bool = True) -> list[Place]:
        reach, scope = self._reach, self._scope
        if name in self._spread:
            reach.read_all(self._rest.places())
        elif name in scope:
            return scope[name]
        elif name in self._summary.aliases:
            scope[name] = [LOST]
            scope[name] = self._eval(self._summary.aliases[name])
            return scope[name]
        elif name in self._code.co_freevars:
            cell = Place("", closure_of(self._function)[name], self._callee.public)
            return [reach.step(cell, VALUE, self._within(name), load=load)]
        elif name in global_names(self._code):
            return [reach.global_(self._function.__globals__, name, load=load)]
        return [LOST]

    def _mangled(self, name: str) -> str:
        *outer, _ = self._code.co_qualname.split(".")
        is_private = name.startswith("__") and not name.endswith("__") and outer
        return f"_{outer[-1].lstrip('_')}{name}" if is_private else name

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        reach, package = self._reach, self._function.__globals__.get("__package__")
        for alias in node.names:
            name, local = alias.name, alias.asname or alias.name.partition(".")[0]
            if is_from := isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                with suppress(ImportError):
                    name = importlib.util.resolve_name(name, package)
            for each in (name, f"{name}.{alias.name}")[: 1 + is_from]:
                reach.module(each)
            found = Place("", sys.modules.get(name if is_from or alias.asname else local, ABSENT))
            reach.libraries.update([name.partition(".")[0]] * (name not in sys.modules))
            places = reach.attribute(found, alias.name) if is_from else [found]
            self._scope[local] = self._scope.get(local, []) + places

    def _holders(self, node: ast.expr) -> list[Place]:
        """What is about to be changed. A table that makes a missing row need not be read for it."""
        reach, tables = self._reach, [LOST]
        kind: type = dict
        match node:
            case ast.Subscript(table, key):
                tables, kind, parts = self._eval(table), defaultdict, [key]
            case ast.Call(ast.Attribute(table, "setdefault"), parts):
                tables = self._eval(table)
        for each in tables:
            makes_rows = reach.is_table(each) and isinstance(each.value, kind)
            if not makes_rows or each.root in reach.contexts:
                return self._changes(node, self._eval(node))
            reach.watch(each, deep=True)
        reach.read_all(place for part in parts for place in self._eval(part))
        return self._changes(node, [Place("", ABSENT, holder=each) for each in tables])

    def _changes(self, node: ast.expr, places: list[Place]) -> list[Place]:
        if self._code.co_name not in _MAKERS and node not in self._summary.memos:
            self._reach.changed += places
        return places

    def _store(self, target: ast.Name | ast.Attribute | ast.Subscript, how: How) -> None:
        reach, is_memo = self._reach, target in self._summary.memos
        if isinstance(target, ast.Subscript):
            reach.read_all(keys := self._eval(target.slice))
            # `del` and `+=` fail for a key that is not there, unlike `= table.get(key, 0) + 1`.
            needs_key = how == "updated" and "get" not in self._summary.names
            for holder in self._holders(target.value):
                reach.set_item(holder, _key_of(keys, holder), how, needs_key=needs_key)
        elif isinstance(target, ast.Attribute):
            for holder in self._eval(target.value) if is_memo else self._holders(target.value):
                reach.set_attribute(holder, self._mangled(target.attr), how)
        elif target.id in (*global_names(self._code), *self._code.co_freevars):
            for place in self._name(target.id, load=False):
                reach.assign(place, how)
                reach.changed += [Place(place.name, ABSENT)] * (not is_memo)
        elif how == "updated":  # as `+=` changes a list in place
            reach.read_all(self._name(target.id))

    def _call(self, node: ast.Call) -> list[Place]:
        reach, func = self._reach, node.func
        name = func.id if isinstance(func, ast.Name) else getattr(func, "attr", "")
        if f"{name}()" in reach.contexts:  # a framework's, such as `get_config()`
            return reach.contexts[f"{name}()"]
        match node:
            case ast.Call(ast.Name("getattr" | "hasattr"), [holder, asked, *default]):
                reach.read_all(keys := self._eval(asked))
                is_known = type(key := _key_of(keys, LOST)) is str
                reach.named.add(key if is_known else ANY)
                places = [place for each in default for place in self._eval(each)]
                for place in self._eval(holder):
                    is_sure = name == "getattr" and not default
                    reach.read(place, "there" if is_known else "seen", lax=is_sure)
                    places += reach.attribute(place, key) if is_known else [LOST]
                return places
            case ast.Call(ast.Name("globals"), []):
                return [Place("", self._function.__globals__)]
            case ast.Call(ast.Name("locals" | "vars"), []) | ast.Call(ast.Name("eval" | "exec")):
                for each in [*self._scope, *self._summary.aliases]:
                    reach.read_all(self._name(each))
            case ast.Call(ast.Name("type"), [holder]):
                reach.read_all(places := self._eval(holder), "there")
                return [found for place in places for found in reach.attribute(place, "__class__")]
            case ast.Call(ast.Name("isinstance"), parts):
                reach.read_all((place for part in parts for place in self._eval(part)), "there")
                return [LOST]
            case ast.Call(ast.Name("cast"), [_, inner]):
                return self._eval(inner)
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super")))):
                owners = self._name(next(iter(self._code.co_varnames), ""))
                methods = [m for owner in owners for m in reach.attribute(owner, name, every=True)]
                return self._invoke(methods, node)
            case ast.Call(ast.Attribute(holder)) if name in ADDERS:
                return self._add(holder, name, node)
        return self._invoke(self._eval(func), node, "seen" if name in _LOOKERS else "passed")

    def _add(self, holder: ast.expr, name: str, node: ast.Call) -> list[Place]:
        others = [place for place in self._holders(holder) if not self._reach.add_to(place, name)]
        return self._invoke([m for each in others for m in self._reach.attribute(each, name)], node)

    def _invoke(self, callees: list[Place], node: ast.Call, how: How = "passed") -> list[Place]:
        reach, args, named, in_order = self._reach, list[list[Place]](), {}, True
        for arg in node.args:
            inner = arg.value if isinstance(arg, ast.Starred) else arg
            if in_order and inner is arg:
                args.append(self._eval(arg))
            elif in_order and getattr(inner, "id", None) in self._spread:
                args += self._rest.args
            else:
                reach.read_all(self._eval(inner), how)
            in_order &= inner is arg
        for word in node.keywords:
            if word.arg:
                named[word.arg] = self._eval(word.value)
            elif getattr(word.value, "id", None) in self._spread:
                named.update(self._rest.named)
            else:
                reach.read_all(self._eval(word.value), how)
        for callee in callees:
            if form_of(callee.value) in ("code", "object", "namespace"):
                reach.read(callee, "there", lax=True)
        if (results := reach.call_all(callees, call := _Call(tuple(args), named))) is None:
            reach.read_all(call.places(), how)
        return results or [LOST]


def fields_in(kind: type, held: Mapping[Any, Any]) -> list[Any]:
    """Less a method that is patched in place, and what counts only where the code names it."""
    patched = {k for k, v in held.items() if form_of(v) == "code" and hasattr(kind, str(k))}
    others = patched | cached_names(kind)
    return [key for key, value in held.items() if type(value) is not IfNamed and key not in others]


def _key_of(places: list[Place], table: Place) -> Any:
    """Data that a call may change is no key, but a variable's name is often a global."""
    if len(places) != 1:
        return ABSENT
    if table.value is os.environ and type(places[0].value) is str:
        return places[0].value
    return ABSENT if places[0].holder else places[0].key


def _distinct(places: list[Place]) -> list[Place]:
    """Or their number would double at each function that returns what another does."""
    return [*{(p.name, id(p.value), p.slot, id(p.owner)): p for p in places}.values()]


def _row(table: Place, key: Argument) -> Place:
    return Place(f"{table.name}[{key.name}]", ABSENT, holder=table, key=key)


def _clash(known: Place | None, new: Place) -> bool:
    if known is None or known.value is ABSENT or type(new.value) is ContextVar:
        return False
    return known.slot != new.slot and known.value is not new.value


def _attempt(make: Any) -> Any:
    try:
        return make()
    except Exception:  # as when a replay lacks a credential
        return ABSENT


def _bases(kind: type) -> set[str]:
    """The libraries that a class comes from."""
    homes = {str(cls.__module__).partition(".")[0] for cls in kind.__mro__ if not is_projects(cls)}
    return homes - _PLAIN_BASES


def _is_rule(part: Any) -> bool:
    """A constraint, a validator or one of a `Literal`'s choices."""
    return is_scalar(part) or hasattr(type(part), "__dataclass_fields__")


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


def _class_literal(kind: type, name: str, *, is_field: bool = False) -> tuple[Any, ...]:
    """What the source gives a class or its bases, which an object or a subclass may override."""
    for cls in kind.__mro__:
        may_have = is_field or name in vars(cls)  # pydantic takes a field's default off its class
        if may_have and is_projects(cls) and (source := source_of(*home_of(cls))):
            nodes = list(definitions(source, cls))
            if len(nodes) == 1 and name in bindings(nodes[0]):
                return literal_of(source, nodes[0], name)
    return ()
