"""`sandbox run`, `sweep`, `rescore` and `audit`."""

import copy
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, cast

import typer

from sandbox._cli import common
from sandbox._cli.common import AsJson, Many, exit_unless, say, say_json, stdout_aside, verdict
from sandbox._cli.verdicts import Limits, Outputs, ResultsFile
from sandbox._errors import SandboxError
from sandbox._modes import MODES
from sandbox._prune import Openings
from sandbox.faults import Fault, _typed
from sandbox.suite import Results, Suite, _prune
from sandbox.suite._report.report import BASELINE, Report
from sandbox.suite._results.results import RESULTS
from sandbox.suite._results.until import Until
from sandbox.suite._running.run import claimed, keep_old
from sandbox.suite._running.workers import Processes

Target = Annotated[
    str, typer.Argument(metavar="SUITE", help="file.py, file.py:name or module:name.")
]
Tries = Annotated[int, typer.Option(min=1, help="Trials to find a passing run in.")]


@dataclass(frozen=True)
class Selection:
    """Which of a suite's cases are run, and in what mode."""

    target: Target
    mode: Annotated[str | None, typer.Option(metavar="|".join(MODES), help="Else its own.")] = None
    tags: Annotated[Many, common.listing("TAG", "Cases with any of these.")] = None
    case: Annotated[Many, typer.Option(metavar="ID", help="Only this case; repeatable.")] = None
    progress: Annotated[bool | None, typer.Option(help="A bar on stderr; on for a terminal.")] = (
        None
    )

    @contextmanager
    def opened(self, resumable: Path | None = None) -> Iterator[tuple[Suite, dict[str, Any]]]:
        """The suite, and these options as its methods take them."""
        chosen = {"tags": common.names(self.tags), "ids": self.case or ()}
        with _interruptible(resumable), stdout_aside():
            yield _find(self.target), {"mode": self.mode, "progress": self.progress, **chosen}


@dataclass(frozen=True)
class Playing(Selection):
    """Also where the trials are played, and within what limits."""

    http: Annotated[
        str | None, typer.Option(metavar="MODE", help="A mode of its own for the model's requests.")
    ] = None
    timeout: Annotated[float | None, typer.Option(help="Seconds until a trial is an error.")] = None
    max_steps: Annotated[int, typer.Option(min=1, help="Calls until a trial is an error.")] = 1000
    workers: Annotated[int, typer.Option(min=1, help="How many trials run at once.")] = 1
    processes: Annotated[bool, typer.Option("--processes", help="Instead of threads.")] = False

    @contextmanager
    def opened(self, resumable: Path | None = None) -> Iterator[tuple[Suite, dict[str, Any]]]:
        executor = ThreadPoolExecutor(self.workers) if self.workers > 1 else None
        if self.processes:  # each loads the target, so that its functions can be unpickled by name
            executor = Processes(self.workers, partial(common.load, self.target))
        limits = {"timeout": self.timeout, "max_steps": self.max_steps}
        with super().opened(resumable) as (suite, options), executor or nullcontext():
            suite = copy.copy(suite)
            suite._options = suite._options | ({"http": self.http} if self.http else {})
            yield suite, options | limits | {"executor": executor}


