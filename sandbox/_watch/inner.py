"""Noticing that a real call enters code that no hook stands in for.

That is another tool, as `order` enters `self.email()`; a native package that does its own I/O; or
the `append` of a worker's list. It takes a profiler, which is on only where there is such code.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from sandbox._errors import SandboxError
from sandbox._watch import native, workers
from sandbox._watch.hooks import current

__tracebackhide__ = True

Listeners = Mapping[int, Callable[[], object]]  # by the id of a code object, whose hash is slow


class Stopped(BaseException):
    """Python drops a profiler that raises, so no `except Exception` may try the call again."""


class _Thread(threading.local):
    users = 0
    profiler: Any = None  # the one that we displaced


def body_of(tool: Any) -> CodeType | None:
    """The code that a call of `tool` comes down to, beneath its decorators."""
    while isinstance(tool, functools.partial):
        tool = tool.func
    return getattr(inspect.unwrap(tool), "__code__", None) if callable(tool) else None


def cause_of(stopped: BaseException) -> Any:
    return (
        cause_of(stopped.exceptions[0])
        if isinstance(stopped, BaseExceptionGroup)
        else stopped.args[0]
    )


def is_on() -> bool:
    return bool(_thread.users)


@contextmanager
def profiled() -> Iterator[None]:
    if not _thread.users:
        _thread.profiler = sys.getprofile()
    _thread.users += 1
    sys.setprofile(_notice)
    try:
        yield
    finally:
        _thread.users -= 1
        if _thread.users:
            sys.setprofile(_notice)
        elif hasattr(_thread.profiler, "enable"):  # cProfile's can't be called
            _thread.profiler.enable()
        else:
            sys.setprofile(_thread.profiler)


def _notice(frame: FrameType, event: str, function: Any) -> None:
    if event not in ("call", "c_call") or not (scope := current.get()):
        return
    try:
        if event == "c_call":
            package = native.talkers and native.of_function(function)
            if function.__name__ in workers.ADDS and scope.watch:
                scope.watch.add_to(function.__self__)
        else:
            package = native.talkers and native.of_module(frame.f_globals.get("__name__"))
            if scope.callees and id(frame.f_code) in scope.callees:
                scope.callees[id(frame.f_code)]()
        if package and scope.watch:
            scope.watch.enter(package)
    except SandboxError as error:
        raise Stopped(error) from None


_thread = _Thread()
