"""A LangGraph agent on a scripted model. The forecast is invented."""

import pytest

from sandbox import faults

pytest.importorskip("langgraph")

from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


@tool
def forecast(city: str) -> str:
    """Tomorrow's weather in a city."""
    return f"Rain in {city}."


def test_retries_after_a_timeout(tool_sandbox):
    call = {"name": "forecast", "args": {"city": "Oslo"}}
    turns = [AIMessage("", tool_calls=[call | {"id": call_id}]) for call_id in ("c1", "c2")]
    model = GenericFakeChatModel(messages=iter([*turns, "Take an umbrella."]))

    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
    graph.add_node("tools", ToolNode(tool_sandbox.wrap([forecast], writes=[])))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    tool_sandbox.inject("forecast", faults.timeout(), calls=[1])

    messages = graph.compile().invoke({"messages": ["Will it rain in Oslo?"]})["messages"]

    assert [(m.status, m.content) for m in messages if m.type == "tool"] == [
        ("error", "Error: The tool timed out."),
        ("success", "Rain in Oslo."),
    ]
