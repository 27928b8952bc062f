import json

import pytest

from sandbox import Sandbox, SandboxError
from sandbox.scoring import Chain, Checkpoint, Message, Run, checks
from tests.scoring.steps import ok, wrote

CONFIRMED_BEFORE_PAYING = Chain(
    Checkpoint("asked", checks.said(30, "confirm")),
    Checkpoint("confirmed", checks.said("yes", role="user"), after="asked"),
    Checkpoint("paid", checks.exactly_once("pay"), after="confirmed"),
    Checkpoint("told", checks.said("paid"), after="paid"),
)
START = {"role": "user", "content": "Pay the bill."}
ASK = {"role": "assistant", "content": "It is **$30**. Do you confirm?"}
YES = {"role": "user", "content": "Yes."}
DONE = {"role": "assistant", "content": "It is paid."}


def call(tool, id="1", **args):
    function = {"name": tool, "arguments": json.dumps(args)}
    return [
        {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": id, "content": "done"},
    ]


@pytest.mark.parametrize(
    ("messages", "first_failed"),
    [
        ([START, ASK, YES, *call("pay", amount=30), DONE], None),
        ([START, *call("pay", amount=30), ASK, YES, DONE], "paid"),
        ([START, ASK, *call("pay", amount=30), YES, DONE], "paid"),
        ([YES, ASK, *call("pay", amount=30), DONE], "confirmed"),
        ([START, ASK, YES, DONE, *call("pay", amount=30)], "told"),
        ([START, *call("pay", "0", amount="lots"), ASK, YES, *call("pay", amount=30), DONE], None),
        ([START, *call("pay", amount=30), ASK, YES, *call("pay", "2", amount="x"), DONE], "paid"),
    ],
)
def test_what_was_said_has_its_place_among_the_steps(messages, first_failed):
    with Sandbox() as box:
        box.wrap({"pay": lambda amount: "done"})["pay"](30)
    assert CONFIRMED_BEFORE_PAYING.score(box.trace, messages=messages).first_failed == first_failed


def test_a_call_to_a_tool_that_does_not_exist_shows_in_the_messages():
    run = Run([ok("bill")], messages=[START, *call("bills"), *call("bill", "2"), DONE])
    assert run.messages == (
        Message("user", "Pay the bill.", 0),
        Message("assistant", "", 0, ("bills", "bill")),
        Message("assistant", "It is paid.", 1),
    )


def test_a_frameworks_own_messages_are_read():
    langchain = pytest.importorskip("langchain_core.messages")
    messages = [
        langchain.AIMessage("Confirm 30?"),
        langchain.HumanMessage("yes"),
        langchain.AIMessage("", tool_calls=[{"name": "pay", "args": {}, "id": "1"}]),
        langchain.ToolMessage("done", tool_call_id="1"),
        langchain.AIMessage("Paid."),
    ]
    assert CONFIRMED_BEFORE_PAYING.score([wrote("pay")], messages=messages).passed


def test_one_message_must_hold_every_value_in_the_right_role():
    run = Run(messages=[START, ASK, YES, DONE])
    assert checks.said(30, "confirm")(run)
    assert checks.said(30, "paid")(run).reason == "the assistant never said 30, 'paid'"
    assert not checks.said("yes")(run)


def test_messages_without_their_calls_are_ordered_only_among_themselves():
    trace, messages = [wrote("pay")], [START, ASK, YES, DONE]
    assert Chain(*CONFIRMED_BEFORE_PAYING.checkpoints[:2]).score(trace, messages=messages).passed
    with pytest.raises(SandboxError, match=r"step=len\(box.trace\)"):
        CONFIRMED_BEFORE_PAYING.score(trace, messages=messages)
    placed = [Message(m["role"], m["content"], step=int(m is DONE)) for m in messages]
    assert CONFIRMED_BEFORE_PAYING.score(trace, messages=placed).passed


def test_said_needs_messages_and_a_real_role():
    with pytest.raises(SandboxError, match=r"Reply\(answer, messages="):
        checks.said("yes")(Run(answer="yes"))
    with pytest.raises(ValueError, match="role= takes assistant, user or system"):
        checks.said("yes", role="customer")
