"""The fault that holds a result to a budget."""

import enum
import json
import operator
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from sandbox._calls import CUT_MARKER, Cut, Outcome
from sandbox._errors import SandboxError
from sandbox._shapes import fields_of, from_json_text, has_rows, is_rows, with_fields
from sandbox.faults._fault import Fault, OnWire, Target, code, require_function

# How a data URL, a PNG, a JPEG, a GIF, a WebP or a PDF starts, in base64 and as bytes.
_BINARY = re.compile(
    r"data:[\w/+.-]+;base64,|iVBORw0K|/9j/|R0lGOD|UklGR|JVBERi|b'\\x(89PNG|ff\\xd8)"
)
_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document)([-_]url)?|binary|inline_?[dD]ata")
_PAYLOADS = {"data", "base64", "source", "url", "image_url", "file_data", "file_id", "blob"}
_HEADER = re.compile(r"(?i)(col(umn)?s?|headers?|fields?)(_?(names|types|info))?|schema|d?types")


@dataclass(frozen=True, repr=False)
class _CutText(Fault):
    unit: Literal["chars", "bytes", "tokens"]
    budget: int
    size: Callable[[str], int]

    def _apply(self, outcome: Outcome, target: Target) -> Outcome:
        if outcome.error is not None and not target.stream:
            return outcome
        result = _joined(outcome.result) if target.stream else outcome.result
        binary = isinstance(result, bytes | bytearray)
        data = from_json_text(result) or result
        if has_media := not binary and _has_media(data):
            pieces = _texts(data)
        else:
            pieces = [result.decode(errors="surrogateescape") if binary else _text(result)]
        size = _binary_size if binary and self.unit == "bytes" else self.size
        total = size(text := "".join(pieces))
        if total <= self.budget or not pieces:
            return outcome
        marker = self._longest(CUT_MARKER, "", size)
        kept = self._longest(text, marker, size)
        seen: Any = (kept + marker).encode(errors="surrogateescape") if binary else kept + marker
        if has_media:
            left = _shared_out(pieces, len(kept), marker)
            seen = _with_texts(data, lambda _: next(left, ""))
            seen = _text(seen) if isinstance(result, str) else seen
        shown = size(kept) if kept else 0  # a tokenizer may count a token for no text
        is_joined = target.stream and not isinstance(seen, list)
        return _with_cut(outcome, [seen] if is_joined else seen, Cut(self.unit, total, shown))

    def _longest(self, text: str, ending: str, size: Callable[[str], int]) -> str:
        """The longest start of `text` that fits with `ending`. It never splits a character."""
        ends = range(1, len(text) + 1)
        return text[: bisect_right(ends, self.budget, key=lambda end: size(text[:end] + ending))]


@dataclass(frozen=True, repr=False)
class _CutItems(Fault):
    budget: int

    def _apply(self, outcome: Outcome, target: Target) -> Outcome:
        lengths: list[int] = []
        parsed = from_json_text(outcome.result)
        result = self._cut(outcome.result if parsed is None else parsed, lengths)
        cut = Cut("items", sum(lengths), sum(min(length, self.budget) for length in lengths))
        if not cut.unseen:
            return outcome
        return _with_cut(outcome, result if parsed is None else _text(result), cut)

    def _cut(self, value: Any, lengths: list[int]) -> Any:
        if is_rows(value) and not (len(value) == 2 and _headers(dict(enumerate(value))) == {0}):
            lengths.append(len(value))
            return type(value)(_in_order(value)[: self.budget])
        if is_rows(value):  # the names of the columns, and the rows
            return type(value)([value[0], self._cut(value[1], lengths)])
        if (fields := fields_of(value)) is None:
            return value
        rest = fields.keys() - _headers(fields)
        return with_fields(
            value, {k: self._cut(v, lengths) if k in rest else v for k, v in fields.items()}
        )


def _headers(fields: dict[Any, Any]) -> set[Any]:
    """The fields that describe another field's rows: by name, or by naming each of its cells."""
    named = {name for name in fields if _HEADER.fullmatch(str(name))}
    lists = {name: _in_order(value) for name, value in fields.items() if is_rows(value)}
    widths = {len(rows[0]) for rows in lists.values() if rows and is_rows(rows[0])}
    names = {name for name, items in lists.items() if all(isinstance(i, str) for i in items)}
    fitting = {name for name in names - {"index"} if len(lists[name]) in widths}
    return fitting | (named if any(has_rows(fields[k]) for k in fields.keys() - named) else set())


