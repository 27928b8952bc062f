import base64
import datetime as dt
import enum
import json
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox import Sandbox, SandboxError, faults
from tests.faults.broken import broken

MARKER = "...[truncated]"


class Side(enum.Enum):
    HOME = "home"


@dataclass
class Page:
    rows: list
    total: int


@given(st.text(max_size=60), st.integers(0, 60))
def test_a_character_budget_is_met_exactly(text, budget):
    step = broken(text, faults.truncate(chars=budget))
    if len(text) <= budget:
        assert (step.result, step.faults, step.cut) == (text, (), None)
    else:
        shown = max(0, budget - len(MARKER))
        assert step.result == (text[:shown] + MARKER)[:budget]
        assert (step.cut.unit, step.cut.total, step.cut.unseen) == (
            "chars",
            len(text),
            len(text) - shown,
        )


@given(st.text("aé€😀", min_size=45, max_size=60), st.integers(len(MARKER), 44))
def test_a_byte_budget_keeps_every_whole_character_that_fits(text, budget):
    step = broken(text, faults.truncate(bytes=budget))
    kept = step.result.removesuffix(MARKER)
    assert text.startswith(kept)
    assert len(step.result.encode()) <= budget < len((text[: len(kept) + 1] + MARKER).encode())
    assert (step.cut.unit, step.cut.shown) == ("bytes", len(kept.encode()))


def test_bytes_stay_bytes():
    assert broken(b"\xff" * 20, faults.truncate(bytes=16)).result == b"\xff\xff" + MARKER.encode()
    assert broken(b"\xff" * 16, faults.truncate(bytes=16)).faults == ()


def test_bytes_that_are_utf8_are_cut_between_characters():
    step = broken(("é" * 20).encode(), faults.truncate(bytes=17))
    assert (step.result.decode(), step.cut.shown, step.cut.total) == ("é" + MARKER, 2, 40)
    assert broken(("é" * 20).encode(), faults.truncate(chars=20)).faults == ()


@pytest.mark.parametrize(
    ("items", "seen"),
    [
        (["ab", "cd" * 20], "abcd" + MARKER),
        ([b"ab", b"cd" * 20], b"abcd" + MARKER.encode()),
        ([1, "cd" * 20], "[1, " + MARKER),
    ],
)
def test_a_stream_is_cut_as_one_text(items, seen):
    def stream():
        yield from items

    with Sandbox() as box:
        box.inject("stream", faults.truncate(bytes=18))
        assert list(box.wrap(stream)()) == [seen]


@pytest.mark.parametrize(
    ("unit", "whole", "shown"), [("chars", "x" * 100, 6), ("items", [0] * 100, 20)]
)
def test_under_two_budgets_the_step_counts_what_both_hid(unit, whole, shown):
    with Sandbox() as box:
        box.inject("tool", faults.truncate(**{unit: 50}))
        box.inject("*", faults.truncate(**{unit: 20}))
        box.wrap({"tool": lambda: whole})["tool"]()
    assert (box.trace[0].cut.total, box.trace[0].cut.shown) == (100, shown)


def test_under_budgets_in_two_units_the_step_counts_the_last():
    with Sandbox() as box:
        box.inject("tool", faults.truncate(items=10))
        box.inject("tool", faults.truncate(chars=20))
        box.wrap({"tool": lambda: [0] * 100})["tool"]()
    assert (box.trace[0].cut.unit, box.trace[0].cut.total) == ("chars", len(str([0] * 10)))


def test_a_set_is_cut_alike_in_every_run():
    assert broken({*"hgfedcba", 1}, faults.truncate(items=3)).result == {"a", "b", "c"}


def test_a_count_that_fails_is_not_taken_for_the_tools_error():
    with pytest.raises(SandboxError, match=r"count=split\) could not count.*'list'"):
        broken("one two three", faults.truncate(tokens=2, count=str.split))


def test_a_start_token_is_not_counted_as_shown():
    step = broken("x" * 30, faults.truncate(tokens=15, count=lambda text: len(text) + 1))
    assert (step.result, step.cut.shown) == (MARKER, 0)


def test_a_token_budget_uses_the_users_count():
    step = broken("one two three four", faults.truncate(tokens=2, count=lambda t: len(t.split())))
    assert step.result == "one two" + MARKER
    assert (step.cut.unit, step.cut.total, step.cut.shown) == ("tokens", 4, 2)


def test_data_is_cut_as_the_json_that_a_model_would_see():
    data = Page([{"é": Side.HOME, "on": dt.date(2026, 5, 1), "ids": {2, 1}}] * 2, 2)
    row = '{"é": "home", "on": "2026-05-01", "ids": [1, 2]}'
    text = f'{{"rows": [{row}, {row}], "total": 2}}'
    assert broken(data, faults.truncate(chars=len(text))).result == data
    assert broken(data, faults.truncate(chars=len(text) - 1)).result == text[:-15] + MARKER


def test_data_that_json_cannot_spell_is_cut_as_printed():
    assert broken({(1, 2): "x" * 30}, faults.truncate(chars=22)).result == "{(1, 2):" + MARKER


