"""No effect happens twice, whichever client makes it and whatever runs the call again."""

import asyncio
import collections
import contextlib
import csv
import ctypes
import heapq
import importlib
import io
import itertools
import logging.handlers
import multiprocessing
import os
import queue
import sched
import shutil
import signal
import socket
import socketserver
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import sandbox
from sandbox import Sandbox, SandboxError, faults
from sandbox._core import real
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite
from sandbox.worlds import PostgresWorld
from tests import servers
from tests.promises.outside import Web, self_signed, serving
from tests.watch.calls import OwnWorld, WorldAt, ado, blocked, lines, reached, reaches
from tests.worlds.postgres.server import eventually

pytestmark = pytest.mark.filterwarnings("ignore::sandbox.SandboxWarning")
need = pytest.importorskip
WAYS = {}


def way(make):
    """It yields a function that has the effect, one that counts it, and perhaps its own world."""
    WAYS[make.__name__] = contextlib.contextmanager(make)


class Here:
    """What the ways may use. An async client lives on uvloop, which a sync tool runs."""

    def __init__(self, request, stack):
        self.fixture, self.enter, self.stack = request.getfixturevalue, stack.enter_context, stack
        self.folder = self.fixture("tmp_path")
        self.web = self.enter(serving(Web))
        self.posts = lambda: len(self.web.got)
        self.ledger = self.folder / "ledger.txt"
        self.ledger.touch()
        self.lines = lambda: len(self.ledger.read_text().splitlines())

    def uvloop(self):
        runner = self.enter(asyncio.Runner(loop_factory=need("uvloop").new_event_loop))
        return runner.get_loop().run_until_complete

    def postgres(self):
        """Another database, whose `charge` adds a row."""
        seed = "create table paid (n int); create function charge(n int) returns int as "
        seed += "'insert into paid values (n) returning n' language sql"
        (file := self.folder / "seed.sql").write_text(seed)
        other = self.enter(PostgresWorld(file, self.fixture("postgres_url")))
        other.reset()
        return other, lambda: other.connection.execute("select count(*) from paid").fetchone()[0]


@way
def httpx_on_uvloop(here):
    run, client = here.uvloop(), need("httpx").AsyncClient(trust_env=False)
    run(client.get(here.web.url))
    yield lambda: run(client.post(here.web.url, content="paid")), here.posts
    run(client.aclose())


@way
def aiohttp_over_tls_on_uvloop(here):
    async def opened():
        return need("aiohttp").ClientSession()

    async def ask(method):
        async with client.request(method, web.url, ssl=tls) as reply:
            await reply.read()

    need("cryptography")
    certificate = self_signed(here.folder / "tls.pem")
    run, tls = here.uvloop(), ssl.create_default_context(cafile=certificate)
    web, client = here.enter(serving(Web, certificate)), run(opened())
    run(ask("GET"))
    yield lambda: run(ask("POST")), lambda: len(web.got)
    run(client.close())


@way
def asyncpg_on_uvloop(here):
    run, (other, count) = here.uvloop(), here.postgres()
    connection = run(need("asyncpg").connect(other.url))
    yield lambda: run(connection.execute("insert into paid values (1)")), count
    run(connection.close())


@way
def asyncpg_on_the_worlds_server(here):
    run, (other, count) = here.uvloop(), here.postgres()
    connection = run(need("asyncpg").connect(other.url))
    statement = run(connection.prepare("insert into paid values ($1)"))
    world = WorldAt(*((*place[:2], "ours") for place in other.places() if type(place) is tuple))
    yield lambda: run(statement.fetch(1)), count, world
    run(connection.close())


@way
def an_sql_function(here):
    other, count = here.postgres()
    connection = here.enter(need("psycopg").connect(other.url, autocommit=True))
    yield lambda: connection.execute("SELECT charge(30)"), count


@way
def pymongo_with_compression(here):
    uri = here.fixture("mongo_uri")
    client = here.enter(need("pymongo").MongoClient(uri, compressors="zlib"))
    client.drop_database("others")
    paid = client.others.paid
    world = WorldAt((*client.address, "ours"))
    yield lambda: paid.insert_one({"_id": os.urandom(8)}), lambda: paid.count_documents({}), world


