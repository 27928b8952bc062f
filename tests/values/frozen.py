"""The calls in tests/cassette/format1.jsonl, which every release must go on replaying.

Lines may be added to that file for new specimens. None is ever changed or removed.
"""

from pathlib import Path

from pymongo.errors import PyMongoError

from sandbox import Pseudonym, Sandbox
from tests.values.specimens import SPECIMENS, TYPES

PATH = Path(__file__).parents[1] / "cassette" / "format1.jsonl"
# pymongo's errors hold private attributes that differ between its versions.
ECHOED = [value for value in SPECIMENS if not isinstance(value, PyMongoError)]


def echo(value):
    return value


def balance(user):
    return 100


def pay(amount, api_key):
    return {"receipt": "invented"}


def notify(email):
    return None


def poll():
    return "done"


def lookup(name):
    raise KeyError(name)


def rows(fail):
    yield 1


def legacy():
    return "effects unknown"


def sandbox(path=PATH, mode="replay"):
    return Sandbox(path, mode=mode, types=TYPES, redact=["api_key", Pseudonym("email")])


def wrap(box):
    """The tools, under the options that they were recorded with."""
    tools = {tool.__name__: tool for tool in (echo, pay, notify, poll, lookup, rows)}
    tools = box.wrap(tools, writes=["pay"], external=["notify"])
    tools["balance"] = box.wrap(balance, writes=[], ignore=["user"], vary=lambda c: c.args["user"])
    if box.mode == "replay":
        tools["legacy"] = box.wrap(legacy)
    return tools
