"""A smolagents `CodeAgent` on a scripted model. The forecast is invented."""

import pytest

from sandbox import faults

pytest.importorskip("smolagents")

from smolagents import ChatMessage, CodeAgent, LogLevel, Model, tool


@tool
def forecast(city: str) -> str:
    """Tomorrow's weather in a city.

    Args:
        city: The city's name.
    """
    return f"Rain in {city}."


class Scripted(Model):
    """Writes the same line until it works."""

    def generate(self, messages, **options):
        return ChatMessage("assistant", "<code>final_answer(forecast('Oslo'))</code>")


def test_retries_after_a_timeout(tool_sandbox):
    tools = tool_sandbox.wrap([forecast], writes=[])
    agent = CodeAgent(tools, Scripted(), verbosity_level=LogLevel.OFF)
    tool_sandbox.inject("forecast", faults.timeout(), calls=[1])

    assert agent.run("Will it rain in Oslo?") == "Rain in Oslo."
    assert [step.status for step in tool_sandbox.trace] == ["error", "ok"]
