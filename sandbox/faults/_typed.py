"""Faults as they are typed in a case or on a command line: `search:truncate(chars=200, calls=[1])`.

Arguments are literals, so nothing that is typed is run. A function is given by its name in
quotes, such as 'app.seats:take', which `find` looks up.
"""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

from sandbox import faults
from sandbox._errors import SandboxError
from sandbox.faults._plan import Injection

Find = Callable[[str], Any]

_NAMES = [name for name in faults.__all__ if name.islower()]
_AIMED = re.compile(r"([^(]+):(.*)", re.DOTALL)
_REQUEST = re.compile(r"(?i)(\*|get|head|post|put|patch|delete|options)\s+\S+|(\*|https?:/)?/\S*")
_MISTAKES = SyntaxError, TypeError, ValueError, ImportError, AttributeError, RecursionError
_JSON_WORDS = {"true": True, "false": False, "null": None}


def parse(text: str, find: Find = resolve_name) -> Injection:
    """`TOOL:FAULT`, or `METHOD URL:FAULT` for a request, which may have `tool=`."""
    with _explained(text, "'search:truncate(chars=200, calls=[1])' or 'POST */pay:status(503)'"):
        if not (form := _AIMED.fullmatch(text.strip())):
            raise ValueError("it takes TOOL:FAULT")
        target = form[1].strip()
        request = target if _REQUEST.fullmatch(target) else None
        fault, aim = _read(form[2], find, ["calls", "rate", *["tool"] * bool(request)])
        return Injection(aim.pop("tool", "" if request else target), fault, request=request, **aim)


def parse_fault(text: str, find: Find = resolve_name) -> faults.Fault:
    """A fault with no aim, as a sweep takes it."""
    with _explained(text, "empty, 'timeout(after=True)' or 'truncate(chars=50)'"):
        return _read(text, find, [])[0]


@contextmanager
def _explained(text: str, examples: str) -> Iterator[None]:
    try:
        yield
    except _MISTAKES as error:
        why = str(error.msg if isinstance(error, SyntaxError) else error).rstrip(".")
        raise SandboxError(f"{text!r} is not a fault: {why}. For example: {examples}.") from None


def _read(text: str, find: Find, aims: list[str]) -> tuple[faults.Fault, dict[str, Any]]:
    """The fault, and those of `aims` that stand among its arguments."""
    name, bracket, rest = text.strip().removeprefix("faults.").partition("(")
    if (name := name.strip()) not in _NAMES:
        raise ValueError(f"{name!r} is not one of {', '.join(_NAMES)}")
    call = ast.parse(f"fault({rest if bracket else ')'}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ValueError("it takes one fault")
    makers: dict[str, Find] = {"error": RuntimeError, "meanwhile": find, "rewrite": find}
    args = [makers[name](arg) if name in makers else arg for arg in map(_literal, call.args)]
    named = {str(word.arg): _literal(word.value) for word in call.keywords}
    named |= {key: find(named[key]) for key in ("fn", "count") if key in named}
    aim = {key: named.pop(key) for key in aims if key in named}
    return getattr(faults, name)(*args, **named), aim


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_JsonWords().visit(node))
    except ValueError:
        raise ValueError(f"{ast.unparse(node)} is not a number, quoted text or JSON") from None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
