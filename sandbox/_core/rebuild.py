"""Making a call of a real tool from its arguments alone."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from sandbox._cassette.format import Line
from sandbox._codec import key
from sandbox._codec.ignore import without
from sandbox._codec.stored import parse
from sandbox._core.capture import Capture
from sandbox._core.registry import Tool, incidentals, storable
from sandbox._core.run_tool import PendingCall
from sandbox._errors import CannotRebuild, CassetteError, SandboxError
from sandbox._inspect import signatures
from sandbox._protocols import Args
from sandbox._redaction import find_placeholder
from sandbox._redaction.placeholders import is_digest, is_distinct

__tracebackhide__ = True


def rebuild(line: Line, tool: Tool, supply: Mapping[str, Any], capture: Capture) -> PendingCall:
    """`supply` holds, by name, the arguments that the line leaves out."""
    call = call_of(tool, _arguments(line, tool, supply, capture), supply, capture)
    call.again = True
    call.reads = shows_a_read(line)
    capture.identify(call)
    if line.vary and call.vary != key(parse(line.vary)):
        raise CannotRebuild(
            "it was recorded under vary=; pass that, and supply= what gives its value"
        )
    return call


def shows_a_read(line: Line) -> bool | None:
    """Whether a recording shows that the call's reach changes nothing. `None` if it can't tell."""
    if line.world:
        return False
    return True if line.reach and not line.effect else None


def call_of(tool: Tool, args: Args, supply: Mapping[str, Any], capture: Capture) -> PendingCall:
    if (fn := tool.run) is None:
        raise CannotRebuild(f"{tool.name} can be run only by its framework")
    call = PendingCall(tool, fn, signatures.kind_of(fn), (), {}, args)
    if tool.adapted and not tool.dispatched:
        if lacking := [name for name in tool.needs if name not in supply]:
            raise CannotRebuild(f'it needs {lacking[0]}; pass supply={{"{lacking[0]}": ...}}')
        call.injected = call.context = {name: supply[name] for name in tool.needs}
        call.args = _left_out(tool, supply) | args
    else:
        taken = signatures.signature_of(fn).parameters
        given = {name: value for name, value in supply.items() if name in taken}
        call.args = given | (_left_out(tool, supply) if tool.dispatched else {}) | args
    call.respread()
    if not tool.adapted:
        bind = signatures.make_binder(tool.name, fn, functools.partial(storable, capture.coder))
        try:
            bound, fixed = bind(*call.positional, **call.keywords), incidentals(fn)
            call.args = {k: v for k, v in bound.items() if k in call.keywords or k not in fixed}
        except TypeError as error:
            raise SandboxError(
                f"its signature has changed: {error}. If the cassette ignored that, pass supply="
            ) from None
    return call


def _left_out(tool: Tool, supply: Mapping[str, Any]) -> Args:
    kept = without(dict(supply), tool.ignored)
    taken = {name for name in supply if tool.parameters is None or name in tool.parameters}
    return {name: value for name, value in supply.items() if name in taken - kept.keys()}


def _arguments(line: Line, tool: Tool, supply: Mapping[str, Any], capture: Capture) -> Args:
    redactor = capture.redactor
    try:
        trees = redactor.restore(parse(redactor.unalias(bytes(line.args))))
        args = dict(capture.coder.decode(trees))
    except (CassetteError, TypeError, ValueError) as error:
        raise CannotRebuild(f"its arguments can't be rebuilt: {error}") from None
    for name, tree in trees.items():
        if not (placeholder := find_placeholder(msgspec.json.encode(tree))):
            continue
        if name in supply and not is_digest(placeholder):
            args[name] = supply[name]
        elif tool.defaults.get(name) and not is_distinct(placeholder):
            args[name] = tool.defaults[name]
        else:
            other = ", and is not the one supplied" if name in supply else ""
            raise CannotRebuild(f'{name} was redacted{other}; pass supply={{"{name}": ...}}')
    return args
