"""A tool that pays and writes a row is run again with its requests served, and nothing sent."""

import logging
import logging.handlers
import random
import uuid

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, WorldDiverged, verify
from tests.http.payments import SENDERS, by_requests, ledger, shop
from tests.http.stub import Raw

PAYING = ["refund", "refund_with_key"]


def run(cassette, mode, provider, *calls, send=by_requests, record_http=PAYING, make=shop):
    with Sandbox(cassette, mode=mode, world=(world := ledger())) as box:
        tools = box.wrap(make(world, provider.url, send), record_http=record_http)
        return [tools[name](*args) for name, *args in calls]


def posts(provider):
    return sum(request.command == "POST" for request in provider.requests)


@pytest.mark.parametrize("client", SENDERS)
def test_random_runs_agree_with_the_bare_tools_or_stop_and_pay_nothing_twice(
    client, provider, tmp_path
):
    pytest.importorskip(client)
    choices = [("refund", 30), ("refund", 5), ("refund_with_key", 7), ("refunded",)]
    choices += [("note", "a"), ("note", "b"), ("rows",), ("rows",)]
    draw, served = random.Random(client), 0
    for number in range(3):
        cassette, paid = tmp_path / f"{number}.jsonl", set()
        calls = draw.choices(choices, k=4)
        for _ in range(5):
            provider.reset()
            bare = shop(ledger(), provider.url, SENDERS[client])
            expected = [bare[name](*args) for name, *args in calls]
            provider.reset()
            try:
                assert run(cassette, "extend", provider, *calls, send=SENDERS[client]) == expected
            except CassetteMiss as stop:
                assert "never sent" in str(stop)  # noqa: PT017
            else:
                sent = len(provider.requests)
                assert run(cassette, "replay", provider, *calls, send=SENDERS[client]) == expected
                assert len(provider.requests) == sent
                served += any(name in PAYING for name, *_ in calls) and not provider.refunds
            amounts = tuple(refund["amount"] for refund in provider.refunds)
            assert amounts not in paid
            paid |= {amounts[: n + 1] for n in range(len(amounts))}
            calls.insert(draw.randrange(len(calls) + 1), draw.choice(choices[2:]))
            calls.pop(draw.randrange(len(calls)))
    assert served


def test_without_it_the_dead_end_names_it(provider, cassette):
    run(cassette, "record", provider, ("refund", 30), record_http=())
    with pytest.raises(CassetteMiss, match='record_http="refund"'):
        run(cassette, "extend", provider, ("refund", 30), ("rows",), record_http=())
    assert '"requests":' not in cassette.read_text()


def test_the_world_catches_up_in_extend_and_after_a_replay(provider, cassette):
    run(cassette, "record", provider, ("refund", 30))
    assert run(cassette, "extend", provider, ("refund", 30), ("rows",)) == ["re_1", ["re_1"]]
    with Sandbox(cassette, mode="replay", world=(world := ledger())) as box:
        box.wrap(shop(world, provider.url), record_http=PAYING)["refund"](30)
    assert box.catch_up().state == {"rows": ["re_1"]}
    assert len(provider.requests) == 1


def test_a_new_path_is_served_where_the_hosts_writes_match_a_recording(provider, cassette):
    run(cassette, "record", provider, ("refund", 30), ("refund", 5))
    calls = ("note", "a"), ("refund", 30), ("note", "b"), ("refund", 5), ("rows",)
    assert run(cassette, "extend", provider, *calls)[-1] == ["a", "re_1", "b", "re_2"]
    for new in ("refund", 6), ("refund", 30), ("refunded",):
        with pytest.raises(CassetteMiss, match="never sent"):
            run(cassette, "extend", provider, ("note", "c"), ("refund", 30), new)
    assert len(provider.requests) == 2


