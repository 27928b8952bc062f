"""The OpenAI Agents SDK's `Runner`."""

import asyncio

import pytest

from tests.adapters.loops.script import Seen, new_id

pytest.importorskip("agents.testing")

from agents import Agent, RunConfig, Runner, function_tool, set_trace_processors
from agents.models.openai_responses import Converter
from agents.testing import ScriptedModel, assistant_message, function_call

set_trace_processors([])
CONFIG = RunConfig(tracing_disabled=True)
FAILURE = "Failed: "


def make(function):
    return function_tool(function, failure_error_function=lambda _, error: f"{FAILURE}{error}")


def build(tools, calls):
    turns = [[function_call(name, args, call_id=new_id())] for name, args in calls]
    return Agent("clerk", model=ScriptedModel([*turns, [assistant_message("done")]]), tools=tools)


def seen_by(agent):
    last = agent.model.last_call
    outputs = [item["output"] for item in last.input if item.get("type") == "function_call_output"]
    return Seen(
        Converter.convert_tools(last.tools, []).tools,
        [(output, str(output).startswith(FAILURE)) for output in outputs],
    )


def run(tools, calls, *, user=None, asynchronous=True):
    agent = build(tools, calls)
    if asynchronous:
        asyncio.run(Runner.run(agent, "go", context=user, run_config=CONFIG))
    else:
        with asyncio.Runner():  # `run_sync` would leave a loop of its own open
            Runner.run_sync(agent, "go", context=user, run_config=CONFIG)
    return seen_by(agent)
