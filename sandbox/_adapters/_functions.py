"""The function behind a framework's tool: calling it, and putting the sandbox around it."""

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import Enum
from types import NoneType
from typing import Any

from sandbox._adapters._contexts import Injected
from sandbox._errors import CannotRebuild, SandboxError
from sandbox._protocols import Args, Router

_DATA = (NoneType, str, int, float, list, tuple, dict, Enum)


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


class Seam:
    """A function that a framework calls. `hidden` are the parameters that the framework fills.

    The framework's validation, callbacks and error handling lie outside it, so they work on a
    replayed answer or an injected error as on a real one.
    """

    def __init__(
        self,
        router: Router,
        name: str,
        fn: Callable[..., Any],
        hidden: Collection[str | None] = (),
        signature: inspect.Signature | None = None,
    ) -> None:
        self.router, self.name, self.fn, self.hidden = router, name, fn, hidden
        self.signature = signature or inspect.signature(fn)
        shown = [parameter for parameter in self.signature.parameters if parameter not in hidden]
        defaults = defaults_of(self.signature, shown).items()
        self.defaults = {key: value for key, value in defaults if isinstance(value, _DATA)}

    def declare(self, **overrides: Any) -> "Seam":
        known = {
            "source": self.fn,
            "function": self.fn,
            "run": rerun(self.fn, self.signature),
            "needs": [name for name in self.signature.parameters if name in self.hidden],
            "parameters": parameters_of(self.signature, self.hidden),
            "defaults": self.defaults,
            "returns": returns_of(self.fn),
        }
        self.router.declare(self.name, **known | overrides)
        return self

    def wrapper(self, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """Of the function itself, or of `fn`, which leads to it."""
        real = fn or self.fn

        def sync(*positional: Any, **keywords: Any) -> Any:
            bound, args, injected = self._split(positional, keywords)

            def run(args: Args, _: Args) -> Any:
                with injected.real():
                    return bound.call(real, args | injected.given)

            with injected:
                return self.router.call(
                    self.name, run, args, injected.given, contexts=injected.contexts
                )

        async def asynchronous(*positional: Any, **keywords: Any) -> Any:
            bound, args, injected = self._split(positional, keywords)

            async def run(args: Args, _: Args) -> Any:
                with injected.real():
                    return await bound.call(real, args | injected.given)

            with injected:
                return await self.router.acall(
                    self.name, run, args, injected.given, contexts=injected.contexts
                )

        wrapper = functools.wraps(real)(asynchronous if is_async(real) else sync)
        wrapper.__name__ = getattr(real, "__name__", self.name)
        return wrapper

    def _split(self, positional: tuple[Any, ...], keywords: Args) -> tuple[Bound, Args, Injected]:
        bound = bind(self.signature, positional, keywords)
        injected = Injected({k: v for k, v in bound.args.items() if k in self.hidden})
        args = {name: value for name, value in bound.args.items() if name not in self.hidden}
        return bound, self.defaults | args | injected.answers, injected


def rerun(
    fn: Callable[..., Any], signature: inspect.Signature, fixed: Args | None = None
) -> Callable[[Args, Args], Any]:
    """Calls `fn` with a recorded call's arguments, and what was supplied for its context."""

    def run(args: Args, supplied: Args) -> Any:
        refuse_answers(args)
        given = (fixed or {}) | args | supplied
        spread = [name for name in given if name.startswith("*")]
        last = (
            inspect.Parameter.VAR_POSITIONAL if spread else inspect.Parameter.POSITIONAL_OR_KEYWORD
        )
        first = [p.name for p in signature.parameters.values() if p.kind < last and p.name in given]
        return Bound(given, first + spread).call(fn, given)

    async def arun(args: Args, supplied: Args) -> Any:
        return await run(args, supplied)

    return arun if is_async(fn) else run


def refuse_answers(args: Args) -> None:
    if any(name.startswith("*") and not name[1:].isdigit() for name in args):
        raise CannotRebuild("it went on from a pause, which only its agent can make again")


def is_async(fn: Any) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def defaults_of(signature: inspect.Signature, shown: Iterable[str]) -> Args:
    """The defaults of the arguments that the model is shown."""
    parameters = (signature.parameters.get(name) for name in shown)
    return {p.name: p.default for p in parameters if p and p.default is not p.empty}


def parameters_of(signature: inspect.Signature, hidden: Collection[str | None]) -> list[str] | None:
    """`None` if it takes any."""
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()):
        return None
    return [name for name in signature.parameters if name not in hidden]


def returns_of(fn: Any) -> Any:
    """The return annotation, or `...`."""
    try:
        return typing.get_type_hints(fn).get("return", ...)
    except (AttributeError, NameError, TypeError):
        return ...


def describe(error: Exception) -> str:
    return str(error) or type(error).__name__


def refuse_detours(tool: Any, methods: Iterable[str], package: str, seam: str) -> None:
    """A class that answers in one of `methods` never reaches `seam`, and would run in replay."""
    for cls in (cls for cls in type(tool).__mro__ if cls.__module__.partition(".")[0] != package):
        for method in vars(cls).keys() & set(methods):
            code = getattr(inspect.unwrap(vars(cls)[method]), "__code__", None)
            if code is None or "super" not in code.co_names:
                raise SandboxError(
                    f"Can't wrap {tool.name}: {cls.__name__} replaces {method}(), so its calls "
                    f"would go around the sandbox. Do the work in {seam}(), or call this tool "
                    "from a function and make a tool of that."
                )
