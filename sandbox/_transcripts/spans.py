"""OpenTelemetry spans, as OTLP JSON or as the Python SDK prints them. A trace is a run."""

import builtins
import datetime as dt
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct, field

from sandbox._calls import Outcome
from sandbox._transcripts.messages import (
    LoggedCall,
    Transcript,
    TranscriptError,
    arguments,
    checked,
    from_json,
)

_NAME = "gen_ai.tool.name"
_ARGUMENTS = "gen_ai.tool.call.arguments"
_RESULT = "gen_ai.tool.call.result"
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
        if any("gen_ai.operation.name" in span.attributes for span in spans):
            yield _transcript(spans, where)


def _span(item: dict[str, Any], place: str) -> _Span:
    try:
        plain = _from_otlp(item) if "traceId" in item else _from_sdk(item)
    except KeyError as error:
        raise TranscriptError(f"{place} has no {error}. Export the spans again.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise TranscriptError(f"{place} is not a span: {error}. Export the spans again.") from None
    return checked(plain, _Span, place)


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
    last_call = max((call.end for call in calls.values()), default=0)
    answers = [text for s in outside if s.end_time_unix_nano >= last_call and (text := _answer(s))]
    fields = {**spans[0].attributes, "trace_id": spans[0].trace_id}
    return Transcript(list(calls.values()), answers[-1] if answers else None, fields, timed=True)


def _is_tool(span: _Span) -> bool:
    return bool(span.attributes.get("gen_ai.operation.name") == "execute_tool")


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
    args = arguments(attributes[_ARGUMENTS]) if _ARGUMENTS in attributes else None
    call = LoggedCall(name, args, span.start_time_unix_nano, span.end_time_unix_nano)
    if "error.type" in attributes or span.status.code in (2, "STATUS_CODE_ERROR", "ERROR"):
        call.outcome = Outcome(error=_error(span))
    elif _RESULT in attributes:
        call.outcome = Outcome(attributes[_RESULT])
    return call


def _error(span: _Span) -> Exception:
    """A built-in exception comes back as itself. No other class is looked for."""
    raised = next((event.attributes for event in span.events if event.name == "exception"), {})
    kind = str(span.attributes.get("error.type") or raised.get("exception.type") or "")
    message = raised.get("exception.message") or span.status.message
    message = str(message or span.attributes.get(_RESULT, "")).removeprefix(f"{kind}: ")
    cls = getattr(builtins, kind.removeprefix("builtins."), None)
    if isinstance(cls, type) and issubclass(cls, Exception):
        with suppress(TypeError):  # some take more than a message
            return cls(message.strip("'") if cls is KeyError else message)
    return RuntimeError(": ".join(filter(None, [kind, message])))


def _answer(span: _Span) -> str:
    match from_json(span.attributes.get("gen_ai.output.messages")):
        case [{"parts": list(parts)}, *_]:
            texts = (
                part for part in parts if isinstance(part, dict) and part.get("type") == "text"
            )
            return "".join(str(part.get("content", "")) for part in texts)
    return ""
