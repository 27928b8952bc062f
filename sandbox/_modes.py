"""The modes, and which one a run is in."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

from sandbox._errors import SandboxError

Mode = Literal["replay", "record", "extend", "refresh", "live"]
MODES: tuple[Mode, ...] = get_args(Mode)
MODE_VARIABLE = "TOOL_SANDBOX_MODE"
HTTP_VARIABLE = "TOOL_SANDBOX_HTTP"


# The pytest plugin sets it, without loading the core. It is told of each run and its cassette, and
# gives what the run is saved inside.
host: Callable[[Any, Any], AbstractContextManager[object]] | None = None


class BadMode(SandboxError, ValueError):
    """The mode is not one of the five, or needs a cassette."""


def resolve_mode(mode: str | None, *, has_cassette: bool, source: str = "mode") -> Mode:
    if mode is None:
        source = MODE_VARIABLE
        mode = (os.environ.get(MODE_VARIABLE) or "replay") if has_cassette else "live"
    if mode not in MODES:
        raise BadMode(f"{source}={mode!r} is not a mode. The modes are {', '.join(MODES)}.")
    if mode != "live" and not has_cassette:
        raise BadMode(f'{source}={mode!r} needs a cassette: Sandbox("cassettes/name.jsonl", ...).')
    return mode


def resolve_http(http: bool | str, mode: Mode, *, has_cassette: bool) -> Mode:
    """The mode of the run's requests. In "live" they are left alone."""
    if isinstance(http, str):
        return resolve_mode(http, has_cassette=has_cassette, source="http")
    if not (http and has_cassette):
        return "live"
    given = os.environ.get(HTTP_VARIABLE) or mode
    return resolve_mode(given, has_cassette=True, source=HTTP_VARIABLE)
