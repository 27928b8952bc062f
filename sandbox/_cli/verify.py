"""`sandbox verify`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

import sandbox
from sandbox._cli import options, targets
from sandbox._cli.errors import exit_unless
from sandbox._cli.output import AsJson, say, say_json, stdout_aside, verdict


def _target(help: str) -> Any:
    return typer.Option(metavar="FILE.py:NAME", help=help)


def verify(
    cassettes: Annotated[list[Path], typer.Argument(help="They are not changed.")],
    tools: Annotated[str | None, _target("The real tools, in any shape that wrap takes.")] = None,
    make_tools: Annotated[str | None, _target("Instead: fn(world), giving the tools.")] = None,
    world: Annotated[str | None, _target("The world; with --make-tools, or its factory.")] = None,
    dispatcher: Annotated[
        bool, typer.Option("--dispatcher", help="The tools are one fn(name, args).")
    ] = False,
    writes: options.Writes = None,
    external: Annotated[
        list[str] | None, typer.Option(metavar="TOOL,...", help="Writes that must never run again.")
    ] = None,
    ignore: options.Ignore = None,
    vary: Annotated[str | None, _target("The vary function that it was recorded with.")] = None,
    supply: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARGUMENT=VARIABLE",
            help="Take a redacted or ignored argument from an environment variable.",
        ),
    ] = None,
    types: Annotated[str | None, _target("A list of classes and codecs.")] = None,
    redact: options.Redact = None,
    pattern: options.Pattern = None,
    secret: options.Secrets = None,
    pseudonym: options.Pseudonyms = None,
    as_json: AsJson = False,
) -> None:
    """Run recorded calls on the real tools, and report drift."""
    if (tools is None) == (make_tools is None):
        raise typer.BadParameter("give one of them", param_hint="--tools / --make-tools")
    if make_tools and not world:
        raise typer.BadParameter("it needs --world", param_hint="--make-tools")
    settings: dict[str, Any] = {
        "dispatcher": dispatcher,
        "supply": dict(map(_supplied, supply or ())),
        "writes": None if writes is None else options.names(writes),
        "ignore": options.names(ignore),
        "external": options.names(external),
        "redact": options.rules(redact, pattern, secret, pseudonym),
    }
    with stdout_aside(), ExitStack() as stack:
        place = _world(world, bool(make_tools), stack) if world else None
        real = targets.call(make_tools, place) if make_tools else targets.load(str(tools))
        settings["types"] = targets.load(types) if types else ()
        settings["vary"] = targets.load(vary) if vary else None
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
    world = targets.load(target)
    if may_build and callable(world):
        world = targets.call(target)
        stack.callback(getattr(world, "close", lambda: None))
    if isinstance(world, type) or not (hasattr(world, "reset") and hasattr(world, "fingerprint")):
        raise typer.BadParameter(
            f"{target} is not a world. A factory needs --make-tools, so that the tools use the "
            "world that it builds.",
            param_hint="--world",
        )
    return world


def _supplied(pair: str) -> tuple[str, str]:
    argument, _, variable = pair.partition("=")
    return argument, options.variable(variable, "--supply ARGUMENT=VARIABLE")
