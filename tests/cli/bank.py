"""A suite's file, for the commands that take one."""

BANK = """
from functools import partial

from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Suite
from sandbox.worlds import ObjectWorld

calls = []
stop_at = None

def agent(slips, case, box):
    '''Scripted: it retries a timeout blindly, and slips in the trials given.'''
    if len(calls) == stop_at:
        raise KeyboardInterrupt
    calls.append((case.id, box.trial))
    print("chatter")
    state = box.world.state

    def note():
        return "the code is 4711"

    def pay():
        state["paid"] += 1
        return "done"

    tools = box.wrap({"note": note, "pay": pay})
    if case.id == "read":
        return Reply("[/b] \\x1b[2J" if box.trial in slips else tools["note"](), cost=1)
    try:
        return Reply(tools["pay"](), cost=1)
    except TimeoutError:
        return Reply(tools["pay"](), cost=1)

PAID = Chain(Checkpoint("once", checks.state(lambda world: world.state["paid"], 1)))
CASES = [
    Case("read", "?", Chain(Checkpoint("[/code]", checks.answer_has(4711))), tags=["smoke"]),
    Case("pay", "!", PAID, category="writes"),
]

def make(slips=()):
    world = lambda: ObjectWorld(lambda: {"paid": 0})
    return Suite("bank", partial(agent, slips), CASES, world=world)

suite = make()
weaker = make(slips=(0, 2))
count_words = lambda text: len(text.split())
"""
