"""Strands' `Agent`."""

import json

import pytest

from tests.adapters.loops.script import Seen, new_id

pytest.importorskip("strands")

from strands import Agent, tool
from strands.models import Model

make = tool


class Scripted(Model):
    def __init__(self, calls):
        self.calls, self.seen = iter(calls), Seen()

    def get_config(self):
        return {}

    update_config = structured_output = None

    async def stream(self, messages, tool_specs=None, system_prompt=None, **options):
        blocks = [block for message in messages for block in message["content"]]
        results = [block["toolResult"] for block in blocks if "toolResult" in block]
        asked = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
        assert [result["toolUseId"] for result in results] == asked
        self.seen.schemas = tool_specs
        self.seen.replies = [(r["content"][0]["text"], r["status"] == "error") for r in results]
        yield {"messageStart": {"role": "assistant"}}
        if call := next(self.calls, None):
            use = {"name": call[0], "toolUseId": new_id()}
            yield {"contentBlockStart": {"start": {"toolUse": use}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps(call[1])}}}}
        else:
            yield {"contentBlockDelta": {"delta": {"text": "done"}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if call else "end_turn"}}


def build(tools, calls, **options):
    return Agent(model=Scripted(calls), tools=tools, callback_handler=None, **options)


def run(tools, calls, *, user=None, asynchronous=False):
    agent = build(tools, calls)
    agent("go", invocation_state={"user": user})
    return agent.model.seen
