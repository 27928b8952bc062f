"""JUnit XML and Markdown, as real parsers read them."""

from dataclasses import replace
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from sandbox import Step, Trace
from sandbox.suite import Cell, Reply, Results, Sweep, Threshold, Trial, gate
from sandbox.suite._report import junit, markdown
from sandbox.suite._report.report import Report, shown
from sandbox.suite._text import percent

ODD = "<b>]]>&amp; | \\| `` [a](http://x.example) @team *x*\n# h \x00\x1b[2J\ud800 `"
AS_SHOWN = "<b>]]>&amp; | \\| `` [a](http://x.example) @team *x*\n# h \\x00\\x1b[2J\\ud800 `"
OUTCOMES = ["correct", "wrong", "abstained", "error", "miss", "broken"]


def odd_report():
    trace = Trace([Step(ODD, {"q": ODD}, ODD)])
    trial = Trial(ODD, 0, "error", category=ODD, trace=trace, reply=Reply(ODD), error=ODD)
    results = Results([trial], suite=ODD)
    baseline = Results([replace(trial, outcome="correct")])
    cell = Cell(ODD, 0, ODD, 1, ODD, "crashed", ODD, trial)
    sweep = Sweep(ODD, {}, (cell,), (Threshold(ODD, "chars", 0),), {ODD: ODD})
    return Report({ODD: results}, {ODD: sweep}, gate(results, baseline), baseline)


def parsed(report):
    return ElementTree.fromstring(junit.render(report).encode())


def test_junit_has_a_case_for_each_trial_and_tells_failures_from_errors():
    trials = [Trial("a", n, outcome, seconds=0.5) for n, outcome in enumerate(OUTCOMES)]
    root = parsed(Report({"run": Results(trials, suite="s")}))
    assert root.attrib == {
        "name": "s",
        "tests": "6",
        "failures": "2",
        "errors": "3",
        "time": "3.000",
    }
    assert [(case.get("name"), [part.tag for part in case]) for case in root.iter("testcase")] == [
        ("a[0]", []),
        ("a[1]", ["failure"]),
        ("a[2]", ["failure"]),
        ("a[3]", ["error"]),
        ("a[4]", ["error"]),
        ("a[5]", ["error"]),
    ]


def test_junit_is_never_green_for_what_did_not_run():
    unfinished = Results([Trial("a", 0, "correct")], trials_per_case=2)
    reports = [Report({"run": results}) for results in (unfinished, Results([]))]
    reports += [
        Report(sweeps={"s": sweep}) for sweep in (Sweep("s"), Sweep("s", skipped={"a": "no"}))
    ]
    assert [parsed(report).get("errors") for report in reports] == ["1"] * 4


def test_any_text_leaves_junit_well_formed():
    root = parsed(odd_report())
    assert [suite.get("tests") for suite in root] == ["1", "3", "1"]
    assert root.find("*/testcase").get("name") == f"{AS_SHOWN}[0]"
    assert f"Answer: {AS_SHOWN}" in root.find("*/*/error").text


def test_any_text_stays_one_code_span_in_markdown():
    blocks = MarkdownIt("commonmark").enable("table").parse(markdown.render(odd_report()))
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any("@team" in span.content for span in spans if span.type == "text")
    whole = AS_SHOWN.replace("\n", "\\n")
    assert sum(span.content == whole for span in spans) == 14


def test_markdown_lists_the_worst_cases_first_and_counts_the_rest():
    trials = [Trial(f"c{n}", 0, "wrong") for n in range(60)] + [Trial("c0", 1, "correct")]
    rendered = markdown.render(Report({"run": Results(trials)}))
    assert "| `c1` | 0/1 | `wrong` | `wrong` |" in rendered
    assert "`c0`" not in rendered
    assert "And 10 more." in rendered


def test_a_run_with_a_failure_is_never_rounded_to_100_percent():
    assert (percent(2499 / 2500), percent(1)) == ("99.9%", "100.0%")
    results = Results([Trial("a", n, "correct" if n else "wrong") for n in range(2500)])
    assert "100.0%" not in f"{results} {gate(results, results, min_pass_rate=0.5)}"


def test_a_long_value_is_cut():
    assert shown("x" * 10_005) == "x" * 9_997 + "..."
