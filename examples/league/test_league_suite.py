import subprocess
import sys
from collections import Counter

from examples.league import demo
from examples.league.suite import better, make_suite, record
from examples.league.world import CASSETTES
from sandbox.suite import Results, gate


def sandbox_gate(results, baseline):
    command = [sys.executable, "-m", "sandbox", "gate", results, "--baseline", baseline]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_there_are_five_cases_in_each_of_five_categories():
    assert list(Counter(case.category for case in better.cases).values()) == [5] * 5


def test_recording_again_gives_the_committed_bytes(tmp_path):
    record(tmp_path)
    recorded, committed = (
        {path.name: path.read_bytes() for path in folder.glob("*.jsonl")}
        for folder in (tmp_path, CASSETTES)
    )
    assert len(recorded) == 25
    assert recorded.keys() == committed.keys()
    assert [name for name in recorded if recorded[name] != committed[name]] == []


def test_a_live_run_gives_the_answers_that_replay_does():
    live = make_suite("better", cassettes=None).run(ids=["record-holder", "sixes"])
    replayed = better.run(mode="replay", ids=["record-holder", "sixes"])
    assert [trial.reply for trial in live.trials] == [trial.reply for trial in replayed.trials]
    assert {step.source for trial in live.trials for step in trial.trace} == {"live"}
    tiers = {step.tool: step.labels["tier"] for trial in live.trials for step in trial.trace}
    assert (tiers["highest_score"], tiers["query"]) == ("domain", "fallback")


def test_the_demo_shows_each_part_and_its_results_pass_the_gate_only_one_way(tmp_path, capfd):
    demo.main(tmp_path)
    printed = capfd.readouterr().out
    for shown in [
        "careful (real calls: 3, replayed: 0)",
        "careful (real calls: 0, replayed: 3)",
        "reward 1.00, passed; faulted, retried, recovered",
        "failed at holder; faulted, not retried, not recovered",
        "highest_score raised RuntimeError",
        '"A. Rao has done that 17 times."',
        '"A. Rao has done that 14 times."',
        'box.inject("career_runs", faults.empty(), calls=[1])',
    ]:
        assert shown in printed
    assert printed.endswith(f"{tmp_path / 'report.html'}\n")
    assert "record-holder" in (tmp_path / "report.html").read_text(encoding="utf-8")

    files = tmp_path / "weaker.jsonl", tmp_path / "better.jsonl"
    weak, good = map(Results.load, files)
    for results in weak, good:
        assert len(results.trials) == 75
        assert {trial.outcome for trial in results.trials} <= {"correct", "wrong", "abstained"}
        assert {step.source for trial in results.trials for step in trial.trace} == {"cassette"}
        assert results.pass_hat(3) < results.pass_hat(1)  # the trials differ
    assert good.pass_at(3) == 1  # so the tools agree with every gold answer
    assert {"economy", "phone"} <= {change.case for change in gate(weak, good).falls}
    assert gate(good, weak).passed

    failed, passed = sandbox_gate(*files), sandbox_gate(*reversed(files))
    assert (failed.returncode, passed.returncode) == (1, 0)
    assert "economy: 3/3 to 0/3" in failed.stdout
