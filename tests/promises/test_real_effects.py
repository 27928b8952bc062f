"""An effect outside the world happens once, though nobody declared it."""

import asyncio
import contextlib
import errno
import json
import logging
import multiprocessing
import queue
import sys
import tempfile
import threading
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import sandbox
from sandbox import CassetteMiss, Sandbox, SandboxError, WorldDiverged
from sandbox._core import real
from sandbox.worlds import DirectoryWorld, ObjectWorld
from tests.promises.outside import Outside, Web, serving


def tools_of(bank, also=lambda text: None):
    def pay(amount):
        bank.state["funds"] -= amount
        also(f"paid {amount}")
        return "paid"

    def funds():
        return bank.state["funds"]

    def notify(text):
        also(text)
        return "sent"

    return {"pay": pay, "funds": funds, "notify": notify}


@pytest.fixture
def run(cassette, bank):
    def run(tools, *calls, mode="extend", world=bank, **options):
        # These tests swap one helper for another, to stand for cassettes that show no effect.
        with Sandbox(cassette, mode=mode, world=world, check_code=False) as box:
            wrapped = box.wrap(tools, **options)
            return [wrapped[name](*args) for name, *args in calls][-1]

    return run


@pytest.mark.parametrize("way", Outside.WAYS)
def test_a_write_that_also_reaches_outside_is_never_run_again(run, cassette, bank, outside, way):
    tools = tools_of(bank, getattr(outside, way))
    run(tools, ("pay", 30))
    for amount in (1, 2, 3):
        with pytest.raises(CassetteMiss, match='repeatable="pay"'):
            run(tools, ("pay", 30), ("pay", amount))
    assert len(sandbox.verify(cassette, tools, bank).skipped) == 1
    run(tools, ("pay", 30), mode="refresh")
    assert run(tools, ("pay", 30), mode="replay") == "paid"
    assert outside.happened() == ["paid 30"]


@pytest.mark.parametrize("way", Outside.WAYS)
def test_an_effect_that_the_cassette_does_not_show_is_blocked_in_a_catch_up(
    run, bank, outside, way
):
    def swallowing(text):
        with contextlib.suppress(Exception):
            getattr(outside, way)(text)

    run(tools_of(bank), ("pay", 30), ignore="also")
    with pytest.raises(WorldDiverged, match='repeatable="pay"'):
        run(tools_of(bank, swallowing), ("pay", 30), ("funds",), ignore="also")
    assert outside.happened() == []


def test_repeatable_lets_extend_go_past_a_harmless_reach(run, bank, outside):
    tools = tools_of(bank, outside.post)
    run(tools, ("pay", 30), repeatable="pay")
    assert run(tools, ("pay", 30), ("funds",), repeatable="pay") == 70


@pytest.mark.parametrize("way", [way for way in Outside.WAYS if way != "mail"])
def test_a_count_from_before_a_post_is_not_served_after_it(run, bank, outside, way):
    tools = tools_of(bank, getattr(outside, way)) | {"count": outside.count}
    assert run(tools, ("count",)) == 0
    run(tools, ("notify", "hello"))
    outside.clear()
    for mode in ("replay", "extend"):
        with pytest.raises(CassetteMiss):
            run(tools, ("notify", "hello"), ("count",), mode=mode)


def test_extend_goes_past_a_replayed_post_with_calls_that_stay_inside(run, bank, outside):
    tools = tools_of(bank) | {"notify": tools_of(bank, outside.post)["notify"]}
    run(tools, ("notify", "hello"))
    assert run(tools, ("notify", "hello"), ("pay", 30), ("funds",)) == 70
    assert outside.happened() == ["hello"]


def test_a_post_that_writes_leaves_out_is_a_read(run, cassette, bank, outside):
    tools = tools_of(bank) | {"notify": tools_of(bank, outside.post)["notify"]}
    run(tools, ("notify", "search"), writes="pay")
    assert run(tools, ("notify", "search"), ("notify", "more"), writes="pay") == "sent"
    assert sandbox.verify(cassette, tools, bank, writes="pay").checked == 2


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue, multiprocessing.JoinableQueue])
def test_mail_that_a_call_queues_for_the_apps_worker_is_sent_once(run, bank, outside, kind):
    outbox = kind()
    tools = tools_of(bank, lambda text: outbox.put(text))
    worker = threading.Thread(target=lambda: list(map(outside.mail, iter(outbox.get, None))))
    worker.start()
    try:
        run(tools, ("pay", 30))
        with pytest.raises(CassetteMiss, match=r'puts work on a \w*Queue.*repeatable="pay"'):
            run(tools, ("pay", 30), ("funds",))
    finally:
        outbox.put(None)
        worker.join()
    assert outside.happened() == ["paid 30"]


