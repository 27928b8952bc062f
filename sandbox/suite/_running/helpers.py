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
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, BinaryIO, NoReturn

from sandbox._errors import SandboxError
from sandbox.suite._running.play import Player, Setup

Job = Callable[[Player], Any]

_GRACE = 10  # seconds for a helper to close its worlds


class Died(SandboxError):
    """The helper's process is gone."""


class HelperThread:
    """A daemon, so that a hung agent does not keep the program from ending."""

    def __init__(self, setup: Setup) -> None:
        self.spent = False
        self._player = Player(setup)
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._answer: Future[Any] = Future()
        self._thread = threading.Thread(target=self._serve, name="sandbox-trial", daemon=True)
        self._thread.start()

    def run(self, job: Job) -> Any:
        answer = self._answer = Future()
        if self.spent:
            raise KeyboardInterrupt
        self._jobs.put(job)
        return answer.result()

    def stop(self) -> None:
        self.spent = True
        self._player.stop()
        with suppress(InvalidStateError):
            self._answer.set_exception(KeyboardInterrupt())

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(0.2 if self.spent else None)
        self._player.worlds.close()  # if the thread never got to it

    def _serve(self) -> None:
        while job := self._jobs.get():
            with suppress(InvalidStateError):
                try:
                    self._answer.set_result(job(self._player))
                except BaseException as error:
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
            raise Died(f"The trial's process died: it {how}.") from None
        if error:
            raise error
        self.spent = False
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
    busy, leaving = threading.Lock(), threading.Lock()

    def leave() -> NoReturn:
        leaving.acquire()
        threading.Timer(_GRACE, os._exit, [1]).start()
        try:
            for player in players:
                player.stop()
                player.worlds.close()
            atexit._run_exitfuncs()  # a hung agent would keep the interpreter from getting there
            sys.stdout.flush()
        finally:
            os._exit(0)

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                jobs.put(pickle.load(pipe))
        jobs.put(None)
        if busy.locked():
            leave()

    signal.signal(signal.SIGINT, lambda *_: None)  # the parent hears it too, and decides
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=leave).start())
    threading.Thread(target=listen, daemon=True).start()
    try:
        while message := jobs.get():
            with busy:
                if not jobs.empty():  # the pipe has closed already
                    break
                answer = _answer(players, *message)
            if not leaving.locked():
                pickle.dump(answer, answers)
                answers.flush()
    finally:
        leave()


def _answer(players: list[Player], loads: tuple[bytes, ...], job: bytes) -> tuple[Any, Any]:
    try:
        if loads:
            players.append(Player([_unpickled(load)() for load in loads][-1]))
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
