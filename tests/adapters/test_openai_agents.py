import asyncio
import copy
import json

import pytest
from pydantic import BaseModel

from sandbox import Sandbox, SandboxError, faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.worlds import ObjectWorld
from tests.adapters.loops.openai_agents import CONFIG, build, run, seen_by

# isort: split
from agents import (
    Agent,
    FunctionTool,
    RunContextWrapper,
    Runner,
    ToolOutputText,
    UserError,
    function_tool,
    tool_namespace,
)
from agents.testing import ScriptedModel, assistant_message, function_call

PAY = ("pay", {"amount": 5})


def pay(amount: int) -> str:
    return f"paid {amount}"


def test_the_context_is_seen_by_vary_and_stays_out_of_the_file(cassette):
    @function_tool
    def whoami(ctx: RunContextWrapper[dict]) -> str:
        return ctx.context["name"].title()

    for mode, users in ("record", ["ada", "bo"]), ("replay", ["bo", "ada"]):
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap(
                [whoami], writes=[], vary=lambda call: call.args["context"].context["name"]
            )
            for name in users:
                user = {"name": name, "key": "hunter2"}
                assert run(tools, [("whoami", {})], user=user).texts == [name.title()]
    assert "hunter2" not in cassette.read_text()


def test_an_argument_named_context_is_the_models(cassette):
    @function_tool
    def echo(context: str) -> str:
        return context

    calls = [("echo", {"context": "a"}), ("echo", {"context": "b"})]
    with Sandbox(cassette, mode="record") as box:
        run(box.wrap([echo], writes=[]), calls)
    with Sandbox(cassette) as box:
        assert run(box.wrap([echo]), calls[::-1]).texts == ["b", "a"]


def test_an_injected_error_reads_like_the_tools_own():
    @function_tool
    def fail() -> str:
        raise ValueError("broken")

    with Sandbox() as box:
        box.inject("fail", faults.error(), calls=[1])
        seen = run(box.wrap([fail]), [("fail", {})] * 2)
    assert seen.texts == run([fail], [("fail", {})]).texts * 2


def test_a_tool_that_is_set_to_raise_raises_an_injected_error():
    with Sandbox() as box:
        tools = box.wrap([function_tool(pay, failure_error_function=None)])
        box.inject("pay", faults.timeout())
        with pytest.raises(UserError, match="timed out"):
            run(tools, [PAY])


def test_a_tool_built_by_hand_reports_an_injected_error_and_raises_its_own(cassette):
    async def invoke(ctx: RunContextWrapper, arguments: str) -> str:
        assert type(ctx) is RunContextWrapper
        return str(1 // json.loads(arguments)["by"])

    schema = {"type": "object", "properties": {"by": {"type": "integer"}}}
    divide = FunctionTool("divide", "Divide one.", schema, invoke)
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap([divide])
            box.inject("divide", faults.error(), calls=[1])
            failure, answer = run(tools, [("divide", {"by": 1})] * 2).texts
            assert ("error occurred" in failure, answer) == (True, "1")
            with pytest.raises(UserError, match="by zero"):
                run(tools, [("divide", {"by": 0})])


@pytest.mark.parametrize("arguments", ["{not json", "[1]", "", '{"amount": "five"}'])
def test_bad_arguments_are_reported_as_they_are_unwrapped(cassette, arguments):
    tools, calls = [function_tool(pay)], [("pay", arguments)]
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert run(box.wrap(tools), calls) == run(tools, calls)
        assert box.trace[0].status == "error"


@pytest.mark.parametrize(("amount", "pauses"), [(5, False), (500, True), ("5", True)])
def test_approval_is_asked_for_exactly_when_it_was(cassette, amount, pauses):
    async def is_large(ctx, args, call_id):
        return int(args["amount"]) > 100

    async def approve_all(tools):
        agent = build(tools, [("pay", {"amount": amount})])
        result = await Runner.run(agent, "go", run_config=CONFIG)
        for item in result.interruptions:
            state = result.to_state()
            state.approve(item)
            await Runner.run(agent, state, run_config=CONFIG)
        return bool(result.interruptions), seen_by(agent).texts

    tools = [function_tool(pay, needs_approval=is_large)]
    assert asyncio.run(approve_all(tools)) == (pauses, [f"paid {amount}"])
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert asyncio.run(approve_all(box.wrap(tools))) == (pauses, [f"paid {amount}"])
        assert len(box.trace) == 1


def test_a_copy_of_a_wrapped_tool_is_still_wrapped():
    with Sandbox() as box:
        run([copy.copy(box.wrap(function_tool(pay)))], [PAY])
    assert len(box.trace) == 1


def test_namespaces_keep_tools_of_one_name_apart():
    tools = [
        tool_namespace(name=name, description=name, tools=[function_tool(pay)])[0]
        for name in ("card", "cash")
    ]
    turns = [[function_call(*PAY, call_id=name, namespace=name)] for name in ("card", "cash")]
    model = ScriptedModel([*turns, [assistant_message("done")]])
    with Sandbox() as box:
        agent = Agent("clerk", model=model, tools=box.wrap(tools, writes=["cash.pay"]))
        asyncio.run(Runner.run(agent, "go", run_config=CONFIG))
    steps = [(step.tool, step.write) for step in box.trace]
    assert steps == [("card.pay", False), ("cash.pay", True)]


def test_a_delay_trips_the_tools_timeout():
    async def slow() -> str:
        return "in time"

    with Sandbox() as box:
        box.inject("slow", faults.delay(30))
        (text,) = run(box.wrap([function_tool(slow, timeout=0.01)]), [("slow", {})]).texts
    assert "timed out" in text


def test_text_output_is_cut_as_text():
    @function_tool
    def read() -> ToolOutputText:
        return ToolOutputText(text="a long page of text")

    with Sandbox() as box:
        box.inject("read", faults.truncate(chars=16))
        seen = run(box.wrap([read]), [("read", {})])
    assert seen.texts == [[{"type": "input_text", "text": "a ...[truncated]"}]]


class Page(BaseModel):
    rows: list[int]


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        (faults.empty(), '{"rows":[]}'),
        (faults.empty(None), "None"),
        (faults.truncate(items=1), '{"rows":[1]}'),
        (faults.truncate(chars=16), '{"...[truncated]'),
        (faults.error(), "An error occurred while running the tool."),
    ],
)
def test_faults_reach_the_model_through_a_declared_output_type(cassette, fault, text):
    @function_tool(output_type=Page)
    def page() -> Page:
        return Page(rows=[1, 2, 3, 4])

    with Sandbox(cassette, mode="record") as box:
        run(box.wrap([page]), [("page", {})])
    with Sandbox(cassette) as box:
        box.inject("page", fault)
        assert run(box.wrap([page]), [("page", {})]).texts == [text]


