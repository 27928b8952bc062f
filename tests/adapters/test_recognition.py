"""A framework's object is wrapped properly or refused."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from sandbox import Sandbox, SandboxError
from tests.adapters.loops import langgraph, openai_agents, pydantic_ai, smolagents

# isort: split
from agents import WebSearchTool, handoff
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseToolkit
from langgraph.prebuilt import ToolNode
from pydantic_ai import WebSearchTool as NativeWebSearch
from smolagents import ToolCallingAgent, ToolCollection


class Kit(BaseToolkit):
    def get_tools(self):
        return []


def ping() -> str:
    """Answer."""
    return "pong"


def stand_in(module):
    """An object whose class says that it comes from `module`, which is not installed here."""
    return type("OtherTool", (), {"__module__": module, "__call__": lambda self: "real"})()


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: ToolNode([]), "tools_by_name"),
        (Kit, "get_tools"),
        (lambda: RunnableLambda(str), "Of LangChain"),
        (lambda: langgraph.build([], []), "Of LangChain"),
        (WebSearchTool, "http=True"),
        (lambda: openai_agents.build([], []), "function tools"),
        (lambda: handoff(openai_agents.build([], [])), "function tools"),
        (NativeWebSearch, "http=True"),
        (lambda: pydantic_ai.build([], [])[0], "Of pydantic-ai"),
        (lambda: ToolCollection([]), r"\.tools"),
        (lambda: ToolCallingAgent([], smolagents.Scripted([])), "Of smolagents"),
        (lambda: stand_in("llama_index.core.tools"), "query engine"),
        (lambda: stand_in("google.adk.tools"), "Of Google ADK"),
        (lambda: stand_in("haystack.tools"), "no adapter"),
    ],
)
def test_what_is_not_understood_is_refused_with_advice(make, advice):
    thing = make()
    for shape in thing, [ping, thing], {"thing": thing}:
        with Sandbox() as box, pytest.raises(SandboxError, match=advice):
            box.wrap(shape)


def test_a_holder_has_its_tools_wrapped_and_its_agent_left_alone():
    holder = SimpleNamespace(ping=langgraph.make(ping), agent=langgraph.build([], []))
    with Sandbox() as box:
        wrapped = box.wrap(holder)
        wrapped.ping.invoke({})
    assert (len(box.trace), wrapped.agent) == (1, holder.agent)


@pytest.mark.parametrize("loop", [langgraph, openai_agents, pydantic_ai, smolagents])
def test_a_tool_wrapped_twice_is_one_step(cassette, loop):
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            assert loop.run(box.wrap(box.wrap([loop.make(ping)])), [("ping", {})]).texts == ["pong"]
        assert len(box.trace) == 1


def test_a_projects_own_agents_module_is_no_framework_and_loads_none():
    program = """
import sys, sandbox
Tool = type("FunctionTool", (), {"__module__": "agents.tool", "__call__": lambda self: 1})
with sandbox.Sandbox() as box:
    assert box.wrap(Tool())() == 1
assert not {"agents", "langchain_core", "mcp", "pydantic_ai", "smolagents"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
