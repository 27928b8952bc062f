"""Faults that hit a request, below each client's own retries."""

import asyncio
import json
import random
import time
from contextlib import nullcontext

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, SandboxWarning, faults, verify
from tests.http.clients import ask, offline
from tests.http.payments import by_requests, by_stripe, ledger, shop
from tests.http.stub import Raw
from tests.http.test_clients import send  # noqa: F401

RETRIED = [
    faults.timeout(),
    faults.timeout(after=True),
    faults.error(),
    faults.error(after=True),
    faults.status(503, retry_after=0.001),
    faults.status(500, after=True),
    faults.rate_limit(0.001),
    faults.truncate(bytes=9),
]


def lands(fault):
    return "after=True" in repr(fault) or fault.name in ("truncate", "delay")


def test_each_client_meets_what_a_real_failure_gives_it(send, stub):  # noqa: F811
    def broken(fault, timeout=10):
        sent = len(stub.requests)
        with Sandbox() as box:
            box.inject_http("POST /pay", fault, calls=[1])
            first = send("POST", f"{stub.url}/pay?a=1", b"x", timeout)
            assert len(stub.requests) - sent == lands(fault) + (first == whole and fault is lost)
            assert send("POST", f"{stub.url}/pay", b"x").body == b"[1, 2, 3]"
        return first

    stub.answer = lambda request: Raw(b"[1, 2, 3]")
    whole, lost = send("POST", stub.url + "/pay?a=1", b"x"), faults.error(after=True)
    cut, reset = broken(faults.truncate(bytes=4)), broken(lost)
    late, slow = broken(faults.timeout()), broken(faults.delay(60), timeout=0.3)
    assert (broken(faults.status(503)).status, broken(faults.rate_limit()).status) == (503, 429)
    assert broken(faults.delay(0.01)) == broken(faults.truncate(bytes=9)) == whole

    stub.answer = lambda request: Raw(b"[1, ", headers={"Content-Length": 9})
    assert cut is send("POST", stub.url, b"x")
    stub.answer = lambda request: 1 / 0  # so that it hangs up
    assert reset in (send("POST", stub.url, b"x"), whole)  # httplib2 tries again
    stub.answer = lambda request: time.sleep(0.2)
    real = send("POST", stub.url, b"x", timeout=0.05)
    assert issubclass(late, real)
    assert issubclass(slow, real)


def with_openai(url, stream=False):
    client = pytest.importorskip("openai").OpenAI(base_url=url, api_key="any")
    client._calculate_retry_timeout = lambda *_, **__: 0
    reply = client.chat.completions.create(model="scripted", messages=[], stream=stream)
    if stream:
        return "".join(chunk.choices[0].delta.content for chunk in reply)
    return reply.choices[0].message.content


def with_anthropic(url, stream=False):
    async def later():
        client = pytest.importorskip("anthropic").AsyncAnthropic(base_url=url, api_key="any")
        client._calculate_retry_timeout = lambda *_, **__: 0
        reply = await client.messages.create(
            model="scripted", messages=[], max_tokens=9, stream=stream
        )
        if stream:
            return "".join([e.delta.text async for e in reply if e.type == "content_block_delta"])
        return reply.content[0].text

    return asyncio.run(later())


@pytest.mark.parametrize("sdk", [with_openai, with_anthropic])
def test_a_models_client_retries_each_fault_offline(sdk, stub, cassette):
    with offline(cassette, "record"):
        assert sdk(stub.url) == sdk(stub.url, stream=True) == "Rao made 152."
    for fault in RETRIED:
        with offline(cassette) as box:
            box.inject_http("POST *", fault, calls=[1])
            assert sdk(stub.url) == "Rao made 152."
    with offline(cassette) as box:
        box.inject_http("POST *", faults.rate_limit(0.001), calls=[1, 2, 3, 4])
        with pytest.raises(Exception, match="429") as raised:
            sdk(stub.url)
        assert (type(raised.value).__name__, sdk(stub.url, True)) == (
            "RateLimitError",
            "Rao made 152.",
        )
    with offline(cassette) as box:
        box.inject_http("POST *", faults.truncate(bytes=200))
        with pytest.raises(Exception, match=r"(?i)connection"):
            sdk(stub.url, stream=True)
    assert len(stub.requests) == 2