@way
def pyopenssl(here):
    def post():
        connection.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n")
        reply = b""
        while not reply.partition(b"\r\n\r\n")[2]:
            reply += connection.recv(4096)

    tls = need("OpenSSL.SSL")
    web = here.enter(serving(Web, self_signed(here.folder / "tls.pem")))
    plain = here.enter(socket.create_connection(web.server_address))
    connection = tls.Connection(tls.Context(tls.TLS_CLIENT_METHOD), plain)
    connection.set_connect_state()
    yield post, lambda: len(web.got)


@way
def primp(here):
    client = need("primp").Client()
    yield lambda: client.post(here.web.url, content=b"paid"), here.posts


@way
def curl_cffi(here):
    post = need("curl_cffi").post
    yield lambda: post(here.web.url, data="paid"), here.posts


@way
def grpc(here):
    grpc, got = need("grpc"), []
    pay = grpc.unary_unary_rpc_method_handler(lambda request, _: got.append(request) or b"")
    handler = grpc.method_handlers_generic_handler("bank", {"pay": pay})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/bank/pay")
        yield lambda: call(b"paid"), lambda: len(got)
    server.stop(0).wait()


@way
def duckdb(here):
    db = here.enter(need("duckdb").connect())
    db.execute("create table paid (n int)")
    count = "select count(*) from paid"
    yield lambda: db.execute("insert into paid values (1)"), lambda: db.sql(count).fetchall()[0][0]


@way
def duckdb_by_a_name_that_was_imported(here):
    (here.folder / "paying.py").write_text("from duckdb import execute")
    here.fixture("monkeypatch").syspath_prepend(here.folder)
    db, paying = here.enter(need("duckdb").connect()), importlib.import_module("paying")
    db.execute("create table paid (n int)")
    yield (
        lambda: paying.execute("insert into paid values (1)", connection=db),
        lambda: len(db.sql("from paid").fetchall()),
    )
    del sys.modules["paying"]


@way
def mysqlclient(here):
    cursor = here.enter(need("MySQLdb").connect(**here.fixture("mysql"), autocommit=True)).cursor()
    cursor.execute("create or replace table paid (n int)")
    yield (
        lambda: cursor.execute("insert into paid values (1)"),
        lambda: cursor.execute("select n from paid"),
    )


@way
def an_mcp_client(here):
    mcp, portal = need("mcp"), here.enter(need("anyio.from_thread").start_blocking_portal())
    script = Path(__file__).parents[1] / "adapters/mcp_echo.py"
    command = f"tee -a {here.ledger} | {sys.executable} {script}"
    server = mcp.StdioServerParameters(command="sh", args=["-c", command])
    client = here.enter(portal.wrap_async_context_manager(mcp.Client(server)))

    def pay():
        asyncio.run_coroutine_threadsafe(client.call_tool("echo", {}), loop).result()

    loop = portal.call(asyncio.get_running_loop)
    yield pay, lambda: here.ledger.read_text().count("tools/call")


@way
def a_pipe_to_a_process(here):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    tee = here.enter(subprocess.Popen(["tee", here.ledger], text=True, bufsize=1, **pipes))

    def count():
        tee.stdin.write("-")
        tee.stdin.close()
        tee.wait()
        return here.ledger.read_text().count("paid")

    yield lambda: (tee.stdin.write("paid\n"), tee.stdout.readline()), count


@way
def a_raw_file(here):
    def pay():
        with io.FileIO(here.ledger, "a") as file:
            file.write(b"paid\n")

    yield pay, here.lines


@way
def an_unbuffered_file_from_before(here):
    file = here.enter(here.ledger.open("ab", buffering=0))
    yield lambda: file.write(b"paid\n"), here.lines


@way
def a_descriptor_from_before(here):
    descriptor = here.enter(here.ledger.open("ab")).fileno()
    yield lambda: os.write(descriptor, b"paid\n"), here.lines


@way
def a_file_written_by_native_code(here):
    def pay():
        csv.write_csv(table, f"{here.folder}/{os.urandom(8).hex()}.csv")

    if sys.platform != "linux":
        pytest.skip("only Linux counts what a thread writes")
    csv, table = need("pyarrow.csv"), need("pyarrow").table({"paid": range(100)})
    yield pay, lambda: len(list(here.folder.glob("*.csv")))


