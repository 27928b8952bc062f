"""An import has every call, result and answer of its log, once, or it fails.

The shapes are those of the OpenAI and Google SDKs' types, the AI SDK, SWE-agent and Inspect.
"""

import itertools
import json
from pathlib import Path

import pytest

from sandbox import Trace
from sandbox._transcripts import TranscriptError, read_messages, read_transcripts
from sandbox.scoring import Run, checks
from tests.cli.command import as_json, refusal
from tests.transcripts.formats import (
    ANSWER,
    CALLS,
    anthropic,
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


def read(*records):
    """Each run's calls and answer."""
    runs = read_transcripts(save("".join(json.dumps(r) + "\n" for r in records), "log.jsonl"))
    return [
        ([(c.tool, c.args, c.outcome and c.outcome.result) for c in run.calls], run.answer)
        for run in runs
    ]


def refused(*records):
    with pytest.raises(TranscriptError) as caught:
        read(*records)
    return str(caught.value)


# Each dialect gives a run as its user's turn, then each call and its result, and then the answer.


def openai_chat(calls=CALLS, answer=ANSWER, told=tells):
    pairs = ([asks((f"c{n}", t, args)), told(f"c{n}", r)] for n, (t, args, r) in enumerate(calls))
    return [USER, *itertools.chain(*pairs), {"role": "assistant", "content": answer}]


def openai_responses(calls=CALLS, answer=ANSWER):
    run = responses(calls, answer)
    return [item for item in run["input"] + run["output"] if item.get("type") != "reasoning"]


def claude(calls=CALLS, answer=ANSWER):
    return anthropic(calls, answer)["messages"]


def interactions(calls=CALLS, answer=ANSWER):
    steps = [{"type": "user_input", "content": [{"type": "text", "text": "Pay 30."}]}]
    for n, (tool, args, result) in enumerate(calls):
        steps += [
            {"type": "function_call", "id": f"c{n}", "name": tool, "arguments": args},
            {"type": "function_result", "call_id": f"c{n}", "result": result},
        ]
    return [*steps, {"type": "model_output", "content": [{"type": "text", "text": answer}]}]


def gemini(calls=CALLS, answer=ANSWER):
    contents = [{"role": "user", "parts": [{"text": "Pay 30."}]}]
    for tool, args, result in calls:
        told = {"functionResponse": {"name": tool, "response": {"output": result}}}
        contents += [
            {"role": "model", "parts": [{"functionCall": {"name": tool, "args": args}}]},
            {"role": "user", "parts": [told]},
        ]
    return [*contents, {"role": "model", "parts": [{"text": answer}]}]


def ai_sdk(calls=CALLS, answer=ANSWER, kind="text"):
    messages = [USER]
    for n, (tool, args, result) in enumerate(calls):
        call = {"toolCallId": f"c{n}", "toolName": tool}
        told = call | {"type": "tool-result", "output": {"type": kind, "value": result}}
        messages += [
            {"role": "assistant", "content": [call | {"type": "tool-call", "input": args}]},
            {"role": "tool", "content": [told]},
        ]
    return [*messages, {"role": "assistant", "content": answer}]


def listed_ids(calls=CALLS, answer=ANSWER):
    def told(key, result):
        return {"role": "tool", "tool_call_ids": [key], "content": result}

    return openai_chat(calls, answer, told)


def camel_case(calls=CALLS, answer=ANSWER):
    """With each role outside the rest of its message, too."""
    messages = [("user", {"content": "Pay 30."})]
    for n, (tool, args, result) in enumerate(calls):
        call = {"type": "toolCall", "id": f"c{n}", "name": tool, "arguments": args}
        messages += [
            ("assistant", {"content": [call]}),
            ("toolResult", {"toolCallId": f"c{n}", "value": result}),
        ]
    messages.append(("assistant", {"content": answer}))
    return [{"role": role, "message": message} for role, message in messages]


DIALECTS = [
    camel_case,
    openai_chat,
    openai_responses,
    claude,
    interactions,
    gemini,
    ai_sdk,
    listed_ids,
]
each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
ENVELOPES = [
    lambda item: item,
    lambda item: {"timestamp": "10:00", "type": "response_item", "payload": item},
    lambda item: {"seq": 1, "event": {"anything": item, "level": "info"}},
    lambda item: {"level": "info", "message": json.dumps(item)},
    lambda item: {"node": {"messages": [item]}},
]
NOISE = [
    {"type": "turn_context", "payload": {"model": "small", "cwd": "/app"}},
    {"type": "event_msg", "payload": {"type": "agent_message", "message": ANSWER}},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "compacted", "payload": {"replacement_history": [USER]}},
]
WHOLE = [(CALLS, ANSWER)]
pytestmark = pytest.mark.filterwarnings("ignore:.*left out")


