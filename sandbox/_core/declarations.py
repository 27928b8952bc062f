"""Holding what a run declares of its tools against what its cassette recorded."""

from sandbox._cassette.format import Cassette
from sandbox._core.engine import Engine
from sandbox._core.registry import Tool
from sandbox._errors import CassetteError, run_with

__tracebackhide__ = True


class Declarations:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loaded = False
        self._first_reads: dict[str, int] | None = None

    def admit(self, tool: Tool) -> Tool:
        """Register a tool, unless it contradicts the cassette."""
        engine = self._engine
        if tool.writes is None and self._needs_writes():
            raise _unknown_effects(tool.name)
        with engine.answers.lock:
            is_new = tool.name not in engine.registry.tools
            engine.registry.add(tool)
            if is_new:
                engine.matcher.redeclare()
        self._check(tool)
        return tool

    def cassette_loaded(self) -> None:
        """Tools may have been wrapped before the sandbox was entered."""
        self._loaded = True
        self.check_all()

    def check_all(self) -> None:
        """Every recorded tool counts, called or not: a hidden write spoils the reads after it."""
        registry = self._engine.registry
        if not (registry.tools or registry.dispatchers):
            return
        self._engine.matcher.redeclare()
        for name in {line.tool for line in self._cassette.lines}:
            if tool := registry.declared(name):
                self._check(tool)
        if self._needs_writes():
            unknown = [tool.name for tool in registry.tools.values() if tool.writes is None]
            unknown += ["the dispatcher's tools" for o in registry.dispatchers if o.writes is None]
            if unknown:
                raise _unknown_effects(unknown[0])

    @property
    def _cassette(self) -> Cassette:
        return self._engine.matcher.cassette

    def _needs_writes(self) -> bool:
        """Whether this run extends, and no world observes or observed the writes."""
        header = self._cassette.header
        observed = self._engine.keeper.world is not None or bool(header and header.world)
        return self._loaded and self._engine.mode == "extend" and not observed

    def _check(self, tool: Tool) -> None:
        cassette = self._cassette
        if not (tool.writes and cassette.header and self._engine.mode in ("replay", "extend")):
            return
        if self._first_reads is None:
            backwards = ((n, cassette.lines[n]) for n in reversed(range(len(cassette.lines))))
            self._first_reads = {line.tool: n for n, line in backwards if line.effect is None}
        if (index := self._first_reads.get(tool.name)) is not None:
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
