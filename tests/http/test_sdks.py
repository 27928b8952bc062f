"""The real SDKs, recorded against a loopback stub and replayed with it stopped."""

import asyncio
import inspect
import json
import re
import ssl
from contextlib import suppress

import pytest

from sandbox import CassetteMiss, Pseudonym
from tests.http.clients import http_file, offline
from tests.values import planted

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")

KEY = "opaque-0123456789-key"  # of no shape that a pattern knows
NO_CERTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _chat(client, prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="scripted", messages=messages, stream=stream)


def _responses(client, prompt, stream):
    return client.responses.create(model="scripted", input=prompt, stream=stream)


def _messages(client, prompt, stream, **more):
    messages = [{"role": "user", "content": prompt}]
    return client.messages.create(
        model="scripted", max_tokens=9, messages=messages, stream=stream, **more
    )


APIS = {
    "chat": (_chat, openai.OpenAI, openai.AsyncOpenAI),
    "responses": (_responses, openai.OpenAI, openai.AsyncOpenAI),
    "anthropic": (_messages, anthropic.Anthropic, anthropic.AsyncAnthropic),
}


def seen(api, url, prompt, *, stream, asynchronous=False, key=KEY):
    """Everything that the SDK hands over, as data."""
    send, *kinds = APIS[api]
    sdk = anthropic if api == "anthropic" else openai
    # Loading certificates would take most of these tests' time, and the stub speaks plain HTTP.
    http = (sdk.DefaultAsyncHttpxClient if asynchronous else sdk.DefaultHttpxClient)(
        verify=NO_CERTS
    )
    client = kinds[asynchronous](base_url=url, api_key=key, max_retries=0, http_client=http)

    async def receive():
        async with client:
            reply = await send(client, prompt, stream)
            return [event async for event in reply] if stream else [reply]

    if asynchronous:
        return [part.to_dict() for part in asyncio.run(receive())]
    with client:
        reply = send(client, prompt, stream)
        return [part.to_dict() for part in (reply if stream else [reply])]


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streaming"])
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("api", APIS)
def test_an_sdk_replays_with_the_stub_stopped(api, asynchronous, stream, stub, cassette):
    how = {"stream": stream, "asynchronous": asynchronous}
    with offline(cassette, "record"):
        recorded = seen(api, stub.url, "Top score?", **how)
    assert "Rao mad" in str(recorded)
    assert KEY in str(stub.requests[0].headers)
    stub.stop()

    with offline(cassette):
        assert seen(api, stub.url, "Top score?", key="dummy", **how) == recorded
    assert not any(KEY in path.read_text() for path in cassette.parent.iterdir())

    changed = r'recorded "Top score\?", now "Lowest score\?"'
    with pytest.raises(CassetteMiss, match=changed), offline(cassette):
        seen(api, stub.url, "Lowest score?", **how)


@pytest.mark.parametrize("api", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_the_agents_sdk_replays_although_each_run_has_a_new_cache_key(api, stub, cassette):
    agents = pytest.importorskip("agents")

    class Model(getattr(agents, api)):
        def _supports_default_prompt_cache_key(self):  # as for OpenAI's own endpoint
            return True

    async def run():
        http = openai.DefaultAsyncHttpxClient(verify=NO_CERTS)
        async with openai.AsyncOpenAI(base_url=stub.url, api_key=KEY, http_client=http) as client:
            agent = agents.Agent("scorer", model=Model("scripted", client))
            config = agents.RunConfig(tracing_disabled=True)
            return (await agents.Runner.run(agent, "Top score?", run_config=config)).final_output

    for mode in "record", "replay":
        with offline(cassette, mode):
            assert asyncio.run(run()) == "Rao made 152."
    assert ["prompt_cache_key" in request.json for request in stub.requests] == [True]


def test_a_miss_that_the_sdk_retries_and_wraps_fails_the_run_once(stub, cassette, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    client = anthropic.Anthropic(base_url=stub.url, api_key=KEY)
    with (
        pytest.raises(CassetteMiss, match="--sandbox-mode=record"),
        offline(cassette) as box,
        suppress(anthropic.APIConnectionError),
    ):
        _messages(client, "Top score?", False)
    assert (len(box.errors), stub.requests) == (1, [])


@pytest.mark.parametrize("api", APIS)
def test_a_secret_that_a_stream_cuts_into_pieces_is_redacted(api, stub, cassette):
    stub.answer = lambda request: f"Use {planted.PROVIDER_KEY} or {planted.PASSWORD}, {KEY}."
    with offline(cassette, "record", redact=planted.REDACT):
        seen(api, stub.url, "Which key?", stream=True)
    planted.assert_clean(cassette.parent)
    with offline(cassette, redact=planted.REDACT):
        replayed = seen(api, stub.url, "Which key?", stream=True)
    assert re.search(r"Use ~\S+~ or ~redacted.password~, ~redacted.credential~\.", str(replayed))


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streaming"])
def test_a_secret_that_a_tool_gave_out_passes_through_the_model(stream, stub, cassette):
    def log_in():
        return {"session": planted.SESSION, "name": "Asha Rao"}

    def balance(session, name):
        assert (session, name) == (planted.SESSION, "Asha Rao")
        return 100

    def agent(box):
        tools = box.wrap({"log_in": log_in, "balance": balance}, writes=[])
        fields = {name: {"type": "string"} for name in inspect.signature(balance).parameters}
        schema = {"name": "balance", "input_schema": {"type": "object", "properties": fields}}
        client = anthropic.Anthropic(base_url=stub.url, api_key=KEY)
        messages = [{"role": "user", "content": json.dumps(tools["log_in"]())}]
        asking = {"model": "scripted", "max_tokens": 9, "messages": messages, "tools": [schema]}
        if stream:
            with client.messages.stream(**asking) as events:
                call = events.get_final_message().content[0]
        else:
            call = client.messages.create(**asking).content[0]
        return tools[call.name](**call.input)

    stub.answer = lambda request: ("balance", json.loads(request.json["messages"][0]["content"]))
    rules = ["session", Pseudonym("name")]
    with offline(cassette, "record", redact=rules) as box:
        assert agent(box) == 100
    stub.stop()
    with offline(cassette, redact=rules) as box:
        assert agent(box) == 100
    planted.assert_clean(cassette.parent)
    text = http_file(cassette).read_text()
    assert "Asha" not in text
    assert '"session":{"type":"string"}' in text
