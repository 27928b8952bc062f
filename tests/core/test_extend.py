# A sandbox raises its errors again at the exit, so `raises` has to hold a whole run.
# ruff: noqa: PT012, PT031
import asyncio
import datetime as dt
import itertools
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from sandbox import (
    CassetteError,
    CassetteMiss,
    Sandbox,
    SandboxError,
    SandboxWarning,
    WorldDiverged,
    faults,
)
from sandbox.worlds import MongoWorld, ObjectWorld, SqliteWorld
from tests.core.till import Till, run, sources

NOW = "2026-05-01T09:00Z"


@pytest.fixture
def till():
    return Till()


@pytest.fixture
def paid(cassette, till):
    """A cassette that holds `pay(30)` and nothing after it."""
    with run(cassette, "record", till, now=NOW):
        till.pay(30)
    return cassette


def test_a_miss_is_answered_in_the_state_that_the_run_has_reached(paid, till):
    with run(paid, "extend", till) as box:
        till.pay(30)
        assert till.ran == []
        assert till.balance() == 70
    assert (sources(box), till.ran) == (["cassette", "live"], ["pay", "balance"])


def test_catching_up_runs_each_write_once_and_no_read(cassette, till):
    with run(cassette, "record", till):
        till.balance(), till.pay(1), till.balance(), till.pay(2)
    with run(cassette, "extend", till):
        till.balance(), till.pay(1), till.notes(), till.balance(), till.pay(2)
        assert till.balance() == 97
    assert till.ran == ["pay", "notes", "pay", "balance"]


def test_a_second_pass_makes_no_real_call_and_replay_needs_no_world(cassette, till):
    def play_every_path(mode, **options):
        answers, real_calls = [], 0
        for path in itertools.product([0, 10, 25], repeat=3):
            with run(cassette, mode, till, **options):
                answers.append([till.pay(amount) if amount else till.balance() for amount in path])
                assert till.balance() == 100 - sum(path)
            real_calls += len(till.ran)
        return answers, real_calls

    answers, real_calls = play_every_path("extend")
    grown = cassette.read_bytes()
    assert real_calls > 0
    assert play_every_path("extend") == (answers, 0)
    assert play_every_path("replay", world=None, external=()) == (answers, 0)
    assert cassette.read_bytes() == grown


def test_a_write_is_observed_whatever_its_name_and_only_when_it_changes_something(cassette):
    inbox = ObjectWorld(lambda: ["hello"])

    def get_unread():
        return [inbox.state.pop() for _ in list(inbox.state)]

    for mode, world in ("extend", inbox), ("replay", None):
        with Sandbox(cassette, mode=mode, world=world) as box:
            tool = box.wrap(get_unread)
            assert [tool(), tool(), tool()] == [["hello"], [], []]
        assert [step.write for step in box.trace] == [True, False, False]


def test_new_calls_are_kept_even_if_the_run_fails(paid, till):
    with suppress(ZeroDivisionError), run(paid, "extend", till):
        till.pay(5)
        till.balance() / 0
    with run(paid, "replay", till):
        assert (till.pay(5), till.balance()) == ("paid", 95)


def test_a_repeat_that_was_never_seen_is_run_where_replay_would_repeat_the_answer(cassette, till):
    with run(cassette, "record", till):
        till.balance()
    for mode, expected in ("replay", []), ("extend", ["balance"]), ("extend", []):
        with run(cassette, mode, till):
            till.balance(), till.balance()
        assert till.ran == expected


def test_a_poll_goes_on_from_its_last_recorded_answer(cassette):
    for mode, polls in ("record", 2), ("extend", 3), ("replay", 3):
        stages = iter(["queued", "running", "done"])
        with Sandbox(cassette, mode=mode) as box:
            poll = box.wrap({"poll": lambda stages=stages: next(stages)}, writes=[])["poll"]
            assert [poll() for _ in range(polls)] == ["queued", "running", "done"][:polls]


def test_a_write_is_run_again_with_its_arguments_as_they_were(cassette, till):
    with run(cassette, "record", till):
        till.note(["first"])
    with run(cassette, "extend", till):
        words = ["first"]
        till.note(words)
        words.append("changed later")
        assert till.notes() == [["first"]]