def truncate(
    chars: int | None = None,
    *,
    bytes: int | None = None,
    tokens: int | None = None,
    count: Callable[[str], int] | None = None,
    items: int | None = None,
) -> Fault:
    """Hold the result to one budget. A result that fits is untouched.

    `chars`, `bytes` (UTF-8) and `tokens` (by your `count`) cut its text, marker included. Images
    and files stay whole. `items` keeps its shape and its columns, and drops rows.
    `Step.cut` says how much the agent did not see. On a request, `bytes` breaks the connection.
    """
    budgets = {"chars": chars, "bytes": bytes, "tokens": tokens, "items": items}
    given = [budget for budget in budgets.values() if budget is not None]
    if len(given) != 1 or type(budget := given[0]) is not int or budget < 0:
        raise ValueError("truncate takes one of chars=, bytes=, tokens= or items=, 0 or more.")
    if (tokens is None) != (count is None):
        raise ValueError("tokens= and count= go together: count(text) gives a number of tokens.")
    typed = code(**budgets, count=count)
    if items is not None:
        return _CutItems("truncate", typed, budget)
    if count is not None:
        require_function("count=", count)
        return _CutText("truncate", typed, "tokens", budget, partial(_tokens, count))
    if bytes is not None:
        wire = OnWire("cut", after=True, bytes=budget)
        return _CutText("truncate", typed, "bytes", budget, _utf8_size, _request=wire)
    return _CutText("truncate", typed, "chars", budget, len)


def _with_cut(outcome: Outcome, result: Any, cut: Cut) -> Outcome:
    if outcome.cut and outcome.cut.unit == cut.unit:  # what an earlier budget hid stays unseen
        cut = replace(cut, total=outcome.cut.total)
    return replace(outcome, result=result, cut=cut)


def is_media(value: Any) -> bool:
    """An image, a sound or a file: as its data, a library's object or a block of a model's API."""
    if isinstance(value, str | bytes):
        return _BINARY.match(str(value[:80])) is not None
    if (fields := fields_of(value)) is None:
        return hasattr(value, "_repr_png_") or hasattr(value, "to_image_content")
    kind = str(
        fields.get("type") or fields.get("kind") or (len(fields) == 1 and next(iter(fields)))
    )
    block = fields | (fields_of(fields.get(kind)) or {})
    is_row = block.keys() & {"text", "content", "path", "description"}
    has_type = block.keys() & {"mimeType", "mime_type", "media_type"}
    return bool((_MEDIA.fullmatch(kind) or has_type) and block.keys() & _PAYLOADS and not is_row)


def _has_media(value: Any, depth: int = 6) -> bool:
    inner = value if is_rows(value) else (fields_of(value) or {}).values()
    return is_media(value) or (depth > 0 and any(_has_media(item, depth - 1) for item in inner))


def _texts(value: Any) -> list[str]:
    found = []

    def note(text: str) -> str:
        found.append(text)
        return text

    _with_texts(value, note)
    return found


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """`value` with each text around its media changed. A block that is left blank is dropped."""
    if is_media(value) or isinstance(value, int | float | None):
        return value
    fields = fields_of(value) or {}
    if not _has_media(value):
        is_block = isinstance(fields.get("text"), str) and ("type" in fields or len(fields) == 1)
        text = fields["text"] if is_block else _text(value)
        if (left := change(text)) == text:
            return value
        return with_fields(value, fields | {"text": left}) if is_block and left else left
    if is_rows(value):
        return type(value)(left for item in value if (left := _with_texts(item, change)) != "")
    return with_fields(value, {name: _with_texts(item, change) for name, item in fields.items()})


def _shared_out(pieces: list[str], length: int, marker: str) -> Iterator[str]:
    """The pieces that hold the first `length` characters, with the marker on the last."""
    for piece in pieces:
        if length < len(piece):
            yield piece[:length] + marker
            return
        length -= len(piece)
        yield piece


def _tokens(count: Callable[[str], int], text: str) -> int:
    try:
        return operator.index(count(text))
    except Exception as error:  # the agent would take it for the tool's own
        raise SandboxError(
            f"faults.truncate({code(count=count)}) could not count a text: {error!r}. count= must "
            "give a whole number, as lambda text: len(encode(text)) does."
        ) from error


def _binary_size(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))


def _utf8_size(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))


def _joined(items: list[Any]) -> Any:
    """A stream of text or of bytes is measured as one."""
    for nothing in "", b"":
        if all(isinstance(item, type(nothing)) for item in items):
            return nothing.join(items)
    return items


def _text(result: Any) -> str:
    """The result as a model would be shown it."""
    if isinstance(result, str):
        return result
    try:
        return json.dumps(result, ensure_ascii=False, default=_jsonable)
    except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
        return str(result)


def _jsonable(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if is_rows(value):
        return _in_order(value)
    return str(value) if (fields := fields_of(value)) is None else fields


def _in_order(rows: Any) -> list[Any]:
    # A set's own order changes from process to process.
    return sorted(rows, key=repr) if isinstance(rows, set | frozenset) else list(rows)
