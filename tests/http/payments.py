"""A payments provider on loopback, and a shop whose tools pay and then write a row."""

import asyncio
import json
import ssl
import threading
import uuid
from importlib import import_module
from urllib.parse import parse_qsl

from sandbox.worlds import ObjectWorld
from tests.http.stub import Raw, Stub

NO_CERTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them is slow


class Provider:
    """It honours idempotency keys, and numbers its refunds from the last `reset`."""

    def __init__(self):
        self._stub, self._lock = Stub(self._answer), threading.Lock()
        self.url, self.requests, self.stop = self._stub.url, self._stub.requests, self._stub.stop
        self.reset()

    def reset(self):
        self.refunds, self._replies = [], {}

    def state(self):
        return {"refunds": list(self.refunds)}

    def _answer(self, request):
        if request.path.endswith("/login"):
            return Raw({"token": uuid.uuid4().hex})
        if request.command == "GET":
            return Raw({"object": "balance", "refunded": sum(r["amount"] for r in self.refunds)})
        fields = request.json or dict(parse_qsl(request.body.decode()))
        with self._lock:
            key = request.headers.get("Idempotency-Key") or object()
            if key not in self._replies:
                refund = {"id": f"re_{len(self.refunds) + 1}", "amount": int(fields["amount"])}
                self.refunds.append(refund)
                self._replies[key] = Raw(refund | {"object": "refund"})
        return self._replies[key]


def by_requests(method, url, body, headers):
    return import_module("requests").request(method, url, json=body, headers=headers).json()


def by_httpx(method, url, body, headers):
    httpx = import_module("httpx")
    return httpx.request(method, url, json=body, headers=headers, verify=NO_CERTS).json()


def by_aiohttp(method, url, body, headers):
    async def send():
        async with import_module("aiohttp").request(method, url, json=body, headers=headers) as r:
            return json.loads(await r.read())

    return asyncio.run(send())


def by_stripe(method, url, body, headers):
    stripe = import_module("stripe")
    client = stripe.StripeClient(
        "sk_test_dummy", base_addresses={"api": url.partition("/v1")[0]}, max_network_retries=0
    )
    if method == "GET":
        return client.v1.balance.retrieve().to_dict()
    options = {"idempotency_key": headers["Idempotency-Key"]} if headers else {}
    return client.v1.refunds.create(body, options).to_dict()


SENDERS = {
    "requests": by_requests,
    "httpx": by_httpx,
    "aiohttp": by_aiohttp,
    "stripe": by_stripe,
}


def ledger():
    return ObjectWorld(lambda: {"rows": []})


def shop(world, url, send=by_requests):
    def refund(amount: int):
        paid = send("POST", f"{url}/v1/refunds", {"amount": amount}, {})
        world.state["rows"].append(paid["id"])
        return paid["id"]

    def refund_with_key(amount: int):
        before = send("GET", f"{url}/v1/balance", None, {})["refunded"]
        key = str(uuid.uuid4())
        for _ in range(2):  # as a retry would
            paid = send("POST", f"{url}/v1/refunds", {"amount": amount}, {"Idempotency-Key": key})
        world.state["rows"].append((paid["id"], before))
        return before, paid["id"]

    def refunded():
        return send("GET", f"{url}/v1/balance", None, {})["refunded"]

    def note(text: str):
        world.state["rows"].append(text)

    def rows():
        return list(world.state["rows"])

    return {fn.__name__: fn for fn in (refund, refund_with_key, refunded, note, rows)}
