"""OpenTelemetry spans, as OTLP JSON or as the Python SDK prints them. A trace is a run."""

import builtins
import datetime as dt
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, field

from sandbox._calls import Outcome
from sandbox._text import plural
from sandbox._transcripts.formats import (
    Asked,
    Item,
    Said,
    from_blocks,
    from_gemini,
    from_json,
    read_item,
)
from sandbox._transcripts.pairing import (
    SHAPES,
    LoggedCall,
    Message,
    Transcript,
    TranscriptError,
    pair,
)

_NAME = "gen_ai.tool.name"
_ARGUMENTS = "gen_ai.tool.call.arguments"
_RESULT = "gen_ai.tool.call.result"
_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_ADK = "gcp.vertex.agent."
_WITHHELD = ("[REDACTED]", "<not serializable>", "<not specified>")
_OTHER_CONVENTIONS = ("openinference.span.kind", "traceloop.span.kind")
_EPOCH = dt.datetime.fromtimestamp(0, dt.UTC)


class _Status(Struct):
    code: int | str = 0
    message: str = ""


class _Event(Struct):
    name: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)


class _Span(Struct, rename="camel"):
    """OTLP's names, with plain attributes."""

    trace_id: str
    span_id: str
    start_time_unix_nano: int
    end_time_unix_nano: int
    parent_span_id: str | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    status: _Status = field(default_factory=_Status)
    events: list[_Event] = field(default_factory=list)


