"""The report as one HTML page that loads nothing else."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from sandbox._cassette.diff import shared_start
from sandbox._protocols import Change
from sandbox._shapes import fields_of
from sandbox._text import clip, plural, printable
from sandbox._trace import Step
from sandbox.scoring import Message, Verdict
from sandbox.suite import Cell, Results, Trial
from sandbox.suite._report import history
from sandbox.suite._report import report as parts
from sandbox.suite._report.report import BASELINE, Report, ending, shown
from sandbox.suite._results.gate import shared, status_text, trend_text
from sandbox.suite._results.summary import interval_text, is_confident, tally, wording
from sandbox.suite._sweep.sweep import odds
from sandbox.suite._text import percent


@dataclass
class _Panel:
    """A trial as it is shown when opened. A failed one has another `beside` it."""

    run: str  # the name of its run or sweep
    anchor: str
    trial: Trial
    subtitle: str
    ending: str
    tone: str
    failed: bool
    inject: str | None = None
    beside: "_Panel | None" = None

    @cached_property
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
    def facts(self) -> str:
        trial, reply = self.trial, self.trial.reply
        facts = [trial.category, f"reward {trial.reward:.3g}", f"{trial.seconds:.3f} s"]
        facts += [f"cause: {trial.cause}"] if trial.cause else []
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


class _Panels(dict[tuple[str, int], _Panel]):
    """Every trial that the page can open, by the name of its run or sweep and its `id`."""

    def __init__(self, report: Report) -> None:
        runs, sweeps = report.runs, report.sweeps
        # One failure has one wording, so all that is shown must be able to tell an abstention.
        self._confident = all(is_confident(r.trials, r.tells_abstention) for r in runs.values())
        self._confident &= all(cell.confident for each in sweeps.values() for cell in each.cells)
        for name, results in runs.items():
            for trial in results.trials:
                self._add_trial(name, trial, named=len(runs) > 1)
        failed = [panel for panel in self.values() if panel.failed]
        cases = {panel.trial.case for panel in failed}
        for trial in report.baseline._only(cases).trials if report.baseline else ():
            self._add_trial(BASELINE, trial, named=True)
        self._pair(failed)
        for name, sweep in sweeps.items():
            for cell in sweep.cells:
                place = cell.step + 1, cell.fault
                subtitle = f"{cell.fault} at step {cell.step + 1}{odds(cell)}"
                panel = self._add(name, cell.trial, place, subtitle, cell.label, cell.inject)
                panel.tone, panel.failed = _tone(cell), cell.failed
                if cell.failed and (run := sweep.runs.get(cell.case)):
                    panel.beside = self._add(name, run, [0, "none"], "with no fault", "correct")
            for found in sweep.thresholds:
                if cut := found.trial:
                    place, label = (found.fails_at or 0, found.unit), wording(cut, True)
                    self._add(name, cut, place, "{} {}".format(*place), label, found.inject)

    def worded(self, ending: str) -> str:
        return ending if self._confident else ending.removeprefix("confidently ")

    def _add_trial(self, run: str, trial: Trial, *, named: bool) -> None:
        subtitle = f"{run}, " * named + f"trial {trial.trial}"
        panel = self._add(run, trial, [trial.trial], subtitle, wording(trial, True))
        panel.anchor = panel.anchor if named else _anchor(trial.case, trial.trial)

    def _add(
        self,
        run: str,
        trial: Trial,
        place: Sequence[object],
        subtitle: str,
        ending: str,
        inject: str | None = None,
    ) -> _Panel:
        about = subtitle, self.worded(ending), trial.outcome, not trial.passed, inject
        panel = _Panel(run, _anchor(run, trial.case, *place), trial, *about)
        return self.setdefault((run, id(trial)), panel)

    def _pair(self, failed: list[_Panel]) -> None:
        """Another run's trial comes first, then a pass, then the one that is alike for longest."""
        by_case: dict[str, list[_Panel]] = defaultdict(list)
        for panel in self.values():
            by_case[panel.trial.case].append(panel)
        for ours in failed:
            ranked = (
                ((its.run != ours.run, not its.failed, shared_start(its.steps, ours.steps)), its)
                for its in by_case[ours.trial.case]
                if not its.failed or its.run not in (ours.run, BASELINE)
            )
            ours.beside = max(ranked, key=lambda pair: pair[0], default=((), None))[1]


def render(report: Report) -> str:
    panels = _Panels(report)
    style, script = (
        (files(__package__) / "templates" / name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    facets: dict[str, set[str]] = defaultdict(set)
    for facet, value in (pair for p in panels.values() if p.run != BASELINE for pair in p.facets):
        facets[facet].add(value)
    return (
        _environment()
        .get_template("page.html")
        .render(
            report=report,
            panels=panels,
            panel_of=lambda run, trial: panels[run, id(trial)],
            facets=facets,
            style=Markup(style),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            **({"results": None} if report.results is None else _about(report, report.results)),
        )
    )


def _about(report: Report, results: Results) -> dict[str, Any]:
    rows = {name: run.by("case") for name, run in report.runs.items()}
    grid: dict[str, dict[str, Trial]] = defaultdict(dict)  # each category's cases
    for case in dict.fromkeys(case for by_case in rows.values() for case in by_case):
        first = next(by_case[case].trials[0] for by_case in rows.values() if case in by_case)
        grid[first.category][case] = first
    gate, summary = report.gate, results.summary()
    regressed = {f"Regressed: {change}." for change in gate.regressions} if gate is not None else ()
    commit = results.commit and results.commit[:10]
    return {
        "results": results,
        "summary": summary,
        "tones": dict.fromkeys(summary.endings, "wrong") | {o: o for o in summary.outcomes},
        "about": {
            **results.meta,
            "mode": results.mode,
            "commit": commit,
            "started": results.started,
        },
        "figures": parts.headline(results, summary),
        "details": parts.details(results, summary),
        "grid": grid,
        "rows": rows,
        "before": report.baseline and tally(shared(results, report.baseline)[1].trials),
        "other_reasons": [] if gate is None else [r for r in gate.reasons if r not in regressed],
    }


def _anchor(*names: object) -> str:
    """A link names what it opens, so that it means the same in a page that is built again."""
    return "/".join(quote(printable(name), safe="") for name in names)


def _choice(facet: tuple[str, str]) -> str:
    return f"{facet[0]}={_anchor(facet[1])}"


def _tone(cell: Cell) -> str:
    blameless = not cell.failed and cell.outcome not in ("recovered", "gave up")
    outcome = "wrong" if cell.failed and cell.trial.passed else cell.trial.outcome
    return "plain" if blameless else outcome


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
    filters: list[Any] = [_anchor, _changed, _choice, _tags, clip, ending, percent, plural, shown]
    filters += [interval_text, status_text, trend_text]
    filters += [history.tables, parts.arguments, parts.compared, parts.swept]
    environment.filters |= {fn.__name__.lstrip("_"): fn for fn in filters}
    return environment
