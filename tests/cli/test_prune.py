"""`sandbox run --prune` deletes only what it can show that this suite no longer needs."""

import itertools
import sys
from pathlib import Path

import pytest

from sandbox import Sandbox
from tests.cli.command import refusal, sandbox, write

SUITE = """
from sandbox.scoring import Chain, Checkpoint
from sandbox.suite import Case, Suite
from tests.cli.model import ask

def run(case, box):
    '''Scripted. Each trial makes one call of its own.'''
    look = box.wrap({{"look": lambda word: word}}, writes=[])["look"]
    return look(case.input) + look((ask if {http} else str)(f"trial {{box.trial}}"))

chain = Chain(Checkpoint("good", lambda run: "bad" not in run.answer))
tags = {{"held": "holdout"}}
cases = [Case(id, word, chain, tags=tags.get(id, ())) for id, word in {words}.items()]
suite = Suite({name!r}, run, cases, cassettes="cassettes", mode="extend", http={http})
"""


@pytest.fixture(autouse=True)
def _edits_are_seen(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def define(file, words, name="s", http=False):
    sys.modules.pop(Path(file).stem, None)
    return write(file, SUITE.format(words=words, name=name, http=http))


def files():
    return {path.name: path.read_bytes() for path in Path("cassettes").iterdir()}


def test_a_whole_passing_run_prunes_what_no_trial_used_and_the_cases_that_are_gone():
    define("a.py", {"a": "stale", "gone": "x", "held": "out"})
    sandbox("run", "a.py", "--trials", 2, "--case", "a", "--case", "gone", "--case", "held")
    define("a.py", {"a": "fresh", "held": "out"})
    pruned = sandbox("run", "a.py", "--trials", 2, "--prune", "--workers", 2).stderr
    assert pruned == "Pruned 1 call, 0 requests and 1 cassette.\n"
    assert sorted(files()) == ["a.jsonl", "held.jsonl"]
    sandbox("run", "a.py", "--trials", 2, "--mode", "replay")


def test_no_other_run_prunes():
    define("a.py", {"a": "bad"})
    assert "Nothing was pruned" in sandbox("run", "a.py", "--prune", status=1).stderr
    assert "whole run" in refusal("run", "a.py", "--prune", "--case", "a")
    assert "is live" in refusal("run", "a.py", "--prune", "--mode", "live")
    define("b.py", {"b": "x"})
    write("both.py", "from a import suite\nfrom b import suite as other")
    assert "shares cassettes" in refusal("run", "both.py", "--prune")


@pytest.mark.parametrize(
    ("name", "case", "first", "mode"),
    list(itertools.product(["s", "other"], ["a", "b"], ["a.py", "b.py"], ["replay", "refresh"])),
)
def test_what_another_suite_recorded_in_the_folder_stays(name, case, first, mode):
    define("a.py", {"a": "ours"})
    define("b.py", {case: "theirs"}, name)
    for file in sorted(["a.py", "b.py"], key=lambda file: file != first):
        sandbox("run", file)
    said = sandbox("run", "a.py", "--prune", "--mode", mode).stderr
    sandbox("run", "b.py", "--mode", "replay")
    assert f"Left alone {case}.jsonl: the suite {name} in b.py recorded there." in said


def test_cassettes_that_no_suite_made_stay_and_so_do_damaged_ones():
    with Sandbox("cassettes/by-hand.jsonl", mode="record") as box:
        box.wrap({"look": lambda word: word})["look"]("x")
    write("cassettes/torn.jsonl", Path("cassettes/by-hand.jsonl").read_text() + "<<<<<<< ours\n")
    sandbox("run", define("a.py", {"a": "x"}))
    before = files()
    said = sandbox("run", "a.py", "--prune").stderr
    assert files() == before
    assert "Left alone by-hand.jsonl: nothing shows" in said
    assert "merge conflict" in said


@pytest.mark.parametrize(
    ("http", "mode", "fewer"), list(itertools.product([True, False], ["record", "extend"], [1, 4]))
)
def test_the_samples_of_trials_that_this_run_did_not_make_stay(model, http, mode, fewer):
    sandbox("run", define("a.py", {"a": "x"}, http=http), "--trials", 5, "--mode", mode)
    before = files()
    said = sandbox("run", "a.py", "--prune", "--trials", fewer).stderr
    assert files() == before
    assert "Pass --trials 5" in said


def test_the_http_file_tells_of_more_trials_where_the_cassette_does_not(model):
    sandbox("run", define("a.py", {"a": "x"}, http=True), "--trials", 3)
    sandbox("run", "a.py", "--mode", "record", "--http", "replay")
    before = files()
    sandbox("run", "a.py", "--prune")
    assert files() == before


CHILD = """
import sandbox
with sandbox.Sandbox("cassettes/a.jsonl", mode="replay") as box:
    box.wrap({"look": lambda word: word}, writes=[])["look"]("the child's")
"""


@pytest.mark.parametrize("workers", [[], ["--processes"]])
def test_a_cassette_that_a_child_process_opens_stays_whole(workers):
    sandbox("run", define("a.py", {"a": "the child's", "b": "stale"}))
    spawn = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHILD!r}], check=True)"
    source = define("a.py", {"a": "ours", "b": "fresh"})
    source.write_text(source.read_text().replace("    look =", f"    {spawn}\n    look ="))
    said = sandbox("run", "a.py", "--prune", *workers).stderr
    assert "Pruned 1 call" in said
    assert "Left alone a.jsonl: a child process opened it." in said
    assert b"the child's" in files()["a.jsonl"]
