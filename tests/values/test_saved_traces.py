"""Any trace can be saved, and shows its errors where their classes are not at hand."""

import json

import pytest

from sandbox import Step, Trace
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
