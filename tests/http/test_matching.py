import base64
import json
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from sandbox import CassetteMiss, Secret
from sandbox._core.sandbox import session_of
from tests.http.clients import ask, fetch, http_file, offline
from tests.http.stub import Raw

ANN, BOB = "ann-7c1f9e04b2d85a36", "bob-52e8a0d6c41f7b93"


@pytest.fixture
def get(stub):
    """Gives the number of the request that the server answered."""
    stub.answer = lambda request: Raw([len(stub.requests)])
    return lambda path="/", body=None, **headers: json.loads(
        fetch(stub.url + path, body, {n.replace("_", "-"): v for n, v in headers.items()})
    )[0]


@pytest.mark.parametrize("name", ["x-tenant", "accept-language", "anthropic-beta", "cookie"])
def test_a_header_counts_and_the_miss_names_it(name, get, cassette):
    with offline(cassette, "record"):
        get(**{name: "a=north"})
    named = rf"(?s)headers.{name}: recorded .*ignore_headers=\['{name}'\]"
    for headers in {name: "a=south"}, {}:
        with pytest.raises(CassetteMiss, match=named), offline(cassette):
            get(**headers)


def test_ignore_headers_drops_one_also_from_a_recording_that_has_it(get, cassette):
    with offline(cassette, "record"):
        get(x_run="1")
    with offline(cassette, ignore_headers=["X-Run"]):
        assert get(x_run="2") == get() == 1


def test_what_transports_sdks_and_tracing_vary_does_not_count(get, cassette):
    names = "user-agent traceparent sentry-trace x-request-id idempotency-key x-stainless-os"
    for mode in "record", "replay":
        with offline(cassette, mode):
            assert get(**dict.fromkeys(names.split(), mode)) == 1


def test_the_order_and_escaping_of_a_querys_or_a_forms_fields_do_not_count(get, cassette):
    with offline(cassette, "record"):
        get("/?city=New%20York&day=2&day=3", b"a=1&b=2")
    with offline(cassette):
        assert get("/?day=2&city=New+York&day=3", b"b=2&a=1") == 1
    with pytest.raises(CassetteMiss), offline(cassette):
        get("/?city=New%20York&day=3&day=2", b"a=1&b=2")


def test_a_short_key_in_a_query_is_data(get, cassette):
    with offline(cassette, "record"):
        assert [get("/?key=oslo"), get("/?key=pune")] == [1, 2]
    with offline(cassette):
        assert [get("/?key=pune"), get("/?key=oslo")] == [2, 1]
    with pytest.raises(CassetteMiss, match="key=lima"), offline(cassette):
        get("/?key=lima")


CALLERS = {
    "bearer": lambda get, key: get(authorization=f"Bearer {key}"),
    "header": lambda get, key: get(x_api_key=key),
    "cookie": lambda get, key: get(cookie=f"theme=dark; sid={key}"),
    "query": lambda get, key: get(f"/?api_key={key}"),
    "body": lambda get, key: get("/search", {"access_token": key}),
    "signature": lambda get, key: get(authorization=f"AWS4 Credential={key}/1, Signature={id([])}"),
}


@pytest.mark.parametrize("carrier", CALLERS)
def test_two_credentials_in_a_run_are_two_callers(carrier, get, cassette):
    def run(mode, *keys):
        with offline(cassette, mode):
            return [CALLERS[carrier](get, key) for key in keys]

    assert run("record", ANN, BOB) == [1, 2]
    assert run("replay", BOB, ANN) == [2, 1]
    with pytest.raises(CassetteMiss, match=r"(?s)another caller.*Secret\(name, value\)"):
        run("replay", "eve-0b6d3f8a19c4e752")
    assert not {ANN, BOB} & set(http_file(cassette).read_text().split('"'))


