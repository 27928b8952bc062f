import subprocess
import sys

from sandbox.suite import Results, Sweep, gate
from tests.format2 import app


def test_results_load_whole(old):
    results = Results.load(old / "baseline.jsonl")
    assert (len(results.trials), results.pass_rate) == (10, 1)
    trial = results.trials[-1]
    assert (trial.case, trial.trial, trial.category, trial.reward) == ("bob", 4, "large", 1)
    assert (trial.reply.answer, trial.reply.tokens) == ("The credit is 30.", 12)
    assert [(step.tool, step.write) for step in trial.trace] == [("grant", True), ("credit", False)]
    assert {trial.outcome for trial in Results.load(old / "results.jsonl").trials} == {"wrong"}


def test_old_results_fail_the_gate_of_an_old_baseline(old):
    baseline = Results.load(old / "baseline.jsonl")
    assert gate(baseline, baseline=baseline).passed
    assert not gate(Results.load(old / "results.jsonl"), baseline=baseline).passed


def test_an_old_baseline_passes_a_new_run_of_the_same_agent_also_once_saved_again(old):
    Results.load(old / "baseline.jsonl").save(old / "again.jsonl")
    results = app.suite(old / "desk").run(5, mode="replay")
    assert results.pass_rate == 1
    for name in "baseline.jsonl", "again.jsonl":
        verdict = gate(results, baseline=Results.load(old / name))
        assert verdict.passed, verdict.reasons


def test_an_old_baseline_fails_a_new_run_of_a_worse_agent(old):
    results = app.suite(old / "desk", short_by=1).run(5, mode="extend")
    assert {trial.outcome for trial in results.trials} == {"wrong"}
    verdict = gate(results, baseline=Results.load(old / "baseline.jsonl"))
    assert (verdict.passed, verdict.trend) == (False, "loss")


def test_a_sweep_loads_whole(old):
    sweep = Sweep.load(old / "sweep.jsonl")
    outcomes = ["gave up", "recovered", "repeated a write", "gave up", "recovered"]
    assert [cell.outcome for cell in sweep.cells] == outcomes * 2
    assert sweep.cells[2].inject == 'box.inject("grant", faults.timeout(after=True), calls=[1])'


def test_a_report_is_made_of_old_files(old):
    files = ["results.jsonl", "sweep.jsonl", "--baseline", "baseline.jsonl"]
    subprocess.run([sys.executable, "-m", "sandbox", "report", *files], cwd=old, check=True)
    assert "repeated a write" in (old / "report.html").read_text(encoding="utf-8")
