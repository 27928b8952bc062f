"""Checking that a run and its cassette belong together: clock, seed and declared writes."""

from sandbox import _clock
from sandbox._cassette.format import Cassette, SeedId
from sandbox._core.pipeline import Pipeline
from sandbox._core.registry import Tool
from sandbox._errors import CassetteError, run_with

__tracebackhide__ = True


def clock_for(cassette: Cassette, now: str | None, mode: str) -> str | None:
    if cassette.header is None or (mode in ("record", "refresh") and now is not None):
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
    raise CassetteError(
        f"{cassette.path} {problem}. Bring it up to date with {run_with('refresh')}."
    )


class Declarations:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._loaded = False

    def admit(self, tool: Tool) -> Tool:
        """Register a tool, unless it contradicts the cassette."""
        pipeline = self._pipeline
        if tool.writes is None and self._needs_writes():
            raise _unknown_effects(tool.name)
        with pipeline.matcher.lock:
            is_new = tool.name not in pipeline.registry.tools
            pipeline.registry.add(tool)
            pipeline.bind(tool)
            if is_new:
                pipeline.matcher.redeclare()
        self._check(tool)
        return tool

    def cassette_loaded(self) -> None:
        """Tools may have been wrapped before the sandbox was entered."""
        self._loaded = True
        self.check_all()

    def check_all(self) -> None:
        """Every recorded tool counts, called or not: a hidden write spoils the reads after it."""
        registry = self._pipeline.registry
        if not (registry.tools or registry.dispatchers):
            return
        self._pipeline.matcher.redeclare()
        for name in self._cassette.tools:
            if tool := registry.declared(name):
                self._check(tool)
        if self._needs_writes():
            unknown = [tool.name for tool in registry.tools.values() if tool.writes is None]
            unknown += [
                "the dispatcher's tools" for o, _ in registry.dispatchers if o.writes is None
            ]
            if unknown:
                raise _unknown_effects(unknown[0])

    @property
    def _cassette(self) -> Cassette:
        return self._pipeline.matcher.cassette

    def _needs_writes(self) -> bool:
        """Whether this run extends, and no world observes or observed the writes."""
        header = self._cassette.header
        observed = self._pipeline.tracker.world is not None or bool(header and header.world)
        return self._loaded and self._pipeline.mode == "extend" and not observed

    def _check(self, tool: Tool) -> None:
        cassette = self._cassette
        if not (tool.writes and cassette.header and self._pipeline.mode in ("replay", "extend")):
            return
        if (index := cassette.first_reads.get(tool.name)) is not None:
            raise CassetteError(
                f"{cassette.where(index)}: {tool.name} is declared a write, but was recorded as a "
                "read, so the answers after it can't be trusted. "
                f"Record again with {run_with('record')}."
            )


def _unknown_effects(tool: str) -> CassetteError:
    return CassetteError(
        f"extend needs to know which calls change state, and the effects of {tool} are unknown. "
        "Pass world= to the sandbox, or writes=[...] to wrap (writes=[] if no tool writes)."
    )
