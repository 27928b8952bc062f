"""Reading cases from JSON, JSON Lines or YAML."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
)

from sandbox._errors import SandboxError
from sandbox._text import one_line
from sandbox.scoring import Chain, Checkpoint, Run, Verdict, checks
from sandbox.scoring._check import Ready
from sandbox.scoring._run import Check
from sandbox.suite._cases.case import Case
from sandbox.suite._cases.syntax import entries

_SHOWN = 10


def _one_or_many(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed here")
    return value


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_one_or_many)]
Limit = Annotated[int, Field(ge=0), BeforeValidator(_no_flag)]


class _Strict(BaseModel):
    """A misspelt field would be a check that never runs, so it is refused."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Expected(_Strict):
    must_call_tools: Texts = []
    must_not_call_tools: Texts = []
    output_must_contain: Texts = []
    output_must_not_contain: Texts = []
    max_tokens: Limit | None = None
    max_turns: Limit | None = None


class _Input(_Strict, extra="allow"):
    message: str


class _Entry(_Strict):
    id: Text
    category: Text = "general"
    input: _Input
    expected: _Expected
    tags: Texts = []
    critical: bool = False
    meta: dict[str, Any] = {}


def load_cases(path: str | os.PathLike[str]) -> list[Case]:
    """Read a `.json`, `.jsonl` or `.yaml` file of cases. An error names the case and the field.

    A case has an `id`, an `input` with a `message`, and what is `expected`: `must_call_tools`,
    `must_not_call_tools`, `output_must_contain`, `output_must_not_contain`, `max_tokens` and
    `max_turns`. It may have a `category`, `tags`, `critical` and `meta`.
    """
    cases: dict[str, Case] = {}
    problems = []
    for place, entry in entries(Path(path)):
        named = isinstance(entry, dict) and entry.get("id") is not None
        where = f"case {entry['id']!r} ({place})" if named else place
        try:
            case = _case(_Entry.model_validate(_without_nulls(entry)))
            if cases.setdefault(case.id, case) is not case:
                raise ValueError("id: an earlier case has it too. Rename one")
        except ValidationError as error:
            problems += [f"{where}: {problem}" for problem in _problems(error)]
        except (ValueError, TypeError) as error:
            problems.append(f"{where}: {error}")
    if problems:
        lines = [one_line(f"{path}, {problem.rstrip('.')}.") for problem in problems[:_SHOWN]]
        more = [f"There are {len(problems) - _SHOWN} more."] if len(problems) > _SHOWN else []
        raise SandboxError("\n".join(lines + more))
    if not cases:
        raise SandboxError(f"{path} holds no case. Check the path, or add one.")
    return list(cases.values())


def _without_nulls(entry: Any) -> Any:
    """A field that is left blank counts as left out."""
    if not isinstance(entry, dict):
        return entry
    return {
        name: _without_nulls(value) if name == "expected" else value
        for name, value in entry.items()
        if value is not None
    }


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


def _case(entry: _Entry) -> Case:
    return Case(
        entry.id,
        entry.input.model_dump(),
        _chain(entry.expected),
        category=entry.category,
        tags=entry.tags,
        critical=entry.critical,
        meta=entry.meta,
    )


def _chain(expected: _Expected) -> Chain:
    if both := set(expected.must_call_tools) & set(expected.must_not_call_tools):
        raise ValueError(f"expected: {min(both)} both must and must not be called. Keep one")
    checkpoints = {f"calls {tool}": checks.called(tool) for tool in expected.must_call_tools}
    checkpoints |= {
        f"says {text}": checks.answer_has(text) for text in expected.output_must_contain
    }
    limits = {"tokens": expected.max_tokens, "turns": expected.max_turns}
    rules: list[Check] = [
        *map(checks.never, expected.must_not_call_tools),
        *map(checks.answer_lacks, expected.output_must_not_contain),
        *(
            Ready(f"max_{name}", partial(_within, name), (n,))
            for name, n in limits.items()
            if n is not None
        ),
    ]
    if not (checkpoints or rules):
        raise ValueError("expected: it asks for nothing, so the case can't fail. Add a check")
    return Chain(*(Checkpoint(*item) for item in checkpoints.items()), rules=rules)


def _within(measure: str, run: Run, limit: int) -> Verdict:
    used = getattr(run.reply, measure, None)
    if used is None:
        raise SandboxError(
            f"The case sets max_{measure}, but the run did not report its {measure}. "
            f"Return Reply(answer, {measure}=...)."
        )
    return Verdict(used <= limit, f"the run took {used:,} {measure}, and may take {limit:,}")
