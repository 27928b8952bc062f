import asyncio
import itertools
import random
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from sandbox import Sandbox, SandboxError
from sandbox.worlds import Change, ServiceWorld, Worlds
from tests.worlds import services
from tests.worlds.agreeing import ROUNDS, check_agreement
from tests.worlds.fake import Fake, ask

pytestmark = pytest.mark.filterwarnings("ignore:Tools were wrapped")


@pytest.fixture
def fake():
    with Fake() as fake:
        yield fake


def world_at(url, tables=lambda values: {"values": values}):
    return ServiceWorld(url, reset=lambda: ask(url, {"a": 1}), state=lambda: tables(ask(url)))


@pytest.mark.parametrize("number", range(2 * ROUNDS))
def test_random_runs_on_s3_agree_live_in_extend_and_in_replay(moto_url, cassette, number):
    s3, chance = services.s3_client(moto_url), random.Random(number)

    def put(name, other):
        return s3.put_object(Bucket="docs", Key=name, Body=other * 2)["ETag"]

    def get(name, other):
        try:
            return s3.get_object(Bucket="docs", Key=name)["Body"].read()
        except s3.exceptions.NoSuchKey:
            return None

    def copy(name, other):
        try:
            s3.copy_object(Bucket="docs", Key=other, CopySource=f"docs/{name}")
        except s3.exceptions.ClientError as error:
            return error.response["Error"]["Code"]

    def delete(name, other):
        s3.delete_object(Bucket="docs", Key=name)

    def listing(name, other):
        found = s3.list_objects_v2(Bucket="docs", StartAfter=name)
        return [(each["Key"], each["Size"]) for each in found.get("Contents", [])]

    def draw():
        return chance.choice(tools).__name__, *chance.choices("abc", k=2)

    tools = [put, get, copy, delete, listing]
    check_agreement(services.s3_world(moto_url, {"a": "one"}), tools, draw, cassette)


@pytest.mark.parametrize("http", [False, True])
def test_a_cassette_extends_on_another_port_and_replays_with_no_service(cassette, http):
    def run(mode, url, names):
        def put(name):
            return ask(f"{url}/{name}", f"{url}/receipts/{name}")

        world = Worlds(api=world_at(url))
        with Sandbox(cassette, mode=mode, world=world, http=http) as box:
            *_, last = map(box.wrap(put), names)
            if url == second.url:
                assert len(box.catch_up().changes()) == 2
        assert last == {"a": 1} | {name: f"{url}/receipts/{name}" for name in names}
        return [step.source for step in box.trace]

    with Fake() as first, Fake() as second:
        assert run("record", first.url, "b") == ["live"]
        assert run("extend", second.url, "bc") == ["cassette", "live"]
        assert (first.writes, second.writes) == (["b"], ["b", "c"])
        assert run("replay", second.url, "bc") == ["cassette"] * 2
    assert run("replay", first.url, "bc") == ["cassette"] * 2
    assert [path.name for path in cassette.parent.iterdir()] == [cassette.name]


def test_a_write_to_another_host_is_still_made_only_once(fake, cassette):
    def put(name):
        ask(f"{fake.url}/{name}", 2)
        ask(f"{other.url}/{name}", 2)

    with Fake() as other:
        with Sandbox(cassette, mode="record", world=world_at(fake.url)) as box:
            box.wrap(put)("b")
        box = Sandbox(cassette, mode="extend", world=world_at(fake.url))
        with pytest.raises(SandboxError, match="external"), box:
            list(map(box.wrap(put), "bc"))
        assert other.writes == ["b"]


def test_a_lost_service_stops_the_run_though_its_state_can_be_read_and_the_tool_copes(cassette):
    def look():
        stack.close()
        try:
            return ask(fake.url)
        except OSError:
            return "try later"

    with ExitStack() as stack:
        fake = stack.enter_context(Fake())
        world = ServiceWorld(fake.url, reset=fake.values.clear, state=lambda: {"v": fake.values})
        box = Sandbox(cassette, mode="record", world=world)
        with pytest.raises(SandboxError, match="could not use its server"), box:
            box.wrap(look)()
    assert not cassette.exists()


AT = datetime(2026, 5, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("rows", "change"),
    [
        (lambda values: values, ("a", 1, 2)),
        (
            lambda values: ({"id": k, "n": {n}, "at": AT} for k, n in values.items()),
            ("a", {"id": "a", "n": {1}, "at": AT}, {"id": "a", "n": {2}, "at": AT}),
        ),
        (lambda values: [{"n": n} for n in values.values() if n > 1], (None, None, {"n": 2})),
        (lambda values: [n for n in values.values() if n > 1], (None, None, {"value": 2})),
    ],
)
def test_changes_pair_rows_by_their_key_or_id(fake, rows, change):
    world = world_at(fake.url, lambda values: {"t": rows(values)})
    assert world.changes() == []
    ask(f"{fake.url}/a", 2)
    assert world.changes() == [Change("t", *change)]


def test_a_write_that_was_undone_is_still_followed_by_a_reset(fake):
    world = world_at(fake.url)
    world.reset()
    for value in 2, 1:
        ask(f"{fake.url}/a", value)
        assert world.fingerprint() != world.seed_hash()


def test_async_functions_work_inside_a_running_loop(fake):
    async def reset():
        await asyncio.to_thread(ask, fake.url, {"a": 1})

    async def state():
        return {"values": await asyncio.to_thread(ask, fake.url)}

    async def main():
        with Sandbox(world=(world := ServiceWorld(fake.url, reset=reset, state=state))) as box:
            box.wrap(ask)(f"{fake.url}/b", 2)
        return world.changes()

    assert asyncio.run(main()) == [Change("values", "b", None, 2)]


def test_a_state_that_no_reset_repeats_is_named(fake):
    resets = itertools.count()
    world = ServiceWorld(
        fake.url,
        reset=lambda: ask(fake.url, {"made": next(resets)}),
        state=lambda: {"t": fake.values},
    )
    world.reset()
    with pytest.raises(SandboxError, match=r"second reset.*'made', before=0, after=1.*leave out"):
        world.reset()


def test_bad_arguments_are_named(fake):
    with pytest.raises(ValueError, match="like http://"):
        world_at("localhost:5000")
    with pytest.raises(TypeError, match="Don't call them"):
        ServiceWorld(fake.url, reset=None, state=dict)
    with pytest.raises(SandboxError, match=r"'list' object.*\{table: rows\}"):
        world_at(fake.url, list).reset()
    with pytest.raises(SandboxError, match=r"test_service\.py, line \d+: .*ZeroDivisionError"):
        ServiceWorld(fake.url, reset=lambda: 1 / 0, state=dict).reset()
