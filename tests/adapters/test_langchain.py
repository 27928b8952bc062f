import asyncio
import uuid
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from sandbox import CassetteMiss, Sandbox, SandboxError, faults
from sandbox.worlds import ObjectWorld
from tests.adapters.loops.langgraph import build, replies_in, run

# isort: split
from langchain_core.callbacks import BaseCallbackHandler, CallbackManagerForToolRun
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
    tool,
)
from langgraph.config import get_config
from langgraph.graph import MessagesState
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime
from langgraph.types import Command

GO = {"messages": ["go"]}


def call_of(name, call_id="c1", **args):
    return {"type": "tool_call", "name": name, "args": args, "id": call_id}


@tool
def double(number: int) -> int:
    """Twice the number."""
    return 2 * number


class Greeter(BaseTool):
    name: str = "greet"
    description: str = "Greet someone."
    greeted: int = 0

    def _run(self, who: str, run_manager: CallbackManagerForToolRun | None = None) -> str:
        assert run_manager is not None
        self.greeted += 1
        return f"Hello, {who}."


class AsyncGreeter(Greeter):
    async def _arun(self, who: str) -> str:
        self.greeted += 1
        return f"Hello, {who}."


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", [Greeter, AsyncGreeter])
def test_a_subclass_keeps_its_class_and_schema(cassette, kind, asynchronous):
    greeter, calls = kind(), [("greet", {"who": "Ada"})]
    bare = run([kind()], calls)
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            wrapped = box.wrap(greeter)
            assert run([wrapped], calls, asynchronous=asynchronous) == bare
    assert (type(wrapped), greeter.greeted) == (kind, 1)
    assert [step.args for step in box.trace] == [{"who": "Ada"}]


def test_every_way_to_call_a_tool_is_the_same_call(cassette):
    shout = Tool("shout", lambda text: text.upper(), "Shout.")
    with Sandbox(cassette, mode="record") as box:
        box.wrap(shout, writes=[]).invoke("hi")
    with Sandbox(cassette) as box:
        wrapped = box.wrap(shout)
        assert wrapped.run("hi") == wrapped.func("hi") == asyncio.run(wrapped.arun("hi")) == "HI"
        assert wrapped.invoke(call_of("shout", __arg1="hi")).content == "HI"
        assert wrapped.model_copy(update={"description": "Loud."}).invoke("hi") == "HI"
    assert [step.source for step in box.trace] == ["cassette"] * 5


@pytest.mark.parametrize("name", ["colour", "callbacks"])
def test_arguments_that_a_json_schema_does_not_list_stay_in_the_key(name, cassette):
    echo = StructuredTool(name="echo", args_schema={"type": "object"}, func=lambda **args: args)
    with Sandbox(cassette, mode="record") as box:
        box.wrap(echo).invoke({name: 1})
    with pytest.raises(CassetteMiss), Sandbox(cassette) as box:
        box.wrap(echo).invoke({name: 2})


def test_injected_context_is_seen_by_vary_and_stays_out_of_the_file(cassette):
    @tool
    def whoami(
        runtime: ToolRuntime,
        config: RunnableConfig,
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
    ) -> str:
        """Name the user."""
        assert runtime.tool_call_id == call_id == state["messages"][-1].tool_calls[0]["id"]
        return config["configurable"]["user"].title()

    def user(call):
        assert call.args.keys() == {"runtime", "config", "state", "call_id"}
        return call.args["config"]["configurable"]["user"]

    for mode, users in ("record", ["ada", "bo"]), ("replay", ["bo", "ada"]):
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap([whoami], writes=[], vary=user)
            for name in users:
                assert run(tools, [("whoami", {})], user=name).texts == [name.title()]
    assert [step.args for step in box.trace] == [{}, {}]
    assert "call_" not in cassette.read_text()


def test_catch_up_runs_a_write_under_its_own_config(cassette):
    world = ObjectWorld(list)

    @tool
    def sign() -> str:
        """Sign the book."""
        world.state.append(get_config()["configurable"]["user"])
        return "signed"

    @tool
    def read() -> str:
        """Read the book."""
        return " ".join(world.state)

    with Sandbox(cassette, mode="record", world=world) as box:
        run(box.wrap([sign]), [("sign", {})], user="ada")
    with Sandbox(cassette, mode="extend", world=world) as box:
        tools = box.wrap([sign, read])
        run(tools, [("sign", {})], user="ada")
        assert run(tools, [("read", {})], user="bo").texts == ["ada"]


@pytest.mark.parametrize(
    ("fault", "content", "artifact", "status"),
    [
        (faults.delay(0), "a long list of rows", [1, 2], "ok"),
        (faults.empty(), "", None, "empty"),
        (faults.truncate(chars=16), "a ...[truncated]", [1, 2], "ok"),
        (faults.timeout(), "Error: The tool timed out.", None, "error"),
    ],
)
def test_a_fault_hits_the_content_of_a_pair(cassette, fault, content, artifact, status):
    @tool(response_format="content_and_artifact")
    def rows() -> tuple[str, list[int]]:
        """List rows."""
        return "a long list of rows", [1, 2]

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            wrapped = box.wrap(rows, writes=[])
            box.inject("rows", fault, calls=[1])
            broken, whole = wrapped.invoke(call_of("rows")), wrapped.invoke(call_of("rows"))
        assert (broken.content, broken.artifact, box.trace[0].status) == (content, artifact, status)
        assert whole == rows.invoke(call_of("rows"))


class Mood(MessagesState):
    mood: str


