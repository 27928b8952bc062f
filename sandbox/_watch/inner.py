"""Noticing that a real tool calls another one directly, as `order` does with `self.email()`."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from sandbox._errors import SandboxError
from sandbox._watch.hooks import Real, current

__tracebackhide__ = True

Listeners = Mapping[int, Callable[[], object]]  # by the id of a code object, whose hash is slow


class _Stopped(BaseException):
    """Python drops a profiler that raises, so no `except Exception` may try the call again."""


class _Thread(threading.local):
    users = 0
    profiler: Any = None  # the one that we displaced


def body_of(tool: Any) -> CodeType | None:
    """The code that a call of `tool` comes down to, beneath its decorators."""
    while isinstance(tool, functools.partial):
        tool = tool.func
    return getattr(inspect.unwrap(tool), "__code__", None) if callable(tool) else None


@contextmanager
def listening() -> Iterator[None]:
    """Tell the scope's `callees` when the block enters their code, which a `SandboxError` stops.

    This profiles the block, which slows it, so use it only where such a call is likely.
    """
    try:
        with _profiled():
            yield
    except* _Stopped as stopped:
        raise _first(stopped).args[0] from None


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@contextmanager
def _profiled() -> Iterator[None]:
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


def _notice(frame: FrameType, event: str, _: object) -> None:
    scope = current.get()
    if event == "call" and scope and scope.callees and id(frame.f_code) in scope.callees:
        try:
            scope.callees[id(frame.f_code)]()
        except SandboxError as error:
            raise _Stopped(error) from None


def on_its_thread(job: Real) -> Real:
    def profiled(*args: Any, **kwargs: Any) -> Any:
        with _profiled():
            return job(*args, **kwargs)

    return profiled


_thread = _Thread()
