"""Plain requests, for tests that need no SDK."""

import json
import urllib.request

from sandbox import Sandbox
from sandbox._core.sandbox import session_of

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, body=None, headers=()):
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    kind = {} if data is body else {"Content-Type": "application/json"}
    with _OPENER.open(urllib.request.Request(url, data, kind | dict(headers)), timeout=10) as reply:
        return reply.read()


def ask(stub, *turns):
    body = {"model": "scripted", "messages": [{"role": "user", "content": t} for t in turns]}
    reply = json.loads(fetch(f"{stub.url}/v1/chat/completions", body))
    return reply["choices"][0]["message"]["content"]


def offline(cassette, mode="replay", test=None, **options):
    box = Sandbox(cassette, mode=mode, http=True, **options)
    session_of(box).test = test
    return box


def http_file(cassette):
    return cassette.with_name(f"{cassette.name}.http")


def record(cassette, stub, *prompts, mode="record", **options):
    with offline(cassette, mode, **options):
        return [ask(stub, prompt) for prompt in prompts]


def replay(cassette, stub, *prompts, **options):
    sent = len(stub.requests)
    try:
        return record(cassette, stub, *prompts, mode="replay", **options)
    finally:
        assert len(stub.requests) == sent
