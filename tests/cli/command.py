"""Running the `sandbox` command in this process."""

import json
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from typer.testing import CliRunner

from sandbox._cli import app


def sandbox(*args, status=0):
    """The command's result. An expected error must come with no traceback."""
    __tracebackhide__ = True
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "Traceback" not in result.stderr
    return result


def as_json(*args, status=0):
    return json.loads(sandbox(*args, "--json", status=status).stdout)


def refusal(*args):
    return sandbox(*args, status=2).stderr


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(text), encoding="utf-8")
    return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder, whose modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "160")
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        found = vars(sys.modules[name])
        if str(tmp_path) in f"{found.get('__file__')}{found.get('__path__')}":
            del sys.modules[name]
