"""No call is dropped or doubled in silence, however a program keeps its log."""

import json
from pathlib import Path

import pytest

from sandbox import Trace
from tests.cli.command import refusal, sandbox
from tests.transcripts.formats import (
    CALLS,
    asks,
    chat,
    otlp_of,
    responses,
    save,
    span,
    tells,
    tool_attributes,
)

USER, LAST = chat()[0], chat()[-1]
CONVERSE = json.loads(
    Path(__file__).with_name("logs").joinpath("strands-messages.json").read_text()
)


def imported(*records):
    """Each run's calls, and all that the command said of them."""
    log = save("".join(json.dumps(record) + "\n" for record in records), "log.jsonl")
    result = sandbox("import", log, "--out", "out", "--json", "--force")
    runs = json.loads(result.stdout)["runs"]
    calls = [[(s.tool, s.args, s.result) for s in Trace.load(run["trace"])] for run in runs]
    return calls, result.stderr + "\n".join(note for run in runs for note in run["notes"])


def exchanges(messages=None):
    """One request and one response a turn."""
    messages = messages or chat()
    for end in range(1, len(messages), 2):
        yield {"messages": messages[:end]}, {"choices": [{"message": messages[end]}]}


def test_runs_of_two_formats_share_a_log():
    reply = {"output": {"message": CONVERSE[-1]}}
    converse = {"input": {"inputBodyJson": {"messages": CONVERSE[:-1]}}, "output": {"body": reply}}
    (first, second), notes = imported({"messages": chat()}, converse)
    assert (first, [result for *_, result in second], notes) == (
        CALLS,
        ["100", "5", "paid", None],
        "",
    )


@pytest.mark.parametrize(
    "records",
    [
        [{"request": asked, "response": told} for asked, told in exchanges()],
        [{"inputs": asked, "outputs": told} for asked, told in exchanges()][::-1],
        [asked | told for asked, told in exchanges()],
        [side for pair in exchanges() for side in pair],
        [{"values": {"messages": chat()[:end]}} for end in range(1, 9)],
    ],
    ids=["pairs", "newest first", "merged", "a line each", "snapshots"],
)
def test_a_log_of_every_request_is_one_run(records):
    calls, notes = imported(*records)
    assert calls == [CALLS]
    assert "that another continues" in notes
    assert Path("out/log.answer.txt").read_text() == LAST["content"]


@pytest.mark.parametrize("output", [chat(), chat()[1:]], ids=["whole", "new"])
def test_inputs_and_outputs_are_one_run(output):
    record = {"inputs": {"messages": [USER]}, "outputs": {"messages": output}}
    assert imported(record) == ([CALLS], "")


def test_responses_that_name_the_one_before_are_one_run():
    items = [item for item in responses()["input"][1:] if item["type"] != "reasoning"]
    inputs, outputs = ["Pay 30.", *([i] for i in items[1::2])], items[::2] + responses()["output"]
    records = [
        {
            "request": {"input": given, "previous_response_id": n and f"resp_{n - 1}"},
            "response": {"id": f"resp_{n}", "object": "response", "output": [output]},
        }
        for n, (given, output) in enumerate(zip(inputs, outputs, strict=True))
    ]
    assert imported(*records) == ([CALLS], "")


def test_calls_that_a_trimmed_history_repeats_are_pointed_out():
    key = "call_0123456789abcdef"
    turn = [asks((key, "one", {})), tells(key, "1")]
    records = [{"messages": m, "response": LAST} for m in ([USER, *turn], [*turn, USER])]
    assert "it repeats calls of run 1" in imported(*records)[1]


def test_a_message_that_was_logged_twice_counts_once():
    call = asks(("a", "one", {})) | {"id": "m1"}
    calls, notes = imported(USER, call, call, tells("a", "1"))
    assert (calls, notes) == ([[("one", {}, "1")]], "left out: 1 message that was logged twice")


