"""Frameworks' own objects, told by their classes' names. An adapter is loaded on first use."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NoReturn

from sandbox._adapters._agents import Patch, near
from sandbox._adapters._contexts import context_parameters
from sandbox._adapters._views import homes
from sandbox._errors import SandboxError
from sandbox._protocols import Router

# A class, to the function here that wraps its instances.
_TOOLS = {
    "langchain.BaseTool": "langchain.wrap",
    "agents.FunctionTool": "openai_agents.wrap",
    "pydantic_ai.Tool": "pydantic_ai.wrap",
    "pydantic_ai.AbstractToolset": "pydantic_ai.wrap_toolset",
    "mcp.Client": "mcp.wrap",
    "mcp.ClientSession": "mcp.wrap",
    "claude_agent_sdk.SdkMcpTool": "function_tools.claude_agent_sdk",
    "crewai.BaseTool": "function_tools.crewai",
    "crewai.CrewStructuredTool": "function_tools.crewai",
    "google.adk.FunctionTool": "function_tools.google_adk",
    "llama_index.FunctionTool": "function_tools.llama_index",
    "smolagents.Tool": "function_tools.smolagents",
    "strands.DecoratedFunctionTool": "function_tools.strands",
}
# And to the one that finds their tools.
_AGENTS = {
    "agents.AgentBase": "openai_agents.seats",
    "pydantic_ai.AbstractAgent": "pydantic_ai.seats",
    "google.adk.BaseNode": "function_tools.google_adk_seats",
    "google.adk.BaseAgent": "function_tools.google_adk_seats",
}
# For each adapter that imports its framework: the distribution, and the first version that works.
_VERSIONS = {
    "langchain": ("langchain-core", "1.0.7"),
    "openai_agents": ("openai-agents", "0.28"),
    "pydantic_ai": ("pydantic-ai-slim", "2.82"),
    "mcp": ("mcp", "2.4"),
}
_HOSTED = "or box.patch an agent. A hosted tool runs at the provider, so http=True records it."
_SERVER = "or put `sandbox mcp` before an MCP server."
# A framework's other objects would pass for a function or a holder of methods.
_ADVICE = {
    "langchain": "Of LangChain, pass tools, such as toolkit.get_tools(). For a ToolNode "
    "that is already built, use box.patch(node.tools_by_name).",
    "agents": f"Of the OpenAI Agents SDK, pass function tools, {_HOSTED}",
    "pydantic_ai": f"Of pydantic-ai, pass a Tool or a toolset, {_HOSTED}",
    "google.adk": f"Of Google ADK, pass functions and FunctionTools, box.patch an agent, {_SERVER}",
    "smolagents": "Of smolagents, pass tools, such as a collection's .tools.",
    "mcp": f"Of MCP, pass a Client, or for a group each of its sessions, {_SERVER}",
    "claude_agent_sdk": "Of the Claude Agent SDK, pass @tool functions.",
    "crewai": "Of CrewAI, pass tools.",
    "llama_index": "Of LlamaIndex, pass FunctionTools, such as one that asks a query engine.",
    "strands": f"Of Strands, pass @tool functions, {_SERVER}",
}
_NO_ADAPTER = "That framework has no adapter: wrap the plain functions, and make tools of those."


def adapter_for(tool: object) -> Callable[[Any, Router], Any] | None:
    """The function that wraps `tool`, or refuses it, if it belongs to a framework."""
    if adapter := _find(_TOOLS, tool):
        return adapter
    if context_parameters(tool):
        return functools.partial(_adapt, "function_tools.function")
    return _refuse if homes(type(tool)) else None


def is_tool(member: object) -> bool:
    """Whether an attribute is a framework's tool, and not the model or agent kept beside them."""
    is_named = any(home.endswith("Tool") for home in homes(type(member)))
    return bool(is_named or _find(_TOOLS, member) or context_parameters(member))


def patch_for(
    agent: object, names: tuple[str, ...], router: Router
) -> Callable[[], AbstractContextManager[None]] | None:
    """For an agent, the block in which its tools are wrapped, and those of all that it leads to."""
    if not _find(_AGENTS, agent):
        return None
    found = (seats(each, router, names) for each in near(agent) if (seats := _find(_AGENTS, each)))
    return Patch([seat for seats in found for seat in seats], router).in_place


def load(adapter: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{adapter}")
    except ImportError as error:
        from importlib.metadata import version

        package, first = _VERSIONS[adapter]
        raise SandboxError(
            f"tool-sandbox works with {package}>={first}, and this environment has "
            f"{version(package)}. Upgrade it, or wrap the plain functions."
        ) from error


def _find(table: dict[str, str], value: object) -> Callable[..., Any] | None:
    found = next(filter(None, map(table.get, homes(type(value)))), None)
    return functools.partial(_adapt, found) if found else None


def _adapt(adapter: str, *given: object) -> Any:
    module, function = adapter.split(".")
    return getattr(load(module), function)(*given)


def _refuse(tool: object, router: Router) -> NoReturn:
    advice = _ADVICE.get(homes(type(tool))[0].rpartition(".")[0], _NO_ADAPTER)
    raise SandboxError(f"Can't wrap this {type(tool).__name__}. {advice}")
