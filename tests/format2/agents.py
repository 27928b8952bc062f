"""Tools that read and change a framework's context. The cassettes hold digests of this code."""

import asyncio
from dataclasses import dataclass, field
from typing import Annotated

from tests.adapters.loops import langgraph, openai_agents, pydantic_ai

# isort: split
from agents import RunContextWrapper
from langchain_core.runnables import RunnableConfig
from langgraph.graph import MessagesState
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.store.memory import InMemoryStore
from pydantic_ai import RunContext


@dataclass
class Customer:
    name: str
    cart: list = field(default_factory=list)


class State(MessagesState):
    team: str


def by_deps(ctx: RunContext[Customer]) -> str:
    ctx.deps.cart.append("bat")
    return f"{ctx.deps.name} said {ctx.prompt}"


def by_context(wrapper: RunContextWrapper[Customer]) -> str:
    wrapper.context.cart.append("cap")
    return wrapper.context.name


def by_graph(
    state: Annotated[dict, InjectedState], config: RunnableConfig, runtime: ToolRuntime
) -> str:
    """Remember the user."""
    name = config["configurable"]["name"]
    runtime.store.put(("users",), name, {"team": state["team"]})
    return f"{name} of {state['team']}"


def visit(box, deps="ann", context="ann", name="ann", team="red"):
    """What the three agents saw, and what their tools changed."""
    first, second, store = Customer(deps), Customer(context), InMemoryStore()
    tools = box.wrap(
        [pydantic_ai.make(by_deps), openai_agents.make(by_context), langgraph.make(by_graph)],
        writes=[],
    )
    seen = pydantic_ai.run(tools[:1], [("by_deps", {})], user=first).texts
    seen += openai_agents.run(tools[1:2], [("by_context", {})], user=second).texts
    graph = langgraph.build(tools[2:], [("by_graph", {})], state=State, store=store)
    given = {"messages": ["go"], "team": team}, {"configurable": {"name": name}}
    seen.append(asyncio.run(graph.ainvoke(*given))["messages"][-2].text)
    return seen, first.cart + second.cart, [item.value for item in store.search(("users",))]
