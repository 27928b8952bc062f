import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import Sandbox, SandboxError, SandboxWarning, faults
from tests.core.bank import Bank, record

TOOLS = {"get_a": lambda n: n, "get_b": lambda n: n, "put": lambda n: n}


def hits(tool="*", script=None, sandbox=None, **aim):
    with Sandbox(**sandbox or {}) as box:
        box.inject(tool, faults.empty(None), **aim)
        tools = box.wrap(TOOLS)
        if script:
            script(tools)
        else:
            for n in (1, 2, 3):
                for call in tools.values():
                    call(n)
    return sorted((step.tool, step.args["n"]) for step in box.trace if step.faults)


def test_with_no_aim_every_call_of_the_tool_is_hit():
    assert hits("put") == [("put", 1), ("put", 2), ("put", 3)]


def test_calls_are_counted_for_each_tool_from_one():
    assert hits("get_*", calls=[1, 3]) == [("get_a", 1), ("get_a", 3), ("get_b", 1), ("get_b", 3)]
    assert hits("put", calls=2) == [("put", 2)]


def test_where_sees_the_arguments_by_name_and_joins_calls():
    assert hits("put", where=lambda args: args["n"] > 1, calls=[1, 2]) == [("put", 2)]
    with pytest.raises(SandboxError, match=r"where= of faults\.empty\(None\) raised KeyError.*put"):
        hits("put", where=lambda args: args["m"])


def test_a_rate_hits_the_same_calls_whatever_their_order():
    def in_order(tools):
        list(map(tools["put"], range(400)))

    def in_threads(tools):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(tools["put"], reversed(range(400))))

    drawn = hits(script=in_order, rate=0.25)
    assert 70 < len(drawn) < 130
    assert hits(script=in_threads, rate=0.25) == drawn
    assert hits(script=in_order, rate=0.25, sandbox={"fault_seed": 1}) != drawn
    assert hits(script=in_order, rate=0.25, sandbox={"trial": 1}) != drawn
    assert (len(hits(rate=0)), len(hits(rate=1))) == (0, 9)


def test_a_retry_draws_afresh():
    assert 20 < len(hits(script=lambda t: [t["put"](1) for _ in range(100)], rate=0.5)) < 80


def test_tools_with_the_same_arguments_draw_independently():
    def in_turn(*names):
        return hits(script=lambda t: [t[name](n) for name in names for n in range(30)], rate=0.5)

    drawn = in_turn("get_a", "get_b")
    assert in_turn("get_b", "get_a") == drawn
    a, b = ([n for tool, n in drawn if tool == name] for name in ("get_a", "get_b"))
    assert a != b


def test_two_rates_draw_independently():
    with Sandbox() as box:
        box.inject("put", faults.rewrite(str), rate=0.5)
        box.inject("put", faults.truncate(chars=0), rate=0.5)
        list(map(box.wrap(TOOLS)["put"], range(60)))
    assert len({step.faults for step in box.trace}) == 4


@pytest.mark.filterwarnings("ignore:.*never called")
def test_a_fault_without_a_rate_changes_no_draw():
    with Sandbox() as box:
        box.inject("get_a", faults.error())
        box.inject("put", faults.empty(None), rate=0.5)
        list(map(box.wrap(TOOLS)["put"], range(30)))
    alone = hits("put", lambda tools: list(map(tools["put"], range(30))), rate=0.5)
    assert [("put", step.args["n"]) for step in box.trace if step.faults] == alone


def test_the_first_fault_that_replaces_a_call_wins():
    with Sandbox() as box:
        box.inject("put", faults.rewrite(str.upper))
        box.inject("put", faults.empty("none"))
        box.inject("put", faults.error())
        assert box.wrap(TOOLS)["put"](1) == "NONE"


def test_a_fault_aimed_at_an_unknown_tool_names_the_nearest():
    with pytest.raises(SandboxError, match=r"aimed at 'gett_a'.*The nearest is 'get_a'"):
        hits("gett_a")
    with pytest.raises(SandboxError, match="The nearest is 'put'"):
        hits("upload")
    with pytest.raises(SandboxError, match="Wrap it first"), Sandbox() as box:
        box.inject("put", faults.error())


def test_a_fault_aimed_at_a_call_that_never_came_is_an_error():
    with pytest.raises(SandboxError, match=r"calls=\[4\] of 'put', which was called 3 time"):
        hits("put", calls=[3, 4])
    with pytest.raises(SandboxError, match=r"calls=\[1\] of 'put', which was called 0 time"):
        hits("put", script=lambda tools: tools["get_a"](1), calls=[1])


def test_a_fault_that_the_agent_gave_no_chance_is_a_warning():
    with pytest.warns(SandboxWarning, match="on 'put': that tool was never called"):
        hits("put", script=lambda tools: tools["get_a"](1))
    with pytest.warns(SandboxWarning, match="never fired on 'put': no call passed its where="):
        assert hits("put", where=lambda args: args["n"] > 3) == []


def test_a_fault_that_never_fired_does_not_replace_a_cassette(cassette):
    with pytest.raises(SandboxError):
        hits("nothing", sandbox={"cassette": cassette, "mode": "record"})
    assert not cassette.exists()


@pytest.mark.filterwarnings("ignore:.*never called")
def test_a_dispatchers_recorded_tool_is_known_though_never_called(cassette):
    record(cassette, Bank(), lambda b: b.balance(), writes=[])
    with Sandbox(cassette) as box:
        box.wrap_dispatcher(lambda name, args: None)
        box.inject("balance", faults.error())
    assert box.errors == []


@pytest.mark.parametrize(
    ("tool", "fault", "aim"),
    [
        (print, faults.error(), {}),
        ("put", faults.error, {}),
        ("put", faults.error(), {"calls": [0]}),
        ("put", faults.error(), {"calls": []}),
        ("put", faults.error(), {"calls": "1"}),
        ("put", faults.error(), {"calls": 1.5}),
        ("put", faults.error(), {"where": {"n": 1}}),
        ("put", faults.error(), {"where": asyncio.sleep}),
        ("put", faults.error(), {"rate": "0.5"}),
        ("put", faults.error(), {"rate": 1.01}),
        ("put", faults.error(), {"rate": -0.01}),
    ],
)
def test_an_aim_that_makes_no_sense_is_refused_at_once(tool, fault, aim):
    with pytest.raises(
        (TypeError, ValueError), match=r"(inject|where=) takes|calls counts|rate is"
    ):
        Sandbox().inject(tool, fault, **aim)
