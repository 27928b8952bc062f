"""Whatever an app does, each answer is the live one or the run stops, and no effect is repeated."""

import contextlib
import importlib.util
import os
import random
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import sandbox
from sandbox import Sandbox, SandboxError
from sandbox.worlds import ObjectWorld
from tests.promises.outside import Outside

APP = """
FEE = {fee}


def cost(amount):
    return amount * {rate} + FEE


class Shop:
    def __init__(self, world, outside, user):
        self.world, self.outside, self.user = world, outside, user

    def funds(self):
        return self.world.state[self.user] + {bonus}

    def count(self):
        return self.outside.count()

    def save(self):
        self.world.state[self.user] += 7
        return "saved"

    def pay(self):
        self.world.state[self.user] -= cost(10)
        {pay}
        return self.world.state[self.user]

    def notify(self):
        {notify}
        return "sent to " + self.user


def tools(world, outside, user, bound_by):
    shop = Shop(world, outside, user)
    if bound_by == "object":
        return {{name: getattr(shop, name) for name in ("funds", "count", "save", "pay", "notify")}}
    return {{
        "funds": lambda: Shop(world, outside, user).funds(),
        "count": lambda: Shop(world, outside, user).count(),
        "save": lambda: Shop(world, outside, user).save(),
        "pay": lambda: Shop(world, outside, user).pay(),
        "notify": lambda: Shop(world, outside, user).notify(),
    }}
"""
UNEDITED = {"fee": 0, "rate": 1, "bonus": 0}
EDITS = [{"fee": 1}, {"rate": 2}, {"bonus": 5}]
MODES = ["extend"] * 4 + ["replay", "replay", "record", "refresh", "live", "verify"]
CALLS = ["pay", "pay", "notify", "funds", "count", "save"]


def build(folder, effects, edit):
    lines = {
        name: f"self.outside.{way}('{name}')" if way else "pass" for name, way in effects.items()
    }
    path = Path(tempfile.mkdtemp(dir=folder), "shop.py")
    path.write_text(APP.format(**UNEDITED | edit | lines))
    spec = importlib.util.spec_from_file_location("shop", path)
    spec.loader.exec_module(app := importlib.util.module_from_spec(spec))
    return app


def accounts():
    return ObjectWorld(lambda: {"ann": 100, "bob": 500})


def runs_of(draw, effects):
    """A recording, and then runs that follow an earlier one part of the way."""
    paths = [draw.choices(CALLS, k=2)]
    yield "record", "ann", {}, paths[0]
    modes = draw.choices(MODES, k=5)
    # A refresh keeps the answer of an external call whose code has changed, and says so.
    edits = EDITS[2:] if effects["pay"] and "refresh" in modes else EDITS
    for mode in modes:
        paths.append(draw.choice(paths)[:2] + draw.choices(CALLS, k=draw.randrange(3)))
        user = "bob" if draw.random() < 0.2 else "ann"
        yield mode, user, draw.choice(edits) if draw.random() < 0.2 else {}, paths[-1]


def play(cassette, world, tools, mode, path):
    """The steps that the agent got an answer for."""
    steps = []
    with contextlib.suppress(SandboxError):
        if mode == "verify":
            sandbox.verify(cassette, tools, world)
            return steps
        with Sandbox(cassette, mode=mode, world=world) as box:
            wrapped = box.wrap(tools)
            for name in path:
                answer = wrapped[name]()
                steps.append(box.trace[-1])
                assert steps[-1].result == answer
        box.catch_up()
    return steps


@pytest.mark.filterwarnings("ignore::sandbox.SandboxWarning")
@pytest.mark.parametrize("way", Outside.WAYS)
def test_no_answer_is_wrong_and_no_effect_happens_twice(tmp_path, outside, way):
    draw, seen = random.Random(way), Counter()
    kinds = [
        "stopped",
        "effects",
        ("replay", "cassette"),
        ("extend", "cassette"),
        ("extend", "live"),
    ]
    apps = 5 * int(os.environ.get("TOOL_SANDBOX_ROUNDS", "1"))
    for number in range(2 * apps):
        if number >= apps and all(map(seen.get, kinds)):
            break
        effects = dict(zip(["pay", "notify"], draw.sample([way, way, None], 2), strict=True))
        bound_by, world, made = draw.choice(["object", "closure"]), accounts(), set()
        for mode, user, edit, path in runs_of(draw, effects):
            app, where = build(tmp_path, effects, edit), (number, mode, user, edit, path)
            outside.clear()
            bare = app.tools(accounts(), outside, user, bound_by)
            live = [bare[name]() for name in path]
            outside.clear()
            tools = app.tools(world, outside, user, bound_by)
            steps = play(tmp_path / f"{number}.jsonl", world, tools, mode, path)
            assert [step.result for step in steps] == live[: len(steps)], where

            # Each effect is that of a new call, which is told by the writes that led to it.
            new = {
                (user, step.tool, *((s.tool, s.result) for s in steps[:at] if s.write)): step.tool
                for at, step in enumerate(steps)
                if step.source == "live" and effects.get(step.tool)
            }
            assert outside.happened() == sorted(new.values()), where
            assert mode in ("record", "live") or not made & new.keys(), where
            if mode != "live":
                made = {*new} if mode in ("record", "refresh") else made | new.keys()
            seen.update((mode, step.source) for step in steps)
            seen["stopped"] += mode != "verify" and len(steps) < len(path)
            seen["effects"] += len(new)
    assert all(map(seen.get, kinds))
