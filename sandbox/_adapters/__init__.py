"""Frameworks' own tools, told by their classes' names. An adapter is loaded on first use."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from sandbox._errors import SandboxError
from sandbox._protocols import Router

Adapter = Callable[[Any, Router], Any]

# A package and one of its classes, to the module here whose `wrap` takes its instances.
_ADAPTERS = {
    ("langchain_core", "BaseTool"): "langchain",
    ("agents", "FunctionTool"): "openai_agents",
    ("pydantic_ai", "Tool"): "pydantic_ai",
    ("pydantic_ai", "AbstractToolset"): "pydantic_ai",
    ("smolagents", "Tool"): "smolagents",
    ("mcp", "Client"): "mcp",
    ("mcp", "ClientSession"): "mcp",
    ("mcp", "ClientSessionGroup"): "mcp",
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
    **dict.fromkeys(
        (
            "agent_framework",
            "agno",
            "autogen",
            "autogen_agentchat",
            "autogen_core",
            "claude_agent_sdk",
            "crewai",
            "dspy",
            "fastmcp",
            "google.adk",
            "haystack",
            "llama_index",
            "semantic_kernel",
            "strands",
        ),
        _NO_ADAPTER,
    ),
}


def adapter_for(tool: object) -> Adapter | None:
    """The function that wraps `tool`, or refuses it, if it belongs to a framework."""
    classes = _framework_classes(tool)
    for known in classes:
        if module := _ADAPTERS.get(known):
            return functools.partial(_adapt, module)
    return functools.partial(_refuse, _REFUSALS[classes[0][0]]) if classes else None


def is_tool(member: object) -> bool:
    """Whether an attribute is a framework's tool, and not the model or agent kept beside them."""
    return any(
        (package, name) in _ADAPTERS or name.endswith("Tool")
        for package, name in _framework_classes(member)
    )


def _framework_classes(tool: object) -> list[tuple[str, str]]:
    homes = ((_package(str(cls.__module__)), cls.__name__) for cls in type(tool).__mro__)
    return [(package, name) for package, name in homes if package in _REFUSALS]


def _package(module: str) -> str:
    first, *rest = module.split(".")
    if first == "agents" and "agents.tool_guardrails" not in sys.modules:
        return ""  # many a project has an `agents` of its own
    return f"google.{rest[0]}" if first == "google" and rest else first


def _adapt(module: str, tool: object, router: Router) -> Any:
    return importlib.import_module(f"{__name__}.{module}").wrap(tool, router)


def _refuse(advice: str, tool: object, router: Router) -> NoReturn:
    kind = type(tool)
    raise SandboxError(f"Can't wrap this {kind.__name__} from {kind.__module__}. {advice}")
