"""A newcomer's slips, which would otherwise pass in silence."""

import asyncio
import warnings
from contextlib import suppress

import pytest

from sandbox import Sandbox, SandboxWarning
from tests.core.bank import Bank, record


@pytest.mark.parametrize("mode", ["record", "replay", "extend"])
def test_handing_the_agent_the_original_tools_gives_a_warning(cassette, mode):
    def forget_to_pass_on(box):
        box.wrap(bank := Bank(), writes=[])
        bank.balance()

    record(cassette, Bank(), lambda bank: bank.balance(), writes=[])
    with pytest.warns(SandboxWarning, match="none was called"), Sandbox(cassette, mode=mode) as box:
        forget_to_pass_on(box)


def test_an_agent_that_needed_no_tool_when_recorded_replays_quietly(cassette):
    with Sandbox(cassette, mode="record"):
        pass
    with warnings.catch_warnings(record=True, action="always") as caught, Sandbox(cassette) as box:
        box.wrap(Bank())
    assert caught == []


@pytest.mark.parametrize(
    "options",
    [{"passthrough": ["balanse"]}, {"labels": {"balanse": {}}}, {"ignore": {"balanse": ["x"]}}],
)
def test_a_misspelled_tool_in_an_option_gives_a_warning(options):
    with Sandbox() as box, pytest.warns(SandboxWarning, match="Is it 'balance'"):
        box.wrap(Bank(), **options).balance()


def test_a_read_that_the_agent_cancels_warns_that_replay_will_miss(cassette):
    async def slow():
        await asyncio.sleep(60)

    async def run():
        async with Sandbox(cassette, mode="record") as box:
            with suppress(TimeoutError):
                await asyncio.wait_for(box.wrap(slow, writes=[])(), 0.01)

    with pytest.warns(SandboxWarning, match=r"slow\(\) was cancelled"):
        asyncio.run(run())
