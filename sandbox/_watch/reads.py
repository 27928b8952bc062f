"""The scalars that a tool reads from its object, closure, partial or context.

The source says which names it reads, and the live objects say what lies there. Calls are followed
into the project's own functions and methods. None of the user's code runs.
"""

import ast
import builtins
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from sandbox._inspect.attributes import attributes_of, closure_of
from sandbox._inspect.project import in_project, is_projects
from sandbox._watch.snapshot import SCALARS
from sandbox._watch.source import Function, syntax_of

Path = tuple[str, ...]  # a variable, then attributes and keys alike

ABSENT: Any = object()
_ANY = "*"  # a key that is known only at run time
_BUILTINS = vars(builtins)
_SHOWING = {"str", "repr", "format", "vars", "dict", "list", "tuple"}  # which read a whole object
_PASSES_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_MAX_FIELDS, _MAX_DEPTH, _MAX_CALLS = 32, 3, 500


class Place(NamedTuple):
    """`value` is what `holder` has under `step`. What a module's globals hold has no `path`."""

    path: Path
    value: Any
    holder: Any = None
    step: str = ""


class Reads:
    """`entry` is the tool's name, by which a dispatcher looks it up."""

    def __init__(
        self, fn: object, entry: str, contexts: Mapping[str, Any], skip: Callable[[Any], bool]
    ) -> None:
        self.scalars: dict[Path, Place] = {}
        self._entry, self._skip = entry, skip
        self._package: str | None = None  # the tool's own, even if that is installed
        self.passed: list[Place] = []
        self._entered: set[object] = set()
        self.contexts = {name: [Place((name,), value)] for name, value in contexts.items()}
        self._call(Place(("self",), fn), [], self.contexts)

    def still_hold(self) -> bool:
        """Far quicker than looking again."""
        return all(held(place.holder, place.step) is place.value for place in self.passed)

    def _call(
        self, callee: Place, args: list[list[Place]], keywords: dict[str, list[Place]]
    ) -> bool:
        """Whether there was source to follow."""
        value, kind = callee.value, type(callee.value)
        if issubclass(kind, functools.partial):
            given = [[Place((_ANY,), arg)] for arg in value.args]
            named = {name: [Place((name,), arg)] for name, arg in value.keywords.items()}
            return self._call(callee._replace(value=value.func), given + args, named | keywords)
        if kind is MethodType:
            owner = [Place(callee.path and ("self",), value.__self__)]
            return self._call(callee._replace(value=value.__func__), [owner, *args], keywords)
        if kind is FunctionType:
            return self._enter(value, bool(callee.path), args, keywords)
        if wrapped := attributes_of(value).get("__wrapped__"):
            return self._call(callee._replace(value=wrapped), args, keywords)
        return not issubclass(kind, type) and self._member(callee, "__call__", args, keywords)

    def _member(
        self, owner: Place, name: str, args: list[list[Place]], keywords: dict[str, list[Place]]
    ) -> bool:
        """Follow a method or a property, and those that it overrides, as it may call `super()`."""
        followed = False
        for cls in type(owner.value).__mro__:
            member, first = vars(cls).get(name), [[owner]]
            if isinstance(member, staticmethod | classmethod):
                member, first = member.__func__, [[]] * isinstance(member, classmethod)
            elif isinstance(member, property | functools.cached_property):
                member = member.fget if isinstance(member, property) else member.func
            is_function = type(member) is FunctionType or "__wrapped__" in attributes_of(member)
            if is_function and not self._skip(owner.value):
                followed |= self._call(Place((), member), first + args, keywords)
        return followed

    def _enter(
        self,
        fn: FunctionType,
        bound: bool,
        args: list[list[Place]],
        keywords: dict[str, list[Place]],
    ) -> bool:
        given = [place for places in (*args, *keywords.values()) for place in places]
        key = fn, *((place.path, id(place.value)) for place in given if not is_scalar(place.value))
        if key in self._entered or len(self._entered) > _MAX_CALLS:
            return True
        self._entered.add(key)
        inner = vars(fn).get("__wrapped__")
        followed = inner is not None and self._call(Place(("self",) * bound, inner), args, keywords)
        package = str(fn.__globals__.get("__name__")).partition(".")[0]
        self._package = self._package or package
        if not (in_project(fn.__code__.co_filename) or package == self._package):
            return followed
        code = fn.__code__
        names, scope = code.co_varnames[: code.co_argcount], dict(keywords)
        defaults = dict(zip(reversed(names), reversed(fn.__defaults__ or ()), strict=False))
        for name, default in (defaults | (fn.__kwdefaults__ or {})).items():
            if bound and not is_scalar(default):  # which is an argument like any other
                scope.setdefault(name, [Place((name,), default)])
        for name, places in zip(names, args, strict=False):
            scope[name] = [p._replace(path=(name,)) if p.path == (_ANY,) else p for p in places]
        for name, cell in closure_of(fn).items():
            scope[name] = list(self._step(Place((), cell), "", (name,) * bound))
            if code.co_flags & _PASSES_ON and type(scope[name][0].value) is FunctionType:
                self._call(scope[name][0], args, keywords)  # as a decorator's wrapper does
        syntax = syntax_of(fn)
        # With no source to say what it reads, it may read all that it is given.
        uses = _uses(syntax[1]) if syntax else [_Use([(name,)], "whole") for name in scope]
        self._run(fn, uses, scope)
        return True

    def _run(self, fn: FunctionType, uses: list["_Use"], scope: dict[str, list[Place]]) -> None:
        def resolve(paths: list[Path]) -> Iterator[tuple[Place, Path]]:
            for name, *steps in paths:
                for root in scope[name] if name in scope else self._outside(fn, name):
                    yield self._walk(root, tuple(_mangled(step, fn) for step in steps))

        def arrive(paths: list[Path]) -> list[Place]:
            return [place for place, rest in resolve(paths) if not rest]

        tested = {place.path for use in uses if use.how == "tested" for place in arrive(use.paths)}
        for use in uses:
            args = [arrive(paths) for paths in use.args]
            keywords = {name: arrive(paths) for name, paths in use.keywords.items()}
            followed = False
            for place, rest in resolve(use.paths):
                if is_scalar(place.value):
                    self._read(place)
                    if place.value is None and place.path and place.path in tested:
                        self._read(place._replace(path=place.path + rest))  # a guest is not Ann
                elif rest:
                    called = (args, keywords) if len(rest) == 1 else ([], {})
                    followed |= self._attribute(place, rest[0], *called)
                elif callable(place.value):
                    followed |= self._call(place, args, keywords)
                elif use.how == "whole" and not issubclass(type(place.value), dict):
                    self._read(place)
            if not followed and not (use.paths and use.paths[0][0] in _BUILTINS):
                for place in (place for places in (*args, *keywords.values()) for place in places):
                    self._read(place)

    def _outside(self, fn: FunctionType, name: str) -> list[Place]:
        """A global, or the context that a framework's function such as `get_config()` gives."""
        if name.endswith("()"):
            return self.contexts.get(name, [])
        is_global = name in fn.__globals__ and name not in fn.__code__.co_varnames
        return [Place((), fn.__globals__[name], None, name)] if is_global else []

    def _attribute(
        self, owner: Place, name: str, args: list[list[Place]], keywords: dict[str, list[Place]]
    ) -> bool:
        """What an object does not hold itself: a method, a property or its class's own value."""
        if self._member(owner, name, args, keywords):
            return True
        kind = type(owner.value)
        inherited = next((vars(cls)[name] for cls in kind.__mro__ if name in vars(cls)), ABSENT)
        if is_scalar(inherited):
            if owner.path and self._is_open(owner) and not name.isupper():  # a constant is code
                self._read(Place((*owner.path, name), inherited, owner.value, name))
                self.passed.append(Place(owner.path, ABSENT, owner.value, name))
        elif kind is tuple or (inherited is not ABSENT and _is_record(kind)):
            self._read(owner)  # as by an index, or by model_dump()
        return False

    def _walk(self, place: Place, steps: Path) -> tuple[Place, Path]:
        """As far along `steps` as data leads, and the steps that are left."""
        for at, step in enumerate(steps):
            kind = type(place.value)
            if kind is ContextVar and step == "get":
                (current,) = self._step(place, "", place.path or (place.step,))
                return self._walk(current, steps[at + 1 :])
            if step == _ANY:
                step = self._entry
                if (tool := held(place.value, step)) is ABSENT or is_scalar(tool):
                    return place, (step, *steps[at + 1 :])
            if not self._is_open(place) or not (found := list(self._step(place, step))):
                return place, steps[at:]
            (place,) = found
        return place, ()

    def _step(self, place: Place, step: str, path: Path | None = None) -> Iterator[Place]:
        value = held(place.value, step)
        path = place.path and (*place.path, step) if path is None else path
        found = Place(path, value, place.value, step)
        if path:
            self.passed.append(found)
        if value is not ABSENT:
            yield found
        elif issubclass(type(place.value), dict) and not hasattr(type(place.value), step):
            yield found._replace(value=None)  # as get() gives

    def _is_open(self, place: Place) -> bool:
        """What is installed is a client, whose insides are no concern of ours."""
        kind = type(place.value)
        if self._skip(place.value):
            return False
        ours = is_projects(kind) or kind.__module__.partition(".")[0] == self._package
        return ours or issubclass(kind, dict | SimpleNamespace | ModuleType)

    def _read(self, place: Place, depth: int = 0) -> None:
        """Note a scalar, or those in an object or a small dict that is used as a whole."""
        value = place.value
        if not place.path or place.path == (_ANY,):
            return
        if is_scalar(value):
            path = place.path
            while (known := self.scalars.setdefault(path, place)).value is not value:
                if known.holder is place.holder:
                    break
                path = (f"{path[0]}'", *path[1:])  # another closure's variable of that name
        elif depth < _MAX_DEPTH and (type(value) is tuple or self._is_open(place)):
            names = dict.keys(value) if issubclass(type(value), dict) else _fields(value)
            if type(value) is ModuleType:
                return
            for name in list(names) if len(names) <= _MAX_FIELDS else ():
                for field in self._step(place, name) if type(name) is str else ():
                    self._read(field, depth + 1)


