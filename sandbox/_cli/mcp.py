"""`sandbox mcp`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from sandbox import _adapters
from sandbox._cli import common
from sandbox._cli.common import exit_unless
from sandbox._core.sandbox import Sandbox
from sandbox._core.tools import Options
from sandbox._errors import SandboxError
from sandbox.faults import _typed


def mcp(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="The real server. Replay never starts it."),
    ] = None,
    cassette: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Without one, the mode is live.")
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(help="replay, record, extend, refresh or live. Else TOOL_SANDBOX_MODE."),
    ] = None,
    writes: common.Writes = None,
    ignore: common.Ignore = None,
    volatile: Annotated[
        list[str] | None, common.listing("FIELD", "Fields that vary and do not matter.")
    ] = None,
    inject: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TOOL:FAULT",
            help="A fault, as in search:empty or 'search:truncate(chars=200, calls=[1])'.",
        ),
    ] = None,
    fault_seed: Annotated[int, typer.Option(help="Decides which calls a rate= hits.")] = 0,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save what the agent saw, to score it.")
    ] = None,
    redact: common.Redact = None,
    patterns: common.Pattern = None,
    secrets: common.Secrets = None,
    pseudonyms: common.Pseudonyms = None,
    reveal: common.Reveal = None,
) -> None:
    """Record, replay and break a stdio MCP server."""
    if find_spec("mcp") is None:
        raise SandboxError('`sandbox mcp` needs the MCP SDK: pip install "tool-sandbox[mcp]"')
    rules = common.rules(redact, patterns, secrets, pseudonyms)
    box = Sandbox(
        cassette, mode=mode, redact=rules, reveal=common.names(reveal), fault_seed=fault_seed
    )
    faults = [_typed.parse(text) for text in inject or ()]
    if not command and box.mode != "replay":
        raise SandboxError(
            f"In {box.mode} mode, name the real server: sandbox mcp --cassette FILE -- COMMAND..."
        )
    if trace and cassette and trace.resolve() == cassette.resolve():
        raise SandboxError("--trace would overwrite the cassette. Give it a file of its own.")

    import asyncio

    _adapters.load("mcp")  # which names the versions that work
    from sandbox import _mcp_proxy as proxy

    declared = None if writes is None else common.names(writes)
    options = Options(writes=declared, ignore=common.names(ignore), volatile=common.names(volatile))
    if trace or box.mode in ("record", "extend", "refresh"):
        proxy.save_even_if_killed()
    failure = asyncio.run(proxy.serve(box, command or (), options, faults))
    if trace:
        proxy.agents_trace(box).save(trace)
    if failure:
        proxy.complain(f"The session failed. {failure}")
    exit_unless(failure is None)
