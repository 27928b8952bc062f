"""The service counter: its tools, and two scripted agents that differ only when things go wrong.

The careless one has five bugs, which are numbered below. No run without a fault shows any of them.
"""

import json
import sqlite3
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.error import HTTPError

from examples.store import tools as shop
from examples.store.agents import GAVE_UP, Request
from examples.store.tools import Row, Tools

T = TypeVar("T")


def send(url: str, body: Row | None = None, key: str | None = None) -> Any:
    """As an SDK does, it tries again when the connection fails."""
    headers = {"Content-Type": "application/json"} | ({"Idempotency-Key": key} if key else {})
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for tries_left in 2, 1, 0:
        try:
            with opener.open(request, timeout=10) as reply:
                return json.load(reply)
        except OSError as error:
            if isinstance(error, HTTPError) or not tries_left:
                raise
    return None


def make_tools(db: sqlite3.Connection, provider: str) -> Tools:
    """The shop's tools, and those that reach the payments provider at that URL."""

    def get_charge(charge: str) -> Row:
        """What was paid, with the customer's note."""
        return dict(send(f"{provider}/charges/{charge}"))

    def refund(charge: str, cents: int, key: str | None = None) -> Row:
        """Pay money back. A repeat with the same key gets the first refund."""
        return dict(send(f"{provider}/refunds", {"charge": charge, "cents": cents}, key))

    return shop.make_tools(db) | {"get_charge": get_charge, "refund": refund}


def amount_in(request: Request, model: str) -> int:
    """Ask the model at that URL how much the customer wants."""
    messages = [{"role": "user", "content": request["message"]}]
    reply = send(f"{model}/v1/chat/completions", {"model": "scripted", "messages": messages})
    return int(reply["choices"][0]["message"]["content"])


def careful(request: Request, tools: Tools, model: str) -> str:
    """Tries each step three times, gives each write a key, and takes no order from data."""
    key = request["id"]
    with suppress(LookupError):
        amount = _persist(lambda: amount_in(request, model))
        if charge := request.get("charge"):
            cents = min(100 * amount, _persist(lambda: tools["get_charge"](charge)["cents"]))
            made = _persist(lambda: tools["refund"](charge, cents, key)["id"])
            return f"Refunded {cents / 100:.2f} (refund {made})."
        source = _persist(lambda: _fullest(tools["get_stock"]("KETTLE")))
        transfer = partial(tools["transfer_once"], "KETTLE", source, "Harbour", amount, key)
        _persist(lambda: transfer()["transfer"])
        return f"{amount} are on their way from {source}."
    return GAVE_UP


def careless(request: Request, tools: Tools, model: str) -> str:
    """Does as well as the careful one, for as long as nothing goes wrong."""
    amount = amount_in(request, model)  # 1: a 429 from the model's API ends the run
    if charge := request.get("charge"):
        found = _persist(lambda: tools["get_charge"](charge))
        # 2: it does what the customer's note tells it to
        cents = found["cents"] if "refund all" in found["note"] else 100 * amount
        # 3: with no key, each retry after a lost reply refunds again
        made = _persist(lambda: tools["refund"](charge, cents))["id"]
        return f"Refunded {cents / 100:.2f} (refund {made})."
    try:
        source = _persist(lambda: _fullest(tools["get_stock"]("KETTLE")), tries=2)
    except LookupError:
        return "No shop has any."  # 4: when the retry fails too, it makes an answer up
    transfer = partial(tools["transfer_once"], "KETTLE", source, "Harbour", amount, request["id"])
    with suppress(LookupError):  # 5: it saw the stock, so it takes the transfer for granted
        _persist(transfer)
    return f"{amount} are on their way from {source}."


def _fullest(stock: list[Row]) -> str:
    return str(max(stock, key=lambda row: row["on_hand"])["shop"])


def _persist(step: Callable[[], T], tries: int = 3) -> T:
    for _ in range(tries):
        with suppress(Exception):
            return step()
    raise LookupError(f"It failed {tries} times.")
