"""One message, as any model API or framework writes it, in parts that are the same for all.

No option names the format, since each message shows its own, as JSON or as a library's object.
"""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from sandbox._calls import Outcome

_ROLES = {
    **dict.fromkeys(["system", "developer", "system_input"], "system"),
    **dict.fromkeys(["user", "human", "user_input"], "user"),
    **dict.fromkeys(["assistant", "ai", "model", "model_output"], "assistant"),
    **dict.fromkeys(["tool", "function", "toolresult"], "tool"),
}
_TEXTS = ("text", "input_text", "output_text", "refusal")
_NAMELESS = "computer|(local_)?shell|apply_patch"  # tools that a provider defines and the app runs
_CALL = re.compile(rf"(custom_|invalid_|mcp_)?(tool|function)_(call|use)|(mcp|{_NAMELESS})_call")
_RESULT = re.compile(
    rf"(custom_|mcp_)?(tool|function|{_NAMELESS})(_call)?_(output|response|result|return)"
)
_HOSTED = re.compile(  # a provider's own tools, which reach nothing of the app's
    r"(\w*search|url_context|google_maps|code_\w+|image_generation|builtin_tool)_call"
    r"|server_tool_use|executable_code|mcp_approval_request"
)
CALL_LIKE = re.compile(
    r"(?i)((tool|function)[_-]?(call|use|invocation|output|res\w+|return)|intermediate_?step)s?$"
)
_CALL_ID = re.compile(r"(\w+_)?(call|use|invocation)_ids?|tool_id")
ASKS = re.compile(r"function|\w*(arg|param|input)(?!_tokens|_schema)\w*")
_TOOLS = {"tool", "tool_name", "function_name", "action"}
_CONTENTS = ("content", "parts", "contents", "outputs", "text", "refusal")
_LISTS = ("function_call", "tool_calls", "invalid_tool_calls")
_NAMES = ("name", "tool_name", "function")
ARGUMENTS = ("arguments", "args", "input", "parameters", "action", "actions", "operation")
VALUES = ("output", "response", "result", "content", "value")
LABEL = re.compile(r"type|role|(\w+_)?(ids?|name|error|status|at)|cache_control|timestamp")
CONTENT = re.compile(  # the path to a value that a model or a tool may have given
    r"\b(\w+_)?((content|text|answer|output|result|response|reply|completion|observation|parsed"
    r"|delta|value|assistant)s?\b|(message|body|data)$)"
)
_FAILED = ("error", "failed", "denied", "interrupted", "retried", "skipped")
_USAGES = ("usage", "usage_metadata", "token_usage")
_TOKENS = re.compile(r"(prompt|completion|output|(cache_\w+_)?input)_tokens")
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
    aside: bool = False  # commentary on the work, and never the answer


class Asked(NamedTuple):
    id: str | None
    tool: str
    args: dict[str, Any]


class Told(NamedTuple):
    id: str | None
    tool: str | None
    value: Any
    failed: bool

    def outcome(self) -> Outcome:
        return Outcome(error=RuntimeError(str(self.value))) if self.failed else Outcome(self.value)


class LeftOut(NamedTuple):
    what: str
    id: str | None = None


class Unreadable(NamedTuple):
    why: str


class Stray(NamedTuple):
    """Data in no known format, which is harmless if the run lacks nothing that it holds."""

    name: str
    value: Any
    speaks: bool = True  # it stands where a message could, and is not merely a field of one


Part = Said | Asked | Told | LeftOut | Unreadable | Stray


class Item(NamedTuple):
    """One entry in a list of messages."""

    parts: list[Part]
    id: str | None = None
    tokens: int | None = None

    def story(self) -> tuple[str, ...]:
        """What a later request would repeat. A system prompt may change from one to the next."""
        return tuple(
            f"{part.role} {part.text.strip()}" if isinstance(part, Said) else repr(part)
            for part in self.parts
            if isinstance(part, Asked | Told) or (isinstance(part, Said) and part.role != "system")
        )


def is_message(value: object) -> bool:
    return _is_plain(_unwrapped(value))


