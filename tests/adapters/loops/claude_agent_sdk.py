"""The Claude Agent SDK's own program, against a scripted model on loopback."""

import asyncio
import inspect
import json
import os
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from tests.adapters.loops.script import Seen, new_id

pytest.importorskip("claude_agent_sdk")

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, create_sdk_mcp_server, tool


def make(function):
    parameters = inspect.signature(function).parameters.values()
    schema = {p.name: p.annotation for p in parameters if p.default is p.empty}

    @tool(function.__name__, function.__doc__, schema)
    async def handler(args):
        result = function(**args)
        text = result if isinstance(result, str) else json.dumps(result)
        return {"content": [{"type": "text", "text": text}]}

    return handler


@contextmanager
def model(calls, seen):
    turns = iter(calls)

    class Scripted(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            call = None
            if request.get("tools") and "count_tokens" not in self.path:
                seen.schemas, seen.replies = request["tools"], list(_replies(request))
                call = next(turns, None)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in _events(call):
                self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _replies(request):
    contents = (message["content"] for message in request["messages"])
    for block in (block for content in contents if type(content) is list for block in content):
        if block["type"] == "tool_result":
            content = block["content"]
            text = content if type(content) is str else content[0]["text"]
            yield text.partition("\n")[0], block.get("is_error", False)


def _events(call):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "done"}
    if call:
        block = {"type": "tool_use", "id": new_id(), "name": f"mcp__shop__{call[0]}", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": new_id(), "role": "assistant", "model": "scripted", "content": []}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    return [
        {"type": "message_start", "message": message | {"type": "message", "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def run(tools, calls, *, user=None, asynchronous=True):
    async def converse(home):
        options = ClaudeAgentOptions(
            tools=[],
            mcp_servers={"shop": create_sdk_mcp_server("shop", tools=tools)},
            allowed_tools=[f"mcp__shop__{one.name}" for one in tools],
            setting_sources=[],
            strict_mcp_config=True,
            cwd=home,
        )
        async with ClaudeSDKClient(options) as client:
            await client.query("go")
            async for _ in client.receive_response():
                pass

    with model(calls, seen := Seen()) as url, tempfile.TemporaryDirectory() as home:
        # The program inherits nothing, so it knows of no account and of no server but this one.
        environment = {
            "HOME": home,
            "PATH": os.defpath,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "scripted",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_TELEMETRY": "1",
        }
        with mock.patch.dict(os.environ, environment, clear=True):
            asyncio.run(asyncio.wait_for(converse(home), 120))
    return seen
