"""`sandbox gate` and `report`, and the options that other commands share with them."""

from collections import Counter
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import typer

from sandbox import _files, suite
from sandbox._cli.common import AsJson, exit_unless, plain, say, say_json, verdict
from sandbox._errors import SandboxError
from sandbox._text import plural
from sandbox.suite import GateResult, Results, Sweep
from sandbox.suite._report import junit, markdown, page
from sandbox.suite._report.data import as_data
from sandbox.suite._report.report import Report

INCONCLUSIVE = 3

ResultsFile = Annotated[Path, typer.Argument(help="A results file, from `run --out`.")]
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

    @cached_property
    def before(self) -> Results | None:
        return Results.load(self.baseline) if self.baseline else None

    @property
    def given(self) -> bool:
        return (self.baseline, self.min_pass_rate, self.max_cost) != (None, None, None)

    def judge(self, results: Results) -> GateResult:
        options: dict[str, Any] = asdict(self) | {"baseline": self.before}
        return suite.gate(results, **options)


@dataclass(frozen=True)
class Outputs:
    """Where a report goes, in each format that was asked for."""

    html: Annotated[Path | None, typer.Option(help="Write the report page here.")] = None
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
            subject = report.results or report.sweeps[0]
            shown = (None if report.gate_only else subject, report.gate)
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
    report = Report({results.stem: judged}, (), found, limits.before, gate_only=True)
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
    sweeps = {path: Sweep.load(path) for path in paths if _files.marker_of(path) == "sweep"}
    stems = Counter(path.stem for path in paths if path not in sweeps)
    runs = {
        path.stem if stems[path.stem] == 1 else str(path): Results.load(path)
        for path in paths
        if path not in sweeps
    }
    if limits.given and not runs:
        raise typer.BadParameter("the gate's options need a results file to judge")
    found = limits.judge(next(iter(runs.values()))) if limits.given else None
    outputs.write(report := Report(runs, list(sweeps.values()), found, limits.before))
    if as_json:
        say_json({"page": out, **as_data(report)})
    else:
        say(*([str(suite.compare(runs)), ""] if len(runs) > 1 else []), str(out.absolute()))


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
