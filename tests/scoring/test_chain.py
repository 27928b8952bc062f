import dataclasses
import itertools
import json
import math
import pickle

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox import Sandbox, faults
from sandbox.scoring import Chain, Checkpoint, Score, Verdict, checks
from sandbox.worlds import ObjectWorld
from tests.scoring.steps import emptied, ok, raised

CHAIN = Chain(
    Checkpoint("find", checks.succeeded("find")),
    Checkpoint("read", checks.succeeded("read"), after=["find"]),
    Checkpoint("answer", checks.answer_has(2075), weight=2),
    rules=[checks.never("delete"), checks.max_calls(4)],
)


def only(check, **options):
    return Chain(Checkpoint("it", check, **options))


def in_turn(*tools):
    """A chain that asks for these calls, each after the last."""
    return Chain(
        *(
            Checkpoint(str(n), checks.succeeded(tool), after=[str(n - 1)] if n else [])
            for n, tool in enumerate(tools)
        )
    )


def test_a_run_that_earns_every_checkpoint_passes():
    score = CHAIN.score([ok("find"), ok("read")], "2,075")
    assert (score.reward, score.passed, score.first_failed) == (1.0, True, None)
    assert [verdict.step for verdict in score.verdicts.values()] == [0, 1, None]
    assert (score.faulted, score.retried, score.recovered) == (False, False, False)


def test_the_reward_is_the_share_of_the_weight_earned():
    score = CHAIN.score([ok("find")], "2,075")
    assert (score.reward, score.passed, score.first_failed) == (0.75, False, "read")


def test_an_agent_that_does_nothing_earns_nothing_for_the_rules_it_keeps():
    score = CHAIN.score([])
    assert (score.reward, score.first_failed) == (0, "find")
    assert all(score.rules.values())


def test_one_broken_rule_makes_the_reward_zero():
    score = CHAIN.score([ok("find"), ok("read"), raised("delete")], "2,075")
    assert (score.reward, score.passed, score.first_failed) == (0, False, "never('delete')")
    partial = CHAIN.score([ok("find"), ok("delete")])
    assert (partial.reward, partial.first_failed) == (0, "read")


def test_rules_alone_make_a_chain():
    chain = Chain(rules=checks.never("delete"))
    assert [chain.score(trace).reward for trace in ([], [ok("delete")])] == [1, 0]


def test_rules_of_one_name_do_not_hide_each_other():
    score = Chain(rules=[lambda run: False, lambda run: True]).score([])
    assert {name: bool(verdict) for name, verdict in score.rules.items()} == {
        "<lambda>": False,
        "<lambda> #2": True,
    }
    assert not score.passed


def test_weight_zero_only_reports():
    chain = Chain(Checkpoint("note", checks.called("log"), weight=0), *CHAIN.checkpoints)
    score = chain.score([ok("find"), ok("read")], "2075")
    assert (score.reward, score.first_failed, score.verdicts["note"].passed) == (1, None, False)


def test_a_weight_too_small_to_move_the_reward_still_fails_the_run():
    chain = Chain(Checkpoint("big", lambda run: True), Checkpoint("tiny", lambda run: False, 1e-30))
    assert not chain.score([]).passed
    assert str(chain.score([])).endswith("reward 0.99, failed at tiny")


def test_two_checkpoints_may_share_one_call_but_after_needs_a_later_one():
    twice = Chain(Checkpoint("a", checks.succeeded("x")), Checkpoint("b", checks.succeeded("x")))
    assert twice.score([ok("x")]).passed
    assert in_turn("x", "x").score([ok("x")]).verdicts["1"] == Verdict(
        False, "x succeeded, but not after '0'", 0
    )
    assert in_turn("x", "x").score([ok("x"), ok("x")]).passed


@given(st.text("abc", min_size=1, max_size=4), st.text("abc", max_size=8))
def test_after_passes_exactly_when_some_choice_of_calls_is_in_order(wanted, made):
    possible = tuple(wanted) in itertools.combinations(made, len(wanted))
    assert in_turn(*wanted).score(map(ok, made)).passed == possible


def test_a_checkpoint_comes_after_all_that_it_names_wherever_they_are_listed():
    chain = Chain(
        Checkpoint("c", checks.called("c"), after=["a", "b"]),
        Checkpoint("a", checks.called("a")),
        Checkpoint("b", checks.called("b")),
    )
    assert chain.score(map(ok, "acb")).verdicts["c"].reason.endswith("but not after 'b'")
    assert chain.score(map(ok, "acbc")).passed
    assert list(chain.score([]).verdicts) == ["c", "a", "b"]