@way
def a_put_that_was_bound_earlier(here):
    outbox = queue.Queue()
    put = outbox.put
    yield lambda: put("paid"), outbox.qsize


@way
def a_script_in_the_worlds_folder(here):
    script = f"import urllib.request as r; r.urlopen('{here.web.url}', b'paid')"
    command = [sys.executable, "-S", "-c", script]
    yield (
        lambda: subprocess.run(command, cwd=here.folder, capture_output=True),
        here.posts,
        WorldAt(here.folder),
    )


@way
def a_log_handler(here):
    logger = logging.Logger("shop")
    logger.addHandler(logging.handlers.HTTPHandler(here.web.url[7:], "/", "POST"))
    yield lambda: logger.error("paid"), here.posts


@way
def a_log_handler_behind_a_queue(here):
    logger, records = logging.Logger("shop"), queue.Queue()
    logger.addHandler(logging.handlers.QueueHandler(records))
    yield lambda: logger.error("paid"), records.qsize


@way
def a_file_under_a_world_of_the_users_own(here):
    def pay():
        with here.ledger.open("a") as file:
            file.write("paid\n")

    yield pay, here.lines, OwnWorld()


@way
def a_mock_that_passes_calls_on(here):
    system = here.enter(mock.patch("os.system", wraps=os.system))
    yield lambda: os.system(f"echo paid >>{here.ledger}"), lambda: system.called and here.lines()


class Mailer:
    """Its worker is fed through plain containers, in each way that `FEEDS` has."""

    def __init__(self):
        self.line, self.batch, self.heap, self.by_id = collections.deque(), [], [], {}
        self.sent, self.seen, self.done = [], [], threading.Event()

    def work(self):
        while not self.done.wait(0.002):
            self.flush()

    async def awork(self):
        while not self.done.is_set():
            await asyncio.sleep(0.002)
            self.flush()

    def flush(self):
        for _ in range(len(self.line)):
            self.sent.append(self.line.popleft())
        if self.batch:
            batch, self.batch = self.batch, []
            self.sent.extend(batch)

    def count(self):
        return sum(map(len, (self.line, self.batch, self.sent)))


def mailer(here):
    (worker := threading.Thread(target=(made := Mailer()).work)).start()
    here.stack.callback(lambda: (made.done.set(), worker.join()))
    return made


@way
def a_workers_deque(here):
    post = mailer(here)
    yield lambda: post.line.append("paid"), post.count


@way
def a_list_that_a_worker_swaps(here):
    post = mailer(here)
    post.batch.append("its own")
    eventually(lambda: post.sent)
    yield lambda: post.batch.extend(["paid"]), lambda: post.count() - 1


@way
def a_csv_writer_from_before(here):
    writer = csv.writer(file := here.enter(here.ledger.open("a")))
    yield lambda: writer.writerow(["paid"]), lambda: file.flush() or here.lines()


@way
def a_temporary_file_from_before(here):
    (file := here.enter(tempfile.NamedTemporaryFile())).write(b"")  # noqa: SIM115
    yield lambda: file.write(b"p"), file.tell


@way
def a_process_pool_from_before(here):
    pool = here.enter(ProcessPoolExecutor(1, multiprocessing.get_context("fork")))
    pool.submit(int).result()
    yield lambda: pool.submit(os.system, f"echo paid >>{here.ledger}").result(), here.lines


@way
def a_scheduler(here):
    scheduler = sched.scheduler()
    yield lambda: scheduler.enter(60, 1, print), lambda: len(scheduler.queue)


@way
def a_timer(here):
    def remind():
        timers.append(threading.Timer(60, print))
        timers[-1].start()

    timers = []
    yield remind, lambda: sum(timer.is_alive() for timer in timers)
    for timer in timers:
        timer.cancel()


@way
def polars_under_a_world_with_a_folder(here):
    frame = need("polars").DataFrame({"paid": [1]}).lazy()
    yield (
        lambda: frame.sink_parquet(here.folder / f"{os.urandom(8).hex()}.parquet"),
        lambda: len(list(here.folder.glob("*.parquet"))),
        WorldAt(here.folder / "world"),
    )


