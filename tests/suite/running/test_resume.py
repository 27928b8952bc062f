import re
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from sandbox import SandboxError
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Results, gate
from sandbox.worlds import ObjectWorld
from tests.suite import bank

STALLS = """
import sys, time
from tests.suite import bank

def run(case, box):
    answer = bank.erratic(case, box)
    if (case.id, box.trial) == ("pay-20", 2):
        print("stalled", flush=True)
        time.sleep(60)
    return answer

bank.suite(run, cassettes=sys.argv[1]).run(4, mode="record", out=sys.argv[2])
"""


def counting(ran, agent=bank.erratic):
    def run(case, box):
        ran.append((case.id, box.trial))
        return agent(case, box)

    return run


def test_a_run_killed_midway_and_resumed_repeats_and_loses_nothing(tmp_path, request, monkeypatch):
    folder, out = tmp_path / "killed", tmp_path / "out.jsonl"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-c", STALLS, folder, out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "stalled\n"
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "The run is unfinished: it lacks 6 trials. Resume it." in gate(Results.load(out)).reasons

    ran = []
    resumed = bank.suite(counting(ran), cassettes=folder).run(
        4, mode="record", out=out, resume=True
    )
    whole = bank.suite(counting([]), cassettes=tmp_path / "whole").run(4, mode="record")
    assert ran == [("pay-20", 2), ("pay-20", 3), *(("pay-30", n) for n in range(4))]
    assert [replace(t, error=None) for t in resumed.trials] == [
        replace(t, error=None) for t in whole.trials
    ]
    assert Results.load(out) == resumed
    assert bank.contents(folder) == bank.contents(tmp_path / "whole")


@pytest.mark.parametrize(("lost", "again"), [(1, []), (2, ["pay-30"]), (200, ["pay-30"])])
def test_a_torn_last_line_costs_only_that_trial(tmp_path, lost, again):
    out, ran = tmp_path / "out.jsonl", []
    whole = bank.suite().run(out=out)
    out.write_bytes(out.read_bytes()[:-lost])
    bank.suite(counting(ran, bank.careful)).run(out=out, resume=True)
    assert [case for case, _ in ran] == again
    assert Results.load(out) == whole


def test_resuming_starts_a_missing_file_and_can_add_trials(tmp_path):
    out, ran, told = tmp_path / "new" / "out.jsonl", [], []
    suite = bank.suite(counting(ran), [bank.payment(10)])
    suite.run(1, out=out, resume=True)
    suite.run(3, out=out, resume=True, progress=lambda at: told.append((at.done, at.total)))
    assert (ran, told) == ([("pay-10", n) for n in range(3)], [(2, 3), (3, 3)])
    assert (len(Results.load(out).trials), Results.load(out).missing) == (3, 0)


def richer():
    return ObjectWorld(lambda: {"balance": 101, "payments": []})


EASIER = replace(bank.payment(10), chain=Chain(Checkpoint("answer", checks.answer_has("left"))))


@pytest.mark.parametrize(
    ("changed", "trials", "message"),
    [
        ({"meta": {"model": "large"}}, 2, r"meta changed \(model\)"),
        ({"cases": [bank.payment(10), bank.payment(5)]}, 2, "added: pay-5"),
        ({"cases": [replace(bank.payment(10), input={"amount": 9})]}, 2, "edited: pay-10"),
        ({"cases": [EASIER]}, 2, "edited: pay-10"),
        ({"world": richer}, 2, "the seed changed"),
        ({"fault_seed": 1}, 2, "the seed changed"),
        ({"now": bank.NOW}, 2, "the seed changed"),
        ({"cassettes": "nowhere"}, 2, "the mode changed from live to replay"),
        ({}, 1, "started with trials=2"),
    ],
)
def test_resuming_after_a_change_is_refused(tmp_path, monkeypatch, changed, trials, message):
    monkeypatch.chdir(tmp_path)
    out, options = tmp_path / "out.jsonl", {"cases": [bank.payment(10)], "meta": {"model": "small"}}
    bank.suite(**options).run(2, out=out)
    before = out.read_bytes()
    with pytest.raises(SandboxError, match=message):
        bank.suite(**options | changed).run(trials, out=out, resume=True)
    assert out.read_bytes() == before


