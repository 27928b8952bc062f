"""`sandbox show`, `verify` and `recover`."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.segment import Segment, Segments
from rich.style import Style

import sandbox
from sandbox import _files
from sandbox._cassette import store
from sandbox._cassette.diff import describe_line
from sandbox._cassette.format import Cassette, Line
from sandbox._cli import common
from sandbox._cli.common import (
    AsJson,
    Many,
    console,
    exit_unless,
    listing,
    plain,
    say,
    say_json,
    stdout_aside,
    target,
    verdict,
)
from sandbox._codec.stored import parse
from sandbox._http import upkeep as http
from sandbox._protocols import extras_of, is_world
from sandbox._redaction import Redactor
from sandbox._text import clip, one_line, plural

_CLIPPED = 80
_DIM, _BOLD, _RED = Style(dim=True), Style(bold=True), Style(color="red")


def show(
    cassette: Annotated[Path, typer.Argument(help="A cassette, or its .http file.")],
    full: Annotated[bool, typer.Option("--full", help="Do not shorten values.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a cassette as a tree of states, or its .http file as a conversation."""
    if _files.marker_of(cassette) == "http":
        lines = list(conversation(cassette, full=full))
        say_json({"lines": lines}) if as_json else say(*lines)
        return
    recorded = to_show(store.read_existing(cassette))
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


def to_show(cassette: Cassette) -> Cassette:
    """Format 1 kept credentials that no rule named, which are not to reach a terminal or a log."""
    if cassette.header and cassette.header.format == 1:
        redactor = Redactor()
        for _ in range(2):  # a secret that a later call names may be in an earlier one
            for line in cassette.lines:
                for name, raw in {"args": line.args, "vary": line.vary, **line.parts()}.items():
                    setattr(line, name, raw and msgspec.Raw(redactor.json(bytes(raw))))
    return cassette


def conversation(path: Path, *, full: bool) -> Iterator[str]:
    return map(Redactor().text, http.show(path, full))


