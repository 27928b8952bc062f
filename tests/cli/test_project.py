"""A team's project over time, through the real commands: its tools, seed and cases all change."""

import io
import os
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from sandbox._cli import app
from tests.cli.command import write

APP = """
from sandbox.worlds import ObjectWorld

def make_world():
    return ObjectWorld(lambda: {seed})

def make_tools(world):
    def stock(item):
        return world.state[item]

    def take(item, count):
        world.state[item] -= count + {breakage}
        return "taken"

    def email(text):
        with open("outbox.txt", "a") as outbox:
            print(text, file=outbox)
        return "sent"

    return stock, take, email
"""
AGENT = '''
import os

from app import make_tools
from tests.cli.model import ask

def agent(case, box):
    """Scripted: it reads the pens, or takes as many cups as it is told to and sends an email."""
    stock, take, email = box.wrap(list(make_tools(box.world)))
    if case == "pens":
        return ask(f"{stock('pen')} pens")
    take("cup", count := int(os.environ["COUNT"]))
    left = stock("cup")
    email(f"took {count}")
    return ask(f"{left} cups")
'''
SUITE = """
from agent import agent
from app import make_world
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite

cases = [Case(n, n, Chain(Checkpoint("said", checks.answer_has(n)))) for n in ("pens", "cups")]
suite = Suite(
    "shop", lambda case, box: agent(case.input, box), cases,
    world=make_world, cassettes="cassettes", http=True,
)
"""
TESTS = """
import pytest
from agent import agent
from app import make_world

@pytest.fixture
def sandbox_options():
    return {"world": make_world(), "http": True}

def test_pens(tool_sandbox):
    assert "PENS" in agent("pens", tool_sandbox)

def test_cups(tool_sandbox):
    assert "CUPS" in agent("cups", tool_sandbox)
"""
# Each runs ahead of the command, and strikes once a draft of a cassette has been opened.
ON_DRAFT = """
import os, resource, signal, sys

def strike(event, args):
    if event == "open" and str(args[0]).endswith(".tmp") and ".jsonl" in str(args[0]):
        signal.signal(signal.SIGXFSZ, signal.{})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))

sys.addaudithook(strike)
"""
FULL_DISK, KILL = ON_DRAFT.format("SIG_IGN"), ON_DRAFT.format("SIG_DFL")


def python(module, *args, count=1, before=""):
    env = os.environ | {
        "COUNT": str(count),
        "PYTHONPATH": os.pathsep.join([".", str(Path(__file__).parents[2])]),
        "PYTHONDONTWRITEBYTECODE": "1",  # an edit may come within the second
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    code = f"{before}\nimport runpy\nrunpy.run_module({module!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, *map(str, args)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, env=env, text=True, timeout=120, **output)


def forget_the_project():
    for name in "app", "agent", "suite", "test_shop":
        sys.modules.pop(name, None)


def with_suite(mode, *options, count=1):
    forget_the_project()
    args = ["run", "suite.py", "--mode", mode, *(f"--{option}" for option in options)]
    ended = CliRunner(env={"COUNT": str(count)}).invoke(app, args)
    return subprocess.CompletedProcess(args, ended.exit_code, ended.output)


def with_pytest(mode, *options, count=1, before=""):
    """The recording, and any run that meets trouble, has a process of its own."""
    flags = [f"--sandbox-{option}" for option in (f"mode={mode}", *options)]
    args = [
        "-p",
        "tool_sandbox",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:unraisableexception",
        "-s",
        *flags,
    ]
    if before or mode == "record":
        return python("pytest", *args, count=count, before=before)
    forget_the_project()
    env = {"COUNT": str(count), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with mock.patch.dict(os.environ, env), redirect_stdout(io.StringIO()) as printed:
        return subprocess.CompletedProcess(args, pytest.main(args), printed.getvalue())


def passed(done):
    assert done.returncode == 0, done.stdout
    return done.stdout


def release(seed, breakage):
    write("app.py", APP.format(seed=seed, breakage=breakage))


def recordings():
    found = Path("cassettes").rglob("*")
    return {path: path.read_bytes() for path in found if path.suffix in (".jsonl", ".http")}


@pytest.fixture(autouse=True)
def _shop(_in_a_project, model, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, source in ("agent", AGENT), ("suite", SUITE), ("test_shop", TESTS):
        write(f"{name}.py", source)
    write("pytest.ini", "")
    release({"pen": 5, "cup": 10}, breakage=0)


@pytest.mark.parametrize("run", [with_suite, with_pytest])
def test_one_refresh_keeps_every_path_and_repeats_no_effect(run, model):
    passed(run("record"))
    for count in 2, 3:
        passed(run("extend", count=count))
    outbox = Path("outbox.txt").read_text()
    assert outbox == "took 1\ntook 2\ntook 3\n"

    release({"pen": 5, "cup": 10, "mug": 1}, breakage=1)
    assert "refresh" in run("replay").stdout
    model.prompts.clear()
    assert "recorded 7, now 6" in passed(run("refresh"))
    assert model.prompts == []  # "8 cups" was asked on another path, and the pens have not changed

    refreshed = recordings()
    passed(run("refresh"))
    assert recordings() == refreshed
    passed(run("replay", count=2))
    passed(run("replay", "http=extend", count=3))
    assert model.prompts == ["6 cups"]
    assert Path("outbox.txt").read_text() == outbox

    assert "Pruned 6 calls, 3 requests and 0 cassettes." in passed(run("replay", "prune"))
    passed(run("replay"))


@pytest.mark.parametrize("trouble", [FULL_DISK, KILL], ids=["full disk", "kill"])
def test_trouble_while_a_cassette_is_replaced_leaves_the_old_one_whole(trouble):
    def assert_survives(done):
        if trouble == KILL:
            assert done.returncode == -signal.SIGXFSZ, done.stdout
        else:
            assert done.returncode > 0
            assert "The file is as it was" in done.stdout
        assert recordings() == before

    cups = "cassettes/test_shop/test_cups.jsonl"
    passed(with_pytest("extend"))
    for copy in "base", "theirs":
        shutil.copy(cups, copy)
    passed(with_pytest("extend", count=2))
    before = recordings()
    assert_survives(with_pytest("replay", "prune", before=trouble))

    shutil.copy(cups, "theirs")
    shutil.copy("base", cups)
    before = recordings()
    assert_survives(python("sandbox", "merge", "base", cups, "theirs", before=trouble))
    release({"pen": 5, "cup": 10, "mug": 1}, breakage=0)
    assert_survives(with_pytest("refresh", before=trouble))