def run(
    *,
    trials: Annotated[int, typer.Option(min=1, help="How often to run each case.")] = 1,
    playing: Playing,
    out: Annotated[Path | None, typer.Option(help="Write each trial here as it ends.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Run only what --out lacks.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="If it passes, drop the recordings that it did not use.")
    ] = False,
    meta: Annotated[Many, typer.Option(metavar="NAME=VALUE", help="Adds to the suite's.")] = None,
    until: Annotated[
        Path | None, typer.Option(help="A --baseline; stop once the rest could hardly fail it.")
    ] = None,
    limits: Limits,
    outputs: Outputs,
) -> None:
    """Run a suite's cases.

    Any failed trial fails the run, unless --baseline or --min-pass-rate says how many may fail.
    """
    added = dict(map(_pair, meta or ()))
    if resume and out is None:
        raise typer.BadParameter("it needs --out, the file to resume", param_hint="--resume")
    if until and (limits.baseline or until) != until:
        raise typer.BadParameter(
            "it is the baseline, so leave out --baseline", param_hint="--until"
        )
    limits = replace(limits, baseline=until or limits.baseline)
    outputs.check(limits.baseline, out=out)
    limits.judge(Results([]))  # so that a wrong limit or baseline costs no trial
    before = limits.before
    with closing(Openings()) if prune else nullcontext() as openings:
        with playing.opened(resumable=out) as (suite, options):
            if prune:
                _check_prunable(playing, suite, whole=not (playing.tags or playing.case or resume))
            options |= {"out": out, "resume": resume, "meta": added, "max_cost": limits.max_cost}
            rule = Until(before, limits.options) if until and before else None
            results = suite.run(trials, until=rule, **options)
        found = limits.judge(results) if limits.given else None
        passed = results.pass_rate == 1 if found is None else found.passed
        if openings:
            say(*_prune.prune(suite, results, passed, openings), stderr=True)
    name = "this run" if results.suite == BASELINE else results.suite
    outputs.conclude(Report({name: results}, {}, found, before), passed, out)


def sweep(
    *,
    fault: Annotated[
        Many,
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
    count: Annotated[str | None, common.target("count(text), for --budget tokens.")] = None,
    tries: Tries = 3,
    trials: Annotated[int, typer.Option(min=1, help="How often to try each fault at least.")] = 1,
    external: Annotated[
        bool, typer.Option("--external", help="Let a fault lead to new external calls, for real.")
    ] = False,
    playing: Playing,
    out: Annotated[Path | None, typer.Option(help="Save the sweep here, for `report`.")] = None,
    outputs: Outputs,
) -> None:
    """Break each call of a passing run with each fault."""
    if (budget and fault) or (not budget and (tool or count)):
        raise typer.BadParameter("give --fault, or else --budget with its --tool and --count")
    faults = [_fault(code) for code in fault] if fault else None
    outputs.check(out=out)
    with playing.opened() as (suite, options):
        options |= {"out": out, "tries": tries, "external": external}
        if budget:
            unit, counter = cast(Any, budget), common.load(count) if count else None
            swept = suite.sweep_budget(unit, tool=tool or "*", count=counter, **options)
        else:
            swept = suite.sweep(faults, trials=trials, **options)
    outputs.conclude(Report(sweeps={swept.suite: swept}), swept.passed, out)


def rescore(
    target: Target,
    results: ResultsFile,
    outputs: Outputs,
    out: Annotated[Path | None, typer.Option(help="Save the new results here, for `gate`.")] = None,
) -> None:
    """Score saved trials by the suite's present chains, with no agent."""
    outputs.check(results, out=out)
    with stdout_aside():
        suite = _find(target)
        rescored = suite.rescore(Results.load(results, types=suite._options.get("types", ())))
    if out:
        with claimed(out, RESULTS):
            keep_old(out)
            rescored.save(out)
    outputs.conclude(Report({rescored.suite: rescored}), rescored.pass_rate == 1, out)


def audit(selection: Selection, tries: Tries = 3, as_json: AsJson = False) -> None:
    """Find the chains that pass a run in which a write or the answer is wrong."""
    with selection.opened() as (suite, options):
        found = suite.audit(tries=tries, **options)
    if as_json:
        say_json({"passed": found.passed, **asdict(found)})
    else:
        totals, _, details = str(found).partition("\n")
        say(*([details, ""] if details else []), verdict(found.passed, f"{totals}."))
    exit_unless(found.passed)


def _check_prunable(chosen: Selection, suite: Suite, *, whole: bool) -> None:
    target, mode = chosen.target, chosen.mode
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
def _interruptible(resumable: Path | None) -> Iterator[None]:
    kept = f" {resumable} holds the finished trials; go on with --resume." if resumable else ""
    heard = signal.SIGINT

    def terminate(*_: object) -> None:
        nonlocal heard
        heard = signal.SIGTERM
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except KeyboardInterrupt:
        say(f"Interrupted.{kept}", stderr=True)
        raise typer.Exit(128 + heard) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _find(target: str) -> Suite:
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
