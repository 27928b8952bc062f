"""What a function's source does with the names in it. `reads` finds what they stand for."""

import ast
import dis
import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Literal, NamedTuple

from sandbox._watch.source import Function, codes_in

# Each counts the whole value, but that "passed" allows for `None` in place of a container, and
# that "there" asks only whether it is `None`. The last three are not reads.
How = Literal["seen", "passed", "tested", "there", "returned", "dropped", "set", "updated"]
Use = tuple[ast.AST, How]

ADDERS = {"append", "extend", "add", "appendleft", "update", "insert", "discard"}

_PLACES = ast.Name | ast.Attribute | ast.Subscript
_FOLLOWED = _PLACES | ast.Call | ast.BoolOp | ast.IfExp | ast.Await
_SCOPES = Function | ast.ClassDef
_UNRUN = {"annotation", "returns", "type_params"}
_MAKER = r"(.*\.)?([A-Z]\w*|list|dict|set|deque|defaultdict)"
_SET_UP = r"(initiali[sz]ed|loaded)$"


class Summary(NamedTuple):
    uses: list[Use]
    aliases: dict[str, ast.expr]  # the variables that are assigned once
    rebound: set[str]  # the parameters that may come to stand for something else
    constants: set[str]  # those whose default is written as a constant
    names: set[str]  # of attributes, and of functions that it calls
    memos: dict[ast.AST, bool]  # each mention of a memo, and whether that is a table


@functools.cache
def summary(function: Function | CodeType) -> Summary:
    if isinstance(function, CodeType):
        names = {name for each in codes_in(function) for name in each.co_names}
        return Summary([], {}, set(), set(), names, {})
    nodes = list(ast.walk(function))
    bound = Counter(name for node in nodes for name in _binds(node))
    aliases: dict[str, ast.expr] = {
        target.id: value
        for target, value in _assignments(nodes)
        if isinstance(target, ast.Name) and bound[target.id] == 1 and isinstance(value, _FOLLOWED)
    }
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {getattr(node.func, "id", "") for node in nodes if isinstance(node, ast.Call)}
    names |= {n for node in nodes if isinstance(node, ast.MatchClass) for n in node.kwd_attrs}
    body = function.body if isinstance(function.body, list) else [ast.Return(function.body)]
    found = [use for line in body for use in _uses(line, "seen", aliases, outermost=True)]
    rebound = {name for name, count in bound.items() if count > 1}
    args = function.args
    defaults = [
        *zip([*args.posonlyargs, *args.args][::-1], args.defaults[::-1], strict=False),
        *zip(args.kwonlyargs, args.kw_defaults, strict=True),
    ]
    constants = {arg.arg for arg, default in defaults if isinstance(default, ast.Constant)}
    return Summary(found, aliases, rebound, constants, names, _memos(function, nodes))


@functools.cache
def global_names(code: CodeType) -> frozenset[str]:
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME")))


@functools.cache
def uses_in(node: ast.AST) -> list[Use]:
    """Those inside an expression that stands for nothing that we follow."""
    return list(_uses(node, "seen", {}, outermost=False))


@functools.cache
def variables_in(module: ast.Module) -> list[str]:
    """The environment variables that it reads by name as it is loaded."""
    text = " ".join(ast.unparse(line) for line in module.body if not isinstance(line, _SCOPES))
    return re.findall(r"(?:environ\[|environ\.get\(|getenv\()'(\w+)'", text)