def _heading(cassette: Cassette) -> str:
    assert cassette.header is not None
    facts = [plural(len(cassette.lines), "call"), plural(len(cassette.writes) + 1, "state")]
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
    call += "".join(f" for {_value(raw, full)}" for raw in (line.vary, line.bound) if raw)
    ending = [f" -> {_value(line.result, full)}" if line.result else ""]
    ending += [f" yields {_value(line.items, full)}" if line.items else ""]
    effect = f" [{line.effect}]" if line.effect not in (None, "write") else ""
    return [
        Segment(margin, _DIM),
        Segment(
            f"{'●' if line.effect else '·'} {one_line(call)}",
            _BOLD if line.effect else None,
        ),
        Segment(effect + one_line("".join(ending)), _DIM),
        Segment(one_line(f" raises {_error(line, full)}" if line.error else ""), _RED),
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
    return text if full else clip(text, _CLIPPED)


def _states(cassette: Cassette) -> Iterator[dict[str, Any]]:
    """A flat list, since a long chain of writes would nest too deeply for a JSON reader."""
    for state in [None, *cassette.writes]:
        calls = [
            {"line": cassette.numbers[index], **_fields(cassette.lines[index])}
            for index in cassette.children.get(state, ())
        ]
        yield {"id": state, "after": state and cassette.writes[state].after, "calls": calls}


def _fields(line: Line) -> dict[str, Any]:
    return {"effect": None, "id": None, **msgspec.json.decode(msgspec.json.encode(line))}


def verify(
    cassettes: Annotated[list[Path], typer.Argument(help="They are not changed.")],
    tools: Annotated[str | None, target("The real tools, in any shape that wrap takes.")] = None,
    make_tools: Annotated[str | None, target("Instead: fn(world), giving the tools.")] = None,
    world: Annotated[str | None, target("The world; with --make-tools, or its factory.")] = None,
    dispatcher: Annotated[
        bool, typer.Option("--dispatcher", help="The tools are one fn(name, args).")
    ] = False,
    writes: common.Writes = None,
    external: Annotated[Many, listing("TOOL", "Writes that must never run again.")] = None,
    repeatable: Annotated[Many, listing("TOOL", "Tools whose outside reach is harmless.")] = None,
    ignore: common.Ignore = None,
    volatile: Annotated[Many, listing("FIELD", "Fields that vary and do not matter.")] = None,
    volatile_pattern: Annotated[
        Many, typer.Option(metavar="REGEX", help="Text that varies and does not matter.")
    ] = None,
    pin_random: Annotated[bool, typer.Option(help="As when recording.")] = True,
    vary: Annotated[str | None, target("The vary function that it was recorded with.")] = None,
    supply: Annotated[
        Many,
        typer.Option(
            metavar="ARGUMENT=VARIABLE",
            help="Take a redacted or ignored argument from an environment variable.",
        ),
    ] = None,
    types: Annotated[str | None, target("A list of classes and codecs.")] = None,
    redact: common.Redact = None,
    pattern: common.Pattern = None,
    secret: common.Secrets = None,
    pseudonym: common.Pseudonyms = None,
    reveal: common.Reveal = None,
    as_json: AsJson = False,
) -> None:
    """Run recorded calls on the real tools, and report drift."""
    if (tools is None) == (make_tools is None):
        raise typer.BadParameter("give one of them", param_hint="--tools / --make-tools")
    if make_tools and not world:
        raise typer.BadParameter("it needs --world", param_hint="--make-tools")
    patterns = [common.pattern(text, "--volatile-pattern") for text in volatile_pattern or ()]
    settings: dict[str, Any] = {
        "dispatcher": dispatcher,
        "supply": dict(map(_supplied, supply or ())),
        "writes": None if writes is None else common.names(writes),
        "ignore": common.names(ignore),
        "external": common.names(external),
        "repeatable": common.names(repeatable),
        "volatile": [*common.names(volatile), *patterns],
        "pin_random": pin_random,
        "reveal": common.names(reveal),
        "redact": common.rules(redact, pattern, secret, pseudonym),
    }
    with stdout_aside(), ExitStack() as stack:
        place = _world(world, bool(make_tools), stack) if world else None
        real = common.call(make_tools, place) if make_tools else common.load(str(tools))
        settings["types"] = common.load(types) if types else ()
        settings["vary"] = common.load(vary) if vary else None
        drifts = {path: sandbox.verify(path, real, place, **settings) for path in cassettes}
    passed = all(drifts.values())
    if as_json:
        rows = [
            {"cassette": path, "passed": drift.passed, "checked": drift.checked}
            | {"changed": drift.changed, "skipped": drift.skipped}
            for path, drift in drifts.items()
        ]
        say_json({"passed": passed, "cassettes": rows})
    else:
        say(*(verdict(drift.passed, f"{path}: {drift}") for path, drift in drifts.items()))
    exit_unless(passed)


def _world(target: str, may_build: bool, stack: ExitStack) -> Any:
    world = common.load(target)
    if may_build and callable(world):
        world = common.call(target)
        stack.callback(extras_of(world).close)
    if not is_world(world):
        raise typer.BadParameter(
            f"{target} is not a world. A factory needs --make-tools, so that the tools use the "
            "world that it builds.",
            param_hint="--world",
        )
    return world


def _supplied(pair: str) -> tuple[str, str]:
    argument, _, variable = pair.partition("=")
    return argument, common.variable(variable, "--supply ARGUMENT=VARIABLE")


def recover(
    cassette: Annotated[Path, typer.Argument(help="The cassette, not its .partial file.")],
    as_json: AsJson = False,
) -> None:
    """Add an unfinished recording's calls to its cassette."""
    if cassette.suffix == ".partial":
        raise typer.BadParameter(f"name the cassette, {cassette.with_suffix('').with_suffix('')}")
    partials = store.abandoned(cassette)
    if not partials:
        store.read_existing(cassette)  # a mistyped path is not "nothing to recover"
    added = store.recover(cassette)
    if as_json:
        say_json({"cassette": cassette, "partials": partials, "added": added})
    elif partials:
        say(f"Added {plural(added, 'call')} from {plural(len(partials), 'partial recording')}.")
    else:
        say(f"{cassette} has no unfinished recording.")
