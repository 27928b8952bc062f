"""Tools over an `ObjectWorld`, which note every real call."""

import secrets
import weakref
from contextlib import contextmanager

from sandbox import Sandbox
from sandbox.worlds import ObjectWorld

_RAN = weakref.WeakKeyDictionary()


class Till:
    def __init__(self, balance=100):
        self.world = ObjectWorld(lambda: {"balance": balance, "notes": []})

    @property
    def ran(self):
        """Kept off the object, where a change would make every call a write."""
        return _RAN.setdefault(self, [])

    def balance(self):
        self.ran.append("balance")
        return self.world.state["balance"]

    def notes(self):
        self.ran.append("notes")
        return self.world.state["notes"]

    def pay(self, amount):
        self.ran.append("pay")
        if amount > 1000:
            return "Error: needs approval"
        self.world.state["balance"] -= amount
        return "paid"

    def note(self, words):
        self.ran.append("note")
        self.world.state["notes"].append(list(words))

    def note_random_id(self):
        self.note([secrets.token_hex()])
        return "ok"

    def note_seeded_id(self):
        self.note([str(self.world.uuid())])
        return "ok"

    def send_email(self):
        self.ran.append("send_email")

    def checkout(self, amount):
        self.send_email()
        return self.pay(amount)


@contextmanager
def run(cassette, mode, till, *, writes=None, external=("send_email",), **options):
    """A sandbox in which the methods of `till` are the tools."""
    till.ran.clear()
    with Sandbox(cassette, mode=mode, **{"world": till.world, **options}) as box:
        box.patch(till, writes=writes, external=external)
        yield box


def sources(box):
    return [step.source for step in box.trace]
