"""A value that follows code into the threads, pool jobs and tasks that it starts."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from sandbox._watch.patches import Patches, Real

__tracebackhide__ = True

T = TypeVar("T")
Values = Mapping["Scope[Any]", Any]

_NONE: Values = {}
_values: ContextVar[Values] = ContextVar("scopes", default=_NONE)
_threads = Patches()


class Scope(Generic[T]):
    """Like a `ContextVar`, but threads inherit it too. Work that outlives the block keeps it."""

    def get(self) -> T | None:
        value: T | None = _values.get().get(self)
        return value

    @contextmanager
    def entered(self, value: T | None) -> Iterator[None]:
        token = _values.set({**_values.get(), self: value})
        try:
            with _threads:
                yield
        finally:
            _values.reset(token)


def _call_with(values: Values, fn: Real, /, *args: Any, **kwargs: Any) -> Any:
    token = _values.set(values)
    try:
        return fn(*args, **kwargs)
    finally:
        _values.reset(token)


def _carried(fn: Real) -> Real:
    values = _values.get()
    return lambda *args, **kwargs: _call_with(values, fn, *args, **kwargs)


@_threads.on("threading", "Thread.start")
def _start(real: Real, thread: threading.Thread) -> Any:
    if _values.get() and thread.ident is None:
        run = _carried(thread.run)

        def run_once() -> None:
            try:
                run()
            finally:
                vars(thread).pop("run", None)  # or the thread would keep itself alive

        vars(thread)["run"] = run_once
    return real(thread)


@_threads.on("concurrent.futures.thread", "ThreadPoolExecutor.submit")
@_threads.on("multiprocessing.pool", "ThreadPool.apply_async", "ThreadPool._map_async")
@_threads.on("multiprocessing.pool", "ThreadPool.imap", "ThreadPool.imap_unordered")
def _submit(real: Real, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The job gets the values. A worker that starts for it does not, as it serves others later."""
    if _values.get() and args:
        args = (_carried(args[0]), *args[1:])
    elif _values.get() and "func" in kwargs:
        kwargs["func"] = _carried(kwargs["func"])
    return _call_with(_NONE, real, pool, *args, **kwargs)


@_threads.on("multiprocessing.pool", "ThreadPool.__init__")
def _start_workers(real: Real, /, *args: Any, **kwargs: Any) -> Any:
    return _call_with(_NONE, real, *args, **kwargs)
