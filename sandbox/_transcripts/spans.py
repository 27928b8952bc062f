"""Spans, in the conventions of OpenTelemetry, OpenInference or Langfuse. A trace is a run."""

import builtins
import datetime as dt
import json
import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from sandbox._calls import Outcome
from sandbox._shapes import from_json_text
from sandbox._transcripts.finding import Finder, Run, chained, longest
from sandbox._transcripts.formats import (
    Asked,
    Item,
    LeftOut,
    Part,
    Said,
    Stray,
    Told,
    fields_of,
    first,
    from_blocks,
    from_gemini,
    from_json,
    is_from_model,
    read_item,
)
from sandbox._transcripts.pairing import (
    SHAPES,
    LoggedCall,
    Message,
    Transcript,
    TranscriptError,
    outcome_of,
)

# Where each convention and framework keeps a fact. An event's own names follow the event's.
_ADK, _LANGFUSE = "gcp.vertex.agent.", "langfuse.observation."
_KIND = ("openinference.span.kind", f"{_LANGFUSE}type")
_NAME = ("gen_ai.tool.name", "tool.name")
_INPUT = ("gen_ai.input.messages", f"{_ADK}llm_request", "input.value", f"{_LANGFUSE}input")
_OUTPUT = ("gen_ai.output.messages", f"{_ADK}llm_response", "output.value", f"{_LANGFUSE}output")
_ARGUMENTS = (
    "gen_ai.tool.call.arguments",
    f"{_ADK}tool_call_args",
    "tool_arguments",
    "gen_ai.tool.message.content",
)
_RESULT = ("gen_ai.tool.call.result", f"{_ADK}tool_response", "tool_response")
_PROMPT, _CHOICE = "gen_ai.user.message.content", "gen_ai.choice.message"
_WITHHELD = ("[REDACTED]", "__REDACTED__", "<not serializable>", "<not specified>")
_EPOCH = dt.datetime.fromtimestamp(0, dt.UTC)


@dataclass(frozen=True, slots=True)
class _Span:
    trace: str
    id: str
    parent: str
    name: str
    start: int
    end: int
    attributes: dict[str, Any]  # its events' too, all by dotted names
    failure: str | None

    def get(self, *names: str) -> Any:
        return first(self.attributes, *names)

    def is_a(self, *kinds: str) -> bool:
        return any(str(self.get(name)).lower() in kinds for name in _KIND)

    @property
    def is_tool(self) -> bool:
        name = self.get("gen_ai.tool.name")
        operation = self.get("gen_ai.operation.name") or (name and "execute_tool")
        # ADK adds a span for a turn's calls together, beside the span of each.
        return (operation == "execute_tool" or self.is_a("tool")) and name != "(merged tools)"

    @property
    def tool(self) -> str:
        return str(self.get(*_NAME) or (self.name if self.is_a("tool") else ""))

    @property
    def is_model(self) -> bool:
        signs = "gen_ai.operation.name", f"{_ADK}llm_response", _CHOICE
        return self.is_a("llm", "generation") or self.get(*signs) is not None


class _Exchange(NamedTuple):
    """A request to the model and its reply, or else a whole run's input and output."""

    end: int
    prompt: list[Part]
    reply: list[Part]
    run: Run


def read_spans(items: Iterable[Any], where: str) -> tuple[list[Transcript], list[Run]]:
    """The traces that have tool spans, and the conversations of the others."""
    traces: defaultdict[str, dict[str, _Span]] = defaultdict(dict)
    spans = [_span(item, f"{where}, span {number}") for number, item in enumerate(items, 1)]
    for span in sorted(spans, key=lambda span: (span.start, span.end)):
        traces[span.trace][span.id] = span  # an exporter may send a span twice
    transcripts, conversations = [], []
    for trace, by_id in traces.items():
        fields = ChainMap({"trace_id": trace}, next(iter(by_id.values())).attributes)
        calls, outside = _calls(by_id, where)
        models = [_exchange(span, fields) for span in outside if span.is_model]
        roots = [_exchange(s, fields) for s in outside if s.parent not in by_id and s.get(*_KIND)]
        if calls:
            transcripts.append(_transcript(calls, models, roots, fields))
        else:
            conversations += _conversations(models, roots, fields)
    return transcripts, chained(conversations, ChainMap())


