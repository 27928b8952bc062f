import asyncio

import pytest
from pydantic import BaseModel

from sandbox import Sandbox, SandboxError, faults
from tests.adapters.loops import pydantic_ai_toolset
from tests.adapters.loops.pydantic_ai import build, run

# isort: split
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    CombinedToolset,
    DeferredToolRequests,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
)
from pydantic_ai.capabilities import Capability
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import DynamicToolset

PAY = ("pay", {"amount": 5})


@pytest.fixture(params=[Tool, pydantic_ai_toolset.make], ids=["tool", "toolset"])
def make(request):
    return request.param


def pay(amount: int) -> str:
    return f"paid {amount}"


def test_the_context_is_seen_by_vary_and_stays_out_of_the_file(cassette, make):
    def whoami(ctx: RunContext[dict]) -> str:
        return ctx.deps["name"].title()

    for mode, users in ("record", ["ada", "bo"]), ("replay", ["bo", "ada"]):
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap(
                [make(whoami)], writes=[], vary=lambda call: call.args["context"].deps["name"]
            )
            for name in users:
                user = {"name": name, "key": "hunter2"}
                assert run(tools, [("whoami", {})], user=user).texts == [name.title()]
    assert "hunter2" not in cassette.read_text()


def test_a_retry_stays_a_retry_whether_real_replayed_or_injected(cassette, make):
    def picky() -> str:
        raise ModelRetry("Say please.")

    tools, calls = [make(picky)], [("picky", {})]
    bare = run(tools, calls)
    for mode in "record", "replay", "live":
        with Sandbox(cassette, mode=mode) as box:
            if mode == "live":
                box.inject("picky", faults.error(ModelRetry("Say please.")))
            assert run(box.wrap(tools), calls) == bare


def pause_and_resume(tools, **decisions):
    """What the run paused on, and what the model was told once it was resumed."""
    agent, seen = build(tools, [PAY], output_type=[str, DeferredToolRequests])
    first = asyncio.run(agent.run("go"))
    paused = first.output
    (call,) = paused.approvals + paused.calls
    results = paused.build_results(**{k: {call.tool_call_id: v} for k, v in decisions.items()})
    asyncio.run(agent.run(message_history=first.all_messages(), deferred_tool_results=results))
    return list(paused.metadata.values()), seen.texts


def test_a_call_that_asks_for_approval_never_gets_the_approved_answer(cassette, make):
    def pay(ctx: RunContext, amount: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "large"})
        return f"paid {amount}"

    for mode, times in ("record", 1), ("replay", 2):
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap([make(pay)], writes=[])
            for _ in range(times):
                assert pause_and_resume(tools, approvals=True) == ([{"why": "large"}], ["paid 5"])


@pytest.mark.parametrize(
    "tool",
    [
        Tool(pay, requires_approval=True),
        FunctionToolset([pay], requires_approval=True),
        FunctionToolset([pay]).approval_required(),
    ],
    ids=["tool", "toolset", "wrapper"],
)
def test_a_declared_approval_is_asked_for_on_replay(cassette, tool):
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert pause_and_resume(box.wrap([tool]), approvals=True)[1] == ["paid 5"]


def test_a_deferred_call_is_deferred_on_replay(cassette, make):
    def pay(amount: int) -> str:
        raise CallDeferred({"job": 7})

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap([make(pay)])
            assert pause_and_resume(tools, calls="later") == ([{"job": 7}], ["later"])


def test_a_fault_hits_the_value_of_a_tool_return(cassette, make):
    def rows() -> ToolReturn[list[int]]:
        return ToolReturn([1, 2, 3], metadata=["a", "b"])

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            box.inject("rows", faults.truncate(items=1), calls=[1])
            box.inject("rows", faults.empty(), calls=[2])
            run(box.wrap([make(rows)]), [("rows", {})] * 2)
        assert [step.result for step in box.trace] == [ToolReturn([1], metadata=["a", "b"]), []]


def test_models_go_in_and_come_back_as_models(cassette, make):
    class Point(BaseModel):
        x: int

    def mirror(point: Point) -> Point:
        return Point(x=-point.x)

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert run(box.wrap([make(mirror)]), [("mirror", {"x": 1})]).texts == ['{"x":-1}']
    assert box.trace[0].result == Point(x=-1)


def test_options_use_the_names_that_the_model_sees():
    toolset = CombinedToolset(
        [FunctionToolset([pay]).prefixed("card"), FunctionToolset([pay]).renamed({"tip": "pay"})]
    )
    calls = [("card_pay", {"amount": 1}), ("tip", {"amount": 2})]
    with Sandbox() as box:
        assert run([box.wrap(toolset, writes=["card_pay"])], calls) == run([toolset], calls)
    assert [(step.tool, step.write) for step in box.trace] == [("card_pay", True), ("tip", False)]


def test_tools_that_appear_during_the_run_are_wrapped(cassette):
    toolset = DynamicToolset(lambda ctx: FunctionToolset([pay]))
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert run([box.wrap(toolset, writes=["pay"])], [PAY]).texts == ["paid 5"]
    assert (box.trace[0].source, box.trace[0].write) == ("cassette", True)


def test_two_toolsets_found_at_run_time_may_not_share_a_name():
    with Sandbox() as box:
        ours, theirs = (box.wrap(DynamicToolset(lambda _: FunctionToolset([pay]))) for _ in "ab")
        run([ours], [PAY])
        with pytest.raises(SandboxError, match="Two different tools"):
            run([theirs], [PAY])
        box.errors.clear()


def test_a_misspelled_write_is_refused_once_the_tools_appear():
    toolset = DynamicToolset(lambda ctx: FunctionToolset([pay]))
    with pytest.raises(SandboxError, match="Did you mean 'pay'"), Sandbox() as box:
        run([box.wrap(toolset, writes=["pays"])], [PAY])


def test_patch_reaches_a_capabilitys_tools_and_those_of_an_override(cassette):
    def tip() -> str:
        return "tipped"

    agent = Agent(TestModel(), capabilities=[Capability(tools=[pay])])
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box, agent.override(tools=[tip]):
            box.patch(agent, writes=[])
            asyncio.run(agent.run("go"))
    assert {(step.tool, step.source) for step in box.trace} == {
        ("pay", "cassette"),
        ("tip", "cassette"),
    }


def test_a_patched_tool_that_runs_another_agent_is_one_step(cassette):
    clerk = Agent(TestModel(), tools=[pay])

    async def delegate(ctx: RunContext) -> str:
        return (await clerk.run("go", usage=ctx.usage)).output

    agent = Agent(TestModel(), tools=[delegate])
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            box.patch(agent)
            assert "paid 0" in asyncio.run(agent.run("go")).output
    assert [(step.tool, step.source) for step in box.trace] == [("delegate", "cassette")]
