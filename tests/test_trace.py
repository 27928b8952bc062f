"""Any trace can be saved, and shows its errors where their classes are not at hand."""

import functools
import json
import os
import subprocess
import sys
import textwrap

import pytest

from sandbox import Sandbox, SandboxError, Step, Trace
from tests.values.specimens import raised


class Unprintable(Exception):
    def __str__(self):
        raise AttributeError("message")


class Problems(Exception):
    def __len__(self):
        return 0


def noted(error, note):
    error.add_note(note)
    return error


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (TimeoutError(), "TimeoutError"),
        (noted(KeyError("k"), "row 7"), "KeyError: 'k'\nrow 7"),
        (ValueError("\ud800"), "ValueError: \\ud800"),
        (raised(compile, "1 +", "sum.py", "eval"), "SyntaxError: invalid syntax (sum.py, line 1)"),
        (SyntaxError("odd", ("sum.py", 1, "one", 5)), "SyntaxError: odd (sum.py, line 1)"),
        (Unprintable(), f"{__name__}.Unprintable"),
        (Problems("none"), f"{__name__}.Problems: none"),
    ],
    ids=lambda part: type(part).__name__,
)
def test_an_error_is_saved_with_its_class_message_and_notes_as_text(tmp_path, error, text):
    Trace([Step("tool", error=error, status="error")]).save(path := tmp_path / "trace.jsonl")
    assert json.loads(path.read_bytes().splitlines()[1])["error_text"] == text
    assert isinstance(Trace.load(path)[0].error, Exception)


def test_a_trace_is_never_saved_over_a_cassette(cassette):
    with Sandbox(cassette, mode="record") as box:
        box.wrap({"tool": lambda: 1})["tool"]()
    before = cassette.read_bytes()
    with pytest.raises(SandboxError, match="is not a trace"):
        box.trace.save(cassette)
    assert cassette.read_bytes() == before


def test_half_an_emoji_in_a_name_is_saved_spelled_out(tmp_path):
    with Sandbox() as box:
        box.wrap({"tool": lambda **args: 1})["tool"](**{"mood\ud83d": "\ud83d"})
    box.trace.save(path := tmp_path / "trace.jsonl")
    assert Trace.load(path)[0].args == {"mood\\ud83d": "\ud83d"}


@pytest.mark.parametrize("nest", [lambda x: [x], lambda x: {"in": x}])
def test_a_value_nested_too_deeply_is_only_named(tmp_path, nest):
    value = functools.reduce(lambda x, _: nest(x), range(5_000), 1)
    with Sandbox() as box:
        box.wrap({"echo": lambda value: value})["echo"](value)
    box.trace.save(path := tmp_path / "trace.jsonl")
    assert Trace.load(path)[0].result == {"!unstorable": type(value).__name__}


def refusal_under(limit, size, code, folder):
    """What a program says when a limit of the system stands in its way."""
    program = f"""
import resource
from sandbox import Sandbox, SandboxError, Step, Trace
resource.setrlimit(resource.{limit}, ({size}, {size}))
try:
{textwrap.indent(textwrap.dedent(code), "    ")}
except SandboxError as error:
    print(error)
"""
    command = [sys.executable, "-B", "-c", program]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_full_disk_leaves_the_old_trace_whole(tmp_path):
    Trace([Step("old")]).save(tmp_path / "t.jsonl")
    code = "Trace([Step('new', result='x' * 9000)]).save('t.jsonl')"
    assert "t.jsonl" in refusal_under("RLIMIT_FSIZE", 4096, code, tmp_path)
    assert Trace.load(tmp_path / "t.jsonl") == [Step("old")]
    assert [path.name for path in tmp_path.iterdir()] == ["t.jsonl"]


def test_a_line_of_a_gigabyte_is_refused_in_little_memory(tmp_path):
    Trace().save(tmp_path / "t.jsonl")
    os.truncate(tmp_path / "t.jsonl", 2**30)
    said = refusal_under("RLIMIT_AS", 600 * 2**20, "Trace.load('t.jsonl')", tmp_path)
    assert "line 2: the line is longer than the limit" in said


@pytest.mark.parametrize("double", ["[x, x]", "{'a': x, 'b': x}", "(x, x)"])
def test_a_value_that_doubles_thirty_times_is_refused_in_little_memory(tmp_path, double):
    code = f"""
        x = 1
        for _ in range(30):
            x = {double}
        tools = dict(give=lambda: x, take=lambda value, at=0: 1)
        for name, args, ignore in ("give", [], []), ("take", [x], []), ("take", [x], ["at"]):
            try:
                with Sandbox("c.jsonl", mode="record") as box:
                    box.wrap(tools, writes=[], ignore=ignore)[name](*args)
            except SandboxError as error:
                print(error)
            with Sandbox() as box:
                box.wrap(tools, ignore=ignore)[name](*args)
            box.trace.save("t.jsonl")
    """
    said = refusal_under("RLIMIT_AS", 600 * 2**20, code, tmp_path)
    assert said.count("past the limit of 67,108,864 bytes") == 3
