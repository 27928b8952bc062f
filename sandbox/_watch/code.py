"""A digest of a tool's source, and of the project's helpers, classes and constants that it uses.

Names are followed through the source, so a constant counts by how it is written and a module that
the tool imports late counts before it is loaded. Live values are followed too, but only to find
more source: the class of `self.db`, or the functions that a decorator put in a table.
"""

import ast
import functools
import gc
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from sandbox._inspect.attributes import attributes_of, by_class, closure_of, instance_dict
from sandbox._inspect.project import (
    home_of,
    in_project,
    is_client,
    is_projects,
    is_projects_function,
)
from sandbox._inspect.threads import first
from sandbox._watch.source import (
    Chain,
    Found,
    Function,
    Import,
    Source,
    bindings,
    bytecode,
    chain_of,
    lookup,
    source_of,
    syntax_of,
)

_Step = Callable[[str], None]  # to take for a member, given its name

_UNCOUNTED = {"annotation", "returns", "type_comment", "type_params", "ctx", "kind", "simple"}
_UNCOUNTED |= {"is_lazy"}  # from Python 3.15, on every import
_PLAIN_BASES = {"object", "ABC", "Generic", "Protocol"}
# Where an installed wrapper, such as a cache or a framework's tool, keeps its function.
_WRAPPED = ("__wrapped__", "func", "afunc", "coroutine", "fn", "function")
_WRAPPED_TOO = ("_mock_wraps", "_mock_side_effect", "_sa_original_init", "dispatcher")
_PLAIN = {str, int, float, bool, bytes, type(None)}
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_Method = ast.FunctionDef | ast.AsyncFunctionDef
_ANY = "*"  # the attribute that getattr(self, name) names
_SAMPLE, _DEPTH = 16, 4  # how far into data to look for functions


@dataclass(frozen=True, slots=True)
class Code:
    """`parts` has a short digest for each function, class and constant, by its name."""

    name: str
    parts: Mapping[str, str]

    def changes(self, recorded: "Code") -> list[str]:
        """The parts that were edited since `recorded`. A stand-in of another name has none.

        A part that only one side has is no edit: using a new helper changes its caller, whereas
        `db=None` or an installed copy of the app merely hides some source.
        """
        was = recorded.parts if recorded.name == self.name else {}
        return [name for name, digest in self.parts.items() if was.get(name, digest) != digest]


def code_of(fn: object, entry: str | None = None) -> Code | None:
    """`None` if the project has no source for `fn`. Of a table of tools, only `entry` counts."""
    parts = _Search(entry).parts_of(fn)
    return Code(_name_of(fn), parts) if parts else None


def part_of(function: FunctionType) -> tuple[str, str]:
    """A function's name and its own digest: that of its bytecode, where it has no source."""
    name, syntax = function.__code__.co_qualname.replace("<locals>.", ""), syntax_of(function)
    return name, _uses(syntax[1]).digest if syntax else _short(ascii(bytecode(function.__code__)))


def wrapped_in(wrapper: object) -> list[Any]:
    """The functions behind something installed, such as a cache or a framework's tool."""
    own = instance_dict(wrapper)
    found = [own[name] for name in _WRAPPED + _WRAPPED_TOO if callable(own.get(name))]
    found = [fn for fn in found if not (isinstance(fn, type) and issubclass(fn, BaseException))]
    found = [fn for fn in found if not (type(fn) is MethodType and fn.__self__ is wrapper)]
    if type(wrapper) is FunctionType and not found:
        held = gc.get_referents(*closure_of(wrapper).values())
        return [f for f in held if is_projects_function(f.__func__ if type(f) is MethodType else f)]
    if type(own.get("registry")) is MappingProxyType:  # of functools.singledispatch
        return list(own["registry"].values())
    return found[:1] if "__wrapped__" in own else found


@by_class
def special_names(cls: type) -> list[str]:
    """Its members that Python calls without their being named."""
    return [name for name in [*vars(cls)] if name.endswith("__")]


def file_of(fn: Any) -> str:
    """Where a tool's own code is. A client's methods are a library's, though they are wrapped."""
    if issubclass(type(fn), functools.partial):
        return file_of(fn.func)
    owner = fn.__self__ if type(fn) is MethodType else fn
    kind: Any = owner if issubclass(type(owner), type) else type(owner)
    own = fn.__code__.co_filename if type(fn) is FunctionType else home_of(kind)[0]
    if in_project(own):
        return own
    inner = [] if type(fn) is MethodType else list(map(file_of, wrapped_in(fn)))
    return inner[0] if inner else "" if is_client(kind) else own


