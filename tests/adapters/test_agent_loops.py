"""Every framework's real agent loop, held to the same promises."""

import functools
import importlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, faults, verify
from sandbox.worlds import ObjectWorld

LOOPS = [
    ("langgraph", False),
    ("langgraph", True),
    ("openai_agents", False),
    ("openai_agents", True),
    ("pydantic_ai", False),
    ("pydantic_ai", True),
    ("pydantic_ai_toolset", True),
    ("smolagents", False),
    ("smolagents_code", False),
]
# These can't be installed beside the others, so `.ci/frameworks` names them for a run of their own.
APART = [
    ("claude_agent_sdk", False),
    ("crewai", False),
    ("google_adk", False),
    ("google_adk", True),
    ("llama_index", False),
    ("llama_index", True),
    ("strands", False),
    ("strands", True),
]
if named := os.environ.get("FRAMEWORKS"):
    LOOPS = [loop for loop in LOOPS + APART if loop[0] in named.split()]
FIND = ("find", {"colour": "red"})
STOCK = ("stock", {"item": "kettle"})
SELL = ("sell", {"item": "kettle", "count": 2})
RED = ["red kettle", "red teapot", "red mug"]


class Shop:
    """`ran` lists the tools that really ran."""

    def __init__(self, user="ann"):
        self.world = ObjectWorld(lambda: {"kettle": 5})
        self.user = user
        self.ran = []

    def functions(self):
        enter = self.ran.append

        def find(colour: str, limit: int = 3) -> list[str]:
            """List what the shop sells.

            Args:
                colour: The colour wanted.
                limit: How many at most.
            """
            enter("find")
            return [f"{colour} {item}" for item in ("kettle", "teapot", "mug")][:limit]

        def stock(item: str) -> int:
            """Count an item.

            Args:
                item: Its name.
            """
            enter("stock")
            return self.world.state[item]

        def sell(item: str, count: int) -> str:
            """Sell an item.

            Args:
                item: Its name.
                count: How many.
            """
            enter("sell")
            self.world.state[item] -= count
            return "sold"

        def whoami() -> str:
            """Name the user."""
            return self.user

        return [find, stock, sell, whoami]


def as_async(function):
    @functools.wraps(function)
    async def twin(*args, **kwargs):
        return function(*args, **kwargs)

    return twin


@dataclass
class Rig:
    shop: Shop
    make: object
    tools: list
    loop: functools.partial
    cassette: object

    @property
    def writes_replies(self):
        """A Claude Agent SDK tool gives blocks of text, and not a value."""
        return "claude" in self.make.__module__

    def box(self, mode):
        self.shop.ran.clear()
        return Sandbox(self.cassette, mode=mode, world=self.shop.world)

    def run(self, mode, calls, *injections):
        with self.box(mode) as self.last:
            tools = self.last.wrap(self.tools, writes=["sell"])
            for tool, fault in injections:
                self.last.inject(tool, fault, calls=[1])
            seen = self.loop(tools, calls)
        assert not (mode == "replay" and self.shop.ran)
        return seen


@pytest.fixture(params=LOOPS, ids=lambda loop: loop[0] + "-async" * loop[1])
def rig(request, tmp_path):
    name, asynchronous = request.param
    loop, shop = importlib.import_module(f"tests.adapters.loops.{name}"), Shop()
    functions = map(as_async, shop.functions()) if asynchronous else shop.functions()
    run = functools.partial(loop.run, asynchronous=asynchronous)
    return Rig(shop, loop.make, list(map(loop.make, functions)), run, tmp_path / "shop.jsonl")


def test_the_model_sees_the_same_unwrapped_recorded_and_replayed(rig):
    calls = [FIND, STOCK, SELL, STOCK]
    bare = rig.loop(rig.tools, calls)
    assert bare.texts[1:] == ["5", "sold", "3"]
    assert "The colour wanted." in str(bare.schemas)
    rig.shop.world.reset()

    assert rig.run("record", calls) == bare
    recording = rig.cassette.read_bytes()
    assert rig.run("replay", calls) == bare
    steps = [(step.tool, step.args, step.result) for step in rig.last.trace]
    if rig.writes_replies:
        assert [step[:2] for step in steps] == calls
    else:
        found = ("find", {"colour": "red", "limit": 3}, RED)
        assert steps == [found, (*STOCK, 5), (*SELL, "sold"), (*STOCK, 3)]
    assert rig.run("record", calls) == bare
    assert rig.cassette.read_bytes() == recording


def test_the_original_tools_are_unchanged(rig):
    with rig.box("live") as box:
        wrapped = box.wrap(rig.tools)
        box.inject("*", faults.error())
        assert rig.loop(rig.tools, [STOCK]).replies == [("5", False)]
        assert not box.trace
        assert rig.loop(wrapped, [STOCK]).replies[0][1]


