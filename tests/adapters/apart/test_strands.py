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


def test_a_cut_reply_keeps_its_image_whole():
    image = {"image": {"format": "png", "source": {"bytes": b"\x89PNG" + bytes(99)}}}

    @tool
    def chart() -> dict:
        """Draw the sales."""
        return {"status": "success", "content": [{"text": "Sales rose in each region."}, image]}

    with Sandbox() as box:
        box.inject("chart", faults.truncate(chars=20))
        run(box.wrap([chart]), [("chart", {})])
    assert box.trace[0].result["content"] == [{"text": "Sales ...[truncated]"}, image]


def in_messages(tool_context: ToolContext) -> str:
    return tool_context.agent.messages[0]["content"][0]["text"]


def in_all_messages(tool_context: ToolContext) -> str:
    blocks = [block for message in tool_context.agent.messages for block in message["content"]]
    return "".join(block.get("text", "") for block in blocks)


def in_the_prompt(tool_context: ToolContext) -> str:
    return tool_context.agent.system_prompt


def in_a_list(tool_context: ToolContext) -> str:
    return "".join(dict(tool_context.invocation_state)["names"])


@pytest.mark.parametrize("read", [in_messages, in_all_messages, in_the_prompt, in_a_list])
def test_whatever_a_tool_reads_in_its_context_is_matched(cassette, read):
    def ask(mode, name):
        said, prompt, listed = (
            name if place in read.__name__ else "ann" for place in ("messages", "prompt", "list")
        )
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap([tool(read, context=True)])
            agent = build(tools, [(read.__name__, {})], system_prompt=prompt)
            agent(said, invocation_state={"names": [listed]})
        return agent.model.seen.texts

    assert ask("record", "ann") == ask("replay", "ann") == ["ann"]
    with pytest.raises(CassetteMiss):
        ask("replay", "bob")
