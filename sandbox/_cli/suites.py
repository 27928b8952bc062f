"""The commands that run a suite or judge its results, and the options that they share."""

import copy
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from sandbox import _files
from sandbox._cli import common
from sandbox._cli.common import CODE, AsJson, Many, finish, option, say, styled, verdict
from sandbox._errors import SandboxError, SandboxWarning
from sandbox._modes import MODES
from sandbox._prune import Openings
from sandbox._text import plural
from sandbox.faults import _typed
from sandbox.suite import GateResult, Results, Suite, Sweep, _prune
from sandbox.suite import gate as judge
from sandbox.suite._report import junit, markdown, page
from sandbox.suite._report.report import BASELINE, Report
from sandbox.suite._results.gate import Until
from sandbox.suite._results.history import read_histories
from sandbox.suite._results.results import RESULTS
from sandbox.suite._running.run import claimed, keep_old
from sandbox.suite._running.workers import Processes

Target = Annotated[str, typer.Argument(metavar="SUITE", help="file.py[:name] or module:name.")]
ResultsFile = Annotated[Path, typer.Argument(help="A results file, from `run --out`.")]
Tries = Annotated[int, option("Trials to find a passing run in.", min=1)]
Html = Annotated[Path | None, option("Write the report page here.")]
Junit = Annotated[Path | None, option("Write JUnit XML here.")]
Markdown = Annotated[Path | None, option("Write a Markdown summary here.")]


@dataclass(frozen=True)
class Selection:
    """Which of a suite's cases are run, and in what mode."""

    target: Target
    mode: Annotated[str | None, option("Else its own.", "|".join(MODES))] = None
    tags: Annotated[Many, option("Cases with any of these.", "TAG,...")] = None
    case: Annotated[Many, option("Only this case; repeatable.", "ID")] = None
    progress: Annotated[bool | None, option("A bar on stderr; on for a terminal.")] = None

    @contextmanager
    def opened(self, resumable: Path | None = None) -> Iterator[tuple[Suite, dict[str, Any]]]:
        """The suite, and these options as its methods take them. SIGTERM stops it like Ctrl-C."""

        def terminate(*_: object) -> None:
            raise KeyboardInterrupt(signal.SIGTERM)

        chosen = {"tags": common.names(self.tags), "ids": self.case or ()}
        before = signal.signal(signal.SIGTERM, terminate)
        try:
            with redirect_stdout(sys.stderr):
                yield _find(self.target), {"mode": self.mode, "progress": self.progress, **chosen}
        except KeyboardInterrupt as stop:
            kept = resumable and f" {resumable} holds the finished trials; go on with --resume."
            say(f"Interrupted.{kept or ''}", stderr=True)
            raise typer.Exit(143 if signal.SIGTERM in stop.args else 130) from None
        finally:
            signal.signal(signal.SIGTERM, before)


@dataclass(frozen=True)
class Playing(Selection):
    """Also where the trials are played, and within what limits."""

    http: Annotated[str | None, option("A mode of its own for the model.", "MODE")] = None
    timeout: Annotated[float | None, option("Seconds until a trial is an error.")] = None
    max_steps: Annotated[int, option("Calls until a trial is an error.", min=1)] = 1000
    workers: Annotated[int, option("How many trials run at once.", min=1)] = 1
    processes: Annotated[bool, option("Instead of threads.")] = False

    @contextmanager
    def opened(self, resumable: Path | None = None) -> Iterator[tuple[Suite, dict[str, Any]]]:
        executor = ThreadPoolExecutor(self.workers) if self.workers > 1 else None
        if self.processes:  # each loads the target, so that its functions can be unpickled by name
            executor = Processes(self.workers, partial(common.load, self.target))
        limits = {"timeout": self.timeout, "max_steps": self.max_steps, "executor": executor}
        with super().opened(resumable) as (suite, options), executor or nullcontext():
            suite = copy.copy(suite)
            suite._options = suite._options | ({"http": self.http} if self.http else {})
            yield suite, options | limits


