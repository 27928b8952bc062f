"""`box.patch(agent)`, on agents that are built once, as an app's are.

Each scripted model takes its calls from the user's message, so that runs can share it.
"""

import asyncio
import contextvars
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, faults
from sandbox.worlds import ObjectWorld

APPS = ["openai_agents", "pydantic_ai"]
if named := os.environ.get("FRAMEWORKS"):
    APPS = [name for name in ["google_adk"] if name in named.split()]

WORLD, RAN = ObjectWorld(lambda: {"kettle": 5}), []


def stock(item: str) -> int:
    """Count an item."""
    RAN.append("stock")
    return WORLD.state[item]


async def sell(item: str) -> str:
    """Sell an item."""
    RAN.append("sell")
    WORLD.state[item] -= 1
    return "sold"


async def echo(text: str) -> str:
    """Say it again."""
    RAN.append("echo")
    await asyncio.sleep(0)
    return text


STOCK, SELL = ("stock", {"item": "kettle"}), ("sell", {"item": "kettle"})


@pytest.fixture(params=APPS)
def team(request):
    """The front agent has `stock`. It hands over to one with `sell`, and asks one with `echo`."""
    WORLD.reset()
    RAN.clear()
    return pytest.importorskip(f"tests.adapters.teams.{request.param}").Team(stock, sell, echo)


def steps(box):
    return [(step.tool, step.result, step.source) for step in box.trace]


def test_the_tools_of_the_whole_team_are_recorded_replayed_and_put_back(team, cassette):
    def play():
        return asyncio.run(team.run(front=[STOCK], asked=[("echo", {"text": "hi"})], next=[SELL]))

    bare, before = play(), team.tools()
    assert bare == ["5", "hi", "sold"]
    WORLD.reset()
    for mode, source in ("record", "live"), ("replay", "cassette"):
        RAN.clear()
        with Sandbox(cassette, mode=mode, world=WORLD) as box:
            box.patch(team.agent, **team.options)
            assert play() == bare
        ours = [step for step in steps(box) if step[2] != "passthrough" and step[0] != "ask"]
        assert ours == [("stock", 5, source), ("echo", "hi", source), ("sell", "sold", source)]
        assert team.tools() == before
    assert RAN == []
    play()
    assert RAN == ["stock", "echo", "sell"]


def test_a_replayed_write_is_caught_up_during_the_run_and_after_it(team, cassette):
    for mode, calls in ("record", [SELL]), ("extend", [SELL, SELL]), ("replay", [SELL, SELL]):
        with Sandbox(cassette, mode=mode, world=WORLD) as box:
            box.patch(team.agent, **team.options)
            asyncio.run(team.run(next=calls))
        assert box.catch_up().state == {"kettle": 5 - len(calls)}


def test_a_refresh_keeps_the_paths_that_this_run_did_not_take(team, cassette):
    for mode, calls in ("record", [SELL]), ("refresh", []), ("replay", [SELL]):
        with Sandbox(cassette, mode=mode, world=WORLD) as box:
            box.patch(team.agent, **team.options)
            seen = asyncio.run(team.run(front=[STOCK], next=calls))
    assert (seen, RAN) == (["5", "sold"], ["stock", "sell"] * 2)


def test_a_miss_fails_the_run_and_the_tools_are_put_back(team, cassette):
    before = team.tools()
    with Sandbox(cassette, mode="record") as box:
        box.patch(team.agent, **team.options)
        asyncio.run(team.run(front=[STOCK]))
    with pytest.raises(CassetteMiss, match="sell"), Sandbox(cassette) as box:  # noqa: PT012
        box.patch(team.agent, **team.options)
        asyncio.run(team.run(next=[SELL]))
    assert (RAN, team.tools()) == (["stock"], before)


def test_names_choose_the_tools(team):
    with Sandbox() as box:
        box.patch(team.agent, "se*")
        assert asyncio.run(team.run(front=[STOCK], next=[SELL])) == ["5", "sold"]
        with pytest.raises(SandboxError, match="no tool 'stok'"):
            box.patch(team.agent, "stok")
    assert steps(box) == [("sell", "sold", "live")]


@pytest.mark.parametrize("on", ["tasks", "threads"])
def test_runs_that_overlap_on_one_agent_never_mix(team, tmp_path, on):
    """They begin and end at different times, so switches go in and out under the others."""

    async def play(mode, number):
        calls = [("echo", {"text": f"{number}.{turn}"}) for turn in range(1 + number % 3)]
        with Sandbox(tmp_path / f"{number}.jsonl", mode=mode) as box:
            box.patch(team.agent, writes=[], **team.options)
            if number % 2:
                box.inject("stock", faults.rewrite(lambda count: count + number))
            if on == "threads" and number < 4:
                together.wait(30)
            seen = await team.run(front=[STOCK], asked=calls)
        assert seen == [str(5 + number % 2 * number), *(args["text"] for _, args in calls)]
        assert [step.args for step in box.trace if step.tool == "echo"] == [a for _, a in calls]

    async def on_tasks(mode):
        await asyncio.gather(*(play(mode, number) for number in range(8)))

    before, together = team.tools(), threading.Barrier(4)
    for mode in "record", "replay":
        RAN.clear()
        if on == "tasks":
            asyncio.run(on_tasks(mode))
        else:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(asyncio.run, [play(mode, number) for number in range(8)]))
    assert (RAN, team.tools()) == ([], before)


def test_a_thread_with_no_context_belongs_to_the_only_run_and_is_refused_among_several(team):
    def play():
        return contextvars.Context().run(asyncio.run, team.run(front=[STOCK]))

    with Sandbox() as first:
        first.patch(team.agent)
        assert play() == ["5"]
        with pytest.raises(SandboxError, match="Several sandboxes"), Sandbox() as second:  # noqa: PT012
            second.patch(team.agent)
            play()
        first.errors.clear()
    assert (steps(first), RAN) == ([("stock", 5, "live")], ["stock"])


def test_a_run_that_has_not_patched_the_agent_is_left_alone(team):
    def other_run():
        with Sandbox():
            return asyncio.run(team.run(front=[STOCK]))

    with Sandbox() as box:
        box.patch(team.agent)
        assert contextvars.Context().run(other_run) == ["5"]
    assert not box.trace


def test_a_tool_that_would_go_around_the_sandbox_is_refused_unless_the_others_are_named(team):
    with Sandbox() as box:
        if refused := team.add_other_tools():
            with pytest.raises(SandboxError, match=rf'{refused}.*box\.patch\(agent, "\*"\)'):
                box.patch(team.agent)
        box.patch(team.agent, "*")
        assert asyncio.run(team.run(front=[STOCK])) == ["5"]
    assert len(box.trace) == 1


def test_a_copy_of_the_agent_with_another_model_is_patched_too(team):
    with Sandbox() as box:
        box.patch(team.agent)
        assert asyncio.run(team.run_a_copy(front=[STOCK])) == ["5"]
    assert len(box.trace) == 1
