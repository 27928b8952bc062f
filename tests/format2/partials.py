"""Tools whose data is a partial's keyword, which format 2 took for an argument."""

import uuid
from functools import partial

from sandbox import Sandbox
from sandbox.worlds import ObjectWorld


def run(cassette, mode, *calls, rate=2):
    world = ObjectWorld(list)

    def book(nights, rates, folder):
        world.state.append((uuid.uuid4().hex, nights * rates["night"]))
        return world.state[-1][1]

    bound = partial(book, rates={"night": rate}, folder="/srv")
    with Sandbox(cassette, mode=mode, world=world) as box:
        tools = box.wrap({"book": bound, "count": lambda: len(world.state)})
        return [tools[name](*args) for name, *args in calls]
