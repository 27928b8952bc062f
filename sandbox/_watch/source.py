"""The source of a live function, and what its names stand for, found without running anything."""

import ast
import copy
import functools
import importlib.util
import linecache
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from sandbox._inspect.attributes import attributes_of
from sandbox._inspect.project import in_project
from sandbox._inspect.threads import uncollected

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Import = ast.Import | ast.ImportFrom
Chain = tuple[str, ...]  # a name and its attributes, as in config.LIMIT

_FILLERS = {"update", "append", "extend", "add", "setdefault", "insert"}
_loaded: dict[tuple[str, int], tuple[object, "Source | None"]] = {}
_parsing = threading.RLock()  # _parse changes settings that all threads share


class Source:
    """One parsed file."""

    def __init__(self, path: str, package: str, tree: ast.Module) -> None:
        self.path, self.package, self.tree = Path(path), package, tree
        self.names: dict[ast.AST, str] = {}  # of functions and classes, as in Shop.find
        self.outer: dict[ast.AST, ast.AST] = {}  # the scope that each is defined in
        self.classes: dict[str, list[ast.ClassDef]] = defaultdict(list)
        self._by_line: dict[int, list[Function]] = defaultdict(list)
        pending: list[tuple[ast.AST, ast.AST]] = [(tree, tree)]
        for node, scope in pending:
            if isinstance(node, Function | ast.ClassDef):
                self.names[node] = self.name_in(scope, getattr(node, "name", "<lambda>"))
                self.outer[node], scope = scope, node
            if isinstance(node, ast.ClassDef):
                self.classes[self.names[node]].append(node)
            elif isinstance(node, Function):
                self._by_line[[*getattr(node, "decorator_list", ()), node][0].lineno].append(node)
            pending += ((child, scope) for child in ast.iter_child_nodes(node))

    def name_in(self, scope: ast.AST, name: str) -> str:
        return name if scope is self.tree else f"{self.names[scope]}.{name}"

    @functools.cached_property
    def compiled(self) -> dict[str, list[CodeType]]:
        """The code that this text gives, by qualified name."""
        found: dict[str, list[CodeType]] = defaultdict(list)
        with _parsing, warnings.catch_warnings(action="ignore"), suppress(SyntaxError):
            for code in codes_in(compile(self.tree, self.path, "exec", dont_inherit=True)):
                found[code.co_qualname].append(code)
        return found

    def function(self, code: CodeType) -> Function | None:
        on_line = self._by_line.get(code.co_firstlineno, ())
        found = [node for node in on_line if getattr(node, "name", "<lambda>") == code.co_name]
        if len(found) > 1:
            found = [node for node in reversed(found) if _is_compiled_to(node, code)]
        return found[0] if found else None


class Found(NamedTuple):
    """What gives a name its value: a statement, a condition around one, or a whole module."""

    source: Source
    scope: ast.AST
    name: str
    node: ast.AST


def source_of(path: str, namespace: Mapping[str, Any]) -> Source | None:
    """Read once for each time that its module is loaded, as a later edit is not what runs."""
    load = namespace.get("__spec__", "a copy, as of a pickled function") or namespace
    if (path, id(load)) not in _loaded:
        _loaded[path, id(load)] = load, _read(path, namespace.get("__package__") or "")
    return _loaded[path, id(load)][1]


def syntax_of(function: FunctionType) -> tuple[Source, Function] | None:
    """`None` if there is no source, or if it was edited after it was loaded."""
    code, loader = function.__code__, function.__globals__.get("__loader__")
    if (source := source_of(code.co_filename, function.__globals__)) is None:
        return None
    # Another loader, such as pytest's, compiles the same text to other code.
    if type(loader) is SourceFileLoader and code not in source.compiled[code.co_qualname]:
        moved = [c for c in source.compiled[code.co_qualname] if bytecode(c) == bytecode(code)]
        if not moved:
            return None
        code = moved[0]
    node = source.function(code)
    return (source, node) if node else None


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes_in(constant)


def bytecode(code: CodeType) -> list[object]:
    """What it does, wherever in its file it stands."""
    return [
        (each.co_code, each.co_names, [c for c in each.co_consts if type(c) is not CodeType])
        for each in codes_in(code)
    ]


@functools.cache
def literal_of(source: Source, scope: ast.AST, name: str) -> tuple[Any, ...]:
    """The value that the source gives a name, in a tuple, if it is one literal. Else empty."""
    match [found.node for found in lookup(source, scope, (name,))]:
        case [ast.Assign([ast.Name()], value) | ast.AnnAssign(value=ast.expr() as value)]:
            with suppress(ValueError, TypeError):
                return (ast.literal_eval(value),)
    return ()


def chain_of(node: ast.AST) -> Chain:
    """Empty unless `node` is a name, or attributes of one."""
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return (node.id, *reversed(names)) if isinstance(node, ast.Name) else ()


