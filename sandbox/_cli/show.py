"""`sandbox show`: a cassette as a tree of states."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.segment import Segment, Segments
from rich.style import Style

from sandbox._cassette import store
from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import Cassette, Line
from sandbox._cli.output import AsJson, console, count, plain, printable, say, say_json
from sandbox._codec.stored import parse, parse_parts

_CLIPPED = 80
_DIM, _BOLD, _RED = Style(dim=True), Style(bold=True), Style(color="red")


def show(
    cassette: Annotated[Path, typer.Argument(help="The cassette to show.")],
    full: Annotated[bool, typer.Option("--full", help="Do not shorten values.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a cassette as a tree of states."""
    recorded = store.read_existing(cassette)
    if as_json:
        say_json({"header": recorded.header, "states": list(_states(recorded))})
        return
    say(plain(_heading(recorded), "bold"))
    width = len(str(max(recorded.numbers, default=0)))
    rows = (
        _row(f"{recorded.numbers[index]:>{width}}  {branches}", recorded.lines[index], full)
        for index, branches in _walk(recorded)
    )
    console().print(Segments(segment for row in rows for segment in row), end="", crop=False)


def _heading(cassette: Cassette) -> str:
    assert cassette.header is not None
    facts = [count(len(cassette.lines), "call"), count(len(cassette.writes) + 1, "state")]
    if cassette.header.now:
        facts.append(f"now {cassette.header.now}")
    if world := cassette.header.world:
        facts.append(f"world {world.kind} {world.seed[:12]}")
    return f"{cassette.path}: {', '.join(facts)}"


def _walk(cassette: Cassette) -> Iterator[tuple[int, str]]:
    """Each line's index, with the branches drawn before it.

    A state's largest branch comes last and is not indented, so n lines nest at most log2(n) deep.
    """
    lines = cassette.lines
    opens = [line.id is not None and cassette.writes[line.id] is line for line in lines]
    sizes = dict.fromkeys([None, *cassette.writes], 0)
    for index, line in reversed(list(enumerate(lines))):  # a write comes before what follows it
        sizes[line.after] += 1 + (sizes[line.id] if opens[index] else 0)

    def rows(state: str | None, depth: int) -> list[tuple[int, int, bool]]:
        here = cassette.children.get(state, [])
        writes = sorted((i for i in here if opens[i]), key=lambda i: sizes[lines[i].id])
        reads = [(index, depth, False) for index in here if not opens[index]]
        return (reads + [(index, depth, index != writes[-1]) for index in writes])[::-1]

    pending = rows(None, 0)
    while pending:
        index, depth, aside = pending.pop()
        yield index, "│ " * depth + "├─" * aside
        if opens[index]:
            pending += rows(lines[index].id, depth + aside)


def _row(margin: str, line: Line, full: bool) -> list[Segment]:
    call = f"{line.tool}{bytes(line.args).decode()}" if full else describe_line(line)
    if line.vary:
        call += f" for {_value(line.vary, full)}"
    ending = [f" -> {_value(line.result, full)}" if line.result else ""]
    ending += [f" yields {_value(line.items, full)}" if line.items else ""]
    effect = f" [{line.effect}]" if line.effect in ("external", "unknown") else ""
    return [
        Segment(margin, _DIM),
        Segment(
            f"{'●' if line.effect else '·'} {printable(call, line=True)}",
            _BOLD if line.effect else None,
        ),
        Segment(effect + printable("".join(ending), line=True), _DIM),
        Segment(printable(f" raises {_error(line, full)}" if line.error else "", line=True), _RED),
        Segment.line(),
    ]


def _value(raw: msgspec.Raw, full: bool) -> str:
    return _clip(bytes(raw).decode(), full)


def _error(line: Line, full: bool) -> str:
    match parse(line.error):
        case {"!exception": [str(name), list(args), *_]} if not full:
            text = msgspec.json.encode(args).decode()[1:-1]
            return _clip(f"{name.rpartition(':')[2]}({text})", full)
    return _value(line.error, full)


def _clip(text: str, full: bool) -> str:
    return text if full or len(text) <= _CLIPPED else f"{text[: _CLIPPED - 3]}..."


def _states(cassette: Cassette) -> Iterator[dict[str, Any]]:
    """A flat list, since a long chain of writes would nest too deeply for a JSON reader."""
    for state in [None, *cassette.writes]:
        calls = [
            {"line": cassette.numbers[index], **_fields(cassette.lines[index])}
            for index in cassette.children.get(state, ())
        ]
        yield {"id": state, "after": state and cassette.writes[state].after, "calls": calls}


def _fields(line: Line) -> dict[str, Any]:
    raws = {"args": line.args, **({"vary": line.vary} if line.vary else {}), **line.parts()}
    return {"tool": line.tool, **parse_parts(raws), "effect": line.effect, "id": line.id}
