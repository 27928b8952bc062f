"""The report as JUnit XML: a test case for each trial, each cell of a sweep, and the gate."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from sandbox._text import clip, plural, printable
from sandbox.suite import Results, Sweep, Trial
from sandbox.suite._report.report import Report, arguments, ending, shown
from sandbox.suite._results.results import is_confident, wording
from sandbox.suite._sweep.sweep import odds


def render(report: Report) -> str:
    title, suites = report.title, []
    if report.results is not None and not report.gate_only:
        suites.append(_group("testsuite", title, _trials(title, report.results)))
    suites += [_group("testsuite", f"{s.suite}.sweep", _cells(s)) for s in report.sweeps.values()]
    if (gate := report.gate) is not None:
        kind = "inconclusive" if gate.status == "inconclusive" else "gate"
        ended = ["system-out", str(gate)] if gate else ["failure", str(gate), kind, gate.reasons[0]]
        suites.append(_group("testsuite", f"{title}.gate", [_case(title, "gate", *ended)]))
    indent(root := _group("testsuites", title, suites))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _trials(title: str, results: Results) -> Iterator[Element]:
    confident = is_confident(results.trials, results.tells_abstention)
    for trial in results.trials:
        why = wording(trial, confident), trial.reason or ""
        ended = [] if trial.passed else [*_story(trial), *why]
        name = f"{trial.case}[{trial.trial}]"
        yield _case(f"{title}.{trial.category}", name, *ended, seconds=trial.seconds)
    if results.missing or not results.trials:
        problem = f"lacks {plural(results.missing, 'trial')}" if results.missing else "is empty"
        yield _case(title, "the run is complete", "error", "", "unfinished", f"The run {problem}.")


def _cells(sweep: Sweep) -> Iterator[Element]:
    group = f"{sweep.suite}.sweep"
    for cell in sweep.cells:
        message = f"{cell.label}{odds(cell)}: {cell.inject}"
        ended = [*_story(cell.trial), cell.label, message] if cell.failed else []
        name = f"step {cell.place.replace('. ', ' ', 1)}: {cell.fault}"
        yield _case(f"{group}.{cell.case}", name, *ended, seconds=cell.trial.seconds)
    for found in sweep.thresholds:
        text = f"passes at {found.passes_at} {found.unit}"
        yield _case(f"{group}.{found.case}", f"budget in {found.unit}", "system-out", text)
    for case, why in sweep.skipped.items():
        yield _case(f"{group}.{case}", "swept", "error", "", "not swept", why)
    if not (sweep.cells or sweep.thresholds or sweep.skipped):
        yield _case(group, "the sweep is complete", "error", "", "unfinished", "No call to break.")


def _story(trial: Trial) -> tuple[str, str]:
    """The tag and the text for a trial that failed. It is an error unless the agent answered."""
    lines = []
    for number, step in enumerate(trial.trace, 1):
        faults = "".join(f" [fault: {name}]" for name in step.faults)
        call = f"{step.tool}({arguments(step.args)})"
        lines.append(f"{number}. {call}{faults} -> {clip(ending(step), 300)}")
    lines += [f"Answer: {shown(str(trial.reply.answer))}"] if trial.reply else []
    lines += [shown(str(part)) for part in (trial.score, trial.error) if part is not None]
    return "error" if trial.outcome in ("error", "miss", "broken") else "failure", "\n".join(lines)


def _case(
    group: str, name: str, tag: str = "", text: str = "", *problem: str, seconds: float = 0.0
) -> Element:
    """A `problem` is its type and its message."""
    case = Element("testcase", classname=printable(group), name=printable(name))
    case.set("time", f"{seconds:.3f}")
    if tag:
        about = zip(("type", "message"), (printable(clip(p, 1000)) for p in problem), strict=False)
        SubElement(case, tag, dict(about)).text = printable(text)
    return case


def _group(kind: str, name: str, members: Iterable[Element]) -> Element:
    group = Element(kind, name=printable(name))
    group.extend(list(members))
    for count, tag in ("tests", "testcase"), ("failures", "failure"), ("errors", "error"):
        group.set(count, str(len(group.findall(f".//{tag}"))))
    group.set("time", f"{sum(float(case.attrib['time']) for case in group.iter('testcase')):.3f}")
    return group
