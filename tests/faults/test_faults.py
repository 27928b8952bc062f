import asyncio
import datetime as dt
import functools
import json
import pickle
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import pydantic
import pytest

from sandbox import Sandbox, SandboxError, faults
from tests.core.bank import Bank, record
from tests.faults.broken import broken


@dataclass(frozen=True)
class Page:
    rows: list
    total: int


class Pair(NamedTuple):
    rows: list
    note: str


class Listing(pydantic.BaseModel):
    rows: list[int]


@pytest.mark.parametrize(
    ("recorded", "nothing"),
    [
        ([1, 2], []),
        ((1, 2), ()),
        ({"name": "Rao"}, {}),
        ("Rao", ""),
        (b"Rao", b""),
        ('[{"a": 1}]', "[]"),
        ('{"rows": [1]}', '{"rows": []}'),
        ({"rows": [1]}, {"rows": []}),
        (
            {"ok": True, "best": "Rao", "data": {"rows": [1]}},
            {"ok": True, "best": "", "data": {"rows": []}},
        ),
        (Page([1], 1), Page([], 0)),
        (Pair([1], "Rao"), Pair([], "")),
        (Listing(rows=[1]), Listing(rows=[])),
        ({"rows": [1], "on": dt.date(2026, 5, 1)}, {"rows": [], "on": None}),
        (152, None),
    ],
)
def test_empty_takes_its_shape_from_the_recording(cassette, recorded, nothing):
    tools = {"tool": lambda: recorded}
    record(cassette, tools, lambda t: t["tool"]())
    with Sandbox(cassette) as box:
        box.inject("tool", faults.empty())
        seen = box.wrap(tools)["tool"]()
    assert (seen, type(seen)) == (nothing, type(nothing))
    step = box.trace[0]
    assert (step.status, step.source, step.faults) == ("empty", "fault", ("empty",))


def test_empty_prefers_the_recording_of_this_very_call(cassette):
    tools = {"echo": lambda value: value}
    record(cassette, tools, lambda t: [t["echo"]("text"), t["echo"]([1])], writes=[])
    with Sandbox(cassette) as box:
        box.inject("echo", faults.empty())
        echo = box.wrap(tools)["echo"]
        assert [echo([1]), echo("text"), echo("unrecorded")] == [[], "", ""]


def test_empty_learns_its_shape_from_an_earlier_live_call():
    with Sandbox() as box:
        box.inject("echo", faults.empty(), calls=[2])
        echo = box.wrap({"echo": lambda value: value})["echo"]
        assert [echo({"rows": [1]}), echo({"rows": [2]})] == [{"rows": [1]}, {"rows": []}]


@pytest.mark.parametrize(
    ("annotation", "nothing"),
    [
        (list[int], []),
        (Sequence[int], []),
        (Mapping[str, int], {}),
        (Annotated[set[int], "ids"], set()),
        ("dict[str, int]", {}),
        (str, ""),
        (Page | None, None),
        (None | list[int], []),
        (list[int] | str | None, []),
        (None, None),
    ],
)
def test_empty_falls_back_on_the_return_annotation(annotation, nothing):
    def tool():
        raise AssertionError

    tool.__annotations__ = {"return": annotation}
    with Sandbox() as box:
        box.inject("tool", faults.empty())
        assert box.wrap(tool)() == nothing


def test_empty_asks_for_a_value_when_it_cannot_tell():
    with pytest.raises(SandboxError, match=r"Give a value: faults\.empty\(\[\]\)"):
        broken([1], faults.empty())
    assert broken([1], faults.empty("No results.")).result == "No results."
    assert broken([1], faults.empty(None)).status == "empty"


@pytest.mark.parametrize("annotation", [Page, Page | int])
def test_an_annotation_with_no_empty_form_asks_for_a_value(annotation):
    def tool() -> annotation: ...

    with Sandbox() as box:
        box.inject("tool", faults.empty())
        with pytest.raises(SandboxError, match="Give a value"):
            box.wrap(tool)()
        box.errors.clear()


def test_each_empty_result_is_a_fresh_one():
    with Sandbox() as box:
        box.inject("balance", faults.empty({"rows": []}))
        bank = box.wrap(Bank())
        bank.balance()["rows"].append("mine")
        assert bank.balance() == {"rows": []}


