import copy
import datetime as dt
import itertools
import os
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sandbox import SandboxError
from sandbox.scoring import Chain, Checkpoint
from sandbox.suite import Case, Suite
from sandbox.worlds import ObjectWorld
from tests.suite import bank

ANYTHING = Chain(Checkpoint("answer", lambda run: True))


def asking(folder, questions, ran, **wrap):
    """Trial n asks each of `questions[n]`, and crashes at a `None`."""

    def look(word):
        ran.append(word)
        return word

    def run(case, box):
        tool = box.wrap(look, **wrap)
        return [tool(word.strip()) for word in questions[box.trial]]

    return Suite("words", run, [Case("words", None, ANYTHING)], cassettes=folder)


def test_record_replaces_a_cassette_once_and_then_extends_it(tmp_path):
    asking(tmp_path, [["stale"]], [], writes=[]).run(mode="record")
    ran = []
    suite = asking(tmp_path, [["a"], ["a", "b"], ["c", "b"]], ran, writes=[])
    suite.run(3, mode="record")
    assert suite.run(3).pass_rate == 1
    assert ran == ["a", "b", "c"]
    assert "stale" not in (tmp_path / "words.jsonl").read_text()


def test_every_recorded_trial_replays_to_the_same_outcome(tmp_path):
    suite = bank.suite(bank.erratic, cassettes=tmp_path)
    recorded, files = suite.run(6, mode="record"), bank.contents(tmp_path)
    replayed = suite.run(6)
    assert {trial.outcome for trial in recorded.trials} == {
        "correct",
        "wrong",
        "abstained",
        "error",
    }
    assert [(t.outcome, t.reply, t.score) for t in replayed.trials] == [
        (t.outcome, t.reply, t.score) for t in recorded.trials
    ]
    assert bank.contents(tmp_path) == files


def test_an_agent_that_always_crashes_leaves_the_old_cassette_intact(tmp_path):
    asking(tmp_path, [["good"]], [], writes=[]).run(mode="record")
    before = bank.contents(tmp_path)
    asking(tmp_path, [["a", None], [None]], [], writes=[]).run(2, mode="record")
    assert bank.contents(tmp_path) == before


def test_the_calls_of_a_crashed_trial_are_kept_once_another_answers(tmp_path):
    asking(tmp_path, [["stale"]], [], writes=[]).run(mode="record")
    suite = asking(tmp_path, [["a", None], ["b"]], [], writes=[])
    suite.run(2, mode="record")
    assert [trial.outcome for trial in suite.run(2).trials] == ["error", "correct"]
    assert "stale" not in (tmp_path / "words.jsonl").read_text()


def test_several_trials_with_unknown_effects_stop_after_the_first(tmp_path):
    ran = []
    with pytest.raises(SandboxError, match=r"effects of look are unknown.*writes="):
        asking(tmp_path, [["a"], ["b"]], ran).run(2, mode="record")
    assert asking(tmp_path, [["a"]], ran).run().pass_rate == 1
    assert ran == ["a"]


@pytest.mark.parametrize("mode", ["replay", "record", "extend"])
def test_a_damaged_cassette_breaks_its_case_and_is_never_overwritten(tmp_path, mode):
    (tmp_path / "pay-20.jsonl").write_text("<<<<<<< ours\n")
    trials = bank.suite(cassettes=tmp_path).run(2, mode=mode).by("outcome")["broken"].trials
    assert [trial.case for trial in trials] == ["pay-20"] * 2
    assert f"{tmp_path / 'pay-20.jsonl'}, line 1: a merge conflict" in trials[0].reason
    assert (tmp_path / "pay-20.jsonl").read_text() == "<<<<<<< ours\n"


def test_any_id_gets_a_portable_file_of_its_own(tmp_path):
    ids = ["a/b", "a:b", "../a b", "NUL", "é", "x" * 300, "x" * 301, "Plain_1"]
    cases = [Case(id, None, ANYTHING) for id in ids]
    Suite("ids", lambda case, box: "", cases, cassettes=tmp_path).run(mode="record")
    names = [path.stem for path in tmp_path.iterdir()]
    assert len(names) == len(ids)
    assert all(n.isascii() and n.replace("-", "_").isidentifier() and len(n) < 80 for n in names)
    assert "Plain_1" in names
    assert "NUL" not in names


@pytest.fixture
def model():
    """The address of a stand-in for a model, which never gives the same answer twice."""
    numbers = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"answer %d" % next(numbers))

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def ask_the_model(case, box):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(case.input, timeout=10) as response:
        return response.read().decode()


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_each_trial_keeps_the_answers_of_its_own_model(tmp_path, model, pool):
    def answers(trials, **options):
        results = suite.run(trials, executor=executor, **options)
        return [trial.reply and trial.reply.answer for trial in results.trials]

    cases = [Case(id, model, ANYTHING) for id in "ab"]
    suite = Suite("model", ask_the_model, cases, cassettes=tmp_path, http=True)
    with pool(2) as executor:
        recorded = answers(3, mode="record")
        assert sorted(recorded) == [f"answer {n}" for n in range(6)]
        assert answers(3) == recorded
        first, second = answers(1, mode="record")
        assert answers(2) == [first, None, second, None]


