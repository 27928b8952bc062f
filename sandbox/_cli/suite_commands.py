"""`sandbox run`, `sweep`, `gate` and `report`.

They import `sandbox.suite` only when called, since that doubles the time to start any command.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

from sandbox._cli import options
from sandbox._cli.errors import exit_unless
from sandbox._cli.output import AsJson, say, say_json, verdict
from sandbox._core.session import MODES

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
    typer.Option("--progress/--no-progress", help="Count trials on stderr; on for a terminal."),
]
Baseline = Annotated[Path | None, typer.Option(help="The results to compare with.")]
MinPassRate = Annotated[float | None, typer.Option(min=0, max=1, help="The lowest share allowed.")]
MaxDrop = Annotated[
    float, typer.Option(min=0, max=1, help="How far a case's pass rate may fall from the baseline.")
]
MaxCost = Annotated[float | None, typer.Option(min=0, help="The highest total cost allowed.")]
Html = Annotated[Path | None, typer.Option(help="Write the report page here.")]
Junit = Annotated[Path | None, typer.Option(help="Write JUnit XML here.")]
Markdown = Annotated[Path | None, typer.Option(help="Write a Markdown summary here.")]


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
    from sandbox._cli import reporting, suites

    added = dict(map(_pair, meta or ()))
    if resume and out is None:
        raise typer.BadParameter("it needs --out, the file to resume", param_hint="--resume")
    files = reporting.Files(html, junit, markdown)
    files.check(baseline, out=out)
    limits = reporting.Limits(reporting.load_results(baseline), min_pass_rate, max_drop, max_cost)
    with suites.opened(target, workers, processes, resumable=out) as (suite, executor):
        results = suite.run(
            trials,
            mode=mode,
            executor=executor,
            out=out,
            resume=resume,
            tags=options.names(tags),
            ids=case or (),
            meta=added,
            progress=progress,
        )
    tolerant = baseline is not None or min_pass_rate is not None
    found = limits.report({results.suite: results}, gated=tolerant or max_cost is not None)
    passed = (found.gate is None or found.gate.passed) and (tolerant or results.pass_rate == 1)
    files.write(found)
    if as_json:
        say_json({"passed": passed, **reporting.as_data(found)})
    else:
        gated = [] if found.gate is None else [str(found.gate), ""]
        say(
            str(results), "", *gated, verdict(passed, reporting.tally(results)), *files.written(out)
        )
    exit_unless(passed)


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
    from sandbox._cli import reporting, suites
    from sandbox.suite._report.report import Report

    if (budget and fault) or (not budget and (tool or count)):
        raise typer.BadParameter("give --fault, or else --budget with its --tool and --count")
    faults = [suites.fault(code) for code in fault] if fault else None
    files = reporting.Files(html, junit, markdown)
    files.check(out=out)
    with suites.opened(target, workers, processes) as (suite, executor):
        shared: dict[str, Any] = {"mode": mode, "executor": executor, "out": out, "tries": tries}
        shared |= {"tags": options.names(tags), "ids": case or (), "progress": progress}
        if budget:
            swept = suite.sweep_budget(**suites.budget(budget, tool or "*", count), **shared)
        else:
            swept = suite.sweep(faults, **shared)
    found = Report(sweeps=[swept])
    files.write(found)
    if as_json:
        say_json({"passed": swept.passed, **reporting.as_data(found)})
    else:
        say(str(swept), "", verdict(swept.passed, reporting.tally(swept)), *files.written(out))
    exit_unless(swept.passed)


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


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise typer.BadParameter(f"{text!r} is not NAME=VALUE", param_hint="--meta")
    return name, value
