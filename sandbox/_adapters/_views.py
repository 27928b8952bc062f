"""A framework's objects as plain data of the same shape, less what is named here as harmless."""

import re
import sys
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

from sandbox._inspect.attributes import attributes_of, by_class, identical, members_of
from sandbox._protocols import Args, IfNamed

_FRAMEWORK = re.compile(
    r"(?:(?P<langchain>langchain(_core|_mcp_adapters)?|langgraph)|(?P<llama_index>workflows\.context)"
    r"|agents|pydantic_ai|google\.adk|mcp|claude_agent_sdk|crewai|llama_index|smolagents|strands"
    r"|agent_framework|agno|autogen(_agentchat|_core)?|dspy|fastmcp|haystack|semantic_kernel)\b"
)
_ALSO_SHOWN = ("openai.", "google.genai.", "starlette.", "langgraph_")  # messages and users
# What differs from run to run or only reports on the run, and is no reason for an answer.
HARMLESS = re.compile(
    r"((run|thread|conversation|invocation|task|interaction|\w*call|provider_response)_)?id"
    r"|\w*timestamp|\w+_time|duration|deadline|history_digest|thought_signature|callbacks"
    r"|(langgraph_)?checkpoint_\w+|provider_(details|url)|(response|usage)_metadata|event_loop_\w+"
    r"|long_running_tool_ids|tracer|telemetry_context|in_flight|pending_messages|parent_ctx"
    r"|stream_writer|heartbeat|emit\w*"
)
_PROGRESS = re.compile(
    r"usage|retries|run_step|context_window_used|langgraph_(step|triggers|path)"
    r"|capabilities|active_capability_ids"
)
_MACHINE = re.compile(r".*(Agent|AgentBase|Llm|\.Model|Tool|Toolset|Capability|Manager)")
_PROPERTIES = "name description model_name system_prompt identity permissions _user"
_MESSAGE_TYPE = re.compile(r"function(_call\w*)?|tool_(call|use)|message|reasoning")
_MESSAGE_IDS = ("id", "call_id", "tool_call_id", "toolUseId", "tracking_id")


@by_class
def homes(kind: type) -> list[str]:
    """Of a class and its ancestors, those that a framework defines, as `package.Class`."""
    is_sdk = "agents.tool_guardrails" in sys.modules  # many a project has an `agents` of its own
    found = ((_FRAMEWORK.match(str(cls.__module__)), cls.__name__) for cls in kind.__mro__)
    return [
        f"{m.lastgroup or m[0]}.{name}" for m, name in found if m and (is_sdk or m[0] != "agents")
    ]


def members(kind: type, sort: type) -> list[str]:
    found = dict(members_of(reversed(kind.__mro__)))
    return [name for name, member in found.items() if type(member) is sort and name[0] != "_"]


def public(value: Any, but: Args) -> Args:
    """An object's public attributes and properties."""
    fields = {k: v for k, v in attributes_of(value).items() if k[0] != "_" and k not in but}
    for name in members(type(value), property):
        if name not in but and not hasattr(getattr(type(value), name).fget, "__deprecated__"):
            with suppress(Exception):  # it has no value in this kind of run
                fields[name] = None if HARMLESS.fullmatch(name) else getattr(value, name)
    return fields


def shown(fields: Args, *, in_agent: bool = False) -> Args:
    def show(name: str, value: Any) -> Any:
        if not _PROGRESS.fullmatch(name):
            return None if HARMLESS.fullmatch(name) else plain(value, in_agent=in_agent)
        if homes(type(value)):
            return SimpleNamespace(**{k: IfNamed(v) for k, v in public(value, {}).items()})
        return IfNamed(plain(value))

    return {name: show(name, value) for name, value in fields.items()}


def plain(value: Any, *, in_agent: bool = False) -> Any:
    """The user's own objects stay themselves. Of a model, a tool or the like, settings show."""
    kind = type(value)
    if kind in (list, tuple):
        items = [plain(item, in_agent=in_agent) for item in value]
        return value if identical(items, value) else kind(items)
    is_theirs = homes(kind) or str(kind.__module__).startswith(_ALSO_SHOWN)
    if kind is dict or (is_theirs and isinstance(value, dict)):
        is_typed = type(value.get("type")) is str and _MESSAGE_TYPE.fullmatch(value["type"])
        ids = _MESSAGE_IDS if is_typed or "toolUseId" in value or "role" in value else ()
        entries = {k: plain(v, in_agent=in_agent) for k, v in value.items() if k not in ids}
        return value if identical(entries.values(), value.values()) else entries
    if not is_theirs or isinstance(value, Enum | str):
        return value
    fields = {name: item for name, item in attributes_of(value).items() if name[0] != "_"}
    is_record = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "model_fields")
    machines = [found[1] for found in map(_MACHINE.fullmatch, homes(kind)) if found]
    is_agent = bool({"Agent", "AgentBase"}.intersection(machines))
    if not is_record or (machines and (in_agent or not is_agent)):
        fields = {name: item for name, item in fields.items() if _is_setting(item)}
    for name in _PROPERTIES.split() if machines or not is_record else ():
        with suppress(Exception):
            if not callable(found := getattr(value, name)):
                fields[name] = found
    fields = copied(shown(fields, in_agent=in_agent or is_agent))
    return SimpleNamespace(**{"kind": kind.__name__} | fields)


def _is_setting(value: Any) -> bool:
    items = value if type(value) in (list, tuple, set) and value else [value]
    return all(isinstance(item, str | int | float) for item in items)


def copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return list(map(copied, value)) if type(value) is list else value