@pytest.mark.parametrize("threads", [False, True])
def test_the_calls_of_an_interrupted_trial_are_not_made_again(tmp_path, threads):
    sent, interrupts = [], [KeyboardInterrupt]

    def run(case, box):
        box.wrap({"email": lambda: sent.append(1)}, external=["email"])["email"]()
        if interrupts:
            raise interrupts.pop()

    suite = Suite("s", run, [Case("a", None, ANYTHING)], cassettes=tmp_path / "cassettes")
    with ThreadPoolExecutor(2) as pool:
        options = {"mode": "extend", "out": tmp_path / "out", "executor": pool if threads else None}
        with pytest.raises(KeyboardInterrupt):
            suite.run(**options)
        assert (suite.run(**options, resume=True).pass_rate, sent) == (1, [1])


def test_the_worlds_factory_sees_a_clock_that_the_cassette_gave(tmp_path):
    def make_world():
        year = dt.datetime.now(dt.UTC).year
        return ObjectWorld(lambda: {"year": year})

    def suite(**options):
        cases, run = (
            [Case("a", None, ANYTHING)],
            lambda case, box: box.wrap(box.world.state.get)("year"),
        )
        return Suite("s", run, cases, cassettes=tmp_path, world=make_world, **options)

    suite(now="2001-06-01").run(mode="record")
    for mode in "extend", "record":
        assert suite().run(mode=mode).trials[0].reply.answer == 2001


@pytest.mark.parametrize("mode", ["record", "extend"])
def test_a_cassette_that_is_a_link_stays_one_and_keeps_its_mode(tmp_path, mode):
    asking(tmp_path / "real", [["a"]], [], writes=[]).run(mode="record")
    real, link = tmp_path / "real" / "words.jsonl", tmp_path / "words.jsonl"
    real.chmod(0o600)
    link.symlink_to(real)
    asking(tmp_path, [["new"]], [], writes=[]).run(mode=mode)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert "new" in real.read_text()


def test_a_path_that_cannot_be_written_is_found_before_any_call(tmp_path):
    ran, blocked = [], tmp_path / "file" / "folder"
    blocked.parent.touch()
    with pytest.raises(SandboxError, match=r"Can't write .*words.jsonl"):
        asking(blocked, [["a"]], ran, writes=[]).run(mode="record")
    for start in Suite.run, Suite.sweep:
        with pytest.raises(SandboxError, match=r"Can't write .*folder"):
            start(asking(tmp_path, [["a"]], ran, writes=[]), mode="extend", out=blocked)
    assert ran == []


def test_recording_a_trial_that_makes_no_call_keeps_the_cassette(tmp_path):
    asking(tmp_path, [["good"]], [], writes=[]).run(mode="record")
    before = bank.contents(tmp_path)
    asking(tmp_path, [[], []], [], writes=[]).run(2, mode="record")
    assert bank.contents(tmp_path) == before


CAPPED = """
import resource, sys
from tests.suite import bank

resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20,) * 2)
suite = bank.suite(cases=[bank.payment(10)], cassettes=sys.argv[1])
for mode in "replay", "record", "extend":
    print(suite.run(mode=mode).trials[0].reason)
print(suite.sweep(tries=1).skipped)
"""


def test_a_line_of_a_gigabyte_is_refused_in_600_megabytes(tmp_path, request):
    bank.suite(cases=[bank.payment(10)], cassettes=tmp_path).run(mode="record")
    os.truncate(tmp_path / "pay-10.jsonl", 2**30)
    command = [sys.executable, "-c", CAPPED, tmp_path]
    printed = subprocess.check_output(command, cwd=request.config.rootpath, text=True, timeout=120)
    assert printed.count("the limit of") == 4


def test_replayed_trials_that_check_the_end_state_repeat_no_outside_effect(tmp_path):
    charges = tmp_path / "charges"

    def run(case, box):
        state = box.world.state

        def pay():
            state["balance"] -= 10
            with charges.open("a") as file:
                file.write("x")

        box.wrap(pay)()
        return "90"

    suite = bank.suite(run, [bank.payment(10)], cassettes=tmp_path / "cassettes")
    assert suite.run(mode="record").pass_rate == 1
    assert suite.run(5).pass_rate == 1
    edited = replace(bank.payment(10), chain=bank.payment(9).chain)
    trials = bank.suite(run, [edited], cassettes=tmp_path / "cassettes").run(5).trials
    assert (charges.read_text(), {trial.outcome for trial in trials}) == ("x", {"broken"})
    assert "can't be caught up" in trials[0].reason


def test_one_refresh_keeps_every_trials_path_when_the_seed_changes(tmp_path):
    def suite(**more):
        state = {"balance": 100, "payments": []} | more
        world = lambda: ObjectWorld(lambda: copy.deepcopy(state))  # noqa: E731
        return bank.suite(bank.erratic, cassettes=tmp_path, world=world)

    recorded = suite().run(6, mode="record")
    assert suite(note="new").run().trials[0].outcome == "broken"
    suite(note="new").run(2, mode="refresh")
    files = bank.contents(tmp_path)
    assert [t.outcome for t in suite(note="new").run(6).trials] == [
        t.outcome for t in recorded.trials
    ]
    suite(note="new").run(2, mode="refresh")
    assert bank.contents(tmp_path) == files
