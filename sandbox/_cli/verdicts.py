"""`sandbox gate` and `report`.

They import `sandbox.suite` only when called, since that doubles the time to start any command.
"""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sandbox._cli.common import AsJson, exit_unless, plain, say, say_json, verdict
from sandbox._files import marker_of
from sandbox._text import plural

if TYPE_CHECKING:
    from sandbox.suite import Results, Sweep
    from sandbox.suite._report import Report, ReportFiles

INCONCLUSIVE = 3

Baseline = Annotated[Path | None, typer.Option(help="The results to compare with.")]
MinPassRate = Annotated[float | None, typer.Option(min=0, max=1, help="The lowest share allowed.")]
Alpha = Annotated[float, typer.Option(help="How often an unchanged agent may fail by chance.")]
AllowInconclusive = Annotated[
    bool,
    typer.Option("--allow-inconclusive", help="Pass if too few trials can't tell; else exit 3."),
]
MaxDrop = Annotated[
    float | None, typer.Option(min=0, max=1, help="Also fail a case whose pass rate falls further.")
]
MaxCost = Annotated[float | None, typer.Option(min=0, help="The highest total cost allowed.")]
Html = Annotated[Path | None, typer.Option(help="Write the report page here.")]
Junit = Annotated[Path | None, typer.Option(help="Write JUnit XML here.")]
Markdown = Annotated[Path | None, typer.Option(help="Write a Markdown summary here.")]


def gate(
    results: Annotated[Path, typer.Argument(help="A results file, from `run --out`.")],
    baseline: Baseline = None,
    alpha: Alpha = 0.05,
    allow_inconclusive: AllowInconclusive = False,
    min_pass_rate: MinPassRate = None,
    max_drop: MaxDrop = None,
    max_cost: MaxCost = None,
    html: Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Judge results. With no --baseline and no --min-pass-rate, every trial must pass."""
    from sandbox import suite
    from sandbox.suite._report import Report, ReportFiles

    files = ReportFiles(html, junit, markdown)
    files.check(results, baseline)
    before, judged = load_baseline(baseline), suite.Results.load(results)
    found = suite.gate(
        judged,
        before,
        alpha=alpha,
        allow_inconclusive=allow_inconclusive,
        min_pass_rate=min_pass_rate,
        max_drop=max_drop,
        max_cost=max_cost,
    )
    report = Report({results.stem: judged}, (), found, before, gate_only=True)
    conclude(report, files, found.passed, as_json)


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Results and sweeps. Results after the first are compared with it, by category.",
        ),
    ],
    baseline: Baseline = None,
    alpha: Alpha = 0.05,
    max_drop: MaxDrop = None,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Write results and sweeps as one HTML page."""
    from sandbox import suite
    from sandbox.suite._report import Report, ReportFiles, as_data

    files = ReportFiles(out, junit, markdown)
    files.check(*paths, baseline)
    sweeps = {path: suite.Sweep.load(path) for path in paths if marker_of(path) == "sweep"}
    stems = Counter(path.stem for path in paths if path not in sweeps)
    runs = {
        path.stem if stems[path.stem] == 1 else str(path): suite.Results.load(path)
        for path in paths
        if path not in sweeps
    }
    if baseline and not runs:
        raise typer.BadParameter("it needs a results file to compare", param_hint="--baseline")
    before = load_baseline(baseline)
    found = (
        suite.gate(next(iter(runs.values())), before, alpha=alpha, max_drop=max_drop)
        if before
        else None
    )
    report = Report(runs, list(sweeps.values()), found, before)
    files.write(report)
    if as_json:
        say_json({"page": out, **as_data(report)})
    else:
        say(*([str(suite.compare(runs)), ""] if len(runs) > 1 else []), str(out.absolute()))


def load_baseline(path: Path | None) -> "Results | None":
    from sandbox.suite import Results

    return None if path is None else Results.load(path)


def conclude(report: "Report", files: "ReportFiles", passed: bool, as_json: bool) -> None:
    """Write and print what a command found, and exit with its status."""
    from sandbox.suite._report import as_data

    written = files.write(report)
    undecided = not passed and report.gate is not None and report.gate.status == "inconclusive"
    if as_json:
        say_json({"passed": passed, **as_data(report)})
    else:
        subject = report.results or report.sweeps[0]
        shown = (None if report.gate_only else subject, report.gate)
        parts = (f"{part}\n" for part in shown if part is not None)
        ending = verdict(passed, _tally(subject))
        if undecided:
            ending = plain("INCONCLUSIVE ", "bold yellow") + plain(_tally(subject))
        say(*parts, ending, *written)
    if undecided:
        raise typer.Exit(INCONCLUSIVE)
    exit_unless(passed)


def _tally(found: "Results | Sweep") -> str:
    from sandbox.suite import Results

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
