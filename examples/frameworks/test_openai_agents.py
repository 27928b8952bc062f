"""An OpenAI Agents SDK agent on a scripted model. The forecast is invented."""

import asyncio

import pytest

from sandbox import faults

pytest.importorskip("agents.testing")

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call


@function_tool
def forecast(city: str) -> str:
    """Tomorrow's weather in a city."""
    return f"Rain in {city}."


def test_retries_after_a_timeout(tool_sandbox):
    turns = [[function_call("forecast", {"city": "Oslo"}, call_id=id_)] for id_ in ("c1", "c2")]
    model = ScriptedModel([*turns, [assistant_message("Take an umbrella.")]])

    agent = Agent("weather", model=model, tools=tool_sandbox.wrap([forecast], writes=[]))
    tool_sandbox.inject("forecast", faults.timeout(), calls=[1])

    config = RunConfig(tracing_disabled=True)
    result = asyncio.run(Runner.run(agent, "Will it rain in Oslo?", run_config=config))

    assert [item.output for item in result.new_items if item.type == "tool_call_output_item"] == [
        "An error occurred while running the tool.",
        "Rain in Oslo.",
    ]
