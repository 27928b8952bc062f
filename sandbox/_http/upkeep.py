"""An HTTP file as a conversation to read or compare, and the merging of two branches' files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from sandbox._cassette.diff import shared_start
from sandbox._http import file
from sandbox._http.file import Exchange, Message, Request, events_in
from sandbox._http.secrets import pieces
from sandbox._text import clip, one_line, printable

_WIDTH = 100
_NOISE = ("role", "type", "id", "index", "call_id", "tool_call_id", "tool_use_id", "finish_reason")


def show(path: Path, full: bool = False) -> Iterator[str]:
    """Each request by what it adds to an earlier one, then its answer."""
    run, earlier = None, list[Request]()
    for exchange in file.read(path):
        request = exchange.request
        if run != (run := (exchange.test, exchange.trial)):
            earlier = []
            yield one_line(f"{exchange.test} trial {exchange.trial}".strip())
        yield one_line(f"  {request} -> {_outcome(exchange)}")
        for label, text in _parts(exchange, earlier, full):
            if full:
                yield printable(f"    {label}: {text}".replace("\n", "\n      "))
            else:
                yield clip(one_line(f"    {label}: {text}"), _WIDTH)
        earlier = [*earlier[-3:], request]


def merge(base: Path, ours: Path, theirs: Path) -> list[str]:
    """Write both sides' changes to `ours`, and tell what could not be kept."""
    return file.extend(ours, file.read(theirs), file.read(base))


def _outcome(exchange: Exchange) -> str:
    if exchange.response:
        return str(exchange.response.status)
    return "cancelled" if exchange.cancelled else clip(_words(exchange.error), _WIDTH)


def _parts(exchange: Exchange, earlier: list[Request], full: bool) -> Iterator[tuple[str, str]]:
    request, response = exchange.request, exchange.response
    turns, last = request.turns(), earlier[-1] if earlier else Request("", "")
    if full and request.headers != last.headers:
        yield "headers", _json(request.headers)
    if isinstance(request.json, dict) and turns:
        before = last.json if isinstance(last.json, dict) else {}
        for name, value in request.json.items():
            if value is not turns and value != before.get(name):
                yield name, _words(value) if isinstance(value, str) else _json(value)
        for turn in turns[max((shared_start(turns, e.turns()) for e in earlier), default=0) :]:
            role = turn.get("role") or turn.get("type") if isinstance(turn, dict) else None
            yield str(role or "input"), _words(turn)
    elif request.body():
        yield "sent", _body(request)
    if response and response.body():
        yield "reply", _reply(response) if request.asks_model() else _body(response)


def _reply(response: Message) -> str:
    if isinstance(tree := response.json, dict):
        said = (tree.get(name) for name in ("choices", "content", "output", "candidates"))
        return _words(next(filter(None, said), tree))
    events = [event for *_, event in events_in(response.text)]
    streamed = "".join(holder[name] for event in events for _, holder, name in pieces(event))
    return streamed or _body(response)


def _body(message: Message) -> str:
    if message.base64:
        return f"{len(message.base64):,} bytes"
    return message.text or _json(message.json)


def _words(node: Any) -> str:
    """The text and the tool calls in a message, whichever API shaped it."""
    if isinstance(node, list):
        return " ".join(filter(None, map(_words, node)))
    if not isinstance(node, dict):
        return "" if node is None else str(node)
    if "name" in node and (given := node.keys() & {"arguments", "input", "args"}):
        arguments = node[min(given)]
        return f"{node['name']}({arguments if isinstance(arguments, str) else _json(arguments)})"
    return _words([v for name, v in node.items() if name not in _NOISE])


def _json(tree: Any) -> str:
    return msgspec.json.encode(tree).decode()
