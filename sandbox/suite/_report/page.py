"""The report as one HTML page that loads nothing else."""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby, zip_longest
from typing import Any

import jinja2
from markupsafe import Markup

from sandbox._protocols import Change
from sandbox._shapes import fields_of
from sandbox._text import clip, plural, printable
from sandbox._trace import Step
from sandbox.scoring import Message, Verdict
from sandbox.suite import Cell, Results, Trial
from sandbox.suite._report.report import (
    Report,
    arguments,
    ending,
    headline,
    shown,
    tables,
)
from sandbox.suite._results.compare import MEASURES
from sandbox.suite._results.gate import status_text, trend_text
from sandbox.suite._results.summary import interval_text, is_confident, tally, wording
from sandbox.suite._sweep.sweep import odds
from sandbox.suite._text import percent

_CANDIDATES = 10  # how many passing trials a failed one is held against


@dataclass(slots=True)
class _Panel:
    """A trial as it is shown when opened. A failed one has a passing one `beside` it."""

    anchor: str
    trial: Trial
    subtitle: str
    ending: str
    tone: str
    inject: str | None = None
    beside: "_Panel | None" = None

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

    @property
    def messages(self) -> Mapping[int | None, list[Message]]:
        """By the step that they come before, or all under `None` if the place of one is unknown."""
        placed: dict[int | None, list[Message]] = defaultdict(list)
        known = all(message.step is not None for message in self.trial.messages)
        for message in self.trial.messages:
            placed[min(message.step or 0, len(self.trial.trace)) if known else None].append(message)
        return placed


class _Panels(dict[int, _Panel]):
    """Every trial that the page can open, by its `id`."""

    def __init__(self, report: Report) -> None:
        for name, results in report.runs.items():
            confident = is_confident(results.trials, results.tells_abstention)
            run = f"{name}, " if len(report.runs) > 1 else ""
            for trial in results.trials:
                self._add(trial, f"{run}trial {trial.trial}", wording(trial, confident))
        passing: dict[str, list[Trial]] = defaultdict(list)
        for results in filter(None, (report.baseline, *report.runs.values())):
            for case, part in results.by("case").items():
                passing[case] += [t for t in part.trials if t.passed][:_CANDIDATES]
        for panel in [panel for panel in self.values() if not panel.trial.passed]:
            # The one that goes the same way for longest shows best where this one went astray.
            if candidates := passing[panel.trial.case]:
                nearest = max(candidates, key=lambda t: _shared_steps(t, panel.trial))
                panel.beside = self._add(nearest, f"baseline, trial {nearest.trial}", "correct")
        for sweep in report.sweeps:
            for cell in sweep.cells:
                subtitle = f"{cell.fault} at step {cell.step + 1}{odds(cell)}"
                panel = self._add(cell.trial, subtitle, cell.label, _tone(cell), cell.inject)
                if cell.failed and (unfaulted := sweep.runs.get(cell.case)):
                    panel.beside = self._add(unfaulted, "with no fault", "correct")
            for found in sweep.thresholds:
                if cut := found.trial:
                    subtitle = f"{found.fails_at} {found.unit}"
                    self._add(cut, subtitle, wording(cut, False), inject=found.inject)

    def _add(
        self, trial: Trial, subtitle: str, ending: str, tone: str = "", inject: str | None = None
    ) -> _Panel:
        panel = _Panel(f"t{len(self)}", trial, subtitle, ending, tone or trial.outcome, inject)
        return self.setdefault(id(trial), panel)


class _Filters:
    """What the page can be narrowed by. Each choice has a number, which its trials carry."""

    def __init__(self, panels: Iterable[_Panel]) -> None:
        self.choices: dict[str, dict[str, int]] = defaultdict(dict)
        self._numbers: dict[tuple[str, str], int] = {}
        self.of = {panel.anchor: " ".join(self._numbered(panel)) for panel in panels}

    def _numbered(self, panel: _Panel) -> Iterator[str]:
        trial, tools = panel.trial, {step.tool: None for step in panel.trial.trace}
        facets = {"Outcome": [panel.ending], "Category": [trial.category], "Tag": trial.tags}
        for facet, values in (facets | {"Tool": tools}).items():
            for value in values:
                number = self._numbers.setdefault((facet, value), len(self._numbers))
                yield str(self.choices[facet].setdefault(value, number))


