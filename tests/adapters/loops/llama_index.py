"""LlamaIndex's `FunctionAgent`."""

import asyncio

import pytest

from tests.adapters.loops.script import Seen, new_id

pytest.importorskip("llama_index.core")

from llama_index.core.agent.workflow import FunctionAgent, ToolCallResult
from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.tools import FunctionTool
from llama_index.core.workflow import Context

make = FunctionTool.from_defaults


async def converse(tools, calls, state):
    """What the model saw, and the state that the run ended in."""
    turns, seen = iter(calls), Seen()

    def model(messages, tools, **options):
        seen.schemas = [tool.metadata.to_openai_tool() for tool in tools]
        if not (call := next(turns, None)):
            return ChatMessage(role="assistant", content="done")
        block = ToolCallBlock(tool_call_id=new_id(), tool_name=call[0], tool_kwargs=call[1])
        return ChatMessage(role="assistant", blocks=[block])

    llm = MockFunctionCallingLLM(response_generator=model, is_chat_model=True)
    agent = FunctionAgent(tools=tools, llm=llm, initial_state=state, streaming=False)
    running = agent.run("go", ctx=(context := Context(agent)))
    async for event in running.stream_events():
        if isinstance(event, ToolCallResult):
            seen.replies.append((event.tool_output.content, event.tool_output.is_error))
    await running
    return seen, await context.store.get("state")


def run(tools, calls, *, user=None, asynchronous=True):
    return asyncio.run(converse(tools, calls, {"user": user}))[0]