def test_work_for_an_async_worker_is_queued_once(run, bank):
    outbox = asyncio.Queue()
    tools = tools_of(bank, lambda text: outbox.put_nowait(text))
    run(tools, ("pay", 30))
    with pytest.raises(CassetteMiss, match="puts work on a Queue"):
        run(tools, ("pay", 30), ("funds",))
    assert outbox.qsize() == 1


@pytest.mark.parametrize("kind", [queue.LifoQueue, queue.SimpleQueue, asyncio.Queue])
def test_a_pool_and_a_calls_own_queue_are_inside(run, bank, kind):
    pool = kind()
    pool.put_nowait("a connection")

    def harmless(text):
        pool.put_nowait(pool.get_nowait())
        kind().put_nowait(text)

    run(tools_of(bank, harmless), ("pay", 30))
    assert run(tools_of(bank, harmless), ("pay", 30), ("funds",)) == 70


def test_mail_that_a_call_leaves_to_a_thread_makes_it_external(run, bank, outside, monkeypatch):
    monkeypatch.setattr(real, "GRACE", 60)
    threads = []

    def later(text):
        threads.append(threading.Timer(0.05, outside.mail, [text]))
        threads[-1].start()

    run(tools_of(bank, later), ("pay", 30))
    with pytest.raises(CassetteMiss, match="sends mail"):
        run(tools_of(bank, later), ("pay", 30), ("funds",))
    threads.pop().join()
    assert (threads, outside.happened()) == ([], ["paid 30"])


def test_a_post_that_an_async_call_leaves_to_a_task_makes_it_external(
    cassette, bank, outside, monkeypatch
):
    monkeypatch.setattr(real, "GRACE", 60)
    tasks = []

    async def pay(amount):
        bank.state["funds"] -= amount
        tasks.append(asyncio.create_task(asyncio.to_thread(outside.post, "paid")))

    async def run(*amounts):
        async with Sandbox(cassette, mode="extend", world=bank) as box:
            for amount in amounts:
                await box.wrap(pay)(amount)
            await asyncio.gather(*tasks)

    asyncio.run(run(30))
    with pytest.raises(CassetteMiss, match="sends a request"):
        asyncio.run(run(30, 5))
    assert outside.happened() == ["paid"]


@pytest.mark.filterwarnings("ignore::sandbox.SandboxWarning")
def test_an_effect_that_comes_too_late_to_be_recorded_stops_the_run(
    cassette, bank, outside, monkeypatch
):
    monkeypatch.setattr(real, "GRACE", 0.01)

    def record(**options):
        returned = threading.Event()
        with ThreadPoolExecutor(1) as pool, Sandbox(cassette, mode="record", world=bank) as box:
            tools = tools_of(bank, lambda text: pool.submit(send, returned, text))
            box.wrap(tools, **options)["pay"](30)
            returned.set()
            pool.shutdown()

    def send(returned, text):
        returned.wait()
        outside.mail(text)

    with pytest.raises(SandboxError, match='external="pay"'):
        record()
    record(external="pay")
    assert outside.happened() == ["paid 30"]


def test_a_full_disk_under_a_world_is_not_recorded_as_an_answer(cassette):
    def save():
        try:
            raise OSError(errno.ENOSPC, "No space left on device")
        except OSError as error:
            raise RuntimeError("could not save") from error

    with (
        contextlib.closing(DirectoryWorld({})) as world,
        pytest.raises(SandboxError, match="disk is full"),
        Sandbox(cassette, mode="record", world=world) as box,
    ):
        box.wrap(save)()
    assert not cassette.exists() or "could not save" not in cassette.read_text()


class Shop:
    def __init__(self, bank, outbox):
        self.bank, self.send = bank, outbox.append

    def order(self, amount):
        self.bank.state["funds"] -= amount
        if amount > 10:
            self.email("thanks")
        return "ordered"

    def order_with_retries(self, amount):
        self.bank.state["funds"] -= amount
        for _ in range(3):
            with contextlib.suppress(Exception):
                return self.email("thanks")
        return None

    def order_in_a_thread(self, amount):
        self.bank.state["funds"] -= amount
        return asyncio.run(asyncio.to_thread(self.email, "thanks"))

    def email(self, text):
        self.send(text)


