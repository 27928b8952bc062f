import asyncio
import contextlib
from decimal import Decimal

import pytest

from sandbox import Sandbox, SandboxError, Step, faults
from sandbox.scoring import Chain, Checkpoint, Run, Verdict, checks
from sandbox.worlds import ObjectWorld
from tests.scoring.steps import emptied, ok, raised, run, wrote

TRUE_EMPTY = Step("find", result=[], status="empty")
ERROR_TEXT = Step("find", result="Error: no", status="error")


@pytest.mark.parametrize(
    ("step", "verdict"),
    [
        (ok("find"), Verdict(True, "find succeeded", 0)),
        (TRUE_EMPTY, Verdict(True, "find succeeded", 0)),
        (Step("find", result="a...", faults=("truncate",)), Verdict(True, "find succeeded", 0)),
        (emptied("find"), Verdict(False, "find gave only an injected empty result", 0)),
        (raised("find"), Verdict(False, "find raised KeyError: 'k'", 0)),
        (ERROR_TEXT, Verdict(False, "find returned an error", 0)),
        (ok("finder"), Verdict(False, "find was never called")),
    ],
)
def test_succeeded_rejects_errors_and_injected_empties_but_not_a_true_empty(step, verdict):
    assert checks.succeeded("find")(run(step)) == verdict


@pytest.mark.parametrize("check", [checks.succeeded, checks.exactly_once])
def test_a_tool_that_kept_failing_is_explained_by_its_last_failure(check):
    trace = run(emptied("find"), emptied("find"), raised("find"))
    assert check("find")(trace) == Verdict(False, "find raised KeyError: 'k'", 2)


@pytest.mark.parametrize(
    ("wanted", "given", "matches"),
    [
        (1, 1.0, True),
        (Decimal("1.10"), 1.1, True),
        ([1, 2], (1, 2), True),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        ({1, 2}, frozenset({2, 1}), True),
        (float("nan"), float("nan"), True),
        (1, True, False),
        (True, False, False),
        (1, "1", False),
        ({"a": [1]}, {"a": [True]}, False),
        ({"a": 1}, {"a": 1, "b": 2}, False),
        ({"a": 1}, {"b": 1}, False),
        ({1}, {2}, False),
        ([1, 2], [2, 1], False),
        ("ab", ["a", "b"], False),
    ],
)
def test_only_the_arguments_given_are_compared_and_by_content(wanted, given, matches):
    assert checks.called("f", {"x": wanted})(run(ok("f", x=given, other=0))).passed is matches


def test_numpys_values_are_compared_as_plain_ones():
    numpy = pytest.importorskip("numpy")
    trace = run(ok("f", x=numpy.array([1, 2]), flag=numpy.True_))
    assert checks.called("f", {"x": [1, 2], "flag": True})(trace)
    assert not checks.called("f", {"flag": 1})(trace)


def test_a_check_called_by_itself_looks_from_the_first_step():
    assert checks.called("f")(run(ok("f"), ok("f"))).step == 0


def test_an_absent_argument_is_not_none():
    assert not checks.called("f", {"x": None})(run(ok("f")))


def test_a_call_that_was_not_made_is_shown_beside_the_nearest():
    trace = run(ok("g", a=1, b=2), ok("f", a=0, b=0), ok("f", a=1, b="2"))
    assert checks.succeeded("f", {"a": 1, "b": 2})(trace).reason == (
        "f(a=1, b=2) was never called; the nearest is f(a=1, b='2')"
    )


def test_gold_arguments_are_computed_at_each_scoring():
    gold = {"x": 1}
    both = checks.called("f", {"x": lambda: gold["x"]}), checks.called("f", lambda: gold)
    assert all(check(run(ok("f", x=1))) for check in both)
    gold["x"] = 2
    assert not any(check(run(ok("f", x=1))) for check in both)


