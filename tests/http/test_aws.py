"""boto3 against a loopback stub. A client is given its endpoint and keys, and asks no other."""

import base64
import json
import struct
import zlib

import pytest

from tests.http.clients import fetch, http_file, offline
from tests.http.stub import Raw
from tests.values import planted

boto3 = pytest.importorskip("boto3")
Config = pytest.importorskip("botocore.config").Config

TEMPORARY = {
    "AccessKeyId": "ASIA" + "Q7W2E4R6T3Y5U7I2",
    "SecretAccessKey": "wJ4lr/Xk9+" + "Qm2Zp7Vb3Nc5RtHj4Kp8WsGd6Fy2Qx",
    "SessionToken": "FwoGZXIvYXdzE" + "Mn5Bv7Cz/Lk9Jh3Gf+Tg8Yh2Uj==",
}


@pytest.fixture
def client(stub, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

    def client(service, *keys):
        session = boto3.Session(*(keys or ("testing", "testing")), region_name="eu-west-1")
        config = Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy")
        return session.client(service, endpoint_url=stub.url, config=config)

    return client


def assert_none_is_stored(cassette):
    text = http_file(cassette).read_text()
    assert not [value for value in TEMPORARY.values() if value[-12:] in text]


def test_an_assumed_roles_keys_are_not_stored_and_their_requests_replay(client, stub, cassette):
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in TEMPORARY.items())
    fields += "<Expiration>2026-05-01T10:00:00Z</Expiration>"
    role = f"<R><AssumeRoleResult><Credentials>{fields}</Credentials></AssumeRoleResult></R>"
    stub.answer = lambda request: Raw(role.encode() if request.body else b"the file")
    for mode in "record", "replay":
        with offline(cassette, mode):
            arn = "arn:aws:iam::123456789012:role/reader"
            keys = client("sts").assume_role(RoleArn=arn, RoleSessionName="test")["Credentials"]
            found = client("s3", *map(keys.get, TEMPORARY)).get_object(Bucket="b", Key="k")
            assert found["Body"].read() == b"the file"
    assert (len(stub.requests), keys["Expiration"].year) == (2, 2999)
    assert_none_is_stored(cassette)


def test_a_containers_keys_are_not_stored(stub, cassette):
    keys = {name.replace("SessionToken", "Token"): value for name, value in TEMPORARY.items()}
    stub.answer = lambda request: Raw(json.dumps(keys, indent=2, separators=(",", " : ")).encode())
    with offline(cassette, "record"):
        assert json.loads(fetch(stub.url)) == keys
    assert_none_is_stored(cassette)


def frame(kind, event):
    name, payload = b":event-type", json.dumps(event).encode()
    head = b"\x0d:message-type\x07\x00\x05event"
    head += bytes([len(name)]) + name + b"\x07" + len(kind).to_bytes(2) + kind.encode()
    start = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    start += zlib.crc32(start).to_bytes(4) + head + payload
    return start + zlib.crc32(start).to_bytes(4)


def converse(client):
    messages = [{"role": "user", "content": [{"text": "Which key?"}]}]
    stream = client.converse_stream(modelId="m", messages=messages)["stream"]
    return [event["contentBlockDelta"]["delta"]["text"] for event in stream]


def invoke(client):
    stream = client.invoke_model_with_response_stream(modelId="m", body=b"{}")["body"]
    return [json.loads(event["chunk"]["bytes"])["delta"]["text"] for event in stream]


@pytest.mark.parametrize("call", [converse, invoke])
def test_a_bedrock_stream_that_holds_a_secret_replays_without_it(call, client, stub, cassette):
    said = f"Use {planted.PROVIDER_KEY} today."
    events = [{"delta": {"text": said[n : n + 7]}} for n in range(0, len(said), 7)]
    if call is converse:
        frames = [frame("contentBlockDelta", event | {"contentBlockIndex": 0}) for event in events]
    else:
        packed = (base64.b64encode(json.dumps(event).encode()).decode() for event in events)
        frames = [frame("chunk", {"bytes": event}) for event in packed]
    kind = {"Content-Type": "application/vnd.amazon.eventstream"}
    stub.answer = lambda request: Raw(b"".join(frames), headers=kind)
    with offline(cassette, "record"):
        assert "".join(call(client("bedrock-runtime"))) == said
    with offline(cassette):
        pieces = call(client("bedrock-runtime"))
    assert len(pieces) == len(events)
    assert "".join(pieces).startswith("Use ~redacted.")
    planted.assert_clean("".join(pieces))


def test_a_request_that_was_signed_at_the_real_time_replays_under_now(client, stub, cassette):
    stub.answer = lambda request: Raw(
        b"<ListAllMyBucketsResult><Buckets/></ListAllMyBucketsResult>"
    )
    for mode in "record", "replay":
        with offline(cassette, mode, now="2020-01-01"):
            assert client("s3").list_buckets()["Buckets"] == []
    [sent] = stub.requests
    assert not sent.headers["x-amz-date"].startswith("2020")
