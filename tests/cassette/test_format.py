"""Format 1 stays readable for good, however the file was saved again."""

import datetime as dt
import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from sandbox import CassetteError, Sandbox
from sandbox._cassette import format
from sandbox._codec.tags import BY_NAME, CUSTOM
from tests.values import frozen
from tests.values.specimens import assert_same

FROZEN = frozen.PATH.read_bytes()
HEADER = b'{"cassette":"tool-sandbox","format":1}\n'
READ = b'{"tool":"poll","args":{},"result":"done"}\n'
WRITE = b'{"tool":"pay","args":{},"effect":"write","id":"w1","result":1}\n'
DOCS = Path(__file__).parents[2] / "docs"


def assert_replays(path):
    with frozen.sandbox(path) as box:
        tools = frozen.wrap(box)
        for value in frozen.ECHOED:
            assert_same(tools["echo"](value), value)
        assert dt.datetime.now(dt.UTC) == dt.datetime(2026, 5, 1, 9, tzinfo=dt.UTC)
        assert [tools["balance"]("bob"), tools["balance"]("ann")] == [5, 100]
        assert [tools["poll"](), tools["poll"]()] == ["queued", "done"]
        with pytest.raises(KeyError, match="'k'"):
            tools["lookup"]("k")

        whole, failing = tools["rows"](False), tools["rows"](True)
        assert [next(whole), next(whole), next(failing)] == [1, (2,), 1]
        with pytest.raises(StopIteration, match="end"):
            next(whole)
        with pytest.raises(TimeoutError, match="lost"):
            next(failing)

        assert tools["pay"](30, "dummy") == {"receipt": "~redacted.receipt.0123456789ab~"}
        assert tools["balance"]("ann") == 70
        assert tools["notify"]("ann@example.com") is None
        assert tools["legacy"]() == "effects unknown"
        assert [call for call in box.unused if find_spec("pytz") or "pytz" not in str(call)] == []


class TestTheFrozenCassette:
    def test_it_replays_to_the_right_values(self):
        assert_replays(frozen.PATH)

    def test_every_tag_that_it_uses_is_still_known(self):
        assert set(re.findall(r'\{"(![\w.]+)":', FROZEN.decode())) <= {*BY_NAME, CUSTOM}

    def test_this_release_writes_its_lines_with_the_same_bytes(self, cassette):
        cassette.write_bytes(re.sub(rb',"world":\{.*?\}', b"", FROZEN, count=1))
        with frozen.sandbox(cassette, mode="extend") as box:
            box.wrap({"new": lambda: 1}, writes=[])["new"]()
        assert cassette.read_bytes().splitlines()[1:-1] == FROZEN.splitlines()[1:]


def test_the_manual_names_every_tag_and_field():
    tags = (DOCS / "cassette-format.md").read_text(encoding="utf-8")
    assert set(re.findall(r"`(![\w.]+)`", tags)) == {*BY_NAME, CUSTOM}
    fields = re.findall(r"^\| `(\w+)`", (DOCS / "cassette-format.md").read_text("utf-8"), re.M)
    assert {*format.CassetteHeader.__struct_fields__, *format.Line.__struct_fields__} <= set(fields)


def each_line(rewrite):
    return b"".join(rewrite(json.loads(line)).encode() + b"\n" for line in FROZEN.splitlines())


SAVED_AGAIN = {
    "CRLF and a BOM": lambda: b"\xef\xbb\xbf" + FROZEN.replace(b"\n", b"\r\n"),
    "blank lines and indents": lambda: b"\n" + FROZEN.replace(b"\n", b" \n\t\n\n  "),
    "no last newline": FROZEN.rstrip,
    "spaced and escaped": lambda: each_line(lambda line: json.dumps(line).replace("!", "\\u0021")),
    "fields reordered": lambda: each_line(lambda line: json.dumps(dict(reversed(line.items())))),
}


@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_a_file_that_was_saved_again_reads_the_same(cassette, way):
    cassette.write_bytes(SAVED_AGAIN[way]())
    assert_replays(cassette)


def call(**fields):
    return json.dumps({"tool": "poll", "args": {}, **fields}).encode() + b"\n"