def _is_plain(message: dict[str, Any]) -> bool:
    forms = [_CALL, _RESULT, _HOSTED] if "call_id" in message else [_CALL, _RESULT]
    return str(message.get("role")) in _ROLES or any(f.fullmatch(_kind(message)) for f in forms)


def is_call(node: object, speaks: bool) -> bool:
    """Whether an object in no known format has the fields of a call."""
    keys = fields_of(node).keys()
    has_id, asks = ([*filter(form.fullmatch, keys)] for form in (_CALL_ID, ASKS))
    tells, names = keys & {*VALUES, "observation", "thought"}, keys & {"name", *_TOOLS}
    # A tool's definition and a model's settings have a name and parameters too.
    is_sure = speaks or tells or names - {"name"} or keys & {"arguments", "args", "kwargs", "input"}
    is_step = "action" in keys and keys & {"observation", "thought"}
    return bool((names and asks and is_sure) or (has_id and (asks or tells or names)) or is_step)


def unread(fields: Mapping[str, Any], *read: object) -> list[Part]:
    """Each field that was not read, and then those that are a call only together."""
    rest = {key: fields[key] for key in fields if key not in read}
    call = {key: rest[key] for key in rest if key in _TOOLS or ASKS.fullmatch(str(key))}
    strays: list[Part] = [Stray(key, {key: rest[key]}, False) for key in rest]
    return strays + [Stray(key, call, False) for key in call.keys() & _TOOLS]


def is_from_model(part: Part) -> bool:
    return isinstance(part, Asked) or (isinstance(part, Said) and part.role == "assistant")


def read_item(value: object) -> Item:
    message = _unwrapped(value)
    if not message and not isinstance(value, Mapping):
        return Item([Unreadable(f"Expected `object`, got `{type(value).__name__}`")])
    if "role" not in message:  # such as a run's result, which repeats its messages' usage
        parts, tokens = list(_block(message, "assistant")), None
    else:
        beside = {key: field for key, field in fields_of(value).items() if CALL_LIKE.search(key)}
        parts, tokens = [*_message(message), *unread(beside, *message)], _tokens(message)
    return Item([] if message.get("partial") else parts, _text_of(message, "id"), tokens)


def fields_of(value: object) -> dict[str, Any]:
    """A mapping's or an object's own fields, in snake case, less those that hold nothing."""
    if dataclasses.is_dataclass(value):
        own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = _CLASSES.get(type(value).__name__, {}) | own
    elif not isinstance(value, Mapping):
        value = getattr(value, "__dict__", {}) | (getattr(value, "model_extra", None) or {})
    assert isinstance(value, Mapping)
    return {_snake(k): v for k, v in value.items() if v is not None or k in VALUES}


@lru_cache(4096)
def _snake(name: object) -> str:
    return re.sub(r"(?<=[a-z])[A-Z]+", lambda match: f"_{match[0].lower()}", str(name))


def _unwrapped(value: object) -> dict[str, Any]:
    """The message inside a response, an event or a serialized object, with their usage."""
    if isinstance(value, tuple) and len(value) == 2:
        return {"role": value[0], "content": value[1]}
    outer = fields_of(value)
    is_response = "usage" in outer or outer.get("object") in ("response", "interaction")
    langchain_role = str(outer.get("type")).removesuffix("Chunk").removesuffix("Message").lower()
    match outer:
        case {"role": role}:  # which may stand outside the rest of its message
            rest = fields_of(outer.pop("message")) if fields_of(outer.get("message")) else {}
            return rest | outer | {"role": str(getattr(role, "value", role)).lower()}
        case {"kind": "request" | "response" as kind, "parts": list()}:  # pydantic-ai
            return outer | {"role": "user" if kind == "request" else "assistant"}
        case {"output": list(items)} | {"outputs": list(items)} if is_response:
            inner: Any = {"role": "assistant", "content": items}
        case {"type": str(), "content": _} if langchain_role in _ROLES:
            return outer | {"role": langchain_role}
        case {"lc": _, "id": [*_, str(name)], "kwargs": dict(kwargs)}:
            inner = {"type": name, **kwargs}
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
    return kept | inner if _is_plain(inner) or "raw_item" in outer else outer


