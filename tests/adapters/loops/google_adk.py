"""Google ADK's `Runner`."""

import asyncio
import json

import pytest

from tests.adapters.loops.script import Seen, new_id

pytest.importorskip("google.adk")

from google.adk import Agent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool
from google.genai import types

make = FunctionTool


class Scripted(BaseLlm):
    model: str = "scripted"
    calls: list
    seen: Seen

    async def generate_content_async(self, llm_request, stream=False):
        parts = [part for content in llm_request.contents for part in content.parts]
        replies = [part.function_response.response for part in parts if part.function_response]
        self.seen.schemas = [tool.model_dump() for tool in llm_request.config.tools]
        self.seen.replies = [(_text(reply), "error" in reply) for reply in replies]
        part = types.Part(text="done")
        if self.calls:
            name, args = self.calls.pop(0)
            part = types.Part(function_call=types.FunctionCall(name=name, args=args, id=new_id()))
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


def _text(reply):
    value = reply.get("result", reply.get("error", reply))
    return value if isinstance(value, str) else json.dumps(value)


def report(tool, args, tool_context, error):
    """Without this, a tool's exception ends the run."""
    return {"error": repr(error)}


async def converse(
    tools, calls, user="ann", state=None, then=lambda events: None, said="go", prepare=None
):
    """What the model saw, and the session. `then` may give a second message.

    `prepare(runner, **session)` fills the runner's services first.
    """
    model = Scripted(calls=list(calls), seen=Seen())
    agent = Agent(name="clerk", model=model, tools=tools, on_tool_error_callback=report)
    runner = InMemoryRunner(agent, app_name="shop")
    owner = {"app_name": "shop", "user_id": user}
    session = await runner.session_service.create_session(**owner, state=state)
    if prepare:
        await prepare(runner, **owner, session_id=session.id)

    async def send(part):
        message = types.Content(role="user", parts=[part])
        events = runner.run_async(user_id=user, session_id=session.id, new_message=message)
        return [event async for event in events]

    if reply := then(await send(types.Part(text=said))):
        await send(reply)
    return model.seen, await runner.session_service.get_session(**owner, session_id=session.id)


def run(tools, calls, *, user="ann", asynchronous=True):
    return asyncio.run(converse(tools, calls, user))[0]
