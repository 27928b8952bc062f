"""Bringing an emptied or cut value back within a JSON Schema, inventing as little as possible."""

from itertools import chain, repeat
from typing import Any

from jsonschema.validators import validator_for  # type: ignore[import-untyped]
from referencing import Registry
from referencing.jsonschema import DRAFT202012

_BLANKS = {"null": None, "string": "", "integer": 0, "number": 0, "boolean": False}
_MAX_STEPS = 10_000  # a schema may require itself


class Fitter:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = schema
        # An empty registry, so that a remote $ref is never fetched.
        self._validator = validator_for(schema)(schema, registry=Registry())
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        self._steps = 0

    def accepts(self, value: Any, schema: Any = None) -> bool:
        validator = self._validator if schema is None else self._validator.evolve(schema=schema)
        return bool(validator.is_valid(value))

    def fit(self, value: Any) -> Any:
        """The nearest value found, which `accepts` may still refuse."""
        return self._fit(value, self._root, 0)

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
