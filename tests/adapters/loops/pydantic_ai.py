"""pydantic-ai's `Agent`."""

import asyncio

import pytest

from tests.adapters.loops.script import Seen, new_id

pytest.importorskip("pydantic_ai")

from pydantic_ai import Agent, Tool
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

make = Tool


def build(tools, calls, **options):
    turns, seen = iter(calls), Seen()

    async def model(messages, info):
        parts = [part for message in messages for part in message.parts]
        seen.schemas = (info.function_tools, info.instructions)
        seen.replies = [
            (part.model_response_str(), part.outcome != "success")
            for part in parts
            if isinstance(part, ToolReturnPart)
        ]
        call = next(turns, None)
        return ModelResponse([ToolCallPart(*call, new_id()) if call else TextPart("done")])

    agent = Agent(
        FunctionModel(model),
        tools=[tool for tool in tools if isinstance(tool, Tool)],
        toolsets=[tool for tool in tools if not isinstance(tool, Tool)],
        **options,
    )
    return agent, seen


def run(tools, calls, *, user=None, asynchronous=True):
    agent, seen = build(tools, calls)
    if asynchronous:
        asyncio.run(agent.run("go", deps=user))
    else:
        with asyncio.Runner():  # `run_sync` would leave a loop of its own open
            agent.run_sync("go", deps=user)
    return seen
