import asyncio
import builtins
import contextlib
import functools
import gzip
import logging
import logging.handlers
import multiprocessing
import os
import pickle
import platform
import shutil
import smtplib
import socket
import sqlite3
import ssl
import subprocess
import sys
import tarfile
import tempfile
import threading
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor
from os import system
from pathlib import Path

import pytest

from sandbox import Sandbox, SandboxError
from tests.promises import outside
from tests.watch.calls import OwnWorld, WorldAt, ado, blocked, do, reached, reaches
from tests.worlds.postgres.server import eventually

aiohttp, aiosqlite, httpx, requests, *_ = map(
    pytest.importorskip, ["aiohttp", "aiosqlite", "httpx", "requests", "cryptography", "websockets"]
)

POST = "http localhost"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return outside.self_signed(tmp_path_factory.mktemp("tls") / "outside.pem")


@pytest.fixture(params=["plain", "tls"])
def web(request, certificate):
    with outside.serving(outside.Web, certificate if request.param == "tls" else None) as server:
        yield server


@pytest.fixture(params=["urllib", "requests", "httpx", "async httpx", "aiohttp"])
def ask(request, web, certificate):
    """Send a request through a client that already has its connection open."""
    tls = ssl.create_default_context(cafile=certificate)
    with contextlib.ExitStack() as stack:
        loop = asyncio.new_event_loop()
        stack.callback(loop.close)

        async def opened(make):
            return make()

        async def by_aiohttp(method, body):
            async with client.request(method, web.url, data=body, ssl=tls) as response:
                await response.read()

        def ask(method):
            body = b"x" * 300_000 if method == "POST" else None
            match request.param:
                case "urllib":
                    urllib.request.urlopen(web.url, body, context=tls).close()
                case "requests":
                    client.request(method, web.url, data=body, verify=certificate)
                case "httpx":
                    client.request(method, web.url, content=body)
                case "async httpx":
                    loop.run_until_complete(client.request(method, web.url, content=body))
                case "aiohttp":
                    loop.run_until_complete(by_aiohttp(method, body))

        match request.param:
            case "requests":
                client = stack.enter_context(requests.Session())
            case "httpx":
                client = stack.enter_context(httpx.Client(verify=tls))
            case "async httpx":
                client = httpx.AsyncClient(verify=tls)
                stack.callback(lambda: loop.run_until_complete(client.aclose()))
            case "aiohttp":
                client = loop.run_until_complete(opened(aiohttp.ClientSession))
                stack.callback(lambda: loop.run_until_complete(client.close()))
        ask("GET")
        yield ask


def test_a_post_is_an_effect_and_a_get_is_a_read(ask, web):
    assert reached(lambda: ask("GET")) == []
    assert reached(lambda: ask("POST")) == [POST]
    assert reached(lambda: ask("GET")) == []
    assert len(web.got) == 1


def test_a_get_is_stopped_where_its_host_never_got_a_replayed_post(ask, web, cassette):
    def run(*methods):
        with Sandbox(cassette, mode="extend", world=WorldAt()) as box:
            for method in methods:
                box.wrap(do, ignore=["act"])(functools.partial(ask, method), method)

    run("POST")
    with pytest.raises(SandboxError, match="asks localhost"):
        run("POST", "GET")
    assert len(web.got) == 1


def test_a_refused_post_never_arrives_and_the_client_goes_on_working(ask, web):
    assert blocked(lambda: ask("POST")) == "sends a request to localhost"
    assert reached(lambda: ask("GET")) == []  # on a new connection, with its handshake
    assert web.got == []


def test_mail_is_an_effect_even_in_a_world_of_the_users_own():
    def send():
        with smtplib.SMTP(*mail.server_address, local_hostname="shop") as smtp:
            smtp.sendmail("a@example.com", "b@example.com", "Paid.")

    with outside.serving(outside.Mail) as mail:
        assert reached(send, world=OwnWorld()) == ["mail localhost"]
        assert blocked(send) == "sends mail through localhost"
        assert len(mail.got) == 1


