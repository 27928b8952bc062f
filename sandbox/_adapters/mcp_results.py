"""An MCP result is stored as it crosses the wire. Faults work on the payload inside it."""

import json
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import pydantic_core
from jsonschema.validators import validator_for  # type: ignore[import-untyped]
from mcp import MCPError
from mcp.types import CallToolResult, Tool
from pydantic import BaseModel
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from sandbox._adapters._functions import describe
from sandbox._calls import CUT_MARKER, Status
from sandbox._errors import SandboxError
from sandbox._shapes import is_empty

Wire = dict[str, Any]

_STRUCTURED = "structuredContent"
_BLANKS = {"null": None, "string": "", "integer": 0, "number": 0, "boolean": False}
_MAX_STEPS = 10_000  # a schema may require itself


def dump(result: BaseModel) -> Wire:
    """Less what depends on the protocol's version or the connection."""
    wire = result.model_dump(mode="json", by_alias=True, exclude_unset=True)
    meta = own_meta(wire.get("_meta"))
    for name in "_meta", "resultType", "ttlMs", "cacheScope":
        wire.pop(name, None)
    return wire | ({"_meta": meta} if meta else {})


def own_meta(meta: Any) -> Wire:
    reserved = ("io.modelcontextprotocol/", "progressToken", "progress_token")
    return {name: value for name, value in (meta or {}).items() if not name.startswith(reserved)}


def failure(error: Exception) -> Wire:
    """An injected error, as a server reports a tool's failure."""
    if isinstance(error, MCPError):
        raise error
    return {"content": [_text(describe(error))], "isError": True}


def status(wire: Wire) -> Status:
    if wire.get("isError"):
        return "error"
    return "empty" if is_empty(payload_of(wire)) else "ok"


def payload_of(wire: Wire) -> Any:
    """The structured content, else the text; several blocks are a list."""
    if (structured := wire.get(_STRUCTURED)) is not None:
        return structured[box] if (box := _box_of(wire)) else structured
    blocks = [block.get("text", block) for block in wire["content"]]
    return blocks[0] if len(blocks) == 1 and isinstance(blocks[0], str) else blocks


def with_payload(tool: Tool, original: Wire | None, payload: Any) -> Wire:
    """The result that carries what a fault left, in a form that the client will accept."""
    if isinstance(payload, CallToolResult):
        return dump(payload)
    payload = pydantic_core.to_jsonable_python(payload, fallback=str)
    original = original or {}
    structured = original.get(_STRUCTURED)
    # Beside structured content, images were no part of the payload, and a cut leaves them.
    media = [b for b in original.get("content", ()) if "text" not in b and structured is not None]
    if tool.output_schema is not None and not original.get("isError"):
        shown, fitted = _fitted(tool, original, payload)
        return original | {"content": [_text(shown), *media], _STRUCTURED: fitted}
    wire = {name: value for name, value in original.items() if name != _STRUCTURED}
    if structured is None and original and isinstance(payload, list):
        return wire | {"content": [_block(item) for item in payload]}
    if box := _box_of(original):
        wire[_STRUCTURED] = {box: payload}
    elif structured is not None and isinstance(payload, dict):
        wire[_STRUCTURED] = payload
    return wire | {"content": [_text(payload), *media]}


def _fitted(tool: Tool, original: Wire, payload: Any) -> tuple[Any, Any]:
    """What the text shows, and the structured content."""
    assert tool.output_schema is not None
    fitter, fields = Fitter(tool.output_schema), [*tool.output_schema.get("properties", ())]
    box, value = _box_of(original), payload
    if not original and len(fields) == 1 and (fields == ["result"] or isinstance(payload, str)):
        (box,) = fields
    cut = isinstance(payload, str) and payload.endswith(CUT_MARKER)
    if cut and not (box and fitter.accepts({box: payload})):
        with suppress(ValueError):  # as much of the data as the cut text spells
            text = payload.removesuffix(CUT_MARKER)
            value = pydantic_core.from_json(text, allow_partial="trailing-strings")
    structured = {box: value} if box else value
    if not isinstance(payload, list | dict) or is_empty(payload):  # else no data is made up or lost
        structured = fitter.fit(structured)
    if not fitter.accepts(structured):
        raise SandboxError(
            f"What the fault left of a result of {tool.name} can't be made to fit its output "
            "schema, so the client would reject it. Give a value that fits, as in empty(value), "
            "drop only fields that it does not require, or inject an error."
        )
    return payload if payload != "" else structured[box] if box else structured, structured


