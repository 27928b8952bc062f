"""Awaiting from sync code, on the event loop where the app's clients live."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

__tracebackhide__ = True

T = TypeVar("T")

_PATIENCE = 1.0  # seconds after which another thread's loop is taken to be waiting for us


class Loops:
    """Where the app's loop can't be had, one of its own stands in until `close`."""

    def __init__(self) -> None:
        self._own = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def run(self, work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None) -> T:
        here = asyncio._get_running_loop()
        loop = loop if loop and not loop.is_closed() else here
        if loop and not loop.is_running():
            return _off_the_loop(lambda: loop.run_until_complete(work))
        if loop is here and isinstance(loop, asyncio.BaseEventLoop):
            return _nested(loop, work)
        if loop and loop is not here and _responds(loop):
            return asyncio.run_coroutine_threadsafe(work, loop).result()
        return _off_the_loop(lambda: self._own.run(work, context=contextvars.copy_context()))

    def close(self) -> None:
        _off_the_loop(self._own.close)


def _off_the_loop(fn: Callable[[], T]) -> T:
    if not asyncio._get_running_loop():
        return fn()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, fn).result()


def _responds(loop: asyncio.AbstractEventLoop) -> bool:
    loop.call_soon_threadsafe((heard := threading.Event()).set)
    return heard.wait(_PATIENCE)


def _nested(loop: Any, work: Coroutine[Any, Any, T]) -> T:
    """Turn the loop by hand from inside one of its tasks, as under `with` in an async test."""
    tasks: Any = asyncio.tasks
    outer, due = asyncio.current_task(), len(loop._ready)
    task: asyncio.Task[T] = loop.create_task(work)
    if outer:
        tasks._leave_task(loop, outer)
    try:
        while not task.done():
            loop._run_once()
    finally:
        task.cancel()
        if outer:
            tasks._enter_task(loop, outer)
        for _ in range(due):  # the turn that we interrupted has counted its callbacks
            loop.call_soon(bool)
    return task.result()