def render(report: Report) -> str:
    panels = _Panels(report)
    style, script = (
        (files(__package__) / "templates" / name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    results = report.results
    return (
        _environment()
        .get_template("page.html")
        .render(
            report=report,
            panels=panels.values(),
            panel_of=lambda trial: panels[id(trial)],
            shared_steps=_shared_steps,
            sweep_rows=lambda sweep: groupby(sweep._rows().items(), lambda row: row[0][0]),
            style=Markup(style),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            **({"results": None} if results is None else _about(report, results, panels)),
        )
    )


def _about(report: Report, results: Results, panels: _Panels) -> dict[str, Any]:
    comparison, gate = report.comparison, report.gate
    summary = comparison.overall[comparison.names[0]]
    rows = [run.by("case") for run in report.runs.values()]
    grid: dict[str, dict[str, Trial]] = defaultdict(dict)  # each category's cases
    for case in dict.fromkeys(case for by_case in rows for case in by_case):
        first = next(by_case[case].trials[0] for by_case in rows if case in by_case)
        grid[first.category][case] = first
    commit = results.commit and re.sub(r"^([0-9a-f]{10})[0-9a-f]+", r"\1", results.commit)
    facts = {"mode": results.mode, "commit": commit, "started": results.started}
    regressed = {f"Regressed: {change}." for change in gate.regressions} if gate is not None else ()
    return {
        "results": results,
        "summary": summary,
        "tones": {panels[id(trial)].ending: trial.outcome for trial in results.trials},
        "facts": [(k, v) for k, v in [*results.meta.items(), *facts.items()] if v is not None],
        "figures": headline(results, summary),
        "tables": tables(results, summary),
        "grid": grid,
        "rows": rows,
        "filters": _Filters(panels[id(t)] for run in report.runs.values() for t in run.trials),
        "comparison": comparison,
        "measures": {name: show for name, show in MEASURES.items() if name != "overall"},
        "checkpoints": sorted(summary.checkpoints, key=summary.checkpoints.__getitem__),
        "before": None if report.baseline is None else tally(report.baseline.trials),
        "other_reasons": [] if gate is None else [r for r in gate.reasons if r not in regressed],
    }


def _shared_steps(ours: Trial, theirs: Trial) -> int:
    """How many steps two trials have in common before they part."""
    pairs = zip_longest(*(map(_seen, trial.trace) for trial in (ours, theirs)))
    return next((n for n, (one, other) in enumerate(pairs) if one != other), len(ours.trace))


def _seen(step: Step) -> tuple[str, dict[str, str], str]:
    return step.tool, {name: repr(value) for name, value in step.args.items()}, ending(step)


def _tone(cell: Cell) -> str:
    blameless = not cell.failed and cell.outcome not in ("recovered", "gave up")
    return "plain" if blameless else "wrong" if cell.failed and cell.trial.passed else ""


def _tags(step: Step) -> Iterator[tuple[str, str]]:
    yield from (("fault", f"fault: {name}") for name in step.faults)
    if step.cut:
        yield "fault", f"{step.cut.shown:,} of {step.cut.total:,} {step.cut.unit}"
    if step.status != "ok":
        yield "bad" if step.status == "error" else "plain", step.status
    if step.write:
        yield "plain", "write"
    yield from (("plain", f"{name}: {value}") for name, value in step.labels.items())


def _changed(change: Change) -> Sequence[str]:
    """What became of a row, and a line for each field that differs."""
    if change.before is None or change.after is None:
        added = change.before is None
        return "added" if added else "removed", shown(change.after if added else change.before)
    was, now = fields_of(change.before), fields_of(change.after)
    if was is None or now is None:
        return "changed", f"{shown(change.before)} → {shown(change.after)}"
    pairs = ((name, repr(was.get(name)), repr(now.get(name))) for name in {**was, **now})
    return "changed", shown("\n".join(f"{n}: {a} → {b}" for n, a, b in pairs if a != b))


def _finalize(value: object) -> object:
    return value if isinstance(value, Markup) else printable(value)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shared = (arguments, clip, ending, shown, plural, percent, _changed, _tags)
    filters = (*shared, interval_text, status_text, trend_text)
    environment.filters |= {fn.__name__.lstrip("_"): fn for fn in filters}
    return environment