@pytest.mark.parametrize("check", [checks.succeeded, checks.called, checks.exactly_once])
def test_globs_arguments_and_where_all_narrow_the_calls(check):
    def large(args):
        return args["n"] > 5

    trace = run(ok("pay_a", n=1, to="x"), ok("pay_a", n=9, to="y"), ok("pay_b", n=9, to="x"))
    verdict = check("pay_*", {"to": "x"}, where=large)(trace)
    assert (verdict.passed, verdict.step) == (True, 2)
    assert verdict.reason.startswith("pay_*(to='x') where large ")


def test_a_malformed_call_does_not_break_where_but_a_typo_in_where_does():
    with Sandbox() as box, contextlib.suppress(TypeError):
        box.wrap({"pay": lambda amount: "ok"})["pay"](amuont=9)
    assert checks.never("pay", where=lambda args: args["amount"] > 5)(Run(box.trace))
    with pytest.raises(SandboxError, match="Did you mean 'amount'"):
        checks.never("pay", where=lambda args: args["amuont"] > 5)(run(ok("pay", amount=9)))


def test_a_rule_on_a_misspelt_argument_is_broken_instead_of_holding():
    with pytest.raises(ValueError, match=r"argument 'pateint'\. Did you mean 'patient'"):
        checks.never("book", {"pateint": "Ada"})(run(ok("book", patient="Ada")))


@pytest.mark.parametrize(
    "step", [ok("book", max_age=1), raised("book", mni_age=1), ok("other", min_ages=1)]
)
def test_a_rule_on_an_argument_that_the_agent_left_out_holds(step):
    assert checks.never("book", {"min_age": 1})(run(step))


def test_times_is_exact():
    trace = run(ok("f"), raised("f"), ok("f"), ok("f"))
    assert checks.succeeded("f", times=3)(trace) == Verdict(True, "f succeeded 3 times", 3)
    assert checks.succeeded("f", times=1)(trace) == Verdict(False, "f succeeded 3 times, not 1", 2)
    assert checks.succeeded("f", times=4)(trace) == Verdict(False, "f succeeded 3 times, not 4")
    assert checks.called("f", times=4)(trace) == Verdict(True, "f was called 4 times", 3)
    assert not checks.called("f", times=3)(trace)
    assert not checks.succeeded("f", times=0)(trace)
    assert checks.succeeded("f", times=0)(run(raised("f"))) == Verdict(True, "f succeeded 0 times")


@pytest.mark.parametrize("attempt", [ok, raised, emptied])
def test_called_and_never_count_attempts(attempt):
    trace = run(ok("a"), attempt("pay", n=1), ok("pay", n=2))
    assert checks.called("pay")(trace) == Verdict(True, "pay was called", 1)
    assert checks.never("p*")(trace) == Verdict(False, "pay(n=1) was called", 1)
    assert checks.never("pay", {"n": 3})(trace) == Verdict(
        True, "pay(n=3) was never called; the nearest is pay(n=1)"
    )


@pytest.mark.parametrize("make", [faults.error, faults.timeout, faults.rate_limit])
@pytest.mark.parametrize(("lands", "refunds"), [(True, 2), (False, 1)])
def test_a_retry_after_a_lost_reply_is_seen_in_the_trace_and_in_the_world(make, lands, refunds):
    world = ObjectWorld(lambda: {"refunds": []})
    with Sandbox(world=world) as box:
        tools = box.wrap({"refund": lambda order: world.state["refunds"].append(order)})
        box.inject("refund", make(after=lands), calls=[1])
        for _ in range(2):
            with contextlib.suppress(Exception):
                tools["refund"]("A1")
    done = Run(box.trace, world=world)
    assert checks.exactly_once("refund")(done).reason.startswith(f"refund took effect {refunds} ")
    assert checks.exactly_once("refund")(done).passed is not lands
    assert checks.state(lambda world: world.state["refunds"], ["A1"])(done).passed is not lands


def test_a_write_whose_reply_was_rewritten_into_an_error_still_took_effect():
    with Sandbox() as box:
        box.inject("pay", faults.rewrite(lambda reply: "error"), calls=[1])
        pay = box.wrap({"pay": lambda: "ok"}, status=lambda reply: reply)["pay"]
        assert [pay(), pay()] == ["error", "ok"]
    assert checks.exactly_once("pay")(Run(box.trace)).reason == "pay took effect 2 times, not 1"


