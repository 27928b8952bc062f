"""The commands that run the real tools: `sandbox verify` and `mcp`."""

import asyncio
import sys
from contextlib import ExitStack, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import sandbox
from sandbox import _adapters
from sandbox._cli import common
from sandbox._cli.common import CODE, AsJson, Many, Recording, names, option
from sandbox._core.tools import Options
from sandbox._errors import SandboxError
from sandbox._protocols import extras_of, is_world
from sandbox.faults import _typed

Volatile = Annotated[Many, option("Fields that vary and do not matter.", "FIELD,...")]


def verify(
    cassettes: Annotated[list[Path], typer.Argument(help="They are not changed.")],
    *,
    tools: Annotated[str | None, option("The real tools, as wrap takes them.", CODE)] = None,
    make_tools: Annotated[str | None, option("Instead: fn(world), giving the tools.", CODE)] = None,
    world: Annotated[str | None, option("With --make-tools, it may be a factory.", CODE)] = None,
    dispatcher: Annotated[bool, option("The tools are one fn(name, args).")] = False,
    external: Annotated[Many, option("Writes that must never run again.", "TOOL,...")] = None,
    repeatable: Annotated[Many, option("Tools whose effects are harmless.", "TOOL,...")] = None,
    record_http: Annotated[Many, option("Tools whose requests were stored.", "TOOL,...")] = None,
    volatile: Volatile = None,
    volatile_pattern: Annotated[Many, option("Text that varies likewise.", "REGEX")] = None,
    pin_random: Annotated[bool, option("As when recording.")] = True,
    vary: Annotated[str | None, option("The vary= that it was recorded with.", CODE)] = None,
    supply: Annotated[Many, option("Fill in a redacted argument.", "ARGUMENT=VARIABLE")] = None,
    types: Annotated[str | None, option("A list of classes and codecs.", CODE)] = None,
    recording: Recording,
    as_json: AsJson = False,
) -> None:
    """Run recorded calls on the real tools, and report drift."""
    if (tools is None) == (make_tools is None) or (make_tools and not world):
        raise SandboxError("The tools are --tools, or --make-tools with --world: give one of them.")
    supplied = (pair.partition("=") for pair in supply or ())
    variables = {name: common.variable(at, "--supply ARGUMENT=") for name, _, at in supplied}
    named = {"external": external, "repeatable": repeatable, "record_http": record_http}
    settings: dict[str, Any] = {name: names(given) for name, given in named.items()}
    settings |= {"dispatcher": dispatcher, "supply": variables, "pin_random": pin_random}
    settings["volatile"] = names(volatile) + common.patterns(volatile_pattern, "--volatile-pattern")
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        place = common.load(world) if world else None
        if make_tools and callable(place):
            stack.callback(extras_of(place := common.call(str(world))).close)
        if world and not is_world(place):
            raise SandboxError(
                f"--world {world} is not a world. A factory needs --make-tools, so that the tools "
                "use the world that it builds."
            )
        real = common.call(make_tools, place) if make_tools else common.load(str(tools))
        settings |= {name: common.load(at) for name, at in [("types", types), ("vary", vary)] if at}
        settings |= recording.wrapping | recording.redaction
        drifts = {path: sandbox.verify(path, real, place, **settings) for path in cassettes}
    shown, passed = ("passed", "checked", "changed", "skipped"), all(drifts.values())
    rows = [{"cassette": path} | {n: getattr(drifts[path], n) for n in shown} for path in drifts]
    lines = (common.verdict(drift.passed, f"{path}: {drift}") for path, drift in drifts.items())
    common.finish(as_json, {"passed": passed, "cassettes": rows}, *lines, passed=passed)


def mcp(
    *,
    command: Annotated[Many, typer.Argument(metavar="-- COMMAND", help="The real server.")] = None,
    cassette: Annotated[Path | None, option("Without one, the mode is live.", "FILE")] = None,
    mode: Annotated[str | None, option("replay, record, extend, refresh or live.")] = None,
    volatile: Volatile = None,
    inject: Annotated[Many, option("As in 'search:empty(calls=[1])'.", "TOOL:FAULT")] = None,
    fault_seed: Annotated[int, option("Decides which calls a rate= hits.")] = 0,
    trace: Annotated[Path | None, option("Save what the agent saw, to score it.", "FILE")] = None,
    recording: Recording,
) -> None:
    """Record, replay and break a stdio MCP server. Replay never starts it."""
    if find_spec("mcp") is None:
        raise SandboxError('`sandbox mcp` needs the MCP SDK: pip install "tool-sandbox[mcp]"')
    box = sandbox.Sandbox(cassette, mode=mode, fault_seed=fault_seed, **recording.redaction)
    with redirect_stdout(sys.stderr):
        faults = [_typed.parse(text, common.load) for text in inject or ()]
    if any(fault.request for fault in faults):
        raise SandboxError("--inject can't reach the server's own requests. Aim it at a tool.")
    if not command and box.mode != "replay":
        raise SandboxError(f"In {box.mode} mode, name the real server: sandbox mcp -- COMMAND...")
    if trace and cassette and trace.resolve() == cassette.resolve():
        raise SandboxError("--trace would overwrite the cassette. Give it a file of its own.")
    _adapters.load("mcp")  # which names the versions that work
    from sandbox import _mcp_proxy as proxy

    if trace or box.mode in ("record", "extend", "refresh"):
        proxy.save_even_if_killed()
    options = Options(volatile=names(volatile), **recording.wrapping)
    failure = asyncio.run(proxy.serve(box, command or (), options, faults))
    if trace:
        proxy.agents_trace(box).save(trace)
    if failure:
        proxy.complain(f"The session failed. {failure}")
        raise typer.Exit(common.FAILED_CHECK)