@each_dialect
def test_items_are_read_in_any_envelope_and_among_other_events(dialect):
    for wrap in ENVELOPES:
        assert read(*map(wrap, dialect())) == WHOLE
    for wrap, noise in itertools.product(ENVELOPES[:-1], NOISE):
        assert read(noise, *(e for item in dialect() for e in (wrap(item), noise))) == WHOLE


@each_dialect
@pytest.mark.parametrize("name", ["session_id", "threadId", "conversation_id"])
def test_the_lines_of_two_conversations_are_told_apart(dialect, name):
    other = [(tool, args, f"other {result}") for tool, args, result in CALLS]
    turns = zip(dialect(), dialect(other, "Other."), strict=True)
    lines = [{name: key, "payload": item} for turn in turns for key, item in zip("ab", turn)]  # noqa: B905
    assert read(*lines) == [(CALLS, ANSWER), (other, "Other.")]


LINKS = {
    "conversation": lambda name, n: {"conversation": name},
    "conversation object": lambda name, n: {"conversation": {"id": name}},
    "response": lambda name, n: {"previous_response_id": f"{name}{n - 1}"} if n else {},
    "interaction": lambda name, n: {"previous_interaction_id": f"{name}{n - 1}"} if n else {},
}
LAYOUTS = [
    lambda asked, told: [{"request": asked, "response": told}],
    lambda asked, told: [asked | told],
    lambda asked, told: [{"request": json.dumps(asked), "response": json.dumps(told)}],
]


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    ("dialect", "key"), [(openai_responses, "output"), (interactions, "steps")]
)
def test_requests_that_hold_only_what_is_new_are_chained(dialect, key, link):
    def exchanges(name, items):
        for n, (given, output) in enumerate(zip(items[::2], items[1::2], strict=True)):
            asked = {"model": "small", "input": [given] if n else "Pay 30."} | LINKS[link](name, n)
            yield asked, {"id": f"{name}{n}", key: [output]}

    other = [(tool, args, f"other {result}") for tool, args, result in CALLS]
    both = list(zip(exchanges("a", dialect()), exchanges("b", dialect(other)), strict=True))
    for layout in LAYOUTS:
        lines = [line for turn in both for exchange in turn for line in layout(*exchange)]
        assert read(*lines) == [(CALLS, ANSWER), (other, ANSWER)]
    assert read(*(side for turn in both for side in turn[0])) == WHOLE


def test_a_request_that_was_sent_again_counts_once():
    first = {"input": "Pay 30.", "id": "r0", "output": [openai_responses()[1]]}
    again = {"input": [openai_responses()[2]], "previous_response_id": "r0"}
    assert read(first, again, again | {"output": [LAST]}) == [(CALLS[:1], ANSWER)]


@each_dialect
def test_history_that_was_written_twice_counts_once(dialect):
    items = dialect()
    for end in range(1, len(items) + 1):
        assert read(items[:end] + items) == WHOLE
    assert read([item for end in range(len(items) + 1) for item in items[:end]]) == WHOLE


@pytest.mark.parametrize("dialect", [d for d in DIALECTS if d is not gemini])
def test_a_stretch_that_was_written_twice_is_known_by_its_ids(dialect):
    items = dialect()
    for start, end in itertools.combinations(range(len(items)), 2):
        assert read(items[:end] + items[start:]) == WHOLE


