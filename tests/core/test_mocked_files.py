"""A test mocks the file system for its own tools, and the cassette is saved all the same."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
from pathlib import Path
from unittest import mock
from sandbox import Sandbox

def double(n):
    return 2 * n

def triple(n):
    return 3 * n

def run(path, mode, n):
    with Sandbox(path, mode=mode) as box:
        tools = box.wrap([double, triple][:n], writes=[])
        return [tool(n) for tool in tools]

folder, targets = Path(sys.argv[1]), sys.argv[2:]
for number, target in enumerate(targets):
    for answer in (mock.DEFAULT, True, False):
        path = folder / f"{number}-{answer}" / "calls.jsonl"
        with mock.patch(target, return_value=answer):
            run(path, "record", 1)
            run(path, "extend", 2)
            assert run(path, "replay", 1) == [2], target
        assert (run(path, "replay", 1), run(path, "replay", 2)) == ([2], [4, 6]), target
        left = {each.suffix for each in path.parent.iterdir()}
        assert left <= {".jsonl", ".lock"}, (target, left)
"""

MOCKED = {
    "pathlib.Path": "exists open is_file mkdir unlink replace rename write_bytes read_bytes",
    "os": "replace rename remove unlink fsync makedirs mkdir listdir chmod",
    "os.path": "exists isfile isdir",
    "builtins": "open",
    "io": "open",
    "shutil": "copymode move",
    "tempfile": "TemporaryFile",
}


@pytest.mark.parametrize("holder", MOCKED)
def test_a_run_is_recorded_under_a_mock_of_any_file_function(tmp_path, holder):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    targets = [f"{holder}.{name}" for name in MOCKED[holder].split()]
    done = subprocess.run(
        [sys.executable, script, tmp_path, *targets], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