@way
def a_library_that_ctypes_loaded(here):
    source = '#include <sys/socket.h>\nint pay(int to) { return send(to, "p", 1, 0); }'
    command = ["cc", "-shared", "-xc", "-o", here.folder / "libpay.so", "-"]
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    subprocess.run(command, input=source, text=True, check=True)
    pay = ctypes.CDLL(here.folder / "libpay.so").pay
    ours, theirs = map(here.enter, socket.socketpair())
    yield lambda: pay(ours.fileno()), lambda: len(theirs.recv(99))


class Shop:
    """`pay` changes the world and does `act`, and is recorded once. The rest may run it again."""

    def __init__(self, folder, act, world=None):
        def pay(act=act):
            world.writes += 1
            act()
            return "paid"

        def look(number=0):
            return world.writes

        def agent(case, box):
            return box.wrap(self.tools, ignore=["act"])["pay"]()

        self.world = world = world or WorldAt()
        self.tools = {"pay": pay, "look": look}
        case = Case("pays", "Pay.", Chain(Checkpoint("paid", checks.called("pay"))))
        self.suite = Suite("shop", agent, [case], world=world, cassettes=folder / "cassettes")
        [trial] = self.suite.run(mode="record", trials=1).trials
        assert (trial.error, trial.trace[0].error) == (None, None)
        [self.cassette] = (folder / "cassettes").glob("*.jsonl")

    def play(self, mode, *calls):
        with Sandbox(self.cassette, mode=mode, world=self.world) as box:
            wrapped = box.wrap(self.tools, ignore=["act"])
            for name, *args in calls:
                wrapped[name](*args)
        return box


AGAIN = {
    "a catch-up": lambda shop: shop.play("extend", ["pay"], ["look"]),
    "an end state": lambda shop: shop.play("replay", ["pay"]).catch_up(),
    "verify": lambda shop: sandbox.verify(shop.cassette, shop.tools, shop.world, ignore=["act"]),
    "a refresh": lambda shop: shop.play("refresh", ["pay"]),
    "a refresh of another path": lambda shop: shop.play("refresh", ["look"]),
    "a sweep": lambda shop: shop.suite.sweep([faults.timeout(after=True)], mode="refresh"),
    "an audit": lambda shop: shop.suite.audit(mode="extend"),
}


@pytest.fixture(scope="module")
def mysql():
    with servers.mysql() as options:
        yield options


@pytest.fixture
def here(request, monkeypatch):
    monkeypatch.setattr(real, "GRACE", 0.1)
    with contextlib.ExitStack() as stack:
        yield Here(request, stack)


@pytest.mark.parametrize("name", WAYS)
def test_an_effect_happens_once_however_its_call_is_run_again(here, name):
    act, count, *world = here.enter(WAYS[name](here))
    shop = Shop(here.folder, act, *world)
    for again in AGAIN.values():
        with contextlib.suppress(SandboxError):
            again(shop)
    assert count() == 1


@pytest.mark.parametrize("name", AGAIN)
def test_each_of_those_does_run_a_harmless_call_again(tmp_path, name):
    runs = itertools.count()
    AGAIN[name](Shop(tmp_path, runs.__next__))
    assert next(runs) > 1


HARMLESS = {}


def harmless(make):
    HARMLESS[make.__name__] = contextlib.contextmanager(make)


@harmless
def numpy_pandas_and_pydantic(here):
    def compute():
        frame = pandas.DataFrame({"name": ["a", "b"], "total": numpy.linalg.inv(numpy.eye(2))[0]})
        return model(total=frame[frame.name.str.upper() == "A"].total.sum()).model_dump_json()

    numpy, pandas = need("numpy"), need("pandas")
    model = need("pydantic").create_model("Total", total=(float, ...))
    yield (compute,)


@harmless
def logs_prints_and_scratch_files(here):
    def note():
        logger.error("paid " * 100)
        print("paid " * 100, flush=True)
        with tempfile.NamedTemporaryFile() as scratch:
            numpy.arange(100).tofile(scratch.name)

    numpy, logger = need("numpy"), logging.Logger("shop")
    logger.addHandler(here.enter(contextlib.closing(logging.FileHandler(here.ledger))))
    logger.addHandler(logging.handlers.HTTPHandler(here.web.url[7:], "/", "POST"))
    yield (note,)