@each_dialect
def test_a_call_that_was_made_twice_counts_twice(dialect):
    twice = [CALLS[1]] * 2
    assert read(dialect(twice)) == read(chat(twice)) == [(twice, ANSWER)]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ({"type": "json", "value": {"left": 70}}, ({"left": 70}, "None")),
        ({"type": "content", "value": [{"type": "text", "text": "70"}]}, ("70", "None")),
        ({"type": "text", "text": "70"}, ("70", "None")),
        ({"type": "error-text", "value": "declined"}, (None, "declined")),
        ({"type": "error-json", "value": {"code": 7}}, (None, "{'code': 7}")),
        ({"type": "execution-denied", "reason": "not allowed"}, (None, "not allowed")),
    ],
)
def test_a_typed_output_is_its_value_or_its_error(output, expected):
    messages = ai_sdk(CALLS[:1])
    messages[2]["content"][0]["output"] = output
    (call,) = read_messages(messages).calls
    assert (call.outcome.result, str(call.outcome.error)) == expected


def test_an_attachment_is_resolved_or_named():
    sample = {"id": 1, "epoch": 1, "messages": chat([("read", {}, "attachment://5f")], "tc://6e")}
    attachments = {"5f": 'a "long"\ntext', "6e": ANSWER}
    found = read({"eval": {}, "samples": [sample | {"attachments": attachments}]})
    assert found == [([("read", {}, 'a "long"\ntext')], ANSWER)]
    assert "attachment://5f" in refused(sample)


def test_commentary_is_said_but_is_never_the_answer():
    def message(text, phase):
        content = [{"type": "output_text", "text": text}]
        return {"type": "message", "role": "assistant", "phase": phase, "content": content}

    aside, final = message("Adding 42 up.", "commentary"), message(ANSWER, "final_answer")
    blocks = [item["content"][0] | {"phase": item["phase"]} for item in (aside, final)]
    for ending in [aside, final], [final, aside], [{"role": "assistant", "content": blocks}]:
        response = {"object": "response", "output": ending}
        assert read(chat()[:-1] + ending) == read([*chat()[:-1], response]) == WHOLE
        assert checks.answer_lacks(42)(Run([], response))
        assert checks.said(42)(Run([], "", messages=[USER, response]))
    assert read([*chat()[:-1], aside]) == [(CALLS, None)]
    assert read([*chat(), {"role": "assistant", "channel": "analysis", "content": "Hm."}]) == WHOLE


@pytest.mark.parametrize("key", ["output", "response", "final_output"])
@pytest.mark.parametrize("history", ["messages", "input", "traj"])
def test_an_answer_beside_the_messages_is_read(history, key):
    for answer in ANSWER, LAST:
        assert read({history: chat()[:-1], key: answer}) == WHOLE
    assert read({history: chat(), key: "done"}) == WHOLE


@each_dialect
@pytest.mark.parametrize("wrap", ENVELOPES[:3])
def test_an_item_in_no_known_format_fails_the_import(dialect, wrap):
    key = read_messages(dialect()).calls[1].id
    unknown = {
        3: {"type": "action", "name": "pay", "args": {"amount": 30}, "id": "new"},
        4: {"type": "finished", "of": key, "data": "paid"} if key else None,
        7: {"type": "final", "text": ANSWER},
    }
    for index, item in unknown.items():
        items = dialect()
        items[index : index + 1] = [item] if item else items[index : index + 1]
        if item:
            assert f"message {index + 1}" in refused(*map(wrap, items))


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"messages": [USER, LAST], "tool_calls": [{"name": "pay", "args": {}}]}, "'tool_calls'"),
        ({"messages": [USER, LAST], "log": [{"tool": "pay", "args": {}, "result": 1}]}, "'log'"),
        ({"messages": chat()[:2], "results": {"call_1": "100"}}, "'results'"),
        ({"messages": chat()[:-1], "final_answer": ANSWER}, "'final_answer'"),
        ({"messages": chat()[:-1], "new": [LAST]}, "'new'"),
        ([*chat()[:-1], {"role": "assistant", "blocks": [{"text": ANSWER}]}], "'assistant'"),
        ([*chat()[:2], {"role": "tool", "tool_call_id": "call_1", "body": "100"}], "only body"),
        (
            [USER, LAST | {"tool_calls": [{"id": "a", "name": "f", "result": 1}]}],
            "tool_calls entry",
        ),
    ],
    ids=range(8),
)
def test_what_lies_beside_or_inside_a_message_unread_fails_the_import(record, named):
    assert named in refusal("import", save(record), "--out", "out")
    assert not Path("out").exists()