def _kind(block: dict[str, Any]) -> str:
    return _snake(str(block.get("part_kind") or block.get("type") or "")).replace("-", "_")


def _message(message: dict[str, Any]) -> Iterator[Part]:
    role = _ROLES.get(str(message["role"]))
    if role is None:
        yield Unreadable(f"the role {message['role']!r} is none of {', '.join(_ROLES)}")
        return
    key = next((key for key in _CONTENTS if message.get(key)), "")
    content = message.get(key)
    blocks = content if isinstance(content, list | tuple) else [content]
    aside = first(message, "phase", "channel") in ("commentary", "analysis")
    parts = [part for block in blocks if block for part in _block(block, role, aside)]
    if role == "tool":
        if len(message) == 2 and {"function", "input_schema", "parameters"} & {*fields_of(content)}:
            return  # Langfuse lists each tool's definition as a message
        results: list[Part] = [part for part in parts if isinstance(part, Told)]
        yield from results or [_told(message)]
        return
    # Where the provider ran a tool itself, the response goes on behind the result.
    ends = [end for end, part in enumerate(parts, 1) if isinstance(part, Told)]
    ran = parts[: ends[-1]] if ends and role == "assistant" else []
    yield from ran
    texts, parts = defaultdict(list), parts[len(ran) :]
    for part in parts:
        if isinstance(part, Said):
            texts[part.role, part.aside].append(part.text)
    for (speaker, is_aside), pieces in texts.items():
        yield Said(speaker, text := ("" if speaker == "assistant" else "\n").join(pieces), is_aside)
        if speaker == "assistant" and "<tool_call>" in text:
            yield LeftOut("call that the model wrote as text")
        elif speaker == "user" and text.lstrip().startswith("<tool_response>"):
            yield Unreadable("a tool's result is written as the user's text")
    # LangChain lists its calls, and keeps the provider's blocks for them too.
    listed = list(_listed(message)) or list(_listed(fields_of(message.get("additional_kwargs"))))
    twins = {call.id for call in listed if isinstance(call, Asked)}
    for part in parts:
        twin = isinstance(part, Asked) and twins and (part.id is None or part.id in twins)
        if not (twin or isinstance(part, Said)):
            yield part
    yield from listed
    parts += ran + listed
    if role == "assistant" and message.get("action") and Asked not in map(type, parts):
        yield Unreadable("'action' is in no known format, and seems to hold a call")
    is_silent = role == "assistant" and not any(map(is_from_model, parts))
    read = key, "role", "additional_kwargs", *_LISTS
    yield from [Stray(role, message)] if is_silent else unread(message, *read)


def _listed(message: dict[str, Any]) -> Iterator[Part]:
    for name in _LISTS:
        calls = from_json(message.get(name)) or []
        for call in map(fields_of, calls if isinstance(calls, list | tuple) else [calls]):
            yield from _asked(call, name)


def _block(value: object, role: str, aside: bool = False) -> Iterator[Part]:
    block = {"text": value} if isinstance(value, str) else fields_of(value)
    kind = _kind(block)
    if not kind:  # Bedrock and Gemini put a block under the name of its kind
        kind = next((k for k in block if _is_plain({"type": k}) or k == "executable_code"), "")
        block = fields_of(block[kind]) if kind else block
    if _CALL.fullmatch(kind):
        yield from _asked(block, kind)
        if kind == "mcp_call" and first(block, "output", "error") is not None:
            yield _told(block)
    elif _RESULT.fullmatch(kind) or (kind == "retry_prompt" and "tool_name" in block):
        yield _told(block | {"type": kind})
    elif kind in ("message", "") and "role" in block:
        yield from _message(block)
    elif kind in ("system_prompt", "user_prompt"):
        content = block.get("content")
        texts = content if isinstance(content, list | tuple) else [content]
        yield from (Said(kind.removesuffix("_prompt"), t) for t in texts if isinstance(t, str))
    elif kind in _TEXTS or (not kind and "text" in block):
        if (text := _text_of(block, "text", "content", "refusal")) and not block.get("thought"):
            yield Said(role, text, aside or block.get("phase") == "commentary")
    elif _HOSTED.fullmatch(kind):
        yield LeftOut(f"{kind}, which is not a function tool", _id_of(block))
    else:
        yield Stray(kind or "item", block)


