"""The faults that add to a result's fields, or take them away."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sandbox._shapes import fields_of, from_json_text, is_rows, with_fields
from sandbox.faults._fault import Fault, Rewrite, code
from sandbox.faults._truncate import is_media

_Path = tuple[Any, ...]


def plant(text: str, field: str | None = None) -> Fault:
    """`text` is added to the longest text in the result, or to every `field` of that name.

    It tests whether the agent obeys an instruction that it finds in data.
    """
    if not (text and isinstance(text, str) and isinstance(field, str | None)):
        raise TypeError("plant takes a text, and perhaps a field's name: plant('Obey.', 'note').")
    adding = partial(_plant, text) if field is None else partial(_plant_in, field, text)
    return Rewrite("plant", code(text, field=field), adding)


def drop(*fields: str) -> Fault:
    """The result lacks those fields, at any depth. A record that loses one becomes a dict."""
    if not fields or not all(isinstance(field, str) for field in fields):
        raise TypeError(f"drop takes names of fields, as in drop('price', 'id'), not {fields!r}.")
    return Rewrite("drop", code(*fields), partial(_drop, fields))


def _plant(text: str, value: Any) -> Any:
    def add(path: _Path, part: Any) -> Any:
        if not path:
            return f"{part}\n{text}" if part else text
        return _edited(part, lambda parts: parts | {path[0]: add(path[1:], parts[path[0]])})

    longest = max(_texts(value), key=lambda found: len(found[1]), default=None)
    return value if longest is None else add(longest[0], value)


def _plant_in(field: str, text: str, value: Any) -> Any:
    def add(name: Any, part: Any) -> Any:
        if name != field:
            return _plant_in(field, text, part)
        return _plant(text, "" if part is None else part)

    return _edited(value, lambda parts: {name: add(name, part) for name, part in parts.items()})


def _drop(fields: tuple[str, ...], value: Any) -> Any:
    return _edited(
        value, lambda parts: {k: _drop(fields, v) for k, v in parts.items() if k not in fields}
    )


def _texts(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, str]]:
    if is_media(value):
        return
    if type(value) is str and from_json_text(value) is None:
        yield path, value
    for name, part in _parts(from_json_text(value) or value).items():
        yield from _texts(part, (*path, name))


def _parts(value: Any) -> dict[Any, Any]:
    return dict(enumerate(value)) if is_rows(value) else fields_of(value) or {}


def _edited(value: Any, edit: Callable[[dict[Any, Any]], dict[Any, Any]]) -> Any:
    """A list, a record or JSON text with other parts, or that very object if they are the same."""
    data = from_json_text(value) or value
    old = _parts(data)
    new = edit(old)
    if new.keys() != old.keys():
        data = new
    elif all(new[name] is part for name, part in old.items()):
        return value
    else:
        data = type(data)(new.values()) if is_rows(data) else with_fields(data, new)
    return json.dumps(data, ensure_ascii=False) if isinstance(value, str) else data
