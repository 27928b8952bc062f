"""One message, as any model API or framework writes it, in parts that are the same for all.

No option names the format, since each message shows its own, as JSON or as a library's object.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "ai", "model"], "assistant"),
    **dict.fromkeys(["tool", "function"], "tool"),
}
_TEXTS = ("text", "input_text", "output_text", "refusal")
_CALLS = ("function_call", "custom_tool_call", "tool_use", "tool_call", "invalid_tool_call")
_RESULTS = (
    *("function_call_output", "custom_tool_call_output", "function_response"),
    *("tool_result", "tool_return", "tool_call_response"),
)
_FAILED = ("error", "failed", "denied", "interrupted", "retried", "skipped")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_VALUES = ("output", "response", "result", "content")
_USAGES = ("usage", "usage_metadata", "token_usage")
_TOKENS = re.compile(r"(prompt|completion|output|(cache_\w+_)?input)_tokens")
_HOSTED = re.compile(r".+_(call|tool_use)|mcp_approval_request|executable_code")
_CALL_LIKE = re.compile(r"(tool|function)[_-]?(call|use|invocation)s?$", re.IGNORECASE)
# The Claude Agent SDK's objects say what they are only by their class.
_CLASSES = {
    "AssistantMessage": {"role": "assistant"},
    "UserMessage": {"role": "user"},
    "ToolUseBlock": {"type": "tool_use"},
    "ToolResultBlock": {"type": "tool_result"},
}


class Said(NamedTuple):
    role: str
    text: str


class Asked(NamedTuple):
    id: str | None
    tool: str
    args: dict[str, Any]


class Told(NamedTuple):
    id: str | None
    tool: str | None
    value: Any
    failed: bool


class LeftOut(NamedTuple):
    what: str


class Unreadable(NamedTuple):
    why: str


Part = Said | Asked | Told | LeftOut | Unreadable


class Item(NamedTuple):
    """One entry in a list of messages."""

    parts: list[Part]
    id: str | None = None
    tokens: int | None = None


def is_message(value: object) -> bool:
    return _is_plain_message(_unwrapped(value))


def _is_plain_message(message: dict[str, Any]) -> bool:
    return str(message.get("role")) in _ROLES or _kind(message) in _CALLS + _RESULTS


def is_from_model(part: Part) -> bool:
    return isinstance(part, Asked) or (isinstance(part, Said) and part.role == "assistant")


def read_item(value: object) -> Item:
    message = _unwrapped(value)
    if not message and not isinstance(value, Mapping):
        return Item([Unreadable(f"Expected `object`, got `{type(value).__name__}`")])
    tokens = None  # any other record, such as a run's result, repeats its messages' usage
    if "role" in message:
        parts, tokens = list(_message(message)), _tokens(message)
    elif holds_call(message) and not is_message(message) and not _HOSTED.fullmatch(_kind(message)):
        parts = [LeftOut(f"{_kind(message) or 'other'} record, which seems to hold a call")]
    else:
        parts = list(_block(message, "assistant"))
    return Item([] if message.get("partial") else parts, _text_of(message, "id"), tokens)


def holds_call(value: object) -> bool:
    """Whether JSON in no known format looks as if there were a call in it."""
    if isinstance(value, list):
        return any(map(holds_call, value))
    return isinstance(value, dict) and any(
        (_CALL_LIKE.search(str(key)) and isinstance(inner, dict | list) and inner)
        or (key in ("type", "role", "from") and _CALL_LIKE.search(str(inner)))
        or holds_call(inner)
        for key, inner in value.items()
    )


def fields_of(value: object) -> dict[str, Any]:
    """A mapping's or an object's own fields, in snake case, less those that hold nothing."""
    if dataclasses.is_dataclass(value):
        own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = _CLASSES.get(type(value).__name__, {}) | own
    elif not isinstance(value, Mapping):
        value = getattr(value, "__dict__", {}) | (getattr(value, "model_extra", None) or {})
    assert isinstance(value, Mapping)
    return {_snake(k): v for k, v in value.items() if v is not None or k == "content"}


@lru_cache(4096)
def _snake(name: object) -> str:
    return re.sub(r"(?<=[a-z])[A-Z]", lambda match: f"_{match[0].lower()}", str(name))


def _unwrapped(value: object) -> dict[str, Any]:
    """The message inside a response, an event or a serialized object, with their usage."""
    if isinstance(value, tuple) and len(value) == 2:
        return {"role": value[0], "content": value[1]}
    outer = fields_of(value)
    match outer:
        case {"role": role}:
            return outer | {"role": str(getattr(role, "value", role)).lower()}
        case {"kind": "request" | "response" as kind, "parts": list()}:  # pydantic-ai
            return outer | {"role": "user" if kind == "request" else "assistant"}
        case {"output": list(items)} if "usage" in outer or outer.get("object") == "response":
            return outer | {"role": "assistant", "content": items}
        case {"type": str(kind), "content": _} if _langchain_role(kind) in _ROLES:
            return outer | {"role": _langchain_role(kind)}
        case {"lc": _, "id": [*_, str(name)], "kwargs": dict(kwargs)}:
            inner: Any = {"type": name, **kwargs}
        case (
            {"raw_item": inner}
            | {"choices": [inner, *_]}
            | {"candidates": [inner, *_]}
            | {"message": inner}
            | {"output": {"message": inner}}
            | {"type": _, "data": inner}
        ):
            pass
        case {"content": inner} if "parts" in fields_of(inner):
            pass
        case _:
            return outer
    kept = {name: outer[name] for name in (*_USAGES, "id", "partial") if name in outer}
    inner = _unwrapped(inner)
    return kept | inner if _is_plain_message(inner) or "raw_item" in outer else outer


def _langchain_role(kind: str) -> str:
    return kind.removesuffix("Chunk").removesuffix("Message").lower()


def _kind(block: dict[str, Any]) -> str:
    return str(block.get("part_kind") or block.get("type") or "").replace("-", "_")


def _message(message: dict[str, Any]) -> Iterator[Part]:
    role = _ROLES.get(str(message["role"]))
    if role is None:
        yield Unreadable(f"the role {message['role']!r} is none of {', '.join(_ROLES)}")
        return
    content = message.get("content") or message.get("parts") or message.get("refusal")
    blocks = content if isinstance(content, list | tuple) else [content]
    parts = [part for block in blocks for part in _block(block, role)]
    if role == "tool":
        results: list[Part] = [part for part in parts if isinstance(part, Told)]
        yield from results or [_told(message)]
        return
    for speaker in "system", "user", "assistant":
        if texts := [p.text for p in parts if isinstance(p, Said) and p.role == speaker]:
            yield Said(speaker, text := ("" if speaker == "assistant" else "\n").join(texts))
            if speaker == "assistant" and "<tool_call>" in text:
                yield LeftOut("call that the model wrote as text")
    # LangChain lists its calls, and keeps the provider's blocks for them too.
    listed = list(_listed(message)) or list(_listed(fields_of(message.get("additional_kwargs"))))
    twins = {call.id for call in listed if isinstance(call, Asked)}
    for part in parts:
        twin = isinstance(part, Asked) and twins and (part.id is None or part.id in twins)
        if not (twin or isinstance(part, Said)):
            yield part
    yield from listed
    for name in message.keys() - {"tool_calls", "invalid_tool_calls", "function_call"}:
        unread = name == "blocks" or (_CALL_LIKE.search(name) and not listed)
        if unread and isinstance(message[name], dict | list) and message[name]:
            yield Unreadable(f'"{name}" is in no format that can be read')


def _listed(message: dict[str, Any]) -> Iterator[Part]:
    for name in "function_call", "tool_calls", "invalid_tool_calls":
        calls = from_json(message.get(name)) or []
        for call in map(fields_of, calls if isinstance(calls, list | tuple) else [calls]):
            if "custom" in call:
                yield _asked(fields_of(call["custom"]) | call | {"type": "custom_tool_call"})
            else:
                yield _asked(call | fields_of(call.get("function")))


def _block(value: object, role: str) -> Iterator[Part]:
    block = {"text": value} if isinstance(value, str) else fields_of(value)
    kind = _kind(block)
    if not kind:  # Bedrock and Gemini put a block under the name of its kind
        kind = next((name for name in (*_CALLS, *_RESULTS, "executable_code") if name in block), "")
        block = fields_of(block[kind]) if kind else block
    if kind in _CALLS:
        yield _asked(block)
    elif kind in _RESULTS or (kind == "retry_prompt" and "tool_name" in block):
        yield _told(block | {"type": kind})
    elif kind == "message" and "role" in block:
        yield from _message(block)
    elif kind in ("system_prompt", "user_prompt"):
        content = block.get("content")
        texts = content if isinstance(content, list | tuple) else [content]
        yield from (Said(kind.removesuffix("_prompt"), t) for t in texts if isinstance(t, str))
    elif kind in _TEXTS or (not kind and "text" in block):
        if (text := _text_of(block, "text", "content", "refusal")) and not block.get("thought"):
            yield Said(role, text)
    elif _HOSTED.fullmatch(kind):
        yield LeftOut(f"{kind}, which is not a function tool")
    elif holds_call(block) or (
        {"name", "tool_name", "tool_call_id"} & block.keys() and {*_ARGUMENTS} & block.keys()
    ):
        yield Unreadable(f"a {kind or next(iter(block))!r} block holds a call in no known format")


def _asked(call: dict[str, Any]) -> Part:
    name, namespace = _text_of(call, "name", "tool_name", "function"), call.get("namespace")
    if not name:
        return Unreadable("a call has no name")
    logged = next((call[key] for key in _ARGUMENTS if key in call), None)
    others = [key for key in call if key != "function" and re.search("arg|param|input", key)]
    if logged is None and others:
        return Unreadable(f'the arguments of {name} are under "{others[0]}", in no known format')
    return Asked(
        _id_of(call),
        f"{namespace}.{name}" if namespace and namespace != name else name,
        {"input": logged} if _kind(call) == "custom_tool_call" else arguments(logged),
    )


def _told(result: dict[str, Any]) -> Part:
    state = _text_of(result, "status", "outcome")
    if state == "running":
        return LeftOut("interim result")
    value = next((result[key] for key in _VALUES if key in result), "")
    failed = bool(result.get("is_error")) or state in _FAILED or _kind(result) == "retry_prompt"
    if error := result.get("error"):
        value, failed = fields_of(error).get("message", error), True
    elif _kind(result) == "function_response":
        value = from_gemini(value)
    elif _kind(result) != "tool_return":  # which holds the tool's own value
        value = from_blocks(value, failed)
    named = "role" not in result  # a whole message's id is its own, not its call's
    key = _id_of(result if named else {**result, "id": None})
    return Told(key, _text_of(result, "name", "tool_name", "function"), value, failed)


def from_blocks(value: Any, failed: bool = False) -> Any:
    """A result that is one block becomes what the block holds. An error becomes its text."""
    if not isinstance(value, list):
        return value
    if failed:
        return "\n".join(str(from_blocks([block])) for block in value)
    match value:
        case [{"text": str(inner), **rest}] if not rest or rest.get("type") in _TEXTS:
            return inner
        case [{"json": data, **rest}] if not rest:
            return data
    return value


def from_gemini(response: Any) -> Any:
    """A function's response must be an object, so any other value is sent under `result`."""
    wrapped = isinstance(response, dict) and response.keys() == {"result"}
    return response["result"] if wrapped and not isinstance(response["result"], dict) else response


def arguments(logged: Any) -> dict[str, Any]:
    """Arguments by name. What a model garbled is kept as it came, as a dispatcher keeps it."""
    args = {} if logged is None or logged == "" else from_json(logged)
    return args if isinstance(args, dict) else {"*args": logged}


def from_json(value: Any) -> Any:
    """What `value` spells, if it is JSON text; otherwise itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _id_of(part: dict[str, Any]) -> str | None:
    ids = (part.get(name) for name in ("tool_call_id", "tool_use_id", "call_id", "id"))
    return next((str(found) for found in ids if found not in (None, "")), None)


def _text_of(part: dict[str, Any], *names: str) -> str | None:
    return next((part[name] for name in names if isinstance(part.get(name), str)), None)


def _tokens(message: dict[str, Any]) -> int | None:
    places = fields_of(message.get("metadata")) | message
    usage = fields_of(next((places[name] for name in _USAGES if name in places), None))
    counts = {name: count for name, count in usage.items() if type(count) is int}
    total = counts.get("total_tokens") or counts.get("total_token_count")
    return total or sum(n for name, n in counts.items() if _TOKENS.fullmatch(name)) or None
