"""The tool messages in a LangChain tool's result: itself, or inside a `Command` or a list."""

from collections.abc import Callable
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.messages.tool import ToolOutputMixin

from sandbox._calls import Status
from sandbox._shapes import fields_of, is_empty, with_fields

# Stands for the call's id in a cassette, since a model makes up a new one on every run.
THIS_CALL = "<this call>"


def readdressed(result: Any, old: str | None, new: str | None) -> Any:
    """`result`, with its replies to call `old` made replies to call `new`."""
    return _edit(result, old, lambda reply: {"tool_call_id": new}) if old and new else result


def content(result: Any) -> Any:
    """What the model is shown."""
    return reply["content"] if (reply := _reply(result)) else result


def with_content(result: Any, shown: Any) -> Any:
    if _reply(result) is None:
        return shown
    return _edit(result, THIS_CALL, lambda reply: {"content": shown})


def status(result: Any) -> Status:
    if (reply := _reply(result)) and reply.get("status") == "error":
        return "error"
    return "empty" if is_empty(content(result)) else "ok"


def _reply(result: Any) -> dict[str, Any] | None:
    replies: list[dict[str, Any]] = []

    def note(reply: dict[str, Any]) -> dict[str, Any]:
        replies.append(reply)
        return {}

    _edit(result, THIS_CALL, note)
    return replies[0] if replies else None


def _edit(result: Any, call_id: str, changes: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    def walk(value: Any) -> Any:
        if type(value) in (list, tuple):
            items = [walk(item) for item in value]
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else type(value)(items)
        fields = fields_of(value) or {}
        if fields.get("tool_call_id") == call_id and "content" in fields:
            changed = changes(fields)
        elif isinstance(value, ToolMessage):
            return value
        else:
            changed = {k: new for k, old in fields.items() if (new := walk(old)) is not old}
        return with_fields(value, changed) if changed else value

    parts = result if type(result) in (list, tuple) else [result]
    return walk(result) if any(isinstance(part, ToolOutputMixin) for part in parts) else result
