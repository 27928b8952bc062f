import asyncio
import datetime as dt
from contextlib import suppress

import pytest

from sandbox import CassetteError, Sandbox, SandboxError, WorldDiverged, faults
from tests.core.till import Till, run


@pytest.fixture
def till():
    return Till()


@pytest.fixture
def paid(cassette):
    """A cassette that holds a read, `pay(30)` and `pay(5)`, recorded in another world."""
    till = Till()
    with run(cassette, "record", till):
        till.balance(), till.pay(30), till.pay(5)
    return cassette


class Counter:
    """The least that a world can be."""

    def __init__(self, seed=0):
        self.seed, self.value, self.log = seed, None, []

    def reset(self):
        self.log.append("reset")
        self.value = self.seed

    def fingerprint(self):
        self.log.append("fingerprint")
        return str(self.value)

    def bump(self):
        self.value += 1


@pytest.mark.parametrize("mode", ["replay", "extend"])
def test_it_runs_the_replayed_writes_and_returns_the_world(paid, till, mode):
    before = paid.read_bytes()
    with run(paid, mode, till) as box:
        till.balance(), till.pay(30)
        assert (till.ran, till.world.state["balance"]) == ([], 100)
        assert box.catch_up() is box.world is till.world
        assert (till.ran, till.world.state["balance"]) == (["pay"], 70)
    assert (len(box.trace), paid.read_bytes()) == (2, before)


def test_it_goes_on_from_where_it_was_also_after_the_exit(paid, till):
    with run(paid, "replay", till) as box:
        till.pay(30)
        box.catch_up(), box.catch_up()
        till.pay(5)
    assert box.catch_up().state["balance"] == 65
    assert till.ran == ["pay", "pay"]


@pytest.mark.parametrize("mode", ["record", "live"])
def test_after_real_writes_it_runs_nothing(cassette, till, mode):
    with run(cassette, mode, till) as box:
        till.checkout(30)
    assert box.catch_up().state["balance"] == 70
    assert till.ran == ["send_email", "pay"]


def test_it_first_resets_a_world_that_has_left_the_seed(paid, till):
    with run(paid, "replay", till) as box:
        till.pay(30)
    for _ in range(2):
        till.world.state["balance"] = 0
        assert box.catch_up().state["balance"] == 70


def test_real_writes_that_a_later_run_has_undone_are_not_taken_for_the_end_state(till):
    with run(None, "live", till) as first:
        till.pay(30)
    with run(None, "live", till):
        till.pay(5)
    with pytest.raises(WorldDiverged, match="no other sandbox"):
        first.catch_up()


def test_a_lost_reply_lands_and_a_call_that_a_fault_replaced_does_not(paid, till):
    with run(paid, "replay", till) as box:
        box.inject("pay", faults.timeout(after=True), calls=[1])
        box.inject("pay", faults.timeout(), calls=[2])
        for amount in 30, 5:
            with pytest.raises(TimeoutError):
                till.pay(amount)
    assert box.catch_up().state["balance"] == 70


def test_it_skips_an_external_write_that_left_the_world_unchanged(cassette, till):
    for mode in "record", "replay":
        with run(cassette, mode, till) as box:
            till.pay(30), till.send_email(), till.pay(5)
    assert box.catch_up().state["balance"] == 65
    assert till.ran == ["pay", "pay"]


def test_it_stops_at_an_external_write_that_changed_the_world(cassette, till):
    for mode in "record", "replay":
        with run(cassette, mode, till) as box:
            till.checkout(30)
    with pytest.raises(WorldDiverged, match=r"checkout\(amount=30\).*external"):
        box.catch_up()
    assert till.ran == []


@pytest.mark.parametrize("how", ["wrap", "patch"])
def test_an_external_call_that_a_write_has_gained_is_not_made_after_the_exit(paid, how):
    class Chatty(Till):
        def pay(self, amount):
            self.send_email()
            return super().pay(amount)

    till = Chatty()
    with Sandbox(paid, world=till.world) as box:
        if how == "patch":
            box.patch(till, "send_email", external=["send_email"])
        else:
            till.send_email = box.wrap(till.send_email, external=["send_email"])
        box.wrap(till.pay)(30)
    with pytest.raises(WorldDiverged, match="calls the external send_email"):
        box.catch_up()
    assert till.ran == []


def test_a_divergence_is_raised_at_exit_even_if_it_was_caught(cassette, till):
    with run(cassette, "record", till):
        till.note_random_id()
    with pytest.raises(WorldDiverged, match="another state"), run(cassette, "replay", till) as box:  # noqa: PT012
        till.note_random_id()
        with suppress(WorldDiverged):
            box.catch_up()


def test_the_clock_is_pinned_again_after_the_exit(cassette, till):
    for mode, now in ("record", "2020-02-03"), ("replay", None):
        with Sandbox(cassette, mode=mode, world=till.world, now=now) as box:
            box.wrap(lambda: till.note([dt.datetime.now(dt.UTC).year]))()
    till.world.reset()
    assert box.catch_up().state["notes"] == [[2020]]
    assert dt.datetime.now(dt.UTC).year > 2020


@pytest.mark.parametrize("inside_the_loop", [True, False])
def test_it_runs_async_writes(cassette, till, inside_the_loop):
    async def pay(amount):
        await asyncio.sleep(0)
        return till.pay(amount)

    async def agent(box):
        await box.wrap(pay)(30)
        if inside_the_loop:
            assert box.catch_up().state["balance"] == 70

    for mode in "record", "replay":
        till.world.reset()
        with Sandbox(cassette, mode=mode, world=till.world) as box:
            asyncio.run(agent(box))
        assert box.catch_up().state["balance"] == 70


def test_it_needs_a_world_and_a_run(paid, till):
    with pytest.raises(SandboxError, match="not before its `with`"):
        Sandbox(paid, world=till.world).catch_up()
    with Sandbox(paid) as box, pytest.raises(SandboxError, match="needs a world"):
        box.catch_up()


def bump_once(cassette, mode, world):
    with Sandbox(cassette, mode=mode, world=world) as box:
        box.wrap(world.bump)()
    return box


def test_replay_leaves_a_world_alone_until_it_is_asked(cassette):
    bump_once(cassette, "record", Counter())
    world = Counter()
    box = bump_once(cassette, "replay", world)
    assert world.log == []
    assert box.catch_up().value == 1


def test_a_world_is_reset_on_entry_only_if_it_has_left_the_seed():
    world = Counter()
    with Sandbox(world=world):
        pass
    bump_once(None, "live", world)
    assert world.log.count("reset") == 1
    assert bump_once(None, "live", world).world.value == 1


def test_a_changed_seed_that_only_a_reset_shows_is_refused_every_time(cassette):
    bump_once(cassette, "record", Counter())
    with Sandbox(cassette, world=Counter(seed=5)) as box:
        pass
    for _ in range(2):
        with pytest.raises(CassetteError, match="another seed"):
            box.catch_up()


def test_a_reset_that_does_not_reach_the_seed_hash_is_refused():
    world = Counter()
    world.seed_hash = lambda: "not the fingerprint"
    with pytest.raises(WorldDiverged, match=r"Counter is not its seed_hash\(\)"):
        Sandbox(world=world).__enter__()
