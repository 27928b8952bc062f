"""The shop example, run as a team would run it."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.worlds.postgres import server

ROOT = Path(__file__).parents[2]
SUITE = ["-m", "sandbox", "run", "examples/shop/suite.py", "--processes", "--workers", "2"]


@pytest.fixture
def start():
    """Runs Python in the checkout, and checks that it leaves nothing in its temporary folder."""
    server.programs()
    pytest.importorskip("sqlalchemy")
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o777)  # a server that root starts is run by another user

    def start(*arguments, **settings):
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": str(folder), **settings},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def names():  # unlike rglob, os.walk passes over a folder that is deleted meanwhile
        return (name for _, folders, files in os.walk(folder) for name in folders + files)

    yield start
    server.eventually(lambda: not any(name.startswith("tool-sandbox") for name in names()))
    shutil.rmtree(folder)


def test_its_tests_pass_on_two_workers(start, tmp_path):
    options = ["-n", "2", "-k", "not processes", "--basetemp", tmp_path, "-p", "no:cacheprovider"]
    with start("-m", "pytest", "examples/shop", *options) as process:
        output, _ = process.communicate(timeout=300)
    assert "5 passed" in output, output


def test_its_cassettes_replay_with_no_server(start):
    options = ["-k", "credit_note or own_error", "-p", "no:cacheprovider"]
    nowhere = "postgresql:///?host=/no/such/folder"
    with start("-m", "pytest", "examples/shop", *options, SHOP_SERVER_URL=nowhere) as process:
        output, _ = process.communicate(timeout=300)
    assert "2 passed" in output, output


@pytest.mark.parametrize("private", [True, False], ids=["a private server", "a shared server"])
def test_ctrl_c_on_its_suite_leaves_nothing_behind(start, postgres_url, tmp_path, private):
    import psycopg

    def databases():
        with psycopg.connect(postgres_url) as admin:
            return set(admin.execute("SELECT datname FROM pg_database"))

    out, before = tmp_path / "results.jsonl", databases()
    settings = {} if private else {"SHOP_SERVER_URL": postgres_url}
    with start(*SUITE, "--mode", "live", "--trials", 5000, "--out", out, **settings) as process:
        server.eventually(lambda: out.exists() and out.read_text().count("\n") > 8)
        assert (databases() == before) == private
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 130, output
    server.eventually(lambda: databases() <= before)
