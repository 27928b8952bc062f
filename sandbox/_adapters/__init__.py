"""Frameworks' own tools, told by their classes' names. An adapter is loaded on first use."""

import functools
import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NoReturn

from sandbox._adapters._agents import Patch, Seat, near
from sandbox._adapters._contexts import context_parameters, home_of
from sandbox._errors import SandboxError
from sandbox._protocols import Router

Adapter = Callable[[Any, Router], Any]

# A package and one of its classes, to the function here that takes its instances.
_ADAPTERS = {
    ("langchain_core", "BaseTool"): "langchain.wrap",
    ("agents", "FunctionTool"): "openai_agents.wrap",
    ("pydantic_ai", "Tool"): "pydantic_ai.wrap",
    ("pydantic_ai", "AbstractToolset"): "pydantic_ai.wrap",
    ("mcp", "Client"): "mcp.wrap",
    ("mcp", "ClientSession"): "mcp.wrap",
    ("mcp", "ClientSessionGroup"): "mcp.wrap",
    ("claude_agent_sdk", "SdkMcpTool"): "function_tools.claude_agent_sdk",
    ("crewai", "BaseTool"): "function_tools.crewai",
    ("crewai", "CrewStructuredTool"): "function_tools.crewai",
    ("google.adk", "FunctionTool"): "function_tools.google_adk",
    ("llama_index", "FunctionTool"): "function_tools.llama_index",
    ("smolagents", "Tool"): "function_tools.smolagents",
    ("strands", "DecoratedFunctionTool"): "function_tools.strands",
}

# The same for agents, to the function that finds their tools.
_AGENTS = {
    ("agents", "AgentBase"): "openai_agents.seats",
    ("pydantic_ai", "AbstractAgent"): "pydantic_ai.seats",
    ("google.adk", "BaseNode"): "function_tools.google_adk_seats",
    ("google.adk", "BaseAgent"): "function_tools.google_adk_seats",
}

# For each adapter that imports its framework: the distribution, and the versions that work.
_VERSIONS = {
    "langchain": ("langchain-core", ">=1.0.7"),
    "openai_agents": ("openai-agents", ">=0.28"),
    "pydantic_ai": ("pydantic-ai-slim", ">=2.82"),
    "mcp": ("mcp", ">=2.4"),
}

_LANGCHAIN = (
    "Of LangChain, pass tools, and build the agent from the wrapped ones: "
    "ToolNode(box.wrap(tools)), or box.wrap(toolkit.get_tools()). For a ToolNode that is "
    "already built, use box.patch(node.tools_by_name)."
)
_NO_ADAPTER = (
    "That framework has no adapter: wrap the plain functions, and build its tools from those."
)

# Their other objects would pass for a function or a holder of methods, and be wrapped wrongly.
_REFUSALS = {
    "langchain_core": _LANGCHAIN,
    "langchain": _LANGCHAIN,
    "langchain_mcp_adapters": _LANGCHAIN,
    "langgraph": _LANGCHAIN,
    "agents": (
        "Of the OpenAI Agents SDK, pass function tools, and give the agent the rest as they are. "
        "A hosted tool runs at the provider, so http=True records it. For a tool that runs here, "
        "such as a shell, wrap the function or object that it calls."
    ),
    "pydantic_ai": (
        "Of pydantic-ai, pass a Tool or a toolset, and build the agent from those. A native tool "
        "runs at the provider, so http=True records it."
    ),
    "smolagents": (
        "Of smolagents, pass tools, such as a collection's .tools, and build the agent from those."
    ),
    "mcp": "Of MCP, pass a Client or a ClientSession, or put `sandbox mcp` before the server.",
    "claude_agent_sdk": (
        "Of the Claude Agent SDK, pass @tool functions, and make the server from the wrapped ones."
    ),
    "crewai": "Of CrewAI, pass tools, and build the agents from the wrapped ones.",
    "google.adk": (
        "Of Google ADK, pass functions and FunctionTools, and give the agent the rest as they are. "
        "Put `sandbox mcp` before a toolset's MCP server."
    ),
    "llama_index": (
        "Of LlamaIndex, pass FunctionTools. For a query engine or a retriever, make one from a "
        "function that asks it."
    ),
    "strands": (
        "Of Strands, pass @tool functions, and give the agent the rest as they are. Put "
        "`sandbox mcp` before an MCP server."
    ),
    **dict.fromkeys(
        (
            "agent_framework",
            "agno",
            "autogen",
            "autogen_agentchat",
            "autogen_core",
            "dspy",
            "fastmcp",
            "haystack",
            "semantic_kernel",
        ),
        _NO_ADAPTER,
    ),
}


def adapter_for(tool: object) -> Adapter | None:
    """The function that wraps `tool`, or refuses it, if it belongs to a framework."""
    classes = _framework_classes(tool)
    for known in classes:
        if adapter := _ADAPTERS.get(known):
            return functools.partial(_adapt, adapter)
    if context_parameters(tool):
        return functools.partial(_adapt, "function_tools.function")
    return functools.partial(_refuse, _REFUSALS[classes[0][0]]) if classes else None


def is_tool(member: object) -> bool:
    """Whether an attribute is a framework's tool, and not the model or agent kept beside them."""
    return bool(context_parameters(member)) or any(
        (package, name) in _ADAPTERS or name.endswith("Tool")
        for package, name in _framework_classes(member)
    )


def patch_for(
    agent: object, names: tuple[str, ...], router: Router
) -> Callable[[], AbstractContextManager[None]] | None:
    """For an agent, the block in which its tools are wrapped, and those of all that it leads to."""
    if _AGENTS.keys().isdisjoint(_framework_classes(agent)):
        return None
    seats: list[Seat] = []
    for each in near(agent):
        if finder := next(filter(None, map(_AGENTS.get, _framework_classes(each))), None):
            seats += _adapt(finder, each, router, names)
    return Patch(seats, router).in_place


def load(adapter: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{adapter}")
    except ImportError as error:
        package, versions = _VERSIONS[adapter]
        raise SandboxError(
            f"tool-sandbox works with {package}{versions}, and this environment has "
            f"{importlib.metadata.version(package)}. Upgrade it, or wrap the plain functions."
        ) from error


def _framework_classes(tool: object) -> list[tuple[str, str]]:
    homes = [home for home in map(home_of, type(tool).__mro__) if home[0] in _REFUSALS]
    is_sdk = "agents.tool_guardrails" in sys.modules  # many a project has an `agents` of its own
    return [home for home in homes if home[0] != "agents" or is_sdk]


def _adapt(adapter: str, *given: object) -> Any:
    module, function = adapter.split(".")
    return getattr(load(module), function)(*given)


def _refuse(advice: str, tool: object, router: Router) -> NoReturn:
    kind = type(tool)
    raise SandboxError(f"Can't wrap this {kind.__name__} from {kind.__module__}. {advice}")
