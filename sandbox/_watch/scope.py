"""What is known of the real call under way, and its passing on to the work that the call starts."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from inspect import CO_COROUTINE
from pathlib import Path
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any

import msgspec

from sandbox._watch import inner, native, workers
from sandbox._watch.hooks import Hooks, Real, callers, current, is_projects, routes, runs, within

if TYPE_CHECKING:
    from sandbox._watch.effects import Watch
    from sandbox._watch.ids import Pinned

__tracebackhide__ = True

_WHEN = ("soon", "soon_threadsafe", "later", "at")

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

    @property
    def needs_care(self) -> bool:
        """Whether there is anything for `looking_out` to see."""
        return bool(native.writers or self.callees or (self.watch and self.watch.inboxes))


class Muted(BaseException):
    """Ends a log handler that is about to send something again, past its own `except`."""


def watching() -> "Watch | None":
    watch = (scope := current.get()) and scope.watch
    return watch if watch and not watch.is_over else None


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
def looking_out(scope: Scope) -> Iterator[None]:
    """For what no hook sees on this thread."""
    watch = scope.watch
    before = native.unexplained() if watch and native.writers else None
    profiles = scope.callees or (watch and (native.talkers or watch.inboxes))
    with inner.profiled() if profiles else nullcontext():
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


def _announce(done: Callable[[], bool], cancel: Callable[[], object] | None = None) -> None:
    """Work for the call to wait on. A timer has `cancel`, and is an effect if it outlasts that."""
    if watch := watching():
        watch.jobs.append(done)
        watch.timers |= {done: cancel} if cancel else {}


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
    if isinstance(thread, threading.Timer) and not by_library():
        _announce(thread.finished.is_set, thread.cancel)
    elif not (thread.daemon and by_library()):  # which is a library's own housekeeping
        _announce(lambda: not thread.is_alive())


@hooks.on("asyncio.base_events", *(f"BaseEventLoop.call_{when}" for when in _WHEN))
@hooks.on("uvloop.loop", *(f"Loop.call_{when}" for when in _WHEN))
@hooks.on("concurrent.futures._base", "Future.add_done_callback")
def _later(real: Real, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not (watching() and args and _is_put_off(real.__name__)):
        return real(owner, *args, **kwargs)
    at, ended = int(not callable(args[0])), threading.Event()
    job = _carried(current.get(), args[at])

    def callback(*given: Any) -> None:
        try:
            job(*given)
        finally:
            ended.set()

    handle = real(owner, *args[:at], callback, *args[at + 1 :])
    is_off, cancel = (handle.cancelled, handle.cancel) if handle else (bool, bool)
    _announce(lambda: ended.is_set() or is_off(), cancel)
    return handle


@hooks.on("time", "sleep")
def _sleep(real: Real, /, *args: Any) -> Any:
    if not ((watch := watching()) and _is_put_off("sleep")):
        return real(*args)
    watch.timers[(woken := threading.Event()).is_set] = bool
    try:
        return real(*args)
    finally:
        woken.set()


def _is_put_off(by: str) -> bool:
    """Whether the project's code asks for it, and not just to pace a worker."""
    module, frame = next(each for each in callers() if each[0] != "asyncio.tasks")
    names = frame.f_code.co_names
    if not is_projects(module, frame.f_code.co_filename) or {by, "sleep"}.isdisjoint(names):
        return False
    return "sleep" not in names or not any(map(workers.is_looping, _own_frames(frame)))


def _own_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Outwards to where its task or callback began. uvloop has no frame to mark that place."""
    while frame and frame.f_globals.get("__name__") != "asyncio.events":
        yield frame
        is_coroutine, frame = frame.f_code.co_flags & CO_COROUTINE, frame.f_back
        if is_coroutine and not (frame and frame.f_code.co_flags & CO_COROUTINE):
            return


@hooks.on("asyncio.base_events", "BaseEventLoop.create_task")
@hooks.on("uvloop.loop", "Loop.create_task")
@hooks.on("asyncio", "run_coroutine_threadsafe")
def _create_task(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    task = real(*args, **kwargs)
    if (watch := watching()) and not by_library():
        watch.tasks.append(task) if hasattr(task, "get_loop") else _announce(task.done)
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
        _announce(done)
    return job


@hooks.on("multiprocessing.pool", "ThreadPool.__init__")
def _start_workers(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    return within(None, real, *args, **kwargs)
