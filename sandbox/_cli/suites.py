"""Finding the user's suite, and what it is to run on."""

import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import typer

from sandbox._cli import targets
from sandbox._cli.output import say, stdout_aside
from sandbox._errors import SandboxError
from sandbox.faults import Fault, _typed
from sandbox.suite import Suite
from sandbox.suite._sweep import Unit


@contextmanager
def opened(
    target: str, workers: int, processes: bool, resumable: Path | None = None
) -> Iterator[tuple[Suite, Executor | None]]:
    kept = f" {resumable} holds the finished trials; go on with --resume." if resumable else ""
    with stdout_aside():
        suite = _find(target)
        with _executor(target, workers, processes) or nullcontext() as executor:
            try:
                yield suite, executor
            except KeyboardInterrupt:
                say(f"Interrupted.{kept}", stderr=True)
                raise
            except BrokenExecutor:
                raise SandboxError(f"A worker process died.{kept}") from None


def _find(target: str) -> Suite:
    found = targets.load(target)
    if isinstance(found, ModuleType):
        suites = {name: value for name, value in vars(found).items() if isinstance(value, Suite)}
        if "suite" in suites or len(set(suites.values())) == 1:
            return suites.get("suite") or suites.popitem()[1]
        held = f"several suites ({', '.join(suites)})" if suites else "no Suite at its top level"
        raise SandboxError(f"{target} holds {held}. Name one as {target}:NAME.")
    if callable(found):
        found = targets.call(target)
    if not isinstance(found, Suite):
        raise SandboxError(f"{target} gives a {type(found).__name__}, not a Suite.")
    return found


def _executor(target: str, workers: int, processes: bool) -> Executor | None:
    if processes:
        # A fork would copy the connections and threads that loading the suite has started.
        spawn = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(workers, spawn, _start_worker, (target,))
    return ThreadPoolExecutor(workers) if workers > 1 else None


def _start_worker(target: str) -> None:
    sys.stdout = sys.stderr
    targets.load(target)  # so that its functions can be unpickled by name


def fault(code: str) -> Fault:
    try:
        parsed = _typed.parse(f"*:{code.removeprefix('faults.')}")
    except SandboxError:
        parsed = None
    if parsed is None or (parsed.calls, parsed.rate) != (None, None):
        raise typer.BadParameter(
            f"{code!r} is not a fault. Some are empty, error, 'timeout(after=True)', rate_limit "
            "and 'truncate(chars=50)'.",
            param_hint="--fault",
        )
    return parsed.fault


def budget(unit: str, tool: str, count: str | None) -> dict[str, Any]:
    if unit not in get_args(Unit):
        raise typer.BadParameter(f"it is one of {', '.join(get_args(Unit))}", param_hint="--budget")
    if (unit == "tokens") != (count is not None):
        raise typer.BadParameter("--budget tokens and --count go together")
    return {"unit": unit, "tool": tool, "count": count and targets.load(count)}
