"""A thread or a process that plays trials on behalf of an executor's worker.

The worker only waits for it. So a trial that hangs or dies costs a helper, and never the executor.
A stopped clock stays out of a cluster's worker too, whose timers it would set months late.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, BinaryIO, NamedTuple, NoReturn

from sandbox._errors import Halt, SandboxError
from sandbox.suite._running import loop
from sandbox.suite._running.plan import Played, Setup, timed_out
from sandbox.suite._running.play import OpenTrial, Player

Job = Callable[[Player], Any]

_GRACE = 10  # seconds for a helper to close its worlds


class Died(NamedTuple):
    """A helper's process is gone, perhaps for not heeding its timeout."""

    status: int

    def error(self, setup: Setup) -> SandboxError:
        if setup.timeout and self.status == -getattr(signal, "SIGALRM", 1000):
            return timed_out(setup)
        how = "was killed by signal" if self.status < 0 else "exited with"
        return SandboxError(f"The trial's process died: it {how} {abs(self.status)}.")


class Crew:
    """Helpers, each kept for the next job unless its last has spent it.

    Asked for a job, a helper gives its result or its error.
    """

    def __init__(self, hire: Callable[[], "HelperThread | HelperProcess"]) -> None:
        self._hire, self._lock = hire, threading.Lock()
        self._idle, self._busy, self._spent = list[Any](), list[Any](), list[Any]()
        self._closed = self._stopped = False

    def run(self, job: Any) -> Any:
        with self._lock:
            if self._stopped:
                raise KeyboardInterrupt
            self._busy.append(helper := self._idle.pop() if self._idle else self._hire())
        answer = helper.ask(job)
        with self._lock:
            self._busy.remove(helper)
            # A process pool has queued trials that can't be cancelled.
            self._stopped |= isinstance(answer, KeyboardInterrupt)
            is_spent = isinstance(answer, Died | KeyboardInterrupt) or _expired(answer)
            (self._spent if is_spent else self._idle).append(helper)
        if self._closed:
            self.close()
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def stop(self) -> None:
        with self._lock:
            self._stopped, busy = True, list(self._busy)
        for helper in busy:
            helper.stop()

    def close(self) -> None:
        """Each busy helper follows when its job ends."""
        with self._lock:
            idle, spent, self._idle, self._spent = self._idle, self._spent, [], []
            self._closed = True
        for helper in idle + spent:
            helper.close(hung=helper in spent)


class HelperThread:
    """A daemon, so that a hung agent does not keep the program from ending."""

    def __init__(self, setup: Setup, haunted: threading.Event) -> None:
        self._jobs, self._answers = SimpleQueue[Job | None](), SimpleQueue[Any]()
        self._player = Player(setup, partial(_timer, self._answers.put, int), haunted)
        self._thread = threading.Thread(target=self._serve, name="sandbox-trial", daemon=True)
        self._thread.start()

    def ask(self, job: Job) -> Any:
        self._jobs.put(job)
        return self._answers.get()

    def stop(self) -> None:
        self._player.stop()
        self._answers.put(KeyboardInterrupt())

    def close(self, *, hung: bool) -> None:
        self._jobs.put(None)
        self._thread.join(0.2 if hung else None)
        if self._thread.is_alive():  # it may hold a lock that closing its world would wait for
            closer = threading.Thread(target=self._player.worlds.close, daemon=True)
            closer.start()
            closer.join(_GRACE)

    def _serve(self) -> None:
        with suppress(Halt):
            while job := self._jobs.get():
                try:
                    self._answers.put(job(self._player))
                except BaseException as error:
                    self._answers.put(error)
        self._player.worlds.close()


class HelperProcess:
    """It ends when its pipe closes, as that does however its parent ends.

    `multiprocessing` is of no use here: a cluster's workers are daemons, which it allows no child.
    """

    def __init__(self, *loads: bytes, fork: bool = False) -> None:
        """`loads` are pickled functions to call there, of which the last gives the `Setup`."""
        self._loads = loads
        self._jobs, self._answers, self._wait = _forked() if fork else _spawned()

    def ask(self, job: bytes) -> Any:
        try:
            pickle.dump((self._loads, job), self._jobs)
            self._jobs.flush()
            self._loads, answer = (), pickle.load(self._answers)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            return KeyboardInterrupt() if self._jobs.closed else Died(self.close())
        if _expired(answer):
            self.close()
        return answer

    def stop(self) -> None:
        with suppress(OSError):
            self._jobs.close()

    def close(self, *, hung: bool = False) -> int:
        self.stop()
        if self._answers.closed:
            return 0
        with self._answers:
            return self._wait()