@pytest.mark.parametrize("mode", ["replay", "extend"])
def test_one_callers_recording_is_not_served_to_two(mode, get, cassette):
    with offline(cassette, "record"):
        get(authorization=ANN)

    def run():
        with offline(cassette, mode):
            get(authorization=BOB), get(authorization=ANN)

    with pytest.raises(CassetteMiss, match="a second authorization"):
        run()


def test_a_guest_is_not_served_a_members_answer(get, cassette):
    with offline(cassette, "record"):
        get(authorization=ANN)
    with pytest.raises(CassetteMiss, match="authorization"), offline(cassette):
        get()


def test_callers_that_are_named_or_ignored_replay_with_dummies(get, cassette):
    for mode, ann, bob in ("record", ANN, BOB), ("replay", "dummy-of-ann", "dummy-of-bob"):
        with offline(cassette, mode, redact=[Secret("ann", ann), Secret("bob", bob)]):
            assert [get(authorization=ann), get(authorization=bob)] == [1, 2]
    for mode, keys in ("record", [ANN, BOB]), ("replay", ["dummy"] * 2):
        with offline(cassette, mode, ignore_headers=["authorization"]):
            assert [get(authorization=key) for key in keys] == [3, 4]


def test_a_fresh_token_for_the_same_person_is_the_same_caller(get, cassette):
    def token(person, issued):
        parts = {"alg": "HS256"}, {"sub": person, "iat": issued}, {"signed": issued}
        return ".".join(base64.b64encode(json.dumps(p).encode()).decode().strip("=") for p in parts)

    with offline(cassette, "record"):
        get(authorization=token("ann", 1)), get(authorization=token("bob", 1))
    with offline(cassette):
        assert [get(authorization=token(person, 2)) for person in ("bob", "ann")] == [2, 1]


def test_a_wrong_password_misses(get, cassette):
    with offline(cassette, "record"):
        get("/login", {"password": "correct-horse"})
    with pytest.raises(CassetteMiss), offline(cassette):
        get("/login", {"password": "battery-staple"})


@pytest.fixture
def site(stub):
    """A cookie login. Each page tells whose it is."""

    def answer(request):
        if request.path == "/login":
            session = {"ann": ANN, "bob": BOB}[request.json["user"]]
            expires = "Expires=Sat, 02 May 2026 09:00:00 GMT"
            return Raw({}, headers={"Set-Cookie": [f"sid={session}; {expires}", "theme=dark"]})
        return Raw([request.headers.get("cookie", "sid=guest").partition("sid=")[2][:3]])

    stub.answer = answer
    return stub.url


def test_a_cookie_login_replays_after_it_has_expired_and_tells_members_apart(site, cassette):
    requests = pytest.importorskip("requests")
    time_machine = pytest.importorskip("time_machine")

    def visit(*members):
        sessions = {"ann": requests.Session(), "bob": requests.Session()}
        for user, session in sessions.items():
            session.post(f"{site}/login", json={"user": user})
        assert sessions["ann"].cookies["theme"] == "dark"
        return [sessions[member].get(f"{site}/me").json()[0] for member in members]

    with time_machine.travel("2026-05-01"), offline(cassette, "record"):
        assert visit("ann") == ["ann"]
    assert ANN not in http_file(cassette).read_text()
    with time_machine.travel("2027-05-01"):
        with offline(cassette):
            assert visit("ann") == ["ann"]
        with pytest.raises(CassetteMiss, match="another caller"), offline(cassette):
            visit("bob")


def test_extend_stops_rather_than_save_a_guests_page(site, stub, cassette):
    requests = pytest.importorskip("requests")

    def visit(mode, page):
        with offline(cassette, mode, now="2026-05-01"), requests.Session() as session:
            session.post(f"{site}/login", json={"user": "ann"})
            return session.post(site + page).json()

    assert visit("record", "/me") == ["ann"]
    with pytest.raises(CassetteMiss, match='mode="record"'):
        visit("extend", "/orders")
    assert len(stub.requests) == 2


