"""One run as OpenInference and Langfuse hold it, in each of the ways that they export it."""

import datetime as dt
import itertools
import json

import pytest

from sandbox._transcripts import read_transcripts
from tests.transcripts.formats import ANSWER, CALLS, otlp_of, save, span
from tests.transcripts.test_accounting import openai_chat

MESSAGES = openai_chat()
pytestmark = pytest.mark.filterwarnings("ignore:.*left out")
ARGUMENTS = [lambda args: args, lambda args: {"args": [], "kwargs": args}]
RESULTS = [
    lambda n, result: result,
    lambda n, result: {"type": "tool", "content": result, "tool_call_id": f"c{n}"},
]


def rows(models, tools, arguments=ARGUMENTS[0], results=RESULTS[0]):
    """Each span's kind, name, start, input and output, newest first."""
    found = [("agent", "clerk", 0, "Pay 30.", ANSWER)]
    for end in range(1, len(MESSAGES), 2) if models else ():
        found.append(("model", "chat", end, {"messages": MESSAGES[:end]}, MESSAGES[end]))
    for n, (tool, args, result) in enumerate(CALLS if tools else ()):
        found.append(("tool", tool, 2 * n + 2, arguments(args), results(n, result)))
    return found[::-1]


def text(value):
    return value if isinstance(value, str) else json.dumps(value)


def time(seconds, form="%Y-%m-%dT%H:%M:%S.%fZ"):
    return dt.datetime.fromtimestamp(seconds, dt.UTC).strftime(form)


def place(kind, start):
    """A span's id, its parent's and its end."""
    return ("root", None, 9) if kind == "agent" else (f"s{start}", "root", start + 1)


def flat(prefix, messages):
    for n, message in enumerate(messages):
        here = f"{prefix}.{n}.message"
        yield from ((f"{here}.{k}", v) for k, v in message.items() if isinstance(v, str))
        for call in message.get("tool_calls", ()):
            yield f"{here}.tool_calls.0.tool_call.id", call["id"]
            for name, value in call["function"].items():
                yield f"{here}.tool_calls.0.tool_call.function.{name}", value


def openinference(rows, listed=False):
    spans = []
    for kind, name, start, given, output in rows:
        attributes = {"input.value": text(given), "output.value": text(output)}
        if listed and kind == "model":
            attributes = dict(flat("llm.input_messages", given["messages"]))
            attributes |= flat("llm.output_messages", [output])
        attributes["openinference.span.kind"] = kind.replace("model", "llm").upper()
        key, parent, end = place(kind, start)
        spans.append(span(key, start, end, attributes, parent=parent, name=name))
    return otlp_of(*spans)


def openinference_listed(rows):
    return openinference(rows, listed=True)


def phoenix(rows):
    return [
        {
            "name": name,
            "context": {"trace_id": "t", "span_id": place(kind, start)[0]},
            "span_kind": kind.replace("model", "llm").upper(),
            "parent_id": place(kind, start)[1],
            "start_time": time(start),
            "end_time": time(place(kind, start)[2]),
            "status_code": "OK",
            "attributes": {"input": {"value": text(given)}, "output": {"value": text(output)}},
        }
        for kind, name, start, given, output in rows
    ]


def observations(rows, spell=lambda value: value):
    return [
        {
            "id": place(kind, start)[0],
            "traceId": "t",
            "parentObservationId": place(kind, start)[1],
            "type": kind.replace("model", "generation").upper(),
            "name": name,
            "startTime": time(start),
            "endTime": time(place(kind, start)[2]),
            "level": "DEFAULT",
            "input": spell(given),
            "output": spell(output),
        }
        for kind, name, start, given, output in rows
    ]


def langfuse_download(rows):
    trace = {"id": "t", "input": json.dumps([MESSAGES[0]]), "output": json.dumps(MESSAGES)}
    return {"trace": trace, "observations": observations(rows, json.dumps)}


def langfuse_api(rows):
    return {"data": observations(rows), "meta": {"cursor": None}}


def langfuse_storage(rows):
    names = {"traceId": "trace_id", "parentObservationId": "parent_observation_id"}
    names |= {"startTime": "start_time", "endTime": "end_time"}
    lines = (
        json.dumps({names.get(k, k): v for k, v in o.items()}) for o in observations(rows, text)
    )
    return "\n".join(lines).replace("1970-01-01T", "1970-01-01 ").replace("000Z", "000")


EXPORTS = [openinference, openinference_listed, phoenix]
EXPORTS += [langfuse_download, langfuse_api, langfuse_storage]
each_export = pytest.mark.parametrize("export", EXPORTS)


def read(log):
    (run,) = read_transcripts(save(log))
    calls = [(call.tool, call.args, call.outcome and call.outcome.result) for call in run.calls]
    return calls, [m.text for m in run.messages if m.role == "user"], run.answer


@each_export
def test_a_trace_has_its_calls_its_turn_and_its_answer_whichever_spans_it_has(export):
    spans = [(True, True), (True, False), (False, True)]
    for kinds, arguments, results in itertools.product(spans, ARGUMENTS, RESULTS):
        assert read(export(rows(*kinds, arguments, results))) == (CALLS, ["Pay 30."], ANSWER)


@each_export
@pytest.mark.parametrize("logged", [{"args": ["A"], "kwargs": {}}, "{'account': 'A'}"])
def test_arguments_without_names_come_from_the_model_or_are_unknown(export, logged):
    pay = [row for row in rows(True, True, lambda args: logged) if row[1] != "balance"]
    assert read(export(pay))[0] == CALLS
    assert read(export([row for row in pay if row[0] != "model"]))[0] == [("pay", None, "paid")]


def test_an_observation_that_failed_is_an_error_and_a_definition_is_no_result():
    spans = observations(rows(True, True))
    spans[0] |= {"level": "ERROR", "statusMessage": "locked", "output": None}
    (run,) = read_transcripts(save(spans))
    assert repr(run.calls[-1].outcome.error) == "RuntimeError('locked')"
    spans = observations(rows(True, False))
    definition = {"role": "tool", "content": {"type": "function", "function": {"name": "pay"}}}
    spans[0]["input"] = [*MESSAGES[:-1], definition]
    assert read(spans)[0] == CALLS


@pytest.mark.parametrize("export", [openinference, phoenix, langfuse_api])
def test_a_reply_that_is_logged_as_its_pieces_is_one_answer(export):
    agent, *spans = rows(True, True)[::-1]
    pieces = [{"role": "assistant", "content": ANSWER[n : n + 4]} for n in range(0, len(ANSWER), 4)]
    spans[3] = (*spans[3][:-1], pieces)
    assert read(export([agent, *spans]))[2] == ANSWER
