"""Faults that concern more than one call's result."""

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, faults
from sandbox.worlds import ObjectWorld


def make_tools(world):
    def free():
        return sorted(world.state)

    def book(seat: str):
        return "booked" if seat in world.state and not world.state.remove(seat) else "taken"

    return {"free": free, "book": book}


def take_first(world):
    world.state.remove(min(world.state))


async def take_first_later(world):
    take_first(world)


def run(cassette, mode, *fault):
    with Sandbox(cassette, mode=mode, world=(world := ObjectWorld(lambda: ["1A", "1B"]))) as box:
        for each in fault:
            box.inject("free", each, calls=[1])
        tools = box.wrap(make_tools(world))
        return tools["book"](tools["free"]()[0]), [step.faults for step in box.trace]


@pytest.mark.parametrize("fn", [take_first, take_first_later])
def test_someone_else_takes_the_seat_between_the_look_and_the_booking(fn, cassette):
    plain, broken = ("booked", [(), ()]), ("taken", [("meanwhile",), ()])
    assert run(cassette, "record") == plain
    with pytest.raises(CassetteMiss):
        run(cassette, "replay", faults.meanwhile(fn))
    for mode in "live", "extend", "replay":
        assert run(cassette, mode, faults.meanwhile(fn)) == broken
    assert run(cassette, "replay") == plain


def test_a_function_that_fails_stops_the_run(cassette):
    with pytest.raises(SandboxError, match="raised ZeroDivisionError"):
        run(cassette, "record", faults.meanwhile(lambda: 1 / 0))


@pytest.mark.parametrize("calls", [None, [1]])
def test_a_fault_aimed_at_a_tool_that_only_another_calls_raises_at_the_exit(calls, cassette):
    def run(mode, *fault):
        with Sandbox(cassette, mode=mode) as box:
            inner = box.wrap({"price": lambda: 3}, writes=[])["price"]
            for each in fault:
                box.inject("price", each, calls=calls)
            assert box.wrap({"total": lambda: 2 * inner()}, writes=[])["total"]() == 6

    run("record")
    for mode in "replay", "live":
        with pytest.raises(SandboxError, match="called inside another"):
            run(mode, faults.timeout())
