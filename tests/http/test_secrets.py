import base64
import gzip
import json
import zlib
from urllib.parse import urlencode

import pytest

from sandbox import CassetteError, CassetteMiss, Pseudonym, SandboxError, SandboxWarning
from tests.http.clients import ask, fetch, http_file, offline
from tests.http.stub import Raw
from tests.values import planted

OPAQUE = planted.URL_PASSWORD  # on its own, no rule and no pattern knows it

CARRIERS = {
    "header": lambda key: ("/", None, {"X-Goog-Api-Key": key}),
    "bearer": lambda key: ("/", None, {"Authorization": f"Token {key}"}),
    "query": lambda key: (f"/?alt=sse&key={key}", None, {}),
    "form": lambda key: ("/", urlencode({"grant_type": "a b", "client_secret": key}).encode(), {}),
    "json": lambda key: ("/search", {"model": "m", "servers": [{"authorization_token": key}]}, {}),
    "gzip": lambda key: (
        "/",
        gzip.compress(json.dumps({"apiKey": key}).encode()),
        {"Content-Encoding": "gzip"},
    ),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_credential_and_its_echo_are_left_out_and_a_dummy_matches(carrier, stub, cassette):
    cookie = {"Set-Cookie": f"id={planted.SESSION}"}
    stub.answer = lambda request: Raw({"said": f"{OPAQUE} passed the test"}, headers=cookie)
    for mode, key in ("record", OPAQUE), ("replay", "test"):
        path, body, headers = CARRIERS[carrier](key)
        with offline(cassette, mode):
            reply = json.loads(fetch(stub.url + path, body, headers))
    assert reply == {"said": "~redacted.credential~ passed the test"}
    planted.assert_clean(cassette.parent)


def test_a_login_in_the_url_is_left_out(stub, cassette):
    httpx = pytest.importorskip("httpx")
    stub.answer = lambda request: Raw({})
    for mode, login in ("record", f"app:{OPAQUE}"), ("replay", "ci:dummy"):
        with offline(cassette, mode):
            assert httpx.get(stub.url.replace("://", f"://{login}@")).json() == {}
    planted.assert_clean(cassette.parent)


COMPRESSORS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "Deflate": lambda data: zlib.compress(data, wbits=-zlib.MAX_WBITS),
    "deflate, gzip": lambda data: gzip.compress(zlib.compress(data)),
    "zstd": lambda data: pytest.importorskip("zstandard").compress(data),
}


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_reply_is_stored_plain_and_redacted(encoding, stub, cassette):
    body = COMPRESSORS[encoding](json.dumps({"access_token": OPAQUE}).encode())
    stub.answer = lambda request: Raw(body, headers={"Content-Encoding": encoding})
    with offline(cassette, "record"):
        assert fetch(stub.url) == body
    assert '"access_token":"~redacted.access_token.' in http_file(cassette).read_text()


def test_a_reply_that_cannot_be_decoded_is_not_stored(stub, cassette):
    stub.answer = lambda request: Raw(b"\xff", headers={"Content-Encoding": "compress"})
    with pytest.raises(CassetteError, match="Accept-Encoding"), offline(cassette, "extend"):
        fetch(stub.url)
    assert not http_file(cassette).exists()


@pytest.mark.parametrize("mode", ["record", "extend"])
def test_no_planted_secret_reaches_the_file_or_a_miss(mode, stub, cassette):
    stub.answer = lambda request: request.json["messages"][0]["content"]
    with offline(cassette, mode, redact=planted.REDACT) as box:
        said = planted.agent(box.wrap(planted.TOOLS, writes=planted.WRITES))
        assert planted.leaks(ask(stub, said)) >= {"API_KEY", "SESSION", "PRIVATE_KEY"}
        stub.answer = lambda request: Raw(b"\xff" + said.encode())
        fetch(f"{stub.url}/?{urlencode({'q': planted.PASSWORD})}", b"\xfe" + said.encode())
    planted.assert_clean(cassette.parent)
    binary = json.loads(http_file(cassette).read_text("utf-8").splitlines()[-1])
    for message in binary["request"], binary["response"]:
        planted.assert_clean(base64.b64decode(message["base64"]))

    with pytest.raises(CassetteMiss) as miss, offline(cassette, redact=planted.REDACT):
        ask(stub, f"{planted.PASSWORD} {planted.PROVIDER_KEY}")
    planted.assert_clean(str(miss.value))