@dataclass(frozen=True)
class Limits:
    """The gate's options."""

    baseline: Annotated[Path | None, option("The results to compare with.")] = None
    alpha: Annotated[float, option("How often an unchanged agent may fail.")] = 0.05
    allow_inconclusive: Annotated[bool, option("Pass if too few trials can't tell.")] = False
    min_pass_rate: Annotated[float | None, option("The lowest allowed.", min=0, max=1)] = None
    max_drop: Annotated[float | None, option("How far a case may fall.", min=0, max=1)] = None
    max_cost: Annotated[float | None, option("The most it may cost.", min=0)] = None
    max_growth: Annotated[float | None, option("Of steps, tokens or cost, as a multiple.")] = None

    @cached_property
    def before(self) -> Results | None:
        return Results.load(self.baseline) if self.baseline else None

    @property
    def given(self) -> bool:
        return (self.baseline, self.min_pass_rate, self.max_cost, self.max_growth) != (None,) * 4

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "baseline"}

    def judge(self, results: Results) -> GateResult:
        return judge(results, self.before, **self.options)


@dataclass(frozen=True)
class Outputs:
    """Where a report goes, in each format that was asked for."""

    html: Html = None
    junit: Junit = None
    markdown: Markdown = None
    as_json: AsJson = False

    def check(self, *inputs: Path | None, out: Path | None = None) -> None:
        """Before any trial runs, so that a slip costs neither a file nor a long run."""
        taken = {path.resolve() for path in inputs if path}
        for path in filter(None, (out, self.html, self.junit, self.markdown)):
            if path.resolve() in taken:
                raise SandboxError(f"{path} would be overwritten. Give each output its own file.")
            if path is not out:
                _files.check_writable(path)
            taken.add(path.resolve())

    def write(self, report: Report) -> None:
        for path, form in ((self.junit, junit), (self.markdown, markdown), (self.html, page)):
            if path:
                _files.write(path, [form.render(report).encode()])

    def conclude(self, report: Report, passed: bool, out: Path | None = None) -> None:
        """Write and print what a command found, and exit with its status."""
        self.write(report)
        subject, found = report.results or next(iter(report.sweeps.values())), report.gate
        undecided = not passed and found is not None and found.status == "inconclusive"
        shown = [] if report.gate_only else [subject]
        rest = report.baseline and report.comparison, found
        lines = [f"{part}\n" for part in (*shown, *rest) if part is not None]
        doubt = styled("INCONCLUSIVE ", _tally(subject), fg="yellow", bold=True)
        lines.append(doubt if undecided else verdict(passed, _tally(subject)))
        lines += (f"Wrote {path}" for path in (out, self.junit, self.markdown, self.html) if path)
        finish(self.as_json, self.as_json and {"passed": passed, **report.data()}, *lines)
        if not passed:
            raise typer.Exit(common.INCONCLUSIVE if undecided else common.FAILED_CHECK)


def run(
    *,
    trials: Annotated[int, option("How often to run each case.", min=1)] = 1,
    playing: Playing,
    out: Annotated[Path | None, option("Write each trial here as it ends.")] = None,
    resume: Annotated[bool, option("Run only what --out lacks.")] = False,
    prune: Annotated[bool, option("If it passes, drop the recordings it did not use.")] = False,
    meta: Annotated[Many, option("Adds to the suite's.", "NAME=VALUE")] = None,
    until: Annotated[Path | None, option("A --baseline; stop once it can hardly fail.")] = None,
    limits: Limits,
    outputs: Outputs,
) -> None:
    """Run a suite's cases.

    Any failed trial fails the run, unless --baseline or --min-pass-rate says how many may fail.
    """
    if wrong := [text for text in meta or () if text.find("=") < 1]:
        raise SandboxError(f"--meta {wrong[0]!r} is not NAME=VALUE.")
    if resume and out is None:
        raise SandboxError("--resume goes on with a file, so it needs --out.")
    if until and (limits.baseline or until) != until:
        raise SandboxError("--until is the baseline, so leave out --baseline.")
    if prune and (playing.tags or playing.case or resume):
        raise SandboxError("--prune needs a whole run. Leave out --tags, --case and --resume.")
    limits = replace(limits, baseline=until or limits.baseline)
    outputs.check(limits.baseline, out=out)
    limits.judge(Results([]))  # so that a wrong limit or baseline costs no trial
    with closing(Openings()) if prune else nullcontext() as openings:
        with playing.opened(resumable=out) as (suite, options):
            if prune:
                _check_prunable(playing, suite)
            options |= {"out": out, "resume": resume, "max_cost": limits.max_cost}
            options["meta"] = dict(text.split("=", 1) for text in meta or ())
            rule = Until(limits.before, limits.options) if until and limits.before else None
            results = suite.run(trials, until=rule, **options)
        found = limits.judge(results) if limits.given else None
        passed = results.pass_rate == 1 if found is None else found.passed
        if openings:
            say(*_prune.prune(suite, results, passed, openings), stderr=True)
    name = "this run" if results.suite == BASELINE else results.suite
    outputs.conclude(Report({name: results}, {}, found, limits.before), passed, out)


