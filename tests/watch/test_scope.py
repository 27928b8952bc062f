"""Which threads and tasks count as a call's, and how its hooks live beside other patches."""

import asyncio
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest import mock
from uuid import uuid4

import pytest

from sandbox import Sandbox
from tests.watch.calls import WorldAt, ado, blocked, do, reached, reaches


@pytest.fixture(autouse=True)
def _ledgers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ours", "theirs":
        Path(name).touch()


def write(name="ours"):
    with Path(name).open("a") as file:
        file.write("x")


WROTE = ["file ours"]


def in_thread(fn):
    thread = threading.Thread(target=fn)
    thread.start()
    thread.join()


def test_a_call_covers_a_thread_and_the_threads_that_it_starts(cassette):
    with Sandbox(cassette, mode="record") as box:
        box.wrap(do, ignore=["act"])(lambda: in_thread(lambda: in_thread(write)))
        write("theirs")
        in_thread(lambda: write("theirs"))
    assert reaches(cassette) == {None: WROTE}
    assert Path("theirs").read_text() == "xx"


def test_a_call_covers_a_subclass_of_thread():
    timer = threading.Timer(0, write)
    assert reached(lambda: (timer.start(), timer.join())) == WROTE


def test_a_call_covers_its_jobs_in_a_pool_and_does_not_stick_to_the_worker(cassette):
    labels = ["starts the worker", "finds it there"]
    with ThreadPoolExecutor(1) as pool, Sandbox(cassette, mode="record") as box:
        for label in labels:
            box.wrap(do, ignore=["act"])(lambda: pool.submit(write).result(), label)
            pool.submit(write, "theirs").result()
    assert reaches(cassette) == dict.fromkeys(labels, WROTE)


def test_the_older_thread_pool_is_followed_too(cassette):
    jobs = {
        "apply": lambda: pools[0].apply(write),
        "apply_async": lambda: pools[0].apply_async(func=write).get(),
        "map": lambda: pools[0].map(write, ["ours"]),
        "imap": lambda: list(pools[0].imap(write, ["ours"])),
        "imap_unordered": lambda: list(pools[0].imap_unordered(write, ["ours"])),
    }
    pools = []
    with Sandbox(cassette, mode="record") as box:
        call = box.wrap(do, ignore=["act"])
        call(lambda: pools.append(ThreadPool(1)), "start")
        with pools[0]:
            for label, job in jobs.items():
                call(job, label)
            pools[0].apply(write, ["theirs"])
    assert reaches(cassette) == {"start": []} | dict.fromkeys(jobs, WROTE)


def test_tasks_that_overlap_each_keep_their_own_call(cassette):
    async def run():
        async def act(name):
            await begun.wait()
            await asyncio.get_running_loop().run_in_executor(None, write, name)

        begun = asyncio.Barrier(2)
        async with Sandbox(cassette, mode="record") as box:
            call = box.wrap(ado, ignore=["act"], writes=[])
            calls = (call(partial(act, name), name) for name in ("ours", "theirs"))
            await asyncio.wait_for(asyncio.gather(*calls), 30)

    asyncio.run(run())
    assert reaches(cassette) == {"ours": WROTE, "theirs": ["file theirs"]}


def test_a_log_handler_is_hidden_from_the_watch_and_its_ids_are_still_pinned():
    class Audit(logging.Handler):
        def emit(self, record):
            in_thread(lambda: (write(), drawn.append(uuid4())))

    drawn, logger = [], logging.Logger("shop")
    logger.addHandler(Audit())
    for _ in range(2):
        assert reached(lambda: logger.error("declined"), WorldAt()) == []
    assert drawn[0] == drawn[1]


def test_hooks_stay_until_the_last_sandbox_ends(cassette):
    remove = os.remove
    with Sandbox(cassette, mode="record") as box:
        call = box.wrap(do, ignore=["act"])
        call(write, "before")
        assert reached(write) == WROTE
        call(write, "after")
    assert reaches(cassette) == {"before": WROTE, "after": WROTE}
    assert os.remove is remove


def test_a_hooked_function_that_a_class_keeps_does_not_become_a_method():
    keepers = []
    reached(lambda: keepers.append(type("Keeper", (), {"remove": os.remove})()))
    keepers[0].remove("ours")
    assert not Path("ours").exists()


def test_a_mock_is_left_alone():
    seen = []
    with mock.patch("os.system") as system:
        assert reached(lambda: (seen.append(os.system), os.system("touch ran"))) == []
    assert seen[0] is system


def test_a_patch_that_outlasts_the_sandbox_is_kept_and_nothing_is_hooked_twice():
    def run():
        os.system("true")

    system, theirs = os.system, mock.patch("os.system", str)
    reached(theirs.start)
    try:
        assert os.system is str
        assert reached(run) == ["process true"]
    finally:
        theirs.stop()
    assert blocked(run) == "runs true"
    assert os.system is system


def test_a_patch_that_ends_inside_a_call_is_not_brought_back():
    system, theirs = os.system, mock.patch("os.system", str)
    theirs.start()
    reached(theirs.stop)
    assert os.system is system


FIRST_IMPORT = """
import sys
from sandbox import Sandbox

def note():
    import sqlite3
    sqlite3.connect("ours").execute("create table notes (text)")

with Sandbox(sys.argv[1], mode="record") as box:
    assert "sqlite3" not in sys.modules
    box.wrap(lambda label: note())("note")
assert type(sys.modules["sqlite3"].connect) is type(len)
assert type(sys.modules["sqlite3"].Cursor.execute) is type(str.join)
"""


def test_a_module_that_is_first_imported_inside_a_call_is_hooked(cassette):
    subprocess.run([sys.executable, "-c", FIRST_IMPORT, cassette], check=True, timeout=60)
    assert reaches(cassette) == {"note": WROTE}
