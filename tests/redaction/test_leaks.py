"""With no option and no key, no credential is in any file or on the console, however a run ends."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from tests.redaction import leaky

ROOT = Path(__file__).parents[2]
START = """
import os, signal
from sandbox import Sandbox, faults, verify
from tests.redaction.leaky import CHAIN, TOOLS, agent
"""


@pytest.fixture
def python(tmp_path):
    """Run Python in a folder, scan all that it printed and left there, and give what it printed."""

    def run(*args, status=0):
        env = os.environ | {"WEATHER_API_KEY": leaky.WEATHER, "PYTHONPATH": str(ROOT)}
        del env["TOOL_SANDBOX_KEY"]
        done = subprocess.run(
            [sys.executable, *args], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        printed = done.stdout + done.stderr
        assert done.returncode == status, printed
        files = [p for p in tmp_path.rglob("*") if p.is_file()]
        texts = {"the console": printed} | {p.name: p.read_text(errors="replace") for p in files}
        leaks = [
            (at, ln) for at, text in texts.items() for ln in text.splitlines() if leaky.MARK in ln
        ]
        assert leaks == []
        assert any("~redacted." in text for text in texts.values())
        return printed

    return run


def script(code):
    return "-c", START + dedent(code)


def test_the_app_does_spill_them_all():
    class Bare:
        def wrap(self, tools, writes):
            return tools

    answer = leaky.agent(Bare())
    spilled = leaky.PASSWORD, leaky.API_KEY, leaky.ACCESS, leaky.COOKIE, leaky.CLOUD, leaky.IN_FILE
    assert all(secret in answer for secret in spilled)


def test_a_run_in_each_mode_with_its_steps_score_and_trace(python):
    printed = python(
        *script("""
        for mode in "live", "record", "replay", "extend":
            with Sandbox("c.jsonl", mode=mode) as box:
                box.inject("read_file", faults.truncate(chars=30))
                answer = agent(box)
            score = CHAIN.score(box.trace, answer=answer)
            print(box.trace, list(box.trace), box.trace[-1], score, repr(score))
            box.trace.save(f"{mode}.jsonl")
        print(verify("c.jsonl", TOOLS | {"read_file": TOOLS["assume_role"]}, writes=["pay"]))
        """)
    )
    assert printed.count("Step(tool='pay'") == 8
    python("-m", "sandbox", "show", "c.jsonl")


def test_a_run_that_fails_on_a_miss(python):
    code = """
        for mode, amount in ("record", 10), ("replay", 20):
            with Sandbox("c.jsonl", mode=mode) as box:
                agent(box, amount)
    """
    assert "CassetteMiss" in python(*script(code), status=1)


def test_a_run_that_is_killed(python, tmp_path):
    code = """
        with Sandbox("c.jsonl", mode="record") as box:
            agent(box)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    python(*script(code), status=-signal.SIGKILL)
    [partial] = tmp_path.glob("*.partial")
    assert len(partial.read_text().splitlines()) == 1 + len(leaky.TOOLS)


@pytest.mark.parametrize("mode", ["live", "record"])
def test_a_suite_that_fails_with_its_results_and_every_report(python, tmp_path, mode):
    command = "-m sandbox run tests.redaction.leaky:suite --trials 2 --out r.jsonl --html r.html"
    python(*command.split(), "--junit", "r.xml", "--markdown", "r.md", "--mode", mode, status=1)
    assert len(list(tmp_path.glob("r.*"))) >= 4


def test_a_pytest_test_that_fails_with_its_locals_its_output_and_its_junit(python, tmp_path):
    code = """
        def test_it(tool_sandbox):
            answer = agent(tool_sandbox)
            print(answer)
            raise RuntimeError(answer)
    """
    (tmp_path / "test_it.py").write_text(START + dedent(code))
    options = "-m pytest -l --sandbox-mode=record --junitxml=r.xml -p no:cacheprovider"
    assert "RuntimeError: I typed ~redacted." in python("-B", *options.split(), status=1)
