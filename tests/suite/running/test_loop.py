"""One event loop for all the async trials of a process, and `lifespan=`."""

import asyncio
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from sandbox import faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite
from tests.http.stub import Stub
from tests.suite import bank

YES = Chain(Checkpoint("answer", checks.answer_has("yes")))


def cases(ids):
    return [Case(id, None, YES) for id in ids]


def reasons(results):
    return [trial.reason for trial in results.trials]


class Pool(asyncio.Event):
    """As a driver's pool does, it keeps to the loop that first waited on it."""

    async def use(self):
        self.clear()
        asyncio.get_running_loop().call_soon(self.set)
        await self.wait()


@pytest.mark.parametrize("way", ["serial", "a timeout", "threads", "a running loop"])
def test_one_pool_serves_every_trial_catch_up_refresh_sweep_and_audit(tmp_path, way):
    pool = Pool()

    async def run(case, box):
        state = box.world.state

        async def pay(amount):
            await pool.use()
            state["balance"] -= amount

        await pool.use()
        for amount in [4, 6] if box.trial % 2 else [10]:
            await box.wrap(pay, ignore="pool")(amount)
        return "90"

    def everything():
        suite = bank.suite(run, [bank.payment(10)], cassettes=tmp_path)
        with ThreadPoolExecutor(2) if way == "threads" else nullcontext() as executor:
            options = {"executor": executor, "timeout": 60 if way == "a timeout" else None}
            for mode in "live", "record", "refresh", "extend", "replay":
                assert reasons(suite.run(2, mode=mode, **options)) == [None] * 2
            [slow, lost] = suite.sweep([faults.delay(0.001)], **options).cells
        assert (slow.outcome, "TimeoutError" in lost.trial.reason) == ("recovered", True)
        audit = suite.audit()
        assert (audit.passed, audit.tried, audit.skipped) == (True, 3, ())

    async def in_a_notebook():
        everything()

    asyncio.run(in_a_notebook()) if way == "a running loop" else everything()
    assert "loop" not in (tmp_path / "pay-10.jsonl").read_text()
    assert "sandbox-loop" not in [thread.name for thread in threading.enumerate()]


def test_a_serial_run_stays_on_the_callers_thread():
    connection = sqlite3.connect(":memory:")

    async def run(case, box):
        return connection.execute("SELECT 'yes'").fetchone()[0]

    assert reasons(Suite("s", run, cases("a")).run(2)) == [None] * 2


def test_trials_on_threads_overlap_as_tasks_of_one_loop():
    together = asyncio.Barrier(3)

    async def run(case, box):
        await asyncio.wait_for(together.wait(), 10)
        return "yes"

    with ThreadPoolExecutor(3) as pool:
        assert reasons(Suite("s", run, cases("abc")).run(2, executor=pool)) == [None] * 6


@pytest.mark.parametrize("http", [False, True])
def test_overlapping_trials_share_one_client_and_each_keeps_its_own_answers(tmp_path, http):
    openai = pytest.importorskip("openai")
    model, together = (
        Stub(lambda request: request.json["messages"][0]["content"]),
        asyncio.Barrier(3),
    )
    client = openai.AsyncOpenAI(base_url=model.url, api_key="any", max_retries=0)

    async def run(case, box):
        await asyncio.wait_for(together.wait(), 10)
        messages = [{"role": "user", "content": case.id}]
        reply = await client.chat.completions.create(model="scripted", messages=messages)
        return reply.choices[0].message.content

    def answers(mode):
        suite = Suite("s", run, cases("abc"), cassettes=tmp_path, http=http)
        return [t.error or t.reply.answer for t in suite.run(2, mode=mode, executor=pool).trials]

    with ThreadPoolExecutor(3) as pool:
        assert answers("record") == [*"aabbcc"]
        model.stop()
        assert not http or answers("replay") == [*"aabbcc"]


def test_an_apps_worker_outlives_the_trial_that_started_it():
    jobs, workers = asyncio.Queue(), []

    async def work():
        while True:
            (await jobs.get()).set_result("yes")

    async def run(case, box):
        workers[:] = workers or [asyncio.create_task(work())]
        jobs.put_nowait(answer := asyncio.get_running_loop().create_future())
        return await asyncio.wait_for(answer, 10)

    assert reasons(Suite("s", run, cases("ab")).run()) == [None] * 2


