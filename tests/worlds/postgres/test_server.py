import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox import Sandbox, SandboxError
from tests.worlds.postgres import server

psycopg = pytest.importorskip("psycopg")
from sandbox.worlds import PostgresWorld  # noqa: E402


@pytest.fixture
def seed(tmp_path):
    path = tmp_path / "seed.sql"
    path.write_text("CREATE TABLE t (n int); INSERT INTO t VALUES (1);")
    return path


@pytest.fixture
def admin(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def databases(admin):
    return {name for (name,) in admin.execute("SELECT datname FROM pg_database")}


def holder(*arguments):
    """A process that uses a world, says where its data is, and waits."""
    code = """
import signal, sys
from sandbox.worlds import PostgresWorld
signal.signal(signal.SIGINT, signal.default_int_handler)
world = PostgresWorld(*sys.argv[1:3], database=(sys.argv[3:] or [None])[0])
print(world.url, *world.connection.execute("SHOW data_directory").fetchone(), flush=True)
sys.stdin.read()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes)


def test_replay_connects_to_nothing_and_still_notices_an_edited_seed(seed, postgres_url, cassette):
    def run(mode, url):
        with PostgresWorld(seed, url) as world, Sandbox(cassette, mode=mode, world=world) as box:
            tools = box.wrap({"n": lambda: world.connection.execute("TABLE t").fetchone()[0]})
            return tools["n"]()

    assert run("record", postgres_url) == 1
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.setblocking(False)
        url = f"postgresql://127.0.0.1:{silent.getsockname()[1]}"
        assert run("replay", url) == 1
        seed.write_text("CREATE TABLE t (n int);")
        with pytest.raises(SandboxError, match="seed"):
            run("replay", url)
        with pytest.raises(BlockingIOError):
            silent.accept()


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("postgresql+psycopg://u:p@db:1/x?sslmode=require", "://u:p@db:1/a%20b?sslmode=require"),
        ("postgresql:///?host=/run/postgresql&dbname=x", ":///a%20b?host=/run/postgresql"),
        ("postgres://localhost", "://localhost/a%20b"),
    ],
)
def test_the_url_keeps_all_but_the_database(seed, given, named):
    assert PostgresWorld(seed, given, database="a b").url == given.partition(":")[0] + named


def test_it_makes_and_drops_a_database_of_its_own(seed, postgres_url, admin):
    before = databases(admin)
    with PostgresWorld(seed, postgres_url.replace("postgresql", "postgresql+psycopg")) as world:
        assert databases(admin) == before
        assert world.connection.execute("TABLE t").fetchall() == [(1,)]
        assert databases(admin) - before == {world.url.rpartition("/")[2]}
    assert databases(admin) == before


def test_a_database_that_no_world_made_or_that_one_is_using_is_refused(seed, postgres_url, admin):
    admin.execute("CREATE DATABASE precious")
    refused = pytest.raises(SandboxError, match="no world made it")
    with refused, PostgresWorld(seed, postgres_url, database="precious") as world:
        world.reset()
    assert "precious" in databases(admin)
    with PostgresWorld(seed, postgres_url, database="shop") as first:
        first.reset()
        with pytest.raises(SandboxError, match="another world is using it"):
            PostgresWorld(seed, postgres_url, database="shop").reset()
        assert first.fingerprint() == first.seed_hash()


def test_a_user_who_is_no_superuser_is_told(seed, postgres_url, admin):
    admin.execute("CREATE ROLE plain LOGIN CREATEDB PASSWORD 'plain'")
    url = "postgresql://plain:plain@" + postgres_url.partition("@")[2]
    with pytest.raises(SandboxError, match="needs a superuser"):
        PostgresWorld(seed, url).reset()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_private_server_ends_with_its_process(seed, how):
    server.programs()
    with holder(seed) as process:
        url, data = process.stdout.readline().split()
        assert Path(data).exists()
        os.killpg(process.pid, how)
    server.eventually(lambda: not Path(data).parent.exists())
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(url)


def test_ctrl_c_drops_the_database_and_the_next_world_drops_what_a_kill_left(
    seed, postgres_url, admin
):
    before = databases(admin)
    for how, *name in [signal.SIGINT], [signal.SIGKILL], [signal.SIGKILL, "fixed"]:
        with holder(seed, postgres_url, *name) as process:
            process.stdout.readline()
            process.send_signal(how)
            process.wait()
        assert len(databases(admin) - before) == (how == signal.SIGKILL)
        query = "SELECT FROM pg_stat_activity WHERE datname <> ALL(%s)"
        server.eventually(lambda query=query: not admin.execute(query, [list(before)]).rowcount)
    with PostgresWorld(seed, postgres_url, database="fixed") as world:
        world.reset()
    assert databases(admin) == before


def test_a_lost_server_stops_the_run_unrecorded_and_a_reset_starts_anew(seed, cassette):
    def count():
        os.kill(int((Path(data) / "postmaster.pid").read_text().split()[0]), signal.SIGQUIT)
        server.eventually(lambda: not Path(data).exists())
        try:
            return psycopg.connect(world.url).execute("TABLE t").fetchall()
        except psycopg.OperationalError as error:
            return str(error)

    server.programs()
    with PostgresWorld(seed) as world:
        [data] = world.connection.execute("SHOW data_directory").fetchone()
        box = Sandbox(cassette, mode="record", world=world)
        with pytest.raises(SandboxError, match="lost its server"), box:
            box.wrap(count)()
        assert not cassette.exists()
        world.reset()
        [data] = world.connection.execute("SHOW data_directory").fetchone()
    assert not Path(data).parent.exists()
