"""What a tool reads in its framework's context is matched, and what it changes is replayed."""

import asyncio
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Annotated

import pytest

from sandbox import CassetteMiss, Sandbox, verify
from sandbox.worlds import ObjectWorld
from tests.adapters.loops import langgraph, openai_agents, pydantic_ai, pydantic_ai_toolset

# isort: split
from agents import RunContextWrapper
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.graph import MessagesState
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.store.memory import InMemoryStore
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import DynamicToolset


@dataclass
class Customer:
    name: str
    api_key: str = "dummy"
    db: object = None
    cart: list = field(default_factory=list)


def by_deps(ctx: RunContext[Customer]) -> str:
    return ctx.deps.db and ctx.deps.api_key and ctx.deps.name


def by_context(wrapper: RunContextWrapper[Customer]) -> str:
    return wrapper.context.db and wrapper.context.name


def by_config(config: RunnableConfig) -> str:
    """Name the user."""
    return config["configurable"]["user"].name


def by_runtime(runtime: ToolRuntime) -> str:
    """Name the user."""
    return runtime.tool_call_id and runtime.config["configurable"].get("user").name


def by_asking() -> str:
    """Name the user."""
    return get_config()["configurable"]["user"].name


def dynamic(function):
    return DynamicToolset(lambda ctx: pydantic_ai_toolset.make(function))


@pytest.mark.parametrize(
    ("loop", "make", "function"),
    [
        (pydantic_ai, pydantic_ai.make, by_deps),
        (pydantic_ai, pydantic_ai_toolset.make, by_deps),
        (pydantic_ai, dynamic, by_deps),
        (openai_agents, openai_agents.make, by_context),
        (langgraph, langgraph.make, by_config),
        (langgraph, langgraph.make, by_runtime),
        (langgraph, langgraph.make, by_asking),
    ],
)
@pytest.mark.parametrize("bare", [False, True], ids=["tool", "function"])
def test_another_user_misses_but_a_dummy_key_or_no_client_does_not(
    cassette, loop, make, function, bare
):
    def ask(mode, user):
        with Sandbox(cassette, mode=mode) as box:
            wrapped_first = bare and function is not by_asking
            tool = make(box.wrap(function)) if wrapped_first else box.wrap(make(function))
            return loop.run([tool], [(function.__name__, {})], user=user).texts

    assert ask("record", Customer("ann", "hunter2-hunter2", object())) == ["ann"]
    assert "hunter2" not in cassette.read_text()
    assert ask("replay", Customer("ann")) == ["ann"]
    with pytest.raises(CassetteMiss, match=r"\.name"):
        ask("replay", Customer("bob"))


def test_a_graphs_state_is_matched_and_a_fresh_thread_is_not(cassette):
    class State(MessagesState):
        user: str

    @langgraph.make
    def whoami(state: Annotated[dict, InjectedState], config: RunnableConfig) -> str:
        """Name the user."""
        return config["configurable"]["thread_id"] and state["user"]

    def ask(mode, user):
        with Sandbox(cassette, mode=mode) as box:
            graph = langgraph.build(box.wrap([whoami]), [("whoami", {})], state=State)
            config = {"configurable": {"thread_id": uuid.uuid4().hex[:6]}}
            return graph.invoke({"messages": ["go"], "user": user}, config)["messages"][-2].text

    assert ask("record", "ann") == ask("replay", "ann") == "ann"
    with pytest.raises(CassetteMiss, match=r"state\.user"):
        ask("replay", "bob")


def test_an_agent_that_is_a_tool_is_bound_to_the_whole_context(cassette):
    def ask(mode, name, instructions="Be kind.", read=by_context):
        inner = openai_agents.build([openai_agents.make(read)], [(read.__name__, {})])
        inner.instructions = instructions
        with Sandbox(cassette, mode=mode) as box:
            tools = box.wrap([inner.as_tool("clerk", "Ask the clerk.")])
            openai_agents.run(tools, [("clerk", {"input": "who"})], user=Customer(name))

    ask("record", "ann")
    ask("replay", "ann")
    with pytest.raises(CassetteMiss, match=r"context\.name"):
        ask("replay", "bob")
    with pytest.raises(CassetteMiss, match="instructions"):
        ask("replay", "ann", "Be brief.")
    with pytest.raises(CassetteMiss):
        ask("replay", "ann", read=by_asking)


