"""Where a run's trials are played: in this process, or pickled for another."""

import functools
import multiprocessing.util
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

import cloudpickle
import msgspec

from sandbox._values.codec import Coder
from sandbox._values.errors import SandboxError
from sandbox.suite._case import Case
from sandbox.suite._play import Injection, Job, Played, Setup, play
from sandbox.suite._saved import SavedTrial, load_trial
from sandbox.suite._shelf import Recordings, Shelf
from sandbox.suite._trial import Trial
from sandbox.suite._worlds import Worlds

_decode_trial = msgspec.json.Decoder(SavedTrial).decode


class Stage:
    """Turns trials into functions for the executor, and what they return into trials."""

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
        cassette = shelf.path and str(shelf.path)
        job = Job(case, trial, shelf.mode, self.world_key(case), cassette, injection)
        if self._shipped is None:
            return functools.partial(play, self.setup, self.worlds, job, shelf.recordings)
        pickled = _pickled(job, f"Case {case.id!r}")
        return functools.partial(_play_shipped, self._shipped, pickled, shelf.recordings)

    def trial(self, played: Played) -> Trial:
        return load_trial(_decode_trial(played.trial), self.coder)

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


_lock = threading.Lock()
_current: dict[bytes, tuple[Setup, Worlds]] = {}  # the run that this worker last served


def _play_shipped(shipped: bytes, job: bytes, recordings: Recordings) -> Played:
    with _lock:
        if shipped not in _current:
            for _, worlds in _current.values():
                worlds.close()
            _current.clear()
            _current[shipped] = (pickle.loads(shipped)[1], Worlds())
            # A pool's workers end without running atexit hooks.
            multiprocessing.util.Finalize(None, _current[shipped][1].close, exitpriority=0)
        setup, worlds = _current[shipped]
    return play(setup, worlds, pickle.loads(job), recordings)