def test_a_value_that_only_later_proves_secret_is_redacted_with_a_warning(stub, cassette):
    def record():
        with offline(cassette, "record", redact=["api_key"]) as box:
            ask(stub, f"Log in with {planted.API_KEY}")
            box.wrap({"log_in": lambda api_key: "ok"})["log_in"](planted.API_KEY)

    with pytest.warns(SandboxWarning, match=r"Secret\(name, value\)"):
        record()
    planted.assert_clean(cassette.parent)


def test_a_prompt_replays_that_holds_what_a_tool_later_gives_out_as_a_secret(stub, cassette):
    def agent(mode, told):
        with offline(cassette, mode) as box:
            ask(stub, f"I use {told} here")
            table = box.wrap({"users": lambda: f"id,password\n1,{planted.BEARER}"}, writes=[])
            return ask(stub, f"I use {told} here", table["users"]())

    assert agent("record", planted.BEARER) == agent("replay", planted.BEARER)
    planted.assert_clean(cassette.parent)
    with pytest.raises(CassetteMiss):
        agent("replay", OPAQUE)


def test_requests_that_differ_only_in_a_secret_never_share_an_answer(stub, cassette):
    def charge_both(rule, mode):
        with offline(cassette, mode, redact=[rule]):
            return [json.loads(fetch(stub.url, {"card": card})) for card in ("41111", "42222")]

    stub.answer = lambda request: Raw([request.json["card"] == "41111"])
    with pytest.raises(SandboxError, match="Pseudonym"):
        charge_both("card", "record")
    for mode in "record", "replay":
        assert charge_both(Pseudonym("card"), mode) == [[True], [False]]


@pytest.mark.parametrize("carrier", ["query", "form", "json"])
def test_a_pseudonym_keeps_apart_what_would_be_taken_for_a_credential(carrier, stub, cassette):
    def look_up(mode, *keys):
        rules = map(Pseudonym, ["key", "client_secret", "authorization_token"])
        with offline(cassette, mode, redact=list(rules)):
            requests = map(CARRIERS[carrier], keys)
            return {json.loads(fetch(stub.url + path, body))[0] for path, body, _ in requests}

    stub.answer = lambda request: Raw([len(stub.requests)])
    assert look_up("record", "user-ada", OPAQUE) == {1, 2}
    assert look_up("replay", OPAQUE) == {2}
    with pytest.raises(CassetteMiss):
        look_up("replay", "user-bob")
    planted.assert_clean(cassette.parent)


def test_a_reply_that_starts_with_a_byte_order_mark_is_redacted(stub, cassette):
    stub.answer = lambda request: Raw(json.dumps({"access_token": OPAQUE}).encode("utf-8-sig"))
    with offline(cassette, "record"):
        fetch(stub.url)
    planted.assert_clean(cassette.parent)


def test_ordinary_data_is_untouched(stub, cassette):
    call = {"type": "tool_use", "input": {"page_token": OPAQUE, "key": "C major"}}
    stub.answer = lambda request: Raw({"content": [call], "token": "the"})
    url, body = f"{stub.url}/?page_token=abc", {"model": "m", "max_tokens": 5}
    for mode in "record", "replay":
        with offline(cassette, mode):
            assert json.loads(fetch(url, body)) == {"content": [call], "token": "the"}
    assert "redacted" not in http_file(cassette).read_text()


def test_a_field_rule_reaches_messages_that_are_not_a_models(stub, cassette):
    stub.answer = lambda request: Raw({})
    with offline(cassette, "record", redact=["name"]):
        fetch(f"{stub.url}/sms", {"messages": [{"name": "Annabel Lee-Quist", "text": "Paid."}]})
    assert "Annabel" not in http_file(cassette).read_text()