PLACES = [
    lambda items, field: [*items, field],
    lambda items, field: [*items, {"type": "event", "payload": field}],
    lambda items, field: [*items, {"role": "assistant", **field}],
    lambda items, field: [{"messages": items, **field}],
    lambda items, field: [{"messages": items}, field],
]
VALUES = [ANSWER, "done", 70, {"left": 70}, [{"part": "seventy"}]]


@each_dialect
@pytest.mark.parametrize("end", [2, -1], ids=["result", "answer"])
def test_whatever_may_be_the_missing_result_or_answer_is_read_or_fails_the_import(dialect, end):
    keys = "answer", "final_text", "result", "observation", "parsed", "assistant"
    fields = [{key: value} for key in keys for value in VALUES]
    for place, field in itertools.product(PLACES, fields):
        assert "is in no known format" in refused(*place(dialect()[:end], field))
    for place in PLACES[:3]:
        assert "is in no known format" in refused(*place(dialect()[:end], {"any": ANSWER}))


@each_dialect
@pytest.mark.parametrize("end", [2, -1, None])
def test_bookkeeping_after_a_run_fails_no_import_however_the_run_ended(dialect, end):
    events = [
        {"type": "token_count", "info": {"output_tokens": 7}, "timestamp": "2026-01-01 10:00"},
        {"type": "result", "subtype": "max_turns", "duration_ms": 5, "is_error": True},
        {"type": "summary", "summary": "Paying a bill"},
        {"type": "turn_aborted", "payload": {"reason": "the user pressed Escape"}},
        {"type": "message_in", "text": "Pay 30."},
    ]
    assert read(*dialect()[:end], *events) == read(*dialect()[:end])


@pytest.mark.parametrize(
    "log",
    [
        [*chat()[:1], chat()[1] | {"observation": "100"}, LAST],
        [*chat()[:2], {"role": "user", "tool_call_id": "call_1", "content": "100"}, LAST],
        [*chat()[:2], {"role": "tool", "tool_call_id": "call_1", "content": "", "data": "100"}],
        [USER, openai_responses()[1] | {"output": "100"}, LAST],
        [USER, LAST | {"parts": [{"type": "tool-pay", "toolCallId": "c", "input": {"n": 1}}]}],
        [USER, {"type": "step", "tool": "pay", "tool_input": {"amount": 30}}, LAST],
        [*chat(), {"type": "final", "text": "And that is all."}],
        [*chat()[:-1], *({"delta": d} for d in (LAST | {"content": "You "}, {"content": "won."}))],
    ],
    ids=range(8),
)
def test_a_call_a_result_or_an_answer_in_an_odd_place_fails_the_import(log):
    assert "message" in refused(*log)


def test_an_item_that_is_logged_as_it_begins_and_as_it_ends_is_one_call():
    user, call, result, answer = openai_responses(CALLS[:1])
    events = ({"type": f"item.{stage}", "item": call} for stage in ("added", "done"))
    assert read(user, *events, result, result, answer) == [(CALLS[:1], ANSWER)]


