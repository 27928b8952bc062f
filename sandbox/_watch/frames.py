"""Following one function's source, with its names standing for places among the live objects."""

import ast
import importlib.util
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from sandbox._inspect.attributes import closure_of
from sandbox._inspect.project import in_project
from sandbox._watch.snapshot import ABSENT, VALUE, form_of
from sandbox._watch.source import codes_in, source_of, syntax_of
from sandbox._watch.uses import ADDERS, NO_SOURCE, How, global_names, summary, uses_in, variables_in
from sandbox._watch.values import is_scalar

if TYPE_CHECKING:
    from sandbox._watch.reads import Reach

Path = tuple[str, ...]  # a variable, then attributes and keys alike
Slot = tuple[int, object]  # a holder's id, and a key

ANY = "*"  # a name that is not known yet
_LOOKERS = {"str", "repr", "bool", "format", "isinstance"}  # which have an answer for `None`


class Place(NamedTuple):
    """A value, and how the code came to it. With no path it does not count."""

    path: Path
    value: Any
    public: bool = False  # it is the tool's own and no global, so it may be stored in clear
    literal: tuple[Any, ...] = ()  # what the source says that it is
    is_memo: bool = False  # so it counts only where it is filled
    in_memo: bool = False
    slot: Slot | None = None
    owner: "Place | None" = None  # a method's object


LOST = Place((), ABSENT)


class Argument(NamedTuple):
    """A key that is one of the tool's arguments."""

    name: str


class Call(NamedTuple):
    args: tuple[list[Place], ...] = ()
    named: Mapping[str, list[Place]] = {}
    keys: Mapping[int | str, Any] = {}  # by position or name: a constant, or an `Argument`
    is_tool: bool = False

    def after(self, *first: list[Place]) -> "Call":
        keys = {k + len(first) if isinstance(k, int) else k: v for k, v in self.keys.items()}
        return self._replace(args=(*first, *self.args), keys=keys)

    def places(self) -> list[Place]:
        return [place for places in (*self.args, *self.named.values()) for place in places]


