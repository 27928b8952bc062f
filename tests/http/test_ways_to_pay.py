"""However a tool in `record_http=` pays, every mode agrees with the bare tool, and it pays once."""

import asyncio
import io
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from sandbox import Sandbox, SandboxError
from tests.http.payments import NO_CERTS, ledger
from tests.http.stub import Raw, Stub

aiohttp, httpx, requests, stripe = map(
    pytest.importorskip, ["aiohttp", "httpx", "requests", "stripe"]
)

GIVEN_OUT = "pi_3Mtw_secret_YrKJUKribcBjcG8HVhfZluoGH"


class Bank:
    """Each path acts as its name says. Whatever is no login and no read is a payment."""

    def __init__(self, name="a"):
        self.name, self.paid, self.tokens, self._keys = name, [], [], {}
        self._stub = Stub(self._answer)
        self.url, self.stop = self._stub.url, self._stub.stop

    def reset(self):
        self.paid, self._keys = [], {}

    def _answer(self, request):
        path, said = request.path.partition("?")[0], request.headers
        if b"password" in request.body or b"grant_type" in request.body:
            self.tokens.append(token := uuid.uuid4().hex)
            return Raw({"access_token": token}, headers={"Set-Cookie": f"session={token}"})
        if path == "/moved":
            return Raw({}, 307, {"Location": f"{self.url}/pay"})
        if request.command == "GET" or path == "/search":
            return Raw({"id": f"{len(self.paid)} so far"})
        if "<" in said.get("Authorization", ""):
            return Raw({"id": "a placeholder came"}, 401)
        is_new = (key := said.get("Idempotency-Key") or object()) not in self._keys
        if is_new:
            self.paid.append(path.rpartition("/")[2])
            self._keys[key] = f"{self.name}{len(self.paid)}"
        reply = {"id": self._keys[key], "object": "refund"}
        if is_new and ("slow" in path or (path == "/race" and len(self.paid) == 1)):
            time.sleep(3 if "slow" in path else 0.3)
        if is_new and "flaky" in path:
            return Raw({"error": {}}, 503)
        if path == "/done":
            return Raw({}, 303, {"Location": "/receipt"})
        return Raw(reply | ({"client_secret": GIVEN_OUT} if path == "/intent" else {}))


class App:
    """Its clients live as long as it does, as a module's would."""

    def __init__(self, a, b):
        self.a, self.b = a.url, b.url
        self.httpx = httpx.AsyncClient(verify=NO_CERTS)
        self.aiohttp, self.requests = aiohttp.ClientSession(), requests.Session()

    async def close(self):
        await self.httpx.aclose()
        await self.aiohttp.close()
        self.requests.close()

    async def post(self, path, to=None, **options):
        options = options or {"json": {"amount": 30}}
        return (await self.httpx.post((to or self.a) + path, **options)).json()


async def redirected(app):
    return await app.post("/moved", json={"amount": 30}, follow_redirects=True)


async def sent_on_to_a_receipt(app):
    async with app.aiohttp.post(f"{app.a}/done", data={"amount": "30"}) as reply:
        return await reply.json()


async def multipart(app):
    form = aiohttp.FormData({"amount": "30"})
    form.add_field("scan", io.BytesIO(b"\x89PNG\xff"), filename="scan.png")
    async with app.aiohttp.post(f"{app.a}/pay", data=form) as reply:
        return [await reply.json(), await app.post("/pay", files={"scan": b"\xff\x00"})]


async def a_file_in_a_thread(app):
    send = partial(app.requests.put, f"{app.a}/pay", io.BytesIO(b"amount 30"))
    return (await asyncio.to_thread(send)).json()


async def stripes_own_retry(app):
    client = stripe.StripeClient(
        "sk_test_1",
        base_addresses={"api": f"{app.a}/flaky"},
        max_network_retries=1,
        http_client=(sender := stripe.AIOHTTPClient(session=app.aiohttp)),
    )
    sender._sleep_time_seconds = lambda *_: 0
    return (await client.v1.refunds.create_async({"amount": 30})).id


async def one_request_sent_twice(app):
    key = {"Idempotency-Key": str(uuid.uuid4())}
    request = app.httpx.build_request("POST", f"{app.a}/flaky", json={"amount": 30}, headers=key)
    return [(await app.httpx.send(request)).status_code for _ in range(2)]


async def a_read_timeout(app):
    key = {"Idempotency-Key": str(uuid.uuid4())}
    with suppress(httpx.ReadTimeout):
        return await app.post("/slow", json={"amount": 30}, headers=key, timeout=(30, 0.2, 30, 30))
    return "again", await app.post("/slow", json={"amount": 30}, headers=key)


async def a_deadline(app):
    with suppress(TimeoutError):
        async with asyncio.timeout(0.25):
            return await app.post("/slow")
    return "pending"


async def two_alike_at_once(app):
    first = asyncio.ensure_future(app.post("/race"))
    await asyncio.sleep(0.1)
    return await asyncio.gather(first, app.post("/race"))


async def two_providers_in_threads(app):
    def send(url):
        return requests.post(f"{url}/pay", json={"amount": 30}).json()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(send, [app.a, app.b]))


async def a_search_elsewhere(app):
    return await app.post("/search", app.b.replace("127.0.0.1", "localhost")), await app.post(
        "/pay"
    )


async def a_card_authorisation(app):
    return await app.post("/cards/7/auth")


async def a_card_token(app):
    return await app.post("/token")


async def text_messages(app):
    return await app.post("/sms", json={"messages": [{"to": "ann", "text": "Paid."}]})


async def logging_in(path, app, **options):
    token = (await app.post(path, **options))["access_token"]
    return await app.post("/pay", json={"amount": 30}, headers={"Authorization": f"Bearer {token}"})