@pytest.mark.parametrize("wrap", ENVELOPES[:2])
def test_a_providers_own_tool_and_its_result_are_noted(wrap):
    call = {"type": "search_call", "call_id": "s", "arguments": {"query": "rates"}}
    result = {"type": "search_tool_result", "tool_use_id": "s", "content": [{"title": "Rates"}]}
    (run,) = read_transcripts(save([*map(wrap, [*chat()[:-1], call, result, LAST])]))
    assert run.notes == ["left out: 1 search_call, which is not a function tool"]


@each_dialect
def test_a_run_that_merely_stops_early_is_imported(dialect):
    settings = {
        "tools": [{"name": "balance", "parameters": {}}],
        "system": "Be brief.",
        "expected": {"actions": [{"name": "refund", "arguments": {}}]},
        "stats": {"tool_calls": 3},
    }
    assert read(settings | {"messages": dialect()[:3]}) == [(CALLS[:1], None)]
    assert read(settings | {"messages": dialect()[:2]}) == [([(*CALLS[0][:2], None)], None)]


def test_a_calls_own_arguments_and_trailing_reasoning_are_no_loss():
    args = {"order_id": "A1", "job": {"name": "n", "input": "i", "content": "c"}}
    call = {"id": 7, "function": {"name": "run", "arguments": args}}
    thought = {"type": "reasoning", "content": [{"type": "text", "text": "Hm."}]}
    log = [USER, {"role": "assistant", "tool_calls": [call]}, tells(7, "ok"), {"payload": thought}]
    assert read(*log) == [([("run", args, "ok")], None)]
    assert read({"messages": gemini(), "steps": gemini()[1:3]}) == WHOLE


def test_what_langchain_keeps_of_a_providers_own_tool_is_no_lost_call():
    kept = {"tool_outputs": [{"type": "web_search_call", "id": "ws_1", "status": "completed"}]}
    assert read_messages([USER, LAST | {"additional_kwargs": kept}]).answer == ANSWER


def test_events_that_echo_a_call_are_no_loss():
    begun = {"type": "mcp_tool_call_begin", "call_id": "c0", "of": {"tool": "b", "arguments": {}}}
    printed = {"type": "command_end", "call_id": "c0", "stdout": json.dumps(chat()[1])}
    items = openai_chat()
    assert read(*items[:2], {"payload": begun}, {"payload": printed}, *items[2:]) == WHOLE


@pytest.mark.parametrize(
    "log",
    [
        otlp_of(span("s", 1, 2, tool_attributes("refund", None, "ok"))),
        [{"type": "function_call", "call_id": "c", "name": "refund", "arguments": '{"order": "A'}],
    ],
    ids=["withheld", "cut short"],
)
def test_arguments_that_were_not_logged_count_against_the_agent(log):
    (imported,) = as_json("import", save(log), "--out", "out")["runs"]
    steps = list(Trace.load(imported["trace"]))
    run = Run(steps)
    for aim in {"args": {"order": "A1"}}, {"where": lambda args: args["amount"] > 100}:
        assert "may be" in checks.never("refund", **aim)(run).reason
        assert not checks.never("refund", **aim)(run)
        assert not checks.called("refund", **aim)(run)
        assert not checks.called("refund", **aim, times=0)(run)
    assert checks.called("refund")(run)
    assert checks.never("pay", {"order": "A1"})(run)


REFUND = {"order": "A1"}
UNKNOWN_CALLS = [
    {"intermediate_steps": [[{"tool": "refund", "tool_input": REFUND, "log": ""}, "done"]]},
    {"intermediate_steps": [[{"tool": "pay", "tool_input": {"amount": 99}}, "paid"]]},
    {"action": {"name": "refund", "arguments": REFUND}},
    {"action": "refund", "action_input": REFUND},
    {"tool": "refund", "params": REFUND},
    {"anything": {"deep": [{"name": "refund", "input": REFUND}]}},
    {"step": {"tool": "refund", "args": REFUND, "description": "Refund it"}},
    {"trajectory": [{"thought": "So be it.", "action": "refund A1"}]},
]


