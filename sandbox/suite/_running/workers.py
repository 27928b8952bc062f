"""Sending trials to any executor, some in order and the rest at once."""

import inspect
import io
import marshal
import multiprocessing.util
import os
import pickle
import pkgutil
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from dataclasses import replace
from functools import cached_property, partial
from operator import methodcaller
from queue import SimpleQueue
from types import CodeType
from typing import Any

import cloudpickle

from sandbox._errors import CassetteError, SandboxError
from sandbox._protocols import is_world
from sandbox.suite._cases.case import Case
from sandbox.suite._results.trial import Trial, load_trial
from sandbox.suite._running import loop
from sandbox.suite._running.cassettes import CaseCassette
from sandbox.suite._running.helpers import Crew, Died, HelperProcess, HelperThread, Job
from sandbox.suite._running.plan import Broken, Played, Setup, TrialPlan, unplayed
from sandbox.suite._running.play import Haunted, Player

Task = Callable[[], Any]
# Tasks that must run in order: it yields each, and is sent its result. It runs in the caller's
# thread, so it may write files without a lock.
Strand = Generator[Task, Any, None]
Playing = Generator[Task, Any, tuple[Trial, Played]]

_IN_FLIGHT = 1024
_UNKNOWN_POOL = 16  # workers, where an executor does not tell


class _Unpicklable(SandboxError):
    pass


class Processes(ThreadPoolExecutor):
    """The command line's: each thread waits for a process of ours, which first calls `prepare`."""

    def __init__(self, workers: int, prepare: Callable[[], object]) -> None:
        super().__init__(workers)
        self.prepare = prepare


class Workers:
    """Where a run's trials are played."""

    def __init__(self, setup: Setup, executor: Executor | None, cases: Iterable[Case]) -> None:
        if executor is not None and not hasattr(executor, "submit"):
            raise TypeError(
                f"executor= takes an Executor, such as ThreadPoolExecutor(8), not {executor!r}."
            )
        self.setup, self.coder = setup, setup.coder()
        self.player = Player(setup)  # with no executor
        self._shared = [world for case in cases if is_world(world := setup.world_of(case))]
        self._closing = ExitStack()
        if executor is None and setup.timeout:
            executor = self._closing.enter_context(ThreadPoolExecutor(1))
        self._executor = executor
        self._remote = not isinstance(executor, ThreadPoolExecutor | ProcessPoolExecutor | None)
        self._haunted = threading.Event()  # set once trials can't be played in this process
        self._threads = Crew(partial(HelperThread, setup, self._haunted))
        prepare = [pickle.dumps(executor.prepare)] if isinstance(executor, Processes) else []
        self._processes = Crew(lambda: HelperProcess(*prepare, self._shipped))
        self._may_stay = not prepare
        if prepare:
            self._haunted.set()

    def plan(self, case: Case, number: int, cassette: CaseCassette) -> TrialPlan:
        now, world = self.setup.options.get("now") or cassette.now, self.setup.world_of(case)
        return TrialPlan(case, number, cassette.mode, cassette.http, now, id(world))

    def play(
        self, case: Case, number: int, cassette: CaseCassette, broken: Broken | None = None
    ) -> Playing:
        """For a strand to yield from. A cassette or a process that fails costs only this trial."""
        plan = replace(self.plan(case, number, cassette), broken=broken)
        try:
            plan = replace(plan, cassette=cassette.source(remote=self._remote))
        except CassetteError as error:
            played = unplayed(self.setup, plan, "broken", error)
        else:
            played = yield self._task(methodcaller("play", plan), f"Case {case.id!r}")
        if isinstance(played, Died):
            played = unplayed(self.setup, plan, "error", played.error(self.setup))
            cassette.recover()
        return load_trial(played.trial, self.coder), played

    def seeds(self, plans: list[TrialPlan]) -> list[str | None]:
        """Asked where the trials will run, since the caller may have no way to build a world."""
        seeds: list[str | None] = []

        def strand() -> Strand:
            if isinstance(found := (yield self._task(methodcaller("seeds", plans))), Died):
                died = found.error(self.setup)
                raise SandboxError(f"{died} It had only loaded the suite or built its world.")
            seeds.extend(found)

        self.drive([strand()])
        return seeds

    def drive(self, strands: Iterable[Strand], *, queue: bool = True) -> None:
        """Run every strand to its end. If one raises, the tasks that have not begun never do.

        With no `queue`, a strand is asked for a task only when a worker is free for it.
        """
        if self._executor is None:
            for strand in strands:
                task = _advance(strand, None)
                while task:
                    task = _advance(strand, task())
        else:
            workers = getattr(self._executor, "_max_workers", _UNKNOWN_POOL)
            self._drive_on(self._executor, strands, _IN_FLIGHT if queue else workers)

    def close(self) -> None:
        with self._closing:
            self.player.worlds.close()
            self._threads.close()
            self._processes.close()
            loop.rest()

    def _task(self, job: Job, subject: str = "The suite") -> Task:
        if self._executor is None:
            return partial(job, self.player)
        if isinstance(self._executor, ThreadPoolExecutor):
            return partial(self._on_thread, job, copy_context(), subject)
        # A fork would share the connections of a world or of pools that were made before it.
        pooled = loop.made and (self.setup.lifespan or inspect.iscoroutinefunction(self.setup.run))
        may_fork = not (self._shared or pooled)
        return partial(_on_worker, self._shipped, self._pickled(job, subject), may_fork)

    def _on_thread(self, job: Job, context: Context, subject: str) -> Any:
        while True:
            if self._haunted.is_set():
                try:
                    return self._processes.run(self._pickled(job, subject))
                except _Unpicklable:
                    if not self._may_stay:
                        raise
                    self._haunted.clear()  # and trust the thread to halt when it wakes
            with suppress(Haunted):
                return self._threads.run(lambda player: context.run(job, player))

    @cached_property
    def _shipped(self) -> bytes:
        """Bytes past the pickle tell a worker that this is a new run, and Dask not to reuse one."""
        setup = self.setup
        return self._pickled(lambda: setup, "The suite") + os.urandom(16)

    def _pickled(self, value: object, subject: str) -> bytes:
        file = io.BytesIO()
        try:
            _Pickler(file, self._shared).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise _Unpicklable(
                f"{subject} can't be sent to another process: {error}. Build clients, connections "
                "and locks inside run() or the world's factory, keep a world that the suite is "
                "given in a module that can be imported, or use a ThreadPoolExecutor."
            ) from error
        return file.getvalue()

    def _drive_on(self, executor: Executor, strands: Iterable[Strand], at_once: int) -> None:
        waiting, running = iter(strands), dict[Future[Any], Strand]()
        ended: SimpleQueue[Future[Any]] = SimpleQueue()

        def advance(strand: Strand, result: Any) -> None:
            if task := _advance(strand, result):
                future = executor.submit(task)
                running[future] = strand
                future.add_done_callback(ended.put)

        try:
            while True:
                while len(running) < at_once and ended.empty() and (new := next(waiting, None)):
                    advance(new, None)
                if not running:
                    return
                future = ended.get()
                advance(running.pop(future), future.result())
        except BaseException:
            begun = [future for future in running if not future.cancel()]
            self._threads.stop()
            self._processes.stop()
            for future in wait(begun, timeout=2).done:  # a trial that was paid for is kept
                if future.exception() is None and not isinstance(future.result(), Died):
                    with suppress(Exception):
                        _advance(running[future], future.result())
            raise


