"""The report as plain data, for `--json`."""

from dataclasses import asdict, fields
from typing import Any

from sandbox.suite import Cell, Results, Sweep, Threshold
from sandbox.suite._report.report import Report


def as_data(report: Report) -> dict[str, Any]:
    """A report less its traces, which are in the results file."""
    verdict = report.gate
    return {
        "runs": [_run(name, results) for name, results in report.runs.items()],
        "sweeps": [_sweep(sweep) for sweep in report.sweeps.values()],
        "comparison": report.comparison if len(report.comparison.names) > 1 else None,
        "gate": None if verdict is None else {"passed": verdict.passed, **asdict(verdict)},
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
                "case": case,
                "outcomes": [trial.outcome for trial in part.trials],
                "reason": next(filter(None, (trial.reason for trial in part.trials)), None),
            }
            for case, part in results.by("case").items()
        ],
    }


def _sweep(sweep: Sweep) -> dict[str, Any]:
    return {
        "suite": sweep.suite,
        "meta": sweep.meta,
        "passed": sweep.passed,
        "cells": [{**_without_trial(cell), "failed": cell.failed} for cell in sweep.cells],
        "thresholds": [_without_trial(threshold) for threshold in sweep.thresholds],
        "skipped": sweep.skipped,
    }


def _without_trial(record: Cell | Threshold) -> dict[str, Any]:
    return {f.name: getattr(record, f.name) for f in fields(record) if f.name != "trial"}
