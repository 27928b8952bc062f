"""Faults as they are typed in a case or on a command line: `search:truncate(chars=200, calls=[1])`.

Arguments are literals, so nothing that is typed is run. A function is given by its name in
quotes, which the caller's `find` looks up.
"""

import ast
import re
from collections.abc import Callable
from typing import Any

from sandbox import faults
from sandbox._errors import SandboxError
from sandbox.faults._plan import Injection

Find = Callable[[str], Any]

_NAMES = [name for name in faults.__all__ if name.islower()]
_FORM = re.compile(r"([^(]+):\s*(?:faults\.)?(\w+)\s*(\(.*\))?", re.DOTALL)
_REQUEST = re.compile(r"(?i)(\*|get|head|post|put|patch|delete|options)\s+\S+|(\*|https?:/)?/\S*")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def parse(text: str, find: Find | None = None) -> Injection:
    """`TOOL:FAULT`, or `METHOD URL:FAULT` for a request, which may have `tool=`."""
    try:
        if not (form := _FORM.fullmatch(text.strip())) or form[2] not in _NAMES:
            raise ValueError(f"it takes TOOL:FAULT, where FAULT is one of {', '.join(_NAMES)}")
        target, (args, named) = form[1].strip(), _arguments(form[3] or "()")
        calls, rate = named.pop("calls", None), named.pop("rate", None)
        request = target if _REQUEST.fullmatch(target) else None
        tool = named.pop("tool", "") if request else target
        return Injection(tool, _make(form[2], args, named, find), calls, None, rate, request)
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError) as error:
        raise SandboxError(
            f"{text!r} is not a fault: {str(getattr(error, 'msg', error)).rstrip('.')}. For "
            "example: 'search:truncate(chars=200, calls=[1])', or 'POST */refunds:status(503)'."
        ) from None


def parse_fault(text: str, find: Find | None = None) -> faults.Fault:
    """A fault with no aim, as a sweep takes it."""
    name, bracket, rest = text.strip().removeprefix("faults.").partition("(")
    try:
        if name.strip() not in _NAMES:
            raise ValueError(f"it must be one of {', '.join(_NAMES)}")
        return _make(name.strip(), *_arguments(bracket + rest or "()"), find)
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError) as error:
        raise SandboxError(
            f"{text!r} is not a fault: {str(getattr(error, 'msg', error)).rstrip('.')}. For "
            "example: empty, 'timeout(after=True)' or 'truncate(chars=50)'."
        ) from None


def _make(name: str, args: list[Any], named: dict[str, Any], find: Find | None) -> faults.Fault:
    def function(label: object) -> Any:
        if find is None or not isinstance(label, str):
            raise ValueError(f"{name} needs a function, by a name in quotes that can be looked up")
        return find(label)

    if name == "error":
        args = list(map(RuntimeError, args))
    elif name in ("meanwhile", "rewrite"):
        args = list(map(function, args))
    named |= {key: function(named[key]) for key in ("fn", "count") if key in named}
    fault: faults.Fault = getattr(faults, name)(*args, **named)
    return fault


def _arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    call = ast.parse(f"fault{text}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ValueError("it takes one fault")
    return list(map(_literal, call.args)), {str(k.arg): _literal(k.value) for k in call.keywords}


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_JsonWords().visit(node))
    except ValueError:
        raise ValueError(f"{ast.unparse(node)} is not a number, quoted text or JSON") from None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
