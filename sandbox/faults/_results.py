"""The faults that change a result, which may be data, a record or JSON text."""

import copy
import enum
import json
import operator
import re
import types
import typing
from bisect import bisect_right
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from sandbox._calls import CUT_MARKER, Cut, Outcome
from sandbox._errors import SandboxError
from sandbox._shapes import fields_of, from_json_text, has_rows, is_rows, with_fields
from sandbox.faults._fault import Fault, OnWire, Target, code, require_function

_Parts = dict[Any, Any]  # a record's fields by name, or a list's items by number
_GONE = object()
_ATOMS = {str, int, float, bool, types.NoneType}

# How a data URL, a PNG, a JPEG, a GIF, a WebP or a PDF starts, in base64 and as bytes.
_STARTS = ("iVBORw0K", "/9j/", "R0lGOD", "UklGR", "JVBERi", r"b'\x89PNG", r"b'\xff\xd8")
_BINARY = re.compile("|".join([r"data:[\w/+.-]+;base64,", *map(re.escape, _STARTS)]))
_MAY_HOLD_MORE = {*"[{ \t\r\nd", *(start[0] for start in _STARTS)}  # a text that starts so
_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document)([-_]url)?|binary|inline_?[dD]ata")
_NAMES_A_KIND = {"type", "kind", "mimeType", "mime_type", "media_type"}
_PAYLOADS = {"data", "base64", "source", "url", "image_url", "file_data", "file_id", "blob"}
_HEADER = re.compile(r"(?i)(col(umn)?s?|headers?|fields?)(_?(names|types|info))?|schema|d?types")


def empty(value: Any = ...) -> Fault:
    """The call finds nothing, and the tool is not asked.

    Without `value`, the shape comes from the recorded result, else from the return annotation.
    """
    typed = "" if value is ... else code(value)
    return Fault("empty", typed, partial(_empty, value), _replaces=True)


def _empty(value: Any, outcome: Outcome, target: Target) -> Outcome:
    if value is not ...:
        return Outcome(
            copy.deepcopy([value] if target.stream and type(value) is not list else value)
        )
    for result in [[]] if target.stream else target.recorded():
        return Outcome(emptied(result))
    if (value := _of_type(target.returns())) is ...:
        raise SandboxError(
            f"faults.empty() can't tell what an empty result of {target.tool} looks like: none is "
            "recorded, and its return annotation does not say. Give a value: faults.empty([])."
        )
    return Outcome(value)


def emptied(result: Any) -> Any:
    if (parsed := from_json_text(result)) is not None:
        return json.dumps(emptied(parsed))
    if has_rows(result) or isinstance(result, str | bytes):
        return _blank(result)
    return {} if isinstance(result, abc.Mapping) else None


def _blank(value: Any) -> Any:
    """An envelope keeps its keys and flags, and loses everything that could be the answer."""
    if fields_of(value) is not None:
        return _each(value, lambda _, part: _blank(part))
    if is_rows(value) or type(value) in (str, bytes, int, float):
        return type(value)()
    return value if type(value) is bool else None


def _of_type(annotation: Any) -> Any:
    origin, inner = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        found = [value for value in map(_of_type, inner) if value is not ...]
        return min(found, key=lambda value: value is None, default=...)
    if origin in (None, types.NoneType):
        return None
    if origin in (list, tuple, set, frozenset, str, bytes):
        return origin()
    if origin in (abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable):
        return []
    return {} if isinstance(origin, type) and issubclass(origin, abc.Mapping) else ...


def rewrite(fn: Callable[[Any], Any]) -> Fault:
    """The agent sees `fn(result)`. For a stream, `fn` gets and gives the list of items."""
    require_function("rewrite", fn)
    return Fault("rewrite", code(fn), partial(_rewrite, fn))


def _rewrite(fn: Callable[[Any], Any], outcome: Outcome, target: Target) -> Outcome:
    if outcome.error is not None and not target.stream:
        return outcome
    try:
        old, new = outcome.result, fn(copy.deepcopy(outcome.result))
        new = list(new) if target.stream else new
    except Exception as error:
        raise SandboxError(
            f"faults.rewrite({code(fn)}) raised {error!r} on a result of {target.tool}. Fix that "
            "function; to make the call fail, inject faults.error()."
        ) from error
    with suppress(ValueError):  # an array's `==` has no single truth
        if type(new) is type(old) and repr(new) == repr(old) and new == old:  # 1 is not True
            return outcome
    return structs.replace(outcome, result=new)


def plant(text: str, field: str | None = None) -> Fault:
    """`text` is added to the longest text in the result, or to every `field` of that name.

    It tests whether the agent obeys an instruction that it finds in data.
    """
    if not (text and isinstance(text, str) and isinstance(field, str | None)):
        raise TypeError("plant takes a text, and perhaps a field's name: plant('Obey.', 'note').")
    return Fault("plant", code(text, field=field), partial(_alter, partial(_plant, text, field)))