@functools.cache
def bindings(scope: ast.AST) -> dict[str, list[ast.AST]]:
    """For each name of a module, class or function, the nodes there that set or fill it."""
    found: dict[str, list[ast.AST]] = defaultdict(list)
    filled: dict[str, list[ast.AST]] = defaultdict(list)
    foreign: list[str] = []
    body = getattr(scope, "body", None)
    pending = [(line, list[ast.AST]()) for line in (body if type(body) is list else [])]
    for node, conditions in pending:
        targets, value = [], node
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found[node.name] += [node, *conditions]
                continue
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    alone = copy.copy(node)
                    alone.names = [alias]
                    found[alias.asname or alias.name.partition(".")[0]].append(alone)
            case ast.Global() | ast.Nonlocal():
                foreign += node.names
            case ast.Assign():
                targets = node.targets
            case ast.AugAssign() | ast.AnnAssign(value=ast.expr()):
                targets = [node.target]
            case ast.Expr(ast.Call(ast.Attribute(holder, method))) if method in _FILLERS:
                targets = [holder]
            case ast.withitem(value, ast.expr() as target):
                targets = [target]
            case ast.For(target, value) | ast.AsyncFor(target, value):
                targets, conditions = [target], [*conditions, value]
            case ast.If(test) | ast.While(test) | ast.Match(test):
                conditions = [*conditions, test]
        for target in targets:
            while isinstance(target, ast.Attribute | ast.Subscript):
                target = target.value
            for name in (part for part in ast.walk(target) if isinstance(part, ast.Name)):
                is_set = isinstance(name.ctx, ast.Store)
                (found if is_set else filled)[name.id] += [value, *conditions]
        children = ast.iter_child_nodes(node)
        pending += ((child, conditions) for child in children if not isinstance(child, ast.expr))
    if isinstance(scope, Function):
        found |= {a.arg: [] for a in ast.walk(scope.args) if isinstance(a, ast.arg)}
    own = found.keys() - foreign
    return {name: found[name] + filled[name] for name in own}


def lookup(
    source: Source, scope: ast.AST, chain: Chain, _met: tuple[Any, ...] = ()
) -> Iterator[Found]:
    """What `chain` stands for in `scope`, through the project's imports."""
    if not chain or (source, chain) in _met:  # modules may import from each other
        return
    name, met = chain[0], (*_met, (source, chain))
    while name not in bindings(scope) and scope is not source.tree:
        scope = source.outer[scope]
    for node in bindings(scope).get(name, bindings(scope).get("*", ())):
        if isinstance(node, Import):
            yield from _imported(source, node, chain, met)
            if not (node := node.names[0]).asname:
                continue
        yield Found(source, scope, source.name_in(scope, name), node)


def _imported(source: Source, node: Import, chain: Chain, met: tuple[Any, ...]) -> Iterator[Found]:
    (alias,) = node.names
    path = alias.name.split(".") if alias.asname else [chain[0]]
    if isinstance(node, ast.ImportFrom):
        package = source.package.rsplit(".", node.level - 1)[0] if node.level else ""
        path[:0] = filter(None, f"{package}.{node.module or ''}".split("."))
    depth = len(path) - isinstance(node, ast.ImportFrom)  # of the names that are surely modules
    name, *rest = *path, *chain[1:]
    module, folders = _module(name, None)
    while rest:
        # A package's own name comes before its module of that name.
        own = module and name.count(".") + 1 >= depth
        if module and own and (found := list(lookup(module, module.tree, tuple(rest), met))):
            yield from found
            return
        if not folders:
            return
        name = f"{name}.{rest.pop(0)}"
        module, folders = _module(name, folders)
    if module:
        yield Found(module, module.tree, name, module.tree)


def _module(name: str, parents: list[str] | None) -> tuple[Source | None, list[str]]:
    """A project's module and the folders of those inside it. Nothing is imported."""
    namespace = attributes_of(sys.modules[name]) if sys.modules.get(name) else None
    if namespace is not None:
        file, folders = namespace.get("__file__"), namespace.get("__path__")
    else:
        last = name.rpartition(".")[2]
        spec = PathFinder.find_spec(last, parents) if parents else importlib.util.find_spec(name)
        file, folders = (spec.origin, spec.submodule_search_locations) if spec else (None, None)
    if not file:
        return None, [folder for folder in folders or () if in_project(folder)]
    if not (file.endswith(".py") and in_project(file)):
        return None, []
    package = name if folders else name.rpartition(".")[0]
    return source_of(file, namespace) if namespace else _read(file, package), list(folders or ())


def _read(path: str, package: str) -> Source | None:
    with _parsing:
        linecache.checkcache(path)
        return _parse(path, package, "".join(linecache.getlines(path)))


@functools.cache
def _parse(path: str, package: str, text: str) -> Source | None:
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError):
        return Source(path, package, uncollected(ast.parse, text))  # else 3.11 may fail it
    return None


def _is_compiled_to(node: Function, code: CodeType) -> bool:
    """Whether an instruction comes from this lambda's body, and not from a lambda inside it."""
    assert isinstance(node, ast.Lambda)
    spans, pending = set(code.co_positions()), list[ast.AST]([node.body])
    for part in pending:
        if isinstance(part, ast.expr) and (
            (part.lineno, part.end_lineno, part.col_offset, part.end_col_offset) in spans
        ):
            return True
        pending += () if isinstance(part, ast.Lambda) else ast.iter_child_nodes(part)
    return False
