"""Telling the caller how far a run has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from sandbox.suite._results.trial import Trial


@dataclass(frozen=True, slots=True)
class Progress:
    """A `trial` has ended, which makes `done` of `total`. A sweep does not know its total."""

    done: int
    total: int | None
    trial: Trial


Watcher = Callable[[Progress], object] | bool | None


@contextmanager
def reporting(
    watcher: Watcher, total: int | None, done: int = 0
) -> Iterator[Callable[[Trial], object]]:
    """Gives the function to call with each trial as it ends."""
    numbers = count(done + 1)
    if callable(watcher):
        yield lambda trial: watcher(Progress(next(numbers), total, trial))
    elif watcher or (watcher is None and sys.stderr is not None and sys.stderr.isatty()):
        with _counter(numbers, total) as show:
            yield show
    else:
        yield lambda trial: None


@contextmanager
def _counter(numbers: Iterator[int], total: int | None) -> Iterator[Callable[[Trial], None]]:
    # One line, redrawn. A live display's thread would not survive a process pool's fork.
    failed = 0

    def show(trial: Trial) -> None:
        nonlocal failed
        failed += not trial.passed
        goal = f" of {total:,}" if total else ""
        print(
            f"\rtrial {next(numbers):,}{goal}, {failed:,} failed",
            end="",
            file=sys.stderr,
            flush=True,
        )

    try:
        yield show
    finally:
        print(file=sys.stderr)
