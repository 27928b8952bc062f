import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import CassetteError, CassetteMiss
from sandbox._http import file, upkeep
from tests.http.clients import ask, fetch, http_file, offline, record, replay
from tests.http.stub import Raw

DAMAGE = {
    "line 2: a merge conflict": lambda text: text.replace(b"\n", b"\n<<<<<<< ours\n", 1),
    "line 2: .*cut short": lambda text: text[:-20],
    "line 1: .*not an HTTP file": lambda text: text.partition(b"\n")[2],
    "line 1: .*UTF-8": lambda text: text.decode().encode("utf-16"),
    "format 9.*upgrade": lambda text: text.replace(b'"format":', b'"format":9'),
    "only one of": lambda text: text.replace(b'"status"', b'"text":"x","status"'),
    "nested too": lambda text: text.replace(b'"scripted"', b"[" * 200 + b"]" * 200),
    "nested too deeply": lambda text: text.replace(b'"scripted"', b"[" * 200_000),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_named_and_never_overwritten(message, stub, cassette):
    record(cassette, stub, "a")
    damaged = DAMAGE[message](http_file(cassette).read_bytes())
    http_file(cassette).write_bytes(damaged)
    with pytest.raises(CassetteError, match=message):
        record(cassette, stub, "a")
    assert http_file(cassette).read_bytes() == damaged


def test_a_file_saved_on_windows_reads_the_same(stub, cassette):
    record(cassette, stub, "a")
    path = http_file(cassette)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert replay(cassette, stub, "a") == ["Rao made 152."]


def converse(stub, turns):
    said = []
    for number in range(turns):
        said += [f"Question {number}: " + "how many runs did Rao make? " * 10]
        said += [ask(stub, *said)]
    return said


def test_a_long_conversation_takes_little_more_than_its_last_request(stub, cassette):
    stub.answer = lambda request: f"Answer {len(stub.requests)}: " + "he made 152. " * 20
    with offline(cassette, "record"):
        said = converse(stub, 30)
    assert http_file(cassette).stat().st_size < 3 * len(stub.requests[-1].body)
    with offline(cassette):
        assert converse(stub, 30) == said


def test_a_turn_whose_earlier_line_is_gone_is_refused(stub, cassette):
    with offline(cassette, "record"):
        converse(stub, 2)
    header, _, second = http_file(cassette).read_text().splitlines()
    http_file(cassette).write_text(f"{header}\n{second}\n")
    with pytest.raises(CassetteError, match=r"line 2: .* edited or removed"), offline(cassette):
        pass


def test_a_small_file_that_stands_for_gigabytes_is_refused(stub, cassette, monkeypatch):
    with offline(cassette, "record"):
        converse(stub, 9)
    monkeypatch.setattr(file, "_MAX_WHOLE_BYTES", http_file(cassette).stat().st_size)
    with pytest.raises(CassetteError, match="may add up to"), offline(cassette):
        pass


TEXTS = st.sampled_from(["^", "^^", "^1", "^2 x", "", "long " * 20, "long " * 20 + "^3"])
TREES = st.recursive(
    TEXTS | st.sampled_from([None, 1, 1.0, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.lists(TREES, max_size=3), TREES, TREES), min_size=2, max_size=4))
def test_any_exchanges_read_back_as_they_were_written(tmp_path, turns):
    exchanges = [
        file.Exchange(
            file.Request("POST", "http://a.test", json={"messages": ["hi", *more], "x": other}),
            file.Response(200, json=[reply]),
        )
        for more, other, reply in turns
    ]
    file.write(tmp_path / "a.http", exchanges)
    assert repr(file.read(tmp_path / "a.http")) == repr(sorted(exchanges, key=file.Exchange.place))


FORMAT_2 = """\
{"http":"tool-sandbox","format":2}
{"request":{"method":"POST","url":"http://127.0.0.1:9/chat","headers":{"content-type":"application/json"},"json":{"model":"small","messages":["Hi"]}},"response":{"status":200,"layout":"spaced","json":{"said":"Hello"}}}
{"like":"b89c4a3329","request":{"^":"^","json":{"model":"^","messages":["^1","Hello","^^Bye"]}},"response":{"status":200,"text":"^^_^"}}
"""


def test_format_2_is_frozen(cassette):
    http_file(cassette).write_text(FORMAT_2)
    with offline(cassette):
        replies = [
            fetch("http://127.0.0.1:9/chat", {"model": "small", "messages": messages})
            for messages in (["Hi"], ["Hi", "Hello", "^Bye"])
        ]
    assert replies == [b'{"said": "Hello"}', b"^_^"]


def test_a_token_that_format_2_left_in_clear_text_still_matches_by_value(cassette):
    url = "http://127.0.0.1:9/rows?token="
    line = {"request": {"method": "GET", "url": f"{url}made-up-1a"}, "response": {"status": 200}}
    http_file(cassette).write_text(f"{FORMAT_2}{json.dumps(line)}\n")
    with offline(cassette):
        assert fetch(f"{url}made-up-1a") == b""
    with pytest.raises(CassetteMiss), offline(cassette):
        fetch(f"{url}made-up-2b")


def test_a_file_shows_as_its_conversation(stub, cassette):
    replies = iter([("score", {"player": "Rao"}), "Rao made 152.", Raw({"up": True})])
    stub.answer = lambda request: next(replies)
    url, turns = f"{stub.url}/v1/chat/completions", [{"role": "user", "content": "Top\nscore?"}]
    with offline(cassette, "record"):
        turns += [json.loads(fetch(url, {"messages": turns}))["choices"][0]["message"]]
        fetch(url, {"messages": [*turns, {"role": "tool", "content": "152"}], "stream": True})
        fetch(f"{stub.url}/health")
    assert [line.replace(stub.url, "") for line in upkeep.show(http_file(cassette))] == [
        "trial 0",
        "  GET /health -> 200",
        '    reply: {"up":true}',
        "  POST /v1/chat/completions -> 200",
        "    user: Top\\nscore?",
        '    reply: score({"player": "Rao"})',
        "  POST /v1/chat/completions -> 200",
        "    stream: true",
        '    assistant: score({"player": "Rao"})',
        "    tool: 152",
        "    reply: Rao made 152.",
    ]


def test_a_merge_takes_each_sides_changes_and_tells_where_both_changed(sampler, tmp_path):
    base, ours, theirs = (tmp_path / name for name in ("base", "ours", "theirs"))
    record(base, sampler, "kept", "redone", "dropped")
    http_file(ours).write_bytes(http_file(base).read_bytes())
    record(ours, sampler, "ours", "both", mode="extend")
    record(theirs, sampler, "redone", "theirs", "both")
    file.extend(http_file(theirs), file.read(http_file(base))[:1])

    [note] = upkeep.merge(*map(http_file, (base, ours, theirs)))
    assert "another answer on each side" in note
    answers = replay(ours, sampler, "kept", "redone", "ours", "theirs", "both")
    assert answers == [f"answer {number}" for number in (1, 6, 4, 7, 5)]
    assert "dropped" not in http_file(ours).read_text()
