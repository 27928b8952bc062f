"""Runs any code as a real call, and tells what the sandbox made of it.

The code is an ignored argument, so that the recording holds nothing of what it is or reads.
"""

import contextlib
import json
import re
import tempfile
from pathlib import Path

from sandbox import Sandbox, WorldDiverged


class OwnWorld:
    """A world of the user's own, which does not say where it lives."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.writes = 0

    def fingerprint(self):
        return str(self.writes)


class WorldAt(OwnWorld):
    def __init__(self, *places):
        super().__init__()
        self._places = places

    def places(self):
        return self._places


def do(act, label=None):
    act()


async def ado(act, label=None):
    await act()


def lines(cassette):
    return [json.loads(line) for line in cassette.read_text().splitlines()[1:]]


def reaches(cassette):
    """What each call reached, by its label."""
    return {line["args"]["label"]: line.get("reach", []) for line in lines(cassette)}


@contextlib.contextmanager
def scratch_cassette():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "calls.jsonl")


def reached(act, world=None):
    """The effects that a recording of `act` holds."""
    with scratch_cassette() as cassette:
        with Sandbox(cassette, mode="record", world=world) as box:
            box.wrap(do, ignore=["act"])(act)
        return reaches(cassette)[None]


def blocked(act, world=None):
    """What `act` is stopped from doing, as part of a write that is being run again."""
    world = world or WorldAt()

    def write(act):
        world.writes += 1
        with contextlib.suppress(Exception):
            act()

    with scratch_cassette() as cassette:
        for mode, given in ("record", int), ("replay", act):
            with Sandbox(cassette, mode=mode, world=world) as box:
                box.wrap(write, ignore=["act"])(given)
        try:
            box.catch_up()
        except WorldDiverged as stop:
            return re.search("since it (.*?), which", str(stop))[1]
    return None
