"""Spans, in the conventions of OpenTelemetry, OpenInference or Langfuse. A trace is a run."""

import builtins
import datetime as dt
import json
import re
from collections import ChainMap, Counter, defaultdict
from contextlib import suppress
from functools import reduce
from itertools import takewhile
from typing import Any, NamedTuple

from sandbox._calls import Outcome
from sandbox._shapes import from_json_text
from sandbox._transcripts import formats
from sandbox._transcripts.finding import Finder, Run, chained, longest
from sandbox._transcripts.formats import Asked, Item, Part, Said, Told, fields_of, first, from_json
from sandbox._transcripts.pairing import SHAPES, LoggedCall, Message, Transcript, TranscriptError

# Where each convention and framework keeps a fact. An event's own names follow the event's.
_ADK, _LANGFUSE = "gcp.vertex.agent.", "langfuse.observation."
_KIND = ("openinference.span.kind", f"{_LANGFUSE}type")
_INPUT = ("gen_ai.input.messages", f"{_ADK}llm_request", "input.value", f"{_LANGFUSE}input")
_OUTPUT = ("gen_ai.output.messages", f"{_ADK}llm_response", "output.value", f"{_LANGFUSE}output")
_ARGUMENTS = ("gen_ai.tool.call.arguments", f"{_ADK}tool_call_args", "tool_arguments")
_RESULT = ("gen_ai.tool.call.result", f"{_ADK}tool_response", "tool_response")
_PROMPT, _CHOICE = "gen_ai.user.message.content", "gen_ai.choice.message"
_ABOUT_A_CALL = re.compile(  # any other attribute may be its result
    r"(langfuse|otel|logfire|code|thread|process|service|http|server|network|exception|error)\."
    r"(?!.*(output|result|response)$)|.*(arg|param|input|request|gen_ai\.(user|tool)\.message|usage\.)"
    r"|(.*[._])?(ids?|name|type|kind|status|description|schema|version|system|model|time|ms)$|.*Id$"
)
_WITHHELD = ("[REDACTED]", "__REDACTED__", "<not serializable>", "<not specified>")
_EPOCH = dt.datetime.fromtimestamp(0, dt.UTC)


class _Span:
    """`attributes` holds its events' too, all by dotted names."""

    def __init__(self, item: dict[str, Any]) -> None:
        own = fields_of(item.get("context")) | fields_of(item.get("status")) | fields_of(item)
        self.trace, self.id = own["trace_id"].removeprefix("0x"), str(first(own, "span_id", "id"))
        self.parent = str(first(own, "parent_span_id", "parent_id", "parent_observation_id"))
        if "start_time" in own:
            times = map(_nanoseconds, [own["start_time"], first(own, "end_time", "start_time")])
        else:
            times = map(int, [item["startTimeUnixNano"], item["endTimeUnixNano"]])
        self.start, self.end = times
        failed = first(own, "code", "status_code", "level") in (2, "STATUS_CODE_ERROR", "ERROR")
        message = first(own, "message", "description", "status_message") or ""
        self.failure = str(message) if failed else None

        self.attributes = {_KIND[0]: own["span_kind"]} if "span_kind" in own else {}  # Phoenix's
        self.attributes |= _attributes(own.get("attributes")) if "span_id" in own else _sent(own)
        for event in own.get("events") or ():
            for name, value in _attributes(event.get("attributes")).items():
                dotted = name if "." in name else f"{event.get('name')}.{name}"
                self.attributes.setdefault(dotted, value)

        kinds, name = {str(self.get(name)).lower() for name in _KIND}, self.get("gen_ai.tool.name")
        operation = self.get("gen_ai.operation.name")
        is_tool = "tool" in kinds or (operation == "execute_tool" if operation else name)
        # ADK adds a span for a turn's calls together, beside the span of each.
        self.is_tool = is_tool and name != "(merged tools)"
        self.tool = name or self.get("tool.name") or ("tool" in kinds and own.get("name"))
        replied = self.get(f"{_ADK}llm_response", _CHOICE) is not None
        self.is_model = operation or replied or kinds & {"llm", "generation"}

    def get(self, *names: str) -> Any:
        return first(self.attributes, *names)


class _Exchange(NamedTuple):
    """A request to the model and its reply, or else a whole run's input and output."""

    end: int
    prompt: list[Part]
    reply: list[Part]
    run: Run


