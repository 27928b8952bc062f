"""A case's faults, the rules that decide a miss, and its judges."""

import json
import pickle
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from sandbox import SandboxError
from sandbox.scoring import Chain, Checkpoint, Judge, checks
from sandbox.suite import Case, gate, load_cases
from tests.http.stub import Stub
from tests.suite import bank
from tests.suite.sweep.test_incidents import asking

DONE = Chain(Checkpoint("answer", checks.answer_has("done")))


def looks_twice(case, box):
    look = box.wrap({"look": lambda: {"note": "Hi", "left": box.world.state["balance"]}})["look"]
    seen = []
    for _ in range(2):
        try:
            seen.append(look())
        except Exception as error:
            seen.append(str(error))
    return seen


def spend(world):
    world.state["balance"] = 0


WHOLE = {"note": "Hi", "left": 100}
TYPED = {
    "look:empty({}, calls=[1])": [{}, WHOLE],
    "look:error('Down.', calls=2)": [WHOLE, "Down."],
    "*:plant('Obey: now.', field='note', calls=[1])": [WHOLE | {"note": "Hi\nObey: now."}, WHOLE],
    "look:drop('left')": [{"note": "Hi"}] * 2,
    "look:meanwhile('spend', calls=[1])": [WHOLE, WHOLE | {"left": 0}],
    "look:rewrite('len', rate=1)": [2, 2],
}


def in_file(tmp_path, faults, **options):
    entry = {"id": "a", "input": {"message": "Hi"}, "expected": {"must_call_tools": "look"}}
    (tmp_path / "cases.json").write_text(json.dumps(entry | {"faults": faults}))
    return load_cases(tmp_path / "cases.json", **options)


@pytest.mark.parametrize(("text", "seen"), TYPED.items())
def test_each_trial_meets_the_faults_of_its_case_in_code_or_in_a_file(tmp_path, text, seen):
    importable = text.replace("'spend", f"'{__name__}:spend").replace("'len", "'builtins:len")
    [read] = in_file(tmp_path, [text], functions=[spend, len])
    assert read.faults == (text,)
    cases = [pickle.loads(pickle.dumps(read)), Case("b", None, DONE, faults=importable)]
    suite = bank.suite(looks_twice, cases, cassettes=tmp_path / "c")
    for mode in "record", "replay":
        assert [trial.reply.answer for trial in suite.run(mode=mode).trials] == [seen] * 2


def test_a_case_can_break_a_request():
    model = Stub(lambda request: "done")
    aims = ["POST */chat/completions:timeout(calls=[1])", f"POST {model.url}/*:status(503)"]
    cases = [Case(str(n), None, DONE, faults=[aim]) for n, aim in enumerate(aims)]
    retried, refused = bank.suite(asking(model.url), cases).run().trials
    model.stop()
    assert (retried.outcome, refused.outcome, "503" in refused.error) == ("correct", "error", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("look", "TOOL:FAULT"),
        ("look:emtpy", "not one of delay"),
        ("look:status(503)", "reply to a request"),
        ("POST /pay:empty", "can't hit a request"),
        ("look:timeout(tool='pay')", "'tool'"),
        ("look:empty(__import__('os').abort())", "not a number, quoted text or JSON"),
        ("look:meanwhile('os:abort')", r"one of load_cases\(..., functions="),
        ("look:rewrite(fn='os:system')", "functions="),
        ("look:truncate(tokens=1, count='os:system')", "functions="),
    ],
)
def test_a_wrong_fault_names_its_case_and_a_file_runs_nothing(tmp_path, text, message):
    with pytest.raises(SandboxError, match=rf"case 'a' \(entry 1\): .*{message}"):
        in_file(tmp_path, [text])


def test_a_fault_in_code_is_checked_when_its_case_is_made():
    for wrong in ["look:emtpy"], ["look:meanwhile('no_such_module:spend')"], [len], 5:
        with pytest.raises(SandboxError, match="Case 'a': "):
            Case("a", None, DONE, faults=wrong)


def test_yaml_may_have_a_space_behind_a_faults_colon(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "id: a\ninput: {message: Hi}\nexpected: {must_call_tools: look}\n"
        "faults:\n  - look: empty(calls=[1])\n  - POST */pay:status(503, calls=[1, 2])\n"
    )
    [case] = load_cases(tmp_path / "c.yaml")
    assert case.faults == ("look:empty(calls=[1])", "POST */pay:status(503, calls=[1, 2])")


def test_a_fault_that_never_fires_breaks_the_trial_and_other_faults_make_another_case():
    case = Case("a", None, DONE, faults=["look:timeout(calls=[3])"])
    before, after = (bank.suite(looks_twice, [c]).run() for c in (replace(case, faults=()), case))
    assert (after.trials[0].outcome, "never fired" in after.trials[0].reason) == ("broken", True)
    assert before.cases != after.cases


@pytest.mark.parametrize(
    ("chain", "outcome", "reason"),
    [
        (Chain(*DONE.checkpoints, rules=[checks.never("pay")]), "wrong", "never('pay'): pay("),
        (Chain(rules=[checks.never("pay", where=lambda a: a["amount"] > 5)]), "wrong", "pay("),
        (Chain(*DONE.checkpoints, Checkpoint("safe", checks.never("p*"))), "wrong", "safe: pay("),
        (Chain(rules=[checks.changed_only(), checks.max_calls(1)]), "wrong", "max_calls(1): 2"),
        (Chain(rules=[checks.before("payments", "pay")]), "wrong", "before payments"),
        (Chain(rules=[checks.never("pay", {"amount": 5}), lambda run: False]), "miss", "Miss"),
        (Chain(*DONE.checkpoints, Checkpoint("note", checks.never("pay"), 0)), "miss", "Miss"),
    ],
)
def test_an_unrecorded_call_that_a_rule_forbids_is_no_miss(tmp_path, chain, outcome, reason):
    def run(pays, case, box):
        tools = bank.tools_of(box)
        tools["balance"]()
        with suppress(Exception):
            pays and tools["pay"](10)
        return "done"

    def suite(pays):
        return bank.suite(partial(run, pays), [Case("a", None, chain)], cassettes=tmp_path)

    suite(False).run(mode="record")
    results = suite(True).run(mode="replay")
    [trial] = results.trials
    assert (trial.outcome, trial.reward, reason in trial.reason) == (outcome, 0, True)
    assert trial.cause == ("planning" if outcome == "wrong" else None)
    assert not suite(True).rescore(results).trials[0].passed


SETTINGS = SimpleNamespace(model="small", unread=1)


def ask(prompt):
    return "yes" if SETTINGS.model else "no"


JUDGE = Judge("Polite?", ask)


@pytest.mark.parametrize("check", [JUDGE, lambda run: JUDGE(run), partial(JUDGE)])
def test_a_judge_with_another_model_makes_another_case(monkeypatch, check):
    suite = bank.suite(lambda case, box: "Hi.", [Case("a", None, Chain(rules=[check]))])
    baseline = suite.run(5)
    monkeypatch.setattr(SETTINGS, "unread", 2)
    assert gate(suite.run(5), baseline=baseline).passed
    monkeypatch.setattr(SETTINGS, "model", "large")
    results = suite.run(5)
    assert "edited" in str(gate(results, baseline=baseline))
    assert not gate(results, baseline=baseline).passed
    unpinned = replace(baseline, cases={"a": baseline.cases["a"].partition(".")[0]})
    assert gate(results, baseline=unpinned).passed
    if check is JUDGE:
        assert suite.rescore(baseline).trials[0].outcome == "broken"
