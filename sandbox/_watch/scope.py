"""What is known of the real call under way, and its passing on to the work that the call starts."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any

import msgspec

from sandbox._watch import inner, native
from sandbox._watch.hooks import Hooks, Real, callers, current, is_projects, routes, runs, within

if TYPE_CHECKING:
    from sandbox._watch.effects import Watch
    from sandbox._watch.ids import Pinned

__tracebackhide__ = True

hooks = Hooks()


class Scope(msgspec.Struct):
    """Threads, pool jobs and tasks inherit it, and work that outlives the call keeps it."""

    call: Any  # the core's own record of it
    outer: "Scope | None"  # of another sandbox, whose tool made this call
    watch: "Watch | None" = None
    ids: "Pinned | None" = None
    callees: inner.Listeners | None = None
    files: Callable[[Path, bool], None] | None = None  # told of each, and whether it is written
    is_worlds: bool = False  # a world's own work, whose requests no cassette holds
    # Each frame that waits on a stopped clock: where its loop lies, and when it began.
    waits: dict[FrameType, tuple[range, int]] = {}


class Muted(BaseException):
    """Ends a log handler that is about to send something again, past its own `except`."""


def unwatched(fn: Real, /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` with what it does counting as no effect of the call's."""
    if (scope := current.get()) and scope.watch:
        return within(msgspec.structs.replace(scope, watch=None), fn, *args, **kwargs)
    return fn(*args, **kwargs)


def by_library() -> bool:
    for module, frame in callers():
        if module.partition(".")[0] not in sys.stdlib_module_names:
            return not is_projects(module, frame.f_code.co_filename)
    return True


@contextmanager
def looking_out(scope: Scope, *, alone: bool = True) -> Iterator[None]:
    """For what no hook sees on this thread, which other tasks share unless the call is `alone`."""
    watch = scope.watch
    before = native.unexplained() if watch and alone and native.writers else None
    with inner.profiled() if scope.callees or (watch and native.talkers) else nullcontext():
        yield
    if watch and before and (after := native.unexplained())[1] == before[1]:
        watch.wrote_natively(after[0] - before[0])


def _carried(scope: Scope | None, job: Real) -> Real:
    """With the call that is under way, and the run whose requests it makes."""
    outer = runs.get()

    def carried(*args: Any, **kwargs: Any) -> Any:
        token = runs.set(outer)
        try:
            with suppress(Muted), looking_out(scope) if scope else nullcontext():
                return within(scope, job, *args, **kwargs)
        finally:
            runs.reset(token)

    return carried


def _announce(scope: Scope | None, done: Callable[[], bool]) -> None:
    if scope and scope.watch:
        scope.watch.jobs.append(done)


@hooks.on("threading", "Thread.start")
def _start(real: Real, thread: threading.Thread) -> None:
    if not ((scope := current.get()) or routes) or thread.ident is not None:
        real(thread)
        return
    run = _carried(scope, thread.run)

    def run_once(_: object) -> None:
        try:
            run()
        finally:
            vars(thread).pop("run", None)  # or the thread would keep itself alive

    vars(thread)["run"] = MethodType(run_once, thread)  # Sentry takes it apart as a method
    real(thread)
    if not (thread.daemon and by_library()):  # which is a library's own housekeeping
        _announce(scope, lambda: not thread.is_alive())


@hooks.on("asyncio.base_events", "BaseEventLoop.create_task")
@hooks.on("uvloop.loop", "Loop.create_task")
def _create_task(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    task = real(*args, **kwargs)
    if (scope := current.get()) and scope.watch and not by_library():
        scope.watch.tasks.append(task)
    return task


@hooks.on("concurrent.futures.thread", "ThreadPoolExecutor.submit")
@hooks.on("multiprocessing.pool", "ThreadPool.apply_async", "ThreadPool._map_async")
@hooks.on("multiprocessing.pool", "ThreadPool.imap", "ThreadPool.imap_unordered")
@hooks.on("aiosqlite", "Connection._execute")
def _submit(real: Real, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The job gets the scope. A worker that starts for it does not, as it serves others later."""
    if not ((scope := current.get()) or routes):
        return real(pool, *args, **kwargs)
    if args:
        args = (_carried(scope, args[0]), *args[1:])
    elif "func" in kwargs:
        kwargs["func"] = _carried(scope, kwargs["func"])
    job = within(None, real, pool, *args, **kwargs)
    if done := getattr(job, "done", None) or getattr(job, "ready", None):
        _announce(scope, done)
    return job


@hooks.on("multiprocessing.pool", "ThreadPool.__init__")
def _start_workers(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    return within(None, real, *args, **kwargs)
