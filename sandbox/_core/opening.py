"""Checking that a run and its cassette belong together."""

import warnings
from pathlib import Path

from sandbox import _clock
from sandbox._cassette import files, journal
from sandbox._cassette.format import Cassette, Seed
from sandbox._cassette.misses import run_with
from sandbox._core.tools import Tool
from sandbox._values.errors import CassetteError, SandboxWarning


def load(path: Path, mode: str) -> Cassette:
    """Read it even to record over it, so that a damaged file is never overwritten."""
    cassette = files.read(path)
    if partials := journal.abandoned(path):
        otherwise = "a clean recording discards it" if mode == "record" else "delete that file"
        warnings.warn(
            f"An earlier run did not finish, and left its calls in {partials[-1]}. "
            f"`sandbox recover {path}` adds them to the cassette; or else {otherwise}.",
            SandboxWarning,
            stacklevel=4,
        )
    return cassette


def clock_for(cassette: Cassette, now: str | None, mode: str) -> str | None:
    if cassette.header is None or (mode == "record" and now is not None):
        return now
    try:
        recorded = None if cassette.header.now is None else _clock.normalize(cassette.header.now)
    except ValueError as error:
        raise CassetteError(f"{cassette.path}, line 1: {error}") from None
    if now is not None and now != recorded:
        raise CassetteError(
            f"{cassette.path} was recorded with now={recorded!r}, and this run has now={now!r}. "
            f"Leave now= out to adopt the cassette's, or record again with {run_with('record')}."
        )
    return recorded


def check_seed(cassette: Cassette, seed: Seed) -> None:
    if cassette.header is None:
        return
    recorded = cassette.header.world
    if recorded is None:
        problem = "was recorded with no world, so its writes can't be run again in one"
    elif recorded.seed != seed.seed:
        problem = (
            f"was recorded from another seed ({recorded.kind} {recorded.seed[:12]}; this world is "
            f"{seed.kind} {seed.seed[:12]})"
        )
    else:
        return
    raise CassetteError(f"{cassette.path} {problem}. Record again with {run_with('record')}.")


def first_reads(cassette: Cassette) -> dict[str, int]:
    """Where each tool is first recorded as a read."""
    reads: dict[str, int] = {}
    for index, line in enumerate(cassette.lines):
        if line.effect is None:
            reads.setdefault(line.tool, index)
    return reads


def check_declaration(cassette: Cassette, tool: Tool, first_read: int | None) -> None:
    if tool.writes and first_read is not None:
        raise CassetteError(
            f"{cassette.where(first_read)}: {tool.name} is declared a write, but was recorded as a "
            "read, so the answers after it can't be trusted. "
            f"Record again with {run_with('record')}."
        )


def refuse_unknown_effects(tool: str) -> CassetteError:
    return CassetteError(
        f"extend needs to know which calls change state, and the effects of {tool} are unknown. "
        "Pass world= to the sandbox, or writes=[...] to wrap (writes=[] if no tool writes)."
    )
