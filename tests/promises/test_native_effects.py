"""No effect happens twice, whichever client makes it and whatever runs the call again."""

import asyncio
import contextlib
import importlib
import io
import itertools
import logging.handlers
import os
import queue
import socket
import socketserver
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import sandbox
from sandbox import Sandbox, SandboxError, faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite
from sandbox.worlds import PostgresWorld
from tests import servers
from tests.promises.outside import Web, self_signed, serving
from tests.watch.calls import OwnWorld, WorldAt, blocked, lines, reached

pytestmark = pytest.mark.filterwarnings("ignore::sandbox.SandboxWarning")
need = pytest.importorskip
WAYS = {}


def way(make):
    """It yields a function that has the effect, one that counts it, and perhaps its own world."""
    WAYS[make.__name__] = contextlib.contextmanager(make)


class Here:
    """What the ways may use. An async client lives on uvloop, which a sync tool runs."""

    def __init__(self, request, stack):
        self.fixture, self.enter = request.getfixturevalue, stack.enter_context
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
def here(request):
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
    yield lambda: cursor.execute("create or replace table kept (n int)"), world


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_call_is_caught_up_200_times_out_of_200(here, name):
    act, *world = here.enter(HARMLESS[name](here))
    shop = Shop(here.folder, act, *world)
    for _ in range(200):
        assert shop.play("replay", ["pay"]).catch_up().writes == 1
        shop.world.reset()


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
