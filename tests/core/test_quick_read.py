from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import Sandbox, SandboxError, faults
from sandbox._core import wrappers
from sandbox._core.pipeline import NOT_TAKEN, Pipeline
from tests.core.bank import record

QUERIES = [
    1,
    True,
    (1,),
    {"a": 1, "b": 2},
    {"b": 2, "a": 1},
    "sk-" + "a1" * 12,
    "sk-" + "b2" * 12,
    object(),
]
calls = st.lists(st.sampled_from([*QUERIES, "pay", "balance", "inject"]), max_size=12)


def tools():
    """Plain functions, since a tool that is bound to a value never takes the shortcut."""
    payments = []
    return {
        "find": lambda query: [query, len(payments)],
        "pay": lambda: payments.append(1),
        "balance": lambda: 100 - len(payments),
    }


def play(box, script):
    bank = box.wrap(tools(), writes=["pay"])
    for call in script:
        with suppress(SandboxError):
            if call == "inject":
                box.inject("find", faults.empty(), calls=[3])
            elif call in ("pay", "balance"):
                bank[call]()
            else:
                bank["find"](call)


def everything_seen(path, script):
    box = Sandbox(path)
    with suppress(SandboxError), box:
        play(box, script)
    steps = [(repr(s.args), repr(s.result), repr(s.error), s.source, s.write) for s in box.trace]
    return steps, box.unused, list(map(str, box.errors))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("shortcut") / "calls.jsonl"
    with Sandbox(path, mode="record") as box:
        play(box, ["balance", *QUERIES[:6], "pay", "balance", "balance", *QUERIES[:4], "pay"])
    return path


@settings(max_examples=150)
@pytest.mark.filterwarnings("ignore:Tools were wrapped")
@given(calls)
def test_the_shortcut_gives_what_the_pipeline_would(recorded, script):
    with mock.patch.object(Pipeline, "quick_read", return_value=NOT_TAKEN):
        expected = everything_seen(recorded, script)
    assert everything_seen(recorded, script) == expected


def test_the_shortcut_is_taken_once_a_tool_is_indexed(cassette):
    record(cassette, tools(), lambda t: [t["find"](n) for n in range(5)], writes=[])
    with (
        Sandbox(cassette) as box,
        mock.patch.object(wrappers, "outcome_of", wraps=wrappers.outcome_of) as pipeline,
    ):
        list(map(box.wrap(tools())["find"], range(5)))
    assert (pipeline.call_count, len(box.trace)) == (1, 5)
