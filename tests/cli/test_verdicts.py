"""`sandbox gate` and `report`."""

import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from sandbox.suite import Results, Trial
from tests.cli.bank import BANK
from tests.cli.command import as_json, refusal, sandbox, write


@pytest.fixture(autouse=True)
def _bank(project):
    write("bank.py", BANK)


@pytest.fixture
def results():
    sandbox("run", "bank.py", "--trials", 3, "--out", "better.jsonl")
    sandbox("run", "bank.py:weaker", "--trials", 3, "--out", "weaker.jsonl", status=1)


def test_the_gate_names_the_regressed_case_and_passes_the_other_way(results):
    against = ["gate", "weaker.jsonl", "--baseline", "better.jsonl", "--max-drop", 0.2]
    assert "Regressed: read: 3/3 to 1/3" in sandbox(*against, status=1).stdout
    assert as_json(*against, status=1)["gate"]["regressions"] == [
        {"case": "read", "before": [3, 3], "after": [1, 3]}
    ]
    sandbox("gate", "better.jsonl", "--baseline", "weaker.jsonl", "--max-drop", 0.2)


def test_the_gate_with_no_option_fails_a_run_with_failures(results):
    assert "FAIL" in sandbox("gate", "weaker.jsonl", status=1).stdout
    assert "PASS" in sandbox("gate", "better.jsonl").stdout


def test_an_inconclusive_gate_exits_3_and_every_format_says_so_with_the_notes():
    Results([Trial("a", 0, "correct")], meta={"model": "old"}).save("old.jsonl")
    Results([Trial("a", 0, "error", error="Too slow.")], meta={"model": "new"}).save("new.jsonl")
    against = ["gate", "new.jsonl", "--baseline", "old.jsonl"]
    files = ["--junit", "a.xml", "--markdown", "a.md", "--html", "a.html"]
    printed = sandbox(*against, *files, status=3).stdout
    assert "INCONCLUSIVE 0 of 1" in printed
    for text in printed, *(Path(name).read_text("utf-8") for name in files[1::2]):
        for part in "The gate is inconclusive", "4 trials a case", "meta model", "Too slow.":
            assert part in text
    assert ElementTree.parse("a.xml").find("*/*/failure").get("type") == "inconclusive"
    assert as_json(*against, status=3)["gate"]["status"] == "inconclusive"
    sandbox(*against, "--allow-inconclusive")


def test_run_takes_the_gates_options(results):
    against = ["run", "bank.py:weaker", "--trials", 3, "--baseline", "better.jsonl"]
    sandbox(*against, "--allow-inconclusive")
    sandbox(*against, "--alpha", 0.5, status=1)


def test_a_gate_that_passes_writes_no_failure_into_junit(results):
    files = ["--junit", "ci/gate.xml", "--markdown", "ci/gate.md"]
    sandbox("gate", "weaker.jsonl", "--min-pass-rate", 0.1, *files)
    counts = ElementTree.parse("ci/gate.xml").getroot().attrib
    assert (counts["tests"], counts["failures"]) == ("1", "0")
    assert "The gate passed" in Path("ci/gate.md").read_text()


def test_results_with_no_trial_never_pass(results):
    write("none.jsonl", Path("better.jsonl").read_text().partition("\n")[0])
    assert "holds no trial" in sandbox("gate", "none.jsonl", "--html", "a.html", status=1).stdout
    assert "is empty" in refusal("gate", write("empty.jsonl", ""))


def test_a_report_compares_runs_by_category_and_ends_with_its_path(results):
    sandbox("sweep", "bank.py", "--out", "sweep.jsonl", status=1)
    lines = sandbox("report", "weaker.jsonl", "sweep.jsonl", "better.jsonl").stdout.splitlines()
    assert lines[0].split() == ["weaker", "better"]
    assert re.match(r"general +33.3% .* 100.0% ", lines[1])
    assert "repeated a write" in Path(lines[-1]).read_text("utf-8")
    assert as_json("report", "sweep.jsonl", "--out", "sweep.html")["page"] == "sweep.html"


def test_no_output_overwrites_an_input_or_other_results(results):
    before = Path("better.jsonl").read_bytes()
    refusal("report", "weaker.jsonl", "--out", "better.jsonl")
    refusal("run", "bank.py", "--baseline", "better.jsonl", "--out", "./better.jsonl")
    assert Path("better.jsonl").read_bytes() == before


@pytest.mark.parametrize("option", ["--out", "--junit", "--markdown"])
def test_a_full_disk_leaves_the_old_report_whole(results, option):
    write("old.txt", "the old report")
    limited = (
        "import resource; from sandbox._cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); main()"
    )
    command = [sys.executable, "-Bc", limited, "report", "weaker.jsonl", option, "old.txt"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, Path("old.txt").read_text()) == (2, "the old report")
    assert "Can't write old.txt" in ended.stderr


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_report_that_cannot_be_written_is_found_before_any_trial(command):
    stderr = refusal(command, "bank.py", "--out", "out.jsonl", "--html", "bank.py/report.html")
    assert "Can't write bank.py/report.html" in stderr
    assert not Path("out.jsonl").exists()


def test_every_format_names_the_limit_that_a_trial_met():
    write(
        "loop.py",
        """
        from sandbox.scoring import Chain, checks
        from sandbox.suite import Case, Suite

        def run(case, box):
            poll = box.wrap({"poll": lambda: "wait"})["poll"]
            while True:
                poll()

        suite = Suite("loop", run, [Case("a", "", Chain(rules=[checks.never("pay")]))])
        """,
    )
    files = ["--junit", "a.xml", "--markdown", "a.md", "--html", "a.html"]
    printed = sandbox("run", "loop.py", "--max-steps", 3, *files, status=1).stdout
    for text in printed, *(Path(name).read_text("utf-8") for name in files[1::2]):
        assert "max_steps" in text


@pytest.mark.parametrize("limit", [["--max-cost", 5], ["--max-growth", 0.5]])
def test_a_report_gives_the_verdict_that_the_gate_does(results, limit):
    options = ["better.jsonl", "--baseline", "better.jsonl", *limit]
    verdict = as_json("gate", *options, status=1)["gate"]
    assert as_json("report", *options)["gate"] == verdict
    assert "The gate failed" in Path("report.html").read_text("utf-8")


def test_a_run_stops_at_its_budget_and_a_wrong_limit_costs_no_trial():
    options = ["run", "bank.py", "--trials", 3, "--out", "out.jsonl"]
    assert "max_growth" in refusal(*options, "--max-growth", 2)
    assert not Path("out.jsonl").exists()
    assert "lacks 4 trials" in sandbox(*options, "--max-cost", 2, status=1).stdout
    assert "PASS 6 of 6" in sandbox(*options, "--max-cost", 6, "--resume").stdout


def test_until_stops_early_only_where_the_gate_with_its_options_passes():
    run = ["run", "bank.py", "--trials", 10]
    sandbox(*run, "--out", "old.jsonl")
    assert "stopped early" in sandbox(*run, "--until", "old.jsonl").stdout
    assert "20 of 20" in sandbox(*run, "--until", "old.jsonl", "--max-growth", 0.5, status=1).stdout
    assert "20 of 20" in sandbox(*run, "--until", "old.jsonl", "--min-pass-rate", 1).stdout
    assert "leave out" in refusal(*run, "--until", "old.jsonl", "--baseline", "other.jsonl")