REFUSED = {
    "a newer format": (b'{"cassette":"tool-sandbox","format":99,"new":1}\n', 1, "upgrade"),
    "no format": (b'{"cassette":"tool-sandbox"}\n', 1, r'needs "format":\d'),
    "no header": (READ, 1, "not a cassette, which starts"),
    "a trace": (b'{"trace":"tool-sandbox","format":1}\n', 1, "not a cassette, which starts"),
    "a bad time": (HEADER.replace(b"}", b',"now":"noon"}'), 1, "not a time"),
    "UTF-16": ((HEADER + READ).decode().encode("utf-16"), 1, "not UTF-8"),
    "Windows-1252": (HEADER + READ.replace(b"done", b"caf\xe9"), 2, "not UTF-8"),
    "CR line endings": ((HEADER + READ).replace(b"\n", b"\r"), 1, "CR alone"),
    "a merge conflict": (HEADER + READ + b"<<<<<<< HEAD\n" + READ, 3, "merge conflict"),
    "a cut line": (HEADER + b"\n" + READ[:-5], 3, "cut short"),
    "pretty-printed": (HEADER + READ.replace(b",", b",\n  "), 2, "stays on one line"),
    "two calls on a line": (HEADER + READ.strip() + READ, 2, "stays on one line"),
    "NaN": (HEADER + call(result=float("nan")), 2, "not one JSON object"),
    "a second header": (HEADER + READ + HEADER, 3, "unknown field `cassette`"),
    "a misspelled field": (HEADER + call(reslut=1), 2, "unknown field `reslut`"),
    "a retyped field": (HEADER + call(result=1, after=7), 2, r"got `int` - at `\$.after`"),
    "positional arguments": (HEADER + call(result=1, args=[1]), 2, "arguments by name"),
    "no outcome": (HEADER + call(), 2, "needs one of"),
    "two outcomes": (HEADER + call(result=1, items=[]), 2, "needs one of"),
    "a stream that fails and returns": (
        HEADER + call(items=[], error=1, returned=1),
        2,
        "not fail",
    ),
    "a write moved down": (HEADER + call(result=1, after="w1") + WRITE, 2, "no earlier line"),
    "a write with no id": (HEADER + call(result=1, effect="write"), 2, 'an "id" of its own'),
    "an id used twice": (HEADER + WRITE + WRITE.replace(b":1}", b":2}"), 3, "another write"),
    "deep nesting": (HEADER + READ.replace(b'"done"', b"[" * 10**5), 2, "limit of 513 levels"),
}


@pytest.mark.parametrize("damage", REFUSED)
@pytest.mark.parametrize("mode", ["replay", "record"])
def test_a_damaged_file_is_refused_with_its_line_and_cause_and_kept(cassette, damage, mode):
    content, number, cause = REFUSED[damage]
    cassette.write_bytes(content)
    with (
        pytest.raises(CassetteError, match=rf"calls\.jsonl, line {number}: .*{cause}"),
        Sandbox(cassette, mode=mode),
    ):
        pass
    assert cassette.read_bytes() == content


@pytest.mark.parametrize("name", ["StopIteration", "StopAsyncIteration"])
def test_the_mark_of_a_streams_end_is_refused_as_its_error(cassette, name):
    error = {"!exception": [f"builtins:{name}", [], {}]}
    cassette.write_bytes(HEADER + call(tool="rows", args={"fail": True}, items=[], error=error))
    with pytest.raises(CassetteError, match=f"line 2: .*{name}"), Sandbox(cassette) as box:
        list(box.wrap(frozen.rows)(True))


def test_brackets_in_text_are_not_nesting(cassette):
    text = '\\"[{' * 1000
    cassette.write_bytes(HEADER + call(result=[text, [[]] * 1000]))
    with Sandbox(cassette) as box:
        assert box.wrap(frozen.poll)()[0] == text


def test_a_line_past_the_size_limit_is_neither_written_nor_read(cassette):
    with (
        pytest.raises(CassetteError, match="a cassette may hold 67,108,864"),
        Sandbox(cassette, mode="record") as box,
    ):
        box.wrap({"dump": lambda: "x" * 64 * 2**20}, writes=[])["dump"]()
    cassette.write_bytes(HEADER + b"x" * 64 * 2**20 + READ)
    with pytest.raises(CassetteError, match="line 2: the line is longer"), Sandbox(cassette):
        pass
