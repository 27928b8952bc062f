"""Run as a program: tools beside a busy thread, which every collection of garbage lets go on."""

import collections
import gc
import itertools
import select
import sys
import threading
import types

from sandbox import Sandbox
from sandbox.worlds import ObjectWorld

PRICES = {"tea": 3}
RECENT = collections.OrderedDict(tea=3)
VISITS = collections.defaultdict(list, tea=[1])
QUEUE, TAGS = collections.deque([0], maxlen=9), {"tea"}
SHOP = types.SimpleNamespace(name="corner")


class Settings:
    tax = 2


def pause():
    select.select([], [], [], 0.0002)


def nested(depth):
    return nested(depth - 1) if depth else pause()


def looping(jobs, done):
    while len(jobs) < 2:
        jobs.append(pause() or done)


def requests(number):
    thread = threading.Thread(target=nested, args=(30,))
    thread.start()
    thread.join()


def workers(number):
    thread = threading.Thread(target=looping, args=([], number))
    thread.start()
    thread.join()


def toggle(space, name, value):
    if space.pop(name, None) is None:
        space[name] = value


def imports(number):
    toggle(sys.modules, f"late_{number % 7}", types.ModuleType("late"))
    toggle(globals(), f"LATE_{number % 7}", [number])


def data(number):
    for table in PRICES, RECENT, VISITS, vars(SHOP):
        toggle(table, f"other_{number % 7}", [number])
    QUEUE.append(number)
    TAGS.symmetric_difference_update({number % 7})
    name = f"other_{number % 7}"
    delattr(Settings, name) if hasattr(Settings, name) else setattr(Settings, name, number)


def price(item: str, count: int):
    return count * (PRICES[item] + RECENT[item] + len(VISITS[item])) + Settings.tax


def busyness(item: str, count: int):
    return all(map(len, [PRICES, RECENT, VISITS, QUEUE, TAGS, vars(SHOP)]))


def beside(step):
    """Each call is made on the main thread and on another at once, in a sandbox of its own."""

    def churn():
        for number in itertools.count():
            step(number)
            pause()

    def run(name):
        for turn in range(3):
            world = ObjectWorld(list) if turn % 2 else None
            with Sandbox(f"{name}{turn}.jsonl", mode="record", world=world) as box:
                tools = box.wrap([price, busyness])
                for count in range(50):
                    assert tools[0]("tea", count) == price("tea", count)
                    assert count % 10 or tools[1]("tea", count)

    threading.Thread(target=churn, daemon=True).start()
    gc.callbacks.append(lambda phase, _: phase == "stop" and pause())
    gc.set_threshold(20, 1000, 1000)
    sys.setswitchinterval(1e-5)
    other = threading.Thread(target=run, args=["other"])
    other.start()
    run("main")
    other.join()


if __name__ == "__main__":
    beside(globals()[sys.argv[1]])
