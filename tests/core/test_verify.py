import datetime as dt
import json

import pytest

from sandbox import CassetteError, CassetteMiss, Sandbox, SandboxError, verify
from tests.core.till import Till, run


@pytest.fixture
def tree(cassette):
    """Lines 2 to 6 are one path, and lines 7 and 8 another."""
    till = Till()
    with run(cassette, "extend", till):
        till.balance(), till.pay(30), till.balance(), till.pay(5), till.balance()
    with run(cassette, "extend", till):
        till.note(["hi"]), till.notes()
    return cassette


def lines(findings):
    return [finding.line for finding in findings]


def test_every_path_is_run_and_the_file_is_untouched(tree):
    till, before = Till(), tree.read_bytes()
    drift = verify(tree, till, till.world)
    assert drift
    assert str(drift) == "7 checked, 0 changed, 0 skipped"
    assert (len(till.ran), tree.read_bytes()) == (7, before)
    assert vars(till).keys() == {"world"}


def test_an_answer_that_changed_only_after_a_write_is_caught(tree):
    class Stale(Till):
        def balance(self):
            return max(super().balance(), 70)

    till = Stale()
    drift = verify(tree, till, till.world)
    assert not drift
    assert str(drift).splitlines() == [
        "7 checked, 1 changed, 0 skipped",
        "  changed, line 6: balance() after pay(amount=5)",
        "    result: recorded 65, now 70",
    ]


def test_a_write_with_the_same_reply_and_another_effect_is_blamed_and_later_ones_are_not(tree):
    class Fee(Till):
        def pay(self, amount):
            return super().pay(amount + (amount > 10))

    till = Fee()
    drift = verify(tree, till, till.world)
    assert lines(drift.changed) == [3, 4, 6]
    assert drift.changed[0].details == ("the world ends in another state than was recorded",)


def test_a_read_that_now_writes_is_caught_and_spoils_no_other_line(tree):
    class Audited(Till):
        def balance(self):
            self.note(["looked"])
            return super().balance()

    till = Audited()
    drift = verify(tree, till, till.world)
    assert lines(drift.changed) == [2, 4, 6]
    assert {finding.details for finding in drift.changed} == {("it now changes the world",)}


def test_a_tool_that_now_raises_is_a_change(tree):
    class Broken(Till):
        def notes(self):
            raise KeyError("notes")

    till = Broken()
    (finding,) = verify(tree, till, till.world).changed
    assert "KeyError" in str(finding)


def test_what_follows_a_write_that_is_gone_is_skipped(tree):
    till = Till()
    drift = verify(tree, [till.balance, till.note, till.notes], till.world)
    assert str(drift.changed[0]).endswith("there is no tool named pay any more")
    assert (lines(drift.changed), lines(drift.skipped)) == ([3], [4, 5, 6])


@pytest.mark.parametrize(
    ("pay", "call"),
    [
        (lambda cents: "paid", [30]),
        (lambda amount, currency: "paid", [30, "EUR"]),
        (lambda amount, currency="EUR": "paid", [30]),
    ],
)
def test_a_changed_signature_is_named_by_verify_and_by_the_miss(cassette, pay, call):
    with Sandbox(cassette, mode="record") as box:
        box.wrap({"pay": lambda amount: "paid"}, writes=[])["pay"](30)
    assert "its signature has changed" in str(verify(cassette, {"pay": pay}).changed[0])
    with (
        pytest.raises(CassetteMiss, match="signature of pay has changed"),
        Sandbox(cassette) as box,
    ):
        box.wrap({"pay": pay})["pay"](*call)


@pytest.mark.parametrize("write", [lambda t: t.send_email(), lambda t: t.checkout(30)])
def test_an_external_write_is_never_run_nor_what_follows_it(cassette, write):
    till = Till()
    with run(cassette, "record", till):
        till.notes(), write(till), till.balance()
    till.ran.clear()
    drift = verify(cassette, till, till.world)
    assert (drift.passed, lines(drift.skipped), till.ran) == (True, [3, 4], ["notes"])


def test_a_tool_that_is_only_now_declared_external_is_not_run(tree):
    till = Till()
    assert lines(verify(tree, till, till.world, external=["pay"]).skipped) == [3, 4, 5, 6]
    assert "pay" not in till.ran