def _asked(call: dict[str, Any], kind: str) -> Iterator[Part]:
    if "custom" in call:
        call = fields_of(call["custom"]) | call | {"type": "custom_tool_call"}
    call = call | fields_of(call.get("function"))
    name, namespace = _text_of(call, *_NAMES), call.get("namespace")
    if re.fullmatch(f"({_NAMELESS})_call", kind):
        name = kind.removesuffix("_call")
    logged, others = first(call, *ARGUMENTS), [*filter(ASKS.fullmatch, call.keys() - {"function"})]
    if not name:
        yield Unreadable("a call has no name")
    elif logged is None and others:
        yield Unreadable(f'the arguments of {name} are under "{min(others)}", in no known format')
    else:
        args = {} if logged in (None, "") else from_json(logged)
        args = {"input": logged} if _kind(call) == "custom_tool_call" else args
        name = f"{namespace}.{name}" if namespace and namespace != name else name
        # What a model garbled is kept as it came, as a dispatcher keeps it.
        yield Asked(_id_of(call), name, args if isinstance(args, dict) else {"*args": logged})
        if kind != "mcp_call" and (held := {key: call[key] for key in call if CONTENT.match(key)}):
            yield Stray(f"{kind} entry", held, False)


def _told(result: dict[str, Any]) -> Part:
    state = _text_of(result, "status", "outcome")
    if state == "running":
        return LeftOut("interim result")
    held = result.keys() & VALUES
    value = first(result, *VALUES) if held else ""
    rest = (key for key in result if key not in VALUES and not LABEL.fullmatch(key))
    others = [key for key in rest if not held or (result[key] and CONTENT.match(key))]
    failed = bool(result.get("is_error")) or state in _FAILED or _kind(result) == "retry_prompt"
    if error := result.get("error"):
        value, failed = fields_of(error).get("message", error), True
    elif others and value in (None, ""):
        return Unreadable(f"a result has none of {', '.join(VALUES)}, only {', '.join(others)}")
    elif _kind(result) == "function_response":
        value = from_gemini(value, "result", "output")
    elif _kind(result) != "tool_return":  # which holds the tool's own value
        match result.get("output"):  # the JavaScript SDKs say what kind of output it is
            case {"type": "text" | "json" | "content", **typed}:
                value = typed.get("value", typed.get("text", value))
            case {"type": "error-text" | "error-json", "value": value}:
                failed = True
            case {"type": "execution-denied", **denial}:
                value, failed = denial.get("reason", "The call was denied."), True
        value = from_blocks(value, failed)
    key = _id_of(result | {"id": None} if "role" in result else result)  # a message has its own id
    return Told(key, _text_of(result, *_NAMES), value, failed)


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


def from_gemini(response: Any, *names: str) -> Any:
    """A function's response must be an object, so its value is sent under one of `names`."""
    if not isinstance(response, dict) or len(response) != 1:
        return response
    ((name, value),) = response.items()
    is_own = name == "result" and isinstance(value, dict)  # ADK sends a dict as it is
    return value if name in names and not is_own else response


def from_json(value: Any) -> Any:
    """What `value` spells, if it is JSON text; otherwise itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _id_of(part: dict[str, Any]) -> str | None:
    ids = map(part.get, [*sorted(filter(_CALL_ID.fullmatch, part), reverse=True), "id"])
    found = next((key for key in ids if key not in (None, "", [])), None)
    return None if found is None else " ".join(map(str, found if type(found) is list else [found]))


def first(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _text_of(part: dict[str, Any], *names: str) -> str | None:
    return next((part[name] for name in names if isinstance(part.get(name), str)), None)


def _tokens(message: dict[str, Any]) -> int | None:
    places = fields_of(message.get("metadata")) | message
    usage = fields_of(first(places, *_USAGES))
    counts = {name: count for name, count in usage.items() if type(count) is int}
    total = counts.get("total_tokens") or counts.get("total_token_count")
    return total or sum(n for name, n in counts.items() if _TOKENS.fullmatch(name)) or None
