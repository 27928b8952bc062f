"""Which result belongs to which call, and what is left out when that is not known."""

import pytest

from sandbox import Sandbox, Trace
from tests.cli.command import as_json, refusal
from tests.transcripts.formats import asks, otlp_of, save, span, tells, tool_attributes

USER = {"role": "user", "content": "Hello?"}


class Import:
    def __init__(self, content, *options):
        (run,) = as_json("import", save(content), "--out", "out", "--writes=pay", *options)["runs"]
        self.notes, self.answer = "\n".join(run["notes"]), run["answer"]
        self.trace, self.cassette = Trace.load(run["trace"]), run["cassette"]
        self.results = [step.result for step in self.trace]
        with Sandbox(self.cassette) as box:
            self.recorded = [call.tool for call in box.unused]


def test_results_in_another_order_are_paired_by_id():
    run = Import([asks(("a", "one", {}), ("b", "two", {})), tells("b", "2"), tells("a", "1")])
    assert run.results == ["1", "2"]


@pytest.mark.parametrize("id", ["same", None, ""])
def test_one_turn_with_a_shared_or_missing_id_is_paired_by_name_and_then_in_order(id):
    calls = asks((id, "one", {"n": 1}), (id, "two", {}), (id, "one", {"n": 3}))
    named = [tells(id, "2", name="two"), tells(id, "1", name="one"), tells(id, "3", name="one")]
    assert Import([calls, *named]).results == ["1", "2", "3"]
    assert Import([calls, *(tells(id, n) for n in "123")], "--force").results == ["1", "2", "3"]


def test_an_unanswered_call_does_not_take_the_result_of_a_later_one_with_its_id():
    run = Import([asks(("a", "one", {})), USER, asks(("a", "two", {})), tells("a", "2")])
    assert [(step.result, step.status) for step in run.trace] == [(None, "error"), ("2", "ok")]
    assert run.recorded == ["two"]
    assert "call 1, one, has no logged result" in run.notes


@pytest.mark.parametrize("ids", [(None, None), ("a", "b")])
def test_a_result_that_either_of_two_calls_may_own_is_refused(ids):
    log = save([asks((ids[0], "one", {}), (ids[1], "two", {})), tells(None, "?")])
    assert "no id" in refusal("import", log, "--out", "out")


def test_a_result_with_no_id_answers_the_only_call_that_it_can():
    calls = asks(("a", "one", {}), ("b", "two", {}))
    assert Import([calls, tells(None, "2", name="two"), tells(None, "1")]).results == ["1", "2"]


def test_the_cassette_ends_before_an_unanswered_write_and_the_trace_goes_on():
    read = [asks(("a", "balance", {})), tells("a", "100")]
    run = Import([*read, asks(("b", "pay", {})), USER, *read])
    assert run.recorded == ["balance"]
    assert [step.tool for step in run.trace] == ["balance", "pay", "balance"]
    assert "may have written" in run.notes


def test_a_read_in_one_turn_with_a_write_is_recorded_in_order_with_a_note():
    run = Import([asks(("a", "pay", {}), ("b", "balance", {})), tells("a", ""), tells("b", "70")])
    assert run.recorded == ["pay", "balance"]
    assert "call 2, balance, shares a turn with a write" in run.notes


def test_a_result_with_no_call_is_refused():
    answered = [asks(("a", "one", {})), tells("a", "1")]
    assert "the id 'z'" in refusal("import", save([tells("z", "0"), *answered]), "--out", "out")
    message = refusal("import", save([*answered, tells("a", "again")]), "--out", "other")
    assert "message 3: this result answers no open call with the id 'a'" in message


def test_text_before_the_last_call_is_not_the_answer():
    said = {"role": "assistant", "content": "Let me look."}
    assert Import([said, asks(("a", "one", {})), tells("a", "1")]).answer is None


