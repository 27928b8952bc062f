"""`sandbox run`, `sweep`, `rescore` and `audit`.

They import `sandbox.suite` only when called, since that doubles the time to start any command.
"""

import copy
import signal
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from sandbox._cli import common, verdicts
from sandbox._cli.common import AsJson, exit_unless, say, say_json, stdout_aside, verdict
from sandbox._cli.verdicts import Baseline, Html, Junit, Markdown, MaxCost, MaxDrop, MinPassRate
from sandbox._core.modes import MODES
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
Http = Annotated[
    str | None, typer.Option(metavar="MODE", help="A mode of its own for the model's requests.")
]
Timeout = Annotated[float | None, typer.Option(help="Seconds after which a trial is an error.")]
MaxSteps = Annotated[int, typer.Option(min=1, help="Calls after which a trial is an error.")]
Tries = Annotated[int, typer.Option(min=1, help="Trials to find a passing run in.")]


def run(
    target: Target,
    trials: Annotated[int, typer.Option(min=1, help="How often to run each case.")] = 1,
    mode: Mode = None,
    http: Http = None,
    timeout: Timeout = None,
    max_steps: MaxSteps = 1000,
    tags: Tags = None,
    case: Cases = None,
    workers: Workers = 1,
    processes: Processes = False,
    out: Annotated[Path | None, typer.Option(help="Write each trial here as it ends.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Run only what --out lacks.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="If it passes, drop the recordings that it did not use.")
    ] = False,
    meta: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Adds to the suite's meta.")
    ] = None,
    progress: Progress = None,
    baseline: Baseline = None,
    alpha: verdicts.Alpha = 0.05,
    allow_inconclusive: verdicts.AllowInconclusive = False,
    min_pass_rate: MinPassRate = None,
    max_drop: MaxDrop = None,
    max_cost: MaxCost = None,
    html: Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Run a suite's cases.

    Any failed trial fails the run, unless --baseline or --min-pass-rate says how many may fail.
    """
    from sandbox.suite import _prune as pruning
    from sandbox.suite import gate
    from sandbox.suite._report import Report, ReportFiles

    added = dict(map(_pair, meta or ()))
    if resume and out is None:
        raise typer.BadParameter("it needs --out, the file to resume", param_hint="--resume")
    files = ReportFiles(html, junit, markdown, out)
    files.check(baseline)
    before = verdicts.load_baseline(baseline)
    with _opened(target, workers, processes, http, resumable=out) as (suite, executor):
        if prune:
            _check_prunable(target, suite, mode, whole=not (tags or case or resume))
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
            timeout=timeout,
            max_steps=max_steps,
        )
    found = None
    if (baseline, min_pass_rate, max_cost) != (None, None, None):
        found = gate(
            results,
            before,
            alpha=alpha,
            allow_inconclusive=allow_inconclusive,
            min_pass_rate=min_pass_rate,
            max_drop=max_drop,
            max_cost=max_cost,
        )
    passed = results.pass_rate == 1 if found is None else found.passed
    if prune:
        say(*pruning.prune(suite, results, passed), stderr=True)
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
    tries: Tries = 3,
    trials: Annotated[int, typer.Option(min=1, help="How often to try each fault at least.")] = 1,
    external: Annotated[
        bool, typer.Option("--external", help="Let a fault lead to new external calls, for real.")
    ] = False,
    mode: Mode = None,
    http: Http = None,
    timeout: Timeout = None,
    max_steps: MaxSteps = 1000,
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
    with _opened(target, workers, processes, http) as (suite, executor):
        shared: dict[str, Any] = {"mode": mode, "executor": executor, "out": out, "tries": tries}
        shared |= {"tags": common.names(tags), "ids": case or (), "progress": progress}
        shared |= {"timeout": timeout, "max_steps": max_steps, "external": external}
        if budget:
            unit, counter = cast(Any, budget), common.load(count) if count else None
            swept = suite.sweep_budget(unit, tool=tool or "*", count=counter, **shared)
        else:
            swept = suite.sweep(faults, trials=trials, **shared)
    verdicts.conclude(Report(sweeps=[swept]), files, swept.passed, as_json)


def rescore(
    target: Target,
    results: Annotated[Path, typer.Argument(help="A results file, from `run --out`.")],
    out: Annotated[Path | None, typer.Option(help="Save the new results here, for `gate`.")] = None,
    html: Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Score saved trials by the suite's present chains, with no agent."""
    from sandbox.suite import Results
    from sandbox.suite._report import Report, ReportFiles
    from sandbox.suite._results.results import RESULTS
    from sandbox.suite._running.run import claimed, keep_old

    files = ReportFiles(html, junit, markdown, out)
    files.check(results)
    with stdout_aside():
        suite = _find(target)
        rescored = suite.rescore(Results.load(results, types=suite._options.get("types", ())))
    if out:
        with claimed(out, RESULTS):
            keep_old(out)
            rescored.save(out)
    verdicts.conclude(Report({rescored.suite: rescored}), files, rescored.pass_rate == 1, as_json)


def audit(
    target: Target,
    tries: Tries = 3,
    mode: Mode = None,
    tags: Tags = None,
    case: Cases = None,
    progress: Progress = None,
    as_json: AsJson = False,
) -> None:
    """Find the chains that pass a run in which a write or the answer is wrong."""
    with _opened(target, 1, False, None) as (suite, _):
        found = suite.audit(
            mode=mode, tags=common.names(tags), ids=case or (), tries=tries, progress=progress
        )
    if as_json:
        say_json({"passed": found.passed, **asdict(found)})
    else:
        totals, _, details = str(found).partition("\n")
        say(*([details, ""] if details else []), verdict(found.passed, f"{totals}."))
    exit_unless(found.passed)


def _check_prunable(target: str, suite: "Suite", mode: str | None, *, whole: bool) -> None:
    from sandbox.suite import Suite

    if not whole:
        raise SandboxError("--prune needs a whole run. Leave out --tags, --case and --resume.")
    if suite.cassettes is None or suite._modes(mode or suite._mode)[0] == "live":
        raise SandboxError("--prune needs a run that uses its cassettes, and this one is live.")
    module = common.load(target if target.endswith(".py") else target.rpartition(":")[0] or target)
    neighbors = [value for value in vars(module).values() if type(value) is Suite]
    if others := [
        other
        for other in neighbors
        if other.cassettes == suite.cassettes
        and (other._run, other.cases) != (suite._run, suite.cases)
    ]:
        raise SandboxError(
            f"--prune would drop what {others[0]!r} needs, as it shares {suite.cassettes}. Give "
            "each suite a folder of its own."
        )


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise typer.BadParameter(f"{text!r} is not NAME=VALUE", param_hint="--meta")
    return name, value


@contextmanager
def _opened(
    target: str, workers: int, processes: bool, http: str | None, resumable: Path | None = None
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
            suite = copy.copy(_find(target))
            suite._options = suite._options | ({"http": http} if http else {})
            yield suite, executor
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