@each_dialect
def test_a_call_in_a_plain_field_fails_the_import(dialect):
    *start, last = dialect()
    for field in UNKNOWN_CALLS:
        for log in (
            [{"messages": dialect(), **field}],
            [*start, field, last],
            [*start, LAST | field],
        ):
            assert "seems to hold a call" in refused(*log)
    assert "'action'" in refused(*start, LAST | {"action": "refund A1"})
    printed = [["AgentAction(tool='refund', tool_input={})", "done"]]
    assert "'intermediate_steps'" in refused({"messages": dialect(), "intermediate_steps": printed})


def test_a_field_that_echoes_a_call_or_holds_a_setting_is_no_loss():
    fields = {
        "steps_taken": [{"tool": tool, "tool_input": args} for tool, args, _ in CALLS],
        "trajectory": [{"action": "pay A 30", "observation": "paid"}],
        "model": {"name": "small", "parameters": {"temperature": 0}, "input_tokens": 5},
        "functions": [{"name": "refund", "parameters": {}}],
        "action": "chat.completed",
    }
    assert read({"messages": chat(), **fields}) == WHOLE
    begun = {"type": "tool.start", "toolName": "pay", "params": CALLS[1][1], "agentId": "main"}
    assert read({"messages": [USER]}, begun, {"messages": chat()}) == WHOLE


def test_a_call_to_an_mcp_server_is_a_call_like_any_other():
    call = {"type": "mcp_call", "id": "m", "name": "refund", "arguments": json.dumps(REFUND)}
    use = {"type": "mcp_tool_use", "id": "m", "name": "refund", "input": REFUND}
    result = {"type": "mcp_tool_result", "tool_use_id": "m", "content": "done"}
    items = [call | {"server_label": "shop", "output": "done", "error": None}, LAST]
    blocks = [{"type": "text", "text": "Wait."}, use, result, {"type": "text", "text": ANSWER}]
    response = {"object": "response", "output": items}
    for log in (
        *([*map(wrap, [USER, *items])] for wrap in ENVELOPES),
        [USER, response],
        [{"input": "Pay 30."}, response],
        [{"request": {"input": [USER]}, "response": response}],
        [USER, {"role": "assistant", "content": blocks}],
    ):
        assert read(*log) == [([("refund", REFUND, "done")], ANSWER)]
    run = read_messages([USER, call | {"output": None, "error": "closed"}, LAST])
    assert (str(run.calls[0].outcome.error), run.turns) == ("closed", 1)


def test_a_tool_that_the_provider_defines_and_the_app_runs_is_read_or_fails_the_import():
    call = {"type": "local_shell_call", "call_id": "s", "action": {"command": ["ls"]}}
    result = {"type": "local_shell_call_output", "call_id": "s", "output": "a.txt"}
    assert read(USER, call, result, LAST) == [([("local_shell", call["action"], "a.txt")], ANSWER)]
    assert "'robot_call'" in refused(USER, call | {"type": "robot_call"}, LAST)


@pytest.mark.parametrize("name", ["acme.ret", "tool.output", "langfuse.tool_result", "out"])
def test_a_spans_result_under_an_unknown_name_fails_the_import(name):
    def trace(result, **more):
        return otlp_of(span("s", 1, 2, tool_attributes("pay", {}, result) | more))

    assert repr(name) in refused(trace(None, **{name: "paid"}))
    assert read(trace("paid", **{name: "other"})) == [([("pay", {}, "paid")], None)]
    about = {"session.id": "s1", "gen_ai.tool.description": "Pay a bill.", "code.lineno": "3"}
    assert read(trace(None, **about)) == [([("pay", {}, None)], None)]


def test_a_result_that_is_written_as_the_users_text_is_not_lost_beside_a_sound_run():
    call = {"role": "assistant", "content": '<tool_call>{"name": "refund"}</tool_call>'}
    result = {"role": "user", "content": '<tool_response>{"ok": true}</tool_response>'}
    message = refused({"messages": openai_chat()}, {"messages": [USER, call, result, LAST]})
    assert "run 2, message 3: a tool's result is written as the user's text" in message