def test_a_providers_cookies_do_not_keep_a_conversation_from_extending(stub, cassette):
    requests = pytest.importorskip("requests")
    stub.answer = lambda request: Raw([1], headers={"Set-Cookie": f"route={ANN}"})
    for prompts in "a", "ab":
        with offline(cassette, "extend"), requests.Session() as session:
            for prompt in prompts:
                session.post(stub.url, json={"messages": [prompt]})
    assert len(stub.requests) == 2


def test_a_read_belongs_to_the_writes_before_it(get, cassette):
    def run(mode, steps):
        with offline(cassette, mode):
            return [get("/cart", None if step == "?" else {"add": step}) for step in steps]

    assert run("record", "?ab?") == run("replay", "?ab?") == [1, 2, 3, 4]
    assert run("replay", "ab?") == [2, 3, 4]
    for steps in "a?", "ba?":
        with pytest.raises(CassetteMiss, match="after other requests"):
            run("replay", steps)
    with pytest.raises(CassetteMiss, match="could be stale"):
        run("extend", "a?")


def rpc(method):
    return lambda get, n: get("/rpc", {"jsonrpc": "2.0", "method": method, "params": [n]})


def graphql(document):
    return lambda get, n: get("/graphql", {"query": document, "variables": {"n": n}})


KNOWN_READS = {
    "query": graphql("query Cart { cart { mutation } }"),
    "bare query": graphql("# the cart\n{ cart }"),
    "batch": lambda get, n: get("/graphql", [{"query": "{ a }"}, {"query": f"{{ b{n} }}"}]),
    "document": lambda get, n: get("/", b"query { c%d }" % n, content_type="application/graphql"),
    "search": lambda get, n: get("/carts/_search", {"size": n}),
    "rpc": rpc("eth_getBalance"),
    "aws": lambda get, n: get("/", {"Key": n}, x_amz_target="DynamoDB_20120810.GetItem"),
}
MAY_WRITE = {
    "mutation": graphql("mutation { add }"),
    "after a fragment": graphql("fragment F on Cart { id }\nmutation { add { ...F } }"),
    "batch": lambda get, n: get("/graphql", [{"query": "{ a }"}, {"query": f"mutation {{b{n}}}"}]),
    "stored query": lambda get, n: get("/graphql", {"extensions": {"persistedQuery": n}}),
    "sql": lambda get, n: get("/query", {"query": f"DELETE FROM cart WHERE id = {n}"}),
    "rpc": rpc("getOrCreate"),
    "form": lambda get, n: get("/", b"action=%d" % n),
}


@pytest.mark.parametrize("write", MAY_WRITE.values(), ids=MAY_WRITE)
@pytest.mark.parametrize("read", [*KNOWN_READS.values(), rpc("balance")])
def test_a_post_is_not_served_the_answer_from_after_a_skipped_write(read, write, get, cassette):
    for mode in "record", "replay":
        with offline(cassette, mode):
            assert [write(get, 1), read(get, 2)] == [1, 2]
    with pytest.raises(CassetteMiss, match="after other requests"), offline(cassette):
        read(get, 2)
    with pytest.raises(CassetteMiss, match="could be stale"), offline(cassette, "extend"):
        write(get, 1), read(get, 3)


@pytest.mark.parametrize("read", KNOWN_READS.values(), ids=KNOWN_READS)
def test_posts_that_only_read_replay_in_any_order_and_extend(read, get, cassette):
    with offline(cassette, "record"):
        read(get, 1), read(get, 2), get()
    with offline(cassette, "extend"):
        assert [get(), read(get, 2), read(get, 3)] == [3, 2, 4]


def test_a_client_may_skip_a_login_whose_token_it_kept(get, cassette):
    with offline(cassette, "record"):
        get("/token", b"grant_type=client_credentials"), get("/orders", {"add": 1})
    with offline(cassette):
        assert get("/orders", {"add": 1}) == 2


