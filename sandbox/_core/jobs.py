"""The path of a call is written once, as a generator; these two loops do its waiting for it.

A job yields seconds to sleep, a turn to wait for, or an attempt whose real tool is to run.
"""

import contextvars
import time
from collections.abc import Generator
from typing import Any, TypeVar, cast

from sandbox._calls import Outcome
from sandbox._codec import Coder
from sandbox._core import turns
from sandbox._core.attempt import Attempt, arun, run
from sandbox._core.turns import Turn

__tracebackhide__ = True

T = TypeVar("T")
Request = float | Turn | Attempt
Job = Generator[Request, Any, T]

_ASYNC = ("async", "async stream")


def finish(job: Job[T], coder: Coder) -> T:
    try:
        request = next(job)
        while True:
            try:
                reply = _do(request, coder)
            except BaseException as error:
                request = job.throw(error)
            else:
                request = job.send(reply)
    except StopIteration as done:
        return cast(T, done.value)


async def afinish(job: Job[T], coder: Coder) -> T:
    try:
        request = next(job)
        while True:
            try:
                reply = await _ado(request, coder)
            except BaseException as error:
                request = job.throw(error)
            else:
                request = job.send(reply)
    except StopIteration as done:
        return cast(T, done.value)


def _do(request: Request, coder: Coder) -> Outcome | None:
    if isinstance(request, Attempt):
        return _run_on_own_loop(request, coder) if request.kind in _ASYNC else run(request, coder)
    if not isinstance(request, Turn):
        time.sleep(request)
    elif request.ready:
        request.turns.block(request)
        while not request.ready.done():
            try:
                request.ready.result(turns.PATIENCE)
            except TimeoutError:
                request.turns.lose_patience(request)
    return None


async def _ado(request: Request, coder: Coder) -> Outcome | None:
    if isinstance(request, Attempt):
        return await arun(request, coder) if request.kind in _ASYNC else run(request, coder)
    import asyncio  # slow to import, and sync users never need it

    if not isinstance(request, Turn):
        if time.monotonic.__name__ == "fake_monotonic":
            await asyncio.to_thread(time.sleep, request)  # freezegun has stopped the loop's clock
        else:
            await asyncio.sleep(request)
    elif request.ready:
        ready = asyncio.wrap_future(request.ready)
        while not (await asyncio.wait([ready], timeout=turns.PATIENCE))[0]:
            request.turns.lose_patience(request)
    return None


def _run_on_own_loop(attempt: Attempt, coder: Coder) -> Outcome:
    """Catching up from sync code may need an async tool, while this thread's loop is busy."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        context = contextvars.copy_context()
        return pool.submit(lambda: context.run(asyncio.run, arun(attempt, coder))).result()