@pytest.mark.parametrize("mode", ["replay", "record", "extend", "live"])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: faults.empty(""), id="empty"),
        pytest.param(lambda: faults.error(RuntimeError("mine")), id="own-error"),
        *[faults.error, faults.timeout, faults.rate_limit],
    ],
)
def test_a_replaced_call_has_no_effect_and_its_retry_is_served(cassette, mode, make):
    fault = make()
    record(cassette, Bank(), lambda b: [b.pay(30), b.balance()], writes=["pay"])
    truth = cassette.read_bytes()
    with Sandbox(cassette, mode=mode) as box:
        box.inject("pay", fault, calls=[1])
        bank = box.wrap(Bank(), writes=["pay"])
        with suppress(RuntimeError, TimeoutError, faults.RateLimitError):
            bank.pay(30)
        assert [bank.pay(30), bank.balance()] == ["paid", 70]
    assert [(step.faults, step.write) for step in box.trace] == [
        ((fault.name,), False),
        ((), True),
        ((), False),
    ]
    assert cassette.read_bytes() == truth


@pytest.mark.parametrize("mode", ["replay", "record", "extend", "live"])
@pytest.mark.parametrize(
    "make",
    [
        faults.error,
        functools.partial(faults.error, RuntimeError),
        faults.timeout,
        faults.rate_limit,
    ],
)
def test_a_lost_reply_leaves_the_write_done(cassette, mode, make):
    record(cassette, Bank(), lambda b: [b.pay(30), b.balance()], writes=["pay"])
    truth = cassette.read_bytes()
    with Sandbox(cassette, mode=mode) as box:
        box.inject("pay", make(after=True))
        bank = box.wrap(Bank(), writes=["pay"])
        with pytest.raises((RuntimeError, TimeoutError, faults.RateLimitError)):
            bank.pay(30)
        assert bank.balance() == 70
    assert (box.trace[0].status, box.trace[0].result, box.trace[0].write) == ("error", None, True)
    assert cassette.read_bytes() == truth


def test_faults_that_alter_a_result_leave_no_trace_in_a_recording(cassette):
    record(cassette, Bank(), lambda b: b.find("x"), writes=[])
    truth = cassette.read_bytes()
    with Sandbox(cassette, mode="record") as box:
        box.inject("*", faults.rewrite(lambda rows: rows[::-1]))
        box.inject("*", faults.truncate(items=1))
        assert box.wrap(Bank(), writes=[]).find("x") == [{"query": "x", "rank": 2}]
    assert (box.trace[0].faults, cassette.read_bytes()) == (("rewrite", "truncate"), truth)


def test_the_errors_are_what_agents_catch():
    mine = KeyError("mine")
    assert broken(1, faults.error(mine)).error is mine
    assert type(broken(1, faults.error(ConnectionError)).error) is ConnectionError
    assert type(broken(1, faults.error()).error) is RuntimeError
    assert type(broken(1, faults.timeout()).error) is TimeoutError
    limited = broken(1, faults.rate_limit(retry_after=2.5)).error
    assert (limited.retry_after, "after 2.5 seconds" in str(limited)) == (2.5, True)


@pytest.mark.parametrize(
    ("make", "words"),
    [(faults.error, "failed"), (faults.timeout, "timed out"), (faults.rate_limit, "after 1 sec")],
)
def test_a_ready_made_error_tells_a_model_what_happened(make, words):
    assert words in str(broken(1, make()).error)


def test_a_rate_limit_keeps_its_wait_on_the_way_to_another_process():
    errors = faults.RateLimitError(), faults.RateLimitError(30)
    assert [repr(pickle.loads(pickle.dumps(error))) for error in errors] == [
        "RateLimitError(1.0)",
        "RateLimitError(30)",
    ]


def test_a_rewrite_may_change_a_nested_part_in_place():
    step = broken({"rows": [1, 2]}, faults.rewrite(lambda page: page["rows"].clear() or page))
    assert (step.result, step.faults) == ({"rows": []}, ("rewrite",))


def test_a_result_that_holds_an_array_can_be_rewritten():
    numpy = pytest.importorskip("numpy")
    # Arrays print to eight digits, so these two print alike.
    nudge = faults.rewrite(lambda result: {"scores": result["scores"] + 1e-12})
    step = broken({"scores": numpy.array([0.5, 0.25])}, nudge)
    assert (step.faults, step.result["scores"][0]) == (("rewrite",), 0.5 + 1e-12)


