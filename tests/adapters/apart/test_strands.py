import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, faults
from tests.adapters.loops.strands import build, run

# isort: split
from strands import ToolContext, tool


@tool(context=True)
def greet(tool_context: ToolContext) -> dict:
    """Greet the user."""
    state = tool_context.agent.state
    state.set("greeted", [*state.get("greeted"), tool_context.invocation_state["user"]])
    call = tool_context.tool_use["toolUseId"]
    return {"toolUseId": call, "status": "success", "content": [{"text": "a very warm welcome"}]}


def test_the_context_is_matched_and_the_agents_state_is_replayed(cassette):
    def ask(mode, user):
        with Sandbox(cassette, mode=mode) as box:
            box.inject("greet", faults.truncate(chars=16))
            agent = build(box.wrap([greet]), [("greet", {})], state={"greeted": []})
            agent("go", invocation_state={"user": user})
        return agent.model.seen.texts, agent.state.get()

    assert (
        ask("record", "ann") == ask("replay", "ann") == (["a ...[truncated]"], {"greeted": ["ann"]})
    )
    assert "call_" not in cassette.read_text()
    with pytest.raises(CassetteMiss, match=r"invocation_state\.user"):
        ask("replay", "bob")


def test_a_stream_ends_in_its_result_and_an_objects_tools_are_found(cassette):
    class Kitchen:
        @tool
        async def boil(self):
            """Boil the kettle."""
            yield "warming"
            yield "boiled"

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert run([box.wrap(Kitchen()).boil], [("boil", {})]).texts == ["boiled"]
    assert box.trace[0].source == "cassette"


def test_an_interrupt_is_refused_when_recording(cassette):
    @tool(context=True)
    def delete(tool_context: ToolContext) -> str:
        """Delete it."""
        return tool_context.interrupt("sure")

    with pytest.raises(SandboxError, match="interrupt"), Sandbox(cassette, mode="record") as box:
        run(box.wrap([delete]), [("delete", {})])
