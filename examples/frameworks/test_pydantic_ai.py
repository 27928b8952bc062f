"""A pydantic-ai agent on a scripted model. The forecast is invented."""

import asyncio

import pytest

from sandbox import faults

pytest.importorskip("pydantic_ai")

from pydantic_ai import Agent, FunctionToolset, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

weather = FunctionToolset()


@weather.tool_plain
def forecast(city: str) -> str:
    """Tomorrow's weather in a city."""
    return f"Rain in {city}."


def scripted(messages, info):
    """Asks until the tool answers, then repeats what it said."""
    last = messages[-1].parts[-1]
    if last.part_kind == "tool-return" and last.outcome == "success":
        return ModelResponse([TextPart(last.content)])
    return ModelResponse([ToolCallPart("forecast", {"city": "Oslo"})])


def test_retries_after_a_timeout(tool_sandbox):
    agent = Agent(FunctionModel(scripted), toolsets=[tool_sandbox.wrap(weather, writes=[])])
    tool_sandbox.inject("forecast", faults.timeout(), calls=[1])

    result = asyncio.run(agent.run("Will it rain in Oslo?"))

    assert result.output == "Rain in Oslo."
    assert [step.status for step in tool_sandbox.trace] == ["error", "ok"]
