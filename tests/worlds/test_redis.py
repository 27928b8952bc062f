import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from sandbox import Sandbox, SandboxError, worlds
from sandbox.worlds import Change
from tests.worlds.agreeing import NOW, ROUNDS, check_agreement
from tests.worlds.postgres.server import eventually

redis = pytest.importorskip("redis")
pytestmark = pytest.mark.filterwarnings("ignore:Tools were wrapped")

SEED = {"text": "7", "list": ["x", "y"], "set": {"x", "y"}, "hash": {"x": 1}}
WRITES = [
    *("SET text 8", "APPEND text 0", "INCRBYFLOAT text 0.1", "SETBIT text 20 1", "GETDEL text"),
    *("SET text 7 EX 60", "EXPIRE list 90", "PEXPIRE hash 30000", "GETEX text EX 5"),
    *("PERSIST session", "EXPIRE session 30", "SET session t KEEPTTL", "RENAME session text"),
    *("RPUSH list z", "LMOVE list list LEFT RIGHT", "LPOP list 2", "SORT list ALPHA STORE new"),
    *("SADD set z", "SMOVE set new x", "HSET hash y 2", "HINCRBY hash x 1", "HDEL hash x"),
    *("ZADD scores 0.1 y", "ZINCRBY scores 0.2 x", "ZPOPMIN scores", "GEOADD places 13 38 x"),
    *("XADD events 2-0 n 2", "XTRIM events MAXLEN 0", "XGROUP CREATE events other 0"),
    *("XREADGROUP GROUP workers ann STREAMS events >", "XGROUP CREATECONSUMER events workers bo"),
    *("PFADD seen y", "COPY hash new", "UNLINK set list", "FLUSHDB"),
]
READS = [
    *("GET text", "TTL text", "TTL list", "TTL session", "TYPE new", "DBSIZE", "LRANGE list 0 -1"),
    *("SCARD set", "HGETALL hash", "ZRANGE scores 0 -1 WITHSCORES", "XRANGE events - +"),
    *("XPENDING events workers", "PFCOUNT seen", "INCR list", "SET text 7", "SADD set x"),
    *("EXPIRE session 600", "DEL absent", "PUBLISH news x"),
]
SCRIPT = "return redis.call(unpack(ARGV))"


def fill(url):
    with redis.Redis.from_url(url) as db:
        for command in (
            *("SET text 7", "RPUSH list x y", "SADD set x y", "HSET hash x 1", "ZADD scores 1 x"),
            *("SET session s EX 600", "XADD events 1-0 n 1", "XGROUP CREATE events workers 0"),
            "PFADD seen x",
        ):
            db.execute_command(*command.split())


@pytest.fixture
def db(redis_url):
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        yield client


@pytest.fixture
def world(redis_url):
    with worlds.RedisWorld(fill, redis_url) as world:
        world.reset()
        yield world


def answer(db, command):
    try:
        return db.execute_command(*command.split())
    except redis.ResponseError as error:
        return str(error)


def test_each_write_is_seen_repeats_and_is_undone_and_no_read_is_one(world, db):
    def reads():
        return [(answer(db, command), world.fingerprint()) for command in READS]

    seeded = reads()
    assert {fingerprint for _, fingerprint in seeded} == {world.seed_hash()}
    for command in WRITES:
        seen = set()
        for _ in range(2):
            answer(db, command)
            seen.add(world.fingerprint())
            assert world.changes(), command
            world.reset()
        assert len(seen - {world.seed_hash()}) == 1, command
        assert reads() == seeded, command


@pytest.mark.parametrize("number", range(4 * ROUNDS))
def test_random_runs_agree_live_in_extend_and_in_replay(world, db, cassette, number):
    chance, protocol = random.Random(number), 2 + number // 2 % 2
    other = redis.asyncio.Redis.from_url(world.url, protocol=protocol)

    def plain(commands):
        return [answer(db, command) for command in commands]

    def script(commands):
        return [answer_of(db.register_script(SCRIPT), command) for command in commands]

    def answer_of(registered, command):
        try:
            return registered(args=command.split())
        except redis.ResponseError:
            return "refused"

    def piped(commands):
        with db.pipeline(transaction=len(commands) > 1) as pipeline:
            for command in commands:
                pipeline.execute_command(*command.split())
            return list(map(repr, pipeline.execute(raise_on_error=False)))

    async def awaited(commands):
        try:
            return await other.eval(SCRIPT, 0, *commands[0].split())
        except redis.ResponseError:
            return await other.lpush("refusals", commands[0])

    async def async_piped(commands):
        async with other.pipeline(transaction=len(commands) > 1) as pipeline:
            for command in commands:
                pipeline.execute_command(*command.split())
            return list(map(repr, await pipeline.execute(raise_on_error=False)))

    def draw():
        commands = [chance.choice(chance.choice([WRITES, READS])) for _ in range(3)]
        return chance.choice(tools).__name__, commands[: chance.randint(1, 3)]

    tools = [awaited, async_piped] if number % 2 else [plain, script, piped]
    with asyncio.Runner() as loop:
        check_agreement(world, tools, draw, cassette, loop.run, length=5)
        loop.run(other.aclose())