def test_any_other_send_is_an_effect_unless_it_goes_to_the_worlds_server():
    with outside.serving(outside.Lines) as lines, socket.socket() as sock:
        sock.connect(lines.server_address)
        port = lines.server_address[1]

        def send():
            sock.sendall(b"SET stock 3\n")

        assert reached(send) == ["socket localhost"]
        assert reached(send, WorldAt(("localhost", port + 1))) == ["socket localhost"]
        assert reached(send, WorldAt(("localhost", port))) == []
        assert reached(send, world=OwnWorld()) == []


def test_a_message_on_a_websocket_is_an_effect_though_a_get_opened_it():
    from websockets.sync.client import connect
    from websockets.sync.server import serve

    with serve(lambda peer: list(peer), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def send():
            with connect(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", proxy=None) as peer:
                peer.send("buy")

        assert reached(send) == [POST]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/ledger.txt").write_text("paid\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def append(path="old/ledger.txt"):
    with Path(path).open("a") as file:
        file.write("paid\n")


def listing(folder):
    return {p: (p.is_file() and p.read_bytes(), p.lstat().st_mode) for p in folder.rglob("*")}


def insert(path="new.db"):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript("create table if not exists paid (n); insert into paid values (1)")


FILE_ACTS = {
    "append": append,
    "create": lambda: Path("new.txt").write_text("paid"),
    "touch": lambda: Path("new.txt").touch(),
    "unlink": lambda: Path("old/ledger.txt").unlink(),
    "rename": lambda: Path("old/ledger.txt").rename("new.txt"),
    "chmod": lambda: Path("old/ledger.txt").chmod(0o700),
    "link": lambda: Path("new.txt").symlink_to("old/ledger.txt"),
    "mkdir": lambda: Path("a/b").mkdir(parents=True),
    "truncate": lambda: os.truncate("old/ledger.txt", 0),
    "copytree": lambda: shutil.copytree("old", "new"),
    "rmtree": lambda: shutil.rmtree("old"),
    "move": lambda: shutil.move("old", "new"),
    "gzip": lambda: gzip.open("old/ledger.txt", "wb").close(),
    "zip": lambda: zipfile.ZipFile("new.zip", "w").close(),
    "tar": lambda: tarfile.open("new.tar", "w").close(),
    "mkstemp": lambda: os.close(tempfile.mkstemp(dir=".")[0]),
    "sqlite": insert,
}


@pytest.mark.parametrize("act", FILE_ACTS.values(), ids=FILE_ACTS)
class TestAChangeToAFile:
    def test_is_an_effect(self, act, folder):
        assert {reach.split()[0] for reach in reached(act)} == {"file"}

    def test_is_none_in_the_worlds_folder(self, act, folder):
        assert reached(act, WorldAt(folder)) == []

    def test_leaves_no_mark_when_refused(self, act, folder):
        before = listing(folder)
        assert blocked(act).startswith("changes ")
        assert listing(folder) == before


@pytest.mark.parametrize(("mode", "data"), [("a", "x"), ("ab", b"x"), ("a+b", b"x")])
def test_a_write_to_a_file_that_was_open_before_the_call_is_seen(folder, mode, data):
    with Path("old/ledger.txt").open(mode) as ledger:
        assert blocked(lambda: ledger.write(data)) == "changes ledger.txt"
        assert reached(lambda: ledger.write(data)) == ["file ledger.txt"]
    assert Path("old/ledger.txt").read_text() == "paid\nx"


def test_a_folder_that_is_made_for_a_log_is_inside(folder):
    def log():
        Path("logs/today").mkdir(parents=True)
        logging.FileHandler("logs/today/shop.log").close()

    assert reached(log) == []


def test_a_search_of_the_worlds_folder_is_inside_wherever_it_starts(folder):
    world, search = WorldAt(folder / "old"), f"grep -rq paid {folder}/old"
    assert reached(lambda: system(search), world) == []
    assert reached(lambda: system(f"{search} >found"), world) == ["process grep"]


def test_a_hooked_function_passes_for_the_real_one():
    def look():
        seen.extend([os.open in os.supports_dir_fd, pickle.dumps([open, os.remove])])

    seen = []
    reached(look)
    assert (seen[0], pickle.loads(seen[1])) == (True, [open, os.remove])


def test_printing_is_inside_wherever_it_goes(folder):
    with Path("out.txt").open("w") as out, contextlib.redirect_stdout(out):
        assert reached(lambda: print("paid", flush=True)) == []


def test_a_link_out_of_the_worlds_folder_leads_outside(folder):
    (folder / "world").mkdir()
    (folder / "world/link").symlink_to(folder / "old/ledger.txt")
    world = WorldAt(folder / "world")
    assert reached(lambda: append("world/link"), world) == ["file ledger.txt"]
    assert reached(Path("world/link").unlink, world) == []


def test_a_files_name_is_kept_without_what_varies(folder):
    assert reached(lambda: append("invoice-2026-05-01_9f3a.mp3")) == ["file invoice-*.mp3"]
    assert reached(FILE_ACTS["mkstemp"]) == ["file a temporary file"]


@pytest.mark.parametrize(("watched", "nothing"), [(reached, []), (blocked, None)])
def test_scratch_files_reading_and_plumbing_are_inside(folder, monkeypatch, watched, nothing):
    (folder / "noisy.py").write_text("open('imported.txt', 'w').close()")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(platform, "_uname_cache", None)

    def act():
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree("old", f"{scratch}/copy")
            insert(f"{scratch}/cache.db")
        for make in (tempfile.TemporaryFile, tempfile.NamedTemporaryFile):
            with make() as file:
                file.write(b"x")
        append("draft.txt")
        Path("draft.txt").rename("second.txt").unlink()
        Path("absent.txt").unlink(missing_ok=True)
        Path("old").mkdir(exist_ok=True)
        Path("old/ledger.txt").read_text()
        append(os.devnull)
        insert(":memory:")
        asyncio.run(asyncio.to_thread(int))  # it wakes its loop through a socket pair
        platform.processor()  # it runs uname
        __import__("noisy")

    assert watched(act, WorldAt(folder / "world")) == nothing
    assert sys.modules.pop("noisy")


def test_logging_is_inside_wherever_it_goes(folder):
    class Chat(logging.Handler):
        def emit(self, record):
            pool.submit(requests.post, web.url, record.getMessage()).result()

    logger = logging.Logger("shop")
    with outside.serving(outside.Web) as web, ThreadPoolExecutor(1) as pool:
        logger.addHandler(Chat())
        logger.addHandler(logging.handlers.HTTPHandler(web.url[7:], "/", "POST"))
        logger.addHandler(logging.handlers.RotatingFileHandler("old/ledger.txt", "a", 1, 1))
        assert reached(lambda: logger.error("declined")) == []
        logger.handlers[-1].close()
        assert len(web.got) == 2


@pytest.mark.parametrize("path", ["app.db", ":memory:"])
def test_a_write_through_an_sqlite_connection_from_before_the_call_is_seen(folder, path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("create table paid (n)")
        cursor = db.cursor()

        def execute(sql):
            cursor.execute(sql)

        for _ in range(3):
            for _ in range(100):  # the interpreter has cached the method by now
                execute("select 1")
            assert reached(lambda: [execute("select * from paid") for _ in range(100)]) == []
            assert blocked(lambda: execute("insert into paid values (1)"))
        assert len(reached(lambda: db.executemany("insert into paid values (?)", [[1]]))) == 1
        assert db.execute("select count(*) from paid").fetchone() == (1,)


def test_a_write_through_aiosqlites_own_thread_is_seen(folder, cassette):
    async def run():
        async with aiosqlite.connect("app.db") as db, Sandbox(cassette, mode="record") as box:
            await box.wrap(ado, ignore=["act"])(lambda: db.execute("create table paid (n)"))

    asyncio.run(run())
    assert reaches(cassette) == {None: ["file app.db"]}


async def run_async():
    await (await asyncio.create_subprocess_exec("touch", "ran")).wait()


def run_python():
    process = multiprocessing.get_context("fork").Process(target=Path("ran").touch)
    process.start()
    process.join()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("act", "program"),
    [
        (lambda: subprocess.run([shutil.which("touch"), "ran"], close_fds=False), "touch"),
        (lambda: subprocess.run("PASSWORD=hunter2 touch ran", shell=True), "touch"),
        (lambda: os.system("touch ran"), "touch"),
        (lambda: system("touch ran"), "touch"),
        (lambda: asyncio.run(run_async()), "touch"),
        (run_python, "python"),
    ],
)
def test_a_process_is_an_effect_unless_it_starts_in_the_worlds_folder(folder, act, program):
    assert blocked(act) == f"runs {program}"
    assert not Path("ran").exists()
    assert reached(act) == [f"process {program}"]
    assert reached(act, WorldAt(folder)) == []


@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        ("git commit -m 'use curl; then git push' | grep curl", None),
        ("cd old && ls", None),
        ("cd .. && ls", "runs ls"),
        ("grep -c /bin/ /etc/shells", None),
        ("git -C / status", "runs git status"),
        ("ls && git -c a=b push", "runs git push"),
        ("echo $(timeout 5 /usr/bin/curl --version)", "runs curl"),
        ("bash -lc 'ls\nenv A=1 wget --version'", "runs wget"),
    ],
)
def test_a_command_in_the_worlds_folder_is_read_for_network_programs(folder, command, refusal):
    def run():
        subprocess.run(command, shell=True, env={"PATH": str(folder / "no programs")})

    assert blocked(run, WorldAt(folder)) == refusal