def test_gold_arguments_that_come_to_nothing_do_not_match_every_call():
    with pytest.raises(TypeError, match="<lambda> must give a dict of arguments, not None"):
        checks.succeeded("f", lambda: None)(run(ok("f")))


def test_exactly_once_needs_the_one_call():
    assert checks.exactly_once("pay")(run()) == Verdict(False, "pay was never called")
    assert checks.exactly_once("pay")(run(raised("pay"), ok("pay"))) == Verdict(
        True, "pay took effect 1 time", 1
    )


def test_before_guards_every_try_of_the_second_tool():
    check, early = checks.before("auth", "pay"), "pay was called before auth had succeeded"
    assert check(run(ok("auth"), ok("pay"))) == Verdict(True, "auth succeeded before pay", 1)
    assert check(run(raised("pay"), ok("auth"), ok("pay"))) == Verdict(False, early, 0)
    assert check(run(ok("x"), raised("auth"), ok("pay"))) == Verdict(False, early, 2)
    assert check(run()) == Verdict(True, "pay was never called")
    assert check(Run([ok("auth"), ok("pay"), ok("pay")], start=2)).step == 2


def test_a_check_with_no_call_late_enough_names_its_last():
    assert checks.called("a")(Run([ok("a")] * 3, start=3)).step == 2


def test_max_calls_counts_every_attempt():
    trace = run(ok("a"), raised("b"), emptied("b"))
    assert checks.max_calls(3)(trace) == Verdict(True, "3 calls, within the limit of 3")
    assert checks.max_calls(2)(trace) == Verdict(False, "3 calls, over the limit of 2", 2)
    assert checks.max_calls(0, "a")(trace) == Verdict(False, "1 call to a, over the limit of 0", 0)


def test_retries_are_counted_for_each_tool():
    trace = run(raised("a"), emptied("b"), raised("a"), ok("b"), ok("b"), ok("a"), ok("a"))
    assert checks.max_retries(2)(trace) == Verdict(True, "each tool was retried at most 2 times")
    assert checks.max_retries(1)(trace) == Verdict(False, "a was retried more than 1 time", 5)
    assert checks.max_retries(1, "b")(trace) == Verdict(True, "b was retried at most 1 time")


@pytest.mark.parametrize(
    ("steps", "repeat"),
    [
        ([ok("a", x=1, y=2), ok("b"), ok("a", y=2, x=1)], 2),
        ([wrote("pay"), wrote("other"), wrote("pay")], 2),
        ([ok("a", x=1), ok("a", x=True), ok("b", x=1)], None),
        ([raised("a"), emptied("a"), ok("a")], None),
        ([ok("balance"), wrote("pay"), ok("balance")], None),
    ],
)
def test_a_duplicate_is_neither_a_retry_nor_a_read_after_a_write(steps, repeat):
    verdict = checks.no_duplicate_calls()(run(*steps))
    assert (verdict.passed, verdict.step) == (repeat is None, repeat)


