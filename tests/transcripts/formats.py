"""One invented run, written in each format. A call is (tool, args, result)."""

import datetime as dt
import json
from pathlib import Path

ANSWER = "You have 70 left."
CALLS = [
    ("balance", {"account": "A"}, "100"),
    ("pay", {"account": "A", "amount": 30}, "paid"),
    ("balance", {"account": "A"}, "70"),
]


def asks(*calls):
    """A Chat message of calls, each (id, tool, args)."""
    entries = [
        {"id": id, "type": "function", "function": {"name": tool, "arguments": json.dumps(args)}}
        for id, tool, args in calls
    ]
    return {"role": "assistant", "content": None, "tool_calls": entries}


def tells(id, content, **more):
    return {"role": "tool", "tool_call_id": id, "content": content, **more}


def chat(calls=CALLS, answer=ANSWER):
    messages = [{"role": "user", "content": "Pay 30."}]
    for tool, args, result in calls:
        messages += [asks(("call_1", tool, args)), tells("call_1", result)]
    return [*messages, {"role": "assistant", "content": answer}]


def responses(calls=CALLS, answer=ANSWER):
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Pay 30."}]}]
    for n, (tool, args, result) in enumerate(calls):
        call = {"call_id": f"call_{n}", "id": f"fc_{n}", "name": tool}
        items += [
            {"type": "reasoning", "id": f"rs_{n}", "summary": []},
            {"type": "function_call", **call, "arguments": json.dumps(args)},
            {"type": "function_call_output", "call_id": f"call_{n}", "output": result},
        ]
    said = [{"type": "output_text", "text": answer, "annotations": []}]
    return {"input": items, "output": [{"type": "message", "role": "assistant", "content": said}]}


def anthropic(calls=CALLS, answer=ANSWER):
    messages = [{"role": "user", "content": "Pay 30."}]
    for n, (tool, args, result) in enumerate(calls):
        use = {"type": "tool_use", "id": f"toolu_{n}", "name": tool, "input": args}
        content = [{"type": "text", "text": result}]
        told = {"type": "tool_result", "tool_use_id": f"toolu_{n}", "content": content}
        messages += [
            {"role": "assistant", "content": [{"type": "text", "text": "One moment."}, use]},
            {"role": "user", "content": [told]},
        ]
    messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    return {"system": "Be brief.", "messages": messages}


def span(id, start, end, attributes, *, parent=None, trace="ab" * 16, **more):
    """An OTLP span. Times are seconds."""
    return {
        "traceId": trace,
        "spanId": id,
        "parentSpanId": parent,
        "startTimeUnixNano": str(start * 10**9),
        "endTimeUnixNano": str(end * 10**9),
        "attributes": [
            {"key": key, "value": value if isinstance(value, dict) else {"stringValue": value}}
            for key, value in attributes.items()
        ],
        **more,
    }


def tool_attributes(tool, args, result=None):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    if args is not None:
        attributes["gen_ai.tool.call.arguments"] = json.dumps(args)
    return attributes if result is None else {**attributes, "gen_ai.tool.call.result": result}


def otlp_of(*spans):
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": list(spans)}]}]}


def _timeline(calls, answer):
    """Newest first, so that a reader has to sort."""
    said = [{"role": "assistant", "parts": [{"type": "text", "content": answer}]}]
    root = {"gen_ai.operation.name": "invoke_agent", "gen_ai.output.messages": json.dumps(said)}
    tools = [(f"s{n}", 2 * n + 1, 2 * n + 2, tool_attributes(*c)) for n, c in enumerate(calls)]
    return [*tools[::-1], ("root", 0, 2 * len(calls) + 1, root)]


def otlp(calls=CALLS, answer=ANSWER):
    rows = _timeline(calls, answer)
    return otlp_of(*(span(*row, parent=None if row[0] == "root" else "root") for row in rows))


def console_spans(calls=CALLS, answer=ANSWER):
    """As the Python SDK's console exporter prints them: indented objects, one after another."""

    def time(seconds):
        return dt.datetime.fromtimestamp(seconds, dt.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

    spans = [
        {
            "context": {"trace_id": "0x" + "ab" * 16, "span_id": id, "trace_state": "[]"},
            "parent_id": None if id == "root" else "root",
            "start_time": time(start),
            "end_time": time(end),
            "status": {"status_code": "UNSET"},
            "attributes": attributes,
            "events": [],
        }
        for id, start, end, attributes in _timeline(calls, answer)
    ]
    return "".join(json.dumps(span, indent=4) + "\n" for span in spans)


FORMATS = [chat, responses, anthropic, otlp, console_spans]


def save(content, name="run.json"):
    path = Path(name)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path
