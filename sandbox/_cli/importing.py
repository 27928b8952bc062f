"""`sandbox import`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from sandbox import _clock
from sandbox._cli import common
from sandbox._cli.common import AsJson, plain, say, say_json, stdout_aside
from sandbox._core.sandbox import Sandbox, session_of
from sandbox._errors import SandboxError, UnstorableValue
from sandbox._text import plural
from sandbox._transcripts import Settings, import_transcripts


def import_(
    files: Annotated[list[Path], typer.Argument(help="JSON or JSON Lines, plain or .gz.")],
    out: Annotated[Path, typer.Option(help="The folder for each run's cassette and trace.")],
    writes: common.Writes = None,
    tools: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME",
            help="The real tools, read for the defaults that the model left out. None is run.",
        ),
    ] = None,
    ignore: common.Ignore = None,
    error_prefix: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A result that starts so has the status error."),
    ] = None,
    parse_json: Annotated[
        bool, typer.Option("--parse-json", help="Store a result that is JSON text as its value.")
    ] = False,
    now: Annotated[str | None, typer.Option(metavar="TIME", help="The cassettes' clock.")] = None,
    name: Annotated[
        list[str] | None, typer.Option(metavar="FIELD,...", help="Name each run by these fields.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace existing files.")] = False,
    redact: common.Redact = None,
    pattern: common.Pattern = None,
    secret: common.Secrets = None,
    pseudonym: common.Pseudonyms = None,
    as_json: AsJson = False,
) -> None:
    """Turn transcripts into cassettes and traces.

    Reads OpenAI Chat, OpenAI Responses and Anthropic messages, and OpenTelemetry spans.
    """
    declared = None if writes is None else common.names(writes)
    with stdout_aside():
        defaults = _defaults(common.load(tools), declared) if tools else {}
    settings = Settings(
        writes=declared,
        ignore=common.names(ignore),
        redact=common.rules(redact, pattern, secret, pseudonym),
        defaults=defaults,
        error_prefixes=tuple(error_prefix or ()),
        parse_json=parse_json,
        now=now and _instant(now),
    )
    runs = import_transcripts(files, out, settings, name_by=common.names(name), force=force)
    calls, recorded = sum(run.calls for run in runs), sum(run.recorded for run in runs)
    if as_json:
        say_json({"calls": calls, "recorded": recorded, "runs": runs})
        return
    for run in runs:
        for note in run.notes:
            say(plain(f"{run.name}: {note}", "yellow"))
    left_out = f" ({calls - recorded:,} in traces only)" if recorded < calls else ""
    say(f"Imported {plural(len(runs), 'run')} with {plural(calls, 'call')}{left_out} into {out}.")
    if declared is None:
        say("Without --writes, effects are unknown, so only the logged order replays.")


def _defaults(tools: Any, writes: list[str] | None) -> dict[str, dict[str, Any]]:
    """Those that a wrapped call would put in its key."""
    with Sandbox() as box:
        box.wrap(tools, writes=writes)
    defaults: dict[str, dict[str, Any]] = {}
    for tool in session_of(box).tools.values():
        if tool.adapted:
            raise SandboxError(f"--tools takes plain functions. Pass the one behind {tool.name}.")
        for name, value in tool.defaults.items():
            with suppress(UnstorableValue):
                session_of(box).coder.encode(value)
                defaults.setdefault(tool.name, {})[name] = value
    return defaults


def _instant(now: str) -> str:
    try:
        return _clock.normalize(now)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--now") from None