def test_nothing_expires_between_calls_or_in_one_and_a_ttl_reads_as_it_was_set(world, db):
    def hold():
        db.set("lock", "ann", ex=1)
        db.set("window", 1, ex=60)

    def look(seconds):
        time.sleep(seconds)
        return db.get("lock")

    with Sandbox(world=world) as box:
        box.wrap(hold)()
        time.sleep(0.6)
        assert box.wrap(look)(0.6) == "ann"
        assert list(map(box.wrap(db.ttl), ["lock", "window", "session"])) == [1, 60, 600]
    assert [step.write for step in box.trace] == [True, *[False] * 4]


def test_a_key_that_could_not_be_kept_alive_stops_the_run_until_a_reset(world, db):
    db.set("lock", "ann", ex=1)
    world.fingerprint()
    db.client_pause(1100)
    with pytest.raises(SandboxError, match="'lock' expired"):
        world.fingerprint()
    world.reset()
    assert world.fingerprint() == world.seed_hash()


@pytest.mark.parametrize("now", [NOW, "2099-01-01"])
def test_a_deadline_goes_by_the_pinned_clock(world, db, cassette, now):
    async def hold():
        soon = datetime.now(UTC) + timedelta(hours=1)
        db.set("a", "EXAT", exat=soon)
        db.pipeline().expireat("text", soon).getex("session", pxat=soon).execute()
        async with redis.asyncio.Redis.from_url(world.url) as other:
            await other.pexpireat("list", soon)
            await other.expireat("set", soon - timedelta(hours=2))

    keys = ["a", "text", "session", "list", "set"]
    for mode, count in ("record", 1), ("extend", 5):
        with Sandbox(cassette, mode=mode, world=world, now=now) as box:
            asyncio.run(box.wrap(hold)())
            found = list(map(box.wrap(db.ttl), keys[:count]))
    assert found == [3600, 3600, 3600, 3600, -2]


def test_changes_show_values_as_a_seed_gives_them(world, db):
    for command in "HSET hash y 2", "SADD set z", "DEL list", "EXPIRE text 5", "ZADD scores 2 y":
        answer(db, command)
    db.set(b"blob", b"\xff")
    assert world.changes() == [
        Change("blob", None, None, b"\xff"),
        Change("hash", None, {"x": "1"}, {"x": "1", "y": "2"}),
        Change("list", None, ["x", "y"], None),
        Change("scores", None, {"x": 1}, {"x": 1, "y": 2}),
        Change("set", None, {"x", "y"}, {"x", "y", "z"}),
        Change("text", "ttl", None, 5),
    ]


def test_an_ignored_key_is_no_state_and_reaches_no_later_run(redis_url, db):
    def price():
        return db.incr("cache:price")

    with worlds.RedisWorld({"cache:price": 9}, redis_url, ignore="cache:*") as world:
        for _ in range(2):
            with Sandbox(world=world) as box:
                assert box.wrap(price)() == 1
            assert (box.trace[0].write, world.changes()) == (False, [])
        world.reset()
        assert db.keys() == []


def test_a_seed_in_a_json_file_is_the_same_seed(redis_url, db, tmp_path):
    seed = {"text": "é", "price": 1.5, "list": [1, "y"], "hash": {"x": 1}, "none": []}
    (tmp_path / "seed.json").write_text(json.dumps(seed, indent=1), "utf-8-sig", newline="\r\n")
    with worlds.RedisWorld(tmp_path / "seed.json", redis_url) as world:
        assert world.fingerprint() == worlds.RedisWorld(seed).seed_hash()
        assert db.mget("text", "price", "none") == ["é", "1.5", None]


