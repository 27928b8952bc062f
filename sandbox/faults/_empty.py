"""The fault that finds nothing, in the shape that the tool would say so."""

import copy
import json
import types
import typing
from collections import abc
from dataclasses import dataclass
from typing import Any

from sandbox._calls import Outcome
from sandbox._errors import SandboxError
from sandbox._shapes import fields_of, from_json_text, has_rows, is_rows, with_fields
from sandbox.faults._fault import Fault, Target, code


@dataclass(frozen=True, repr=False)
class _Empty(Fault):
    value: Any

    def _apply(self, outcome: Outcome, target: Target) -> Outcome:
        if self.value is not ...:
            value = copy.deepcopy(self.value)
            return Outcome([value] if target.stream and type(value) is not list else value)
        if target.stream:
            return Outcome([])
        for result in target.recorded():
            return Outcome(_like(result))
        if (value := _of_type(target.returns())) is not ...:
            return Outcome(value)
        raise SandboxError(
            f"faults.empty() can't tell what an empty result of {target.tool} looks like: none is "
            "recorded, and its return annotation does not say. Give a value: faults.empty([])."
        )


def empty(value: Any = ...) -> Fault:
    """The call finds nothing, and the tool is not asked.

    Without `value`, the shape comes from the recorded result, else from the return annotation.
    """
    return _Empty("empty", "" if value is ... else code(value), value, _replaces=True)


def _like(result: Any) -> Any:
    if (parsed := from_json_text(result)) is not None:
        return json.dumps(_like(parsed))
    if has_rows(result):
        return _blank(result)
    if isinstance(result, abc.Mapping):
        return {}
    return result[:0] if isinstance(result, str | bytes) else None


def _blank(value: Any) -> Any:
    """An envelope keeps its keys and flags, and loses everything that could be the answer."""
    if (fields := fields_of(value)) is not None:
        return with_fields(value, {name: _blank(item) for name, item in fields.items()})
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
