import asyncio
import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Queue

import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, SandboxWarning
from sandbox._core import real
from sandbox.worlds import ObjectWorld
from tests.core.bank import Bank, lines, record, replay


def square(n):
    return n * n


def never(n):
    raise AssertionError("a real tool ran")


def in_threads(fn, values, threads=32):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(fn, values))


@pytest.mark.parametrize("mode", ["record", "extend"])
def test_32_threads_lose_and_duplicate_none_of_10_000_calls(cassette, mode):
    numbers = range(10_000)
    with Sandbox(cassette, mode=mode) as box:
        in_threads(box.wrap(square, writes=[]), numbers)
    assert sorted(line["args"]["n"] for line in lines(cassette)) == list(numbers)
    with Sandbox(cassette) as box:
        answers = in_threads(box.wrap({"square": never})["square"], numbers)
    assert (answers, len(box.trace), box.unused) == (list(map(square, numbers)), 10_000, [])


PARSING_AT_ONCE = """
import ast, gc, threading, time, warnings
from concurrent.futures import ThreadPoolExecutor
from sandbox import Sandbox

def square(n):
    return n * n

def parse_until(done):
    while not done.wait(0.0001):
        try:
            ast.literal_eval("1")
        except SystemError:  # the same fault of Python's, met by the app alone
            pass

done = threading.Event()
with Sandbox("calls.jsonl", mode="record") as box, ThreadPoolExecutor(9) as pool:
    tool, filters = box.wrap(square), list(warnings.filters)
    gc.callbacks.append(lambda *_: time.sleep(0.001))  # a slow finalizer lets other threads run
    pool.submit(parse_until, done)
    try:
        assert list(pool.map(tool, range(8))) == [n * n for n in range(8)]
    finally:
        done.set()
    assert warnings.filters == filters and gc.isenabled()
"""


def test_first_calls_on_many_threads_read_the_tools_source_unharmed(tmp_path, request):
    (tmp_path / "app.py").write_text("ROW = [1, 2, 3]\n" * 2000 + PARSING_AT_ONCE)
    settings = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    subprocess.run([sys.executable, "app.py"], cwd=tmp_path, env=settings, check=True, timeout=120)


def test_32_tasks_really_overlap_and_are_recorded_in_the_order_they_began(cassette):
    async def agent():
        everyone = asyncio.Barrier(32)

        async def meet(n):
            await everyone.wait()
            await asyncio.sleep((32 - n) / 10_000)
            return n

        with Sandbox(cassette, mode="record") as box:
            await asyncio.gather(*map(box.wrap(meet, writes=[]), range(32)))
        return box.trace

    assert [step.result for step in asyncio.run(agent())] == list(range(32))
    assert [line["result"] for line in lines(cassette)] == list(range(32))


def test_reads_among_concurrent_writes_are_recorded_in_their_true_states(cassette):
    record(
        cassette,
        Bank(),
        lambda bank: in_threads(lambda n: bank.balance() if n % 4 else bank.pay(1), range(400)),
        writes=["pay"],
    )
    assert Counter(line["tool"] for line in lines(cassette)) == {"pay": 100, "balance": 300}
    with Sandbox(cassette) as box:
        bank = box.wrap(Bank())
        for left in reversed(range(100)):
            bank.pay(1)
            with suppress(CassetteMiss):
                assert bank.balance() == left
        box.errors.clear()
    assert any(step.tool == "balance" and not step.error for step in box.trace)


def test_a_read_that_overlaps_a_write_misses_later_rather_than_lie(cassette, monkeypatch):
    monkeypatch.setattr(real, "PATIENCE", 0.01)
    bank, reading, paid = Bank(), threading.Event(), threading.Event()

    def balance():
        before = bank.balance()
        reading.set()
        paid.wait()
        return before

    def script(tools):
        with ThreadPoolExecutor(1) as pool:
            read = pool.submit(tools[0])
            reading.wait()
            tools[1](30)
            paid.set()
            return read.result()

    with pytest.warns(SandboxWarning, match="overlapped a write"):
        assert record(cassette, [balance, bank.pay], script, writes=["pay"]) == 100
    with pytest.raises(CassetteMiss):
        replay(cassette, Bank(), lambda b: [b.pay(30), b.balance()])