@harmless
def a_busy_thread_beside_the_call(here):
    def work():
        with here.ledger.open("wb", buffering=0) as file:
            while not done.wait(0.001):
                file.write(b"x" * 100)
                client.post(here.web.url, content=b"its own")

    done, client = threading.Event(), need("primp").Client()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(work)
        yield (lambda: time.sleep(0.002),)
        done.set()
        busy.result()
    assert here.posts()


@harmless
def the_worlds_own_server_on_uvloop(here):
    run, (ours, _) = here.uvloop(), here.postgres()
    connection = run(need("asyncpg").connect(ours.url))
    yield lambda: run(connection.execute("select charge($1)", 30)), WorldAt(*ours.places())
    run(connection.close())


@harmless
def the_worlds_own_mysql(here):
    options = here.fixture("mysql")
    cursor = here.enter(need("MySQLdb").connect(**options)).cursor()
    world = WorldAt((options["host"], options["port"]))
    cursor.execute("create or replace table kept (n int)")
    yield lambda: cursor.execute("insert into kept values (1)"), world


@harmless
def a_log_beside_a_worker_and_waiting_that_ends(here):
    def work():
        post.seen.append(library.strlen(b"paid"))
        (watchdog := threading.Timer(60, print)).start()
        loop.run_until_complete(asyncio.wait_for(asyncio.sleep(1e-6), 60))
        watchdog.cancel()

    post, library = mailer(here), ctypes.CDLL(None)
    loop = here.enter(contextlib.closing(asyncio.new_event_loop()))
    yield (work,)


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_call_is_caught_up_200_times_out_of_200(here, name):
    act, *world = here.enter(HARMLESS[name](here))
    shop = Shop(here.folder, act, *world)
    for _ in range(200):
        assert shop.play("replay", ["pay"]).catch_up().writes == 1
        shop.world.reset()


def in_thread(job):
    threading.Thread(target=job, daemon=True).start()


async def after(seconds, job):
    await asyncio.sleep(seconds)
    job()


async def every(seconds):
    while True:
        await asyncio.sleep(seconds)


TIMER, LEDGER = ["queue timer"], ["file ledger.txt"]
PUT_OFF = {
    "call_soon": (lambda loop, job: loop.call_soon(job), LEDGER),
    "call_soon_threadsafe": (lambda loop, job: loop.call_soon_threadsafe(job), LEDGER),
    "call_later, soon": (lambda loop, job: loop.call_later(0.01, job), LEDGER),
    "call_later": (lambda loop, job: loop.call_later(60, job), TIMER),
    "call_at": (lambda loop, job: loop.call_at(loop.time() + 60, job), TIMER),
    "cancelled": (lambda loop, job: loop.call_later(60, job).cancel(), []),
    "a task that sleeps": (lambda loop, job: loop.create_task(after(60, job)), TIMER),
    "a worker that sleeps": (lambda loop, job: loop.create_task(every(60)), []),
    "a thread that sleeps": (lambda loop, job: in_thread(lambda: time.sleep(2)), TIMER),
    "a coroutine that is handed over": (
        lambda loop, job: asyncio.run_coroutine_threadsafe(after(0.01, job), loop),
        LEDGER,
    ),
    "a job's callback": (
        lambda loop, job: (
            ThreadPoolExecutor(1).submit(time.sleep, 0.01).add_done_callback(lambda _: job())
        ),
        LEDGER,
    ),
}


def reached_by_an_async_tool(cassette, act, beside=None, loop_factory=None):
    async def tool():
        act(asyncio.get_running_loop())

    async def run():
        task = asyncio.create_task(beside or asyncio.sleep(0))
        await asyncio.sleep(0)
        async with Sandbox(cassette, mode="record") as box:
            await asyncio.gather(box.wrap(ado, ignore=["act"])(tool))
        task.cancel()

    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(run())
    return reaches(cassette)[None]


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
@pytest.mark.parametrize("name", PUT_OFF)
def test_work_that_is_put_off_is_followed_or_else_is_an_effect(here, cassette, name, library):
    def act(loop):
        put_off(loop, lambda: here.ledger.write_text("paid"))

    (put_off, reach), new_loop = PUT_OFF[name], need(library).new_event_loop
    assert reached_by_an_async_tool(cassette, act, loop_factory=new_loop) == reach