def test_a_caller_is_still_known_once_the_cassette_has_moved(provider, cassette):
    def send(method, url, body, headers):
        return by_requests(method, url, body, {"Authorization": "Bearer shop-7Qz1-horse"})

    run(cassette, "record", provider, ("refund", 30), send=send)
    moved = cassette.rename(cassette.with_name("elsewhere.jsonl"))
    assert run(moved, "extend", provider, ("note", "a"), ("refund", 30), send=send)[1] == "re_1"


def test_a_host_that_another_tool_wrote_to_is_not_answered_from_a_recording(provider, cassette):
    run(cassette, "record", provider, ("refund", 30), record_http="refund")
    provider.reset()
    calls = ("note", "a"), ("refund_with_key", 7), ("refund", 30)
    with Sandbox(cassette, mode="extend", world=(world := ledger())) as box:
        tools = box.wrap(
            shop(world, provider.url), record_http="refund", external="refund_with_key"
        )
        assert [tools[name](*args) for name, *args in calls][-1] == "re_2"


def test_a_pinned_key_is_fresh_on_the_wire_and_the_same_for_a_retry(provider, cassette):
    for mode in "record", "record", "live":
        run(cassette, mode, provider, ("refund_with_key", 7))
    keys = [r.headers["Idempotency-Key"] for r in provider.requests if r.command == "POST"]
    assert (keys[::2], len(set(keys)), len(provider.refunds)) == (keys[1::2], 3, 3)


def test_a_key_of_the_apps_own_is_sent_as_it_is(provider, cassette):
    def send(method, url, body, headers):
        return by_requests(method, url, body, {"Idempotency-Key": "order-7"})

    run(cassette, "record", provider, ("refund", 30), send=send)
    assert provider.requests[0].headers["Idempotency-Key"] == "order-7"


def more_money(method, url, body, headers):
    return by_requests(method, url, {"amount": body["amount"] + 1}, headers)


def with_a_key(method, url, body, headers):
    return by_requests(method, url, body, {"Idempotency-Key": str(uuid.uuid4())})


def nothing(method, url, body, headers):
    return {"id": "re_1"}


def twice(method, url, body, headers):
    return by_requests(method, url, body, headers) and by_requests(method, url, body, headers)


@pytest.mark.parametrize("mode", ["extend", "refresh"])
@pytest.mark.parametrize(
    ("edited", "named"),
    [
        (more_money, "amount: recorded 30, now 31"),
        (with_a_key, "idempotency-key"),
        (nothing, "no longer sends POST"),
        (twice, "sends POST .*, which it did not"),
    ],
)
def test_a_request_that_differs_or_goes_unused_stops(edited, named, mode, provider, cassette):
    run(cassette, "record", provider, ("refund", 30))
    with pytest.raises(WorldDiverged, match=named):
        run(cassette, mode, provider, ("refund", 30), send=edited)
    assert len(provider.requests) == 1


def test_a_refresh_and_verify_run_every_path_and_send_no_write(provider, cassette):
    def edited(method, url, body, headers):
        return by_requests(method, url, body, headers) | {"seen": True}

    paths = [("refund", 30), ("rows",)], [("note", "a"), ("refund_with_key", 7), ("rows",)]
    answers = []
    for path in paths:
        provider.reset()
        answers.append(run(cassette, "extend", provider, *path))
    sent, world = posts(provider), ledger()
    assert verify(cassette, shop(world, provider.url), world, record_http=PAYING).checked == 5
    run(cassette, "refresh", provider, *paths[0], send=edited)
    assert [run(cassette, "replay", provider, *path, send=edited) for path in paths] == answers
    assert posts(provider) == sent