def test_a_message_in_many_envelopes_is_read():
    call = asks(("a", "one", {}))
    for _ in range(60):
        call = {"message": call}
    assert imported(call, tells("a", "1"))[0] == [[("one", {}, "1")]]


def test_a_run_beside_a_request_is_kept_only_if_it_has_calls_of_its_own():
    helper = chat([("search", {}, "found")])
    calls, _ = imported({"messages": chat(), "new": chat()[1:], "helper": {"log": helper}})
    assert calls == [CALLS, [("search", {}, "found")]]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"conversations": [{"from": "function_call", "value": "{}"}]}, "'record 2' is in no"),
        ({"choices": [{"delta": {"tool_calls": [{"id": "c"}]}}]}, "'record 2' is in no"),
        ([USER | {"toolInvocations": [{"toolName": "f"}]}], "'tool_invocations' is in no"),
        ([USER | {"content": [{"type": "action", "name": "f", "args": {}}]}], "'action' is in no"),
        ([LAST | {"tool_calls": [{"name": "f", "kwargs": {"a": 1}}]}], 'are under "kwargs"'),
        (otlp_of(span("s", 1, 2, {"traceloop.span.kind": "tool"})), "traceloop"),
    ],
    ids=range(6),
)
def test_a_call_in_an_unknown_format_is_refused_by_name(record, cause):
    assert cause in refusal("import", save([{"messages": chat()}, record]), "--out", "out")


@pytest.mark.parametrize(
    ("records", "note"),
    [
        ([{"messages": chat()}, {"turns": ["hello"]}], "left out 1 record with no messages"),
        ([*chat(), LAST | {"content": "<tool_call>{}</tool_call>"}], "wrote as text"),
        ([*chat(), {"type": "web_search_call", "id": "ws"}], "not a function tool"),
    ],
    ids=range(3),
)
def test_what_is_left_out_is_named(records, note):
    calls, notes = imported(*records)
    assert calls == [CALLS]
    assert note in notes


def model_span(id, history, reply):
    texts = {"gen_ai.input.messages": history, "gen_ai.output.messages": [reply]}
    attributes = {name: json.dumps(value) for name, value in texts.items()}
    return span(id, len(history), len(history) + 1, {"gen_ai.operation.name": "chat"} | attributes)


def test_calls_are_found_in_the_models_spans_where_tools_have_none():
    calls = [{"type": "tool_call", "id": n, "name": n, "arguments": {"n": 1}} for n in "ab"]
    results = [{"type": "tool_call_response", "id": n, "response": n.upper()} for n in "ab"]
    history = [USER, {"role": "assistant", "parts": calls}, {"role": "tool", "parts": results}]
    spans = [model_span("first", history[:1], history[1]), model_span("second", history, LAST)]
    assert imported(otlp_of(*spans))[0] == [[("a", {"n": 1}, "A"), ("b", {"n": 1}, "B")]]
    calls, notes = imported(otlp_of(*spans, span("tool", 1, 2, tool_attributes("a", None))))
    assert calls == [[("a", {"n": 1}, "A"), ("b", {"n": 1}, "B")]]
    assert "a call to b has no tool span" in notes


@pytest.mark.parametrize(
    "content",
    [
        {"gen_ai.tool.call.arguments": '{"text": "cut sho', "gen_ai.tool.call.result": "ok"},
        {"gen_ai.tool.call.arguments": "[REDACTED]", "gen_ai.tool.call.result": "[REDACTED]"},
        {"gcp.vertex.agent.tool_call_args": "{}", "gcp.vertex.agent.tool_response": "{}"},
    ],
    ids=range(3),
)
def test_arguments_that_an_exporter_withheld_are_not_taken_for_the_calls_own(content):
    _, notes = imported(otlp_of(span("s", 1, 2, tool_attributes("one", None) | content)))
    assert "has no logged arguments" in notes