def test_a_task_is_a_worker_too(cassette):
    post = Mailer()
    found = reached_by_an_async_tool(cassette, lambda _: post.line.append(1), post.awork())
    assert found == ["queue deque"]


def test_a_worker_is_fed_by_whatever_makes_its_container_grow(here):
    def work(due):
        while not done.wait(60):
            print(heapq.heappop(due), by_id.popitem(), rates["euro"])

    heap, by_id, rates, done = [], {}, {}, threading.Event()
    in_thread(lambda: work(heap))
    here.stack.callback(done.set)
    assert reached(lambda: heapq.heappush(heap, 1)) == ["queue list"]
    assert reached(lambda: by_id.update(a=1)) == ["queue dict"]
    assert reached(lambda: rates.update(euro=1)) == []
    assert (blocked(lambda: heap.append(2)), heap) == ("puts work on a list", [1])


def test_an_agents_own_loop_is_no_worker(cassette):
    async def agent(tools):
        while not notes:
            await asyncio.gather(tools["note"]())

    async def note():
        notes.append("paid")

    notes = []
    with Sandbox(cassette, mode="record") as box:
        asyncio.run(agent(box.wrap({"note": note})))
    assert "reach" not in lines(cassette)[0]


def test_a_file_that_native_code_writes_is_seen_in_an_async_tool_that_uses_the_network(
    here, cassette
):
    def export(_):
        urllib.request.urlopen(here.web.url).close()
        rows.tofile(file)

    rows, file = need("numpy").arange(100), here.enter(here.ledger.open("wb"))
    found = reached_by_an_async_tool(cassette, export)
    assert found == ["file a file, from native code"] or sys.platform != "linux"


EXPORTS = [
    "parquet.write_table(table, path)",
    "parquet.write_to_dataset(table, path)",
    "feather.write_feather(table, dest=path)",
    "ipc.new_file(path, table.schema).close()",
    "table.to_pandas().to_parquet(path)",
    *(f"frame.write_{form}(path)" for form in ("csv", "parquet", "ipc", "json", "ndjson")),
    "frame.lazy().sink_csv(path=path)",
]


@pytest.mark.parametrize("code", EXPORTS)
def test_a_table_that_is_exported_is_an_effect_unless_it_goes_to_the_worlds_folder(tmp_path, code):
    def export(path):
        return lambda: eval(code, given | {"path": path})

    given = {name: need(f"pyarrow.{name}") for name in ("parquet", "feather", "ipc")}
    given |= {"table": need("pyarrow").table({"n": [1]}), "frame": need("polars").DataFrame([1])}
    (world := tmp_path / "world").mkdir()
    assert reached(export(str(world / "paid")), WorldAt(world)) == []
    assert reached(export(str(tmp_path / "paid")), WorldAt(world)) == ["file paid"]


def test_what_else_changes_a_file_or_a_process_is_an_effect(here):
    def end_its_own():
        with subprocess.Popen(["sleep", "60"], cwd=here.folder / "world") as child:
            child.kill()

    (here.folder / "world").mkdir()
    other, file = here.enter(subprocess.Popen(["sleep", "60"])), here.enter(here.ledger.open("a"))
    here.stack.callback(other.kill)
    pool = here.enter(multiprocessing.get_context("fork").Pool(1))
    wake, _ = map(here.enter, socket.socketpair())
    for act, doing in [
        (lambda: other.send_signal(signal.SIGHUP), "runs kill"),
        (lambda: os.kill(other.pid, 0), None),
        (end_its_own, None),
        (lambda: pool.map(abs, [1]), "runs python"),
        (lambda: wake.send(b"0"), "puts work on a pipe"),  # as clients of MQTT and Kafka do
        (lambda: file.truncate(0), "changes ledger.txt"),
        (lambda: os.utime(here.ledger), "changes ledger.txt"),
        (lambda: ctypes.CDLL(None).system(b"true"), "runs in libc, whose own I/O can't be watched"),
    ]:
        assert blocked(act, WorldAt(here.folder / "world")) == doing


