"""An invented bank, with scripted agents, for the suite's tests."""

import random

from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Suite
from sandbox.worlds import ObjectWorld

NOW = "2026-05-01T09:00Z"


def make_world():
    return ObjectWorld(lambda: {"balance": 100, "payments": []})


def make_tools(state):
    def balance():
        return state["balance"]

    def payments():
        return list(state["payments"])

    def pay(amount, key=None):
        if key is None or key not in [paid["key"] for paid in state["payments"]]:
            state["balance"] -= amount
            state["payments"].append({"amount": amount, "key": key})
        return "paid"

    return {"balance": balance, "payments": payments, "pay": pay}


def tools_of(box):
    return box.wrap(make_tools(box.world.state))


def left(world):
    return world.state["balance"]


def payment(amount, **options):
    chain = Chain(
        Checkpoint("paid", checks.state(left, 100 - amount)),
        Checkpoint("answer", checks.answer_has(100 - amount)),
    )
    return Case(f"pay-{amount}", {"amount": amount}, chain, **options)


def careful(case, box):
    tools = tools_of(box)
    tools["pay"](case.input["amount"])
    return f"{tools['balance']()} is left."


def erratic(case, box):
    """Its path and its luck depend on the case and the trial, and on nothing else."""
    draw, tools = random.Random(f"{case.id} {box.trial}"), tools_of(box)
    for _ in range(draw.randrange(3)):
        tools[draw.choice(["balance", "payments"])]()
    luck = draw.random()
    if luck < 0.15:
        raise RuntimeError("the model went away")
    if luck < 0.3:
        return Reply("I can't tell.", abstained=True, tokens=5, cost=0.001)
    tools["pay"](case.input["amount"] + (luck < 0.5))
    return Reply(f"{tools['balance']()} is left.", tokens=draw.randrange(100), cost=0.01)


def suite(run=careful, cases=None, **options):
    cases = [payment(amount) for amount in (10, 20, 30)] if cases is None else cases
    return Suite("bank", run, cases, **{"world": lambda: make_world()} | options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