def _name_of(fn: Any) -> str:
    if issubclass(type(fn), functools.partial):
        return _name_of(fn.func)
    if wrapped := attributes_of(fn.__func__ if type(fn) is MethodType else fn).get("__wrapped__"):
        return _name_of(wrapped)
    return str(getattr(fn, "__qualname__", type(fn).__qualname__))


class _Search:
    """A member of a class or an object counts once any counted code names such an attribute."""

    def __init__(self, entry: str | None) -> None:
        self._entry = entry
        self._digests: dict[str, dict[Path, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._seen: dict[tuple[object, ...], object] = {}
        self._named: set[str] = set()
        self._tables: set[str] = set()  # the names that list a dispatcher's tools
        self._groups: list[tuple[Any, _Step]] = []
        self._pending: list[Callable[[], None]] = []

    def parts_of(self, fn: object) -> dict[str, str]:
        self._value(fn)
        while self._pending:
            self._pending.pop()()
        parts: dict[str, set[str]] = defaultdict(set)
        for name, files in self._digests.items():
            for path, digests in files.items():
                # No module's name otherwise, since a script's is __main__ and a file may be moved.
                parts[name if len(files) == 1 else f"{path.stem}.{name}"] |= digests
        return {name: _short(" ".join(sorted(parts[name]))) for name in sorted(parts)}

    def _is_new(self, thing: object, *how: object) -> bool:
        size = len(self._seen)
        self._seen[(id(thing), *how)] = thing
        return len(self._seen) > size

    def _when_named(self, members: Any, special: Iterable[str], step: _Step) -> None:
        """Take a step for each member once it is named, and now for those that are `special`."""
        self._groups.append((members, step))
        self._take(self._groups[-1:], {*self._named, *special, *[_ANY] * bool(self._entry)})

    def _take(self, groups: list[Any], names: set[str]) -> None:
        for members, step in groups:
            found = {name for name in names if name in members}
            if _ANY in names:
                found.update(name for name in [*members] if (self._entry or "") in name)
            self._pending += (functools.partial(step, name) for name in found)

    def _value(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in _PLAIN or depth > _DEPTH or not self._is_new(value):
            return
        if kind is FunctionType:
            self._pending.append(lambda: self._function(value))
        elif kind is MethodType:
            self._values([value.__func__, value.__self__])
        elif issubclass(kind, functools.partial):
            self._values([value.func, *value.args, *value.keywords.values()])
        elif issubclass(kind, property):
            self._values([value.fget, value.fset])
        elif issubclass(kind, staticmethod | classmethod):
            self._value(value.__func__)
        elif issubclass(kind, type):
            self._live_class(value)
        elif issubclass(kind, ModuleType):
            if in_project(path := vars(value).get("__file__")):
                self._members(source_of(path, vars(value)))
        elif (function := self._entry_in(value)) is not None:
            self._value(function)
        elif issubclass(kind, dict | list | tuple | set | frozenset) and not is_projects(kind):
            items = value.values() if issubclass(kind, dict) else value
            sample = first(items, _SAMPLE)
            self._values(list(items) if any(map(_holds_code, sample)) else sample, depth + 1)
        elif is_projects(kind) or kind is SimpleNamespace:
            self._value(kind)
            own = {re.sub(r"^_\w+?(?=__)", "", k): v for k, v in attributes_of(value).items()}
            special = (name for name in own if name.endswith("__"))
            self._when_named(own, special, lambda name: self._value(own[name], depth))
        else:
            self._values(wrapped_in(value))

    def _values(self, values: Iterable[object], depth: int = 0) -> None:
        for value in values:
            self._value(value, depth)

    def _entry_in(self, table: Any) -> object:
        found = table.get(self._entry) if self._entry and issubclass(type(table), dict) else None
        return found if _holds_code(found) else None

    def _function(self, function: FunctionType) -> None:
        held = {}
        for name, cell in closure_of(function).items():
            with suppress(ValueError):  # not yet assigned
                held[name] = cell.cell_contents
        self._value(vars(function).get("__wrapped__"))
        if not in_project(path := function.__code__.co_filename):  # perhaps an installed decorator
            self._values(v for v in held.values() if type(v) in (FunctionType, MethodType))
        elif syntax := syntax_of(function):
            source, node = syntax
            for name, *rest in _uses(node).chains:
                value = held.get(name, function.__globals__.get(name))
                while rest and type(value) is ModuleType:
                    value = vars(value).get(name := rest.pop(0))
                if self._entry_in(value):
                    self._tables.add(name)
                self._value(self._entry_in(function.__globals__) if name == "globals" else value)
            self._values(function.__defaults__ or ())
            self._values((function.__kwdefaults__ or {}).values())
            self._count(Found(source, source.outer[node], source.names[node], node))
        elif (edited := source_of(path, function.__globals__)) and edited.tree.body:
            self._note(edited, *part_of(function))

    def _live_class(self, kind: type) -> None:
        for cls in kind.__mro__:
            if not is_projects(cls):
                continue
            source = source_of(*home_of(cls))
            for node in definitions(source, cls) if source else ():
                self._members(source, node)
            self._when_named(vars(cls), (), functools.partial(self._live_member, kind, cls, source))
            self._value(vars(cls).get("__call__"))

    def _live_member(self, kind: type, cls: type, source: Source | None, name: str) -> None:
        if type(member := vars(cls)[name]) not in _PLAIN and not name.startswith("__"):
            self._value(member)
            if source and name not in vars(kind):  # so that an override, once added, is an edit
                own = f"{kind.__qualname__.replace('<locals>.', '')}.{name}"
                self._note(source, own, "inherited")

    def _note(self, source: Source, name: str, digest: str) -> None:
        self._digests[name][source.path].add(digest)

    def _members(self, source: Source | None, scope: ast.AST | None = None) -> None:
        """Let the members of a class, or else of a module, count when they are named."""
        if source is None or not self._is_new(scope or source.tree, "members"):
            return
        scope = scope or source.tree
        members, special = _members_of(scope)
        self._when_named(members, special, lambda name: self._follow(source, scope, (name,)))
        if isinstance(scope, ast.ClassDef):
            self._hinted(source, source.outer[scope], _uses(scope).hints)
            # A method that is called unnamed, such as a validator, is an edit once it is added.
            is_open = _may_call_back(source, scope)
            methods = (each.name for each in scope.body if isinstance(each, _Method))
            unnamed = sorted(name for name in methods if is_open or name in special)
            self._note(source, f"{source.names[scope]}'s methods", " ".join(unnamed))

    def _hinted(self, source: Source, scope: ast.AST, chains: Iterable[Chain]) -> None:
        for chain in chains:
            for found in lookup(source, scope, chain):
                if isinstance(found.node, ast.ClassDef):
                    self._members(found.source, found.node)

    def _follow(self, source: Source, scope: ast.AST, chain: Chain) -> None:
        for found in lookup(source, scope, chain):
            if isinstance(found.node, ast.Module):
                self._members(found.source)
            elif isinstance(found.node, Function) and isinstance(found.scope, Function):
                continue  # the closure holds the very one
            elif found.name.rpartition(".")[2] not in self._tables:
                self._count(found)

    def _count(self, found: Found) -> None:
        source, scope, name, node = found
        if not self._is_new(node, name):
            return
        uses = _uses(node)
        self._note(source, name, uses.digest)
        new = uses.attributes - self._named
        self._named |= new
        self._take(self._groups, new - {_ANY} if self._entry else new)
        # A method does not see the names of its class.
        in_class = isinstance(scope, ast.ClassDef) and isinstance(node, Function)
        seen_from = source.outer[scope] if in_class else scope
        for use in *((seen_from, chain) for chain in uses.chains), *uses.imported:
            self._pending.append(functools.partial(self._follow, source, *use))
        self._hinted(source, scope, uses.hints)
        for decorator in getattr(node, "decorator_list", ()):
            # An installed one mostly describes the tool to a model, or registers it with an agent.
            called = decorator.func if isinstance(decorator, ast.Call) else decorator
            if _is_defined(source, scope, called):
                self._count(Found(source, scope, name, decorator))
        if isinstance(node, ast.ClassDef):
            self._members(source, node)
            if _may_call_back(source, node):
                for member in node.body:
                    if isinstance(member, Function):
                        self._count(Found(source, node, source.names[member], member))


@functools.cache
def _members_of(scope: ast.AST) -> tuple[set[str], set[str]]:
    """Those of a class or a module, and those that Python calls without their being named."""
    names = set(bindings(scope))
    special = {name for name in names if name.endswith("__")}
    return (names - special, set()) if isinstance(scope, ast.Module) else (names, special)


def _holds_code(value: Any) -> bool:
    """Whether this is a function, or a table's row with one in it."""
    if type(value) in _PLAIN:
        return False
    row = value.values() if type(value) is dict else value if type(value) is tuple else None
    members = attributes_of(value).values() if row is None else row
    return callable(value) or any(map(callable, first(members, 4 * _SAMPLE)))


def definitions(source: Source, cls: type) -> Iterable[ast.AST]:
    """Several classes may have one name, so its methods tell which it is."""
    named = source.classes.get(cls.__qualname__.replace("<locals>.", ""), [])
    members = vars(cls).values() if len(named) > 1 else ()
    methods = (source.function(m.__code__) for m in members if type(m) is FunctionType)
    homes = (source.outer[method] for method in methods if method)
    return [home for home in homes if home in named][:1] or [*named]


def _is_defined(source: Source, scope: ast.AST, node: ast.AST) -> bool:
    found = lookup(source, scope, chain) if (chain := chain_of(node)) else ()
    return any(isinstance(one.node, Function | ast.ClassDef) for one in found)


def _may_call_back(source: Source, cls: ast.ClassDef) -> bool:
    """An installed base class calls methods, such as validators, that the project never names."""
    bases = (base.value if isinstance(base, ast.Subscript) else base for base in cls.bases)
    installed = (base for base in bases if not _is_defined(source, source.outer[cls], base))
    return any(_PLAIN_BASES.isdisjoint(chain_of(base)) for base in installed)


class _Uses(NamedTuple):
    digest: str
    chains: set[Chain]  # the names that it takes from outside
    imported: set[tuple[ast.AST, Chain]]  # those that a function in it imports for itself
    attributes: set[str]
    hints: set[Chain]  # the names in its annotations


@functools.cache
def _uses(root: ast.AST) -> _Uses:
    """Of a class, only its bases and fields, as each method is a part of its own."""
    tokens: list[str] = []
    _, chains, imported, attributes, hints = uses = _Uses("", set(), set(), set(), set())
    pending: list[tuple[Any, dict[str, ast.AST]]] = [(root, {})]  # with each local name's scope
    while pending:
        node, local = pending.pop()
        if not isinstance(node, ast.AST):
            tokens.append(hex(node) if type(node) is int else ascii(node))
            continue
        if hint := getattr(node, "annotation", None) or getattr(node, "returns", None):
            hints.update(filter(None, map(chain_of, ast.walk(hint))))
            quoted = (each.value for each in ast.walk(hint) if isinstance(each, ast.Constant))
            hints.update(tuple(name.split(".")) for name in re.findall(r"[\w.]+", str([*quoted])))
        if chain := chain_of(node):
            if (scope := local.get(chain[0])) is None:
                chains.add(chain)
            elif any(isinstance(one, Import) for one in bindings(scope).get(chain[0], ())):
                imported.add((scope, chain))
            attributes.update(chain[1:])
            tokens.append(".".join(chain))
            continue
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.Call(func=ast.Name("getattr"), args=[_, ast.Constant(str(name)), *_])
            ):
                attributes.add(name)
            case ast.Call(func=ast.Name("getattr"), args=[ast.Name("self"), *_]):
                attributes.add(_ANY)
        inner = local | dict.fromkeys(_locals(node), node)
        node = _plainest(node, is_root=node is root)
        tokens.append(type(node).__name__)
        for field, value in ast.iter_fields(node):
            if field not in _UNCOUNTED and (value not in (None, []) or field == "value"):
                # Empty fields are left out, because each Python adds some.
                items = value if type(value) is list else [value]
                seen = local if field == "args" else inner  # a default comes from outside
                pending += [*((item, seen) for item in items), (f"{field} {len(items)}", seen)]
    return uses._replace(digest=_short(" ".join(tokens)))


def _locals(node: ast.AST) -> set[str]:
    if isinstance(node, _COMPREHENSIONS):
        targets = (part for each in node.generators for part in ast.walk(each.target))
        return {target.id for target in targets if isinstance(target, ast.Name)}
    return set(bindings(node)) if isinstance(node, Function) else set()


def _plainest(node: ast.AST, *, is_root: bool) -> ast.AST:
    """A copy of `node` less what only a reader or a model sees."""
    fields = dict(ast.iter_fields(node))
    if type(fields.get("body")) is list:
        is_class = isinstance(node, ast.ClassDef)
        own = Function if is_root and is_class else ()
        kept = (line for line in fields["body"] if not isinstance(line, own))
        fields["body"] = [line for line in kept if _does_something(line, in_class=is_class)]
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if is_root:
            fields["decorator_list"] = []
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            return ast.Assign([target], value)
        case ast.Call() if is_root or "Field" in chain_of(node.func):
            fields["keywords"] = [word for word in node.keywords if word.arg != "description"]
        case ast.JoinedStr():  # which each Python cuts into other pieces
            fields["values"] = list(_joined(node.values))
    return type(node)(**fields)


def _does_something(line: ast.stmt, *, in_class: bool) -> bool:
    match line:
        case ast.Pass() | ast.Expr(value=ast.Constant()):
            return False
        case ast.AnnAssign(value=None):
            return in_class
    return True


def _joined(pieces: list[ast.expr]) -> Iterator[ast.expr]:
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, ast.Constant)):
        if not is_text:
            yield from run
        elif text := "".join(ast.literal_eval(piece) for piece in run):
            yield ast.Constant(text)


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