@pytest.mark.parametrize("order", ["order", "order_with_retries", "order_in_a_thread"])
@pytest.mark.parametrize("declared", ["from the start", "later"])
def test_a_method_that_calls_an_external_one_is_not_run_again(cassette, bank, order, declared):
    outbox = []
    with Sandbox(cassette, mode="extend", world=bank) as box:
        shop = box.wrap(Shop(bank, outbox), external="email" if declared != "later" else ())
        getattr(shop, order)(30)
    with (  # noqa: PT012
        pytest.raises(SandboxError, match="external"),
        Sandbox(cassette, mode="extend", world=bank) as box,
    ):
        shop = box.wrap(Shop(bank, outbox), external="email")
        getattr(shop, order)(30)
        shop.order(1)
    assert outbox == ["thanks"]
    assert sys.getprofile() is None


def test_a_method_that_could_call_an_external_one_and_does_not_is_caught_up(cassette, bank):
    for amounts in ([1], [1, 2]):
        with Sandbox(cassette, mode="extend", world=bank) as box:
            shop = box.wrap(Shop(bank, []), external="email")
            assert all(map(shop.order, amounts))
    assert bank.state == {"funds": 97}


def test_a_function_that_calls_a_declared_write_is_a_write(run):
    funds = [100]

    def pay(amount):
        funds[0] -= amount

    def checkout():
        pay(30)

    tools = {"pay": pay, "checkout": checkout, "funds": lambda: funds[0]}
    options = {"world": None, "writes": "pay"}
    assert run(tools, ("funds",), ("checkout",), ("funds",), mode="record", **options) == 70
    assert run(tools, ("checkout",), ("funds",), mode="replay", **options) == 70


def test_a_tool_deep_inside_a_wrapped_client_is_served(cassette, outside):
    class Refunds:
        def create(self, amount):
            outside.post(f"refund {amount}")
            return "refunded"

    class Client:
        refunds = Refunds()

        def ping(self):
            return "pong"

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode) as box:
            assert box.wrap(Client()).refunds.create(30) == "refunded"
    assert outside.happened() == ["refund 30"]


def test_an_external_tool_cannot_also_pass_through(cassette, outside):
    with (
        pytest.raises(SandboxError, match="passthrough"),
        Sandbox(cassette, mode="record") as box,
    ):
        box.wrap({"send_email": outside.mail}, external="send_email", passthrough="send_*")


def test_where_replay_is_asked_for_a_sandbox_with_no_cassette_runs_no_external_tool(
    monkeypatch, outside
):
    monkeypatch.setenv("TOOL_SANDBOX_MODE", "replay")
    with pytest.raises(SandboxError, match="send_email"), Sandbox() as box:
        box.wrap({"send_email": outside.mail}, external="send_email")["send_email"]("hello")
    assert outside.happened() == []


def test_a_world_of_the_users_own_is_trusted_with_its_files_but_not_with_mail(
    run, outside, tmp_path
):
    path = tmp_path / "funds.json"

    class Funds:
        def reset(self):
            path.write_text("100")

        def fingerprint(self):
            return path.read_text()

    def pay(amount):
        path.write_text(json.dumps(left := json.loads(path.read_text()) - amount))
        if amount > 50:
            outside.mail("a large payment")
        return left

    world, calls = Funds(), [("pay", 1), ("pay", 60), ("pay", 2)]
    run({"pay": pay}, *calls[:1], world=world)
    assert run({"pay": pay}, *calls[:2], world=world) == 39
    with pytest.raises(CassetteMiss, match="sends mail"):
        run({"pay": pay}, *calls, world=world)


@pytest.fixture
def harmless(request, tmp_path, monkeypatch):
    """Something that a write does besides, and a server that must hear of it, if any should."""
    with serving(Web) as web, contextlib.ExitStack() as stack:
        yield SimpleNamespace(act=request.param(web, stack, tmp_path, monkeypatch), web=web)


def logs(web, stack, folder, monkeypatch):
    logger = logging.Logger("shop")
    logger.addHandler(logging.FileHandler(folder / "shop.log", delay=True))
    stack.callback(logger.handlers[0].close)
    return logger.warning


def reports_to_sentry(web, stack, folder, monkeypatch):
    sentry_sdk = pytest.importorskip("sentry_sdk")
    dsn = web.url.replace("//", "//public@") + "/1"
    client = sentry_sdk.Client(dsn, default_integrations=False, server_name="shop")
    stack.callback(client.close)
    stack.callback(lambda: web.got or pytest.fail("no report arrived"))
    return lambda text: (client.capture_event({"message": text}), client.flush(30))


def exports_a_span(web, stack, folder, monkeypatch):
    pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider, export

    provider = TracerProvider()
    provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter(web.url)))
    stack.callback(provider.shutdown)
    stack.callback(lambda: web.got or pytest.fail("no span arrived"))
    return lambda text: provider.get_tracer("shop").start_span(text).end()


