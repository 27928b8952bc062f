"""The report as one HTML page that loads nothing else."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from sandbox._protocols import Change
from sandbox._shapes import fields_of
from sandbox._text import clip, plural, printable
from sandbox._trace import Step
from sandbox.suite import Trial
from sandbox.suite._report import report as parts
from sandbox.suite._report.report import BASELINE, Report, ending, shown
from sandbox.suite._results.gate import shared
from sandbox.suite._results.results import interval_text, is_confident, tally, wording
from sandbox.suite._sweep.sweep import odds
from sandbox.suite._text import percent


@dataclass(frozen=True)
class _Panel:
    """A trial as it is shown when opened."""

    run: str  # the name of its run or sweep
    trial: Trial
    anchor: str
    subtitle: str
    ending: str
    tone: str
    failed: bool
    inject: str | None = None

    @property
    def steps(self) -> list[str]:
        """A digest of each, by which the page finds where any two traces part."""
        seen = ((s.tool, sorted(map(repr, s.args.items())), ending(s)) for s in self.trial.trace)
        return [hashlib.sha256(ascii(step).encode()).hexdigest()[:8] for step in seen]

    @cached_property
    def facets(self) -> list[tuple[str, str]]:
        """What the page can be narrowed by."""
        trial = self.trial
        found = [("outcome", self.ending), ("cause", trial.cause), ("category", trial.category)]
        found += [*(("tag", tag) for tag in trial.tags), *(("tool", s.tool) for s in trial.trace)]
        return [(facet, value) for facet, value in dict.fromkeys(found) if value is not None]

    @property
    def placed(self) -> tuple[dict[Any, list[Any]], ...]:
        """Verdicts by their step, and messages by the step that follows; else under `None`."""
        trial, checks, messages = self.trial, defaultdict[Any, Any](list), defaultdict(list)
        if score := trial.score:
            broken = [(name, verdict) for name, verdict in score.rules.items() if not verdict]
            for name, verdict in [*score.verdicts.items(), *broken]:
                step = verdict.step if verdict.step in range(len(trial.trace)) else None
                checks[step].append((name, verdict))
        known = all(message.step is not None for message in trial.messages)
        for message in trial.messages:
            messages[min(message.step or 0, len(trial.trace)) if known else None].append(message)
        return checks, messages


def _panels(report: Report, confident: bool) -> Iterator[_Panel]:
    """Every trial that the page can open."""

    def panel(run: str, trial: Trial, place: list[Any], title: str, inject: Any = None) -> _Panel:
        about = title, wording(trial, confident), trial.outcome, not trial.passed, inject
        return _Panel(run, trial, _anchor(*place), *about)

    runs = dict(report.runs)
    if report.baseline:
        failing = {t.case for run in runs.values() for t in run.trials if not t.passed}
        runs[BASELINE] = report.baseline._only(failing)
    for name, run in runs.items():
        named = [name] if name == BASELINE or len(report.runs) > 1 else []
        for t in run.trials:
            yield panel(name, t, [*named, t.case, t.trial], ", ".join([*named, f"trial {t.trial}"]))
    for name, sweep in report.sweeps.items():
        for cell in sweep.cells:
            tone: str = "wrong" if cell.failed and cell.trial.passed else cell.trial.outcome
            tone = tone if cell.failed or cell.outcome in ("recovered", "gave up") else "plain"
            label = cell.label if confident else cell.label.removeprefix("confidently ")
            about = f"{cell.fault} at {cell.place}{odds(cell)}", label, tone, cell.failed
            anchor = _anchor(name, cell.case, cell.place, cell.fault)
            yield _Panel(name, cell.trial, anchor, *about, cell.inject)
        for case in sweep.runs.keys() & {cell.case for cell in sweep.failures}:
            yield panel(name, sweep.runs[case], [name, case, "none"], "with no fault")
        for found in sweep.thresholds:
            if found.trial:
                size = f"{found.fails_at} {found.unit}"
                yield panel(name, found.trial, [name, found.case, size], size, found.inject)


def render(report: Report) -> str:
    # One failure has one wording, so all that is shown must be able to tell an abstention.
    confident = all(is_confident(r.trials, r.tells_abstention) for r in report.runs.values())
    confident &= all(cell.confident for each in report.sweeps.values() for cell in each.cells)
    panels = {(panel.run, id(panel.trial)): panel for panel in _panels(report, confident)}
    facets = defaultdict[str, set[str]](set)
    for facet, value in (pair for p in panels.values() if p.run != BASELINE for pair in p.facets):
        facets[facet].add(value)
    rows = {name: run.by("case") for name, run in report.runs.items()}
    grid = defaultdict[str, dict[str, Trial]](dict)  # each category's cases
    for case in dict.fromkeys(case for by_case in rows.values() for case in by_case):
        first = next(by_case[case].trials[0] for by_case in rows.values() if case in by_case)
        grid[first.category][case] = first
    folder, results, baseline = files(__package__) / "templates", report.results, report.baseline
    style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
    return _template().render(
        report=report,
        results=results,
        confident=confident,
        panels=panels.values(),
        panel_of=lambda run, trial: panels[run, id(trial)],
        facets=facets,
        rows=rows,
        grid=grid,
        before=results and baseline and tally(shared(results, baseline)[1].trials),
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _anchor(*names: object) -> str:
    """A link names what it opens, so that it means the same in a page that is built again."""
    return "/".join(quote(printable(name), safe="") for name in names)


def _choice(facet: tuple[str, str]) -> str:
    return f"{facet[0]}={_anchor(facet[1])}"


def _tags(step: Step) -> Iterator[tuple[str, str]]:
    yield from (("fault", f"fault: {name}") for name in step.faults)
    if step.cut:
        yield "fault", f"{step.cut.shown:,} of {step.cut.total:,} {step.cut.unit}"
    if step.status != "ok":
        yield "bad" if step.status == "error" else "plain", step.status
    if step.write:
        yield "plain", "write"
    yield from (("plain", f"{name}: {value}") for name, value in step.labels.items())


def _changed(change: Change) -> tuple[str, str]:
    """What became of a row, and a line for each field that differs."""
    if change.before is None:
        return "added", shown(change.after)
    if change.after is None:
        return "removed", shown(change.before)
    if (was := fields_of(change.before)) is None or (now := fields_of(change.after)) is None:
        return "changed", f"{shown(change.before)} → {shown(change.after)}"
    pairs = ((name, repr(was.get(name)), repr(now.get(name))) for name in {**was, **now})
    return "changed", shown("\n".join(f"{n}: {a} → {b}" for n, a, b in pairs if a != b))


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: list[Any] = [_anchor, _changed, _choice, _tags, clip, ending, percent, plural, shown]
    filters += [interval_text, parts.arguments, parts.details, parts.headline, parts.swept]
    environment.filters |= {fn.__name__.lstrip("_"): fn for fn in filters}
    return environment.get_template("page.html")