def test_logins_and_logs_are_sent_and_not_stored(provider, stub, cassette):
    stub.answer = lambda request: Raw({})
    log = logging.Logger("audit")
    log.addHandler(logging.handlers.HTTPHandler(stub.url.removeprefix("http://"), "/log", "POST"))

    def send(method, url, body, headers):
        token = by_requests("POST", url.replace("refunds", "login"), {"user": "shop"}, {})["token"]
        log.warning("paying")
        return by_requests(method, url, body, {"Authorization": f"Bearer {token}"})

    run(cassette, "record", provider, ("refund", 30), send=send)
    run(cassette, "extend", provider, ("refund", 30), ("rows",), send=send)
    assert [request.path for request in provider.requests].count("/v1/login") == 2
    assert (len(provider.refunds), len(stub.requests)) == (1, 1)
    token = provider.requests[1].headers["Authorization"].split()[1]
    assert not any(text in cassette.read_text() for text in ("/login", "/log", token))


def test_another_users_reply_is_not_served(provider, cassette):
    def make(world, url, send):
        def pay(user: str):
            login = {"Authorization": f"Bearer {user * 8}-7Qz1"}
            world.state["rows"].append(send("POST", f"{url}/v1/refunds", {"amount": 1}, login))
            return world.state["rows"][-1]["id"]

        return {"pay": pay}

    assert run(cassette, "record", provider, ("pay", "ann"), make=make, record_http="*") == ["re_1"]
    assert run(cassette, "extend", provider, ("pay", "bob"), make=make, record_http="*") == ["re_2"]


def test_a_call_that_also_has_another_effect_stays_external(provider, cassette, tmp_path):
    def send(method, url, body, headers):
        with (tmp_path / "receipts.txt").open("a") as file:
            file.write("paid\n")
        return by_requests(method, url, body, headers)

    run(cassette, "record", provider, ("refund", 30), send=send)
    with pytest.raises(CassetteMiss, match="it is external"):
        run(cassette, "extend", provider, ("refund", 30), ("rows",), send=send)
    assert (tmp_path / "receipts.txt").read_text() == "paid\n"


def test_boto3_and_a_model_are_served_too(stub, cassette):
    boto3, openai = pytest.importorskip("boto3"), pytest.importorskip("openai")
    stub.answer = lambda request: "Filed." if "chat" in request.path else Raw({"ARN": "arn:1"})
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "x"}
    secrets = boto3.client("secretsmanager", endpoint_url=stub.url, **keys)
    model = openai.OpenAI(base_url=stub.url, api_key="any")

    def make(world, url, send):
        def file(name: str):
            said = model.chat.completions.create(model="scripted", messages=[{"content": name}])
            made = secrets.create_secret(Name=name)  # which draws a token for the body
            world.state["rows"].append((said.choices[0].message.content, made["ARN"]))

        return {"file": file, "rows": shop(world, url)["rows"]}

    run(cassette, "record", stub, ("file", "a"), make=make, record_http="file")
    found = run(cassette, "extend", stub, ("file", "a"), ("rows",), make=make, record_http="file")
    assert (found[-1], len(stub.requests)) == ([("Filed.", "arn:1")], 2)


def test_it_does_not_go_with_external(provider):
    with Sandbox() as box, pytest.raises(SandboxError, match="external= and record_http="):
        box.wrap(shop(ledger(), provider.url), record_http="refund", external="refund")


def test_keyed_requests_that_race_are_served_in_any_order_and_more_than_once(provider, cassette):
    order = iter([(1, 2), (2, 1), (1, 2)])

    def make(world, url, send):
        def split():
            paid = {
                n: with_a_key("POST", f"{url}/v1/refunds", {"amount": n}, {}) for n in next(order)
            }
            world.state["rows"] += [paid[1]["id"], paid[2]["id"]]

        return {"split": split}

    run(cassette, "record", provider, ("split",), make=make, record_http="*")
    with Sandbox(cassette, mode="replay", world=(world := ledger())) as box:
        box.wrap(make(world, provider.url, by_requests), record_http="*")["split"]()
    for _ in range(2):
        assert box.catch_up().state == {"rows": ["re_1", "re_2"]}
        world.reset()
    assert len(provider.requests) == 2