def _binds(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return [name]
        case ast.Global(names) | ast.Nonlocal(names):
            return names
    own = getattr(node, "asname", None) or getattr(node, "name", None)
    return [own] if type(own) is str else []


def _assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield from ((target, node.value) for target in node.targets)
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            yield node.target, node.value


def _uses(
    node: ast.AST, how: How, aliases: dict[str, ast.expr], *, outermost: bool
) -> Iterator[Use]:
    parts: list[Use]
    match node:
        case ast.Name() | ast.Attribute() | ast.Subscript() if type(node.ctx) is not ast.Load:
            yield node, "updated" if how == "updated" or type(node.ctx) is ast.Del else "set"
            return
        case _ if isinstance(node, _FOLLOWED | ast.Import | ast.ImportFrom):
            yield node, how
            return
        case ast.Compare(_, [ast.In() | ast.NotIn()], [_]):
            yield node, "there"
            return
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if name in aliases:
            parts = [(ast.Name(name, ast.Load()), "dropped")]
        case ast.AugAssign(target, _, value):
            parts = [(target, "updated"), (value, "seen")]
        case ast.Assign([target], ast.BinOp(old, ast.Add(), more)) if _text(old) == _text(target):
            parts = [(target, "updated"), (more, "seen")]
        case ast.Assign(targets, value):
            parts = [(value, "passed"), *((target, "set") for target in targets)]
        case ast.Return(ast.expr() as value) if outermost:
            parts = [(value, "returned")]
        case ast.Expr(value):
            parts = [(value, "dropped")]
        case ast.Compare(value, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            parts = [(value, "there")]
        case ast.UnaryOp(ast.Not(), value):
            parts = [(value, "tested")]
        case _:
            hows: dict[str, How] = {"test": "tested", "iter": "passed", "context_expr": "passed"}
            parts = [
                (child, hows.get(field, "seen"))
                for field, value in ast.iter_fields(node)
                for child in (value if type(value) is list else [value])
                if isinstance(child, ast.AST) and field not in _UNRUN
            ]
    outermost &= not isinstance(node, _SCOPES)
    for part, its_how in parts:
        yield from _uses(part, its_how, aliases, outermost=outermost)


def _text(node: ast.AST) -> str:
    """The same for `table.get(key)` as for `table[key]`."""
    match node:
        case ast.Call(ast.Attribute(table, "get"), [key, *_]):
            return f"{ast.unparse(table)}[{ast.unparse(key)}]"
        case ast.Call(ast.Name("getattr" | "hasattr"), [holder, ast.Constant(str(name)), *_]):
            return f"{ast.unparse(holder)}.{name}"
        case ast.NamedExpr(_, value):
            return _text(value)
    return ast.unparse(node)


def _memos(function: Function, nodes: list[ast.AST]) -> dict[ast.AST, bool]:
    """A memo is filled where it is found empty, from its key alone, and then used either way."""
    assigned = list(_assignments(nodes))
    local = [(target.id, value) for target, value in assigned if isinstance(target, ast.Name)]
    parameters = {a.arg for a in ast.walk(function.args) if isinstance(a, ast.arg)}
    shared = {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}

    def made_of(node: ast.AST) -> list[ast.AST]:
        parts = list(ast.walk(node))
        for part in parts:
            values = [v for name, v in local if name == getattr(part, "id", 0) and v not in parts]
            parts += (inner for value in values for inner in ast.walk(value))
        return parts

    def inputs(node: ast.AST) -> set[str]:
        return {getattr(part, "id", "") for part in made_of(node)} & parameters - {"self", "cls"}

    found: dict[str, bool] = {}
    stores = [(t, v) for t, v in assigned if not isinstance(t, ast.Name) or t.id in shared]
    loads = [load for node in nodes if (load := _load(node))]
    for target, value in stores + loads:
        table, key, text = target, ast.AST(), _text(target)
        if isinstance(target, ast.Subscript) and (target, value) in stores:
            table, key = target.value, target.slice
        is_table, is_flag = table is not target or target in dict(loads), re.search(_SET_UP, text)
        # A row that starts as an empty cart or a new account is state.
        is_new = is_table and not any(map(_works_out, made_of(value)))
        is_state = is_new or isinstance(value, ast.Constant)
        if (is_state and not is_flag) or not inputs(value) <= inputs(key):
            continue
        names = {text, _text(value), *(n for n, v in local if _text(v) == text or v is value)}
        names.update(map(_text, getattr(value, "elts", ())))  # it may be kept beside its age
        fills = [block for node in nodes if target in (block := _filling(node, names, nodes))]
        if fills and [_text(other) for other, _ in stores].count(text) <= 1:
            found[_text(table)] = is_table
            beside = (other for other, v in stores + loads if other in fills[0] and not inputs(v))
            found |= {_text(other): other in dict(loads) for other in beside if is_flag}
    places = (node for node in nodes if found and isinstance(node, _PLACES))
    return {node: found[text] for node in places if (text := _text(node)) in found}


def _load(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """A table that is filled all at once, and with what."""
    match node:
        case ast.Call(ast.Attribute(table, "update" | "extend"), [value]):
            return table, value
    return None


def _works_out(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return not re.fullmatch(_MAKER, ast.unparse(node.func))
    return isinstance(node, ast.BinOp | ast.JoinedStr | ast.Subscript | ast.comprehension)


def _filling(guard: ast.AST, memo: set[str], nodes: list[ast.AST]) -> list[ast.AST]:
    """What runs only if a memo is empty, where `guard` asks that and the answer is the same."""

    def gives_it(block: list[ast.stmt]) -> bool:
        ends = [n for line in block for n in ast.walk(line) if type(n) in (ast.Return, ast.Raise)]
        given = [end.value for end in ends if type(end) is ast.Return and end.value]
        wholes = [{_text(v), _text(v.value if type(v) is ast.Subscript else v)} for v in given]
        return ast.Raise not in map(type, ends) and all(whole & memo for whole in wholes)

    def is_full(test: ast.expr) -> bool | None:
        match test:
            case ast.BoolOp(_, [first, *_]):  # the rest may ask for its age
                return is_full(first)
            case ast.UnaryOp(ast.Not(), inner):
                return {True: False, False: True}.get(is_full(inner))  # type: ignore[arg-type]
            case ast.Compare(key, [ast.In() | ast.NotIn() as asks], [table]):
                return type(asks) is ast.In if _text(ast.Subscript(table, key)) in memo else None
            case ast.Compare(value, [ast.Is() | ast.IsNot() as asks], [ast.Constant(None)]):
                return isinstance(asks, ast.IsNot) if _text(value) in memo else None
        return True if _text(test) in memo else None

    match guard:
        case ast.Assign([target], ast.BoolOp(ast.Or(), [old, *_])) if _text(old) == _text(target):
            return [target]
        case ast.If(test, body, []) if (full := is_full(test)) is not None and gives_it(body):
            if not full:
                return [node for line in body for node in ast.walk(line)]
            later = [node for node in nodes if getattr(node, "lineno", 0) > body[-1].lineno]
            returns = [node for node in later if isinstance(node, ast.Return)]
            return later if isinstance(body[-1], ast.Return) and gives_it([*returns]) else []
        case ast.Try(body, [ast.ExceptHandler(ast.Name("KeyError")) as handler]):
            return list(ast.walk(handler)) if gives_it([*body, *handler.body]) else []
    return []
