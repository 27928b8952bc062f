"""Looking at other threads, and at what they may change, while they run.

Python 3.11 collects garbage in the middle of any allocation, where a finalizer may let another
thread go on. A frame that is being read is then gone, and the process crashes or hangs.
Even `d.copy()` and `[*d.items()]` can be interrupted so, unlike `dict(d)` and `[*d]`.
"""

import gc
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain, islice
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.RLock()  # or one thread would turn the collector back on under another


def uncollected(fn: Callable[..., T], *args: Any) -> T:
    with _lock:
        if not gc.isenabled():
            return fn(*args)
        try:
            gc.disable()
            return fn(*args)
        finally:
            gc.enable()


def first(items: Iterable[T], count: int) -> list[T]:
    """`chain` puts off making the iterator, so that no thread can get in before it is used."""
    return [*islice(chain(items), count)]


def frames_of(threads: Container[int | None]) -> list[FrameType]:
    """Each thread's, from the innermost outwards."""
    return uncollected(list, _frames(threads))


def locals_of(frame: FrameType) -> dict[str, Any]:
    return uncollected(lambda: dict(frame.f_locals))


def _frames(threads: Container[int | None]) -> Iterator[FrameType]:
    frame: FrameType | None
    for thread, frame in sys._current_frames().items():
        while frame and thread in threads:
            yield frame
            frame = frame.f_back
