"""The league's agent on a real model, through any OpenAI-compatible endpoint.

export OPENAI_BASE_URL=... OPENAI_MODEL=... OPENAI_API_KEY=...
TOOL_SANDBOX_MODE=record python -m examples.league.model_agent cassettes/model.jsonl
python -m examples.league.model_agent cassettes/model.jsonl  # offline
"""

import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

from openai import OpenAI
from pydantic import create_model

from examples.league.chains import QUESTION, RECORD_HOLDER
from examples.league.tools import LABELS, Tools, make_tools
from examples.league.world import NOW, make_world
from sandbox import Sandbox, SandboxError

INSTRUCTIONS = (
    "You answer questions about an invented cricket league, using only the tools. If a tool fails "
    "or finds nothing, try once more. Say so if you cannot find the answer."
)
MAX_TURNS = 10


def agent(question: str, tools: Tools) -> str:
    """Let the model call tools until it answers."""
    url, model = _setting("OPENAI_BASE_URL"), _setting("OPENAI_MODEL")
    offered = [_described(name, tool) for name, tool in tools.items()]
    messages: list[Any] = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": question},
    ]
    # Replay and most local servers need no key, but the SDK insists on one.
    with OpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY") or "none") as client:
        for _ in range(MAX_TURNS):
            reply = client.chat.completions.create(model=model, messages=messages, tools=offered)
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content or ""
            messages.append(message.to_dict())
            for call in message.tool_calls:
                result = _result(call, tools)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return f"I could not find that out in {MAX_TURNS} turns."


def _setting(name: str) -> str:
    if not os.environ.get(name):
        sys.exit(f"Set {name}. This example has no default endpoint or model.")
    return os.environ[name]


def _described(name: str, tool: Callable[..., Any]) -> Any:
    fields: dict[str, Any] = {
        p.name: (p.annotation, ... if p.default is p.empty else p.default)
        for p in inspect.signature(tool).parameters.values()
    }
    parameters = create_model(name, **fields).model_json_schema()
    function = {"name": name, "description": inspect.getdoc(tool), "parameters": parameters}
    return {"type": "function", "function": function}


def _result(call: Any, tools: Tools) -> str:
    """The model is shown its mistakes and the tools' errors, so that it can recover."""
    try:
        result = tools[call.function.name](**json.loads(call.function.arguments or "{}"))
    except SandboxError:
        raise  # the run has failed, so pay for no more turns
    except Exception as error:
        return f"Error: {error!r}"
    return result if isinstance(result, str) else json.dumps(result, default=str)


def main(cassette: str | None = None) -> None:
    with (
        closing(make_world()) as league,
        Sandbox(cassette, world=league, now=NOW, http=True) as box,
    ):
        answer = agent(QUESTION, box.wrap(make_tools(league.db), labels=LABELS))
    for step in box.trace:
        print(f"{step.tool}({dict(step.args)}): {step.status}, {step.source}")
    print(f"{answer}\nreward {RECORD_HOLDER.score(box.trace, answer).reward:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