@pytest.mark.parametrize("loop", [pydantic_ai, openai_agents])
def test_a_change_to_the_context_is_replayed_and_a_catch_up_does_not_repeat_it(cassette, loop):
    world = ObjectWorld(list)

    def add(ctx, item: str) -> int:
        customer = ctx.deps if loop is pydantic_ai else ctx.context
        customer.cart.append(item)
        world.state.append(item)
        return len(customer.cart)

    add.__annotations__["ctx"] = RunContext if loop is pydantic_ai else RunContextWrapper

    def shop(mode, *items):
        with Sandbox(cassette, mode=mode, world=world) as box:
            calls, user = [("add", {"item": item}) for item in items], Customer("ann")
            return loop.run(box.wrap([loop.make(add)]), calls, user=user).texts, user.cart

    assert shop("record", "bat") == shop("replay", "bat") == (["1"], ["bat"])
    for mode in "extend", "replay":
        assert shop(mode, "bat", "cap") == (["1", "2"], ["bat", "cap"])


@pytest.mark.parametrize("writes", [None, ["add"]])
def test_calls_that_change_one_context_at_once_are_replayed_once_each(cassette, writes):
    async def add(ctx: RunContext[Customer], item: str) -> str:
        ctx.deps.cart.append(item)
        await asyncio.sleep(0.01)
        return "added"

    async def model(messages, info):
        calls = [ToolCallPart("add", {"item": item}) for item in ("bat", "cap")]
        return ModelResponse(calls if len(messages) == 1 else [TextPart("done")])

    def shop(mode):
        with Sandbox(cassette, mode=mode) as box:
            agent = Agent(FunctionModel(model), tools=box.wrap([add], writes=writes))
            asyncio.run(agent.run("go", deps=(user := Customer("ann"))))
        return user.cart

    assert shop("record") == shop("replay") == ["bat", "cap"]


def test_what_a_tool_puts_in_a_graphs_store_is_replayed(cassette):
    @langgraph.make
    def remember(fact: str, runtime: ToolRuntime) -> str:
        """Remember a fact."""
        runtime.store.put(("users", "ann"), "notes.txt", {"fact": fact})
        runtime.store.delete(("users", "ann"), "old")
        return "kept"

    for mode in "record", "replay":
        store = InMemoryStore()
        store.put(("users", "ann"), "old", {"fact": "likes coffee"})
        with Sandbox(cassette, mode=mode) as box:
            calls = [("remember", {"fact": "likes tea"})]
            graph = langgraph.build(box.wrap([remember]), calls, store=store)
            asyncio.run(graph.ainvoke({"messages": ["go"]}))
        assert [item.value for item in store.search(("users",))] == [{"fact": "likes tea"}]
    assert box.trace[0].source == "cassette"


@pytest.mark.parametrize(
    ("loop", "function", "name", "holding"),
    [
        (pydantic_ai, by_deps, "ctx", lambda user: SimpleNamespace(deps=user)),
        (openai_agents, by_context, "wrapper", lambda user: SimpleNamespace(context=user)),
        (langgraph, by_config, "config", lambda user: {"configurable": {"user": user}}),
    ],
)
def test_verify_runs_a_tool_with_a_context_once_that_is_supplied(
    cassette, loop, function, name, holding
):
    tools, ann = [loop.make(function)], Customer("ann", db=object())
    with Sandbox(cassette, mode="record") as box:
        loop.run(box.wrap(tools, writes=[]), [(function.__name__, {})], user=ann)
    assert f'supply={{"{name}": ...}}' in str(verify(cassette, tools, writes=[]))
    assert verify(cassette, tools, writes=[], supply={name: holding(ann)}).passed
    other = verify(cassette, tools, writes=[], supply={name: holding(Customer("bob"))})
    assert (len(other.skipped), other.changed) == (1, ())


def test_a_stand_in_gets_the_context_if_it_asks():
    with Sandbox() as box:
        stand_ins = {"by_deps": lambda ctx: ctx.deps.name.upper()}
        tools = box.wrap([pydantic_ai.make(by_deps)], stand_ins=stand_ins)
        assert pydantic_ai.run(tools, [("by_deps", {})], user=Customer("ann")).texts == ["ANN"]
