"""Looking into a result for its rows, whether it is data, a record or JSON text."""

import copy
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

_ERROR_TEXT = re.compile(
    r"\s*(?:[\w.]*(?:Error|Exception)|error|ERROR)(?::| (?:executing|calling) tool\b)"
    r"|Traceback \(most recent call last\)"
)


def from_json_text(value: object) -> list[Any] | dict[str, Any] | None:
    """The list or object that `value` spells, if it is JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return None
    try:
        parsed: list[Any] | dict[str, Any] = json.loads(value)
    except (ValueError, RecursionError):
        return None
    return parsed


def is_rows(value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and not hasattr(value, "_fields")


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The fields of a mapping, dataclass, named tuple or pydantic model."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return dict(value) if hasattr(type(value), "model_fields") else None


def with_fields(value: Any, fields: dict[Any, Any]) -> Any:
    """A copy of what `fields_of` read, with other values."""
    if isinstance(value, tuple):
        return type(value)(**fields)
    if hasattr(type(value), "model_copy"):
        return value.model_copy(update=fields)
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return fields
    changed = copy.copy(value)
    for name, item in fields.items():
        if isinstance(changed, dict):
            changed[name] = item
        else:
            object.__setattr__(changed, name, item)  # it may be frozen
    return changed


def has_rows(value: Any) -> bool:
    """Whether `value` is a list, or an envelope around one such as `{"rows": [...]}`."""
    return is_rows(value) or any(map(has_rows, (fields_of(value) or {}).values()))


def is_empty(value: Any) -> bool:
    """Whether a result says that nothing was found."""
    if (parsed := from_json_text(value)) is not None:
        value = parsed
    if value is None or (isinstance(value, str | bytes | Mapping) and not value):
        return True
    return has_rows(value) and _holds_nothing(value)


def _holds_nothing(value: Any) -> bool:
    if (fields := fields_of(value)) is not None:
        return all(map(_holds_nothing, fields.values()))
    if value is None or isinstance(value, bool):
        return True
    return (is_rows(value) or isinstance(value, str | int | float)) and not value


def is_error(value: Any) -> bool:
    """Whether a result says that the call failed. A count such as `{"errors": 3}` is data."""
    value = from_json_text(value) or value
    if isinstance(value, str):
        return _ERROR_TEXT.match(value) is not None
    fields = fields_of(value) or {}
    told = [fields.get(name) for name in ("error", "isError", "is_error")]
    if fields.keys() <= {"errors", "data"} and is_empty(fields.get("data")):
        told.append(fields.get("errors"))
    return (
        any(said is True or (isinstance(said, str | dict | list) and said) for said in told)
        or any(fields.get(name) is False for name in ("ok", "success"))
        or (isinstance(status := fields.get("status"), str) and status.lower() == "error")
    )