def test_a_write_is_run_again_with_this_runs_ignored_context(cassette, till):
    def pay(context, amount):
        return context.pay(amount)

    for mode in "record", "extend":
        with Sandbox(cassette, mode=mode, world=till.world) as box:
            box.wrap(pay, ignore=["context"])(till, 30)
            assert mode == "record" or box.wrap(till.balance)() == 70


def test_a_dispatchers_writes_are_observed_and_caught_up(cassette, till):
    def dispatch(name, args):
        return getattr(till, name)(**args)

    for mode in "record", "extend":
        with Sandbox(cassette, mode=mode, world=till.world) as box:
            call = box.wrap_dispatcher(dispatch)
            call("pay", {"amount": 30})
            assert mode == "record" or call("balance", {}) == 70


def test_a_secret_in_a_writes_reply_does_not_pass_for_a_divergence(cassette, till):
    def log_in():
        till.pay(1)
        return {"token": secrets.token_hex()}

    for mode in "record", "extend":
        with Sandbox(cassette, mode=mode, world=till.world, redact=["token"]) as box:
            box.wrap(log_in)()
            assert mode == "record" or box.wrap(till.balance)() == 99


def test_a_write_that_raised_is_run_again_and_does_not_raise_twice(cassette, till):
    def overdraw():
        till.pay(500)
        raise ValueError("overdrawn")

    for mode in "record", "extend":
        with Sandbox(cassette, mode=mode, world=till.world) as box:
            with pytest.raises(ValueError, match="overdrawn"):
                box.wrap(overdraw)()
            assert mode == "record" or box.wrap(till.balance)() == -400


def test_a_refused_declared_write_is_passed_without_running_it_again(cassette, till):
    with run(cassette, "record", till, writes=["pay"]):
        assert till.pay(5000) == "Error: needs approval"
    with run(cassette, "extend", till, writes=["pay"]) as box:
        till.pay(5000)
        assert till.balance() == 100
    assert (box.trace[0].write, till.ran) == (True, ["balance"])


def test_a_retry_after_a_lost_reply_is_a_new_path_with_two_writes(paid, till):
    with run(paid, "extend", till) as box:
        box.inject("pay", faults.timeout(after=True), calls=[1])
        with pytest.raises(TimeoutError):
            till.pay(30)
        assert (till.pay(30), till.balance()) == ("paid", 40)
    assert b"Timeout" not in paid.read_bytes()


def test_faults_do_not_hit_the_calls_that_catch_up(paid, till):
    with run(paid, "extend", till) as box:
        till.pay(30)
        box.inject("pay", faults.error())
        assert till.balance() == 70
    assert [step.tool for step in box.trace] == ["pay", "balance"]


@pytest.mark.parametrize("mode", ["extend", "replay"])
def test_a_changed_seed_is_refused_on_entry(paid, mode):
    with pytest.raises(CassetteError, match=r"(?s)another seed.*--sandbox-mode=refresh"):
        Sandbox(paid, mode=mode, world=Till(balance=99).world).__enter__()


@pytest.mark.parametrize("mode", ["extend", "replay"])
def test_a_changed_clock_is_refused_on_entry(paid, till, mode):
    with pytest.raises(CassetteError, match=r"2026-05-01T09:00:00Z.*2026-05-02T09:00:00Z"):
        Sandbox(paid, mode=mode, world=till.world, now="2026-05-02T09:00Z").__enter__()


def test_recording_afresh_takes_a_new_seed_and_clock(paid):
    till = Till(balance=7)
    for mode in "record", "replay":
        with run(paid, mode, till, now="2027-01-01"):
            assert till.balance() == 7


def test_a_write_is_run_again_under_the_cassettes_clock(cassette, till):
    for mode, now in ("record", NOW), ("extend", None):
        with Sandbox(cassette, mode=mode, world=till.world, now=now) as box:
            box.wrap(lambda: till.note([dt.datetime.now(dt.UTC).isoformat()]))()
            assert mode == "record" or box.wrap(till.notes)() == [["2026-05-01T09:00:00+00:00"]]


def test_a_write_that_stores_a_random_id_diverges_and_names_the_fix(cassette, till):
    with run(cassette, "record", till):
        till.note_random_id()
    before = cassette.read_bytes()
    with (
        pytest.raises(WorldDiverged, match=r"(?s)note_random_id.*\n    notes: .*, then .*secrets"),
        run(cassette, "extend", till),
    ):
        till.note_random_id()
        for _ in range(2):  # as an agent loop that swallows errors does
            with suppress(Exception):
                till.notes()
    assert ("notes" in till.ran, cassette.read_bytes()) == (False, before)


