"""Reading results and sweeps, and writing what a command found."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from sandbox._errors import SandboxError
from sandbox._text import plural
from sandbox.suite import Cell, Results, Sweep, Threshold, gate
from sandbox.suite._report import junit, markdown, page
from sandbox.suite._report.report import Report, case_rows


@dataclass(frozen=True, slots=True)
class Limits:
    """What the gate is given."""

    baseline: Results | None
    min_pass_rate: float | None = None
    max_drop: float = 0.2
    max_cost: float | None = None

    def report(
        self, runs: Mapping[str, Results], sweeps: Sequence[Sweep] = (), *, gated: bool
    ) -> Report:
        limits = {field.name: getattr(self, field.name) for field in fields(self)}
        found = gate(next(iter(runs.values())), **limits) if gated else None
        return Report(runs, sweeps, found, self.baseline)


@dataclass(frozen=True, slots=True)
class Files:
    """Where to write a report, in each format that was asked for."""

    html: Path | None
    junit: Path | None
    markdown: Path | None

    def check(self, *inputs: Path | None, out: Path | None = None) -> None:
        """Before any trial runs, so that a slip costs neither a file nor a long run."""
        taken = {path.resolve() for path in inputs if path}
        for path in filter(None, (out, self.html, self.junit, self.markdown)):
            if path.resolve() in taken or (path is not out and _is_ours(path)):
                raise SandboxError(f"{path} would be overwritten. Give each output its own file.")
            if path.is_dir():
                raise SandboxError(f"{path} is a folder. Name a file in it.")
            taken.add(path.resolve())

    def write(self, report: Report, *, gate_only: bool = False) -> None:
        if self.html:
            _write(self.html, page.render(report))
        if self.junit:
            _write(self.junit, junit.render(report, gate_only=gate_only))
        if self.markdown:
            _write(self.markdown, markdown.render(report))

    def written(self, out: Path | None = None) -> list[str]:
        return [f"Wrote {path}" for path in (out, self.junit, self.markdown, self.html) if path]


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return b"".join(file.read(64).split())


def _is_ours(path: Path) -> bool:
    """Whether it is a cassette, a trace, results or a sweep."""
    return b'":"tool-sandbox"' in _start(path)


def load_results(path: Path | None) -> Results | None:
    return None if path is None else Results.load(path)


def load_all(paths: Sequence[Path]) -> tuple[dict[str, Results], list[Sweep]]:
    """Results by their file's name, and sweeps."""
    sweeps = [path for path in paths if b'"sweep":"tool-sandbox"' in _start(path)]
    results = [path for path in paths if path not in sweeps]
    stems = Counter(path.stem for path in results)
    runs = {
        path.stem if stems[path.stem] == 1 else str(path): Results.load(path) for path in results
    }
    return runs, [Sweep.load(path) for path in sweeps]


def tally(found: Results | Sweep) -> str:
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
    about = ("suite", "mode", "commit", "started", "meta", "missing")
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
