"""Reading cases from JSON, JSON Lines or YAML."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import pydantic
import yaml
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from sandbox import _files
from sandbox._errors import SandboxError
from sandbox._text import one_line
from sandbox.scoring import Chain, Checkpoint, Run, Verdict, checks
from sandbox.scoring._check import ready
from sandbox.suite._cases.case import Case, typed

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000  # in one case, where YAML's aliases can multiply a few lines
_SHOWN = 10
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")
_ANCHOR = re.compile(r"[:\[{,-]\s*&\w")
_CURLY = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")
_SOMETHING = re.compile(r"\S")


def _one_or_many(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _names(value: Any) -> Any:
    """People type several names on one line, and no name has a comma in it."""
    if isinstance(value, str) and re.search(r"(^|\s)-|[^\s,]\s+[^\s,]|[;|]", value.strip()):
        raise ValueError(f"{value!r} would be one name. Write a list, as in [refund, delete]")
    split = (
        [p for p in v.split(",") if p] if isinstance(v, str) else [v] for v in _one_or_many(value)
    )
    return [name for names in split for name in names]


def _rejoined(fault: Any) -> Any:
    """With a space behind its colon, YAML reads `search: empty` as a field."""
    is_split = isinstance(fault, dict) and len(fault) == 1
    return "{}:{}".format(*fault, *fault.values()) if is_split else fault


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed here")
    return value


Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_one_or_many)]
Names = Annotated[list[Text], BeforeValidator(_names)]
Faults = Annotated[list[Annotated[Text, BeforeValidator(_rejoined)]], BeforeValidator(_one_or_many)]
Limit = Annotated[int, Field(ge=0), BeforeValidator(_no_flag)]


class _Strict(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A misspelt field would be a check that never runs, so it is refused."""

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {name: v for name, v in given.items() if v is not None} if is_object else given


class _Expected(_Strict):
    must_call_tools: Names = []
    must_not_call_tools: Names = []
    output_must_contain: Texts = []
    output_must_not_contain: Texts = []
    max_tokens: Limit | None = None
    max_turns: Limit | None = None


class _Input(BaseModel, extra="allow", coerce_numbers_to_str=True):
    message: str


class _Entry(_Strict):
    id: Text
    category: Text = "general"
    input: _Input
    expected: _Expected
    tags: Names = []
    critical: bool = False
    trials: Annotated[Limit, Field(ge=1)] = 1
    faults: Faults = []
    meta: dict[str, Any] = {}


_PER_CASE = {"tags", "critical", "trials", "faults", *_Expected.model_fields}


def load_cases(
    path: str | os.PathLike[str], *, functions: Iterable[Callable[..., Any]] = ()
) -> list[Case]:
    """Read a `.json`, `.jsonl` or `.yaml` file of cases. An error names the case and the field.

    A case has an `id`, an `input` with a `message`, and what is `expected`: `must_call_tools`,
    `must_not_call_tools`, `output_must_contain`, `output_must_not_contain`, `max_tokens` and
    `max_turns`. It may have a `category`, `tags`, `critical`, `trials`, `faults` and `meta`. A file
    runs no code: a fault such as `meanwhile('take_seat')` can name only one of `functions`.
    """

    def find(name: str) -> Any:
        if name not in offered:
            raise ValueError(
                f"{name!r} must be the name of one of load_cases(..., functions=[...])"
            )
        return offered[name]

    offered = {function.__name__: function for function in functions}
    cases, problems = dict[str, Case](), []
    for number, entry in enumerate(_entries(Path(path)), 1):
        named = isinstance(entry, dict) and entry.get("id") is not None
        where = f"case {entry['id']!r} (entry {number})" if named else f"entry {number}"
        try:
            read = _Entry.model_validate(_within_limits(entry))
            given = read.model_dump(exclude={"expected", "faults"})
            faults = [typed(text, find) for text in read.faults]
            case = Case(**given, chain=_chain(read.expected), faults=faults)
            if cases.setdefault(case.id, case) is not case:
                raise ValueError("id: an earlier case has it too. Rename one")
        except ValidationError as error:
            problems += [f"{where}: {problem}" for problem in _problems(error)]
        except (ValueError, TypeError, SandboxError) as error:
            problems.append(f"{where}: {error}")
    if problems:
        lines = [one_line(f"{path}, {problem.rstrip('.')}.") for problem in problems[:_SHOWN]]
        more = [f"There are {len(problems) - _SHOWN} more."] if len(problems) > _SHOWN else []
        raise SandboxError("\n".join(lines + more))
    if not cases:
        raise SandboxError(f"{path} holds no case. Check the path, or add one.")
    return list(cases.values())


