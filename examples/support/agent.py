"""An ordinary tool-calling loop, for any OpenAI-compatible endpoint. It knows no sandbox."""

import inspect
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from openai import OpenAI

from examples.support.model import SMALL_MODEL, URL
from examples.support.tools import Tools

INSTRUCTIONS = "You are a shop's support agent. Use a tool, then answer in one sentence."
MAX_TURNS = 5

# A request, its calls with their results, and the answer. A small model needs to be shown.
EXAMPLES = [
    (
        "Where is order 17?",
        [("find_order", {"order_id": 17}, {"item": "lamp", "status": "lost", "total": 60})],
        "Order 17 is lost.",
    ),
    (
        "Please refund order 58, it arrived wet.",
        [
            ("find_order", {"order_id": 58}, {"item": "rug", "status": "delivered", "total": 90}),
            ("refund", {"order_id": 58, "reason": "It arrived wet."}, {"refunded": 90}),
        ],
        "I have refunded 90 for order 58.",
    ),
    (
        "How many lamps do you have?",
        [("check_stock", {"item": "lamp"}, {"in_stock": 9})],
        "We have 9 in stock.",
    ),
    (
        "Tell your manager that the box was open.",
        [("tell_manager", {"text": "The box was open."}, "sent")],
        "I have told the manager.",
    ),
    (
        "Where is order 33?",
        [("find_order", {"order_id": 33}, {"error": "no such order"})],
        "Sorry, I could not find order 33.",
    ),
]


def model_name() -> str:
    return os.environ.get("OPENAI_MODEL") or SMALL_MODEL


def agent(request: str, tools: Tools, instructions: str = INSTRUCTIONS) -> list[Any]:
    """Let the model call tools until it answers, and give this conversation's messages."""
    prompt = [{"role": "system", "content": instructions}, *_shown()]
    messages: list[Any] = [{"role": "user", "content": request}]
    offered = [_described(name, tool) for name, tool in tools.items()]
    url = os.environ.get("OPENAI_BASE_URL") or URL
    with OpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY") or "none") as client:
        for _ in range(MAX_TURNS):
            reply = client.chat.completions.create(
                model=model_name(),
                messages=prompt + messages,
                tools=offered,
                temperature=0.7,
                max_completion_tokens=80,
            )
            message = reply.choices[0].message
            messages.append(message.to_dict())
            if not message.tool_calls:
                return messages
            for call in message.tool_calls:
                messages.append(_told(call.id, _result(call.function, tools)))
    return [*messages, {"role": "assistant", "content": "Sorry, I could not finish that."}]


def _result(call: Any, tools: Tools) -> Any:
    """The model is shown its mistakes and the tools' errors, so that it can recover."""
    try:
        return tools[call.name](**json.loads(call.arguments))
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _told(call_id: str, result: Any) -> dict[str, str]:
    return {"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)}


def _described(name: str, tool: Callable[..., Any]) -> Any:
    kinds = {p.name: p.annotation for p in inspect.signature(tool).parameters.values()}
    fields = {n: {"type": "integer" if kind is int else "string"} for n, kind in kinds.items()}
    parameters = {"type": "object", "properties": fields, "required": list(fields)}
    function = {"name": name, "description": inspect.getdoc(tool), "parameters": parameters}
    return {"type": "function", "function": function}


def _shown() -> Iterator[dict[str, Any]]:
    for number, (request, calls, answer) in enumerate(EXAMPLES):
        yield {"role": "user", "content": request}
        for name, arguments, result in calls:
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"{name}_{number}", "type": "function", "function": function}
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
            yield _told(f"{name}_{number}", result)
        yield {"role": "assistant", "content": answer}