def read_spans(items: list[Any], where: str) -> tuple[list[Transcript], list[Run]]:
    """The traces that have tool spans, and the conversations of the others."""
    traces: defaultdict[str, dict[str, _Span]] = defaultdict(dict)
    spans = [_span(item, f"{where}, span {number}") for number, item in enumerate(items, 1)]
    for span in sorted(spans, key=lambda span: (span.start, span.end)):
        traces[span.trace][span.id] = span  # an exporter may send a span twice
    transcripts, conversations = [], []
    for trace, by_id in traces.items():
        fields = ChainMap({"trace_id": trace}, next(iter(by_id.values())).attributes)
        calls, outside = _calls(by_id)
        models = [_exchange(span, fields) for span in outside if span.is_model]
        roots = [_exchange(s, fields) for s in outside if s.parent not in by_id and s.get(*_KIND)]
        if calls:
            run = Transcript(fields, calls, timed=True, messages=_turns(roots) or _turns(models))
            _complete(run, models)
            run.lost = [
                f"{where}, trace {trace}: {call.unread[0]!r} is in no known format, and may be the "
                f"result of {call.tool}. Name it {_RESULT[0]}, or remove it."
                for call in calls
                if call.unread and not call.outcome
            ]
            last_call = max(call.end for call in calls) - 1
            run.answer = _answer(models, last_call) or _answer(roots, last_call)
            transcripts.append(run)
        else:
            conversations += _conversations(models, roots, fields)
    return transcripts, chained(conversations, ChainMap())