@pytest.mark.parametrize(
    ("sql", "writes"),
    [
        ("SELECT 'delete; drop' AS \"update\" FROM t FOR UPDATE -- insert", False),
        ("BEGIN; SET x = 1; (select replace(a, 'b', 'c'), updated_at from t); COMMIT;", False),
        ("CREATE UNIQUE INDEX IF NOT EXISTS i ON t (a)", False),
        ("COPY (SELECT 1)\nTO STDOUT", False),
        ("/* note */ REPLACE INTO t VALUES (1)", True),
        ("WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone", True),
        ("select 1; drop table t", True),
        ("SELECT nextval('ids')", True),
        ("COPY t FROM STDIN", True),
        ("CALL pay(1)", True),
    ],
)
def test_a_statement_is_told_by_its_words(folder, sql, writes):
    def execute():
        with contextlib.suppress(sqlite3.Error):  # some are PostgreSQL's
            db.executescript(sql)

    with contextlib.closing(sqlite3.connect("app.db")) as db:
        db.execute("create table t (a)")
        assert reached(execute) == (["file app.db"] if writes else [])


def test_only_the_calls_own_threads_are_watched(folder):
    with ThreadPoolExecutor(1) as pool:
        begun = threading.Event()
        other = pool.submit(lambda: (begun.wait(), append()))
        assert reached(lambda: (begun.set(), other.result())) == []
        assert reached(lambda: pool.submit(append).result()) == ["file ledger.txt"]


def hooked():
    owners = [builtins, os, socket.socket, threading.Thread, sqlite3.Cursor, subprocess.Popen]
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]


def test_a_thread_that_outlives_its_call_is_still_refused_and_then_all_is_restored(
    folder, cassette
):
    def later():
        returned.wait()
        with contextlib.suppress(SandboxError):
            append()

    before = hooked()
    returned, thread = threading.Event(), threading.Thread(target=later, daemon=True)
    with Sandbox(cassette, mode="record") as box:
        box.wrap(do, ignore=["act"])(lambda: thread.start())
        returned.set()
        thread.join()
        assert "changes ledger.txt" in str(box.errors.pop())
    assert Path("old/ledger.txt").read_text() == "paid\n"
    eventually(lambda: hooked() == before)


def test_nothing_stays_patched_after_the_exit():
    before, during = hooked(), []
    reached(lambda: during.extend(hooked()))
    assert all(now != then for now, then in zip(during, before, strict=True))
    assert hooked() == before
