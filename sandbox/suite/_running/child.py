"""A child process for each thread of a worker whose own clock must not stop.

Dask's workers set their timers by the wall clock. A timer that is set while the clock is stopped in
the past fires months late, and the worker never answers again. They are daemons too, which
`multiprocessing` allows no children.
"""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sandbox._errors import SandboxError

_held = threading.local()  # this thread's `child`, and the `run` that it serves


def in_child(run: bytes, job: Callable[[], Any]) -> Any:
    """Each run gets a new child, which imports the user's code as it then is."""
    if getattr(_held, "run", None) != run:
        if hasattr(_held, "child"):
            with suppress(OSError):
                _held.child.communicate()
        _held.child = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as child; child.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        _held.run = run
    try:
        pickle.dump(job, _held.child.stdin)
        _held.child.stdin.flush()
        result, problem = pickle.load(_held.child.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        _held.run = None
        raise SandboxError("A trial's process died. Its worker's log may say why.") from None
    if problem is not None:
        raise SandboxError(problem)
    return result


def serve() -> None:
    """Run jobs until the worker closes the pipe, as it does by ending."""
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the agent prints must stay out of the answers
    while jobs.peek():
        try:
            answer = pickle.dumps((pickle.load(jobs)(), None))
        except Exception as error:
            problem = str(error) if isinstance(error, SandboxError) else traceback.format_exc()
            answer = pickle.dumps((None, problem))
        answers.write(answer)
        answers.flush()
