"""Turning a recorded line back into a call of the real tool."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from sandbox._cassette.format import Line
from sandbox._codec import Coder, key
from sandbox._codec.ignore import without
from sandbox._codec.stored import parse
from sandbox._core import binding
from sandbox._core.attempt import Attempt
from sandbox._core.capture import Capture
from sandbox._core.registry import Tool
from sandbox._errors import CassetteError, SandboxError
from sandbox._redaction import find_placeholder

Args = dict[str, Any]
_Spread = tuple[tuple[Any, ...], Args]  # positional and keyword arguments


class Skip(Exception):
    """The reason that a call can't be run again."""


class Changed(Exception):
    """The reason that a recorded call no longer fits its tool."""


def rebuild(
    line: Line, tool: Tool, dispatcher: Any, supply: Mapping[str, Any], capture: Capture
) -> Attempt:
    """`supply` holds, by name, the arguments that the line leaves out."""
    fn = dispatcher or tool.source
    if tool.adapted and not dispatcher:
        raise SandboxError(f"verify runs plain callables. Pass the function behind {line.tool}.")
    parameters, kept = binding.signature_of(fn).parameters, without(dict(supply), tool.ignored)
    args = {k: v for k, v in supply.items() if k in parameters or (dispatcher and k not in kept)}
    args |= _arguments(line, supply, capture.coder)
    spread = _dispatched(tool, fn, args) if dispatcher else _direct(tool, fn, args, capture.coder)
    attempt = Attempt(tool, fn, binding.kind_of(fn), *spread, args, again=True)
    if line.vary and tool.vary:
        capture.identify(attempt)
    if line.vary and attempt.vary != key(parse(line.vary)):
        raise Skip("it was recorded under vary=; pass that, and supply= what gives its value")
    return attempt


def _arguments(line: Line, supply: Mapping[str, Any], coder: Coder) -> Args:
    try:
        args = dict(coder.loads(bytes(line.args)))
    except (CassetteError, TypeError, ValueError) as error:
        raise Skip(f"its arguments can't be rebuilt: {error}") from None
    for name, tree in msgspec.json.decode(line.args).items():
        if find_placeholder(msgspec.json.encode(tree)):
            if name not in supply:
                raise Skip(f'{name} was redacted; pass supply={{"{name}": ...}}')
            args[name] = supply[name]
    return args


def _direct(tool: Tool, fn: Any, args: Args, coder: Coder) -> _Spread:
    positional, keywords = binding.unbind(binding.signature_of(fn), args)
    try:
        bound = binding.make_binder(tool.name, fn, coder)(*positional, **keywords)
    except TypeError as error:
        raise Changed(
            f"its signature has changed: {error}. If the cassette ignored that, pass supply="
        ) from None
    # The answer may well be the same, but defaults are part of the key.
    if added := [name for name in without(bound, tool.ignored) if name not in args]:
        raise Changed(
            f"its signature has changed: it now takes {', '.join(added)}, so replay will miss. "
            "If the cassette ignored that, pass ignore="
        )
    return positional, keywords


def _dispatched(tool: Tool, fn: Any, args: Args) -> _Spread:
    """A line holds the tool's arguments and the dispatcher's own side by side."""
    _, second, *others = binding.signature_of(fn).parameters.values()
    if second.kind in binding.VARIADIC:
        return (tool.name,), args
    args, own = dict(args), {}
    for name in (parameter.name for parameter in others):
        if stored := next((k for k in (f"**{name}", name) if k in args), None):
            own[name] = args.pop(stored)
    as_text = binding.hints_of(fn).get(second.name) is str
    return (tool.name, json.dumps(args) if as_text else args), own