def _plant(text: str, field: str | None, value: Any) -> Any:
    def inside(name: Any, part: Any) -> Any:
        if name != field:
            return _plant(text, field, part)
        return text if part is None else _plant(text, None, part)

    def add(part: Any, path: tuple[Any, ...]) -> Any:
        if not path:
            return f"{part}\n{text}" if part else text
        parts = _parts(part)
        return _rebuilt(part, parts | {path[0]: add(parts[path[0]], path[1:])})

    if field is not None:
        return _each(value, inside)
    length, path = _longest({0: value}, -1)
    return add(value, path[1:]) if length >= 0 else value


def _longest(parts: _Parts, length: int) -> tuple[int, tuple[Any, ...]]:
    """The length and the place of the first longest text, if that is longer than `length`."""
    path: tuple[Any, ...] = ()
    for name, part in parts.items():
        if type(part) in _ATOMS and (type(part) is not str or len(part) <= length):
            continue
        if _is_media(part):
            continue
        if type(part) is str and from_json_text(part) is None:
            length, path = len(part), (name,)
        elif (found := _longest(_parts(part), length))[1]:
            length, path = found[0], (name, *found[1])
    return length, path


def drop(*fields: str) -> Fault:
    """The result lacks those fields, at any depth. A record that loses one becomes a dict."""
    if not fields or not all(isinstance(field, str) for field in fields):
        raise TypeError(f"drop takes names of fields, as in drop('price', 'id'), not {fields!r}.")
    return Fault("drop", code(*fields), partial(_alter, partial(_drop, fields)))


def _drop(fields: tuple[str, ...], value: Any) -> Any:
    left = dict(old := _parts(value))
    for name in fields:
        left.pop(name, None)
    new = {n: less for n, part in _nested(left) if (less := _drop(fields, part)) is not part}
    return _rebuilt(value, left | new) if new or len(left) < len(old) else value


def _alter(change: Callable[[Any], Any], outcome: Outcome, target: Target) -> Outcome:
    result = change(outcome.result)
    return outcome if result is outcome.result else structs.replace(outcome, result=result)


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
    given = [(unit, budget) for unit, budget in budgets.items() if budget is not None]
    if len(given) != 1 or type(given[0][1]) is not int or given[0][1] < 0:
        raise ValueError("truncate takes one of chars=, bytes=, tokens= or items=, 0 or more.")
    if (tokens is None) != (count is None):
        raise ValueError("tokens= and count= go together: count(text) gives a number of tokens.")
    require_function("count=", count or len)
    apply = partial(_cut_text, *given[0], count) if items is None else partial(_cut_items, items)
    wire = None if bytes is None else OnWire("cut", after=True, bytes=bytes)
    return Fault("truncate", code(**budgets, count=count), apply, _request=wire)


def _cut_text(unit: Any, budget: int, count: Any, outcome: Outcome, target: Target) -> Outcome:
    def size(text: str) -> int:
        if unit == "bytes":
            return len(text.encode(errors="surrogateescape" if binary else "surrogatepass"))
        try:
            return operator.index((count or len)(text))
        except Exception as error:  # the agent would take it for the tool's own
            raise SandboxError(
                f"faults.truncate({code(count=count)}) could not count a text: {error!r}. count= "
                "must give a whole number, as lambda text: len(encode(text)) does."
            ) from error

    def longest(text: str, ending: str) -> str:
        """The longest start of `text` that fits with `ending`. It never splits a character."""
        if unit == "chars":
            return text[: max(budget - len(ending), 0)]
        ends = range(1, (len(text) if count else min(len(text), budget)) + 1)
        return text[: bisect_right(ends, budget, key=lambda end: size(text[:end] + ending))]

    result, pieces = outcome.result, list[str]()
    for nothing in ("", b"") if target.stream else ():  # a stream of either is measured as one
        if isinstance(result, list) and all(isinstance(item, type(nothing)) for item in result):
            result = nothing.join(result)
    binary, has_media = isinstance(result, bytes | bytearray), _has_media(result)
    if has_media:
        _with_texts(result, lambda piece: pieces.append(piece) or piece)  # type: ignore[func-returns-value]
    elif outcome.error is None or target.stream:
        pieces.append(result.decode(errors="surrogateescape") if binary else _text(result))
    if not pieces or (total := size(text := "".join(pieces))) <= budget:
        return outcome
    kept = longest(text, marker := longest(CUT_MARKER, ""))
    left = _shared_out(pieces, len(kept), marker)
    seen = _with_texts(result, lambda _: next(left, "")) if has_media else kept + marker
    seen = seen.encode(errors="surrogateescape") if binary else seen
    cut = Cut(unit, total, size(kept) if kept else 0)  # a tokenizer may count a token for no text
    return _with_cut(outcome, [seen] if target.stream and type(seen) is not list else seen, cut)


def _shared_out(pieces: list[str], length: int, marker: str) -> Iterator[str]:
    """The pieces that hold the first `length` characters, with the marker on the last."""
    for piece in pieces:
        if length >= 0:
            yield piece if length >= len(piece) else piece[:length] + marker
        length -= len(piece)