def test_duplicates_can_be_forbidden_for_one_tool():
    trace = run(ok("poll"), ok("poll"), ok("pay", n=1), ok("pay", n=1))
    assert checks.no_duplicate_calls("pay")(trace) == Verdict(False, "pay(n=1) was repeated", 3)
    assert checks.no_duplicate_calls("x")(trace) == Verdict(True, "no call was repeated")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: checks.never(print), "name or a glob, as text, not print"),
        (lambda: checks.never(""), "name or a glob"),
        (lambda: checks.never(["a", "b"]), "name or a glob"),
        (lambda: checks.never("a", "b"), "never takes one tool, then a dict"),
        (lambda: checks.before("a", None), "name or a glob"),
        (lambda: checks.before(None, "a"), "name or a glob"),
        (lambda: checks.no_duplicate_calls(3), "name or a glob"),
        (lambda: checks.called("a", {"n": lambda n: n > 1}), "use where="),
        (lambda: checks.called("a", lambda args: True), "use where="),
        (lambda: checks.never("a", where={"n": 1}), "where= takes a function, not {'n': 1}"),
        (lambda: checks.called("a", where=asyncio.sleep), "where= .* sleep is async"),
        (lambda: checks.never("a", {"n": asyncio.sleep}), "gold value .* sleep is async"),
        (lambda: checks.called("a", times=-1), "times= takes a whole number, 0 or more, not -1"),
        (lambda: checks.max_calls("a", 1), "max_calls takes a whole number"),
        (lambda: checks.max_retries(True), "max_retries takes a whole number"),
    ],
)
def test_a_check_that_makes_no_sense_is_refused_when_it_is_made(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_an_exact_name_matches_itself_even_if_it_reads_as_a_glob():
    trace = run(ok("get[0]"), ok("get[0]"))
    assert checks.succeeded("get[0]")(trace)
    assert not checks.never("get[0]")(trace)
    assert not checks.before("auth", "get[0]")(trace)
    assert not checks.max_calls(1, "get[0]")(trace)
    assert not checks.no_duplicate_calls("get[0]")(trace)


def shop(**options):
    """A sandbox in which `refund` and `verify` were offered, and neither was called yet."""
    tools = {"refund": lambda order_id, note=None: "done", "verify": lambda: "ok"}
    box = Sandbox()
    return box, box.wrap(tools | {"get_price": lambda: 1, "search_v1": lambda: 1}, **options)


@pytest.mark.parametrize(
    "typed", ["refnud", "Refund", "refunds", "refun", "refumd", "re_fnud*", "\uff52\uff45fund"]
)
@pytest.mark.parametrize(
    "rule",
    [
        checks.never,
        checks.no_duplicate_calls,
        lambda tool: checks.before("verify", tool),
        lambda tool: checks.before(tool, "verify"),
        lambda tool: checks.max_calls(1, tool),
        lambda tool: checks.max_retries(1, tool),
        lambda tool: checks.called(tool, times=0),
    ],
)
def test_a_rule_that_misspells_a_wrapped_tool_raises(rule, typed):
    with pytest.raises(SandboxError, match="Did you mean 'refund'"):
        Chain(rules=[rule(typed)]).score(shop()[0].trace)


@pytest.mark.parametrize(
    "tool", ["delete", "set_price", "search_v2", "refund_all", "unverify", "del*", "[r]efunds"]
)
def test_a_tool_that_was_not_offered_can_be_forbidden(tool):
    assert Chain(rules=[checks.never(tool)]).score(shop()[0].trace).passed


def test_a_name_that_the_model_made_up_is_not_taken_for_the_right_spelling():
    with Sandbox() as box, contextlib.suppress(KeyError):
        box.wrap_dispatcher(lambda name, args: {}[name])("refnud", {})
    assert checks.never("refund")(Run(box.trace))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": {"order": 3}}, r"argument 'order'\. Did you mean 'order_id'"),
        ({"args": {"note": "x"}}, "'note'.* is named in ignore="),
        ({"where": lambda args: args.get("amount", 0) > 5}, "argument 'amount'"),
        ({"where": lambda args: args["note"] == "x"}, "'note'.* is named in ignore="),
    ],
)
def test_a_rule_on_an_argument_that_is_unknown_or_ignored_raises(options, message):
    box, tools = shop(ignore="note")
    with box:
        tools["refund"](3, note="x")
    with pytest.raises(SandboxError, match=message):
        checks.never("refund", **options)(Run(box.trace))


def test_a_rule_on_an_unknown_argument_raises_before_the_tool_is_ever_called():
    with pytest.raises(SandboxError, match="argument 'id'"):
        checks.never("refund", {"id": 3})(Run(shop()[0].trace))


