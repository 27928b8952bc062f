"""Once its sandbox has exited, nothing of ours stands between an app and its own work."""

import asyncio
import builtins
import contextlib
import gc
import http.client
import os
import queue
import random
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
import weakref
from pathlib import Path
from unittest import mock

import pytest

from sandbox import Sandbox, SandboxError, faults
from sandbox._core import real
from sandbox.worlds import ObjectWorld
from tests.watch.calls import WorldAt, ado, do
from tests.worlds.postgres.server import eventually


@pytest.fixture(autouse=True)
def _short_waits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(real, "GRACE", 0.01)


def report():
    Path("report.csv").write_text("done")


@pytest.mark.parametrize("mode", ["record", "extend", "refresh", "live"])
@pytest.mark.parametrize("daemon", [False, True])
def test_a_file_that_a_thread_writes_after_the_exit_stays(cassette, mode, daemon):
    closed = threading.Event()
    thread = threading.Thread(target=lambda: (closed.wait(), report()), daemon=daemon)
    with Sandbox(cassette, mode=mode, world=WorldAt()) as box:
        box.wrap(do, ignore=["act"])(lambda: thread.start())
    closed.set()
    thread.join()
    time.sleep(0.05)
    assert (Path("report.csv").read_text(), box.errors) == ("done", [])


def test_a_file_that_comes_too_late_to_be_recorded_stops_the_run_and_stays(cassette):
    returned = threading.Event()
    thread = threading.Thread(target=lambda: (returned.wait(), report()))

    def run():
        with Sandbox(cassette, mode="record") as box:
            box.wrap(do, ignore=["act"])(lambda: thread.start())
            returned.set()
            thread.join()

    with pytest.raises(SandboxError, match='external="do"'):
        run()
    assert Path("report.csv").read_text() == "done"


@pytest.mark.parametrize("effect", ["post", "mail"])
def test_a_worker_that_a_call_started_does_its_own_jobs_after_the_exit(cassette, outside, effect):
    jobs = queue.Queue()
    worker = threading.Thread(target=lambda: getattr(outside, effect)(jobs.get()))
    with Sandbox(cassette, mode="record") as box:
        box.wrap(do, ignore=["act"])(lambda: worker.start())
    jobs.put("its own")
    worker.join()
    assert outside.happened() == ["its own"]


def test_so_does_a_task(cassette, outside):
    async def run():
        async def work():
            await asyncio.to_thread(outside.post, await jobs.get())

        async def start():
            tasks.append(asyncio.create_task(work()))

        jobs, tasks = asyncio.Queue(), []
        async with Sandbox(cassette, mode="record") as box:
            await box.wrap(ado, ignore=["act"])(start)
        jobs.put_nowait("its own")
        await tasks[0]

    asyncio.run(run())
    assert outside.happened() == ["its own"]


def test_mail_that_came_after_the_exit_is_not_sent_again_by_a_catch_up(cassette, outside):
    world, closed, threads = WorldAt(), threading.Event(), []

    def pay(start):
        world.writes += 1
        start()

    def later():
        with pytest.raises(SandboxError) if threads[1:] else contextlib.nullcontext():
            closed.wait()
            time.sleep(0.1)
            outside.mail("paid")

    def start():
        threads.append(threading.Thread(target=later))
        threads[-1].start()

    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode, world=world) as box:
            box.wrap(pay, ignore=["start"])(start)
        closed.set()
        threads[0].join()
    with pytest.raises(SandboxError, match="being run again, since it sends mail"):
        box.catch_up()
    threads[1].join()
    assert outside.happened() == ["paid"]


def open_files():
    return {os.path.realpath(link) for link in Path("/proc/self/fd").glob("*")}


def everything(*more):
    holders = [builtins, os, random, random._inst, socket, socket.socket, subprocess.Popen]
    holders += [threading.Thread, queue.Queue, queue.SimpleQueue, sqlite3, sqlite3.Cursor]
    holders += [sys.modules["importlib._bootstrap"], asyncio.BaseEventLoop, *more]
    return {(id(h), name): id(value) for h in holders for name, value in vars(h).items()}


