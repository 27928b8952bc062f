"""Faults as they are typed on a command line: `search:truncate(chars=200, calls=[1])`."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from sandbox import faults
from sandbox._errors import SandboxError
from sandbox.faults._plan import Plan


def _error(message: str | None = None, *, after: bool = False) -> faults.Fault:
    return faults.error(None if message is None else RuntimeError(message), after=after)


_MAKERS: dict[str, Any] = {
    "delay": faults.delay,
    "empty": faults.empty,
    "error": _error,
    "rate_limit": faults.rate_limit,
    "timeout": faults.timeout,
    "truncate": faults.truncate,
}
_FORM = re.compile(r"([^(]+):\s*(\w+)\s*(\(.*\))?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Injection:
    tool: str
    fault: faults.Fault
    calls: Any
    rate: float | None


def parse(text: str) -> Injection:
    """Arguments are literals, so nothing that is typed is run."""
    try:
        if not (form := _FORM.fullmatch(text.strip())) or form[2] not in _MAKERS:
            raise ValueError(f"it takes TOOL:FAULT, where FAULT is one of {', '.join(_MAKERS)}")
        call = ast.parse(f"fault{form[3] or '()'}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError("it takes one fault")
        named = {str(word.arg): _literal(word.value) for word in call.keywords}
        calls, rate = named.pop("calls", None), named.pop("rate", None)
        fault = _MAKERS[form[2]](*map(_literal, call.args), **named)
        Plan(0).add(form[1], fault, calls, None, rate)  # checks calls and rate
    except (SyntaxError, TypeError, ValueError, RecursionError) as error:
        raise SandboxError(
            f"--inject {text!r}: {str(getattr(error, 'msg', error)).rstrip('.')}. "
            "For example: --inject 'search:truncate(chars=200, calls=[1])'."
        ) from None
    return Injection(form[1].strip(), fault, calls, rate)


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_JsonWords().visit(node))
    except ValueError:
        raise ValueError(f"{ast.unparse(node)} is not a number, quoted text or JSON") from None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        words = {"true": True, "false": False, "null": None}
        return ast.Constant(words[node.id]) if node.id in words else node
