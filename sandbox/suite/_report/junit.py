"""The report as JUnit XML: a test case for each trial, each cell of a sweep, and the gate."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from sandbox._text import clip, plural, printable
from sandbox.suite import GateResult, Results, Sweep, Trial
from sandbox.suite._report.report import Report, arguments, ending, shown
from sandbox.suite._results.summary import is_confident, wording
from sandbox.suite._sweep.sweep import odds

_AGENT_ANSWERED = ("correct", "wrong", "abstained")


def render(report: Report) -> str:
    title, suites = report.title, list[tuple[str, Iterable[Element]]]()
    if report.results is not None and not report.gate_only:
        suites.append((title, _trials(title, report.results)))
    suites += [(f"{sweep.suite}.sweep", _cells(sweep)) for sweep in report.sweeps.values()]
    if report.gate is not None:
        suites.append((f"{title}.gate", [_gate(title, report.gate)]))
    root = _group("testsuites", title, [_group("testsuite", *suite) for suite in suites])
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _trials(title: str, results: Results) -> Iterator[Element]:
    confident = is_confident(results.trials, results.tells_abstention)
    for trial in results.trials:
        case = _case(f"{title}.{trial.category}", f"{trial.case}[{trial.trial}]", trial.seconds)
        if not trial.passed:
            _mark(case, _tag(trial), wording(trial, confident), trial.reason or "", _story(trial))
        yield case
    if results.missing or not results.trials:
        case = _case(title, "the run is complete")
        problem = f"lacks {plural(results.missing, 'trial')}" if results.missing else "is empty"
        yield _mark(case, "error", "unfinished", f"The run {problem}.")


def _cells(sweep: Sweep) -> Iterator[Element]:
    for cell in sweep.cells:
        name = f"step {cell.step + 1} {cell.tool}: {cell.fault}"
        case = _case(f"{sweep.suite}.sweep.{cell.case}", name, cell.trial.seconds)
        if cell.failed:
            message = f"{cell.label}{odds(cell)}: {cell.inject}"
            _mark(case, _tag(cell.trial), cell.label, message, _story(cell.trial))
        yield case
    for found in sweep.thresholds:
        case = _case(f"{sweep.suite}.sweep.{found.case}", f"budget in {found.unit}")
        SubElement(case, "system-out").text = printable(f"passes at {found.passes_at} {found.unit}")
        yield case
    for name, why in sweep.skipped.items():
        yield _mark(_case(f"{sweep.suite}.sweep.{name}", "swept"), "error", "not swept", why)
    if not (sweep.cells or sweep.thresholds or sweep.skipped):
        case = _case(f"{sweep.suite}.sweep", "the sweep is complete")
        yield _mark(case, "error", "unfinished", "There was no call to break.")


def _gate(title: str, gate: GateResult) -> Element:
    case = _case(title, "gate")
    if not gate.passed:
        kind = "inconclusive" if gate.status == "inconclusive" else "gate"
        return _mark(case, "failure", kind, gate.reasons[0], str(gate))
    SubElement(case, "system-out").text = printable(gate)
    return case


def _tag(trial: Trial) -> str:
    return "failure" if trial.outcome in _AGENT_ANSWERED else "error"


def _story(trial: Trial) -> str:
    lines = []
    for number, step in enumerate(trial.trace, 1):
        faults = "".join(f" [fault: {name}]" for name in step.faults)
        call = f"{step.tool}({arguments(step.args)})"
        lines.append(f"{number}. {call}{faults} -> {clip(ending(step), 300)}")
    if trial.reply:
        lines.append(f"Answer: {shown(str(trial.reply.answer))}")
    lines += [shown(str(part)) for part in (trial.score, trial.error) if part is not None]
    return "\n".join(lines)


def _case(group: str, name: str, seconds: float = 0.0) -> Element:
    return Element(
        "testcase", classname=printable(group), name=printable(name), time=f"{seconds:.3f}"
    )


def _mark(case: Element, tag: str, kind: str, message: str, details: str = "") -> Element:
    problem = SubElement(case, tag, message=printable(clip(message, 1000)), type=kind)
    problem.text = printable(details)
    return case


def _group(kind: str, name: str, members: Iterable[Element]) -> Element:
    group = Element(kind, name=printable(name))
    group.extend(list(members))
    cases = group.findall(".//testcase")
    group.set("tests", str(len(cases)))
    for tag in ("failure", "error"):
        group.set(f"{tag}s", str(len(group.findall(f".//{tag}"))))
    group.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
    return group