class Frame:
    def __init__(self, reach: "Reach", callee: Place, call: Call) -> None:
        self._reach, self._callee = reach, callee
        self._function: FunctionType = callee.value
        self._syntax = syntax_of(self._function)
        self._summary = summary(self._syntax[1]) if self._syntax else NO_SOURCE
        self._scope: dict[str, list[Place]] = {}
        self._keys: dict[str, Any] = {}
        code = self._function.__code__
        names, count = (
            code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
            code.co_argcount,
        )
        self._bind(names, call)
        # What `*args` and `**kwargs` hold is followed only where they are simply passed on.
        spread = bin(code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).count("1")
        self._spread = code.co_varnames[len(names) : len(names) + spread]
        more = tuple(self._named(f"args{n}", places) for n, places in enumerate(call.args[count:]))
        self._rest = Call(more, {k: v for k, v in call.named.items() if k not in names})

    def _bind(self, names: Sequence[str], call: Call) -> None:
        function, entry = self._function, self._reach.subject.entry
        positional = names[: function.__code__.co_argcount]
        given = dict(zip(positional, call.args, strict=False)) | dict(call.named)
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        for at, name in enumerate(names):
            self._scope[name] = self._named(name, given.get(name, [LOST]))
            key, default = call.keys.get(at, call.keys.get(name, ABSENT)), defaults.get(name)
            if call.is_tool and name not in given:  # a dispatcher's first is the tool's name
                key = Argument(name) if entry is None else ABSENT if self._keys else entry
            is_plain = is_scalar(default) and (call.is_tool or name in self._summary.constants)
            if name in defaults and name not in given and self._callee.path and not is_plain:
                self._scope[name].append(Place(self._within(name), default, self._callee.public))
            if name in self._summary.rebound:
                self._scope[name].append(LOST)
            elif key is not ABSENT:
                self._keys[name] = key

    def _named(self, name: str, places: list[Place]) -> list[Place]:
        """A partial's positional arguments are named by their parameters."""
        named = [p._replace(path=(name,)) if p.path == (ANY,) else p for p in places]
        self._reach.places |= {place.path: place for place in named if place.path == (name,)}
        return named

    def _within(self, name: str) -> Path:
        return self._callee.path and (
            (name,) if self._callee.public else (*self._callee.path, name)
        )

    def follow(self) -> list[Place]:
        """Gives what it may return."""
        reach, code = self._reach, self._function.__code__
        reach.named |= self._summary.attributes
        if not self._syntax:  # so it may read all that it names
            reach.libraries.add(ANY)
            reach.named.update(name for each in codes_in(code) for name in each.co_names)
            for name in (
                *code.co_varnames,
                *code.co_cellvars,
                *code.co_freevars,
                *sorted(global_names(code)),
            ):
                reach.read_all(self._name(name))
        return [place for node, how in self._summary.uses for place in self._use(node, how)]

    def _use(self, node: ast.AST, how: How) -> list[Place]:
        reach = self._reach
        match node:
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.Compare(key, [ast.In() | ast.NotIn()], [table]):
                self._use_all(key)
                for place in self._eval(table):
                    reach.read_all(reach.item(place, self._key(key, place), there=True), "there")
            case ast.Name() | ast.Attribute() | ast.Subscript() if how in ("set", "updated"):
                self._store(node, how)
            case ast.Call(ast.Attribute(holder, name)) if how == "dropped" and name in ADDERS:
                places = self._holders(holder)
                others = [place for place in places if not reach.add_to(place, name)]
                self._invoke([m for place in others for m in reach.attribute(place, name)], node)
            case _ if how == "returned":
                return self._eval(node)
            case _:
                places = self._eval(node)
                for place in places:
                    reach.read(place, "there" if how == "dropped" else how, lax=how == "dropped")
        return []

    def _use_all(self, node: ast.AST) -> None:
        for part, how in uses_in(node):
            self._use(part, how)

    def _eval(self, node: ast.AST) -> list[Place]:
        """The places that an expression may stand for. What is lost on the way is read."""
        reach, places = self._reach, []
        match node:
            case ast.Name(name):
                places = self._name(name)
            case ast.Attribute(holder, name):
                for place in self._eval(holder):
                    places = places + (reach.attribute(place, self._mangled(name)) or [LOST])
            case ast.Subscript(holder, key):
                self._use_all(key)
                for place in self._eval(holder):
                    places = places + (reach.item(place, self._key(key, place)) or [LOST])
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
                self._use_all(node)
        if node in self._summary.memos:
            return [reach.memo(place, is_table=self._summary.memos[node]) for place in places]
        return places or [LOST]

    def _key(self, node: ast.AST, table: Place = LOST) -> Any:
        match node:
            case ast.Constant(str() | int() as key):
                return key
            case ast.Name(name) if table.value is os.environ and name not in self._keys:
                return self._eval(node)[0].value  # a constant of the module's
            case ast.Name(name):
                return self._keys.get(name, ABSENT)
        return ABSENT

    def _name(self, name: str) -> list[Place]:
        reach, function, scope = self._reach, self._function, self._scope
        if name in self._spread:
            reach.read_all(self._rest.places())
        elif name in scope:
            return scope[name]
        elif name in self._summary.aliases:
            scope[name] = []
            scope[name] = self._eval(self._summary.aliases[name])
        elif name in function.__code__.co_freevars:
            cell = Place((), closure_of(function)[name], self._callee.public)
            scope[name] = [reach.step(cell, VALUE, self._within(name))]
        elif name in global_names(function.__code__):
            scope[name] = [reach.global_(function.__globals__, name)]
        return scope.get(name, [])

    def _mangled(self, name: str) -> str:
        *outer, _ = self._function.__code__.co_qualname.split(".")
        is_private = name.startswith("__") and not name.endswith("__") and outer
        return f"_{outer[-1].lstrip('_')}{name}" if is_private else name

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        """Nothing is imported. A replay may lack the module, so its variables count for it."""
        reach, package = self._reach, self._function.__globals__.get("__package__")
        for alias in node.names:
            name, local = alias.name, alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    name = importlib.util.resolve_name(
                        "." * node.level + (node.module or ""), package
                    )
            found = [Place((), sys.modules.get(name, ABSENT))]
            if isinstance(node, ast.ImportFrom):
                found = reach.attribute(found[0], alias.name) or [Place((), None)]
            for module in (name, f"{name}.{alias.name}"):
                space = getattr(reach.step(Place((), sys.modules), module).value, "__dict__", {})
                source = in_project(file := space.get("__file__", "")) and source_of(file, space)
                reach.read_all(map(reach.variable, variables_in(source.tree) if source else ()))
            if found[0].value is ABSENT:
                reach.unloaded.add(name)
                reach.libraries.add(name.partition(".")[0])
                found = [LOST]
            elif isinstance(node, ast.Import) and not alias.asname:
                found = [Place((), sys.modules[local])]
            self._scope[local] = self._scope.get(local, []) + found

    def _holders(self, node: ast.expr) -> list[Place]:
        """What is about to be changed. A table that makes a missing row need not be read for it."""
        reach = self._reach
        kind: type | None = None
        match node:
            case ast.Subscript(table, key):
                kind, parts = defaultdict, [key]
            case ast.Call(ast.Attribute(table, "setdefault"), parts):
                kind = dict
        tables = self._eval(table) if kind else []
        if kind and all(
            issubclass(type(t.value), kind) and not reach.is_injected(t) for t in tables
        ):
            for part in parts:
                self._use_all(part)
            for place in tables:
                reach.watch(place, deep=True)
            places = [LOST]
        else:
            places = self._eval(node)
        is_self = getattr(node, "id", "self") == "self"
        if (
            self._function.__name__ not in ("__init__", "__post_init__")
            and node not in self._summary.memos
        ):
            reach.stores |= is_self or any(place.value is not ABSENT for place in places)
            lost_self = LOST in places and ast.unparse(node).partition(".")[0] == "self"
            reach.changes_memo |= lost_self or any(place.in_memo for place in places)
        return places

    def _store(self, target: ast.Name | ast.Attribute | ast.Subscript, how: How) -> None:
        reach, code, is_memo = self._reach, self._function.__code__, target in self._summary.memos
        places: list[Place] = []
        if isinstance(target, ast.Subscript):
            self._use_all(target.slice)
            # `del` and `+=` fail for a key that is not there, unlike `= table.get(key, 0) + 1`.
            needs_key = how == "updated" and "get" not in self._summary.attributes
            for holder in self._holders(target.value):
                reach.set_item(holder, self._key(target.slice), how, needs_key=needs_key)
        elif isinstance(target, ast.Attribute):
            holders = self._eval(target.value) if is_memo else self._holders(target.value)
            places = [reach.set_attribute(each, self._mangled(target.attr)) for each in holders]
        elif target.id in (*global_names(code), *code.co_freevars):
            places, reach.stores = self._name(target.id), reach.stores or not is_memo
        elif how == "updated":  # as `+=` changes a list in place
            reach.read_all(self._name(target.id))
        for place in places:
            reach.assign(reach.memo(place, is_table=False) if is_memo else place, how)

    def _call(self, node: ast.Call) -> list[Place]:
        reach, func = self._reach, node.func
        name = func.id if isinstance(func, ast.Name) else getattr(func, "attr", "")
        if f"{name}()" in reach.contexts:  # a framework's, such as `get_config()`
            return reach.contexts[f"{name}()"]
        match node:
            case ast.Call(ast.Name("getattr" | "hasattr"), [holder, asked, *default]):
                return self._getattr(
                    holder, asked, default, is_sure=name == "getattr" and not default
                )
            case ast.Call(ast.Name("globals"), []):
                return [Place((), self._function.__globals__)]
            case ast.Call(ast.Name("locals" | "vars"), []) | ast.Call(ast.Name("eval" | "exec")):
                reach.read_all(
                    p for each in [*self._scope, *self._summary.aliases] for p in self._name(each)
                )
            case ast.Call(ast.Name("type"), [holder]):
                reach.read_all(places := self._eval(holder), "there")
                return [found for place in places for found in reach.attribute(place, "__class__")]
            case ast.Call(ast.Name("cast"), [_, inner]):
                return self._eval(inner)
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super")))):
                owners = self._name(next(iter(self._function.__code__.co_varnames), ""))
                return self._invoke(
                    [m for o in owners for m in reach.attribute(o, name, every=True)], node
                )
            case ast.Call(ast.Attribute(holder, "get"), [key, *_]):
                places, callees = [], []
                for place in self._eval(holder):
                    if place.value is os.environ or reach.is_table(place.value):
                        places += reach.item(place, self._key(key, place)) or [LOST]
                    else:
                        callees += reach.attribute(place, "get") or [LOST]
                return places + self._invoke(callees, node)
        callees = self._eval(func)
        if callees[0].value is os.getenv and node.args:
            environ = Place((), os.environ)
            return self._invoke([], node) + reach.item(environ, self._key(node.args[0], environ))
        if name == "chdir":
            reach.moves()
        return self._invoke(callees, node, "seen" if name in _LOOKERS else "passed")

    def _getattr(
        self, holder: ast.expr, asked: ast.expr, default: list[ast.expr], *, is_sure: bool
    ) -> list[Place]:
        reach, key = self._reach, self._key(asked)
        self._use_all(asked)
        reach.named.add(key if type(key) is str else ANY)
        places = [place for each in default for place in self._eval(each)]
        for place in self._eval(holder):
            reach.read(place, "there" if type(key) is str else "seen", lax=is_sure)
            places += (reach.attribute(place, key) if type(key) is str else []) or [LOST]
        return places

    def _invoke(self, callees: list[Place], node: ast.Call, how: How = "passed") -> list[Place]:
        reach, args, named, keys = self._reach, list[list[Place]](), {}, dict[int | str, Any]()
        spread = [at for at, arg in enumerate(node.args) if isinstance(arg, ast.Starred)]
        for at, arg in enumerate(node.args):
            inner = arg.value if isinstance(arg, ast.Starred) else arg
            if not spread or at < spread[0]:
                args, keys[at] = [*args, self._eval(arg)], self._key(arg)
            elif at == spread[0] and getattr(inner, "id", None) in self._spread:
                args += self._rest.args
            else:
                reach.read_all(self._eval(inner), how)
        for word in node.keywords:
            if word.arg:
                named[word.arg], keys[word.arg] = self._eval(word.value), self._key(word.value)
            elif getattr(word.value, "id", None) in self._spread:
                named.update(self._rest.named)
            else:
                reach.read_all(self._eval(word.value), how)
        call = Call(tuple(args), named, {at: key for at, key in keys.items() if key is not ABSENT})
        for callee in callees:
            if form_of(callee.value) in ("code", "object", "namespace"):
                reach.read(callee, "there", lax=True)
        if (results := reach.call_all(callees, call)) is None:
            reach.read_all(call.places(), how)
        return results or [LOST]
