import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, verify
from sandbox.worlds import ObjectWorld
from tests.adapters.loops.google_adk import Scripted, converse, run
from tests.adapters.loops.script import Seen
from tests.format2 import FILES, adk

# isort: split
from google.adk import Agent, Workflow
from google.adk.agents import SequentialAgent
from google.adk.events import Event
from google.adk.runners import InMemoryRunner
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


async def in_user_content(tool_context) -> str:
    return tool_context.user_content.parts[0].text


async def in_events(tool_context) -> str:
    events = tool_context.session.events
    return "".join(part.text or "" for event in events for part in event.content.parts)


async def in_an_artifact(tool_context) -> str:
    return (await tool_context.load_artifact("note")).text


async def in_a_users_artifact(tool_context) -> str:
    return (await tool_context.load_artifact("user:note")).text


async def in_the_names_of_artifacts(tool_context) -> str:
    return (await tool_context.list_artifacts())[0]


async def in_memory(tool_context) -> str:
    return (await tool_context.search_memory("name")).memories[0].content.parts[0].text[-3:]


async def in_a_list_in_the_state(tool_context) -> str:
    return "".join(tool_context.state.to_dict()["names"])


async def in_the_invocation(tool_context) -> str:
    return tool_context.get_invocation_context().user_content.parts[0].text


@pytest.mark.parametrize("read", [tool for name, tool in [*globals().items()] if name[:3] == "in_"])
def test_whatever_a_tool_reads_in_its_context_is_matched(cassette, read):
    def ask(mode, name):
        def at(*places):
            """Another name only where the tool reads, so that no other place gives it away."""
            return name if any(place in read.__name__ for place in places) else "ann"

        async def prepare(runner, **session):
            notes = {"note": at("an_artifact"), "user:note": at("users"), at("names_of"): ""}
            for filename, text in notes.items():
                note = {"filename": filename, "artifact": types.Part(text=text)}
                await runner.artifact_service.save_artifact(**session, **note)
            said = Event(author="user", content=types.UserContent(f"My name is {at('memory')}"))
            await runner.memory_service.add_events_to_memory(**session, events=[said])

        given = {"state": {"names": [at("state")]}, "said": at("content", "events", "invocation")}
        with Sandbox(cassette, mode=mode) as box:
            talk = converse(box.wrap([read]), [(read.__name__, {})], prepare=prepare, **given)
            return asyncio.run(talk)[0].texts

    assert ask("record", "ann") == ask("replay", "ann") == ["ann"]
    with pytest.raises(CassetteMiss):
        ask("replay", "bob")


def test_a_key_that_was_set_to_the_value_that_it_had_is_set_on_replay(cassette):
    def reset(tool_context) -> str:
        """Start again."""
        tool_context.state["step"] = "start"
        return "done"

    def ask(mode, step):
        with Sandbox(cassette, mode=mode) as box:
            run = converse(box.wrap([reset]), [("reset", {})], state={"step": step})
            session = asyncio.run(run)[1]
        return session.state, [event.actions.state_delta for event in session.events]

    recorded = ask("record", "start")
    assert ask("replay", "start") == recorded
    with contextlib.suppress(CassetteMiss):
        assert ask("replay", "paying") == recorded


def test_adding_to_a_memory_in_this_process_is_refused_when_recording(cassette):
    async def keep(tool_context) -> None:
        """Remember this."""
        await tool_context.add_session_to_memory()

    with (
        pytest.raises(SandboxError, match="add_session_to_memory"),
        Sandbox(cassette, mode="record") as box,
    ):
        run(box.wrap([keep]), [("keep", {})])


@pytest.mark.parametrize(
    "around",
    [
        lambda agent: SequentialAgent(name="all", sub_agents=[agent]),
        lambda agent: Workflow(name="all", edges=[("START", agent)]),
    ],
    ids=["sequence", "workflow"],
)
def test_patch_reaches_the_agents_of_a_workflow(cassette, around):
    def ask(mode, user):
        model = Scripted(calls=[("whoami", {})], seen=Seen())
        root = around(Agent(name="clerk", model=model, tools=[whoami]))
        with Sandbox(cassette, mode=mode) as box:
            box.patch(root)
            asyncio.run(InMemoryRunner(root).run_debug("go", user_id=user, quiet=True))
        return [step.result for step in box.trace]

    assert ask("record", "ann") == ask("replay", "ann") == ["ann of None"]
    with pytest.raises(CassetteMiss, match="user_id"):
        ask("replay", "bob")