def test_a_call_that_a_trial_leaves_under_way_never_reaches_the_next():
    world, begun, go = bank.make_world(), asyncio.Event(), asyncio.Event()

    async def pay():
        begun.set()
        await go.wait()
        world.state["balance"] = 0

    async def run(case, box):
        if case.id == "a":
            run.task = asyncio.create_task(box.wrap(pay)())
            await begun.wait()
        else:
            go.set()
            await asyncio.sleep(0.01)
        return "yes" * (world.state["balance"] == 100)

    assert reasons(Suite("s", run, cases("ab"), world=world).run()) == [None] * 2


def test_an_async_agent_that_exits_has_crashed():
    async def leave():
        sys.exit(3)

    async def run(case, box):
        if case.id != "c":
            await (asyncio.create_task(leave()) if case.id == "b" else leave())
        return "yes"

    for timeout in None, 60:
        results = Suite("s", run, cases("abc")).run(timeout=timeout)
        assert [trial.outcome for trial in results.trials] == ["error", "error", "correct"]


@pytest.mark.parametrize("blocks", [False, True])
def test_an_async_trial_that_hangs_costs_no_other(monkeypatch, blocks):
    monkeypatch.setattr("sandbox.suite._running.loop._PATIENCE", 0.2 if blocks else 10)
    free, loops = threading.Event(), []

    async def run(case, box):
        loops.append(asyncio.get_running_loop())
        if case.id == "a":
            free.wait(600) if blocks else await asyncio.sleep(600)
        return "yes"

    hung, later = Suite("s", run, cases("ab")).run(timeout=1).trials
    free.set()
    assert ("(timeout=)" in hung.reason, later.reason) == (True, None)
    assert (loops[0] is loops[1], "free.wait" in hung.error) == (not blocks, blocks)


APP = """
import asyncio, os, sys, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

from sandbox.scoring import Chain, Checkpoint
from sandbox.suite import Case, Suite

def say(word):
    os.write(1, f"{os.getpid()} {id(asyncio.get_running_loop())} {word}\\n".encode())

@asynccontextmanager
async def grouped():
    async with asyncio.TaskGroup():
        say("in")
        yield
        await asyncio.to_thread(int)
    say("out")

@contextmanager
def plain():
    say("in")
    yield
    say("out")

async def run(case, box):
    say("trial")
    await asyncio.sleep(600 if "hangs" in sys.argv else 0)

cases = [Case(id, None, Chain(Checkpoint("ended", lambda run: True))) for id in "ab"]
suite = Suite("s", run, cases, lifespan=globals()[sys.argv[1]])
if "pools" in sys.argv:
    for pool in ProcessPoolExecutor(2), ThreadPoolExecutor(2):
        with pool:
            assert suite.run(executor=pool).pass_rate == 1
assert suite.run().pass_rate == 1
"""


def by_process(printed):
    said = {}
    for line in printed.splitlines():
        *where, word = line.split()
        said.setdefault(tuple(where), []).append(word)
    return list(said.values())


@pytest.mark.parametrize(("lifespan", "trials"), [(["grouped", "pools"], 6), (["plain"], 2)])
def test_a_lifespan_is_entered_once_in_each_process_and_left_at_its_end(lifespan, trials):
    command = [sys.executable, "-c", APP, *lifespan]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")
    for words in by_process(ended.stdout):
        assert words == ["in", *["trial"] * (len(words) - 2), "out"]
    assert ended.stdout.count("trial") == trials


def test_ctrl_c_leaves_the_lifespan():
    with subprocess.Popen(
        [sys.executable, "-c", APP, "grouped", "hangs"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        begun = process.stdout.readline() + process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert by_process(begun + process.communicate(timeout=60)[0]) == [["in", "trial", "out"]]


def test_a_lifespan_finds_the_world_seeded_unless_the_run_only_replays(tmp_path):
    class Server:
        up = False

        def reset(self):
            self.up = True

        def seed_hash(self):
            return "seed"

        def fingerprint(self):
            return "seed" if self.up else "down"

    def run_in(mode):
        world = Server()
        lifespan = lambda: nullcontext(seen.append(world.up))  # noqa: E731
        options = {"world": world, "cassettes": tmp_path, "lifespan": lifespan}
        assert Suite("s", lambda case, box: "yes", cases("a"), **options).run(2, mode=mode)

    seen = []
    run_in("record")
    run_in("replay")
    assert seen == [True, False]


async def undecorated():
    yield


@pytest.mark.parametrize("wrong", [undecorated, lambda app: nullcontext(), lambda: 1 / 0])
def test_a_lifespan_that_fails_stops_the_run_before_any_trial(wrong):
    ran = []
    with pytest.raises(Exception, match="Raised by lifespan=, which takes a function"):
        Suite("s", lambda case, box: ran.append(1), cases("a"), lifespan=wrong).run()
    assert ran == []
