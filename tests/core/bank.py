"""A small stateful tool set, and a way to record it."""

import json

from sandbox import Sandbox


class Bank:
    def __init__(self):
        self._balance = 100
        self._calls = 0

    def balance(self):
        self._calls += 1
        return self._balance

    def pay(self, amount: int):
        self._calls += 1
        self._balance -= amount
        return "paid"

    def find(self, query, limit=10) -> list[dict]:
        self._calls += 1
        return [{"query": query, "rank": rank} for rank in range(min(limit, 3))]


def record(cassette, tools, script, **options):
    with Sandbox(cassette, mode="record") as box:
        return script(box.wrap(tools, **options))


def replay(cassette, tools, script, **options):
    with Sandbox(cassette) as box:
        return script(box.wrap(tools, **options))


def lines(cassette):
    return [json.loads(line) for line in cassette.read_bytes().splitlines()[1:]]