@pytest.mark.parametrize(
    "reply",
    [
        lambda text, call_id: ToolMessage(text, tool_call_id=call_id),
        lambda text, call_id: {"role": "tool", "content": text, "tool_call_id": call_id},
    ],
)
def test_a_replayed_command_answers_the_current_call(cassette, reply):
    @tool
    def cheer(runtime: ToolRuntime) -> Command:
        """Cheer up."""
        message = reply("now in a much better mood", runtime.tool_call_id)
        return Command(update={"mood": "glad", "messages": [message]})

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            graph = build(box.wrap([cheer], writes=[]), [("cheer", {})] * 2, state=Mood)
            box.inject("cheer", faults.truncate(chars=17), calls=[2])
            state = graph.invoke(GO)
        texts = [message.text for message in replies_in(state)]
        assert (state["mood"], texts) == (
            "glad",
            ["now in a much better mood", "now...[truncated]"],
        )
    assert "call_" not in cassette.read_text().replace("tool_call_id", "")


def test_a_replayed_handoff_carries_this_runs_messages(cassette):
    @tool
    def hand_over(runtime: ToolRuntime) -> Command:
        """Hand over."""
        reply = ToolMessage("handed over", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [*runtime.state["messages"], reply]})

    def ask(mode, question, **options):
        with Sandbox(cassette, mode=mode) as box:
            graph = build(box.wrap([hand_over], **options), [("hand_over", {})])
            state = graph.invoke({"messages": [question]})
        assert [one.text for one in state["messages"]] == [question, "", "handed over", "done"]

    ask("record", "first")
    ask("replay", "first")
    with pytest.raises(CassetteMiss, match=r'ignore=\["runtime.state.messages"\]'):
        ask("replay", "second")
    ask("replay", "second", ignore=["runtime.state.messages"])


def test_a_returned_error_message_is_an_error_in_the_trace(cassette):
    @tool
    def refuse(call_id: Annotated[str, InjectedToolCallId]) -> ToolMessage:
        """Refuse."""
        return ToolMessage("No.", tool_call_id=call_id, status="error")

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert run(box.wrap([refuse]), [("refuse", {})]).replies == [("No.", True)]
        assert box.trace[0].status == "error"


def test_the_tools_error_handler_words_its_own_and_injected_failures(cassette):
    def fail():
        """Fail."""
        raise ToolException("broken")

    failing = StructuredTool.from_function(fail, handle_tool_error=lambda error: f"Oh: {error}")
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            box.inject("fail", faults.timeout(), calls=[2])
            seen = run(box.wrap([failing]), [("fail", {})] * 2)
        assert seen.replies == [("Oh: broken", True), ("Oh: The tool timed out.", True)]


def test_an_injected_error_is_raised_where_there_is_no_call_to_reply_to():
    with Sandbox() as box:
        wrapped = box.wrap(double)
        box.inject("double", faults.timeout())
        with pytest.raises(TimeoutError):
            wrapped.invoke({"number": 1})


def test_validation_and_callbacks_work_on_replay(cassette):
    class Listener(BaseCallbackHandler):
        def on_tool_end(self, output, **details):
            self.output = output

    with Sandbox(cassette, mode="record") as box:
        box.wrap(double).invoke({"number": 2})
    with Sandbox(cassette) as box:
        wrapped, listener, wrong = box.wrap(double), Listener(), [("double", {"number": "two"})]
        assert run([wrapped], wrong) == run([double], wrong)
        wrapped.invoke({"number": "2"}, {"callbacks": [listener]})
    assert listener.output == 4


def test_a_write_stays_a_write_when_its_copy_is_renamed():
    with Sandbox() as box:
        wrapped = box.wrap(double, writes=["double"])
        wrapped.name = "twice"
        wrapped.invoke({"number": 1})
    assert (box.trace[0].tool, box.trace[0].write) == ("double", True)


def test_a_graph_that_is_already_built_can_be_patched():
    node, calls = ToolNode([double]), [[("double", {"number": n}) for n in range(4)]]
    graph = build(node, calls)
    with Sandbox() as box:
        box.patch(node.tools_by_name)
        graph.invoke(GO)
    assert sorted(step.result for step in box.trace) == [0, 2, 4, 6]
    assert node.tools_by_name["double"] is double


def test_a_class_that_goes_around_its_function_is_refused():
    class Logged(Greeter):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    class Detour(Greeter):
        def invoke(self, input, config=None):
            return "Hello."

    with Sandbox() as box:
        box.wrap(Logged()).invoke("Ada")
        with pytest.raises(SandboxError, match=r"Detour replaces invoke\(\)"):
            box.wrap(Detour())
    assert len(box.trace) == 1


def test_an_id_that_a_default_makes_up_is_a_miss_that_names_the_way_on(cassette):
    class Order(BaseModel):
        ref: uuid.UUID = Field(default_factory=uuid.uuid4)

    order = StructuredTool(name="order", args_schema=Order, func=lambda ref: "placed")
    with Sandbox(cassette, mode="record") as box:
        box.wrap(order).invoke({})
    with pytest.raises(CassetteMiss, match="ignore="), Sandbox(cassette) as box:
        box.wrap(order).invoke({})
    with Sandbox(cassette) as box:
        assert box.wrap(order, ignore=["ref"]).invoke({}) == "placed"


def test_a_key_in_a_default_is_not_written_and_a_dummy_matches(cassette):
    def forecast_with(secret):
        @tool
        def forecast(city: str, api_key: str = secret) -> str:
            """The weather."""
            return "rain"

        return forecast

    for mode, secret in ("record", "hunter2-hunter2"), ("replay", "dummy"):
        with Sandbox(cassette, mode=mode) as box:
            assert box.wrap(forecast_with(secret)).invoke({"city": "Oslo"}) == "rain"
    assert "hunter2" not in cassette.read_text()