def test_a_broken_stream_first_gives_what_came(stub):
    client = pytest.importorskip("openai").OpenAI(base_url=stub.url, api_key="any")
    with Sandbox() as box:
        box.inject_http("*/chat/completions", faults.truncate(bytes=200))
        chunks = client.chat.completions.create(model="scripted", messages=[], stream=True)
        assert next(chunks).choices[0].delta.content == "Rao mad"
        with pytest.raises(Exception, match=r"(?i)connection"):
            next(chunks)


@pytest.mark.parametrize("fault", RETRIED, ids=repr)
def test_stripe_retries_with_its_key_so_it_pays_once(fault, provider, monkeypatch):
    stripe = pytest.importorskip("stripe")
    monkeypatch.setattr(stripe.HTTPClient, "_sleep_time_seconds", lambda *_, **__: 0)
    address = {"api": provider.url}
    client = stripe.StripeClient("sk_test_dummy", base_addresses=address, max_network_retries=2)
    # It takes neither for a passing failure.
    raises = {"rate_limit": stripe.RateLimitError, "truncate": stripe.APIConnectionError}
    with Sandbox() as box:
        box.inject_http("POST */refunds", fault, calls=[1])
        with pytest.raises(raises[fault.name]) if fault.name in raises else nullcontext():
            client.v1.refunds.create({"amount": 30})
    assert len(provider.refunds) == (fault.name != "rate_limit")


@pytest.mark.parametrize("service", ["sqs", "s3", "sts"])
def test_boto3_retries_in_each_of_its_protocols(service, stub, monkeypatch):
    boto3 = pytest.importorskip("boto3")
    from botocore.config import Config
    from botocore.exceptions import ClientError

    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "x"}
    config = Config(retries={"mode": "standard", "max_attempts": 1})
    client = boto3.client(service, endpoint_url=stub.url, config=config, **keys)
    call, body = {
        "sqs": ("list_queues", b'{"QueueUrls": []}'),
        "s3": ("list_buckets", b"<ListAllMyBucketsResult></ListAllMyBucketsResult>"),
        "sts": (
            "get_caller_identity",
            b"<A><GetCallerIdentityResult></GetCallerIdentityResult></A>",
        ),
    }[service]
    stub.answer = lambda request: Raw(body)
    for fault in RETRIED:
        with Sandbox() as box:
            box.inject_http("*", fault, calls=[1])
            assert getattr(client, call)()["ResponseMetadata"]["RetryAttempts"] == 1
    with Sandbox() as box, pytest.raises(ClientError, match="Throttling"):  # noqa: PT012
        box.inject_http("*", faults.rate_limit())
        getattr(client, call)()


def test_a_rate_hits_the_same_requests_on_every_run(stub):
    def hit(seed):
        found = []
        with Sandbox(fault_seed=seed) as box:
            box.inject_http("*", faults.error(), rate=0.5)
            for number in range(12):
                try:
                    ask(stub, "a")
                except ConnectionError:
                    found.append(number)
        return found

    assert hit(1) == hit(1) != hit(2)
    assert 0 < len(hit(1)) < 12


def test_one_that_never_fires_or_cannot_apply_says_so(stub):
    with pytest.raises(SandboxError, match=r"never fired at calls=\[2\]"), Sandbox() as box:  # noqa: PT012
        box.inject_http("POST *", faults.delay(0), calls=[2])
        ask(stub, "a")
    with pytest.warns(SandboxWarning, match="never fired"), Sandbox() as box:  # noqa: PT031
        box.inject_http("GET *", faults.timeout())
        ask(stub, "a")
    with Sandbox() as box, pytest.raises(ValueError, match="can't hit a request"):
        box.inject_http("*", faults.empty())


