"""Whatever an app does, each answer is the live one or the run stops, and no effect is repeated."""

import contextlib
import importlib.util
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import sandbox
from sandbox import Sandbox, SandboxError, SandboxWarning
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

ways = st.sampled_from([None, *Outside.WAYS])
apps = st.tuples(
    st.fixed_dictionaries({"pay": ways, "notify": ways}), st.sampled_from(["object", "closure"])
)
calls = st.lists(st.sampled_from(["pay", "notify", "funds", "count", "save"]), max_size=2)
runs = st.tuples(
    st.sampled_from(["extend", "extend", "replay", "record", "refresh", "live", "verify"]),
    st.sampled_from(["ann", "ann", "bob"]),
    st.sampled_from([{}, {}, {}, {"fee": 1}, {"rate": 2}, {"bonus": 5}]),
    calls,
)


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


def test_no_answer_is_wrong_and_no_effect_happens_twice(tmp_path, outside):
    seen = Counter()

    @settings(max_examples=100, phases=[Phase.generate])
    @given(apps, calls, st.lists(runs, min_size=3, max_size=6))
    def check(app, opening, runs):
        effects, bound_by = app
        cassette, world, made = (
            Path(tempfile.mkdtemp(dir=tmp_path), "calls.jsonl"),
            accounts(),
            set(),
        )
        for mode, user, edit, rest in [("record", "ann", {}, ["funds"]), *runs]:
            if effects["pay"] and any(run[0] == "refresh" for run in runs):
                edit = {"bonus": edit.get("bonus", 0)}  # it keeps an external answer, and says so
            app, path = build(tmp_path, effects, edit), opening + rest
            outside.clear()
            bare = app.tools(accounts(), outside, user, bound_by)
            live = [bare[name]() for name in path]
            outside.clear()
            tools, answers, box = app.tools(world, outside, user, bound_by), [], None
            with contextlib.suppress(SandboxError), warnings.catch_warnings():
                warnings.simplefilter("ignore", SandboxWarning)
                if mode == "verify":
                    sandbox.verify(cassette, tools, world)
                else:
                    with Sandbox(cassette, mode=mode, world=world) as box:
                        wrapped = box.wrap(tools)
                        answers.extend(wrapped[name]() for name in path)
                    box.catch_up()
            assert answers == live[: len(answers)]

            # An effect is that of a new call, which is told by all the writes that led to it.
            steps = list(box.trace)[: len(answers)] if box else []
            new = {
                (user, step.tool, *((s.tool, s.result) for s in steps[:at] if s.write)): step.tool
                for at, step in enumerate(steps)
                if step.source == "live" and effects.get(step.tool)
            }
            assert mode == "live" or outside.happened() == sorted(new.values())
            assert not (mode in ("replay", "extend", "refresh") and made & new.keys())
            if mode != "live":
                made = {*new} if mode in ("record", "refresh") and path else made | new.keys()
            seen.update((mode, step.source) for step in steps)
            seen["stopped"] += mode != "verify" and len(answers) < len(path)
            seen["effects"] += len(new)

    check()
    assert seen["stopped"] > 20 < seen["effects"]
    assert seen["replay", "cassette"] > 20 < min(seen["extend", "cassette"], seen["extend", "live"])
