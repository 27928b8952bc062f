"""`sandbox gate`, `report` and `history`, and the options that other commands share with them."""

import warnings
from collections import Counter
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import typer

from sandbox import _files, suite
from sandbox._cli.common import AsJson, exit_unless, plain, say, say_json, verdict
from sandbox._errors import SandboxError, SandboxWarning
from sandbox._text import plural
from sandbox.suite import GateResult, Results, Sweep
from sandbox.suite._report import junit, markdown, page
from sandbox.suite._report.data import as_data
from sandbox.suite._report.history import tables as history_tables
from sandbox.suite._report.report import BASELINE, Report
from sandbox.suite._results.history import read_histories
from sandbox.suite._text import table

INCONCLUSIVE = 3

ResultsFile = Annotated[Path, typer.Argument(help="A results file, from `run --out`.")]
Html = Annotated[Path | None, typer.Option(help="Write the report page here.")]
Junit = Annotated[Path | None, typer.Option(help="Write JUnit XML here.")]
Markdown = Annotated[Path | None, typer.Option(help="Write a Markdown summary here.")]


@dataclass(frozen=True)
class Limits:
    """The gate's options."""

    baseline: Annotated[Path | None, typer.Option(help="The results to compare with.")] = None
    alpha: Annotated[float, typer.Option(help="How often an unchanged agent may fail.")] = 0.05
    allow_inconclusive: Annotated[
        bool, typer.Option("--allow-inconclusive", help="Pass if too few trials can't tell.")
    ] = False
    min_pass_rate: Annotated[
        float | None, typer.Option(min=0, max=1, help="The lowest share allowed.")
    ] = None
    max_drop: Annotated[
        float | None, typer.Option(min=0, max=1, help="Fail a case whose pass rate falls further.")
    ] = None
    max_cost: Annotated[float | None, typer.Option(min=0, help="The most it may cost.")] = None
    max_growth: Annotated[
        float | None,
        typer.Option(help="Fail if a trial's steps, tokens or cost are over this many baselines."),
    ] = None

    @cached_property
    def before(self) -> Results | None:
        return Results.load(self.baseline) if self.baseline else None

    @property
    def given(self) -> bool:
        return (self.baseline, self.min_pass_rate, self.max_cost) != (None, None, None)

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "baseline"}

    def judge(self, results: Results) -> GateResult:
        return suite.gate(results, self.before, **self.options)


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
        undecided = not passed and report.gate is not None and report.gate.status == "inconclusive"
        if self.as_json:
            say_json({"passed": passed, **as_data(report)})
        else:
            subject = report.results or next(iter(report.sweeps.values()))
            beside = report.comparison if report.baseline else None
            shown = (None if report.gate_only else subject, beside, report.gate)
            ending = verdict(passed, _tally(subject))
            if undecided:
                ending = plain("INCONCLUSIVE ", "bold yellow") + plain(_tally(subject))
            written = (f"Wrote {p}" for p in (out, self.junit, self.markdown, self.html) if p)
            say(*(f"{part}\n" for part in shown if part is not None), ending, *written)
        if undecided:
            raise typer.Exit(INCONCLUSIVE)
        exit_unless(passed)


def gate(results: ResultsFile, limits: Limits, outputs: Outputs) -> None:
    """Judge results. With no --baseline and no --min-pass-rate, every trial must pass."""
    outputs.check(results, limits.baseline)
    found = limits.judge(judged := Results.load(results))
    report = Report({_names([results])[results]: judged}, {}, found, limits.before, gate_only=True)
    outputs.conclude(report, found.passed)


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Results and sweeps. Results after the first are compared with it, by category.",
        ),
    ],
    limits: Limits,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Write results and sweeps as one HTML page, with the gate's verdict if it has its options."""
    outputs = Outputs(out, junit, markdown)
    outputs.check(*paths, limits.baseline)
    sweeps, runs = dict[str, Sweep](), dict[str, Results]()
    for path, name in _names(paths).items():
        if _files.marker_of(path) == "sweep":
            sweeps[name] = Sweep.load(path)
        else:
            runs[name] = Results.load(path)
    if limits.given and not runs:
        raise typer.BadParameter("the gate's options need a results file to judge")
    found = limits.judge(next(iter(runs.values()))) if limits.given else None
    outputs.write(report := Report(runs, sweeps, found, limits.before))
    if as_json:
        say_json({"page": out, **as_data(report)})
    else:
        beside = report.comparison if len(report.comparison.names) > 1 else None
        say(*(f"{part}\n" for part in (beside, found) if part is not None), str(out.absolute()))


def history(
    folder: Annotated[Path, typer.Argument(help="It holds results files, at any depth.")],
    case: Annotated[str | None, typer.Option(metavar="ID", help="Follow only this case.")] = None,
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
    if as_json:
        say_json({"suites": [each._asdict() for each in histories], "unreadable": problems})
        return
    for each in histories:
        runs, falls = history_tables(each)
        bars = ["", *("#" * round(run.pass_rate * 20) for run in each.runs)]
        rows = [
            [*r[:5], bar, *r[5:]] for r, bar in zip([runs.columns, *runs.rows], bars, strict=True)
        ]
        fell = (
            table([falls.columns, *falls.rows]) if falls.rows else "No one case fell beyond chance."
        )
        say(plain(each.title, "bold"), table(rows), "", fell, "")
    say(*([f"Wrote {html}"] if html else []))


def _names(paths: list[Path]) -> dict[Path, str]:
    """Each file by its stem, unless another, or the baseline, could be taken for it."""
    stems = Counter([BASELINE, *(path.stem for path in paths)])
    longer = {path: str(path) if str(path) != BASELINE else f"./{path}" for path in paths}
    return {path: path.stem if stems[path.stem] == 1 else longer[path] for path in paths}


def _tally(found: Results | Sweep) -> str:
    if isinstance(found, Results):
        passes = sum(trial.passed for trial in found.trials)
        return f"{passes:,} of {plural(len(found.trials), 'trial')} passed."
    parts = []
    if found.cells:
        parts.append(f"{len(found.failures):,} of {plural(len(found.cells), 'cell')} failed")
    if found.thresholds:
        parts.append(f"{plural(len(found.thresholds), 'threshold')} found")
    if found.skipped:
        parts.append(f"{plural(len(found.skipped), 'case')} skipped")
    return f"{', '.join(parts)}." if parts else "There was no call to break."