def test_a_write_that_stores_the_worlds_id_is_passed(cassette, till):
    with run(cassette, "record", till):
        till.note_seeded_id()
    recorded = list(till.world.state["notes"])
    with run(cassette, "extend", till):
        till.note_seeded_id()
        assert till.notes() == recorded


def test_a_write_whose_reply_has_changed_diverges_with_the_difference(paid, till):
    def pay(amount):
        return till.pay(amount).upper()

    box = Sandbox(paid, mode="extend", world=till.world)
    with pytest.raises(WorldDiverged, match='result: recorded "paid", now "PAID"'), box:
        box.wrap(pay)(30)
        box.wrap(till.balance)()


@pytest.mark.parametrize("external", [["send_email"], []], ids=["declared", "stored"])
@pytest.mark.parametrize("write", [lambda t: t.send_email(), lambda t: t.checkout(30)])
def test_nothing_new_is_run_after_a_replayed_external_write(cassette, till, write, external):
    with run(cassette, "record", till):
        write(till), till.notes()
    with run(cassette, "extend", till, external=external) as box:
        write(till)
        assert till.notes() == till.notes() == []
        with pytest.raises(CassetteMiss, match=r"it is external\. Record with"):
            till.balance()
        box.errors.clear()
    assert till.ran == []


def test_a_new_external_write_runs_once_and_the_run_goes_on(paid, till):
    with run(paid, "extend", till):
        till.pay(30), till.checkout(5)
        assert till.balance() == 65
    assert till.ran.count("send_email") == 1


def test_an_external_call_that_a_write_has_gained_is_stopped(paid, till):
    def pay(amount):
        with suppress(Exception):
            till.send_email()
        return till.pay(amount)

    till.ran.clear()
    box = Sandbox(paid, mode="extend", world=till.world)
    with pytest.raises(WorldDiverged, match="calls the external send_email"), box:
        box.patch(till, "send_email", external=["send_email"])
        box.wrap(pay)(30)
        box.wrap(till.balance)()
    assert "send_email" not in till.ran


def test_without_a_world_reads_are_added_until_a_write_is_replayed(cassette, till):
    with run(cassette, "record", till, world=None, writes=["pay"]):
        till.pay(30)
    till = Till()
    with run(cassette, "extend", till, world=None, writes=["pay"]) as box:
        assert (till.balance(), till.pay(30)) == (100, "paid")
        with pytest.raises(CassetteMiss, match="no world to run it in"):
            till.balance()
        box.errors.clear()
    assert till.ran == ["balance"]


def test_unknown_effects_are_refused(cassette, till):
    box = Sandbox(cassette, mode="extend")
    with pytest.raises(CassetteError, match=r"world=.*writes="), box:
        box.wrap(till.balance)


def test_a_worlds_cassette_is_served_but_not_extended_without_the_world(paid, till):
    with run(paid, "extend", till, world=None) as box:
        with pytest.raises(CassetteMiss, match="Fix: pass world="):
            till.balance()
        assert till.pay(30) == "paid"
        box.errors.clear()
    assert till.ran == []


def test_a_cassette_recorded_without_a_world_is_not_extended_in_one(cassette, till):
    with run(cassette, "record", till, world=None, writes=["pay"]):
        till.pay(30)
    with pytest.raises(CassetteError, match="recorded with no world"):
        Sandbox(cassette, mode="extend", world=Till().world).__enter__()


@pytest.mark.parametrize("mode", ["record", "extend", "live"])
def test_a_world_that_changes_between_calls_stops_the_run(cassette, till, mode):
    with pytest.raises(WorldDiverged, match="changed between calls"), run(cassette, mode, till):
        till.balance()
        till.world.state["balance"] = 0
        till.balance()
    assert till.ran == ["balance"]


def test_a_passthrough_tool_that_writes_to_the_world_stops_the_run(cassette, till):
    box = Sandbox(cassette, mode="extend", world=till.world)
    with pytest.raises(WorldDiverged, match="passthrough"), box:
        tools = box.wrap(till, passthrough=["pay"])
        tools.pay(30), tools.balance()