def test_faults_reach_the_model_and_the_retry_is_served(rig):
    (whole,) = rig.run("record", [FIND]).replies

    def first_reply(fault):
        broken, retried = rig.run("replay", [FIND, FIND], ("find", fault)).replies
        assert retried == whole
        return broken

    text, failed = first_reply(faults.empty())
    assert (failed, "kettle" in text) == (False, False)
    assert rig.last.trace[0].status == "empty"
    assert first_reply(faults.truncate(chars=20)) == ('["red ...[truncated]', False)
    text, failed = first_reply(faults.truncate(items=1))
    assert (failed, "kettle" in text, "teapot" in text) == (False, True, False)
    text, failed = first_reply(faults.error(ConnectionError("no route")))
    assert (failed, "no route" in text) == (True, True)
    assert isinstance(rig.last.trace[0].error, ConnectionError)


def test_errors_in_a_row_do_not_end_the_run(rig):
    with rig.box("live") as box:
        box.inject("find", faults.timeout())
        seen = rig.loop(box.wrap(rig.tools), [FIND] * 3)
    assert [failed for _, failed in seen.replies] == [True] * 3


def test_empty_takes_its_shape_from_the_annotation_when_nothing_is_recorded(rig):
    rig.run("live", [FIND], ("find", faults.empty()))
    assert (rig.last.trace[0].status, rig.shop.ran) == ("empty", [])
    assert rig.writes_replies or rig.last.trace[0].result == []


def test_a_tools_own_failure_is_the_same_unwrapped_recorded_and_replayed(rig):
    calls = [("stock", {"item": "piano"})]

    def ending(run):
        try:
            return run(calls).replies
        except KeyError as error:
            return repr(error)

    bare = ending(functools.partial(rig.loop, rig.tools))
    assert "piano" in str(bare)
    for mode in "record", "replay":
        with rig.box(mode) as box:
            assert ending(functools.partial(rig.loop, box.wrap(rig.tools))) == bare
    assert (rig.shop.ran, type(box.trace[0].error)) == ([], KeyError)


def test_a_miss_fails_the_run_even_where_the_framework_swallows_it(rig):
    rig.run("record", [STOCK])
    with pytest.raises(CassetteMiss, match="sell"):
        rig.run("replay", [SELL])
    assert not rig.shop.ran


def test_extend_catches_up_on_a_replayed_write(rig):
    rig.run("record", [SELL])
    assert rig.run("extend", [SELL, STOCK]).texts == ["sold", "3"]
    assert [step.source for step in rig.last.trace] == ["cassette", "live"]
    assert rig.shop.ran == ["sell", "stock"]

    assert rig.run("replay", [SELL, STOCK]).texts == ["sold", "3"]
    rig.shop.world.reset()
    assert rig.last.catch_up().state == {"kettle": 3}
    assert [json.loads(line).get("tool") for line in rig.cassette.read_text().splitlines()] == [
        None,
        "sell",
        "stock",
    ]


def test_a_lost_reply_leaves_its_write_in_the_world(rig):
    seen = rig.run("live", [SELL, SELL, STOCK], ("sell", faults.timeout(after=True)))
    assert [failed for _, failed in seen.replies] == [True, False, False]
    assert seen.texts[2] == "1"


def test_a_misspelled_write_is_refused_before_it_runs(rig):
    with pytest.raises(SandboxError, match="Did you mean 'sell'"), rig.box("record") as box:
        rig.loop(box.wrap(rig.tools, writes=["sel"]), [SELL])
    assert not rig.shop.ran


def test_an_injected_error_is_met_as_the_tools_own_is(rig):
    calls = [("stock", {"item": "piano"})]
    injected = rig.run("live", calls, ("stock", faults.error(KeyError("piano"))))
    assert (injected.replies[0][1], rig.shop.ran) == (True, [])
    with suppress(KeyError):  # where a tool's own error ends the run, an injected one is reported
        assert injected == rig.loop(rig.tools, calls)


def test_another_users_tools_miss(rig):
    rig.run("record", [("whoami", {})])
    assert rig.run("replay", [("whoami", {})]).texts == ["ann"]
    rig.shop.user = "bob"
    with pytest.raises(CassetteMiss, match=r"self\.user"):
        rig.run("replay", [("whoami", {})])


def test_verify_and_refresh_take_the_frameworks_tools(rig):
    rig.run("record", [FIND, SELL, STOCK])
    drift = verify(rig.cassette, rig.tools, rig.shop.world, writes=["sell"])
    assert (drift.passed, drift.checked) == (True, 3)

    rig.shop.world = ObjectWorld(lambda: {"kettle": 9})
    assert rig.run("refresh", [STOCK]).texts == ["9"]
    assert rig.run("replay", [SELL, STOCK]).texts == ["sold", "7"]


def test_a_stand_in_answers_under_the_real_tools_schema(rig):
    schemas = rig.loop(rig.tools, []).schemas
    for mode in "record", "replay":
        with rig.box(mode) as box:
            tools = box.wrap(rig.tools, stand_ins={"sell": lambda item, count: f"{count} {item}s"})
            seen = rig.loop(tools, [SELL, STOCK])
        assert (seen.schemas, seen.texts) == (schemas, ["2 kettles", "5"])
        assert "sell" not in rig.shop.ran