_lock = threading.Lock()
_crews: dict[bytes, Crew] = {}  # for the run that this worker last served


def _on_worker(run: bytes, job: bytes, may_fork: bool) -> Any:
    with _lock:
        if run not in _crews:
            while _crews:
                _crews.popitem()[1].close()
            # A fork keeps what a pool's initializer set up, but is safe only with one thread.
            fork = may_fork and hasattr(os, "fork") and threading.active_count() == 1
            _crews[run] = Crew(partial(HelperProcess, run, fork=fork))
            # A pool's workers end without running atexit hooks.
            multiprocessing.util.Finalize(None, _crews[run].close, exitpriority=0)
        crew = _crews[run]
    return crew.run(job)


def _advance(strand: Strand, result: Any) -> Task | None:
    try:
        return strand.send(result)
    except StopIteration:
        return None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A world that the app is wired to travels by name, so that each process builds its own."""

    def __init__(self, file: io.BytesIO, worlds: Sequence[object]) -> None:
        super().__init__(file)
        self._worlds = {id(world) for world in worlds}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._worlds and (name := _name_of(value)):
            return pkgutil.resolve_name, (name,)
        if type(value) is CodeType:  # cloudpickle drops its file's name, and so its digest
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _name_of(world: object) -> str | None:
    from sandbox.suite import Suite

    for module_name, module in dict(sys.modules).items():
        if module_name not in ("__main__", "__mp_main__"):
            for name, value in dict(getattr(module, "__dict__", {})).items():
                if value is world:
                    return f"{module_name}:{name}"
                if type(value) is Suite and value._world is world:
                    return f"{module_name}:{name}._world"
    return None