def test_of_two_recordings_of_a_write_that_differ_the_files_wins(cassette):
    first, second = Till(), Till()
    with pytest.warns(SandboxWarning, match="disagree"), run(cassette, "extend", second):
        second.note_random_id(), second.notes(), second.balance()
        with run(cassette, "extend", first):
            first.note_random_id(), first.notes()
    with run(cassette, "replay", second) as box:
        second.note_random_id()
        assert second.notes() == first.world.state["notes"]
        with pytest.raises(CassetteMiss):
            second.balance()
        box.errors.clear()


def test_async_and_stream_writes_are_caught_up_from_sync_and_async_calls(cassette, till):
    async def apay(amount):
        await asyncio.sleep(0)
        return till.pay(amount)

    async def instalments(amount):
        yield await apay(amount)
        yield await apay(amount)

    async def abalance():
        return till.balance()

    async def agent(box, read):
        await box.wrap(apay)(30)
        assert [reply async for reply in box.wrap(instalments)(5)] == ["paid", "paid"]
        if read:
            answer = box.wrap(read)()
            assert (await answer if read is abalance else answer) == 60

    for read in None, abalance, till.balance:
        with Sandbox(cassette, mode="extend", world=till.world) as box:
            asyncio.run(agent(box, read))
        assert read is None or sources(box) == ["cassette", "cassette", "live"]


def test_threads_that_miss_at_once_share_one_catch_up(paid, till):
    with run(paid, "extend", till), ThreadPoolExecutor(8) as pool:
        till.pay(30)
        assert list(pool.map(lambda _: till.balance(), range(16))) == [70] * 16
    assert till.ran.count("pay") == 1


def test_real_calls_on_a_world_run_one_at_a_time(cassette, till):
    async def slow_pay(amount):
        balance = till.balance()
        await asyncio.sleep(0)
        till.world.state["balance"] = balance - amount

    async def agent(tool):
        await asyncio.gather(*map(tool, [1, 2, 3]))

    with Sandbox(cassette, mode="extend", world=till.world) as box:
        asyncio.run(agent(box.wrap(slow_pay)))
    assert till.balance() == 94


def test_a_catch_up_that_was_cancelled_is_not_built_on(cassette, till):
    async def apay():
        till.pay(30)
        await asyncio.sleep(0)

    async def abalance():
        return till.balance()

    async def agent(pay, balance):
        await pay()
        first = asyncio.create_task(balance())
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        await balance()

    with Sandbox(cassette, mode="record", world=till.world) as box:
        asyncio.run(box.wrap(apay)())
    box = Sandbox(cassette, mode="extend", world=till.world)
    with pytest.raises(WorldDiverged, match="interrupted"), box:
        asyncio.run(agent(*box.wrap([apay, abalance])))


def object_rows(_seed):
    world = ObjectWorld(list)
    return world, lambda: world.state.append(1), lambda: len(world.state)


def sqlite_rows(seed):
    world = SqliteWorld(seed)
    return (
        world,
        lambda: world.connection.execute("INSERT INTO rows VALUES (1)").rowcount,
        lambda: world.connection.execute("SELECT count(*) FROM rows").fetchone()[0],
    )


def mongo_rows(_seed):
    world = MongoWorld({"rows": []})
    rows = world.db.rows
    return world, lambda: rows.insert_one({}).inserted_id, lambda: rows.count_documents({})


@pytest.mark.parametrize("build", [object_rows, sqlite_rows, mongo_rows])
def test_a_trials_row_is_seen_by_neither_the_next_trial_nor_a_second_world(tmp_path, build):
    seed = tmp_path / "seed.sql"
    seed.write_text("CREATE TABLE rows (n)")
    (world, insert, count), (second, _, count_second) = build(seed), build(seed)
    with world, second:
        for trial in range(2):
            with Sandbox(world=world, trial=trial) as box:
                tools = box.wrap({"insert": insert, "count": count})
                assert tools["count"]() == 0
                tools["insert"]()
                assert (tools["count"](), count_second()) == (1, 0)


def test_a_refusal_that_a_world_raises_is_never_recorded(cassette, till):
    def fingerprint():
        if till.ran:
            raise SandboxError("The world could not answer that.")
        return till.world.seed_hash()

    till.world.fingerprint = fingerprint
    with pytest.raises(SandboxError, match="could not answer"), run(cassette, "extend", till):
        till.balance()
    assert not cassette.exists()
