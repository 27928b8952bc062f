"""Comparing random runs live, in `extend` and in replay with the bare tools."""

import asyncio
import inspect
import os

from sandbox import Sandbox

ROUNDS = int(os.environ.get("TOOL_SANDBOX_ROUNDS", "1"))  # raise it for a long run
NOW = "2026-05-01T09:00:00Z"


def check_agreement(world, tools, draw, cassette, wait=asyncio.run, length=3):
    """`draw()` gives a tool's name and its arguments. The runs share their first calls."""

    async def play(functions, run):
        named, answers = {tool.__name__: fn for tool, fn in zip(tools, functions, strict=True)}, []
        for name, *args in run:
            answer = named[name](*args)
            answers.append(await answer if inspect.isawaitable(answer) else answer)
        return answers

    start = [draw() for _ in range(length)]
    runs = [start + [draw() for _ in range(length)] for _ in range(2)]
    expected = []
    for run in runs:
        with Sandbox(now=NOW):  # for its clock alone
            world.reset()
            expected.append((wait(play(tools, run)), world.changes()))
            world.reset()
    for mode in "live", "extend", "replay":
        for run, (answers, changes) in zip(runs, expected, strict=True):
            with Sandbox(cassette, mode=mode, world=world, now=NOW) as box:
                assert wait(play(box.wrap(tools), run)) == answers, (mode, run)
                if mode != "replay":
                    wait(box.acatch_up())
                    assert world.changes() == changes, (mode, run)
    assert {step.source for step in box.trace} == {"cassette"}