def held(holder: Any, step: str) -> Any:
    kind = type(holder)
    if kind is CellType or kind is ContextVar:
        try:
            return holder.cell_contents if kind is CellType else holder.get()
        except (ValueError, LookupError):  # not set yet
            return None
    if issubclass(kind, dict) and (kind is dict or dict.__contains__(holder, step)):
        return dict.get(holder, step, ABSENT)
    return _fields(holder).get(step, ABSENT)


def is_scalar(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return len(value) <= _MAX_FIELDS and all(map(is_scalar, value))
    return issubclass(kind, SCALARS) or kind.__name__ == "ObjectId"


def _is_record(kind: type) -> bool:
    declared = "__dataclass_fields__", "__pydantic_fields__", "__attrs_attrs__", "_fields"
    return kind is SimpleNamespace or any(hasattr(kind, name) for name in declared)


def _mangled(step: str, fn: FunctionType) -> str:
    is_private = step.startswith("__") and not step.endswith("__") and "." in fn.__qualname__
    return f"_{fn.__qualname__.split('.')[-2].lstrip('_')}{step}" if is_private else step


def _fields(value: Any) -> Mapping[str, Any]:
    if issubclass(type(value), tuple):
        names = getattr(value, "_fields", None) or map(str, range(_MAX_FIELDS + 1))
        return dict(zip(names, value, strict=False))
    return attributes_of(value)


class _Use(NamedTuple):
    """A name that a function reads, or calls with arguments. An alias gives it several paths."""

    paths: list[Path]
    how: str = "part"  # or "whole", or "tested" for being there at all
    args: tuple[list[Path], ...] = ()
    keywords: Mapping[str, list[Path]] = {}


@functools.cache
def _uses(function: Function) -> list[_Use]:
    body: list[ast.AST] = [*function.body] if isinstance(function.body, list) else [function.body]
    aliases: dict[str, list[Path]] = defaultdict(list)

    def paths(node: ast.AST) -> list[Path]:
        match node:
            case ast.Name(name):
                return [(name,), *aliases.get(name, ())]
            case ast.Call(ast.Name("super")):
                return [("self",)]
            case ast.Call(ast.Attribute(holder, "get"), []):
                return [(*path, "get") for path in paths(holder)]
            case ast.Attribute(holder, key):
                return [(*path, key) for path in paths(holder)]
            case (
                ast.Subscript(holder, index)
                | ast.Call(ast.Attribute(holder, "get"), [index, *_])
                | ast.Call(ast.Name("getattr"), [holder, index, *_])
            ):
                text = index.value if isinstance(index, ast.Constant) else None
                return [(*path, text if type(text) is str else _ANY) for path in paths(holder)]
            case (
                ast.Call(ast.Name("cast"), [_, inner])
                | ast.NamedExpr(_, inner)
                | ast.Starred(inner)
            ):
                return paths(inner)
            case ast.Await(inner):
                return paths(inner)
            case ast.Call(ast.Name(name)):
                return [(f"{name}()",)]  # by which a framework may give its context
            case ast.BoolOp(_, choices):
                return [path for choice in choices for path in paths(choice)]
            case ast.IfExp(_, first, second):
                return paths(first) + paths(second)
        return []

    uses: list[_Use] = []
    # In the order written, so that an alias comes before its use.
    pending: list[tuple[ast.AST, ast.AST | None, str]] = [(n, None, "whole") for n in body[::-1]]
    while pending:
        node, parent, how = pending.pop()
        parts, others = list(ast.iter_child_nodes(node)), dict[ast.AST, str]()
        match node:
            case (
                ast.Assign([ast.Name(name)], value)
                | ast.AnnAssign(ast.Name(name), _, ast.expr() as value)
                | ast.NamedExpr(ast.Name(name), value)
            ):
                aliases[name] = [*aliases[name], *paths(value)][:8]
                parts, others = [value], {value: "part"}
            case ast.Dict(keys, values) if None in keys:
                spread = (value for key, value in zip(keys, values, strict=True) if key is None)
                uses.append(_Use([], "part", tuple(map(paths, spread))))
            case ast.Call(func, args, keywords):
                named = {word.arg or "**": paths(word.value) for word in keywords}
                uses.append(_Use(paths(func), "part", tuple(map(paths, args)), named))
                parts = [func, *args, *(word.value for word in keywords)]
                shows = isinstance(func, ast.Name) and func.id in _SHOWING
                others = dict.fromkeys([func] if shows else parts, "part")
            case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test):
                others = dict.fromkeys(parts, "part") | {test: "tested"}
            case ast.BoolOp() | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                others = dict.fromkeys(parts, "tested")
            case ast.withitem() | ast.Await():
                others = dict.fromkeys(parts, "part")
        is_set = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        goes_on = isinstance(parent, ast.Attribute | ast.Subscript) and node is parent.value
        if not (is_set or goes_on) and (found := paths(node)):
            uses.append(_Use(found, how))
        pending += ((part, node, others.get(part, "whole")) for part in reversed(parts))
    return uses
