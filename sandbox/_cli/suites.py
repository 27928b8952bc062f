"""`sandbox run` and `sweep`.

They import `sandbox.suite` only when called, since that doubles the time to start any command.
"""

import signal
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from sandbox._cli import common, verdicts
from sandbox._cli.common import AsJson, say, stdout_aside
from sandbox._cli.verdicts import Baseline, Html, Junit, Markdown, MaxCost, MaxDrop, MinPassRate
from sandbox._core.session import MODES
from sandbox._errors import SandboxError
from sandbox.faults import Fault, _typed

if TYPE_CHECKING:
    from sandbox.suite import Suite

Target = Annotated[
    str, typer.Argument(metavar="SUITE", help="file.py, file.py:name or module:name.")
]
Mode = Annotated[str | None, typer.Option(metavar="|".join(MODES), help="Else the suite's own.")]
Tags = Annotated[
    list[str] | None, typer.Option("--tags", metavar="TAG,...", help="Cases with any of these.")
]
Cases = Annotated[
    list[str] | None, typer.Option("--case", metavar="ID", help="Only this case; repeatable.")
]
Workers = Annotated[int, typer.Option(min=1, help="How many trials run at once.")]
Processes = Annotated[
    bool, typer.Option("--processes", help="The workers are processes, not threads.")
]
Progress = Annotated[
    bool | None,
    typer.Option("--progress/--no-progress", help="Show a bar on stderr; on for a terminal."),
]


def run(
    target: Target,
    trials: Annotated[int, typer.Option(min=1, help="How often to run each case.")] = 1,
    mode: Mode = None,
    tags: Tags = None,
    case: Cases = None,
    workers: Workers = 1,
    processes: Processes = False,
    out: Annotated[Path | None, typer.Option(help="Write each trial here as it ends.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Run only what --out lacks.")] = False,
    meta: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Adds to the suite's meta.")
    ] = None,
    progress: Progress = None,
    baseline: Baseline = None,
    min_pass_rate: MinPassRate = None,
    max_drop: MaxDrop = 0.2,
    max_cost: MaxCost = None,
    html: Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Run a suite's cases.

    Any failed trial fails the run, unless --baseline or --min-pass-rate says how many may fail.
    """
    from sandbox.suite import gate
    from sandbox.suite._report import Report, ReportFiles

    added = dict(map(_pair, meta or ()))
    if resume and out is None:
        raise typer.BadParameter("it needs --out, the file to resume", param_hint="--resume")
    files = ReportFiles(html, junit, markdown, out)
    files.check(baseline)
    before = verdicts.load_baseline(baseline)
    with _opened(target, workers, processes, resumable=out) as (suite, executor):
        results = suite.run(
            trials,
            mode=mode,
            executor=executor,
            out=out,
            resume=resume,
            tags=common.names(tags),
            ids=case or (),
            meta=added,
            progress=progress,
        )
    tolerant = baseline is not None or min_pass_rate is not None
    found = None
    if tolerant or max_cost is not None:
        found = gate(
            results, before, min_pass_rate=min_pass_rate, max_drop=max_drop, max_cost=max_cost
        )
    passed = (found is None or found.passed) and (tolerant or results.pass_rate == 1)
    verdicts.conclude(Report({results.suite: results}, (), found, before), files, passed, as_json)


def sweep(
    target: Target,
    fault: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="Instead of the defaults, as in 'truncate(chars=50)'."),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="chars|bytes|tokens|items",
            help="Instead of faults, find the size of result below which each case fails.",
        ),
    ] = None,
    tool: Annotated[str | None, typer.Option(metavar="GLOB", help="What --budget cuts.")] = None,
    count: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="count(text), for --budget tokens.")
    ] = None,
    tries: Annotated[int, typer.Option(min=1, help="Trials to find a passing run in.")] = 3,
    mode: Mode = None,
    tags: Tags = None,
    case: Cases = None,
    workers: Workers = 1,
    processes: Processes = False,
    out: Annotated[Path | None, typer.Option(help="Save the sweep here, for `report`.")] = None,
    progress: Progress = None,
    html: Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Break each call of a passing run with each fault."""
    from sandbox.suite._report import Report, ReportFiles

    if (budget and fault) or (not budget and (tool or count)):
        raise typer.BadParameter("give --fault, or else --budget with its --tool and --count")
    faults = [_fault(code) for code in fault] if fault else None
    files = ReportFiles(html, junit, markdown, out)
    files.check()
    with _opened(target, workers, processes) as (suite, executor):
        shared: dict[str, Any] = {"mode": mode, "executor": executor, "out": out, "tries": tries}
        shared |= {"tags": common.names(tags), "ids": case or (), "progress": progress}
        if budget:
            unit, counter = cast(Any, budget), common.load(count) if count else None
            swept = suite.sweep_budget(unit, tool=tool or "*", count=counter, **shared)
        else:
            swept = suite.sweep(faults, **shared)
    verdicts.conclude(Report(sweeps=[swept]), files, swept.passed, as_json)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise typer.BadParameter(f"{text!r} is not NAME=VALUE", param_hint="--meta")
    return name, value


@contextmanager
def _opened(
    target: str, workers: int, processes: bool, resumable: Path | None = None
) -> Iterator[tuple["Suite", Executor | None]]:
    kept = f" {resumable} holds the finished trials; go on with --resume." if resumable else ""
    heard = signal.SIGINT

    def terminate(*_: object) -> None:
        nonlocal heard
        heard = signal.SIGTERM
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        with stdout_aside(), _executor(target, workers, processes) or nullcontext() as executor:
            yield _find(target), executor
    except KeyboardInterrupt:
        say(f"Interrupted.{kept}", stderr=True)
        raise typer.Exit(128 + heard) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _find(target: str) -> "Suite":
    from sandbox.suite import Suite

    found = common.load(target)
    if isinstance(found, ModuleType):
        suites = {name: value for name, value in vars(found).items() if isinstance(value, Suite)}
        if "suite" in suites or len(set(suites.values())) == 1:
            return suites.get("suite") or suites.popitem()[1]
        held = f"several suites ({', '.join(suites)})" if suites else "no Suite at its top level"
        raise SandboxError(f"{target} holds {held}. Name one as {target}:NAME.")
    if callable(found):
        found = common.call(target)
    if not isinstance(found, Suite):
        raise SandboxError(f"{target} gives a {type(found).__name__}, not a Suite.")
    return found


def _executor(target: str, workers: int, processes: bool) -> Executor | None:
    from sandbox.suite._running.workers import Processes

    if processes:  # each loads the target, so that its functions can be unpickled by name
        return Processes(workers, partial(common.load, target))
    return ThreadPoolExecutor(workers) if workers > 1 else None


def _fault(code: str) -> Fault:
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
