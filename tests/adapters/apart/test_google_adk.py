import asyncio
from types import SimpleNamespace

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, verify
from sandbox.worlds import ObjectWorld
from tests.adapters.loops.google_adk import converse, run
from tests.format2 import FILES, adk

# isort: split
from google.adk.tools import FunctionTool, ToolContext
from google.genai import types

ADD = ("add", {"item": "bat"})


@pytest.fixture(params=[FunctionTool, lambda function: function], ids=["tool", "function"])
def make(request):
    return request.param


def whoami(tool_context) -> str:
    """Name the user."""
    return f"{tool_context.user_id} of {tool_context.state.get('team')}"


def test_another_user_or_state_misses(cassette, make):
    def ask(mode, user, team, **others):
        with Sandbox(cassette, mode=mode) as box:
            tools, state = box.wrap([make(whoami)]), {"team": team, **others}
            return asyncio.run(converse(tools, [("whoami", {})], user, state))[0].texts

    assert ask("record", "ann", "red") == ask("replay", "ann", "red", unread=1) == ["ann of red"]
    with pytest.raises(CassetteMiss, match=r"tool_context\.user_id"):
        ask("replay", "bob", "red")
    with pytest.raises(CassetteMiss, match=r"tool_context\.state\.team"):
        ask("replay", "ann", "blue")


def test_verify_takes_a_supplied_context(cassette):
    with Sandbox(cassette, mode="record") as box:
        run(box.wrap([whoami], writes=[]), [("whoami", {})])
    assert 'supply={"tool_context"' in str(verify(cassette, [whoami], writes=[]))
    supply = {"tool_context": SimpleNamespace(user_id="ann", state={})}
    assert verify(cassette, [whoami], writes=[], supply=supply).checked == 1


def test_state_and_actions_are_replayed_and_a_catch_up_changes_them_once(cassette, make):
    world = ObjectWorld(list)

    def add(item: str, context: "ToolContext") -> int:
        """Add to the cart."""
        world.state.append(item)
        context.state["cart"].append(item)
        context.state["count"] = context.state.get("count", 0) + 1
        return context.state["count"]

    def finish(context: ToolContext) -> int:
        """End the turn."""
        context.actions.skip_summarization = True
        return len(world.state)

    def shop(mode, calls):
        with Sandbox(cassette, mode=mode, world=world) as box:
            tools = box.wrap([make(add), make(finish)])
            _, session = asyncio.run(converse(tools, calls, state={"cart": ["cap"]}))
        return session.state, session.events[-1].actions.skip_summarization

    state = {"cart": ["cap", "bat", "bat"], "count": 2}
    assert shop("record", [ADD, ADD]) == shop("replay", [ADD, ADD]) == (state, None)
    for mode in "extend", "replay":
        assert shop(mode, [ADD, ADD, ("finish", {})]) == (state, True)


def test_a_confirmation_is_asked_for_on_replay_and_another_answer_misses(cassette):
    def delete(tool_context: ToolContext) -> str:
        """Delete it."""
        if not tool_context.tool_confirmation:
            tool_context.request_confirmation(hint="Sure?")
            return "asked"
        return "deleted" if tool_context.tool_confirmation.confirmed else "kept"

    def ask(mode, confirmed):
        def answer(events):
            calls = (call for event in events for call in event.get_function_calls())
            (call,) = (call for call in calls if call.name == "adk_request_confirmation")
            reply = {"id": call.id, "name": call.name, "response": {"confirmed": confirmed}}
            return types.Part(function_response=reply)

        with Sandbox(cassette, mode=mode) as box:
            asyncio.run(converse(box.wrap([delete]), [("delete", {})], then=answer))
        return [step.result for step in box.trace]

    assert ask("record", True) == ask("replay", True) == ["asked", "deleted"]
    with pytest.raises(CassetteMiss):
        ask("replay", False)


def test_an_artifact_is_refused_when_recording_since_a_replay_would_lose_it(cassette):
    async def save(tool_context: ToolContext) -> int:
        """Save a note."""
        return await tool_context.save_artifact("note", types.Part(text="hi"))

    with Sandbox() as box:
        assert run(box.wrap([save]), [("save", {})]).texts == ["0"]
    with (
        pytest.raises(SandboxError, match="save_artifact"),
        Sandbox(cassette, mode="record") as box,
    ):
        run(box.wrap([save]), [("save", {})])


def test_a_cassette_of_format_2_replays_and_still_tells_users_apart():
    with Sandbox(FILES / "adk.jsonl") as box:
        assert adk.visit(box) == ({"team": "red", "cart": ["cap", "bat"]}, ["Sure?"], True)
    for other in {"user": "bob"}, {"team": "blue"}:
        with (
            pytest.raises(CassetteMiss, match=next(iter(other))),
            Sandbox(FILES / "adk.jsonl") as box,
        ):
            adk.visit(box, **other)