def _forked() -> tuple[Any, Any, Callable[[], int]]:
    (jobs, to_child), (from_child, answers) = os.pipe(), os.pipe()
    sys.stdout.flush()
    if not (pid := os.fork()):
        os.close(to_child)
        atexit._clear()  # those are the parent's
        _Server(os.fdopen(jobs, "rb"), os.fdopen(answers, "wb")).serve()
    os.close(jobs)
    os.close(answers)
    ends = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")
    return *ends, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _spawned() -> tuple[Any, Any, Callable[[], int]]:
    deaf = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"  # also while it imports
    command = [sys.executable, "-c", f"{deaf}; import {__name__} as helpers; helpers.main()"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
    return child.stdin, child.stdout, child.wait


def main() -> NoReturn:
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the agent prints must stay out of the answers
    _Server(jobs, answers).serve()


class _Server:
    """The main thread plays, as an agent may set signals, and another sees the pipe close."""

    def __init__(self, pipe: BinaryIO, answers: BinaryIO) -> None:
        self._pipe, self._answers, self._jobs = pipe, answers, SimpleQueue[Any]()
        self._player: Player | None = None
        self._busy, self._sending, self._leaving = (threading.Lock() for _ in range(3))

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGINT, lambda *_: None)  # the parent hears it too, and decides
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=self._leave).start())
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            while message := self._jobs.get():
                with self._busy:
                    if not self._jobs.empty():  # the pipe has closed already
                        break
                    answer = self._answer(*message)
                self._send(answer)
        finally:
            self._leave()

    def _listen(self) -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._jobs.put(pickle.load(self._pipe))
        self._jobs.put(None)
        if self._busy.locked():
            self._leave()

    def _answer(self, loads: tuple[bytes, ...], job: bytes) -> Any:
        try:
            if loads:
                timer = partial(_timer, self._send, getattr(signal, "alarm", int))
                self._player = Player([_unpickled(load)() for load in loads][-1], timer)
            return _unpickled(job)(self._player)
        except KeyboardInterrupt:
            return KeyboardInterrupt()
        except Exception as error:  # its class may be one that the caller can't load
            is_ours = isinstance(error, SandboxError)
            return SandboxError(str(error) if is_ours else traceback.format_exc())

    def _send(self, answer: object) -> None:
        with self._sending:  # held for good after a timeout, which both threads would answer
            if not self._leaving.locked():
                pickle.dump(answer, self._answers)
                self._answers.flush()
            if _expired(answer):
                self._leave()

    def _leave(self) -> NoReturn:
        self._leaving.acquire()
        threading.Timer(_GRACE, os._exit, [1]).start()
        try:
            if self._player:
                self._player.stop()
                loop.close()
                self._player.worlds.close()
            atexit._run_exitfuncs()  # a hung agent would keep the interpreter from getting there
            sys.stdout.flush()
        finally:
            os._exit(0)


@contextmanager
def _timer(answer: Callable[[Played], object], alarm: Any, trial: OpenTrial) -> Iterator[None]:
    """When the time is up, another thread ends the trial and answers for it.

    Code such as a regular expression can keep every other thread from running, but no `alarm`.
    """

    def expire() -> None:
        with suppress(KeyboardInterrupt):  # either way, another thread may just have ended it
            if _expired(played := trial.end(expired=True)):
                answer(played)

    timer = threading.Timer(limit := trial.setup.timeout or 0, expire)
    timer.daemon = True
    if limit:
        timer.start()
        alarm(round(limit + _GRACE))
    try:
        yield
    finally:
        timer.cancel()
        alarm(0)


def _expired(answer: object) -> bool:
    return isinstance(answer, Played) and answer.stopped == "timeout"


def _unpickled(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except (ImportError, AttributeError) as error:
        raise SandboxError(
            f"A worker can't load the suite: {error}. Every worker must be able to import the "
            "same modules as the caller: install them there, or put them on its PYTHONPATH."
        ) from error