# Inside a tool


def service(provider):
    from sandbox.worlds import ServiceWorld

    return ServiceWorld(provider.url, reset=provider.reset, state=provider.state)


def careless(url):
    def refund(amount: int):
        for _ in range(3):
            try:
                return by_requests("POST", f"{url}/v1/refunds", {"amount": amount}, {})["id"]
            except (OSError, KeyError, json.JSONDecodeError):
                continue
        return "failed"

    def refunded():
        return by_requests("GET", f"{url}/v1/balance", None, {})["refunded"]

    return {"refund": refund, "refunded": refunded}


def play(cassette, mode, provider, calls, fault=None, at=None):
    with Sandbox(cassette, mode=mode, world=service(provider)) as box:
        if fault:
            box.inject_http("POST */refunds", fault, tool="refund", calls=at)
        tools = box.wrap(careless(provider.url))
        answers = [tools[name](*args) for name, *args in calls]
    return answers, [step.faults for step in box.trace]


@pytest.mark.parametrize(("tool", "said"), [("refund", "another tool"), ("refnd", "nearest")])
def test_one_that_names_an_inner_tool_or_none_raises(provider, tool, said):
    def run(box):
        refund = box.wrap(careless(provider.url))["refund"]
        box.inject_http("POST *", faults.timeout(), tool=tool)
        box.wrap({"outer": lambda: refund(30)})["outer"]()

    with pytest.raises(SandboxError, match=said), Sandbox(world=service(provider)) as box:
        run(box)


def test_a_lost_reply_pays_twice_and_that_replays_offline(provider, cassette):
    calls, lost = [("refund", 30), ("refund", 5), ("refunded",)], faults.timeout(after=True)
    assert play(cassette, "record", provider, calls)[0] == ["re_1", "re_2", 35]
    broken = (["re_1", "re_3", 40], [(), ("timeout",), ()])
    with pytest.raises(CassetteMiss, match=r"under POST \*/refunds:timeout"):
        play(cassette, "replay", provider, calls, lost, [2])
    assert play(cassette, "extend", provider, calls, lost, [2]) == broken
    sent = len(provider.requests)
    assert play(cassette, "replay", provider, calls, lost, [2]) == broken
    assert play(cassette, "replay", provider, calls)[0] == ["re_1", "re_2", 35]
    assert len(provider.requests) == sent
    drift = verify(cassette, careless(provider.url), service(provider))
    assert (drift.passed, drift.checked) == (True, 6)


def test_a_run_is_never_served_what_another_runs_fault_caused(provider, cassette):
    draw = random.Random(5)
    choices = [("refund", 30), ("refund", 5), ("refunded",)]
    for _ in range(25):
        calls = [choices[0], *draw.choices(choices, k=2), choices[2]]
        fault = draw.choice([None, None, None, *RETRIED])
        at = draw.choice([[1], [1, 2], None]) if fault and fault.name != "truncate" else [1]
        expected = play(None, "live", provider, calls, fault, at)
        assert play(cassette, "extend", provider, calls, fault, at) == expected
        assert play(cassette, "replay", provider, calls, fault, at) == expected


@pytest.mark.parametrize("mode", ["replay", "extend", "refresh"])
@pytest.mark.parametrize("record_http", [(), "refund"])
def test_an_external_call_is_not_run_under_a_fault(mode, record_http, provider, cassette):
    def run(mode, *fault):
        with Sandbox(cassette, mode=mode, world=(world := ledger())) as box:
            if fault:
                box.inject_http("POST *", *fault, tool="refund")
            box.wrap(shop(world, provider.url, by_stripe), record_http=record_http)["refund"](30)

    pytest.importorskip("stripe")
    run("record")
    with pytest.raises(CassetteMiss, match="ServiceWorld"):
        run(mode, faults.timeout(after=True))
    assert len(provider.requests) == 1