def test_legacy_custom_garbled_and_hosted_calls():
    run = Import(
        [
            {"role": "assistant", "function_call": {"name": "old", "arguments": ""}},
            {"role": "function", "name": "old", "content": "1"},
            {"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "SELECT 1"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "2"},
            {"type": "function_call", "call_id": "d", "name": "cut", "arguments": '{"a": '},
            {"type": "function_call_output", "call_id": "d", "output": "3"},
            {"type": "web_search_call", "id": "ws"},
        ]
    )
    assert [step.args for step in run.trace] == [{}, {"input": "SELECT 1"}, {"*args": '{"a": '}]
    assert run.results == ["1", "2", "3"]
    assert "1 web_search_call" in run.notes


def anthropic_call(*results):
    use = {"type": "tool_use", "id": "t", "name": "one", "input": {}}
    told = [{"type": "tool_result", "tool_use_id": "t", **result} for result in results]
    return [{"role": "assistant", "content": [use]}, {"role": "user", "content": told}]


@pytest.mark.parametrize("mark", [{"is_error": True}, {"status": "failed"}])
def test_a_result_marked_as_an_error_is_raised_on_replay(mark):
    run = Import(anthropic_call({"content": "no such row", **mark}))
    assert run.trace[0].status == "error"
    with Sandbox(run.cassette) as box, pytest.raises(RuntimeError, match=r"^no such row$"):
        box.wrap_dispatcher(lambda name, args: None)("one", {})


def test_several_parts_stay_a_list_and_an_interim_result_is_not_the_outcome():
    parts = [{"type": "text", "text": "a chart"}, {"type": "image", "source": {"data": "AA=="}}]
    run = Import(anthropic_call({"content": "wait", "status": "running"}, {"content": parts}))
    assert run.results == [parts]


def tool_span(tool, start, end, result="ok", **more):
    return span(f"{tool}{start}", start, end, tool_attributes(tool, {}, result), **more)


def test_each_trace_is_a_run_and_a_span_sent_twice_counts_once():
    first, second = tool_span("one", 1, 3, trace="aa"), tool_span("two", 5, 6, trace="bb")
    unrelated = span("http", 0, 1, {"http.route": "/health"}, trace="cc")
    save(otlp_of(second, first, first, unrelated))
    runs = as_json("import", "run.json", "--out", "out", "--name", "trace_id")["runs"]
    assert [(run["name"], run["calls"]) for run in runs] == [("aa", 1), ("bb", 1)]
    assert Trace.load(runs[0]["trace"])[0].seconds == 2


def test_structured_attributes_keep_their_types():
    values = [{"intValue": "7"}, {"doubleValue": 1.5}, {"boolValue": True}, {}]
    result = {
        "kvlistValue": {"values": [{"key": "k", "value": {"arrayValue": {"values": values}}}]}
    }
    assert Import(otlp_of(tool_span("one", 1, 2, result))).results == [{"k": [7, 1.5, True, None]}]


@pytest.mark.parametrize(
    ("kind", "message", "expected"),
    [
        ("TimeoutError", "too slow", TimeoutError("too slow")),
        ("KeyError", "'k'", KeyError("k")),
        ("shop.Denied", "no", RuntimeError("shop.Denied: no")),
        ("SystemExit", "no", RuntimeError("SystemExit: no")),
        ("UnicodeDecodeError", "no", RuntimeError("UnicodeDecodeError: no")),
    ],
)
def test_a_failed_span_keeps_its_class_only_if_that_is_a_built_in_error(kind, message, expected):
    attributes = {**tool_attributes("one", {}), "error.type": kind}
    run = Import(otlp_of(span("s", 1, 2, attributes, status={"code": 2, "message": message})))
    assert repr(run.trace[0].error) == repr(expected)


def test_spans_without_content_can_be_scored_but_not_replayed():
    run = Import(otlp_of(span("s", 1, 2, tool_attributes("one", None))))
    assert ([step.status for step in run.trace], run.recorded) == (["ok"], [])
    assert "has no logged arguments" in run.notes


def test_reads_that_overlapped_a_write_are_not_recorded():
    times = [("before", 0, 1), ("early", 1, 4), ("pay", 3, 6), ("late", 5, 8), ("after", 6, 9)]
    assert Import(otlp_of(*(tool_span(*t) for t in times))).recorded == ["before", "pay", "after"]


def test_the_cassette_ends_before_two_writes_whose_order_is_unknown():
    times = [("before", 0, 1), ("pay", 1, 4), ("pay", 3, 6), ("after", 7, 8)]
    assert Import(otlp_of(*(tool_span(*t) for t in times))).recorded == ["before"]


def test_a_tool_span_inside_another_is_part_of_it_and_cannot_hide_a_write():
    between = span("agent", 2, 5, {}, parent="checkout1")
    spans = otlp_of(tool_span("checkout", 1, 6), between, tool_span("pay", 3, 4, parent="agent"))
    assert "checkout calls pay" in refusal("import", save(spans), "--out", "out", "--writes=pay")
    assert [step.tool for step in Import(spans, "--writes=checkout").trace] == ["checkout"]
