import asyncio
import itertools

import pytest

from sandbox import CassetteError, CassetteMiss, Sandbox, SandboxWarning
from sandbox._core import real
from tests.core.bank import Bank, lines, record, replay


def count(limit, fail_at=None):
    row = {}
    for number in itertools.islice(itertools.count(1), limit):
        if number == fail_at:
            raise LookupError(number)
        row["n"] = number  # one object, changed and yielded again
        yield row
    return "end"


async def acount(limit, fail_at=None):
    for row in count(limit, fail_at):
        yield row


def read(stream, most=None):
    """The numbers that an agent sees, and then the error if there is one."""
    seen = []

    async def drain():
        async for row in stream:
            seen.append(row["n"])
            if len(seen) == most:
                break

    try:
        if hasattr(stream, "__aiter__"):
            asyncio.run(drain())
        else:
            for row in itertools.islice(stream, most):
                seen.append(row["n"])
    except LookupError as error:
        seen.append(repr(error))
    return seen


both_kinds = pytest.mark.parametrize("tool", [count, acount])


@both_kinds
def test_a_stream_that_was_read_halfway_replays_to_any_length(cassette, tool):
    assert record(cassette, tool, lambda t: read(t(4), 2), writes=[]) == [1, 2]
    assert replay(cassette, tool, lambda t: [read(t(4), 2), read(t(4))]) == [[1, 2], [1, 2, 3, 4]]
    assert len(lines(cassette)) == 1


@both_kinds
def test_a_stream_that_fails_midway_fails_there_on_replay(cassette, tool):
    for run in (record, replay):
        assert run(cassette, tool, lambda t: read(t(9, fail_at=3))) == [1, 2, "LookupError(3)"]


@both_kinds
@pytest.mark.filterwarnings("ignore:Tools were wrapped")
def test_a_stream_that_is_never_read_is_no_call(cassette, tool):
    record(cassette, tool, lambda t: t(3))
    assert lines(cassette) == []


@both_kinds
def test_an_endless_stream_is_refused(cassette, tool, monkeypatch):
    monkeypatch.setattr(real, "MAX_STREAM_ITEMS", 50)
    with pytest.raises(CassetteError, match="did not end within 50 items"):
        record(cassette, tool, lambda t: read(t(None), 1), writes=[])
    assert not cassette.exists()


def test_what_a_generator_returns_comes_back(cassette):
    def script(tool):
        with pytest.raises(StopIteration) as done:
            next(tool(0))
        return done.value.value

    assert record(cassette, count, script) == replay(cassette, count, script) == "end"


def test_a_tool_that_became_a_generator_misses(cassette):
    record(cassette, {"count": lambda limit, fail_at=None: []}, lambda t: t["count"](1))
    with pytest.raises(CassetteMiss, match="to or from a generator"):
        replay(cassette, count, lambda t: read(t(1)))


@pytest.mark.filterwarnings("ignore:.* was cancelled")
def test_a_cancelled_call_is_not_recorded(cassette):
    async def slow():
        await asyncio.sleep(60)

    async def agent(tool):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tool(), 0.01)

    record(cassette, slow, lambda tool: asyncio.run(agent(tool)), writes=[])
    assert lines(cassette) == []


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_nothing_is_recorded_from_an_interrupted_write_onwards(cassette, stop):
    bank = Bank()

    def pay():
        bank.pay(30)
        raise stop

    with Sandbox(cassette, mode="record") as box:
        pay, balance = box.wrap([pay, bank.balance], writes=["pay"])
        balance()
        with pytest.warns(SandboxWarning, match="may have written"), pytest.raises(stop):
            pay()
        assert balance() == 70
    assert [(line["tool"], line["result"]) for line in lines(cassette)] == [("balance", 100)]
