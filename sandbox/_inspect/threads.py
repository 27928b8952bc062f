"""Looking at other threads while they run.

Python 3.11 collects garbage in the middle of any allocation, where a finalizer may let another
thread go on. A frame that is being read is then gone, and the process crashes or hangs.
"""

import gc
import sys
import threading
from collections.abc import Callable, Container, Iterator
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