def _box_of(wire: Wire) -> str | None:
    """Structured content is an object, so servers put any other value under a lone name."""
    structured = wire.get(_STRUCTURED)
    if type(structured) is not dict or len(structured) != 1:
        return None
    ((name, value),) = structured.items()
    is_text = [block.get("text") for block in wire["content"]] == [value]
    return str(name) if name == "result" or is_text else None


def _block(item: Any) -> Wire:
    """An item of what `payload_of` made of several blocks."""
    return item if isinstance(item, dict) and "type" in item else _text(item)


def _text(payload: Any) -> Wire:
    text = payload if isinstance(payload, str) else json.dumps(payload, ensure_ascii=False)
    return {"type": "text", "text": text}


class Fitter:
    """Brings an emptied or cut value back within a schema, inventing as little as it can."""

    def __init__(self, schema: dict[str, Any]) -> None:
        # An empty registry, so that a remote $ref is never fetched.
        self._validator = validator_for(schema)(schema, registry=Registry())
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        self._steps = 0

    def accepts(self, value: Any, schema: Any = None) -> bool:
        validator = self._validator if schema is None else self._validator.evolve(schema=schema)
        return bool(validator.is_valid(value))

    def fit(self, value: Any) -> Any:
        """The nearest value found, which `accepts` may still refuse."""
        return self._fit(value, self._validator.schema, 0)

    def _fit(self, value: Any, schema: Any, depth: int) -> Any:
        self._steps += 1
        if type(schema) is not dict or depth > 64 or self._steps > _MAX_STEPS:
            return value
        if self.accepts(value, schema):
            return value
        if schema.get("$ref", "").startswith("#"):
            return self._fit(value, self._resolver.lookup(schema["$ref"]).contents, depth + 1)
        if "const" in schema or schema.get("enum"):
            return schema["const"] if "const" in schema else schema["enum"][0]
        for part in schema.get("allOf", ()):
            value = self._fit(value, part, depth + 1)
        types = schema.get("type")
        options = schema.get("anyOf") or schema.get("oneOf")
        if not options and isinstance(types, list):
            options = [schema | {"type": kind} for kind in types]
        if not options:
            return self._of_type(value, schema, depth)
        if not value and self.accepts(None, schema):
            return None
        fitted = [self._fit(value, option, depth + 1) for option in options]
        fitting = (found for found in fitted if self.accepts(found, schema))
        return min(fitting, key=lambda found: type(found) is not type(value), default=value)

    def _of_type(self, value: Any, schema: dict[str, Any], depth: int) -> Any:
        kind = schema.get("type", "object" if "properties" in schema else "")
        if kind == "object":
            fields, given = schema.get("properties", {}), value if type(value) is dict else {}
            others = schema.get("additionalProperties")
            return {
                name: self._fit(given.get(name), fields.get(name, others), depth + 1)
                for name in dict.fromkeys([*given, *schema.get("required", ())])
            }
        if kind == "array":
            return self._rows(value if type(value) is list else [], schema, depth)
        blank = _BLANKS.get(kind, value)
        near = [schema[bound] for bound in ("default", "minimum", "maximum") if bound in schema]
        near += [schema.get("exclusiveMinimum", 0) + 1, " " * min(schema.get("minLength", 0), 999)]
        return next((found for found in [blank, *near] if self.accepts(found, schema)), blank)

    def _rows(self, rows: list[Any], schema: dict[str, Any], depth: int) -> list[Any]:
        leading, each = schema.get("prefixItems", []), schema.get("items", True)
        if type(each) is list:  # a tuple, as older drafts spell it
            leading, each = each, True
        if not leading:  # a row that was cut in half is dropped
            rows = [row for row in rows if self.accepts(row, each)]
        missing = [None] * (min(schema.get("minItems", 0), _MAX_STEPS) - len(rows))
        schemas = chain(leading, repeat(each))
        return [self._fit(row, next(schemas), depth + 1) for row in rows + missing]