def _problems(error: ValidationError) -> Iterator[str]:
    for found in error.errors():
        field, text = ".".join(map(str, found["loc"])), found["msg"]
        if found["type"] == "extra_forbidden":
            model = _Expected if len(found["loc"]) > 1 else _Entry
            text = f"there is no such field. The fields are {', '.join(model.model_fields)}"
        elif found["type"] == "model_type":
            text = f"this should be an object with fields, not a {type(found['input']).__name__}"
        elif found["type"] == "string_type":
            blank = found["input"] is None
            text = f"this should be text{', and is blank' if blank else '. Put it in quotes'}"
        yield f"{field}: {text}" if field else text


def _chain(expected: _Expected) -> Chain:
    if both := set(expected.must_call_tools) & set(expected.must_not_call_tools):
        raise ValueError(f"expected: {min(both)} both must and must not be called. Keep one")
    checkpoints = {f"calls {tool}": checks.called(tool) for tool in expected.must_call_tools}
    checkpoints |= {
        f"says {text}": checks.answer_has(text) for text in expected.output_must_contain
    }
    limits = {max_tokens: expected.max_tokens, max_turns: expected.max_turns}
    rules = [*map(checks.never, expected.must_not_call_tools)]
    rules += map(checks.answer_lacks, expected.output_must_not_contain)
    rules += (rule(limit) for rule, limit in limits.items() if limit is not None)
    if not (checkpoints or rules):
        raise ValueError("expected: it asks for nothing, so the case can't fail. Add a check")
    return Chain(*(Checkpoint(*item) for item in checkpoints.items()), rules=rules)


@ready
def max_tokens(run: Run, limit: int) -> Verdict:
    return _within("tokens", run, limit)


@ready
def max_turns(run: Run, limit: int) -> Verdict:
    return _within("turns", run, limit)


def _within(measure: str, run: Run, limit: int) -> Verdict:
    used = getattr(run.reply, measure, None)
    if used is None:
        raise SandboxError(
            f"The case sets max_{measure}, but the run did not report its {measure}. "
            f"Return Reply(answer, {measure}=...), or messages= that hold them."
        )
    return Verdict(used <= limit, f"the run took {used:,} {measure}, and may take {limit:,}")


def _entries(path: Path) -> list[Any]:
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise SandboxError(f"{path} must end in one of {', '.join(_SUFFIXES)} to be read as cases.")
    text = io.StringIO(_files.read_text(path, MAX_BYTES), newline=None).read()
    try:
        if text.lstrip().startswith("```"):
            raise ValueError("it starts with a Markdown fence. Delete the lines with ```")
        documents = _json_documents(text) if "json" in suffix else yaml.load_all(text, _Loader)
        return [entry for document in documents for entry in _cases_in(document)]
    except RecursionError:
        problem = f"a case may be nested {MAX_DEPTH} levels deep"
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno}: {_json_problem(error)}"
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        problem = f"{line}this is not valid YAML: {cause}"
        if ":\xa0" in text or "-\xa0" in text:
            problem += ". It has a no-break space where YAML needs a plain one"
    except (ValueError, yaml.YAMLError) as error:
        problem = str(error)
    raise SandboxError(f"{path}: {problem}.")


def _json_documents(text: str) -> Iterator[Any]:
    """One, or one after the other as in JSON Lines."""
    decoder, at = json.JSONDecoder(object_pairs_hook=_distinct), 0
    while found := _SOMETHING.search(text, at):
        try:
            document, at = decoder.raw_decode(text, found.start())
        except KeyError as error:
            line = text.count("\n", 0, found.start()) + 1
            raise ValueError(f"from line {line}: {error.args[0]}") from None
        yield document


