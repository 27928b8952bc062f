"""The one event loop of a process, on which an app's pools live from trial to trial.

The main thread runs it while it waits, so that an agent finds its signals and its SQLite
connections. For other threads, one more runs it: a task that holds a greenlet can't change threads.
"""

import asyncio
import ctypes
import os
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from sandbox._errors import Halt, SandboxError
from sandbox._watch import hooks

Lifespan = Callable[[], AbstractContextManager[object] | AbstractAsyncContextManager[object]]
Tasks = WeakSet[asyncio.Task[Any]]

_PATIENCE = 2  # seconds for the loop to answer, or for a task to heed its cancellation
_ABOUT_LIFESPANS = (
    "Raised by lifespan=, which takes a function of no arguments that gives a context manager. "
    "Replay starts no world, so one that has to connect calls world.reset() first."
)

_lock = threading.Lock()
_started: ContextVar[Tasks | None] = ContextVar("started", default=None)
made: dict[int, "Loop"] = {}  # by process: a fork that collected its parent's would break it there


def current() -> "Loop":
    with _lock:
        if os.getpid() not in made:
            made[os.getpid()] = Loop()
            # Unlike atexit's hooks, these run before Python waits for a lifespan's threads.
            threading._register_atexit(close)  # type: ignore[attr-defined]
        return made[os.getpid()]


def rest() -> None:
    if loop := made.get(os.getpid()):
        loop.rest()


def close() -> None:
    if (loop := made.pop(os.getpid(), None)) and loop.answers():
        loop.run(loop.wind_down())


class Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(_noted)
        self._jobs: dict[int, Future[None]] = {}  # by the thread that waits for each
        self._aside: threading.Thread | None = None
        self._on_main, self._entering = False, threading.Lock()
        self._lifespans: dict[Lifespan, asyncio.Task[None]] = {}
        self._ending = asyncio.Event()

    def run(self, awaitable: Awaitable[Any], started: Tasks | None = None) -> Any:
        """In this thread's context. The tasks that it starts, but for a tool's, join `started`."""
        done: Future[Any] = Future()

        async def main() -> None:
            _started.set(started)
            try:
                done.set_result(await awaitable)
            except BaseException as error:
                done.set_exception(error)

        if (busy := asyncio._get_running_loop()) is self._loop:
            raise SandboxError("An async trial can't run a suite. Use asyncio.to_thread for that.")
        is_main = threading.current_thread() is threading.main_thread()
        with _lock:
            job = asyncio.run_coroutine_threadsafe(main(), self._loop)
            self._jobs[threading.get_ident()] = job
            is_free = not (self._aside or self._on_main)
            if here := is_free and is_main and not busy:
                self._on_main = True
            elif is_free:
                self._aside = threading.Thread(target=self._serve, name="sandbox-loop", daemon=True)
                self._aside.start()
        try:
            if here:
                self._run_here()
            return done.result()
        finally:
            self._jobs.pop(threading.get_ident()).cancel()

    def enter(self, lifespan: Lifespan, prepare: Callable[[], object]) -> None:
        """Only once, after `prepare()`."""
        with self._entering:
            if lifespan not in self._lifespans:
                prepare()
                try:
                    self._lifespans[lifespan] = self.run(self._enter(lifespan))
                except Exception as error:
                    error.add_note(_ABOUT_LIFESPANS)
                    raise

    def runner_for(self, thread: int) -> int:
        """The thread that is running this one's code."""
        return (thread in self._jobs and self._aside and self._aside.ident) or thread

    def stop(self, thread: int) -> bool:
        """Stop the code of `thread`, and tell whether that has cost the loop."""
        if (job := self._jobs.get(thread)) is None:
            halt(thread)
        elif job.cancel() and not self.answers():
            if made.get(os.getpid()) is self:
                del made[os.getpid()]
            if all(job.cancelled() for job in list(self._jobs.values())):  # else it may be theirs
                halt(self.runner_for(thread))
            return True
        return False

    def answers(self) -> bool:
        heard = threading.Event()
        self._loop.call_soon_threadsafe(heard.set)
        return not self._loop.is_running() or heard.wait(_PATIENCE)

    def rest(self) -> None:
        """Leave no thread behind, unless another run still needs it."""
        with _lock:
            if self._aside and not self._jobs:
                aside, self._aside = self._aside, None
                self._loop.call_soon_threadsafe(self._loop.stop)
                aside.join(_PATIENCE)

    async def wind_down(self) -> None:
        self._ending.set()
        if self._lifespans:
            await asyncio.wait(self._lifespans.values())
        self._lifespans.clear()  # so that asyncio reports what they raised
        await cancel(asyncio.all_tasks() - {asyncio.current_task()})
        await self._loop.shutdown_asyncgens()

    def _run_here(self) -> None:
        """Until the jobs that other threads bring meanwhile are done too."""
        try:
            while True:
                with _lock:
                    if not (left := [job for job in self._jobs.copy().values() if not job.done()]):
                        self._on_main = False
                        return
                with suppress(SystemExit, asyncio.CancelledError):  # its task's awaiter gets that
                    self._loop.run_until_complete(asyncio.wrap_future(left[0], loop=self._loop))
        finally:
            self._on_main = False

    def _serve(self) -> None:
        with suppress(Halt):
            while True:
                with suppress(SystemExit, KeyboardInterrupt):  # a task's, whose awaiter gets it too
                    return self._loop.run_forever()

    async def _enter(self, lifespan: Lifespan) -> asyncio.Task[None]:
        """One task enters and leaves it, as a task group demands."""
        entered = self._loop.create_future()

        async def live() -> None:
            async with AsyncExitStack() as stack:
                if isinstance(manager := lifespan(), AbstractAsyncContextManager):
                    await stack.enter_async_context(manager)
                else:
                    stack.enter_context(manager)
                entered.set_result(None)
                await self._ending.wait()

        task = asyncio.create_task(live())
        await asyncio.wait([entered, task], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()  # raises what kept it from being entered
        return task


async def cancel(tasks: Iterable[Any]) -> None:
    if cancelled := [task for task in list(tasks) if task.cancel()]:
        await asyncio.wait(cancelled, timeout=_PATIENCE)


def halt(thread: int) -> None:
    """A thread can't be killed, but it can be made to raise when it next runs any Python."""
    raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
    raise_in(ctypes.c_ulong(thread), ctypes.py_object(Halt))
    # Until some thread takes such an exception, Python 3.11 hangs any code under a tracer or
    # profiler. The sleeper may never wake, so take one here.
    with suppress(Halt):
        raise_in(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Halt))


def _noted(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(coroutine, loop=loop, **options)
    if (started := _started.get()) is not None and hooks.current.get() is None:
        started.add(task)
    return task