def test_an_external_call_that_a_write_has_gained_is_stopped(tree):
    class Chatty(Till):
        def pay(self, amount):
            self.send_email()
            return super().pay(amount)

    till = Chatty()
    drift = verify(tree, till, till.world, external=["send_email"])
    assert "calls the external send_email" in str(drift.changed[0])
    assert "send_email" not in till.ran


def test_without_a_world_only_the_reads_before_any_write_are_run(cassette):
    till = Till()
    with run(cassette, "record", till, world=None, writes=["pay"]):
        till.balance(), till.pay(30), till.balance()
    till = Till()
    drift = verify(cassette, till)
    assert (drift.passed, lines(drift.skipped), till.ran) == (False, [3, 4], ["balance"])
    with pytest.raises(CassetteError, match="recorded with no world"):
        verify(cassette, till, till.world)


def test_skipping_everything_is_no_pass_and_writes_says_what_may_run(cassette):
    till = Till()
    with Sandbox(cassette, mode="record") as box:
        tools = box.wrap(till)
        tools.balance(), tools.notes()
    assert not verify(cassette, till)
    assert verify(cassette, till, writes=["pay"]).checked == 2


def test_it_needs_the_cassette_and_the_world_that_it_was_recorded_in(tree, tmp_path):
    till = Till(balance=99)
    with pytest.raises(CassetteError, match="no cassette at"):
        verify(tmp_path / "missing.jsonl", till)
    with pytest.raises(SandboxError, match="recorded against a world"):
        verify(tree, till)
    with pytest.raises(CassetteError, match="another seed"):
        verify(tree, till, till.world)


def test_a_refusal_by_the_world_is_one_finding(tree):
    class Refusing(Till):
        def balance(self):
            self.world.state["notes"].append(n for n in ())  # which can't be digested
            return super().balance()

    till = Refusing()
    drift = verify(tree, till, till.world)
    assert (drift.checked, lines(drift.changed)) == (7, [2, 4, 6])


def test_async_tools_run_under_the_cassettes_clock(cassette):
    def year():
        return dt.datetime.now(dt.UTC).year

    async def ayear():
        return year()

    with Sandbox(cassette, mode="record", now="2020-02-03") as box:
        box.wrap(year, writes=[])()
    assert verify(cassette, {"year": ayear})


def test_ignored_and_redacted_arguments_are_supplied_and_stay_out_of_the_report(cassette):
    def whoami(context, password, trace_id=None):
        return f"{context} has {password}"

    options = {"ignore": ["context", "trace_id"], "redact": ["password"]}
    with Sandbox(cassette, mode="record", redact=["password"]) as box:
        box.wrap(whoami, writes=[], ignore=options["ignore"])("ann", "hunter2hunter2")
    assert 'pass supply={"password"' in str(verify(cassette, whoami, **options).skipped[0])
    supply = {"context": "ann", "password": "another-password"}
    assert verify(cassette, whoami, supply=supply, **options)
    drift = verify(cassette, whoami, supply=supply | {"context": "bo"}, **options)
    assert "bo has" in str(drift)
    assert "another-password" not in str(drift)


def test_a_call_recorded_under_vary_is_run_only_for_its_own_value(cassette):
    def whoami(user):
        return user

    options = {"writes": [], "ignore": ["user"], "vary": lambda call: call.args["user"]}
    with Sandbox(cassette, mode="record") as box:
        tool = box.wrap(whoami, **options)
        tool("ann"), tool("bo")
    drift = verify(cassette, whoami, supply={"user": "bo"}, **options)
    assert (drift.passed, lines(drift.skipped)) == (False, [2])


def with_a_dict(name, args):
    return name, args["n"]


def with_keywords(name, **args):
    return name, args["n"]


def with_text(name, args: str):
    return name, json.loads(args)["n"]


def with_a_context(name, args, context):
    return name, dict(args), context


@pytest.mark.parametrize(
    ("dispatch", "call"),
    [
        (with_a_dict, lambda fn: fn("get", {"n": 1})),
        (with_keywords, lambda fn: fn("get", n=1)),
        (with_text, lambda fn: fn("get", '{"n": 1}')),
        (with_a_context, lambda fn: fn("get", {"n": 1}, "here")),
    ],
)
def test_a_dispatcher_is_called_as_it_was_when_recording(cassette, dispatch, call):
    with Sandbox(cassette, mode="record") as box:
        call(box.wrap_dispatcher(dispatch, writes=[], ignore=["context"]))
    drift = verify(cassette, dispatch, dispatcher=True, supply={"context": "here"})
    assert (drift.passed, drift.checked) == (True, 1)