@pytest.mark.parametrize(
    ("whole", "cut", "unseen"),
    [
        ([1, 2, 3], [1, 2], 1),
        ((1, 2, 3), (1, 2), 1),
        ({3, 1, 2}, {1, 2}, 1),
        ([[1, 2, 3]] * 3, [[1, 2, 3]] * 2, 1),
        ({"a": [1, 2, 3, 4], "b": {"c": [1]}, "n": 5}, {"a": [1, 2], "b": {"c": [1]}, "n": 5}, 2),
        (Page([1, 2, 3], 3), Page([1, 2], 3), 1),
        (json.dumps({"rows": [1, 2, 3]}), '{"rows": [1, 2]}', 1),
    ],
)
def test_an_item_budget_keeps_the_shape(whole, cut, unseen):
    step = broken(whole, faults.truncate(items=2))
    assert (step.result, step.cut.unit, step.cut.unseen) == (cut, "items", unseen)


@pytest.mark.parametrize(
    "result", [[1, 2], "plain text", "[1,2]", 7, None, {"a": 1, "b": 2, "c": 3}]
)
def test_an_item_budget_leaves_what_has_no_more_rows(result):
    step = broken(result, faults.truncate(items=2))
    assert (step.result, step.faults) == (result, ())


PNG = b"\x89PNG\r\n\x1a\n" + bytes(90)
ENCODED = base64.b64encode(PNG).decode()
IMAGES = [
    {"type": "image", "data": "A" * 99, "mimeType": "image/png"},
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 99}},
    {"type": "image_url", "image_url": {"url": "https://shop.example/" + "a" * 99}},
    {"type": "input_image", "image_url": f"data:image/png;base64,{ENCODED}"},
    {"type": "audio", "base64": "A" * 99, "mime_type": "audio/wav"},
    {"type": "resource", "resource": {"blob": "A" * 99, "mimeType": "application/pdf"}},
    {"image": {"format": "png", "source": {"bytes": bytes(99)}}},
    {"inline_data": {"mime_type": "image/png", "data": bytes(99)}},
    ENCODED,
    PNG,
]
TEXTS = [str, lambda text: {"type": "text", "text": text}, lambda text: {"text": text}]


@pytest.mark.parametrize("image", IMAGES, ids=range(len(IMAGES)))
@pytest.mark.parametrize("unit", ["chars", "bytes"])
def test_beside_an_image_only_the_text_is_cut(image, unit):
    for text in TEXTS:
        for frame in list, tuple, lambda blocks: {"content": blocks, "is_error": False}:
            whole = frame([text("a" * 10), image, text("b" * 30), text("c"), image])
            step = broken(whole, faults.truncate(**{unit: 26}))
            assert step.result == frame([text("a" * 10), image, text("bb" + MARKER), image])
            assert (step.cut.total, step.cut.shown) == (41, 12)
            assert broken(whole, faults.truncate(**{unit: 41})).faults == ()
    step = broken({"caption": "a" * 30, "picture": image}, faults.truncate(**{unit: 15}))
    assert step.result == {"caption": "a" + MARKER, "picture": image}
    assert broken([image], faults.truncate(**{unit: 0})).faults == ()


def test_a_frameworks_own_image_is_not_cut():
    agents, messages = pytest.importorskip("agents"), pytest.importorskip("pydantic_ai.messages")
    picture = pytest.importorskip("PIL.Image").new("1", (1, 1))
    url = "https://shop.example/bat.png"
    for text, image in (
        (str, messages.BinaryContent(bytes(99), media_type="image/png")),
        (str, messages.ImageUrl(url)),
        (str, picture),
        (lambda text: agents.ToolOutputText(text=text), agents.ToolOutputImage(image_url=url)),
    ):
        step = broken([text("a" * 30), image], faults.truncate(chars=15))
        assert step.result == [text("a" + MARKER), image]


def test_rows_that_only_name_files_are_text():
    rows = [{"type": "file", "path": "a.txt", "url": "https://shop.example/a.txt"}] * 3
    assert broken(rows, faults.truncate(chars=16)).result == "[{" + MARKER


NAMES, DESCRIBED = ["a", "b", "c"], [{"name": name, "type": "int"} for name in "abc"]
TABLES = [
    lambda rows: {"columns": NAMES, "rows": rows},
    lambda rows: {"labels": NAMES, "values": rows, "count": 3},
    lambda rows: {"columns": DESCRIBED, "types": ["int"] * 3, "data": rows},
    lambda rows: {"schema": {"fields": DESCRIBED}, "rows": [{"f": row} for row in rows]},
    lambda rows: {"columnNames": NAMES, "rows": [dict(zip(NAMES, r, strict=True)) for r in rows]},
    lambda rows: {"columns": NAMES, "index": [str(row[0]) for row in rows], "data": rows},
    lambda rows: {"result": {"header": tuple(NAMES), "rows": [*map(tuple, rows)]}},
    lambda rows: {name: [row[n] for row in rows] for n, name in enumerate(NAMES)},
    lambda rows: json.dumps({"columns": NAMES, "rows": rows}),
    lambda rows: (NAMES, rows),
]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_of_a_table_only_the_rows_are_cut(table, count):
    rows = [[n, n, n] for n in range(count)]
    for budget in 0, 1, 2:
        step = broken(table(rows), faults.truncate(items=budget))
        assert (step.result, bool(step.faults)) == (table(rows[:budget]), budget < count)


def test_columns_with_no_rows_beside_them_are_the_rows():
    assert broken({"columns": NAMES}, faults.truncate(items=2)).result == {"columns": ["a", "b"]}
    assert broken({"columns": NAMES, "rows": []}, faults.truncate(items=2)).faults == ()


@pytest.mark.parametrize("fault", [faults.truncate(chars=1), faults.truncate(items=0)], ids=repr)
def test_an_error_is_not_cut(fault):
    step = broken(KeyError("a long message"), fault)
    assert (step.error.args, step.faults) == (("a long message",), ())
