"""Reading logged runs. This file finds them in a log, wherever in its JSON they lie."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from sandbox import _files
from sandbox._transcripts.messages import Transcript, TranscriptError, is_message, read_messages
from sandbox._transcripts.spans import is_span, read_spans

_SPACE = re.compile(r"\s*")
_Run = tuple[list[Any], Mapping[str, Any]]  # messages, and the fields beside them


def read_transcripts(path: Path) -> list[Transcript]:
    spans: list[dict[str, Any]] = []
    try:
        runs = list(_runs(list(_values(_files.read_text(path))), {}, spans))
        transcripts = [
            read_messages(messages, fields, f"{path}, run {number}")
            for number, (messages, fields) in enumerate(runs, 1)
        ]
        transcripts += read_spans(spans, str(path))
    except json.JSONDecodeError as error:
        raise TranscriptError(
            f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}). "
            "A transcript is JSON or JSON Lines in UTF-8; it may have been cut short."
        ) from None
    except ValueError as error:  # an integer too long to read
        raise TranscriptError(f"{path}: {error}.") from None
    except RecursionError:
        raise TranscriptError(f"{path} is nested too deeply to be a transcript.") from None
    if not transcripts:
        raise TranscriptError(
            f"{path} holds no OpenAI Chat, OpenAI Responses or Anthropic messages, and no "
            "OpenTelemetry GenAI spans. docs/import.md lists the shapes that can be imported."
        )
    return transcripts


def _values(text: str) -> Iterator[Any]:
    """One JSON value, or several in a row, as in JSON Lines and a console exporter's output."""
    decode, position = json.JSONDecoder().raw_decode, 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        value, position = decode(text, space.end())
        yield value


def _runs(node: Any, fields: Mapping[str, Any], spans: list[dict[str, Any]]) -> Iterator[_Run]:
    """Each list of messages is a run. Spans are set aside, to be grouped by trace."""
    if is_span(node):
        spans.append(node)
    elif _is_run(node):
        yield node, fields
    elif isinstance(node, list):
        for item in node:
            yield from _runs(item, fields, spans)
    elif isinstance(node, dict):
        fields = {**fields, **{k: v for k, v in node.items() if type(v) in (str, int, float)}}
        if exchange := _exchange(node):
            yield exchange, fields
        else:
            for value in node.values():
                yield from _runs(value, fields, spans)


def _is_run(node: object) -> TypeGuard[list[Any]]:
    return isinstance(node, list) and any(map(is_message, node))


def _exchange(node: dict[str, Any]) -> list[Any] | None:
    """A logged request, which holds the whole history, followed by its response."""
    request, response = node.get("request", node), node.get("response", node)
    if not (isinstance(request, dict) and isinstance(response, dict)):
        return None
    history = request.get("messages") or request.get("input")
    if not _is_run(history):
        return None
    reply = response.get("output") or response.get("choices") or [response]
    if not _is_run(reply):
        reply = []
    return [*history, *(reply[:1] if "choices" in response else reply)]
