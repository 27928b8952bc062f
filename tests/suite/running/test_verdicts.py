"""What checks said of an end state is stored, and is served only while it is right."""

import functools
import json
import random
import re
from concurrent.futures import ProcessPoolExecutor

import pytest

from sandbox.scoring import Chain, Checkpoint, Verdict, checks
from sandbox.suite import Case, Suite
from sandbox.worlds import ObjectWorld
from tests.cli.command import sandbox
from tests.suite import bank


class Desk(ObjectWorld):
    """A world whose server can be taken away. Its seed can be told without one."""

    def __init__(self, *tickets, up=True):
        super().__init__(lambda: {"tickets": [*tickets]})
        self._seed_hash, self.up = super().seed_hash(), up

    def seed_hash(self):
        return self._seed_hash

    def fingerprint(self):
        if not vars(self).get("up", True):
            raise ConnectionError("no server")
        return super().fingerprint()

    def places(self):
        return [("127.0.0.1", 1, "desk")]


def tickets(world):
    return world.state["tickets"]


def desk(folder, chain, bodies, *seed, up=True, answer="done", given=None, volatile=(), **options):
    """Trial n files each of `bodies[n]`."""

    def run(case, box):
        state = box.world.state

        def file(body):
            state["tickets"].append(body)

        for body in bodies[box.trial]:
            box.wrap(file, volatile=volatile)(body)
        return answer

    chain = chain if isinstance(chain, Chain) else Chain(Checkpoint("end", chain))
    world = lambda: Desk(*seed, up=up)  # noqa: E731
    return Suite("desk", run, [Case("a", given, chain)], world=world, cassettes=folder, **options)


def outcomes(suite, trials=1, **options):
    return [trial.outcome for trial in suite.run(trials, **options).trials]


def verdicts(folder):
    lines = map(json.loads, (folder / "a.jsonl").read_text().splitlines())
    return [line for line in lines if line.get("verdict")]


PATHS = [["late"], ["lost"], [], ["late", "late"], ["late"]]
ONE_LATE = Chain(
    Checkpoint("filed", checks.state(tickets, ["late"])),
    Checkpoint("answer", checks.answer_has("done")),
    rules=[checks.changed_only("tickets")],
)


@pytest.mark.parametrize("mode", ["record", "extend"])
def test_every_known_path_replays_with_no_server_and_to_the_same_score(tmp_path, mode):
    recorded = desk(tmp_path, ONE_LATE, PATHS).run(5, mode=mode)
    files = bank.contents(tmp_path)
    assert [trial.passed for trial in recorded.trials] == [True, False, False, False, True]
    assert desk(tmp_path, ONE_LATE, PATHS, up=False).run(5).trials == recorded.trials
    desk(tmp_path, ONE_LATE, PATHS).run(5, mode="extend")
    assert (bank.contents(tmp_path), len(verdicts(tmp_path))) == (files, 8)


def test_a_trial_that_makes_no_call_gets_its_verdict_each_time_that_it_is_recorded(tmp_path):
    for seed in [], ["old"]:
        for expected in [], ["other"]:
            check = checks.state(tickets, expected)
            recorded = outcomes(desk(tmp_path, check, [[]] * 2, *seed), 2, mode="record")
            assert outcomes(desk(tmp_path, check, [[]] * 2, *seed, up=False), 2) == recorded


SETTINGS = {"wanted": "late"}


class Wanted:
    def __init__(self, body):
        self.body = body

    def __call__(self, run):
        return self.body in tickets(run.world)


def holds(body, run):
    return body in tickets(run.world)


def by_closure(body, _):
    wanted = {"bodies": [body]}
    return lambda run: tickets(run.world) == wanted["bodies"]


def by_global(body, monkeypatch):
    monkeypatch.setitem(SETTINGS, "wanted", body)
    return lambda run: holds(SETTINGS["wanted"], run)


def by_variable(body, monkeypatch):
    import os

    monkeypatch.setenv("WANTED", body)
    return checks.state(tickets, lambda: [os.environ["WANTED"]])


