"""CrewAI's `Crew`, with its telemetry off."""

import json
import os
import tempfile

import pytest

from tests.adapters.loops.script import Seen, new_id

_STORAGE = tempfile.TemporaryDirectory()
os.environ |= {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TESTING": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_STORAGE_DIR": _STORAGE.name,
    "OTEL_SDK_DISABLED": "true",
}
pytest.importorskip("crewai")

from crewai import Agent, BaseLLM, Crew, Task  # noqa: E402
from crewai.tools import tool  # noqa: E402

make = tool


def run(tools, calls, *, user=None, asynchronous=False):
    turns, seen = iter(calls), Seen()

    class Scripted(BaseLLM):
        def supports_function_calling(self):
            return True

        def call(self, messages, tools=None, *more, **options):
            texts = [message["content"] for message in messages if message["role"] == "tool"]
            seen.schemas = tools or seen.schemas
            seen.replies = [(text, text.startswith("Error")) for text in texts]
            if not (call := next(turns, None)):
                return "done"
            function = {"name": call[0], "arguments": json.dumps(call[1])}
            return [{"id": new_id(), "type": "function", "function": function}]

    agent = Agent(
        role="clerk",
        goal="Sell.",
        backstory="None.",
        llm=Scripted(model="scripted"),
        tools=tools,
        cache=False,
    )
    task = Task(description="go", expected_output="done", agent=agent)
    Crew(agents=[agent], tasks=[task], cache=False, tracing=False).kickoff()
    return seen
