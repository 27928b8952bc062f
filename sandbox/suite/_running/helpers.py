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
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, BinaryIO, NoReturn

from sandbox._errors import Halt, SandboxError
from sandbox.suite._running import loop
from sandbox.suite._running.plan import Played, Setup
from sandbox.suite._running.play import OpenTrial, Player

Job = Callable[[Player], Any]

_GRACE = 10  # seconds for a helper to close its worlds


class Died(SandboxError):
    """The helper's process is gone."""

    overdue = False  # it was killed for not heeding its timeout


@contextmanager
def _timer(answer: Callable[[Played], object], alarm: Any, trial: OpenTrial) -> Iterator[None]:
    """When the time is up, another thread ends the trial and answers for it.

    Code such as a regular expression can keep every other thread from running, but no `alarm`.
    """
    limit = trial.setup.timeout
    timer = threading.Timer(limit or 0, lambda: answer(trial.end(expired=True)))
    timer.daemon = True
    if limit:
        timer.start()
        alarm(round(limit + _GRACE))
    try:
        yield
    finally:
        timer.cancel()
        alarm(0)


def _expired(result: object) -> bool:
    return isinstance(result, Played) and result.stopped == "timeout"


class HelperThread:
    """A daemon, so that a hung agent does not keep the program from ending."""

    def __init__(self, setup: Setup, haunted: threading.Event) -> None:
        self.spent = False
        self._player = Player(setup, partial(_timer, self._give, int), haunted)
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._answer: Future[Any] = Future()
        self._thread = threading.Thread(target=self._serve, name="sandbox-trial", daemon=True)
        self._thread.start()

    def run(self, job: Job) -> Any:
        answer = self._answer = Future()
        if self.spent:
            raise KeyboardInterrupt
        self._jobs.put(job)
        self.spent |= _expired(result := answer.result())
        return result

    def stop(self) -> None:
        self.spent = True
        self._player.stop()
        with suppress(InvalidStateError):
            self._answer.set_exception(KeyboardInterrupt())

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(0.2 if self.spent else None)
        if self._thread.is_alive():  # it may hold a lock that closing its world would wait for
            closer = threading.Thread(target=self._player.worlds.close, daemon=True)
            closer.start()
            closer.join(_GRACE)

    def _give(self, result: object) -> None:
        with suppress(InvalidStateError):
            self._answer.set_result(result)

    def _serve(self) -> None:
        with suppress(Halt):
            while job := self._jobs.get():
                try:
                    self._give(job(self._player))
                except BaseException as error:
                    with suppress(InvalidStateError):
                        self._answer.set_exception(error)
        self._player.worlds.close()


class HelperProcess:
    """It ends when its pipe closes, as that does however its parent ends.

    `multiprocessing` is of no use here: a cluster's workers are daemons, which it allows no child.
    """

    def __init__(self, *loads: bytes, fork: bool = False) -> None:
        """`loads` are pickled functions to call there, of which the last gives the `Setup`."""
        self.spent = False
        self._loads = loads
        if fork:
            (jobs, to_child), (from_child, answers) = os.pipe(), os.pipe()
            sys.stdout.flush()
            if not (pid := os.fork()):
                os.close(to_child)
                atexit._clear()  # those are the parent's
                _serve(os.fdopen(jobs, "rb"), os.fdopen(answers, "wb"))
            os.close(jobs)
            os.close(answers)
            self._jobs: Any = os.fdopen(to_child, "wb")
            self._answers: Any = os.fdopen(from_child, "rb")
            self._wait: Callable[[], int] = lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        else:
            child = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as helpers; helpers.main()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            self._jobs, self._answers, self._wait = child.stdin, child.stdout, child.wait

    def run(self, job: bytes) -> Any:
        self.spent = True  # unless an answer says otherwise
        try:
            pickle.dump((self._loads, job), self._jobs)
            self._jobs.flush()
            self._loads = ()
            result, error = pickle.load(self._answers)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            if self._jobs.closed:
                raise KeyboardInterrupt from None
            status = self.close()
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            died = Died(f"The trial's process died: it {how}.")
            died.overdue = status == -getattr(signal, "SIGALRM", 0)
            raise died from None
        if error:
            raise error
        self.spent = _expired(result)
        return result

    def stop(self) -> None:
        with suppress(OSError):
            self._jobs.close()

    def close(self) -> int:
        self.stop()
        status = self._wait()
        self._wait = lambda: status
        self._answers.close()
        return status


def main() -> NoReturn:
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the agent prints must stay out of the answers
    _serve(jobs, answers)


def _serve(pipe: BinaryIO, answers: BinaryIO) -> NoReturn:
    """The main thread plays, as an agent may set signals, and another sees the pipe close."""
    jobs: SimpleQueue[Any] = SimpleQueue()
    players: list[Player] = []
    busy, sending, leaving = threading.Lock(), threading.Lock(), threading.Lock()

    def leave() -> NoReturn:
        leaving.acquire()
        threading.Timer(_GRACE, os._exit, [1]).start()
        try:
            for player in players:
                player.stop()
                loop.close()
                player.worlds.close()
            atexit._run_exitfuncs()  # a hung agent would keep the interpreter from getting there
            sys.stdout.flush()
        finally:
            os._exit(0)

    def send(result: object, error: BaseException | None = None) -> None:
        with sending:  # held for good after a timeout, which both threads would answer
            if not leaving.locked():
                pickle.dump((result, error), answers)
                answers.flush()
            if _expired(result):
                leave()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                jobs.put(pickle.load(pipe))
        jobs.put(None)
        if busy.locked():
            leave()

    timer = partial(_timer, send, getattr(signal, "alarm", int))
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent hears it too, and decides
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=leave).start())
    threading.Thread(target=listen, daemon=True).start()
    try:
        while message := jobs.get():
            with busy:
                if not jobs.empty():  # the pipe has closed already
                    break
                answer = _answer(players, timer, *message)
            send(*answer)
    finally:
        leave()


def _answer(
    players: list[Player], timer: Any, loads: tuple[bytes, ...], job: bytes
) -> tuple[Any, Any]:
    try:
        if loads:
            players.append(Player([_unpickled(load)() for load in loads][-1], timer))
        return _unpickled(job)(players[0]), None
    except KeyboardInterrupt:
        return None, KeyboardInterrupt()
    except Exception as error:  # its class may be one that the caller can't load
        problem = str(error) if isinstance(error, SandboxError) else traceback.format_exc()
        return None, SandboxError(problem)


def _unpickled(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except (ImportError, AttributeError) as error:
        raise SandboxError(
            f"A worker can't load the suite: {error}. Every worker must be able to import the "
            "same modules as the caller: install them there, or put them on its PYTHONPATH."
        ) from error