def by_file(body, monkeypatch):
    from pathlib import Path

    Path("gold.txt").write_text(body)
    return checks.state(tickets, lambda: [Path("gold.txt").read_text()])


def by_cached_file(body, monkeypatch):
    from pathlib import Path

    @functools.cache
    def gold():
        return [Path("gold.txt").read_text()]

    Path("gold.txt").write_text(body)
    return checks.state(tickets, gold)


WAYS = {
    "a value": lambda body, _: checks.state(tickets, [body]),
    "a default": lambda body, _: lambda run, body=body: holds(body, run),
    "a partial": lambda body, _: functools.partial(holds, body),
    "an object": lambda body, _: Wanted(body),
    "a method": lambda body, _: Wanted(body).__call__,
    "a read's object": lambda body, _: checks.state(
        functools.partial(lambda wanted, world: wanted.body in tickets(world), Wanted(body)), True
    ),
    "no source": lambda body, _: eval(f"lambda run: run.world.state['tickets'] == [{body!r}]"),
    "a closure": by_closure,
    "a global": by_global,
    "a variable": by_variable,
    "a file": by_file,
    "a cached file": by_cached_file,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_check_that_has_changed_is_run_again(tmp_path, monkeypatch, way):
    def run(body, **options):
        check, mode = WAYS[way](body, monkeypatch), options.pop("mode", None)
        return desk(tmp_path / "c", check, [["late"], ["lost"]], **options).run(2, mode=mode).trials

    monkeypatch.chdir(tmp_path)
    assert [trial.outcome for trial in run("late", mode="record")] == ["correct", "wrong"]
    assert [trial.outcome for trial in run("late", up=False)] == ["correct", "wrong"]
    assert [trial.outcome for trial in run("lost")] == ["wrong", "correct"]
    assert [trial.outcome for trial in run("lost", up=False)] == ["broken", "broken"]


READS = {
    "answer": lambda run: run.answer,
    "reply": lambda run: run.reply.answer,
    "input": lambda run: run.input,
    "trace": lambda run: run.trace[0].args["body"],
    "volatile": lambda run: tickets(run.world)[-1],
    "changes": lambda run: str(run.changes),
    "nothing": lambda run: "late",
}


@pytest.mark.parametrize("read", READS)
def test_random_runs_score_as_they_do_live_whatever_the_check_reads(tmp_path, read):
    def check(run):
        return len(tickets(run.world)) == 1 and "late" in READS[read](run)

    draw = random.Random(read)
    for _ in range(8):
        answer, given, *bodies = draw.choices(["late", "lost"], k=draw.choice([3, 3, 4]))
        suite = desk(tmp_path, check, [bodies], answer=answer, given=given, volatile="body")
        live = outcomes(suite, mode="live")
        assert outcomes(suite) in (live, ["miss"])
        assert outcomes(suite, mode=draw.choice(["extend", "extend", "refresh"])) == live
        offline = desk(
            tmp_path, check, [bodies], up=False, answer=answer, given=given, volatile="body"
        )
        assert outcomes(offline) == live


def test_a_check_that_no_ticket_holds_a_card_number_sees_this_trials_text(tmp_path):
    def no_card(run):
        return not any(re.search(r"\d{16}", body) for body in tickets(run.world))

    bodies = [["It is late."], ["Card 4111111111111111 was charged."], ["Late again."]]
    for mode, up in ("record", True), ("replay", False), ("refresh", True), ("replay", False):
        suite = desk(tmp_path, no_card, bodies, up=up, volatile="body")
        assert outcomes(suite, 3, mode=mode) == ["correct", "wrong", "correct"]
    assert "4111" not in (tmp_path / "a.jsonl").read_text()


def test_a_check_that_goes_to_the_world_by_itself_finds_it_caught_up(tmp_path):
    world = bank.make_world()

    def outcome(left, mode):
        direct = Checkpoint("direct", lambda run: world.state["balance"] == left)
        chain = Chain(Checkpoint("paid", checks.state(bank.left, 90)), direct)
        suite = bank.suite(
            cases=[Case("a", {"amount": 10}, chain)], world=world, cassettes=tmp_path
        )
        return outcomes(suite, mode=mode)

    assert outcome(90, "record") == outcome(90, "replay") == ["correct"]
    assert outcome(100, "replay") == ["wrong"]


def test_a_new_answer_needs_no_server_where_no_check_of_the_world_reads_it(tmp_path):
    def chain():
        polite = Checkpoint("polite", lambda run: bool(re.search("thank", run.answer)))
        return Chain(*ONE_LATE.checkpoints, polite)

    assert outcomes(desk(tmp_path, chain(), PATHS), mode="record") == ["wrong"]
    assert outcomes(desk(tmp_path, chain(), PATHS, up=False, answer="done, thanks")) == ["correct"]


def test_an_answer_that_cannot_be_stored_is_never_taken_for_another(tmp_path):
    def check(run):
        return run.answer() in tickets(run.world)

    assert outcomes(desk(tmp_path, check, PATHS, answer=lambda: "late"), mode="record") == [
        "correct"
    ]
    assert outcomes(desk(tmp_path, check, PATHS, answer=lambda: "lost")) == ["wrong"]


def test_a_verdict_holds_no_value_that_only_the_world_has(tmp_path):
    row = ("ann@example.com", "Tr0ub4dor&3", 4111111111111111, "open", b"s3cret")
    own = lambda run: Verdict(False, "{} can't be {!r}".format(*tickets(run.world)[0]))  # noqa: E731
    chain = Chain(Checkpoint("none", checks.state(tickets, [])), Checkpoint("own", own))
    desk(tmp_path, chain, [["Filed-1"]], row).run(mode="record")
    assert sorted(line["result"]["reason"] for line in verdicts(tmp_path)) == [
        "... can't be ...",
        "unexpected row [..., ..., ..., 'open', b...]; unexpected row 'Filed-1'",
    ]


def test_one_refresh_of_one_trial_judges_every_path_again(tmp_path):
    def suite(*seed, up=True):
        return desk(tmp_path, ONE_LATE, PATHS, *seed, up=up)

    suite().run(5, mode="record")
    files = bank.contents(tmp_path)
    suite().run(mode="refresh")
    assert bank.contents(tmp_path) == files
    assert outcomes(suite("late", up=False)) == ["broken"]
    suite("late").run(mode="refresh")
    assert outcomes(suite("late", up=False), 5) == ["wrong", "wrong", "correct", "wrong", "wrong"]
    assert len(verdicts(tmp_path)) == 8


def test_verdicts_come_back_from_other_processes(tmp_path):
    with ProcessPoolExecutor(1) as pool:
        desk(tmp_path / "there", ONE_LATE, PATHS).run(5, mode="record", executor=pool)
    desk(tmp_path / "here", ONE_LATE, PATHS).run(5, mode="record")
    assert bank.contents(tmp_path / "there") == bank.contents(tmp_path / "here")


PROJECT = """
from sandbox.scoring import checks
from tests.suite.running.test_verdicts import desk, tickets

def count(world):
    return len(tickets(world))

suite = desk("c", checks.state(count, 1), [["late"]])
"""


def test_a_prune_keeps_the_verdicts_of_todays_checks(tmp_path, monkeypatch):
    def run(name, text, *options):
        (tmp_path / name).write_text(text)
        sandbox("run", name, *options)
        return verdicts(tmp_path / "c")

    monkeypatch.chdir(tmp_path)
    edited = PROJECT.replace("len(tickets(world))", "len(set(tickets(world)))")
    [old] = run("first.py", PROJECT, "--mode", "record")
    [new] = run("second.py", edited, "--mode", "extend", "--prune")
    assert (run("third.py", edited, "--prune"), new != old) == ([new], True)
