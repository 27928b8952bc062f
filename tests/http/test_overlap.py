"""Runs with `http=True` that are open at once."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import Sandbox, SandboxError
from tests.http.clients import ask, http_file, offline, replay
from tests.http.payments import NO_CERTS


def test_sixteen_runs_on_threads_and_tasks_never_mix(sampler, tmp_path):
    httpx = pytest.importorskip("httpx")
    body = {"model": "scripted", "messages": [{"role": "user", "content": "same"}]}
    shared = ThreadPoolExecutor(3)

    def on_a_thread(number, mode, all_open):
        with offline(tmp_path / f"{number}.jsonl", mode):
            all_open.wait(30)
            said = [ask(sampler, "same"), shared.submit(ask, sampler, "same").result()]
            own = threading.Thread(target=lambda: said.append(ask(sampler, "same")))
            own.start(), own.join()
            all_open.wait(30)
        return said

    async def on_a_task(number, mode, all_open, client, waiters):
        async def post():
            reply = await client.post(f"{sampler.url}/v1/chat/completions", json=body)
            return reply.json()["choices"][0]["message"]["content"]

        wait = asyncio.get_running_loop().run_in_executor
        async with offline(tmp_path / f"{number}.jsonl", mode):
            await wait(waiters, all_open.wait, 30)
            said = [await post(), await asyncio.create_task(post())]
            said.append(await asyncio.to_thread(ask, sampler, "same"))
            await wait(waiters, all_open.wait, 30)
        return said

    async def tasks(mode, all_open):
        with ThreadPoolExecutor(8) as waiters:
            async with httpx.AsyncClient(verify=NO_CERTS) as client:
                runs = (on_a_task(n, mode, all_open, client, waiters) for n in range(8, 16))
                return await asyncio.gather(*runs)

    def everything(mode):
        all_open = threading.Barrier(16)
        with ThreadPoolExecutor(8) as pool:
            threads = [pool.submit(on_a_thread, n, mode, all_open) for n in range(8)]
            later = asyncio.run(tasks(mode, all_open))
            return [thread.result() for thread in threads] + later

    with shared:
        recorded = everything("record")
        assert len({answer for said in recorded for answer in said}) == 48
        assert everything("replay") == recorded
    assert len(sampler.requests) == 48


def test_a_request_of_no_run_is_refused_while_several_are_open(stub, tmp_path):
    asked, failures = threading.Event(), []

    def worker():
        asked.wait(30)
        try:
            ask(stub, "a")
        except SandboxError as error:
            failures.append(error)

    (thread := threading.Thread(target=worker)).start()
    with offline(tmp_path / "a.jsonl", "record") as one, offline(tmp_path / "b.jsonl") as other:
        asked.set(), thread.join()
        assert one.errors == other.errors == failures
        one.errors.clear(), other.errors.clear()
    assert "no telling whose" in str(failures[0])
    assert not stub.requests


def test_a_run_with_a_live_model_is_left_alone_beside_one_that_records(stub, cassette):
    opened = threading.Event()

    def live():
        opened.wait(30)
        with Sandbox():
            ask(stub, "live")

    (thread := threading.Thread(target=live)).start()
    with offline(cassette, "record"):
        opened.set(), thread.join()
        with Sandbox():
            ask(stub, "nested")
    assert '"live"' not in http_file(cassette).read_text()
    assert replay(cassette, stub, "nested") == [ask(stub, "after the exit")]