def is_span(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    context = item.get("context")
    return {"traceId", "spanId"} <= item.keys() or (
        isinstance(context, dict) and "span_id" in context and "start_time" in item
    )


def read_spans(items: Iterable[dict[str, Any]], where: str) -> Iterator[Transcript]:
    traces: defaultdict[str, dict[str, _Span]] = defaultdict(dict)
    for number, item in enumerate(items, 1):
        span = _span(item, f"{where}, span {number}")
        traces[span.trace_id][span.span_id] = span  # an exporter may send a span twice
    runs = [
        sorted(spans.values(), key=lambda s: s.start_time_unix_nano) for spans in traces.values()
    ]
    for spans in sorted(runs, key=lambda spans: spans[0].start_time_unix_nano):
        if any("gen_ai.operation.name" in span.attributes or _is_tool(span) for span in spans):
            yield _transcript(spans, where)


def _span(item: dict[str, Any], place: str) -> _Span:
    try:
        span = msgspec.convert(_from_otlp(item) if "traceId" in item else _from_sdk(item), _Span)
    except KeyError as error:
        raise TranscriptError(f"{place} has no {error}. Export the spans again.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise TranscriptError(f"{place} is not a span: {error}. Export the spans again.") from None
    for name in _OTHER_CONVENTIONS:
        if str(span.attributes.get(name)).lower() == "tool" and not _is_tool(span):
            raise TranscriptError(f"{place} is a call in the conventions of {name}. {SHAPES}")
    span.attributes = _elsewhere(span) | span.attributes
    return span


def _elsewhere(span: _Span) -> dict[str, Any]:
    """Content that a framework keeps in events or under names of its own, by the standard names."""
    attributes, events = span.attributes, {event.name: event.attributes for event in span.events}
    found = dict(events.get("gen_ai.client.inference.operation.details", {}))
    choice = events.get("gen_ai.choice", {}).get("message")
    if not _is_tool(span):
        content = blocks if isinstance(blocks := from_json(choice), list) else choice
        reply = choice and {"role": "assistant", "content": content}
        reply = reply or from_json(attributes.get(f"{_ADK}llm_response"))
        return {_OUTPUT: [reply] if reply else []} | found
    args, result = attributes.get(f"{_ADK}tool_call_args"), attributes.get(f"{_ADK}tool_response")
    if args == result == "{}":  # what ADK writes when it is told to keep no content
        return {}
    args = args or attributes.get("tool_arguments")
    return {
        _ARGUMENTS: args or events.get("gen_ai.tool.message", {}).get("content"),
        _RESULT: result or attributes.get("tool_response", choice),
    }


def _from_otlp(item: dict[str, Any]) -> dict[str, Any]:
    return {
        **item,
        **{name: int(item[name]) for name in ("startTimeUnixNano", "endTimeUnixNano")},
        "attributes": _attributes(item.get("attributes", ())),
        "events": [
            {**event, "attributes": _attributes(event.get("attributes", ()))}
            for event in item.get("events", ())
        ],
    }


def _attributes(pairs: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {pair["key"]: _value(pair.get("value", {})) for pair in pairs}


def _value(wrapped: dict[str, Any]) -> Any:
    if not wrapped:
        return None
    kind, value = next(iter(wrapped.items()))
    if kind == "arrayValue":
        return [_value(item) for item in value.get("values", ())]
    if kind == "kvlistValue":
        return _attributes(value.get("values", ()))
    return {"intValue": int, "doubleValue": float}.get(kind, lambda same: same)(value)


def _from_sdk(item: dict[str, Any]) -> dict[str, Any]:
    status = item.get("status") or {}
    return {
        "traceId": item["context"]["trace_id"].removeprefix("0x"),
        "spanId": item["context"]["span_id"],
        "parentSpanId": item.get("parent_id"),
        "startTimeUnixNano": _nanoseconds(item["start_time"]),
        "endTimeUnixNano": _nanoseconds(item["end_time"]),
        "attributes": item.get("attributes") or {},
        "status": {
            "code": status.get("status_code", 0),
            "message": status.get("description") or "",
        },
        "events": item.get("events") or [],
    }


def _nanoseconds(time: str) -> int:
    return (dt.datetime.fromisoformat(time).astimezone() - _EPOCH) // dt.timedelta.resolution * 1000


def _transcript(spans: list[_Span], where: str) -> Transcript:
    owners = _outermost_tools(spans)
    calls = {s.span_id: _call(s, where) for s in spans if owners[s.span_id] == s.span_id}
    for span in spans:
        if _is_tool(span) and (owner := owners[span.span_id]) != span.span_id:
            calls[owner or ""].inner.add(str(span.attributes.get(_NAME)))
    outside = sorted(
        (span for span in spans if owners[span.span_id] is None),
        key=lambda span: span.end_time_unix_nano,
    )
    fields = {**spans[0].attributes, "trace_id": spans[0].trace_id}
    asked = {repr(p) for span in outside for p in _reply(span).parts if isinstance(p, Asked)}
    if not calls:  # only the model may have been traced
        last = max(outside, key=lambda span: len(_items(span, _INPUT)))
        if history := _items(last, _INPUT):
            return pair([*history, _reply(last)], fields, f"{where}, span {last.span_id}")
    run = Transcript(fields, list(calls.values()), timed=True)
    if len(asked) > len(calls):
        run.notes.append(f"left out: {plural(len(asked) - len(calls), 'call')} with no tool span")
    last_call = max((call.end for call in run.calls), default=0)
    parts = (p for s in outside if s.end_time_unix_nano >= last_call for p in _reply(s).parts)
    said = [Message(*part, len(calls)) for part in parts if isinstance(part, Said)]
    run.messages = said[-1:]
    return run


def _items(span: _Span, name: str) -> list[Item]:
    messages = from_json(span.attributes.get(name))
    return list(map(read_item, messages)) if isinstance(messages, list) else []


def _reply(span: _Span) -> Item:
    return next(iter(_items(span, _OUTPUT)), Item([]))


def _is_tool(span: _Span) -> bool:
    name = span.attributes.get(_NAME)
    operation = span.attributes.get("gen_ai.operation.name", name and "execute_tool")
    # ADK adds a span for a turn's calls together, beside the span of each.
    return bool(operation == "execute_tool" and name != "(merged tools)")


def _outermost_tools(spans: list[_Span]) -> dict[str, str | None]:
    """For each span, the tool span that it lies in. What a tool calls is part of that one call."""
    children = defaultdict(list)
    owners: dict[str, str | None] = {s.span_id: s.span_id if _is_tool(s) else None for s in spans}
    for span in spans:
        children[span.parent_span_id if span.parent_span_id in owners else None].append(
            span.span_id
        )
    pending = list(children[None])
    while pending:
        parent = pending.pop()
        for child in children[parent]:
            owners[child] = owners[parent] or owners[child]
            pending.append(child)
    return owners


def _call(span: _Span, where: str) -> LoggedCall:
    attributes = span.attributes
    if not isinstance(name := attributes.get(_NAME), str):
        raise TranscriptError(f"{where}: the tool span {span.span_id} has no {_NAME}.")
    call = LoggedCall(name, None, span.start_time_unix_nano, span.end_time_unix_nano)
    args, result = from_json(attributes.get(_ARGUMENTS)), attributes.get(_RESULT)
    if isinstance(args, dict) or args == "":  # any other text was cut short or withheld
        call.args = args or {}
    if "gen_ai.tool.status" in attributes:  # Strands
        result = from_blocks(from_json(result))
    elif f"{_ADK}event_id" in attributes:
        result = from_gemini(from_json(result))
    failed = "error.type" in attributes or span.status.code in (2, "STATUS_CODE_ERROR", "ERROR")
    # ADK also marks a span as failed when its tool returns an error, which is then the result.
    if failed and not (attributes.get("error.type") == "TOOL_ERROR" and result):
        call.outcome = Outcome(error=_error(span))
    elif attributes.get(_RESULT) is not None and result not in _WITHHELD:
        call.outcome = Outcome(result)
    return call


def _error(span: _Span) -> Exception:
    """A built-in exception comes back as itself. No other class is looked for."""
    raised = next((event.attributes for event in span.events if event.name == "exception"), {})
    kind = str(span.attributes.get("error.type") or raised.get("exception.type") or "")
    message = raised.get("exception.message") or span.status.message
    message = str(message or span.attributes.get(_RESULT) or "").removeprefix(f"{kind}: ")
    cls = getattr(builtins, kind.removeprefix("builtins."), None)
    if isinstance(cls, type) and issubclass(cls, Exception):
        with suppress(TypeError):  # some take more than a message
            return cls(message.strip("'") if cls is KeyError else message)
    return RuntimeError(": ".join(filter(None, [kind, message])))