def _span(item: dict[str, Any], place: str) -> _Span:
    try:
        span = _Span(item)
    except KeyError as error:
        raise TranscriptError(f"{place} has no {error}. Export the spans again.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise TranscriptError(f"{place} is not a span: {error}. Export the spans again.") from None
    for name in () if span.is_tool else span.attributes.keys() - _KIND:
        if name.endswith("span.kind") and str(span.get(name)).lower() == "tool":
            raise TranscriptError(f"{place} is a call in the conventions of {name}. {SHAPES}")
    if span.is_tool and not span.tool:
        raise TranscriptError(f"{place} is a call, but has no gen_ai.tool.name.")
    return span


def _sent(own: dict[str, Any]) -> dict[str, Any]:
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


def _value(wrapped: Any) -> Any:
    kind, value = next(iter((wrapped or {"": None}).items()))
    if kind == "arrayValue":
        return [_value(item) for item in value.get("values", ())]
    if kind == "kvlistValue":
        return _attributes(value.get("values", []))
    return {"intValue": int, "doubleValue": float}.get(kind, lambda same: same)(value)


def _nanoseconds(time: str) -> int:
    instant = dt.datetime.fromisoformat(time)
    since = instant.replace(tzinfo=instant.tzinfo or dt.UTC) - _EPOCH
    return since // dt.timedelta.resolution * 1000


def _calls(spans: dict[str, _Span]) -> tuple[list[LoggedCall], list[_Span]]:
    """The calls, and the spans outside them. What a tool calls is part of that one call."""
    children = defaultdict(list)
    for span in spans.values():
        children[span.parent if span.parent in spans else None].append(span)
    pending, owners = children[None], dict[str, str]()
    calls = {key: _call(span) for key, span in spans.items() if span.is_tool}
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
    reply = list(filter(formats.is_from_model, told.parts()[len(prompt) * repeats :]))
    items = told.items if repeats else asked.items + told.items
    links = ChainMap(fields, dict(asked.fields), dict(told.fields))
    return _Exchange(span.end, prompt, reply, Run(items, links, open=True))


def _side(value: Any, listed: Any, role: str, fields: ChainMap[str, Any]) -> Run:
    """Messages in a provider's format, else as the span lists them, else plain text."""
    data = from_json_text(value) or value
    for form in data, listed:
        if runs := Finder().runs(form, fields):
            return runs[0]
    parts: list[Part] = [formats.Stray(role, data, speaks=role == "assistant")]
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
    runs = longest(chained([each.run for each in models if each.run.parts()], fields))[0]
    asked = sum(len(run.calls()) for run in runs)
    whole = [e.run for e in roots if e.run.parts() and len(e.run.calls()) >= (asked or bool(runs))]
    if whole or not runs:
        return whole
    kept = [run for run in runs if run.calls()] or [max(runs, key=lambda run: len(run.items))]
    others = formats.LeftOut("other exchange with the model, which made no call")
    kept[0].items.insert(0, Item([others] * (len(runs) - len(kept))))
    return kept


def _turns(exchanges: list[_Exchange]) -> list[Message]:
    """A prompt repeats the history, so only its last message can be a new turn."""
    turns = {}
    for exchange in exchanges:
        said = [part for part in exchange.prompt if isinstance(part, Said) and part.role == "user"]
        if said and said[-1] is exchange.prompt[-1]:
            turns[len(said), said[-1]] = Message("user", said[-1].text, 0)
    return list(turns.values())


def _answer(exchanges: list[_Exchange], since: int) -> str | None:
    """The text that ends the last reply, which may be logged as the pieces of a stream."""
    late = sorted((e for e in exchanges if e.end >= since and e.reply), key=lambda e: e.end)
    spoken = takewhile(formats.is_from_model, late[-1].run.parts()[::-1] if late else ())
    texts: list[Any] = list(takewhile(lambda part: isinstance(part, Said), spoken))
    return "".join(part.text for part in reversed(texts) if not part.aside) or None


def _complete(run: Transcript, models: list[_Exchange]) -> None:
    """The model's own messages supply the calls, arguments and results that tool spans lack."""
    asks = dict[str, tuple[Asked, int]]()  # an agent's span may repeat its model's
    for exchange in sorted(models, key=lambda exchange: exchange.end):
        for part in exchange.reply:
            if isinstance(part, Asked):
                asks.setdefault(repr(part), (part, exchange.end))
    uses = Counter(ask.id for ask, _ in asks.values())
    told = (p for e in models for p in e.run.parts() if isinstance(p, Told) and uses[p.id] == 1)
    outcomes = {result.id: result.outcome() for result in told}
    free = list(run.calls)
    for way in "id", "arguments", "name":
        for key, (ask, _) in list(asks.items()):
            if found := [call for call in free if _fits(ask, call, way)]:
                free.remove(call := found[0])
                del asks[key]
                if len(found) == 1 or way == "arguments":
                    is_own = call.args is not None and ask.args not in call.args.values()
                    call.args = call.args if is_own else ask.args
                    call.outcome = call.outcome or outcomes.get(ask.id)
    for ask, end in asks.values():
        run.calls.append(LoggedCall(ask.tool, ask.args, end, end + 1, outcomes.get(ask.id)))
        run.notes.append(f"a call to {ask.tool} has no tool span, so it is as the model asked it")
    run.calls.sort(key=lambda call: call.start)


def _fits(ask: Asked, call: LoggedCall, way: str) -> bool:
    """Either name may have a prefix, and a span may hold the arguments one level down."""
    if way == "id" and (ask.id is None or ask.id != call.id):
        return False
    if way == "arguments" and ask.args not in (call.args, *(call.args or {}).values()):
        return False
    return re.split(r"[.\s]", ask.tool)[-1] == re.split(r"[.\s]", call.tool)[-1]


def _call(span: _Span) -> LoggedCall:
    # A clock too coarse to time a call can't order it either.
    call = LoggedCall(str(span.tool), None, span.start, max(span.end, span.start + 1))
    call.id = span.get("gen_ai.tool.call.id", "tool.id")
    args = from_json(span.get(*_ARGUMENTS, "gen_ai.tool.message.content", *_INPUT))
    result = span.get(*_RESULT, _CHOICE, "output.value", f"{_LANGFUSE}output")
    if args == from_json(result) == {} and span.get(f"{_ADK}tool_response") is not None:
        args = result = None  # what ADK writes when it is told to keep no content
    match args:
        case {"args": list(positional), "kwargs": dict(named)}:  # as a decorator saw them
            call.args = None if positional else named
        case dict() | "":  # any other text was cut short or withheld
            call.args = args or {}
    if span.get("gen_ai.tool.status"):  # Strands
        result = formats.from_blocks(from_json(result))
    elif span.get(f"{_ADK}event_id"):
        result = formats.from_gemini(from_json(result), "result")
    kind = span.get("error.type")
    parts = formats.read_item(from_json_text(result) or result).parts
    # ADK also marks a span as failed when its tool returns an error, which is then the result.
    if (kind or span.failure is not None) and not (kind == "TOOL_ERROR" and result):
        call.outcome = Outcome(error=_error(span, result))
    elif parts and isinstance(parts[0], Told) and parts[0].id:  # the message that holds the result
        call.id, call.outcome = parts[0].id, parts[0].outcome()
    elif result is not None and result not in _WITHHELD:
        call.outcome = Outcome(result)
    held = (n for n, v in span.attributes.items() if from_json(v) not in (None, "", {}, *_WITHHELD))
    call.unread = [name for name in held if not _ABOUT_A_CALL.match(name)]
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