@pytest.mark.parametrize(
    ("seed", "message"),
    [
        ('{"a": 1,\n"b": }', r"seed\.json, line 2: Expecting value"),
        ('{"a": 1,\n"b": {"c": [1]}}', r"seed\.json.* 'b' what Redis can't hold"),
        ("[1]", "holds a list"),
        ({"flag": True}, "'flag' what Redis can't hold"),
        (lambda url: redis.Redis.from_url(url).set("a", None), r"test_redis\.py, line \d+: .*Data"),
    ],
)
def test_a_bad_seed_says_where(redis_url, tmp_path, seed, message):
    if isinstance(seed, str):
        (tmp_path / "seed.json").write_text(seed)
        seed = tmp_path / "seed.json"
    with pytest.raises(SandboxError, match=message):
        worlds.RedisWorld(seed, redis_url).reset()


def test_a_database_that_no_world_made_or_that_one_is_using_is_refused(redis_url, db):
    db.set("precious", 1)
    with pytest.raises(SandboxError, match="left alone"):
        worlds.RedisWorld(SEED, redis_url).reset()
    assert db.getdel("precious") == "1"
    with worlds.RedisWorld(SEED, redis_url) as first:
        first.reset()
        with pytest.raises(SandboxError, match="Another world"):
            worlds.RedisWorld(SEED, redis_url).reset()
        assert (first.fingerprint(), sorted(db.keys())) == (first.seed_hash(), sorted(SEED))
    assert (db.keys(), db.function_list()) == ([], [])


def test_another_database_of_the_server_is_outside_the_world(world, db, cassette):
    def pay(amount):
        db.incrby("text", amount)
        other.rpush("mail", amount)

    with redis.Redis.from_url(world.url[:-1] + "5") as other:
        with Sandbox(cassette, mode="record", world=world) as box:
            box.wrap(pay)(30)
        box = Sandbox(cassette, mode="extend", world=world)
        with pytest.raises(SandboxError, match="external"), box:
            list(map(box.wrap(pay), [30, 5]))
        world.close()
        assert other.lpop("mail", 9) == [b"30"]


def holder(*url):
    """A process that uses a world, says where its server's folder is, and waits."""
    code = """
import redis, signal, sys
from sandbox.worlds import RedisWorld
signal.signal(signal.SIGINT, signal.default_int_handler)
world = RedisWorld({"a": 1}, *sys.argv[1:])
world.reset()
print(world.url, redis.Redis.from_url(world.url).config_get("dir")["dir"], flush=True)
sys.stdin.read()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", code, *url]
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes)


@pytest.mark.usefixtures("redis_url")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_private_server_ends_with_its_process(how):
    with holder() as process:
        url, folder = process.stdout.readline().split()
        os.killpg(process.pid, how)
    eventually(lambda: not Path(folder).exists())
    with pytest.raises(redis.ConnectionError):
        redis.ConnectionPool.from_url(url).make_connection().connect()


def test_ctrl_c_empties_it_and_the_next_world_takes_only_what_a_kill_left(redis_url, db):
    for how in signal.SIGINT, signal.SIGKILL:
        with holder(redis_url) as process:
            process.stdout.readline()
            process.send_signal(how)
            process.wait()
        assert db.dbsize() == (how == signal.SIGKILL)
    eventually(lambda: "tool_sandbox" not in str(db.client_list()))
    db.set("precious", 1)
    with pytest.raises(SandboxError, match="left alone"):
        worlds.RedisWorld(None, redis_url).reset()
    assert db.delete("precious") == db.dbsize() == 1
    with worlds.RedisWorld({"b": 1}, redis_url) as world:
        world.reset()
        assert db.keys() == ["b"]


@pytest.mark.usefixtures("redis_url")
def test_a_lost_server_stops_the_run_unrecorded_and_a_reset_starts_anew(cassette):
    def look():
        os.kill(db.info()["process_id"], signal.SIGKILL)
        return "try later"

    with worlds.RedisWorld(SEED) as world, redis.Redis.from_url(world.url) as db:
        box = Sandbox(cassette, mode="record", world=world)
        with pytest.raises(SandboxError, match="lost its server"), box:
            box.wrap(look)()
        assert not cassette.exists()
        world.reset()
        assert db.get("text") == b"7"


def test_replay_needs_no_server_program(redis_url, db, cassette, monkeypatch):
    def look():
        return db.get("text")

    with (
        worlds.RedisWorld(SEED, redis_url) as world,
        Sandbox(cassette, mode="record", world=world) as box,
    ):
        box.wrap(look)()
    monkeypatch.setenv("PATH", "")
    with Sandbox(cassette, mode="replay", world=worlds.RedisWorld(SEED)) as box:
        assert box.wrap(look)() == "7"
    with pytest.raises(SandboxError, match="found no redis-server"):
        worlds.RedisWorld(SEED).reset()