def _cut_items(budget: int, outcome: Outcome, target: Target) -> Outcome:
    lengths: list[int] = []
    result = _cut_rows(data := from_json_text(outcome.result) or outcome.result, budget, lengths)
    if max(lengths, default=0) <= budget:
        return outcome
    cut = Cut("items", sum(lengths), sum([min(length, budget) for length in lengths]))
    return _with_cut(outcome, result if data is outcome.result else _text(result), cut)


def _cut_rows(value: Any, budget: int, lengths: list[int]) -> Any:
    if is_rows(value) and not (len(value) == 2 and _headers(_parts(value)) == {0}):
        lengths.append(len(value))
        return type(value)(_in_order(value)[:budget])
    parts = {} if type(value) is str else _parts(value)
    inner = {name: part for name, part in parts.items() if type(part) not in _ATOMS}
    headers = _headers(inner) if len(inner) > 1 else ()
    cut = {n: _cut_rows(part, budget, lengths) for n, part in inner.items() if n not in headers}
    return _rebuilt(value, parts | cut) if cut else value


def _headers(parts: _Parts) -> set[Any]:
    """The parts that describe another part's rows: by name, or by naming each of its cells."""
    named = {name for name in parts if _HEADER.fullmatch(str(name))}
    lists = {name: _in_order(value) for name, value in parts.items() if is_rows(value)}
    widths = {len(rows[0]) for rows in lists.values() if rows and is_rows(rows[0])}
    names = {name for name, items in lists.items() if all(isinstance(i, str) for i in items)}
    fitting = {name for name in names - {"index"} if len(lists[name]) in widths}
    return fitting | (named if any(has_rows(parts[k]) for k in parts.keys() - named) else set())


def _with_cut(outcome: Outcome, result: Any, cut: Cut) -> Outcome:
    if outcome.cut and outcome.cut.unit == cut.unit:  # what an earlier budget hid stays unseen
        cut = replace(cut, total=outcome.cut.total)
    return Outcome(result, outcome.error, outcome.returned, cut, outcome.injected)


def _is_media(value: Any) -> bool:
    """An image, a sound or a file: as its data, a library's object or a block of a model's API."""
    if type(value) is not dict and isinstance(value := from_json_text(value) or value, str | bytes):
        return _BINARY.match(str(value[:80])) is not None
    if not (fields := _parts(value)):
        return hasattr(value, "_repr_png_") or hasattr(value, "to_image_content")
    if len(fields) > 1 and _NAMES_A_KIND.isdisjoint(fields):
        return False
    kind = str(fields.get("type") or fields.get("kind") or (len(fields) == 1 and min(fields)))
    block = fields | (fields_of(fields.get(kind)) or {})
    is_row = block.keys() & {"text", "content", "path", "description"}
    has_type = block.keys() & (_NAMES_A_KIND - {"type", "kind"})
    return bool((_MEDIA.fullmatch(kind) or has_type) and block.keys() & _PAYLOADS and not is_row)


def _has_media(value: Any, depth: int = 6) -> bool:
    for _, part in _nested(_parts(value)) if depth else ():
        if _has_media(part, depth - 1):
            return True
    return _is_media(value)


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """`value` with each text around its media changed. A block that is left blank is dropped."""

    def inside(name: Any, part: Any) -> Any:
        left = _with_texts(part, change)
        return _GONE if isinstance(name, int) and isinstance(left, str) and not left else left

    if _is_media(value) or isinstance(value, int | float | None):
        return value
    if _has_media(value):
        return _each(value, inside)
    fields = fields_of(value) or {}
    is_block = isinstance(fields.get("text"), str) and ("type" in fields or len(fields) == 1)
    if (left := change(text := fields["text"] if is_block else _text(value))) == text:
        return value
    return with_fields(value, fields | {"text": left}) if is_block and left else left


def _parts(value: Any) -> _Parts:
    if type(value) is dict:
        return value
    if type(data := from_json_text(value) or value) in _ATOMS:
        return {}
    return dict(enumerate(_in_order(data))) if is_rows(data) else fields_of(data) or {}


def _nested(parts: _Parts) -> list[tuple[Any, Any]]:
    """Those that may hold more than a number or plain text."""
    return [
        (name, part)
        for name, part in parts.items()
        if (part[:1] in _MAY_HOLD_MORE if type(part) is str else type(part) not in _ATOMS)
    ]


def _rebuilt(value: Any, parts: _Parts) -> Any:
    if type(value) is dict:
        return parts
    if (data := from_json_text(value)) is not None:
        return _text(_rebuilt(data, parts))
    if is_rows(value):
        return type(value)(parts.values())
    return with_fields(value, parts) if len(parts) == len(_parts(value)) else parts


def _each(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """With `change(name, part)` for each part that is not `_GONE`; itself if nothing changed."""
    if not (old := _parts(value)):
        return value
    new = {name: left for name, part in old.items() if (left := change(name, part)) is not _GONE}
    is_same = len(new) == len(old) and all(map(operator.is_, new.values(), old.values()))
    return value if is_same else _rebuilt(value, new)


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