def imports_a_module(web, stack, folder, monkeypatch):
    (folder / "late.py").write_text("import uuid\nINSTANCE = uuid.uuid4()")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    return lambda text: (__import__("late"), sys.modules.pop("late"))


def uses_a_scratch_file(web, stack, folder, monkeypatch):
    def act(text):
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, f"{uuid.uuid4()}.txt").write_text(text)

    return act


def asks_for_the_weather(web, stack, folder, monkeypatch):
    return lambda text: urllib.request.urlopen(f"{web.url}?request={uuid.uuid4()}").close()


@pytest.mark.parametrize(
    "harmless",
    [
        logs,
        reports_to_sentry,
        exports_a_span,
        imports_a_module,
        uses_a_scratch_file,
        asks_for_the_weather,
    ],
    indirect=True,
)
def test_a_write_that_does_something_harmless_is_still_caught_up(run, cassette, bank, harmless):
    tools = tools_of(bank, harmless.act)
    assert run(tools, ("funds",), ("pay", 30)) == "paid"
    assert run(tools, ("pay", 30), ("pay", 5), ("funds",)) == 65
    run(tools, ("notify", "only a read"))
    assert run(tools, ("notify", "only a read"), ("funds",), mode="replay") == 100
    drift = sandbox.verify(cassette, tools, bank)
    assert drift.passed
    assert not drift.skipped


@pytest.mark.filterwarnings("ignore::sandbox.SandboxWarning")
def test_a_pinned_id_is_stopped_on_its_way_out_and_external_gives_fresh_ones(cassette, outside):
    def charge():
        outside.post(f"key-{uuid.uuid4().hex[:12]}")

    def record(**options):
        with Sandbox(cassette, mode="record", world=ObjectWorld(dict)) as box:
            box.wrap(charge, **options)()

    with pytest.raises(SandboxError, match='external="charge"'):
        record()
    assert outside.happened() == []
    record(external="charge")
    record(external="charge")
    assert len(set(outside.happened())) == 2


def test_a_thread_that_sentry_has_wrapped_runs_and_is_watched(run, bank, outside, monkeypatch):
    threads = pytest.importorskip("sentry_sdk.integrations.threading")
    for owner, name in [(threading.Thread, "start"), (ThreadPoolExecutor, "submit")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to be put back afterwards
    threads.ThreadingIntegration.setup_once()
    client = SimpleNamespace(get_integration=lambda kind: kind())
    monkeypatch.setattr("sentry_sdk.get_client", lambda: client)

    def in_a_thread(text):
        (thread := threading.Thread(target=outside.post, args=[text])).start()
        thread.join()

    run(tools_of(bank, in_a_thread), ("pay", 30))
    with pytest.raises(CassetteMiss, match="sends a request"):
        run(tools_of(bank, in_a_thread), ("pay", 30), ("funds",))
    assert outside.happened() == ["paid 30"]


def test_a_frameworks_tool_that_invokes_an_external_one_is_not_run_again(cassette, bank):
    tool, outbox = pytest.importorskip("langchain_core.tools").tool, []

    @tool
    def email(text: str):
        """Send mail."""
        outbox.append(text)

    @tool
    def order(amount: int):
        """Place an order."""
        bank.state["funds"] -= amount
        email.invoke({"text": "thanks"})

    def run(*amounts):
        with Sandbox(cassette, mode="extend", world=bank) as box:
            wrapped, _ = box.wrap([order, email], external="email")
            for amount in amounts:
                asyncio.run(wrapped.ainvoke({"amount": amount}))

    run(30)
    with pytest.raises(CassetteMiss, match="external"):
        run(30, 5)
    assert outbox == ["thanks"]


@pytest.mark.parametrize("with_world", [True, False])
@pytest.mark.parametrize("fee", [2, 3])
def test_a_stale_write_that_extend_asks_again_leads_to_no_second_effect(
    cassette, bank, outside, fee, with_world
):
    def run(mode, fees):
        def open_account():
            bank.state["funds"] -= min(fees)

        def notify():
            outside.post("opened")

        world = bank if with_world else None
        with Sandbox(cassette, mode=mode, world=world) as box:
            return [tool() for tool in box.wrap([open_account, notify], writes="*")]

    run("record", [2])
    ends_alike = fee == 2 and with_world
    with contextlib.nullcontext() if ends_alike else pytest.raises(CassetteMiss, match="refresh"):
        run("extend", [fee, 9])
    assert outside.happened() == ["opened"]
