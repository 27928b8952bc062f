"""smolagents' `ToolCallingAgent` and `CodeAgent`."""

import pytest

from tests.adapters.loops.script import Seen, new_id

pytest.importorskip("smolagents")

from smolagents import ChatMessage, CodeAgent, LogLevel, Model, ToolCallingAgent, tool
from smolagents.models import get_tool_json_schema

make = tool


class Scripted(Model):
    def __init__(self, turns):
        super().__init__()
        self.turns = iter(turns)

    def generate(self, messages, tools_to_call_from=None, **options):
        self.prompt = messages[0].content
        self.schemas = [get_tool_json_schema(tool) for tool in tools_to_call_from or ()]
        return ChatMessage(role="assistant", **next(self.turns))


def run(tools, calls, *, user=None, asynchronous=False):
    turns = [
        {"tool_calls": [{"id": new_id(), "type": "function", "function": function}]}
        for name, args in [*calls, ("final_answer", {"answer": "done"})]
        for function in [{"name": name, "arguments": args}]
    ]
    return _run(ToolCallingAgent, tools, turns, lambda step: step.observations)


def run_code(tools, lines):
    turns = [{"content": f"<code>{line}</code>"} for line in [*lines, "final_answer('done')"]]
    return _run(CodeAgent, tools, turns, lambda step: str(step.action_output))


def _run(kind, tools, turns, text_of):
    model = Scripted(turns)
    agent = kind(tools, model, verbosity_level=LogLevel.OFF)
    assert agent.run("go") == "done"
    steps = agent.memory.steps[1:-1]
    replies = [(str(step.error or text_of(step)), step.error is not None) for step in steps]
    return Seen((model.prompt, model.schemas), replies)
