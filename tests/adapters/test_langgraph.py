import asyncio

import pytest

from sandbox import CassetteMiss, Sandbox
from sandbox.worlds import ObjectWorld
from tests.adapters.loops.langgraph import build, replies_in

# isort: split
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command, interrupt

THREAD = {"configurable": {"thread_id": "1"}}
REFUND = ("refund", {"amount": 5})


@pytest.fixture
def world():
    return ObjectWorld(list)


@pytest.fixture
def tools(world):
    @tool
    def refund(amount: int) -> str:
        """Refund, if a person says so twice."""
        if not (interrupt(f"Refund {amount}?") and interrupt("Sure?")):
            return "declined"
        world.state.append(amount)
        return "refunded"

    @tool
    def total() -> int:
        """Add up the refunds."""
        return sum(world.state)

    return [refund, total]


def converse(graph, answers, *, by_id=False, asynchronous=False):
    """The questions that the graph paused on, and then the tools' replies."""
    invoke = (lambda *given: asyncio.run(graph.ainvoke(*given))) if asynchronous else graph.invoke
    state, questions = invoke({"messages": ["go"]}, THREAD), []
    for answer in answers:
        (question,) = state["__interrupt__"]
        questions.append(question.value)
        state = invoke(Command(resume={question.id: answer} if by_id else answer), THREAD)
    return questions, [reply.text for reply in replies_in(state)]


def graph_of(tools, *calls):
    return build(tools, calls, checkpointer=InMemorySaver())


@pytest.mark.parametrize("options", [{}, {"by_id": True}, {"asynchronous": True}], ids=str)
def test_a_replay_pauses_where_the_tool_did(cassette, world, tools, options):
    bare = converse(graph_of(tools, REFUND), [True, True], **options)
    assert bare == (["Refund 5?", "Sure?"], ["refunded"])
    files = set()
    for mode in "record", "record", "replay":
        world.reset()
        with Sandbox(cassette, mode=mode) as box:
            graph = graph_of(box.wrap(tools, writes=["refund"]), REFUND)
            assert converse(graph, [True, True], **options) == bare
        assert [step.args.get("*resume") for step in box.trace] == [None, [True], [True, True]]
        files.add(cassette.read_bytes())
    assert (world.state, len(files)) == ([], 1)


def test_another_answer_is_another_call(cassette, world, tools):
    def talk(mode, answers):
        with Sandbox(cassette, mode=mode, world=world) as box:
            return converse(graph_of(box.wrap(tools), REFUND), answers)[1]

    assert talk("record", [True, True]) == ["refunded"]
    with pytest.raises(CassetteMiss, match="resume"):
        talk("replay", [True, False])
    assert talk("extend", [True, False]) == talk("replay", [True, False]) == ["declined"]


def test_catch_up_repeats_a_write_that_needed_answers(cassette, world, tools):
    with Sandbox(cassette, mode="record", world=world) as box:
        converse(graph_of(box.wrap(tools), REFUND), [True, True])
    with Sandbox(cassette, mode="extend", world=world) as box:
        graph = graph_of(box.wrap(tools), REFUND, ("total", {}))
        assert converse(graph, [True, True])[1] == ["refunded", "5"]


def test_a_graph_may_be_resumed_in_another_sandbox(tools):
    saver, given = InMemorySaver(), {"messages": ["go"]}
    for calls in [REFUND], [], []:
        with Sandbox() as box:
            state = build(box.wrap(tools), calls, checkpointer=saver).invoke(given, THREAD)
        given = Command(resume=True)
    assert [reply.text for reply in replies_in(state)] == ["refunded"]


def test_each_call_in_a_subgraph_waits_for_its_own_answers(cassette, tools):
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            outer = StateGraph(MessagesState).add_edge(START, "clerk")
            outer.add_node("clerk", build(box.wrap(tools), [REFUND, REFUND]))
            said = converse(outer.compile(InMemorySaver()), [True, True, False])
        assert said == (["Refund 5?", "Sure?", "Refund 5?"], ["refunded", "declined"])


@pytest.mark.parametrize("passing", ["nothing", "config", "runtime"])
def test_a_graph_inside_the_tool_can_ask_too(cassette, tools, passing):
    inner = build(tools, [REFUND])

    @tool
    def delegate(config: RunnableConfig, runtime: ToolRuntime) -> str:
        """Ask the clerk."""
        given = {"config": config, "runtime": runtime.config}.get(passing)
        return replies_in(inner.invoke({"messages": ["go"]}, given))[0].text

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            graph = graph_of(box.wrap([delegate]), ("delegate", {}))
            assert converse(graph, [True, True]) == (["Refund 5?", "Sure?"], ["refunded"])