def _span(item: dict[str, Any], place: str) -> _Span:
    own = fields_of(item.get("context")) | fields_of(item.get("status")) | fields_of(item)
    try:
        attributes = {_KIND[0]: own["span_kind"]} if "span_kind" in own else {}  # Phoenix's
        attributes |= _attributes(own.get("attributes")) if "span_id" in own else _observed(own)
        for event in own.get("events", ()):
            for name, value in _attributes(event.get("attributes")).items():
                attributes.setdefault(name if "." in name else f"{event.get('name')}.{name}", value)
        if "start_time" in own:
            start, end = map(
                _nanoseconds, [own["start_time"], first(own, "end_time", "start_time")]
            )
        else:
            start, end = int(item["startTimeUnixNano"]), int(item["endTimeUnixNano"])
        failed = first(own, "code", "status_code", "level") in (2, "STATUS_CODE_ERROR", "ERROR")
        message = first(own, "message", "description", "status_message") or ""
        span = _Span(
            trace=own["trace_id"].removeprefix("0x"),
            id=str(first(own, "span_id", "id")),
            parent=str(first(own, "parent_span_id", "parent_id", "parent_observation_id")),
            name=own.get("name", ""),
            start=start,
            end=end,
            attributes=attributes,
            failure=str(message) if failed else None,
        )
    except KeyError as error:
        raise TranscriptError(f"{place} has no {error}. Export the spans again.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise TranscriptError(f"{place} is not a span: {error}. Export the spans again.") from None
    for name in () if span.is_tool else attributes.keys() - _KIND:
        if name.endswith("span.kind") and str(attributes[name]).lower() == "tool":
            raise TranscriptError(f"{place} is a call in the conventions of {name}. {SHAPES}")
    return span


def _observed(own: dict[str, Any]) -> dict[str, Any]:
    """A Langfuse observation, as the attributes that it was sent with."""
    sent = from_json(fields_of(from_json(own.get("metadata"))).get("attributes"))
    # Some exports hold each value as JSON text, a plain text included.
    texts = {name: from_json(value) for name, value in own.items() if str(value)[:1] == '"'}
    return {_LANGFUSE + name: value for name, value in (own | texts).items()} | _attributes(sent)


def _attributes(given: Any) -> dict[str, Any]:
    """From OTLP's typed pairs, or from an object, whose dotted names may have been nested."""
    if isinstance(given, list):
        return {pair["key"]: _value(pair.get("value", {})) for pair in given}
    found = dict(given or {})
    for name, value in list(found.items()):
        if isinstance(value, dict):
            found |= {f"{name}.{key}": inner for key, inner in _attributes(value).items()}
    return found


def _value(wrapped: dict[str, Any]) -> Any:
    if not wrapped:
        return None
    kind, value = next(iter(wrapped.items()))
    if kind == "arrayValue":
        return [_value(item) for item in value.get("values", ())]
    if kind == "kvlistValue":
        return _attributes(value.get("values", []))
    return {"intValue": int, "doubleValue": float}.get(kind, lambda same: same)(value)


def _nanoseconds(time: str) -> int:
    instant = dt.datetime.fromisoformat(time)
    since = instant.replace(tzinfo=instant.tzinfo or dt.UTC) - _EPOCH
    return since // dt.timedelta.resolution * 1000


def _calls(spans: dict[str, _Span], where: str) -> tuple[list[LoggedCall], list[_Span]]:
    """The calls, and the spans outside them. What a tool calls is part of that one call."""
    children = defaultdict(list)
    for span in spans.values():
        children[span.parent if span.parent in spans else None].append(span)
    pending, owners = children[None], dict[str, str]()
    calls = {key: _call(span, where) for key, span in spans.items() if span.is_tool}
    for span in pending:  # which grows
        pending += children[span.id]
        if owner := owners.get(span.parent) or (span.parent if span.parent in calls else None):
            owners[span.id] = owner
            if inner := calls.pop(span.id, None):
                calls[owner].inner.add(inner.tool)
    outside = [span for key, span in spans.items() if key not in owners and key not in calls]
    return list(calls.values()), outside


def _exchange(span: _Span, fields: ChainMap[str, Any]) -> _Exchange:
    asked = _side(span.get(*_INPUT), _listed(span, "input", _PROMPT), "user", fields)
    told = _side(span.get(*_OUTPUT), _listed(span, "output", _CHOICE), "assistant", fields)
    prompt = asked.parts()
    repeats = {*asked.story()} <= {*told.story()}  # as a graph's output repeats its input
    reply = list(filter(is_from_model, told.parts()[len(prompt) * repeats :]))
    items = told.items if repeats else asked.items + told.items
    links = ChainMap(fields, dict(asked.fields), dict(told.fields))
    return _Exchange(span.end, prompt, reply, Run(items, links, open=True))


def _side(value: Any, listed: Any, role: str, fields: ChainMap[str, Any]) -> Run:
    """Messages in a provider's format, else as the span lists them, else plain text."""
    data = from_json_text(value) or value
    for form in data, listed:
        if runs := Finder().runs(form, fields):
            return runs[0]
    parts: list[Part] = [Stray(role, data, speaks=role == "assistant")]
    if value and (role == "assistant" or isinstance(data, str)):
        parts.append(Said(role, value if isinstance(value, str) else json.dumps(value)))
    return Run([Item(parts)], fields)


def _listed(span: _Span, side: str, event: str) -> Any:
    """A message in an event, or all of them under names such as `0.message.tool_calls.1...`."""
    if content := span.get(event):
        blocks = from_json(content)
        role = "user" if side == "input" else "assistant"
        return [{"role": role, "content": blocks if isinstance(blocks, list) else content}]
    prefix = f"llm.{side}_messages."
    tree: dict[str, Any] = {}
    for name, value in span.attributes.items():
        if name.startswith(prefix) and isinstance(value, str):
            *path, last = re.sub(r"(?<=\d)\.\w+", "", name.removeprefix(prefix)).split(".")
            reduce(lambda node, step: node.setdefault(step, {}), path, tree)[last] = value
    return _with_lists(tree)


def _with_lists(node: Any) -> Any:
    if type(node) is not dict:
        return node
    if all(map(str.isdecimal, node)):
        return [_with_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _with_lists(value) for key, value in node.items()}


def _conversations(models: list[_Exchange], roots: list[_Exchange], fields: Any) -> list[Run]:
    """A framework's own state is the better account, where it has all of the model's calls."""
    runs = longest(chained([exchange.run for exchange in models if exchange.run.parts()], fields))
    asked = sum(len(run.calls()) for run in runs)
    whole = [e.run for e in roots if e.run.parts() and len(e.run.calls()) >= (asked or bool(runs))]
    if whole or not runs:
        return whole
    kept = [run for run in runs if run.calls()] or [max(runs, key=lambda run: len(run.items))]
    others = LeftOut("other exchange with the model, which made no call")
    kept[0].items.insert(0, Item([others] * (len(runs) - len(kept))))
    return kept


def _transcript(
    calls: list[LoggedCall], models: list[_Exchange], roots: list[_Exchange], fields: Any
) -> Transcript:
    run = Transcript(fields, calls, timed=True, messages=_turns(roots) or _turns(models))
    _complete(run, models)
    last_call = max(call.end for call in calls) - 1
    run.answer = _answer(models, last_call) or _answer(roots, last_call)
    return run


def _turns(exchanges: list[_Exchange]) -> list[Message]:
    """A prompt repeats the history, so only its last message can be a new turn."""
    turns = {}
    for exchange in exchanges:
        said = [part for part in exchange.prompt if isinstance(part, Said) and part.role == "user"]
        if said and said[-1] is exchange.prompt[-1]:
            turns[len(said), said[-1]] = Message("user", said[-1].text, 0)
    return list(turns.values())


def _answer(exchanges: list[_Exchange], since: int) -> str | None:
    late = sorted((e for e in exchanges if e.end >= since), key=lambda exchange: exchange.end)
    parts = [part for e in late for part in e.reply if not getattr(part, "aside", False)]
    return parts[-1].text if parts and isinstance(parts[-1], Said) else None


def _complete(run: Transcript, models: list[_Exchange]) -> None:
    """The model's own messages supply the calls, arguments and results that tool spans lack."""
    asks = dict[str, tuple[Asked, int]]()  # an agent's span may repeat its model's
    for exchange in sorted(models, key=lambda exchange: exchange.end):
        for part in exchange.reply:
            if isinstance(part, Asked):
                asks.setdefault(repr(part), (part, exchange.end))
    uses = Counter(ask.id for ask, _ in asks.values())
    told = (p for e in models for p in e.run.parts() if isinstance(p, Told) and uses[p.id] == 1)
    outcomes = {result.id: outcome_of(result) for result in told}
    free = list(run.calls)
    for fits in _by_id, _by_arguments, _by_name:
        for key, (ask, _) in list(asks.items()):
            if found := [call for call in free if fits(ask, call)]:
                free.remove(call := found[0])
                del asks[key]
                if len(found) == 1 or fits is _by_arguments:
                    is_own = call.args is not None and ask.args not in call.args.values()
                    call.args = call.args if is_own else ask.args
                    call.outcome = call.outcome or outcomes.get(ask.id)
    for ask, end in asks.values():
        run.calls.append(LoggedCall(ask.tool, ask.args, end, end + 1, outcomes.get(ask.id)))
        run.notes.append(f"a call to {ask.tool} has no tool span, so it is as the model asked it")
    run.calls.sort(key=lambda call: call.start)


def _by_id(ask: Asked, call: LoggedCall) -> bool:
    return ask.id is not None and ask.id == call.id and _by_name(ask, call)


def _by_arguments(ask: Asked, call: LoggedCall) -> bool:
    """A span may hold them one level down."""
    return _by_name(ask, call) and ask.args in (call.args, *(call.args or {}).values())


def _by_name(ask: Asked, call: LoggedCall) -> bool:
    """Either may have a prefix, such as a namespace."""
    return re.split(r"[.\s]", ask.tool)[-1] == re.split(r"[.\s]", call.tool)[-1]


def _call(span: _Span, where: str) -> LoggedCall:
    if not span.tool:
        raise TranscriptError(f"{where}: the tool span {span.id} has no {_NAME[0]}.")
    # A clock too coarse to time a call can't order it either.
    call = LoggedCall(span.tool, None, span.start, max(span.end, span.start + 1))
    call.id = span.get("gen_ai.tool.call.id", "tool.id")
    args = from_json(span.get(*_ARGUMENTS, *_INPUT))
    result = span.get(*_RESULT, _CHOICE, "output.value", f"{_LANGFUSE}output")
    if args == from_json(result) == {} and span.get(f"{_ADK}tool_response") is not None:
        args = result = None  # what ADK writes when it is told to keep no content
    match args:
        case {"args": list(positional), "kwargs": dict(named)}:  # as a decorator saw them
            call.args = None if positional else named
        case dict() | "":  # any other text was cut short or withheld
            call.args = args or {}
    if span.get("gen_ai.tool.status"):  # Strands
        result = from_blocks(from_json(result))
    elif span.get(f"{_ADK}event_id"):
        result = from_gemini(from_json(result), "result")
    kind = span.get("error.type")
    parts = read_item(from_json_text(result) or result).parts
    # ADK also marks a span as failed when its tool returns an error, which is then the result.
    if (kind or span.failure is not None) and not (kind == "TOOL_ERROR" and result):
        call.outcome = Outcome(error=_error(span, result))
    elif parts and isinstance(parts[0], Told) and parts[0].id:  # the message that holds the result
        call.id, call.outcome = parts[0].id, outcome_of(parts[0])
    elif result is not None and result not in _WITHHELD:
        call.outcome = Outcome(result)
    return call


def _error(span: _Span, result: Any) -> Exception:
    """A built-in exception comes back as itself. No other class is looked for."""
    kind = str(span.get("error.type", "exception.type") or "")
    message = str(span.get("exception.message") or span.failure or result or "")
    message = message.removeprefix(f"{kind}: ")
    cls = getattr(builtins, kind.removeprefix("builtins."), None)
    if isinstance(cls, type) and issubclass(cls, Exception):
        with suppress(TypeError):  # some take more than a message
            return cls(message.strip("'") if cls is KeyError else message)
    return RuntimeError(": ".join(filter(None, [kind, message])))
