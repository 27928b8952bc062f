"""LangGraph's model-and-ToolNode loop."""

import asyncio

import pytest

from tests.adapters.loops.script import Seen, new_id

pytest.importorskip("langgraph")

from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

make = tool


def build(tools, calls, *, state=MessagesState, **options):
    """`calls` holds a `(name, args)` for each turn, or a list of them to make at once."""
    turns = [
        AIMessage("", tool_calls=[{"name": n, "args": a, "id": new_id()} for n, a in turn])
        for turn in (call if isinstance(call, list) else [call] for call in calls)
    ]
    model = GenericFakeChatModel(messages=iter([*turns, AIMessage("done")]))
    graph = StateGraph(state)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", tools if isinstance(tools, ToolNode) else ToolNode(tools))
    graph.add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition).compile(**options)


def replies_in(state):
    messages = state["messages"]
    asked = [call["id"] for message in messages for call in getattr(message, "tool_calls", ())]
    replies = [message for message in messages if isinstance(message, ToolMessage)]
    assert [reply.tool_call_id for reply in replies] == asked
    return replies


def run(tools, calls, *, user=None, asynchronous=False):
    graph, given = build(tools, calls), ({"messages": ["go"]}, {"configurable": {"user": user}})
    state = asyncio.run(graph.ainvoke(*given)) if asynchronous else graph.invoke(*given)
    return Seen(
        [convert_to_openai_tool(tool) for tool in tools],
        [(reply.text, reply.status == "error") for reply in replies_in(state)],
    )