def sweep(
    *,
    fault: Annotated[Many, option("Not the defaults, but as in 'delay(5)'.", "CODE")] = None,
    depth: Annotated[int, option("2 also breaks each call that a recovery added.")] = 1,
    requests: Annotated[bool, option("Also break the model's and the services' requests.")] = False,
    keep: Annotated[bool, option("Add the runs that failed to the cassettes.")] = False,
    budget: Annotated[str | None, option("Instead, cut chars, bytes, tokens or items.")] = None,
    tool: Annotated[str | None, option("What --budget cuts.", "GLOB")] = None,
    count: Annotated[str | None, option("count(text), for --budget tokens.", CODE)] = None,
    tries: Tries = 3,
    trials: Annotated[int, option("How often to try each fault at least.", min=1)] = 1,
    external: Annotated[bool, option("Let a fault lead to new external calls, for real.")] = False,
    playing: Playing,
    out: Annotated[Path | None, option("Save the sweep here, for `report`.")] = None,
    outputs: Outputs,
) -> None:
    """Break each call of a passing run with each fault, or find the size of result it needs."""
    if (fault or depth != 1 or requests or keep) if budget else (tool or count):
        rest = "--depth, --requests and --keep are for faults, and --tool and --count for a budget"
        raise SandboxError(f"To sweep, give --fault, or else --budget. {rest}.")
    outputs.check(out=out)
    with playing.opened() as (suite, options):
        options |= {"out": out, "tries": tries, "external": external}
        if budget:
            options |= {"unit": budget, "tool": tool or "*", "count": count and common.load(count)}
            swept = suite.sweep_budget(**options)
        else:
            faults = [_typed.parse_fault(code, common.load) for code in fault] if fault else None
            options |= {"trials": trials, "depth": depth, "requests": requests, "keep": keep}
            swept = suite.sweep(faults, **options)
    outputs.conclude(Report(sweeps={swept.suite: swept}), swept.passed, out)


def rescore(
    target: Target,
    results: ResultsFile,
    outputs: Outputs,
    out: Annotated[Path | None, option("Save the new results here, for `gate`.")] = None,
) -> None:
    """Score saved trials by the suite's present chains, with no agent."""
    outputs.check(results, out=out)
    with Selection(target).opened() as (suite, _):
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
    totals, _, details = str(found).partition("\n")
    lines = [details, ""] * bool(details) + [verdict(found.passed, f"{totals}.")]
    finish(as_json, {"passed": found.passed, **asdict(found)}, *lines, passed=found.passed)


def gate(results: ResultsFile, limits: Limits, outputs: Outputs) -> None:
    """Judge results. With no --baseline and no --min-pass-rate, every trial must pass."""
    outputs.check(results, limits.baseline)
    found = limits.judge(judged := Results.load(results))
    report = Report({_names([results])[results]: judged}, {}, found, limits.before, gate_only=True)
    outputs.conclude(report, found.passed)


