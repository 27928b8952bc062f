"""Running jobs on any executor, some in order and the rest at once."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# Jobs that must run in order: it yields each, and is sent its result. It runs in the caller's
# thread, so it may write files without a lock.
Strand = Generator[Callable[[], T], T, None]

_IN_FLIGHT = 1024


def drive(strands: Iterable[Strand[T]], executor: Executor | None) -> None:
    """Run every strand to its end. If one raises, the jobs that have not begun never do."""
    if executor is not None:
        _drive_on(executor, iter(strands))
        return
    for strand in strands:
        job = _advance(strand, None)
        while job:
            job = _advance(strand, job())


def _drive_on(executor: Executor, waiting: Iterator[Strand[T]]) -> None:
    running: dict[Future[T], Strand[T]] = {}
    ended: SimpleQueue[Future[T]] = SimpleQueue()

    def advance(strand: Strand[T], result: T | None) -> None:
        if job := _advance(strand, result):
            future = executor.submit(job)
            running[future] = strand
            future.add_done_callback(ended.put)

    try:
        while True:
            while len(running) < _IN_FLIGHT and ended.empty() and (strand := next(waiting, None)):
                advance(strand, None)
            if not running:
                return
            future = ended.get()
            advance(running.pop(future), future.result())
    finally:
        for future in running:
            future.cancel()


def _advance(strand: Strand[T], result: Any) -> Callable[[], T] | None:
    try:
        return strand.send(result)
    except StopIteration:
        return None
