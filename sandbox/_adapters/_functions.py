"""What the adapters need to know of the function behind a tool."""

import inspect
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from sandbox._errors import SandboxError
from sandbox._protocols import Args


@dataclass(frozen=True)
class Bound:
    """A call's arguments by name, and the way to pass them again just as they came."""

    args: Args
    positional: list[str]

    def call(self, fn: Callable[..., Any], args: Args) -> Any:
        keywords = {name: args[name] for name in self.args if name not in self.positional}
        return fn(*(args[name] for name in self.positional), **keywords)


def bind(signature: inspect.Signature, positional: tuple[Any, ...], keywords: Args) -> Bound:
    """Raises `TypeError` for arguments that don't fit, alike in every mode."""
    signature.bind_partial(*positional, **keywords)
    named = (p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL)
    names = [next(named, f"*{place}") for place in range(len(positional))]
    return Bound(dict(zip(names, positional, strict=True)) | keywords, names)


def defaults_of(signature: inspect.Signature, shown: Iterable[str]) -> Args:
    """The defaults of the arguments that the model is shown."""
    parameters = (signature.parameters.get(name) for name in shown)
    return {p.name: p.default for p in parameters if p and p.default is not p.empty}


def returns_of(fn: Any) -> Any:
    """The return annotation, or `...`."""
    try:
        return typing.get_type_hints(fn).get("return", ...)
    except (AttributeError, NameError, TypeError):
        return ...


def describe(error: Exception) -> str:
    return str(error) or type(error).__name__


def refuse_detours(tool: Any, methods: Iterable[str], stock: Iterable[type], seam: str) -> None:
    """A class that answers in one of `methods` never reaches `seam`, and would run in replay."""
    for cls in (cls for cls in type(tool).__mro__ if not any(cls in s.__mro__ for s in stock)):
        for method in vars(cls).keys() & set(methods):
            code = getattr(inspect.unwrap(vars(cls)[method]), "__code__", None)
            if code is None or "super" not in code.co_names:
                raise SandboxError(
                    f"Can't wrap {tool.name}: {cls.__name__} replaces {method}(), so its calls "
                    f"would go around the sandbox. Do the work in {seam}(), or call this tool "
                    "from a function and make a tool of that."
                )