@pytest.mark.parametrize("ending", ["cleanly", "with an error", "in a later catch-up"])
def test_no_hook_or_thread_is_left(cassette, ending):
    world, closed = WorldAt(), threading.Event()
    thread = threading.Thread(target=closed.wait)

    def write(act):
        world.writes += 1
        act()

    with Sandbox(cassette, mode="record", world=world) as box:
        box.wrap(write, ignore=["act"])(int)
    before, threads = everything(), set(threading.enumerate())
    mode, act = ("replay", int) if "catch-up" in ending else ("record", lambda: thread.start())
    with contextlib.suppress(KeyError), Sandbox(cassette, mode=mode, world=world) as box:
        box.wrap(write, ignore=["act"])(act)
        if "error" in ending:
            raise KeyError
    if "catch-up" in ending:
        box.catch_up()
    try:
        assert everything() == before
        assert not any(file.endswith("/io") for file in open_files())
        assert set(threading.enumerate()) - threads <= {thread}
    finally:
        closed.set()


@pytest.mark.parametrize("ending", ["cleanly", "with an error", "in a later catch-up"])
def test_nor_is_one_left_by_requests_that_were_recorded_or_broken(cassette, outside, ending):
    def pay(post):
        world.writes += 1
        post("paid")

    def run(mode):
        with Sandbox(cassette, mode=mode, world=world) as box:
            box.inject_http("POST *", faults.status(503), calls=[1])
            with pytest.raises(urllib.error.HTTPError) as failed:
                outside.post("broken")
            failed.value.close()
            box.wrap(pay, ignore=["post"], record_http="pay")(outside.post)
            if mode == "replay" and "error" in ending:
                raise KeyError
        return box

    def clients():
        return everything(http.client, urllib.request.AbstractHTTPHandler, time, ssl.SSLSocket)

    world = WorldAt()
    run("record")
    before, threads = clients(), set(threading.enumerate())
    with contextlib.suppress(KeyError):
        box = run("record" if ending == "cleanly" else "replay")
        assert "catch-up" not in ending or box.catch_up().writes == 1
    assert (clients(), sys.getprofile()) == (before, None)
    eventually(lambda: set(threading.enumerate()) <= threads)
    outside.post("its own")
    assert outside.happened() == ["its own", "paid", *["paid"] * (ending == "cleanly")]


def test_a_module_that_was_imported_between_calls_keeps_no_hook(cassette, monkeypatch, tmp_path):
    Path("late_app.py").write_text("from os import system, remove\nfrom random import random")
    monkeypatch.syspath_prepend(tmp_path)
    with Sandbox(cassette, mode="record", world=WorldAt()) as box:
        box.wrap(do, ignore=["act"])(int)
        import late_app
    del sys.modules["late_app"]
    assert {type(f) for f in (late_app.system, late_app.remove, late_app.random)} == {type(len)}


def test_a_hook_that_a_mock_puts_back_after_the_exit_goes_at_its_first_use(cassette):
    getcwd, system = os.getcwd, os.system
    with Sandbox(cassette, mode="record") as box:
        box.wrap(do, ignore=["act"])(getcwd)
        (theirs := mock.patch("os.system")).start()
    theirs.stop()
    assert os.system("true") == 0
    assert os.system is system


def test_the_worlds_of_earlier_runs_are_let_go(tmp_path):
    def run(number):
        world = ObjectWorld(list)
        with Sandbox(tmp_path / f"{number}.jsonl", mode="record", world=world) as box:
            box.wrap(lambda: world.state.append(number))()
        return weakref.ref(world)

    earlier = [run(number) for number in range(5)][:-1]
    gc.collect()
    assert [world() for world in earlier] == [None] * 4


@pytest.mark.parametrize("busy_with", ["requests", "workers", "imports", "data"])
def test_a_busy_thread_neither_crashes_nor_stops_a_run(busy_with):
    program = Path(__file__).with_name("crowded.py")
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", program, busy_with],
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert (done.stderr, done.returncode) == ("", 0)
    assert len([*Path().glob("*.jsonl")]) == 6