def test_an_agent_as_a_tool_is_one_call(cassette):
    for mode in "record", "replay":
        inner = build([function_tool(pay)], [PAY])
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap([inner.as_tool("clerk", "Ask the clerk.")])
            assert run(tools, [("clerk", {"input": "pay"})]).texts == ["done"]
    assert not inner.model.calls


def test_an_agent_as_a_tool_that_pauses_is_not_recorded_as_an_answer(cassette):
    clerk = build([function_tool(pay, needs_approval=True)], [PAY]).as_tool("clerk", "Ask.")
    with pytest.raises(SandboxError, match="paused"), Sandbox(cassette, mode="record") as box:
        run(box.wrap([clerk], writes=[]), [("clerk", {"input": "pay"})])
    assert not cassette.exists()


def test_key_trace_and_checks_see_the_arguments_as_the_function_gets_them(cassette):
    @function_tool
    def refund(order_id: int, series: int | None = None) -> str:
        return f"refunded {order_id!r}"

    with Sandbox(cassette, mode="record") as box:
        run(box.wrap([refund]), [("refund", {"order_id": "3", "series": None})])
    rule = checks.never("refund", {"order_id": 3})
    assert not Chain(Checkpoint("no refund", rule)).score(box.trace).passed
    with Sandbox(cassette) as box:
        assert run(box.wrap([refund]), [("refund", {"order_id": 3})]).texts == ["refunded 3"]
    assert box.trace[0].args == {"order_id": 3, "series": None}


def test_a_call_that_format_1_stored_unconverted_still_replays(cassette):
    @function_tool
    def show(page: Page, series: int | None = None) -> str:
        return "real"

    line = {"tool": "show", "args": {"page": {"rows": [1]}}, "result": "recorded"}
    cassette.write_text(f'{{"cassette":"tool-sandbox","format":1}}\n{json.dumps(line)}\n')
    with Sandbox(cassette) as box:
        assert run(box.wrap([show]), [("show", line["args"])]).texts == ["recorded"]


def test_extend_hands_the_function_the_real_token(cassette):
    token, world = "9f8e7d6c5b4a39281706f5e4d3c2b1a0", ObjectWorld(dict)

    @function_tool
    def login() -> dict:
        return {"access_token": token}

    @function_tool
    def me(access_token: str) -> bool:
        return access_token == token

    with Sandbox(cassette, mode="record", world=world) as box:
        run(box.wrap([login, me]), [("login", {})])
    with Sandbox(cassette, mode="extend", world=world) as box:
        tools = box.wrap([login, me])
        run(tools, [("login", {})])
        assert token not in str(given := box.trace[0].result)
        assert run(tools, [("me", given)]).texts == ["True"]


def test_a_patched_agent_streams_pauses_for_approval_and_changes_its_context(cassette):
    @function_tool(needs_approval=True)
    def add(ctx: RunContextWrapper[list], item: str) -> str:
        ctx.context.append(item)
        return "added"

    async def shop(agent):
        paused = Runner.run_streamed(agent, "go", context=(cart := []), run_config=CONFIG)
        assert [event async for event in paused.stream_events()]
        (state := paused.to_state()).approve(*paused.interruptions)
        await Runner.run(agent, state, run_config=CONFIG)
        return seen_by(agent).texts, cart

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            box.patch(agent := build([add], [("add", {"item": "bat"})]))
            assert asyncio.run(shop(agent)) == (["added"], ["bat"])
    assert box.trace[0].source == "cassette"