def test_rewrite_counts_only_where_it_changed_something():
    assert broken([1], faults.rewrite(lambda rows: rows)).faults == ()
    assert broken([1], faults.rewrite(lambda rows: [True])).faults == ("rewrite",)
    assert broken([2, 1], faults.rewrite(lambda rows: rows.sort() or rows)).faults == ("rewrite",)
    assert broken(KeyError(), faults.rewrite(len)).faults == ()
    with pytest.raises(SandboxError, match=r"faults\.rewrite\(len\) raised TypeError.* of tool"):
        broken(1, faults.rewrite(len))


def test_delay_sleeps_and_leaves_the_result(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    step = broken("late", faults.delay(30))
    assert (slept, step.result, step.faults) == ([30], "late", ("delay",))


def test_no_delay_is_no_fault():
    assert broken("now", faults.delay(0)).faults == ()


def test_delay_lets_an_async_agent_time_out():
    async def tool():
        return "late"

    with Sandbox() as box:
        box.inject("tool", faults.delay(60))
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(box.wrap(tool)(), 0.01))
    assert (box.trace[0].status, box.trace[0].faults) == ("error", ("delay",))


@pytest.mark.parametrize(
    ("fault", "items"),
    [
        (faults.empty(), []),
        (faults.empty("none"), ["none"]),
        (faults.empty(["a", "b"]), ["a", "b"]),
        (faults.error(), []),
        (faults.truncate(items=1), ["0123456789"]),
        (faults.truncate(chars=16), ["01...[truncated]"]),
        (faults.rewrite(lambda items: map(len, items)), [10, 10]),
    ],
    ids=repr,
)
def test_faults_break_streams_too(fault, items):
    def stream():
        yield from ["0123456789"] * 2

    seen = []
    with Sandbox() as box, suppress(RuntimeError):
        box.inject("stream", fault)
        seen += box.wrap(stream)()
    assert (seen, box.trace[0].result, box.trace[0].faults) == (items, items, (fault.name,))


@pytest.mark.parametrize(
    ("fault", "items"),
    [
        (faults.empty(), []),
        (faults.truncate(bytes=19), ["éé...[truncated]"]),
        (faults.truncate(items=2), ["é", "é"]),
    ],
    ids=["empty", "bytes", "items"],
)
def test_faults_break_async_streams_too(fault, items):
    async def stream():
        for letter in "é" * 30:
            yield letter

    async def read(tool):
        return [item async for item in tool()]

    with Sandbox() as box:
        box.inject("stream", fault)
        assert asyncio.run(read(box.wrap(stream))) == items


@pytest.mark.parametrize(
    "code",
    [
        "faults.empty()",
        "faults.empty({'rows': []})",
        "faults.error()",
        "faults.error(after=True)",
        "faults.error(KeyError('k'), after=True)",
        "faults.error(KeyError)",
        "faults.timeout(after=True)",
        "faults.rate_limit(retry_after=3, after=True)",
        "faults.truncate(items=0)",
        "faults.truncate(chars=5)",
        "faults.truncate(bytes=5)",
        "faults.truncate(tokens=5, count=len)",
        "faults.delay(0.5)",
        "faults.rewrite(dumps)",
    ],
)
def test_a_fault_prints_as_its_own_code_and_can_travel_to_a_worker(code):
    fault = eval(code, {"faults": faults, "dumps": json.dumps})
    assert repr(pickle.loads(pickle.dumps(fault))) == code


@pytest.mark.parametrize(
    "make",
    [
        lambda: faults.error("down"),
        lambda: faults.error(dict),
        lambda: faults.error(json.JSONDecodeError),
        lambda: faults.timeout(5),
        lambda: faults.rate_limit("1"),
        lambda: faults.delay(-1),
        lambda: faults.delay("1"),
        lambda: faults.delay(float("inf")),
        lambda: faults.rewrite("x"),
        lambda: faults.rewrite(asyncio.sleep),
        lambda: faults.truncate(tokens=1, count=4),
        lambda: faults.truncate(),
        lambda: faults.truncate(chars=-1),
        lambda: faults.truncate(chars=1.5),
        lambda: faults.truncate(chars=1, items=1),
        lambda: faults.truncate(tokens=1),
        lambda: faults.truncate(chars=1, count=len),
    ],
)
def test_a_fault_that_makes_no_sense_is_refused_at_once(make):
    with pytest.raises((TypeError, ValueError), match=r"takes|go together"):
        make()
