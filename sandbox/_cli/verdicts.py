"""`sandbox gate` and `report`.

They import `sandbox.suite` only when called, since that doubles the time to start any command.
"""

from pathlib import Path
from typing import Annotated

import typer

from sandbox._cli.errors import exit_unless
from sandbox._cli.output import AsJson, say, say_json, verdict

Baseline = Annotated[Path | None, typer.Option(help="The results to compare with.")]
MinPassRate = Annotated[float | None, typer.Option(min=0, max=1, help="The lowest share allowed.")]
MaxDrop = Annotated[
    float, typer.Option(min=0, max=1, help="How far a case's pass rate may fall from the baseline.")
]
MaxCost = Annotated[float | None, typer.Option(min=0, help="The highest total cost allowed.")]
Html = Annotated[Path | None, typer.Option(help="Write the report page here.")]
Junit = Annotated[Path | None, typer.Option(help="Write JUnit XML here.")]
Markdown = Annotated[Path | None, typer.Option(help="Write a Markdown summary here.")]


def gate(
    results: Annotated[Path, typer.Argument(help="A results file, from `run --out`.")],
    baseline: Baseline = None,
    min_pass_rate: MinPassRate = None,
    max_drop: MaxDrop = 0.2,
    max_cost: MaxCost = None,
    html: Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Judge results, alone or against a baseline."""
    from sandbox._cli import reporting
    from sandbox.suite import Results

    files = reporting.Files(html, junit, markdown)
    files.check(results, baseline)
    limits = reporting.Limits(reporting.load_results(baseline), min_pass_rate, max_drop, max_cost)
    judged = Results.load(results)
    found = limits.report({results.stem: judged}, gated=True)
    assert found.gate is not None
    files.write(found, gate_only=True)
    if as_json:
        say_json({"passed": found.gate.passed, **reporting.as_data(found)})
    else:
        ending = verdict(found.gate.passed, reporting.tally(judged))
        say(str(found.gate), "", ending, *files.written())
    exit_unless(found.gate.passed)


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Results and sweeps. Results after the first are compared with it, by category.",
        ),
    ],
    baseline: Baseline = None,
    max_drop: MaxDrop = 0.2,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    junit: Junit = None,
    markdown: Markdown = None,
    as_json: AsJson = False,
) -> None:
    """Write results and sweeps as one HTML page."""
    from sandbox._cli import reporting
    from sandbox.suite import compare

    files = reporting.Files(out, junit, markdown)
    files.check(*paths, baseline)
    runs, sweeps = reporting.load_all(paths)
    if baseline and not runs:
        raise typer.BadParameter("it needs a results file to compare", param_hint="--baseline")
    limits = reporting.Limits(reporting.load_results(baseline), max_drop=max_drop)
    found = limits.report(runs, sweeps, gated=baseline is not None)
    files.write(found)
    if as_json:
        say_json({"page": out, **reporting.as_data(found)})
    else:
        say(*([str(compare(runs)), ""] if len(runs) > 1 else []), str(out.absolute()))
