"""The three ways to write a case file, each read as a list of plain entries."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from sandbox._errors import SandboxError

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000  # in one case, where YAML's aliases can multiply a few lines

Entries = Iterator[tuple[str, Any]]  # each with its place in the file


def entries(path: Path) -> list[tuple[str, Any]]:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise SandboxError(f"{path} must end in one of {', '.join(_PARSERS)} to be read as cases.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"a case file may hold {MAX_BYTES:,} bytes. Split it")
        text = path.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("```"):
            raise ValueError("it starts with a Markdown fence. Delete the lines with ```")
        found = list(parse(text))
        for place, entry in found:
            _check_size(entry, place)
        return found
    except OSError as error:
        problem = f"it can't be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "the text is not UTF-8. Save the file as UTF-8"
    except RecursionError:
        problem = f"a case may be nested {MAX_DEPTH} levels deep"
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno}: {_json_problem(error)}"
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = f"{line}this is not valid YAML: {error.problem}"
        if ":\xa0" in text or "-\xa0" in text:
            problem += ". It has a no-break space where YAML needs a plain one"
    except (ValueError, yaml.YAMLError) as error:
        problem = str(error)
    raise SandboxError(f"{path}: {problem}.")


def _from_json(text: str) -> Entries:
    return _numbered([_loads(text)] if text.strip() else [])


def _from_json_lines(text: str) -> Entries:
    if text.lstrip().startswith("["):
        raise ValueError("it holds a JSON list, not one case a line. Rename it to end in .json")
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"line {number}", _loads(line)
            except json.JSONDecodeError as error:
                problem = f"{_json_problem(error)}. Each case stays on one line"
                raise ValueError(f"line {number}, column {error.colno}: {problem}") from None
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None


def _from_yaml(text: str) -> Entries:
    return _numbered([item for item in yaml.load_all(text, _Loader) if item is not None])


_PARSERS: dict[str, Callable[[str], Entries]] = {
    ".json": _from_json,
    ".jsonl": _from_json_lines,
    ".ndjson": _from_json_lines,
    ".yaml": _from_yaml,
    ".yml": _from_yaml,
}


def _numbered(documents: list[Any]) -> Entries:
    """A document is a list of cases, such a list under `cases`, or one case."""
    items = []
    for document in documents:
        if isinstance(document, dict) and "cases" in document:
            for name, value in document.items():
                if name != "cases" and isinstance(value, dict | list):
                    raise ValueError(f"{name!r} stands beside the cases, where it has no effect")
            document = document["cases"] or []
        items += document if isinstance(document, list) else [document]
    return ((f"entry {number}", item) for number, item in enumerate(items, 1))


def _loads(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_distinct)


def _json_problem(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 1]
    if before == "," and after in ("]", "}"):
        return "JSON allows no comma before a closing bracket"
    if after in ("/", "#"):
        return "JSON allows no comments, though YAML does"
    if after == "\0":
        return "the text is not UTF-8. Save the file as UTF-8"
    return f"this is not valid JSON: {error.msg}"


def _distinct(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Parsers keep the last of two fields with one name, which would drop a check in silence."""
    fields: dict[Any, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the field {name!r} is given twice in one object. Keep one")
        fields[name] = value
    return fields


class _Loader(yaml.SafeLoader):
    """Keeps what was typed where YAML 1.1 would guess: `no`, `007`, `1.10`, `12:30` and dates."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        try:
            _distinct([(k.value, None) for k, _ in node.value if isinstance(k, yaml.ScalarNode)])
        except ValueError as error:
            raise ValueError(f"line {node.start_mark.line + 1}: {error}") from None
        return node

    def as_typed(self, node: yaml.ScalarNode) -> Any:
        try:
            value = json.loads(node.value.lower())
        except ValueError:
            return node.value
        return value if json.dumps(value) == node.value.lower() else node.value


for _tag in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.as_typed)


def _check_size(entry: Any, place: str) -> None:
    level, values = [entry], 0
    for _ in range(MAX_DEPTH):
        nodes = [node for node in level if isinstance(node, dict | list)]
        if (values := values + sum(map(len, nodes))) > MAX_VALUES:
            raise ValueError(f"{place}: a case may hold {MAX_VALUES:,} values")
        level = [item for n in nodes for item in (n.values() if isinstance(n, dict) else n)]
        if not level:
            return
    raise ValueError(f"{place}: a case may be nested {MAX_DEPTH} levels deep")
