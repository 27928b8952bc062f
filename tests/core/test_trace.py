import pickle
from contextlib import suppress
from decimal import Decimal

import pytest

from sandbox import Sandbox, SandboxError, Step, Trace, faults
from tests.core.bank import Bank, record


def test_a_step_holds_what_the_agent_saw(cassette):
    record(cassette, Bank(), lambda b: [b.find("x", 0), b.pay(1)], writes=["pay"])
    with Sandbox(cassette) as box:
        bank = box.wrap(Bank(), labels={"*": {"tier": "domain"}, "find": {"tier": "fallback"}})
        bank.find("x", 0)
        assert len(box.trace) == 1
        bank.pay(amount=1)
    found = {"args": {"query": "x", "limit": 0}, "result": [], "status": "empty"}
    paid = {"args": {"amount": 1}, "result": "paid", "write": True}
    assert box.trace == [
        Step("find", source="cassette", labels={"tier": "fallback"}, **found),
        Step("pay", source="cassette", labels={"tier": "domain"}, **paid),
    ]
    assert all(step.seconds >= 0 for step in box.trace)


@pytest.mark.parametrize(
    ("result", "status"),
    [
        *[(nothing, "empty") for nothing in (None, "", [], {}, "[]", {"rows": [], "total": 0})],
        *[(something, "ok") for something in (0, False, "none", [0], {"total": 0}, {"a": [1]})],
    ],
)
def test_the_status_tells_nothing_found_from_a_falsy_answer(result, status):
    with Sandbox() as box:
        box.wrap({"tool": lambda: result})["tool"]()
    assert box.trace[0].status == status


def test_the_status_can_be_read_from_a_result():
    with Sandbox() as box:
        tools = {"echo": lambda text: text}
        echo = box.wrap(tools, status=lambda r: "error" if r.startswith("Error") else r)["echo"]
        echo("Error: no seats"), echo("ok")
        assert [step.status for step in box.trace] == ["error", "ok"]
        echo("fine")
    with pytest.raises(SandboxError, match="status= gave 'fine'"):
        list(box.trace)


def test_a_trace_comes_back_from_a_file_and_from_a_pickle(tmp_path):
    with Sandbox() as box:
        bank = box.wrap(Bank(), writes=["pay"])
        box.inject("find", faults.truncate(items=1))
        box.inject("balance", faults.rate_limit(5))
        bank.pay(Decimal("1.10")), bank.find("x")
        with suppress(faults.RateLimitError):
            bank.balance()
    box.trace.save(tmp_path / "trace.jsonl")
    for copy in (Trace.load(tmp_path / "trace.jsonl"), pickle.loads(pickle.dumps(box.trace))):
        assert copy[:2] == box.trace[:2]
        assert (type(copy[2].error), copy[2].error.retry_after) == (faults.RateLimitError, 5)


def test_a_damaged_trace_names_its_line(tmp_path):
    path = tmp_path / "trace.jsonl"
    Trace([Step("tool")]).save(path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(SandboxError, match=r"trace\.jsonl, line 2"):
        Trace.load(path)


@pytest.mark.parametrize("reply", ["Error: " + "x" * 50, {"error": "x" * 50}])
def test_a_failure_that_is_cut_short_is_still_an_error(reply):
    with Sandbox() as box:
        box.inject("tool", faults.truncate(chars=16))
        box.wrap({"tool": lambda: reply}, status=lambda r: "error" if r == reply else "ok")[
            "tool"
        ]()
    assert (box.trace[0].status, box.trace[0].faults) == ("error", ("truncate",))