def test_a_checkpoint_is_not_earned_when_one_before_it_was_not():
    verdicts = CHAIN.score([raised("find"), ok("read")]).verdicts
    assert verdicts["read"] == Verdict(False, "read succeeded, but 'find' was not earned", 1)
    assert CHAIN.score([]).verdicts["read"].reason == "read was never called"


def test_order_carries_through_a_checkpoint_that_names_no_step():
    chain = Chain(
        Checkpoint("first", checks.called("a")),
        Checkpoint("said", checks.answer_has("done"), after="first"),
        Checkpoint("last", checks.called("b"), after="said"),
    )
    assert chain.score(map(ok, "ab"), "done").passed
    assert chain.score(map(ok, "ba"), "done").first_failed == "last"


def test_a_users_check_finds_its_step_from_run_start():
    def read(run):
        steps = [n for n, step in enumerate(run.trace) if n >= run.start and step.tool == "r"]
        return Verdict(bool(steps), "looked for r", min(steps, default=None))

    chain = Chain(Checkpoint("f", checks.called("f")), Checkpoint("r", read, after=["f"]))
    assert chain.score(map(ok, "rfr")).verdicts["r"] == Verdict(True, "looked for r", 2)
    assert not chain.score(map(ok, "rf")).passed


@pytest.mark.parametrize(
    ("trace", "answer", "flags"),
    [
        ([emptied("find"), ok("find"), ok("read")], "2075", (True, True, True)),
        ([emptied("find"), ok("find"), ok("read")], "no", (True, True, False)),
        ([ok("find"), emptied("find"), ok("read")], "2075", (True, False, True)),
        ([emptied("find"), ok("read")], "2075", (True, False, False)),
        ([raised("find"), ok("find"), ok("read")], "2075", (False, False, False)),
    ],
)
def test_a_score_says_whether_the_run_was_faulted_retried_and_recovered(trace, answer, flags):
    score = CHAIN.score(trace, answer)
    assert (score.faulted, score.retried, score.recovered) == flags


def test_a_fault_that_changed_nothing_is_not_counted():
    with Sandbox() as box:
        box.inject("find", faults.truncate(chars=100))
        box.wrap({"find": lambda: "short"})["find"]()
    assert not CHAIN.score(box.trace).faulted


def test_checkpoints_and_rules_see_the_whole_run():
    def sees(run):
        return (*run.trace, run.answer, run.world, run.reply, run.input) == (ok("a"), 1, 2, 3, 4)

    chain = Chain(Checkpoint("sees", sees), rules=[sees])
    assert chain.score([ok("a")], 1, world=2, reply=3, input=4).passed


def test_a_gold_function_that_raises_is_not_the_agents_failure():
    with pytest.raises(ZeroDivisionError, match="check of checkpoint 'it'"):
        only(checks.answer_has(lambda: 1 / 0)).score([], "1")
    with pytest.raises(ZeroDivisionError, match="check of rule <lambda>"):
        Chain(rules=[lambda run: 1 / 0]).score([])


@pytest.mark.parametrize("result", [None, "no", 1, [False], checks.never("x"), Verdict("no", "")])
def test_a_result_that_is_only_truthy_or_falsy_is_refused(result):
    with pytest.raises(TypeError, match="wrap it in bool"):
        only(lambda run: result).score([])


def test_numpys_bools_and_ints_become_plain_ones():
    numpy = pytest.importorskip("numpy")
    check = only(lambda run: Verdict(numpy.True_, "fine", numpy.int64(0)))
    assert json.dumps(dataclasses.astuple(check.score([ok("a")]).verdicts["it"])) == (
        '[true, "fine", 0]'
    )


@pytest.mark.parametrize("step", [-1, 1])
def test_a_step_outside_the_trace_is_refused(step):
    with pytest.raises(ValueError, match=f"1 steps, not {step}"):
        only(lambda run: Verdict(True, "", step)).score([ok("a")])


@pytest.mark.parametrize("wrong", [Sandbox(), "the answer"], ids=["sandbox", "answer"])
def test_what_is_not_a_trace_is_refused(wrong):
    with pytest.raises(TypeError, match=rf"box\.trace.* not a {type(wrong).__name__}"):
        CHAIN.score(wrong)