def test_a_native_call_that_its_recording_does_not_show_is_blocked(here):
    post = need("primp").Client().post

    def insist():
        for _ in range(3):
            with contextlib.suppress(Exception):
                post(here.web.url, content=b"paid")

    assert blocked(insist).startswith("runs in primp")
    assert here.posts() == 0


LATE = """
import sys
from sandbox import Sandbox

def pay():
    import duckdb
    duckdb.sql("select 1")

with Sandbox(sys.argv[1], mode="record") as box:
    box.wrap(pay)()
assert sys.getprofile() is None
"""


def test_a_native_package_that_a_call_is_the_first_to_import_is_seen(cassette):
    need("duckdb")
    subprocess.run([sys.executable, "-c", LATE, cassette], check=True, timeout=120)
    assert lines(cassette)[0]["reach"] == ["native duckdb"]


def test_a_redis_read_is_a_read():
    with servers.redis() as port, need("redis").Redis("127.0.0.1", port) as client:
        reads = client.pipeline().get("a").hgetall("b").lrange("c", 0, -1).zscore("d", "e")
        assert reached(lambda: (client.get("cart"), reads.execute())) == []
        for write in client.pipeline().get("a").set("a", "GET").execute, lambda: client.getdel("a"):
            assert reached(write) == ["socket localhost"]
        assert reached(lambda: client.set("a", "x" * 100_000)) == ["socket localhost"]


def test_a_get_over_http2_is_a_read():
    connection, config, events = map(need, ["h2.connection", "h2.config", "h2.events"])

    class Http2(socketserver.BaseRequestHandler):
        def handle(self):
            peer = connection.H2Connection(config.H2Configuration(client_side=False))
            peer.initiate_connection()
            while data := self.request.recv(65536):
                for event in peer.receive_data(data):
                    if isinstance(event, events.StreamEnded):
                        peer.send_headers(event.stream_id, [(":status", "200")], end_stream=True)
                self.request.sendall(peer.data_to_send())

    options = {"http1": False, "http2": True, "trust_env": False}
    with serving(Http2) as web, need("httpx").Client(**options) as client:
        for world in None, OwnWorld():
            assert reached(lambda: client.get(web.url), world) == []
            assert reached(lambda: client.post(web.url, content="30"), world) == ["http localhost"]
            assert reached(lambda: client.delete(web.url), world) == ["http localhost"]


TRACED = """
import sys
from langsmith import traceable
from sandbox import Sandbox

with Sandbox(sys.argv[1], mode="record") as box:
    box.wrap(traceable(lambda: 100))()
"""


def test_a_first_trace_is_no_effect(cassette, here):
    need("langsmith")
    ours = {"LANGSMITH_TRACING": "true", "LANGSMITH_ENDPOINT": here.web.url}
    ours |= {"LANGSMITH_API_KEY": "invented"}
    command = [sys.executable, "-c", TRACED, cassette]
    subprocess.run(command, check=True, timeout=120, env=os.environ | ours)
    assert here.posts()
    assert "reach" not in lines(cassette)[0]


@pytest.mark.parametrize(
    ("sql", "writes"),
    [
        ("select count(*), coalesce(max(n), 0)::numeric(9, 2) from paid where n in (1, 2)", False),
        ("with t(a) as (values (1)) select to_char(now(), 'charge(1)') from t as u(b)", False),
        ("select jsonb_build_object('n', n) from paid where exists (select 1)", False),
        ("select * from public.charge (1)", True),
        ('select "charge"(1)', True),
        ("select abs(charge(1))", True),
    ],
)
def test_only_a_function_that_is_not_built_in_may_write(here, sql, writes):
    connection = here.enter(need("psycopg").connect(here.postgres()[0].url, autocommit=True))
    assert reached(lambda: connection.execute(sql)) == ["database localhost"] * writes


def test_the_database_that_a_worlds_fingerprint_reads_is_its_own(tmp_path):
    class Own(OwnWorld):
        def fingerprint(self):
            return str((self.writes, ours.execute("select * from paid").fetchall()))

    ours, theirs = (sqlite3.connect(tmp_path / name) for name in ("ours.db", "theirs.db"))
    for db, reach in (ours, []), (theirs, ["file theirs.db"]):
        db.execute("create table paid (n)")
        assert reached(lambda db=db: db.execute("insert into paid values (1)"), Own()) == reach