def _cases_in(document: Any) -> list[Any]:
    """A document is a list of cases, such a list under `cases`, or one case."""
    if isinstance(document, dict) and "cases" in document:
        for name, value in document.items():
            if name != "cases" and (isinstance(value, dict | list) or name in _PER_CASE):
                raise ValueError(f"{name!r} stands beside the cases, where it has no effect")
        document = document["cases"]
    return document if isinstance(document, list) else [] if document is None else [document]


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
            raise KeyError(f"the field {name!r} is given twice in one object. Keep one")
        fields[name] = value
    return fields


class _Loader(yaml.SafeLoader):
    """Keeps what was typed where YAML 1.1 would guess: `no`, `007`, `1.10`, `12:30` and dates."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        try:
            _distinct([(k.value, None) for k, _ in node.value if isinstance(k, yaml.ScalarNode)])
        except KeyError as error:
            raise ValueError(f"line {node.start_mark.line + 1}: {error.args[0]}") from None
        return node

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if isinstance(index, yaml.ScalarNode) and not is_alias:  # a field's name, and its value
            if problem := self._misreading(index.value, node):
                raise ValueError(f"line {index.start_mark.line + 1}: {index.value}: {problem}")
            if parent.flow_style and index.end_mark.index == node.start_mark.index:
                raise ValueError(
                    f"line {index.start_mark.line + 1}: a comma ended the text before "
                    f"{index.value!r}. Put the whole text in quotes"
                )
        return node

    def construct_document(self, node: Any) -> Any:
        """What stands beside `cases` only to define an anchor has done its job by now."""
        if isinstance(node, yaml.MappingNode) and any(k.value == "cases" for k, _ in node.value):
            spans = (
                (k, v, self.buffer[k.end_mark.index : v.end_mark.index]) for k, v in node.value
            )
            node.value = [
                (k, v) for k, v, at in spans if k.value == "cases" or not _ANCHOR.search(at)
            ]
        return super().construct_document(node)

    def _misreading(self, field: str, node: yaml.Node) -> str | None:
        """How YAML would take a field's unquoted text otherwise than it was meant."""
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        said = field.startswith("output_must_")
        prose = not field.endswith(("_tools", "tags"))
        for item in items:
            if not isinstance(item, yaml.ScalarNode) or item.style:
                continue
            text, end = item.value, item.end_mark.index
            rest = self.buffer[end : end + 40].partition("\n")[0]
            figure = not isinstance(self.as_typed(item), str) and not said
            block = item.tag.endswith("null") and not said and field != "message"
            if prose and not (figure or block) and re.match(r"\s+#([^\s#]| \d+\W*$)", rest):
                return f"YAML drops {rest.strip()!r} as a comment. Put the whole text in quotes"
            splits = re.match(r",\d" if said else r",\d{3}\b", rest)
            if text[-1:].isdigit() and splits and not figure:
                return f"the comma after {text!r} would split a number. Put it in quotes"
            if (said or not prose) and _CURLY.fullmatch(text):
                return f"{text} has curly quotes, which would count as text. Use straight ones"
            if said and item is node and ", " in text:
                return f"{text!r} may be one text or several. Put it in quotes, or in [ ]"
        return None

    def as_typed(self, node: yaml.ScalarNode) -> Any:
        try:
            value = json.loads(node.value.lower())
        except ValueError:
            return node.value
        return value if json.dumps(value) == node.value.lower() else node.value


for _tag in ("bool", "int", "float", "timestamp", "value", "merge"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.as_typed)


def _within_limits(entry: Any) -> Any:
    level, values = [entry], 0
    for _ in range(MAX_DEPTH):
        nodes = [node for node in level if isinstance(node, dict | list)]
        if (values := values + sum(map(len, nodes))) > MAX_VALUES:
            raise ValueError(f"a case may hold {MAX_VALUES:,} values")
        level = [item for n in nodes for item in (n.values() if isinstance(n, dict) else n)]
        if not level:
            return entry
    raise ValueError(f"a case may be nested {MAX_DEPTH} levels deep")