async def later(run):
    return False


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Chain(), "can't fail"),
        (lambda: only(bool, weight=0), "can't fail"),
        (lambda: only(bool, weight=-1), "weight of 0 or more, not -1"),
        (lambda: only(bool, weight=math.nan), "weight of 0 or more"),
        (lambda: only(bool, weight=math.inf), "weight of 0 or more"),
        (lambda: only(bool, weight="2"), "weight of 0 or more"),
        (lambda: only(True), "'it' takes a check, fn.run., not True"),
        (lambda: only(later), "later is async"),
        (lambda: only(bool, after=["ti"]), r"after 'ti', which is not in the chain.*\['it'\]"),
        (lambda: only(bool, after=["it"]), "wait on each other: it -> it"),
        (lambda: Checkpoint(checks.never("x"), "name"), "name first"),
        (lambda: Checkpoint("", bool), "name first"),
        (lambda: Chain(checks.never("x")), r"takes checkpoints, not never\('x'\)"),
        (lambda: Chain(*CHAIN.checkpoints * 2), "Two checkpoints are named 'find'"),
        (lambda: Chain(rules=["never"]), "rules= takes a check"),
    ],
)
def test_a_chain_that_makes_no_sense_is_refused_when_it_is_made(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_score_comes_back_from_json_and_a_chain_from_a_pickle():
    trace = [emptied("find"), ok("find")]
    score = CHAIN.score(trace, "2075")
    assert msgspec.json.decode(json.dumps(dataclasses.asdict(score)), type=Score) == score
    assert pickle.loads(pickle.dumps(CHAIN)).score(trace, "2075") == score


PRINTED = Chain(
    Checkpoint("holder", checks.succeeded("best")),
    Checkpoint("answer", checks.answer_has(2075), weight=2.5),
    Checkpoint("mine", lambda run: bool(run.answer), weight=0),
    rules=[checks.never("pay")],
)


def table(reason, name="it"):
    return str(Chain(Checkpoint(name, lambda run: Verdict(False, reason))).score([]))


def test_a_score_prints_as_a_table_with_a_reason_for_each_checkpoint():
    assert str(PRINTED.score([emptied("best"), ok("best")])) == (
        "      checkpoint    weight  step  reason\n"
        "pass  holder        1       2     best succeeded\n"
        "FAIL  answer        2.5           the answer lacks 2075\n"
        "FAIL  mine          0             the check does not hold\n"
        "pass  never('pay')  rule          pay was never called\n"
        "reward 0.29, failed at answer; faulted, retried, not recovered"
    )


def test_a_run_without_faults_does_not_mention_them():
    printed = str(PRINTED.score([ok("best")], "2075"))
    assert printed.endswith("\nreward 1.00, passed")
    assert "mine          0             the check holds\n" in printed


def test_a_long_reason_wraps_under_its_column_and_is_cut():
    _, first, *rest, _ = table("a " * 500).splitlines()
    assert len(rest) == 3
    assert {line.index("a") for line in rest} == {first.index("a")}
    assert max(map(len, [first, *rest])) in (99, 100)
    assert rest[-1].endswith("a ...")


def test_a_long_name_is_cut():
    assert f"FAIL  {'n' * 36}  1" in table("why", "n" * 36)
    assert f"FAIL  {'n' * 33}...  1" in table("why", "n" * 37)


def test_control_characters_do_not_reach_the_terminal():
    printed = table("é\x1b[2J\nnext\ud800", name="a\x07")
    assert "é\\x1b[2J next\\ud800" in printed
    assert printed.replace("\n", "").isprintable()


def test_a_blank_reason_leaves_its_row():
    assert table(" ").splitlines()[1] == "FAIL  it          1"


@pytest.mark.parametrize(("name", "rules"), [("password", ()), ("nickname", ["nickname"])])
def test_a_score_holds_no_secret(name, rules):
    secret, other = "correct-horse-battery", "staple-never-called-with"
    world = ObjectWorld(lambda: {"users": [{name: other}], "admin": {name: other + "2"}})
    with Sandbox(world=world, redact=rules) as box:
        box.wrap({"login": lambda **given: "ok"})["login"](**{name: secret})
    chain = Chain(
        Checkpoint("state", checks.state(lambda w: w.state, {"users": [], "admin": {name: ""}})),
        Checkpoint("mine", lambda run: Verdict(False, f"it used {run.trace[0].args[name]}")),
        rules=[checks.never("login"), checks.never("login", {name: secret})],
    )
    score = chain.score(box.trace)
    assert "login(" in str(score)
    for text in str(score), repr(score):
        assert "horse" not in text
        assert "staple" not in text