def test_a_sync_call_from_a_loop_does_not_wait_for_that_loops_own_task(cassette):
    async def slow():
        await asyncio.sleep(0.01)

    async def agent(tools):
        task = asyncio.create_task(tools[0]())
        await asyncio.sleep(0)
        tools[1](30)
        await task

    with pytest.warns(SandboxWarning, match="overlapped a write"):
        record(cassette, [slow, Bank().pay], lambda t: asyncio.run(agent(t)), writes=["pay"])
    assert [line["tool"] for line in lines(cassette)] == ["pay"]


@pytest.mark.filterwarnings("ignore:.*may have written")
def test_a_write_that_waits_on_another_write_is_an_error_and_not_a_hang(cassette, monkeypatch):
    monkeypatch.setattr(real, "PATIENCE", 0.001)

    def script(box):
        pay, orders, receipts = box.wrap(Bank().pay, writes=["pay"]), Queue(), Queue()

        def worker():
            with suppress(SandboxError):
                pay(orders.get())
            receipts.put(None)

        threading.Thread(target=worker).start()
        box.wrap({"buy": lambda: orders.put(1) or receipts.get()}, writes=["buy"])["buy"]()

    with pytest.raises(SandboxError, match="pay waited"), Sandbox(cassette, mode="record") as box:
        script(box)


@pytest.mark.parametrize("mode", ["record", "extend", "live"])
def test_a_tool_may_call_a_wrapped_read_from_a_plain_thread(cassette, mode):
    world, seen = ObjectWorld(lambda: {"balance": 100}), []
    with Sandbox(cassette, mode=mode, world=world) as box:
        balance = box.wrap({"balance": lambda: world.state["balance"]})["balance"]

        def report():
            thread = threading.Thread(target=lambda: seen.append(balance()))
            thread.start()
            thread.join()
            return seen + in_threads(lambda _: balance(), [1])

        assert box.wrap(report)() == [100, 100]
    assert [step.tool for step in box.trace] == ["report"]


def test_parallel_reads_that_count_themselves_on_their_object_record_and_replay(cassette):
    class Search:
        def __init__(self):
            self.asked = []

        async def find(self, n):
            self.asked.append(n)
            await asyncio.sleep((3 - n) / 1000)
            return n

    async def agent(search):
        return await asyncio.gather(*map(search.find, range(3)))

    for run in record, replay:
        assert run(cassette, Search(), lambda t: asyncio.run(agent(t)), writes=[]) == [0, 1, 2]


def test_many_sandboxes_in_one_process_keep_apart(tmp_path):
    def run(amount):
        path = tmp_path / f"{amount}.jsonl"
        record(path, Bank(), lambda b: [b.pay(amount), b.balance()], writes=["pay"])
        return replay(path, Bank(), lambda b: [b.pay(amount), b.balance()])[1]

    assert in_threads(run, range(32)) == [100 - amount for amount in range(32)]


EXTENDER = """
import sys
from sandbox import Sandbox

path, me = sys.argv[1], int(sys.argv[2])
sys.stdin.readline()
for turn in range(10):
    with Sandbox(path, mode="extend") as box:
        tool = box.wrap({"square": lambda n: n * n}, writes=[])["square"]
        for n in (turn, 100 * (me + 1) + turn):
            assert tool(n) == n * n
"""


def test_8_processes_extending_one_cassette_lose_and_duplicate_nothing(cassette):
    workers = [
        subprocess.Popen(
            [sys.executable, "-Werror", "-c", EXTENDER, cassette, str(me)], stdin=subprocess.PIPE
        )
        for me in range(8)
    ]
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait() for worker in workers] == [0] * 8
    expected = [100 * me + turn for me in range(9) for turn in range(10)]
    assert sorted(line["args"]["n"] for line in lines(cassette)) == expected
    assert list(cassette.parent.iterdir()) == [cassette]


@pytest.mark.parametrize("waits", [0, 1, 3])
@pytest.mark.parametrize("observed", [True, False])
def test_tasks_that_each_read_and_then_write_replay_as_they_were_recorded(
    cassette, waits, observed
):
    world = ObjectWorld(list)

    async def look(name):
        for _ in range(waits):
            await asyncio.sleep(0)
        return len(world.state)

    async def book(name):
        await look(name)
        world.state.append(name)

    async def run(mode):
        async with Sandbox(cassette, mode=mode, world=world if observed else None) as box:
            tools = box.wrap({"look": look, "book": book}, writes=["book"])

            async def task(name):
                seen = await tools["look"](name)
                await tools["book"](name)
                return seen

            return await asyncio.gather(*map(task, "abc"))

    assert asyncio.run(run("record")) == asyncio.run(run("replay")) == [0, 0, 0]