def git(*args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *args], text=True).strip()


def test_resuming_at_another_commit_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "One")
    assert bank.suite().run(out="out.jsonl").commit == git("rev-parse", "HEAD")
    git("commit", "-q", "--allow-empty", "-m", "Two")
    with pytest.raises(SandboxError, match="the commit changed"):
        bank.suite().run(out="out.jsonl", resume=True)


def test_a_file_of_another_kind_is_never_overwritten(tmp_path):
    out = tmp_path / "cases.jsonl"
    out.write_text('{"id": "precious"}\n')
    for start in bank.suite().run, bank.suite().sweep:
        with pytest.raises(SandboxError, match="left alone"):
            start(out=out)
    assert out.read_text() == '{"id": "precious"}\n'


def test_a_run_that_forgets_to_resume_keeps_each_old_file_beside_the_new(tmp_path):
    out = tmp_path / "out.jsonl"
    first = bank.suite().run(3, out=out)
    out.chmod(0o600)
    second, third = bank.suite().run(2, out=out), bank.suite().run(1, out=out)
    files = sorted(tmp_path.iterdir())
    assert [Results.load(path) for path in files] == [third, first, second]
    first.save(out)
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_run_on_the_same_file_is_refused(tmp_path, resume):
    out = tmp_path / "out.jsonl"

    def meanwhile(progress):
        with pytest.raises(SandboxError, match="Another run is writing"):
            bank.suite().run(out=out, resume=resume)

    assert bank.suite().run(out=out, progress=meanwhile) == Results.load(out)


FILLS_UP = """
import resource, sys
from sandbox import SandboxError
from tests.suite import bank

resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
try:
    bank.suite().run(5, out=sys.argv[1])
except SandboxError as error:
    print(error)
"""


def test_a_disk_that_fills_stops_the_run_and_leaves_a_file_to_resume(tmp_path, request):
    out = tmp_path / "out.jsonl"
    command = [sys.executable, "-B", "-c", FILLS_UP, out]
    printed = subprocess.check_output(command, cwd=request.config.rootpath, text=True)
    assert printed.startswith(f"Can't write {out}")
    assert out.read_text().endswith("\n")
    assert 0 < Results.load(out).missing < 15


AGENT = """
from pathlib import Path

def answer():
    return "yes" + Path("prompt.txt").read_text()
"""
SCRIPT = """
from agent import answer
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite

def run(case, box):
    return box.wrap(lambda: box.trial, writes=[])() + 1 and answer()

cases = [Case("a", None, Chain(Checkpoint("answer", checks.answer_has("yes"))))]
Suite("s", run, cases, cassettes="cassettes").run(1, mode="extend", out="out.jsonl")
"""


@pytest.mark.parametrize(
    ("name", "old", "new", "named"),
    [
        ("agent.py", "yes", "no", "answer"),
        ("script.py", "and answer()", "and 'no'", "run"),
        ("prompt.txt", ".", "!", "prompt.txt"),
        ("out.jsonl", '"suite":', '"suite": ', None),
    ],
)
def test_resuming_after_an_uncommitted_edit_is_refused(
    tmp_path, monkeypatch, name, old, new, named
):
    def start():
        return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True).stderr

    def edit(name, old, new):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))

    monkeypatch.chdir(tmp_path)
    for file, text in {"agent.py": AGENT, "script.py": SCRIPT, "prompt.txt": "."}.items():
        (tmp_path / file).write_text(text)
    git("init", "-q")
    git("add", "agent.py", "script.py", "prompt.txt")
    git("commit", "-q", "-m", "One")
    assert start() == ""
    edit("script.py", "run(1,", "run(5, resume=True,")
    edit(name, old, new)
    if named:
        assert re.search(f"the agent was edited .*{named}", start())
    else:
        assert (start(), len(Results.load("out.jsonl").trials)) == ("", 5)
