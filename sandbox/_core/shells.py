"""Wrappers of the same kind as their tool: sync, async, or a stream of either."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import aclosing
from typing import Any

from sandbox._calls import Outcome
from sandbox._core.attempt import Attempt
from sandbox._core.binding import Kind, annotations_of, function_of, signature_of
from sandbox._core.engine import Engine
from sandbox._core.jobs import afinish, finish
from sandbox._core.shortcut import NOT_TAKEN, shortcut_for

__tracebackhide__ = True  # pytest shows the user's frames and the message, not ours

# Gives None for a call made from inside a real tool, which then runs directly.
Start = Callable[[tuple[Any, ...], dict[str, Any]], Attempt | None]


def outcome_of(engine: Engine, attempt: Attempt) -> Outcome:
    begun = engine.begin(attempt)
    return begun if isinstance(begun, Outcome) else finish(begun, engine.coder)


async def aoutcome_of(engine: Engine, attempt: Attempt) -> Outcome:
    begun = engine.begin(attempt)
    outcome = begun if isinstance(begun, Outcome) else await afinish(begun, engine.coder)
    await _let_others_run()
    return outcome


async def _let_others_run() -> None:
    """After every async call, served or real, so that tasks interleave alike in every mode."""
    import asyncio  # slow to import, and sync users never need it

    if asyncio._get_running_loop():  # None under another event loop
        await asyncio.sleep(0)


def deliver(outcome: Outcome) -> Any:
    if outcome.error is not None:
        raise outcome.error
    return outcome.result


def make_shell(engine: Engine, fn: Any, kind: Kind, start: Start, name: str) -> Any:
    shortcut = shortcut_for(engine)

    def sync(*args: Any, **kwargs: Any) -> Any:
        if (attempt := start(args, kwargs)) is None:
            return fn(*args, **kwargs)
        if (result := shortcut(attempt)) is not NOT_TAKEN:
            return result
        return deliver(outcome_of(engine, attempt))

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        if (attempt := start(args, kwargs)) is None:
            return await fn(*args, **kwargs)
        if (result := shortcut(attempt)) is not NOT_TAKEN:
            await _let_others_run()
            return result
        return deliver(await aoutcome_of(engine, attempt))

    def stream(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if (attempt := start(args, kwargs)) is None:
            return (yield from fn(*args, **kwargs))
        outcome = outcome_of(engine, attempt)
        yield from outcome.result or ()
        deliver(outcome)
        return outcome.returned

    async def async_stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if (attempt := start(args, kwargs)) is None:
            async with aclosing(fn(*args, **kwargs)) as items:
                async for item in items:
                    yield item
            return
        outcome = await aoutcome_of(engine, attempt)
        for item in outcome.result or ():
            yield item
        deliver(outcome)

    shells = {"sync": sync, "async": asynchronous, "stream": stream, "async stream": async_stream}
    return _dress(shells[kind], fn, name)


def _dress(shell: Any, fn: Any, name: str) -> Any:
    """Frameworks read a tool's schema from its name, docstring, signature and annotations."""
    if inspect.isroutine(fn):
        return functools.update_wrapper(shell, fn)
    function, signature = function_of(fn), signature_of(fn)
    functools.update_wrapper(shell, function, updated=())
    if fn.__doc__ and fn.__doc__ != functools.partial.__doc__:
        shell.__doc__ = fn.__doc__
    shell.__name__ = shell.__qualname__ = getattr(fn, "__name__", name)
    shell.__signature__ = signature
    shown = {*signature.parameters, "return"}
    annotations = annotations_of(function)
    shell.__annotations__ = {k: annotation for k, annotation in annotations.items() if k in shown}
    return shell