def test_writes_that_raced_still_belong_to_the_writes_before_them(stub, cassette):
    both = threading.Barrier(2)
    stub.answer = lambda request: Raw([request.body == b"first" or both.wait(10)])
    with offline(cassette, "record"), ThreadPoolExecutor(2) as pool:
        fetch(stub.url, b"first"), list(pool.map(fetch, [stub.url] * 2, [b"a", b"b"]))
    with offline(cassette):
        assert all(fetch(stub.url, body) for body in (b"first", b"b", b"a"))
    with pytest.raises(CassetteMiss, match="after other requests"), offline(cassette):
        fetch(stub.url, b"a")


def test_asking_a_model_is_no_write(stub, cassette):
    stub.answer = lambda request: Raw([1]) if request.path == "/models" else "Hi"
    with offline(cassette, "record"):
        fetch(f"{stub.url}/models"), ask(stub, "a")
    with offline(cassette):
        assert (ask(stub, "a"), fetch(f"{stub.url}/models")) == ("Hi", b"[1]")


def test_writes_that_raced_while_recording_replay_in_any_order(stub, cassette):
    both = threading.Barrier(2)
    stub.answer = lambda request: Raw([both.wait(10)] if request.body else [7])
    with offline(cassette, "record"), ThreadPoolExecutor(2) as pool:
        list(pool.map(fetch, [stub.url] * 2, [b"a", b"b"]))
        fetch(stub.url)
    for bodies in [b"a", b"b", None], [b"b", b"a", None]:
        with offline(cassette):
            assert [fetch(stub.url, body) for body in bodies][-1] == b"[7]"


@pytest.mark.parametrize("status", [401, 404, 429, 503])
@pytest.mark.parametrize("first", ["record", "extend"])
def test_extend_asks_a_model_again_after_an_outage_that_the_agent_swallowed(
    first, status, stub, cassette
):
    stub.answer = lambda request: Raw({}, status)
    with offline(cassette, first), suppress(urllib.error.HTTPError):
        ask(stub, "a")
    stub.answer = lambda request: "fine"
    for mode in "extend", "replay":
        with offline(cassette, mode):
            assert ask(stub, "a") == "fine"


def stream(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


BEGUN = {"type": "message_start", "error": None}


@pytest.mark.parametrize(
    ("body", "is_outage"),
    [
        (stream(BEGUN, {"type": "error", "error": {"type": "overloaded_error"}}), True),
        (stream(BEGUN, {"error": {"message": "The server had an error"}}), True),
        (stream(BEGUN, {"type": "error", "code": "rate_limit_exceeded"}), True),
        (stream({"type": "response.failed", "response": {"error": {"code": "timeout"}}}), True),
        (b'{"done": false}\n{"error": "the runner stopped"}\n', True),
        ([{"candidates": []}, {"error": {"code": 503}}], True),
        ({"error": {"code": 502}}, True),
        (b"\xff\x0f:exception-type\x07\x00\x13throttlingException\x0d", True),
        (stream(BEGUN, {"type": "error", "error": {"type": "invalid_request_error"}}), False),
        (stream(BEGUN, {"delta": {"text": '{"error": "overloaded_error"}'}}), False),
        (stream({"type": "response.completed", "response": {"error": None}}), False),
    ],
)
def test_a_providers_error_after_a_200_is_an_outage(body, is_outage, stub, cassette):
    stub.answer = lambda request: Raw(body)
    for _ in range(2):
        with offline(cassette, "extend") as box:
            fetch(stub.url, {"messages": ["Hi"]})
        assert bool(session_of(box).outage) == is_outage
    assert len(stub.requests) == 1 + is_outage


def test_an_outage_that_a_retry_got_past_replays(stub, cassette):
    stub.answer = lambda request: "fine" if stub.requests[1:] else Raw({}, 503)
    for mode in "extend", "extend", "replay":
        with offline(cassette, mode):
            with pytest.raises(urllib.error.HTTPError):
                ask(stub, "a")
            assert ask(stub, "a") == "fine"
    assert len(stub.requests) == 2
