"""Results and sweeps as an HTML page, JUnit XML, Markdown and plain data."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from sandbox import _files
from sandbox._errors import SandboxError
from sandbox.suite import Cell, Results, Sweep, Threshold
from sandbox.suite._report import junit, markdown, page
from sandbox.suite._report.report import Report, case_rows

__all__ = ["Report", "ReportFiles", "as_data"]


@dataclass(frozen=True, slots=True)
class ReportFiles:
    """Where to write a report, in each format that was asked for, and where its trials go."""

    html: Path | None
    junit: Path | None
    markdown: Path | None
    out: Path | None = None

    def check(self, *inputs: Path | None) -> None:
        """Before any trial runs, so that a slip costs neither a file nor a long run."""
        taken = {path.resolve() for path in inputs if path}
        for path in filter(None, (self.out, self.html, self.junit, self.markdown)):
            if path.resolve() in taken:
                raise SandboxError(f"{path} would be overwritten. Give each output its own file.")
            if path is not self.out:
                _files.check_writable(path)
            taken.add(path.resolve())

    def write(self, report: Report) -> list[str]:
        """Gives a line for each file, to print."""
        for path, form in ((self.junit, junit), (self.markdown, markdown), (self.html, page)):
            if path:
                _files.write(path, [form.render(report).encode()])
        return [f"Wrote {p}" for p in (self.out, self.junit, self.markdown, self.html) if p]


def as_data(report: Report) -> dict[str, Any]:
    """A report less its traces, which are in the results file."""
    verdict = report.gate
    return {
        "runs": [_run(name, results) for name, results in report.runs.items()],
        "sweeps": [_sweep(sweep) for sweep in report.sweeps],
        "gate": None
        if verdict is None
        else {"passed": verdict.passed, "trend": verdict.trend, **asdict(verdict)},
    }


def _run(name: str, results: Results) -> dict[str, Any]:
    about = ("suite", "mode", "commit", "started", "meta", "missing", "requests")
    return {
        "name": name,
        **{field: getattr(results, field) for field in about},
        "summary": results.summary(),
        "categories": {name: part.summary() for name, part in results.by("category").items()},
        "cases": [
            {
                "case": row.case,
                "outcomes": [trial.outcome for trial in row.trials],
                "reason": row.failure and row.failure.reason,
            }
            for row in case_rows(results)
        ],
    }


def _sweep(sweep: Sweep) -> dict[str, Any]:
    return {
        "suite": sweep.suite,
        "passed": sweep.passed,
        "cells": [{**_without_trial(cell), "failed": cell.failed} for cell in sweep.cells],
        "thresholds": [_without_trial(threshold) for threshold in sweep.thresholds],
        "skipped": sweep.skipped,
    }


def _without_trial(record: Cell | Threshold) -> dict[str, Any]:
    return {f.name: getattr(record, f.name) for f in fields(record) if f.name != "trial"}
