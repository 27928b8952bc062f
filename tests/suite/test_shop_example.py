"""The shop example, run as a team would run it."""

import ast
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.worlds.postgres import server

ROOT = Path(__file__).parents[2]
SUITE = ["-m", "sandbox", "run", "examples/shop/suite.py", "--processes", "--workers", "2"]


@pytest.fixture
def start():
    """Runs Python in the checkout, and checks that it leaves no process and no temporary file."""
    server.programs()
    for package in "agents", "alembic", "asyncpg", "pydantic_settings", "redis":
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o777)  # a server that root starts is run by another user

    def start(*arguments, cwd=ROOT):
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"TMPDIR": str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def names():  # unlike rglob, os.walk passes over a folder that is deleted meanwhile
        return (name for _, folders, files in os.walk(folder) for name in folders + files)

    def running():
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                traces = (process / "cmdline").read_bytes(), (process / "cwd").readlink()
                if str(folder) in str(traces):
                    yield process

    yield start
    server.eventually(lambda: not any(running()))
    server.eventually(lambda: not any(name.startswith("tool-sandbox") for name in names()))
    shutil.rmtree(folder)


def test_its_glue_is_short_and_public_and_its_app_knows_nothing_of_it():
    shop = ROOT / "examples/shop"
    glue = (shop / "suite.py").read_text()
    assert len([line for line in glue.splitlines()[1:] if line]) <= 25
    for file in "suite.py", "cases.py":
        nodes = list(ast.walk(ast.parse((shop / file).read_text())))
        names = [getattr(node, "attr", None) or getattr(node, "module", "") for node in nodes]
        assert [name for name in names if "._" in f".{name}"] == []
    for file in shop / "app.py", shop / "agent.py", *shop.glob("migrations/**/*.py"):
        assert "sandbox" not in file.read_text()


UPKEEP = """
import sys
from pathlib import Path

IDS, reached = sys.argv[1:], []

def listen(event, args):
    if event == "socket.connect" or (event == "subprocess.Popen" and args[0] != "git"):
        reached.append(args)

def replay():
    reached.clear()
    trials = suite.run(5, ids=IDS).trials
    assert reached == [], reached
    return [trial.reason for trial in trials if not trial.passed]

sys.addaudithook(listen)
from examples.shop.suite import app, suite

assert replay() == [], replay()
Path("examples/shop/migrations/versions/0003_notes.py").write_text('''
from alembic import op

revision, down_revision = "0003", "0002"

def upgrade():
    op.execute("ALTER TABLE refunds ADD COLUMN note text")
''')
stopped = replay()
assert ["migrations/versions" in why for why in stopped] == [True] * 5 * len(IDS), stopped
suite.run(mode="refresh", ids=IDS)
assert replay() == [], replay()

app.settings.refund_limit = 150
stopped = replay()
assert stopped and all("settings.refund_limit" in why for why in stopped), stopped
suite.run(mode="refresh", ids=IDS)
assert replay() == [], replay()
"""


def test_it_replays_with_no_server_and_one_refresh_mends_a_migration_or_a_setting(start, tmp_path):
    for folder in "examples/shop", "cassettes/shop":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with start("-c", UPKEEP, "refund-part", "check-out", cwd=tmp_path) as process:
        output, _ = process.communicate(timeout=300)
    assert (process.returncode, "dropped" in output) == (0, False), output


def test_ctrl_c_on_its_suite_leaves_nothing_behind(start, tmp_path):
    out = tmp_path / "results.jsonl"
    with start(*SUITE, "--mode", "live", "--trials", 5000, "--out", out) as process:
        server.eventually(lambda: out.exists() and out.read_text().count("\n") > 4)
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in output) == (130, False), output