def report(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Results and sweeps.")],
    limits: Limits,
    out: Annotated[Path, option("The page to write.")] = Path("report.html"),
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Write results and sweeps as one HTML page, with the gate's verdict if it has its options.

    Results after the first are compared with it.
    """
    (outputs := Outputs(out, junit, markdown)).check(*paths, limits.baseline)
    files = _names(paths).items()
    sweeps = {name: Sweep.load(path) for path, name in files if _files.marker_of(path) == "sweep"}
    runs = {name: Results.load(path) for path, name in files if name not in sweeps}
    if limits.given and not runs:
        raise SandboxError("The gate's options need a results file to judge.")
    found = limits.judge(next(iter(runs.values()))) if limits.given else None
    outputs.write(report := Report(runs, sweeps, found, limits.before))
    beside = report.comparison if len(report.comparison.names) > 1 else None
    lines = [f"{part}\n" for part in (beside, found) if part is not None]
    finish(as_json, as_json and {"page": out, **report.data()}, *lines, out.absolute())


def history(
    folder: Annotated[Path, typer.Argument(help="It holds results files, at any depth.")],
    case: Annotated[str | None, option("Follow only this case.", "ID")] = None,
    html: Html = None,
    as_json: AsJson = False,
) -> None:
    """Follow a suite's pass rate and cost from run to run, and find where each case fell."""
    (outputs := Outputs(html)).check()
    histories, problems = read_histories(folder, case)
    for problem in problems:
        warnings.warn(f"Left out: {problem}", SandboxWarning, stacklevel=1)
    if not histories:
        wanted = "results file" if case is None else f"trial of a case {case!r}"
        raise SandboxError(f"{folder} holds no {wanted}. `sandbox run --out` writes results.")
    outputs.write(Report(histories=histories, problems=problems))
    data = {"suites": histories, "unreadable": problems}
    finish(as_json, data, *histories, *[f"Wrote {html}"] * bool(html))


def _find(target: str) -> Suite:
    found = common.load(target)
    if isinstance(found, ModuleType):
        suites = {name: value for name, value in vars(found).items() if isinstance(value, Suite)}
        if "suite" in suites or len(set(suites.values())) == 1:
            return suites.get("suite") or suites.popitem()[1]
        held = f"several suites ({', '.join(suites)})" if suites else "no Suite at its top level"
        raise SandboxError(f"{target} holds {held}. Name one as {target}:NAME.")
    if not isinstance(found := common.call(target) if callable(found) else found, Suite):
        raise SandboxError(f"{target} gives a {type(found).__name__}, not a Suite.")
    return found


def _check_prunable(chosen: Selection, suite: Suite) -> None:
    if suite.cassettes is None or suite._modes(chosen.mode or suite._mode)[0] == "live":
        raise SandboxError("--prune needs a run that uses its cassettes, and this one is live.")
    source = chosen.target if chosen.target.endswith(".py") else chosen.target.rsplit(":", 1)[0]
    for other in vars(common.load(source)).values():
        shares = type(other) is Suite and other.cassettes == suite.cassettes
        if shares and (other._run, other.cases) != (suite._run, suite.cases):
            raise SandboxError(
                f"--prune would drop what {other!r} needs, as it shares {suite.cassettes}. Give "
                "each suite a folder of its own."
            )


def _names(paths: list[Path]) -> dict[Path, str]:
    """Each file by its stem, unless another, or the baseline, could be taken for it."""
    stems = Counter([BASELINE, *(path.stem for path in paths)])
    longer = {path: str(path) if str(path) != BASELINE else f"./{path}" for path in paths}
    return {path: path.stem if stems[path.stem] == 1 else longer[path] for path in paths}


def _tally(found: Results | Sweep) -> str:
    if isinstance(found, Results):
        passes = sum(trial.passed for trial in found.trials)
        return f"{passes:,} of {plural(len(found.trials), 'trial')} passed."
    skipped = f", and {plural(len(found.skipped), 'case')} skipped" if found.skipped else ""
    if found.thresholds:
        return f"{plural(len(found.thresholds), 'threshold')} found{skipped}."
    cells = f"{len(found.failures):,} of {plural(len(found.cells), 'cell')} failed"
    return f"{cells if found.cells else 'There was no call to break'}{skipped}."
