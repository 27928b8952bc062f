"""What is known of the real call under way, and its passing on to the work that the call starts."""

import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any

import msgspec

from sandbox._watch import inner
from sandbox._watch.hooks import Hooks, Real, callers, current, is_projects, within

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
    # Each frame that waits on a stopped clock: where its loop lies, and when it began.
    waits: dict[FrameType, tuple[range, int]] = {}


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


def _carried(scope: Scope, job: Real) -> Real:
    job = inner.on_its_thread(job) if scope.callees else job
    return lambda *args, **kwargs: within(scope, job, *args, **kwargs)


def _announce(scope: Scope, done: Callable[[], bool]) -> None:
    if scope.watch:
        scope.watch.jobs.append(done)


@hooks.on("threading", "Thread.start")
def _start(real: Real, thread: threading.Thread) -> None:
    if not (scope := current.get()) or thread.ident is not None:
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
    if not (scope := current.get()):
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
