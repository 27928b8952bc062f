"""Where a run's trials are played: in this process, or pickled for another."""

import functools
import multiprocessing.util
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

import cloudpickle

from sandbox._codec import Coder
from sandbox._errors import SandboxError
from sandbox.suite._cases.case import Case
from sandbox.suite._running.cassettes import Shelf
from sandbox.suite._running.child import in_child
from sandbox.suite._running.play import Injection, Job, Played, Setup, play
from sandbox.suite._running.worlds import Worlds

T = TypeVar("T")


class Stage:
    """Turns trials into functions that the executor can run."""

    def __init__(self, setup: Setup, executor: Executor | None) -> None:
        if executor is not None and not hasattr(executor, "submit"):
            raise TypeError(
                f"executor= takes an Executor, such as ThreadPoolExecutor(8), not {executor!r}."
            )
        self.setup = setup
        self.executor = executor
        self.worlds = Worlds()
        self.coder = Coder(setup.options.get("types", ()))
        self._shipped: bytes | None = None
        if not isinstance(executor, ThreadPoolExecutor | None):
            # Random bytes tell a worker that this is a new run, and keep Dask from reusing results.
            self._shipped = _pickled((os.urandom(16), setup), "The suite")

    def world_key(self, case: Case) -> int:
        return id(case.world or self.setup.world)

    def task(
        self, case: Case, trial: int, shelf: Shelf, injection: Injection | None = None
    ) -> Callable[[], Played]:
        cassette = str(shelf.path) if shelf.path else None
        job = Job(case, trial, shelf.mode, self.world_key(case), cassette, injection)
        if self._shipped is None:
            return functools.partial(play, self.setup, self.worlds, job, shelf.recordings)
        pickled = _pickled((play, job, shelf.recordings), f"Case {case.id!r}")
        return self._ship(self._shipped, pickled, shelf.recordings.now())

    def call(self, fn: Callable[..., T], *args: object) -> T:
        """Run `fn(setup, worlds, *args)` where the trials will run, and wait for it."""
        if self._shipped is None or self.executor is None:
            return fn(self.setup, self.worlds, *args)
        job = self._ship(self._shipped, _pickled((fn, *args), "The suite"), None)
        result: T = self.executor.submit(job).result()
        return result

    def _ship(self, run: bytes, pickled: bytes, recorded_now: str | None) -> Callable[[], Any]:
        job = functools.partial(_unpack_and_call, run, pickled)
        stops_clock = self.setup.options.get("now") or recorded_now
        if stops_clock and not isinstance(self.executor, ProcessPoolExecutor):
            return functools.partial(in_child, run, job)
        return job

    def close(self) -> None:
        self.worlds.close()


def _pickled(value: object, subject: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise SandboxError(
            f"{subject} can't be sent to another process: {error}. Build clients, connections and "
            "locks inside run() or the world's factory, or use a ThreadPoolExecutor."
        ) from error


def _unpickled(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except (ImportError, AttributeError) as error:
        raise SandboxError(
            f"A worker can't load the suite: {error}. Every worker must be able to import the "
            "same modules as the caller: install them there, or put them on its PYTHONPATH."
        ) from error


_lock = threading.Lock()
_current: dict[bytes, tuple[Setup, Worlds]] = {}  # the run that this worker last served


def _unpack_and_call(run: bytes, pickled: bytes) -> Any:
    with _lock:
        if run not in _current:
            for _, worlds in _current.values():
                worlds.close()
            _current.clear()
            _current[run] = (_unpickled(run)[1], Worlds())
            # A pool's workers end without running atexit hooks.
            multiprocessing.util.Finalize(None, _current[run][1].close, exitpriority=0)
        setup, worlds = _current[run]
    fn, *args = _unpickled(pickled)
    return fn(setup, worlds, *args)