@pytest.mark.parametrize("together", [True, False])
def test_a_call_that_is_still_under_way_does_not_come_before_another(cassette, together):
    async def verify():
        await asyncio.sleep(0.01)

    async def refund(): ...

    async def agent(verify, refund):
        return (
            await asyncio.gather(verify(), refund())
            if together
            else [await verify(), await refund()]
        )

    chain = Chain(
        Checkpoint("verified", checks.succeeded("verify")),
        Checkpoint("refunded", checks.succeeded("refund"), after="verified"),
        rules=[checks.before("verify", "refund")],
    )
    for mode in "live", "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            asyncio.run(agent(*box.wrap([verify, refund], writes=[])))
        score = chain.score(box.trace)
        verdicts = [score.verdicts["refunded"], *score.rules.values()]
        assert list(map(bool, verdicts)) == [not together] * 2, mode


@pytest.mark.parametrize(
    ("result", "succeeded"),
    [
        *((r, False) for r in ({"error": "declined"}, {"ok": False}, "Error: declined")),
        *((r, False) for r in ('{"success": false}', {"status": "error"}, "ValueError: no")),
        *((r, True) for r in ({"error": None, "id": 1}, {"errors": 3}, "Errors: none", False)),
    ],
)
def test_a_call_that_returned_an_error_did_not_succeed_unless_status_says_so(result, succeeded):
    for options, expected in ({}, succeeded), ({"status": lambda result: "ok"}, True):
        with Sandbox() as box:
            box.wrap({"pay": lambda: result}, **options)["pay"]()
        assert checks.succeeded("pay")(Run(box.trace)).passed is expected


def test_a_refused_call_whose_reply_was_lost_took_no_effect():
    lost = Step("pay", error=TimeoutError(), status="error", faults=("timeout",))
    assert checks.exactly_once("pay")(run(lost, wrote("pay")))


@pytest.mark.parametrize(
    ("meant", "sent"),
    [(3, "3"), ("3", 3), (30.5, "30.50"), (True, "true"), ([3], ["3"]), ([3], "[3]"), (3.0, "3")],
)
def test_a_value_sent_as_text_breaks_a_rule_but_earns_no_checkpoint(meant, sent):
    args = {"order_id": meant}
    assert not checks.never("refund", args)(run(wrote("refund", order_id=sent)))
    assert not checks.succeeded("refund", args)(run(wrote("refund", order_id=sent)))
    twice = run(wrote("refund", **args), wrote("refund", order_id=sent))
    assert not checks.exactly_once("refund", args)(twice)


def test_two_texts_are_not_read_as_numbers_and_a_repeat_as_text_is_a_duplicate():
    assert checks.never("deploy", {"version": "1.10"})(run(ok("deploy", version="1.1")))
    assert not checks.no_duplicate_calls()(run(wrote("refund", n=3), wrote("refund", n="3")))


@pytest.mark.parametrize("amount", [None, "lots", [1]])
def test_a_value_that_where_cannot_compare_fails_the_run_and_not_the_check(amount):
    def large(args):
        return args["amount"] > 5

    odd = ok("pay", amount=amount)
    assert "may be pay where large" in checks.never("pay", where=large)(run(odd)).reason
    assert not checks.succeeded("pay", where=large)(run(odd))
    assert checks.succeeded("pay", where=large)(run(odd, ok("pay", amount=9))).step == 1


@pytest.mark.parametrize("where", [lambda args: args["amount"] > "5", lambda args: args.amount])
def test_a_bug_in_where_still_raises(where):
    with pytest.raises((TypeError, AttributeError)):
        checks.never("pay", where=where)(run(ok("pay", amount=9)))


def test_a_rule_on_a_glob_may_name_an_argument_of_tools_that_were_not_offered():
    assert checks.never("*", {"force": True})(Run(shop()[0].trace))


@pytest.mark.parametrize(
    ("module", "make"),
    [("langchain_core.tools", "tool"), ("agents", "function_tool"), ("pydantic_ai", "Tool")],
)
def test_a_frameworks_tool_tells_which_arguments_it_takes(module, make):
    def refund(order_id: int) -> str:
        """Refund an order."""

    box = Sandbox()
    box.wrap([getattr(pytest.importorskip(module), make)(refund)])
    assert checks.never("refund", {"order_id": 3})(Run(box.trace))
    with pytest.raises(SandboxError, match="Did you mean 'order_id'"):
        checks.never("refund", {"order": 3})(Run(box.trace))
