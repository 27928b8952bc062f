"""A small stateful tool set, and a way to record it."""

import json
import weakref

from sandbox import Sandbox

_CALLS = weakref.WeakKeyDictionary()


class Bank:
    def __init__(self):
        self._balance = 100

    @property
    def _calls(self):
        """Counted off the object, where a change would make every call a write."""
        return _CALLS.get(self, 0)

    def _count(self):
        _CALLS[self] = self._calls + 1

    def balance(self):
        self._count()
        return self._balance

    def pay(self, amount: int):
        self._count()
        self._balance -= amount
        return "paid"

    def find(self, query, limit=10) -> list[dict]:
        self._count()
        return [{"query": query, "rank": rank} for rank in range(min(limit, 3))]


def flaky(reply):
    """Banks that share their code and what it is bound to, and yet answer a payment differently."""
    replies = iter([reply])

    class Flaky(Bank):
        def pay(self, amount):
            return next(replies)

    return Flaky


def record(cassette, tools, script, **options):
    with Sandbox(cassette, mode="record") as box:
        return script(box.wrap(tools, **options))


def replay(cassette, tools, script, **options):
    with Sandbox(cassette) as box:
        return script(box.wrap(tools, **options))


def lines(cassette):
    return [json.loads(line) for line in cassette.read_bytes().splitlines()[1:]]
