"""The report as one HTML page that loads nothing else."""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from operator import attrgetter
from typing import Any

import jinja2
from markupsafe import Markup

from sandbox._text import clip, plural, printable
from sandbox._trace import Step
from sandbox.scoring import Verdict
from sandbox.suite import Cell, Results, Trial
from sandbox.suite._report.report import (
    OUTCOME_WORDS,
    Report,
    arguments,
    call_rows,
    case_rows,
    ending,
    headline,
    shown,
    tables,
)
from sandbox.suite._results.gate import trend_text
from sandbox.suite._results.summary import interval_text, tally
from sandbox.suite._text import percent

# A sweep's outcomes borrow the colors of a trial's.
_TONES = {
    "recovered": "correct",
    "gave up": "abstained",
    "confidently wrong": "wrong",
    "repeated a write": "wrong",
    "crashed": "error",
    "no effect": "plain",
}


@dataclass(frozen=True, slots=True)
class _Panel:
    """A trial as it is shown when opened."""

    trial: Trial
    subtitle: str
    outcome: str
    tone: str
    inject: str | None = None

    @property
    def facts(self) -> str:
        trial, reply = self.trial, self.trial.reply
        facts = [trial.category, f"reward {trial.reward:.3g}", f"{trial.seconds:.3f} s"]
        for name in ("tokens", "cost", "turns"):
            if reply and (amount := getattr(reply, name)) is not None:
                facts.append(f"{name} {amount:,}")
        return " · ".join(facts)

    @property
    def checks(self) -> Mapping[int | None, list[tuple[str, Verdict]]]:
        """Checkpoints and broken rules by their step, or under `None` if they have none."""
        placed: dict[int | None, list[tuple[str, Verdict]]] = defaultdict(list)
        if score := self.trial.score:
            broken = [(name, verdict) for name, verdict in score.rules.items() if not verdict]
            steps = range(len(self.trial.trace))
            for name, verdict in [*score.verdicts.items(), *broken]:
                placed[verdict.step if verdict.step in steps else None].append((name, verdict))
        return placed


def render(report: Report) -> str:
    panels = {id(panel.trial): panel for panel in _panels(report)}
    anchors = {key: f"t{number}" for number, key in enumerate(panels)}
    style, script = (
        (files(__package__) / "templates" / name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    return (
        _environment()
        .get_template("page.html")
        .render(
            report=report,
            panels=panels.values(),
            anchor=lambda trial: anchors[id(trial)],
            words=OUTCOME_WORDS,
            tone=_tone,
            sweep_rows=lambda sweep: groupby(call_rows(sweep), attrgetter("case")),
            style=Markup(style),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            **({"results": None} if report.results is None else _about(report, report.results)),
        )
    )


def _about(report: Report, results: Results) -> dict[str, Any]:
    summary, gate = results.summary(), report.gate
    grid = {category: case_rows(part) for category, part in results.by("category").items()}
    commit = results.commit and re.sub(r"^([0-9a-f]{10})[0-9a-f]+", r"\1", results.commit)
    facts = {"mode": results.mode, "commit": commit, "started": results.started}
    regressed = {f"Regressed: {change}." for change in gate.regressions} if gate is not None else ()
    return {
        "results": results,
        "summary": summary,
        "facts": [(k, v) for k, v in [*results.meta.items(), *facts.items()] if v is not None],
        "figures": headline(summary),
        "tables": tables(results, summary),
        "grid": grid,
        "telling": {r.case: r.failure or r.trials[0] for rows in grid.values() for r in rows},
        "comparison": report.comparison(),
        "before": None if report.baseline is None else tally(report.baseline.trials),
        "trend": None if gate is None else trend_text(gate),
        "other_reasons": [] if gate is None else [r for r in gate.reasons if r not in regressed],
    }


def _panels(report: Report) -> Iterator[_Panel]:
    for trial in () if report.results is None else report.results.trials:
        yield _Panel(trial, f"trial {trial.trial}", OUTCOME_WORDS[trial.outcome], trial.outcome)
    for sweep in report.sweeps:
        for cell in sweep.cells:
            subtitle = f"{cell.fault} at step {cell.step + 1}"
            yield _Panel(cell.trial, subtitle, cell.outcome, _tone(cell), cell.inject)
        for found in sweep.thresholds:
            if cut := found.trial:
                subtitle, word = f"{found.fails_at} {found.unit}", OUTCOME_WORDS[cut.outcome]
                yield _Panel(cut, subtitle, word, cut.outcome, found.inject)


def _tone(cell: Cell) -> str:
    return _TONES.get(cell.outcome, cell.outcome)


def _tags(step: Step) -> Iterator[tuple[str, str]]:
    yield from (("fault", f"fault: {name}") for name in step.faults)
    if step.cut:
        yield "fault", f"{step.cut.shown:,} of {step.cut.total:,} {step.cut.unit}"
    if step.status != "ok":
        yield "bad" if step.status == "error" else "plain", step.status
    if step.write:
        yield "plain", "write"
    yield from (("plain", f"{name}: {value}") for name, value in step.labels.items())


def _finalize(value: object) -> object:
    return value if isinstance(value, Markup) else printable(str(value))


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shared = (arguments, clip, ending, shown, plural, interval_text, percent)
    environment.filters |= {fn.__name__: fn for fn in shared} | {"tags": _tags}
    return environment
