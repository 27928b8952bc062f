"""The function behind a framework's tool: calling it, and putting the sandbox around it."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from inspect import Parameter, Signature
from types import NoneType
from typing import Any

from sandbox._adapters._contexts import Injected
from sandbox._errors import CannotRebuild, SandboxError
from sandbox._inspect.signatures import VARIADIC, defaults_of, hints_of, kind_of, signature_of
from sandbox._protocols import Args, Router

Function = Callable[..., Any]

_DATA = (NoneType, str, int, float, list, tuple, dict, Enum)


def declare(
    router: Router, name: str, fn: Function, hidden: Collection[str | None], **overrides: Any
) -> None:
    """Make a tool known by its function. `hidden` are the parameters that the framework fills."""
    signature = signature_of(fn)
    shown = [name for name in signature.parameters if name not in hidden]
    takes_any = any(parameter.kind in VARIADIC for parameter in signature.parameters.values())
    known = {
        "source": fn,
        "function": fn,
        "run": rerun(fn),
        "needs": [name for name in signature.parameters if name in hidden],
        "parameters": None if takes_any else shown,
        "defaults": defaults_of(signature),
        "returns": returns_of(fn),
    }
    router.declare(name, **known | overrides)


def seam(
    router: Router, name: str, fn: Function, hidden: Collection[str | None] = (), **overrides: Any
) -> Callable[[Function], Function]:
    """Declare a tool's function. This gives a decorator for it, and for those that lead to it.

    The framework's validation, callbacks and error handling lie outside that, so they work on a
    replayed answer or an injected error as on a real one.
    """
    signature = signature_of(fn)
    plain = (item for item in defaults_of(signature).items() if isinstance(item[1], _DATA))
    defaults = {key: value for key, value in plain if key not in hidden}
    declare(router, name, fn, hidden, defaults=defaults, **overrides)

    def decorate(real: Function) -> Any:
        through = Injected.acall if kind_of(real) == "async" else Injected.call

        def route(*positional: Any, **keywords: Any) -> Any:
            given, call = bind(real, signature, positional, keywords)
            injected = Injected({k: v for k, v in given.items() if k in hidden})
            args = defaults | {k: v for k, v in given.items() if k not in hidden}
            return through(injected, router, name, lambda now: call(given | now), args)

        return passing_for(real, route)

    return decorate


def passing_for(fn: Function, route: Function) -> Any:
    """`route`, with the name and signature of `fn`. If that is async, `route` gives awaitables."""

    async def asynchronous(*positional: Any, **keywords: Any) -> Any:
        return await route(*positional, **keywords)

    wrapper = functools.wraps(fn)(asynchronous if kind_of(fn) == "async" else route)
    wrapper.__name__ = getattr(fn, "__name__", type(fn).__name__)
    return wrapper


def with_members(tool: Any, **members: Any) -> Any:
    """A copy, past any validation."""
    vars(wrapped := copy.copy(tool)).update(members)
    return wrapped


def bind(
    fn: Function, signature: Signature, positional: tuple[Any, ...], keywords: Args
) -> tuple[Args, Callable[[Args], Any]]:
    """A call's arguments by name, and the way to pass such arguments just as these came.

    It raises `TypeError` for arguments that don't fit, alike in every mode.
    """
    signature.bind_partial(*positional, **keywords)
    named = (p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL)
    names = [next(named, f"*{place}") for place in range(len(positional))]

    def call(args: Args) -> Any:
        return fn(*(args[name] for name in names), **{name: args[name] for name in keywords})

    return dict(zip(names, positional, strict=True)) | keywords, call


def rerun(fn: Function, fixed: Args | None = None) -> Callable[[Args, Args], Any]:
    """Calls `fn` with a recorded call's arguments, and what was supplied for its context."""

    def run(args: Args, supplied: Args) -> Any:
        refuse_answers(args)
        given = (fixed or {}) | args | supplied
        spread = [name for name in given if name.startswith("*")]
        last = Parameter.VAR_POSITIONAL if spread else Parameter.POSITIONAL_OR_KEYWORD
        parameters = signature_of(fn).parameters.values()
        first = [p.name for p in parameters if p.kind < last and p.name in given]
        return fn(*[given.pop(name) for name in first + spread], **given)

    async def arun(args: Args, supplied: Args) -> Any:
        return await run(args, supplied)

    return arun if kind_of(fn) == "async" else run


def refuse_answers(args: Args) -> None:
    if any(name.startswith("*") and not name[1:].isdigit() for name in args):
        raise CannotRebuild("it went on from a pause or was garbled, so only its agent can make it")


def returns_of(fn: Any) -> Any:
    """The return annotation, or `...`."""
    return hints_of(fn).get("return", ...)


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
