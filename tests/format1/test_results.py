import subprocess
import sys
from contextlib import suppress

import pytest

from sandbox import SandboxError
from sandbox.suite import Results, Sweep, gate
from tests.format1 import app


def test_results_load_whole(old):
    results = Results.load(old / "baseline.jsonl")
    assert (len(results.trials), results.pass_rate) == (10, 1)
    trial = results.trials[-1]
    assert (trial.case, trial.trial, trial.category, trial.reward) == ("pay-30", 4, "large", 1)
    assert (trial.reply.answer, trial.reply.tokens) == ("Paid. 70 is left.", 12)
    assert [(step.tool, step.args, step.write) for step in trial.trace] == [
        ("pay", {"amount": 30}, True)
    ]
    assert {trial.outcome for trial in Results.load(old / "results.jsonl").trials} == {"wrong"}


def test_old_results_fail_the_gate_of_an_old_baseline(old):
    baseline = Results.load(old / "baseline.jsonl")
    assert gate(baseline, baseline=baseline).passed
    assert not gate(Results.load(old / "results.jsonl"), baseline=baseline).passed


@pytest.mark.usefixtures("any_key")
def test_an_old_baseline_passes_a_new_run_of_the_same_agent(old):
    results = app.suite(old / "bank").run(5, mode="replay")
    verdict = gate(results, baseline=Results.load(old / "baseline.jsonl"))
    assert verdict.passed, verdict.reasons


def test_an_old_baseline_fails_a_new_run_of_a_worse_agent(old, monkeypatch):
    monkeypatch.setenv("TOOL_SANDBOX_KEY", "a-key-that-the-team-set-later")
    results = app.suite(old / "bank", short_by=1).run(5, mode="extend")
    assert {trial.outcome for trial in results.trials} == {"wrong"}
    verdict = gate(results, baseline=Results.load(old / "baseline.jsonl"))
    assert (verdict.passed, verdict.trend) == (False, "loss")


def test_results_saved_again_still_gate_a_new_run(old):
    Results.load(old / "baseline.jsonl").save(old / "again.jsonl")
    results = app.suite(old / "bank").run(5, mode="replay")
    verdict = gate(results, baseline=Results.load(old / "again.jsonl"))
    assert verdict.passed, verdict.reasons


def test_resuming_old_results_loses_no_trial(old):
    with suppress(SandboxError):  # the code has changed since
        app.suite(old / "bank").run(6, mode="replay", out=old / "baseline.jsonl", resume=True)
    trials = Results.load(old / "baseline.jsonl").trials
    assert sum(trial.passed for trial in trials if trial.trial < 5) == 10


def test_sweeps_load_whole(old):
    sweep = Sweep.load(old / "sweep.jsonl")
    outcomes = [cell.outcome for cell in sweep.cells]
    assert outcomes == ["gave up", "recovered", "repeated a write"] * 2
    assert sweep.failures[0].inject == 'box.inject("pay", faults.timeout(after=True), calls=[1])'
    thresholds = Sweep.load(old / "budget.jsonl").thresholds
    assert [(found.passes_at, found.fails_at) for found in thresholds] == [(17, 16)] * 2


def test_a_report_is_made_of_old_files(old):
    files = ["results.jsonl", "sweep.jsonl", "budget.jsonl", "--baseline", "baseline.jsonl"]
    subprocess.run([sys.executable, "-m", "sandbox", "report", *files], cwd=old, check=True)
    assert "pay-30" in (old / "report.html").read_text(encoding="utf-8")
