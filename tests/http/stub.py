"""A scripted model behind the OpenAI and Anthropic APIs, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Stub:
    """`answer(request)` gives text, a `(tool, arguments)` pair, or a ready `Raw` reply."""

    def __init__(self, answer=lambda request: "Rao made 152.", tls=None):
        self.answer, self.requests = answer, []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.stub = self
        self._server.handle_error = lambda *_: None  # a client that gave up
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class Raw:
    def __init__(self, body, status=200, headers=(), reason=None):
        self.reason = reason
        self.body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.status, self.headers = status, {"Content-Type": "application/json", **dict(headers)}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.json = json.loads(self.body) if self.body.startswith(b"{") else {}
        stub = self.server.stub
        stub.requests.append(self)
        reply = stub.answer(self)
        if not isinstance(reply, Raw):
            plain, events = _APIS[self.path.partition("?")[0].rpartition("/")[2]](reply)
            reply = _stream(events) if self.json.get("stream") else Raw(plain)
        self.send_response(reply.status, reply.reason)
        volatile = {"X-Request-Id": f"req_{len(stub.requests)}", "Content-Length": len(reply.body)}
        for name, values in (volatile | reply.headers).items():
            for value in values if isinstance(values, list) else [values]:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST

    def date_time_string(self, timestamp=None):
        return "Fri, 01 May 2026 09:00:00 GMT"

    def log_message(self, *args):
        pass


def _stream(events):
    named = ((f"event: {e['type']}\n" if "type" in e else "", json.dumps(e)) for e in events)
    text = "".join(f"{name}data: {data}\n\n" for name, data in named)
    return Raw(text.encode(), headers={"Content-Type": "text/event-stream"})


def _pieces(text):
    return [text[start : start + 7] for start in range(0, len(text), 7)]


def _chat(reply):
    head = {"id": "chat_1", "model": "scripted", "created": 0}
    if isinstance(reply, str):
        message, deltas = {"content": reply}, [{"content": piece} for piece in _pieces(reply)]
    else:
        text = reply[1] if isinstance(reply[1], str) else json.dumps(reply[1])
        call = {"index": 0, "id": "call_1", "type": "function"}
        message = {"tool_calls": [call | {"function": {"name": reply[0], "arguments": text}}]}
        deltas = [{"tool_calls": [call | {"function": {"name": reply[0], "arguments": ""}}]}]
        deltas += [
            {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}
            for piece in _pieces(text)
        ]
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    chunks = [
        head | {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta}]}
        for delta in deltas
    ]
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, chunks


def _responses(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
    whole = {"id": "resp_1", "object": "response", "model": "scripted", "output": [item]}
    delta = {"type": "response.output_text.delta", "output_index": 0, "content_index": 0}
    events = [delta | {"delta": piece} for piece in _pieces(text)]
    return whole, [*events, {"type": "response.completed", "response": whole}]


def _messages(reply):
    if isinstance(reply, str):
        block, opening = {"type": "text", "text": reply}, {"text": ""}
        deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(reply)]
    else:
        block = {"type": "tool_use", "id": "toolu_1", "name": reply[0], "input": reply[1]}
        opening, pieces = {"input": {}}, _pieces(json.dumps(reply[1]))
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "scripted"}
    head["usage"] = {"input_tokens": 7, "output_tokens": 3}
    return head | {"content": [block]}, [
        {"type": "message_start", "message": head | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block | opening},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_stop"},
    ]


_APIS = {"completions": _chat, "responses": _responses, "messages": _messages}
