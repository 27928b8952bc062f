import asyncio
import re
import time
import uuid

import pytest

from sandbox import CassetteMiss, Sandbox, WorldDiverged, faults, verify
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.worlds import ObjectWorld

world = ObjectWorld(lambda: {"orders": {}, "refunds": {}})


def add_order(total):
    name = str(uuid.uuid4())
    world.state["orders"][name] = {"total": total}
    return name


def total(order):
    return world.state["orders"][order]["total"]


def refund(order, reason="none"):
    world.state["refunds"][order] = {"reason": reason}
    return f"done in {time.perf_counter():.9f}s"


def reason_for(order):
    return world.state["refunds"][order]["reason"]


SECONDS = re.compile(r"[\d.]+s")


@pytest.fixture(autouse=True)
def _seeded():
    world.reset()


class TestArrange:
    def test_it_is_recorded_and_caught_up_but_in_no_trace_and_meets_no_fault(self, cassette):
        orders = []
        for mode, asks in ("record", False), ("replay", False), ("extend", True), ("replay", True):
            with Sandbox(cassette, mode=mode, world=world) as box:
                tool = box.wrap(total) if asks else None
                if asks:
                    box.inject("*", faults.rewrite(str))
                orders.append(box.arrange(add_order, total=120))
                assert not asks or tool(orders[-1]) == "120"
            assert [step.tool for step in box.trace] == ["total"] * asks
        assert len(set(orders)) == 1

    def test_other_data_is_another_state(self, cassette):
        for amount in 120, 5:
            with Sandbox(cassette, mode="extend", world=world) as box:
                assert box.wrap(total)(box.arrange(add_order, amount)) == amount
        with pytest.raises(CassetteMiss, match=r"add_order\(total=7\)"), Sandbox(cassette) as box:
            box.arrange(add_order, 7)

    def test_an_async_one_is_awaited(self):
        async def add(amount):
            return add_order(amount)

        async def run():
            async with Sandbox(world=world) as box:
                return box.wrap(total)(await box.arrange(add, 3))

        assert asyncio.run(run()) == 3

    def test_verify_runs_it_if_it_is_among_the_tools(self, cassette):
        with Sandbox(cassette, mode="record", world=world) as box:
            box.wrap(total)(box.arrange(add_order, 120))
        assert str(verify(cassette, [total, add_order], world)) == "2 checked, 0 changed, 0 skipped"
        drift = verify(cassette, [total], world)
        assert not drift
        assert "pass add_order among the tools" in str(drift)

    def test_what_it_did_is_not_among_the_agents_changes(self, cassette):
        chain = Chain(Checkpoint("tidy", checks.changed_only("refunds")))
        for mode in "record", "replay":
            with Sandbox(cassette, mode=mode, world=world) as box:
                box.wrap(refund, volatile=SECONDS)(box.arrange(add_order, 120))
            assert chain.score(box.trace, "").passed

    def test_what_the_agent_changed_before_it_still_is(self):
        with Sandbox(world=world) as box:
            box.wrap(add_order)(1)
            box.arrange(refund, "other")
        assert (
            not Chain(Checkpoint("tidy", checks.changed_only("refunds")))
            .score(box.trace, "")
            .passed
        )

    @pytest.mark.parametrize("used_before", [False, True])
    def test_a_row_that_a_fixture_inserted_is_not_wiped_in_silence(self, used_before):
        if used_before:
            with Sandbox(world=world) as box:
                box.wrap(add_order)(1)
        order = add_order(120)
        with pytest.raises(WorldDiverged, match=r"box\.arrange"):
            Sandbox(world=world).__enter__()
        assert total(order) == 120


class TestVolatile:
    def run(self, cassette, mode, reason, *, asks=False, **options):
        with Sandbox(cassette, mode=mode, world=world) as box:
            tools = box.wrap([refund, reason_for], **options)
            seen = [tools[0]("A1", reason), *([tools[1]("A1")] if asks else [])]
        return seen, box.trace[0].args["reason"]

    def test_a_duration_in_a_reply_diverges_and_the_error_names_it(self, cassette):
        self.run(cassette, "record", "late")
        with pytest.raises(WorldDiverged, match=r"(?s)done in.*volatile="):
            self.run(cassette, "extend", "late", asks=True)

    def test_a_reworded_reason_misses_and_the_miss_names_it(self, cassette):
        self.run(cassette, "record", "It came late.")
        with pytest.raises(CassetteMiss, match=r"volatile=\['reason'\]"):
            self.run(cassette, "replay", "The parcel was late.")

    def test_the_recorded_values_stand_and_the_trace_has_the_agents(self, cassette):
        [reply], _ = self.run(cassette, "record", "It came late.")
        for mode in "extend", "replay":
            seen, traced = self.run(
                cassette, mode, "Late.", asks=True, volatile=["reason", SECONDS]
            )
            assert (seen, traced) == ([reply, "It came late."], "Late.")

    @pytest.mark.parametrize("mode", ["replay", "extend", "refresh"])
    def test_the_end_state_has_this_runs_values_and_a_later_call_the_recorded(self, cassette, mode):
        desk = ObjectWorld(lambda: {"tickets": []})

        def file(body):
            desk.state["tickets"].append(body)

        def close(number):
            desk.state["tickets"].append(f"closed {number}")

        def listing():
            return list(desk.state["tickets"])

        with Sandbox(cassette, mode="record", world=desk) as box:
            box.wrap(file, volatile="body")("It is late.")
        with Sandbox(cassette, mode=mode, world=desk) as box:
            tools = box.wrap([file, close, listing], volatile="body")
            tools[0]("Card 4111.")
            assert box.catch_up().state["tickets"] == ["Card 4111."]
            if mode != "replay":
                tools[1](1)
                assert box.catch_up().state["tickets"] == ["Card 4111.", "closed 1"]
                assert tools[2]() == ["It is late.", "closed 1"]
        assert "4111" not in cassette.read_text()

    def test_it_takes_only_names_and_patterns(self):
        with Sandbox() as box, pytest.raises(TypeError, match="field names and patterns"):
            box.wrap(refund, volatile=[3])


def test_acatch_up_runs_async_writes_on_the_running_loop(cassette):
    loops = []

    async def add(amount):
        loops.append(asyncio.get_running_loop())
        return add_order(amount)

    async def run(mode):
        async with Sandbox(cassette, mode=mode, world=world) as box:
            await box.wrap(add)(5)
        assert len((await box.acatch_up()).state["orders"]) == 1
        assert loops.pop() is asyncio.get_running_loop()

    asyncio.run(run("record"))
    world.reset()
    asyncio.run(run("replay"))
