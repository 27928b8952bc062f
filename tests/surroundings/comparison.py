"""Puts unedited tools through a sandbox, and compares each answer with that of the bare tools."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import time_machine

from sandbox import Sandbox, SandboxError
from sandbox.worlds import ObjectWorld

NOW = "2026-05-01T09:00:00Z"


class Call(NamedTuple):
    tool: str
    args: tuple
    keywords: dict


@dataclass
class Scenario:
    """`build()` makes the data afresh, and `tools(data)` gives the tools that use it, by name."""

    name: str
    build: Callable
    tools: Callable
    calls: list[Call]
    options: dict = field(default_factory=dict)  # for the sandbox

    def other_paths(self):
        chance, calls = random.Random(self.name), self.calls
        skipped, repeated = chance.randrange(len(calls)), chance.randrange(len(calls))
        return {
            "reordered": chance.sample(calls, len(calls)),
            "skipped": calls[:skipped] + calls[skipped + 1 :],
            "repeated": calls[: repeated + 1] + calls[repeated:],
        }

    def bare(self, calls):
        with time_machine.travel(NOW, tick=False):
            tools = self.tools(self.build())
            return [answer(tools, call) for call in calls]

    def run(self, cassette, mode, calls, with_world):
        """The answers, as far as the run came, and what stopped it."""
        world = ObjectWorld(self.build) if with_world else None
        answers, options = [], {"now": NOW if with_world else None} | self.options
        try:
            with Sandbox(cassette, mode=mode, world=world, **options) as box:
                tools = box.wrap(self.tools(world.state if world else self.build()))
                for call in calls:
                    answers.append(answer(tools, call))
        except SandboxError as stop:
            return answers, stop
        return answers, None


def answer(tools, call):
    name, args, keywords = copy.deepcopy(call)
    try:
        return copy.deepcopy(tools[name](*args, **keywords))
    except SandboxError:
        raise
    except Exception as error:
        return type(error), str(error)


class Finding(NamedTuple):
    kind: str  # "wrong answer", "false stop" or "dead end"
    run: str
    detail: str


def compare(scenario, other, cassette, *, with_world):
    """Yields a finding for each run, or `None` for a sound one. `other` has other data."""

    def check(label, subject, mode, calls, stop_is=None):
        answers, stop = subject.run(cassette, mode, calls, with_world)
        run = f"{scenario.name}: {mode}, {label}"
        for call, given, right in zip(calls, answers, subject.bare(calls), strict=False):
            if given != right:
                return Finding("wrong answer", run, f"{call} gave {given!r}, not {right!r}")
        return Finding(stop_is, run, str(stop)) if stop and stop_is else None

    own = scenario.calls
    yield (failed := check("its own calls", scenario, "record", own, "false stop"))
    if failed:
        return
    yield check("its own calls", scenario, "replay", own, "false stop")
    if other:
        yield check(f"on the data of {other.name}", other, "replay", own)
    for label, calls in scenario.other_paths().items():
        yield check(label, scenario, "replay", calls)
        if with_world:
            yield (failed := check(label, scenario, "extend", calls, "dead end"))
            if not failed:
                yield check(f"{label} once extended", scenario, "replay", calls, "false stop")
    yield check("its own calls", scenario, "refresh", own, "false stop")
    for label, calls in scenario.other_paths().items() if with_world else ():
        yield check(f"{label} once refreshed", scenario, "replay", calls, "false stop")
