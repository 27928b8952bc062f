"""Checking that a run and its cassette belong together."""

from sandbox import _clock
from sandbox._cassette.format import Cassette, SeedId
from sandbox._errors import CassetteError, run_with


def clock_for(cassette: Cassette, now: str | None, mode: str) -> str | None:
    if cassette.header is None or (mode == "record" and now is not None):
        return now
    try:
        recorded = None if cassette.header.now is None else _clock.normalize(cassette.header.now)
    except ValueError as error:
        raise CassetteError(f"{cassette.path}, line 1: {error}") from None
    if now is not None and now != recorded:
        adopt = ", or leave now= out to adopt the cassette's" if recorded else ""
        raise CassetteError(
            f"{cassette.path} was recorded with now={recorded!r}, and this run has now={now!r}. "
            f"Record again with {run_with('record')}{adopt}."
        )
    return recorded


def check_seed(cassette: Cassette, seed: SeedId) -> None:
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