async def oauth(app):
    return await logging_in("/oauth2/v1", app, data={"grant_type": "client_credentials"})


async def a_session(app):
    return await logging_in("/v2/sessions", app, json={"user": "shop", "password": "Zq81-horse"})


async def a_token_under_any_name(app):
    token = (await app.post("/login", json={"password": "Zq81-horse"}))["access_token"]
    return await app.post(f"/{token}/pay", json={"as": token}, headers={"X-Shop": token})


async def a_key_in_a_form(app):
    return await app.post("/pay", data={"amount": 30, "ClientToken": uuid.uuid1().hex})


async def a_secret_in_the_reply(app):
    return (await app.post("/intent"))["id"]


async def a_webhook_in_the_background(app):
    paid = await app.post("/pay")
    asyncio.get_running_loop().create_task(app.post("/hook"))
    return paid


WAYS = [redirected, sent_on_to_a_receipt, multipart, a_file_in_a_thread, stripes_own_retry]
WAYS += [one_request_sent_twice, a_read_timeout, a_deadline, two_alike_at_once]
WAYS += [a_token_under_any_name]
WAYS += [two_providers_in_threads, a_search_elsewhere, a_card_authorisation, a_card_token]
WAYS += [a_webhook_in_the_background]
WAYS += [text_messages, oauth, a_session, a_key_in_a_form, a_secret_in_the_reply]


@pytest.fixture
def banks():
    both = Bank("a"), Bank("b")
    yield both
    for bank in both:
        bank.stop()


def tools_of(way, app, world):
    async def pay():
        world.state["rows"].append(paid := await way(app))
        return paid

    async def note():
        world.state["rows"].append("note")

    async def rows():
        return list(world.state["rows"])

    return {"pay": pay, "note": note, "rows": rows}


async def run(cassette, mode, tools, world, *names):
    async with Sandbox(cassette, mode=mode, world=world) as box:
        wrapped = box.wrap(tools, record_http="pay")
        return [await wrapped[name]() for name in names]


@pytest.mark.parametrize("way", WAYS)
def test_every_mode_agrees_with_the_bare_tool_and_pays_once(way, banks, cassette):
    async def main():
        app, world = App(*banks), ledger()
        paid, tools = await way(app), tools_of(way, app, world)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        once = [bank.paid for bank in banks]
        for bank in banks:
            bank.reset()
        for mode, *names, expected in [
            ("record", "pay", paid),
            ("replay", "pay", paid),
            ("extend", "pay", "rows", [paid]),
            ("extend", "note", "pay", "rows", ["note", paid]),
            ("refresh", "pay", "note", "rows", [paid, "note"]),
        ]:
            assert (await run(cassette, mode, tools, world, *names))[-1] == expected, (mode, names)
            assert [bank.paid for bank in banks] == once, (mode, names)
        await app.close()

    asyncio.run(main())
    assert not any(text in cassette.read_text() for text in [GIVEN_OUT, "Zq81", *banks[0].tokens])


@pytest.mark.parametrize("differs", ["provider", "short key", "login"])
def test_a_payment_is_never_given_the_reply_to_anothers(differs, banks, cassette):
    async def main():
        app, world = App(*banks), ledger()

        async def pay(who: str):
            token = f"tok-{who}" if differs == "short key" else "tok"
            if differs == "login":
                login = {"user": who, "password": "Zq81-horse"}
                token = (await app.post("/token", json=login))["access_token"]
            to = app.b if (differs, who) == ("provider", "bob") else app.a
            paid = await app.post("/pay", to, json={}, headers={"Authorization": f"Bearer {token}"})
            world.state["rows"].append(paid["id"])
            return paid["id"]

        async def by(who):
            async with Sandbox(cassette, mode="extend", world=world) as box:
                return await box.wrap(pay, record_http="pay")(who)

        assert [await by("ann"), await by("bob")] == ["a1", "b1" if differs == "provider" else "a2"]
        await app.close()

    asyncio.run(main())


def test_a_secret_that_the_world_keeps_stops_a_repeat_and_names_the_way_on(banks, cassette):
    def keep(world):
        world.state["rows"].append(requests.post(f"{banks[0].url}/intent").json())

    def caught_up(**options):
        for mode in "record", "replay":
            with Sandbox(cassette, mode=mode, world=(world := ledger()), **options) as box:
                box.wrap({"pay": partial(keep, world)}, record_http="pay")["pay"]()
        return box.catch_up().state["rows"][0]["client_secret"]

    with pytest.raises(SandboxError, match=r"client_secret.* in reveal="):
        caught_up()
    assert caught_up(reveal=["client_secret"]) == GIVEN_OUT


def test_a_pinned_id_in_a_body_is_not_sent_and_the_stop_names_a_way_on(banks, cassette):
    def pay():
        requests.post(f"{banks[0].url}/pay", json={"reference": str(uuid.uuid4())})

    stops = pytest.raises(SandboxError, match="ServiceWorld")
    with stops, Sandbox(cassette, mode="record", world=ledger()) as box:
        box.wrap(pay, record_http="pay")()
    assert not banks[0].paid


def test_two_providers_on_loopback_are_paid_once_in_whichever_order(banks, cassette):
    world = ledger()

    def pay(order):
        paid = [requests.post(f"{banks[at].url}/pay", json={}).json()["id"] for at in order]
        world.state["rows"].append(sorted(paid))

    for order in (0, 1), (1, 0):
        with Sandbox(cassette, mode="extend", world=world) as box:
            box.wrap(pay, record_http="pay")(order)
        assert (world.state["rows"], [bank.paid for bank in banks]) == (
            [["a1", "b1"]],
            [["pay"]] * 2,
        )
