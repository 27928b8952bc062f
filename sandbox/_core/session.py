"""The life of a run: opening its cassette, clock and world, and saving what it recorded."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from sandbox import _clock
from sandbox._calls import Call
from sandbox._cassette import store
from sandbox._cassette.format import Cassette, CassetteHeader, SeedId
from sandbox._cassette.store import Journal
from sandbox._codec import Codec, Coder
from sandbox._codec.stored import parse
from sandbox._core import opening, wrapping
from sandbox._core.capture import Capture
from sandbox._core.catch_up import known_seed, to_seed
from sandbox._core.declarations import Declarations
from sandbox._core.engine import Engine
from sandbox._core.jobs import Job, finish
from sandbox._core.registry import Options, Tool
from sandbox._core.router import Router
from sandbox._errors import SandboxError, SandboxWarning, WorldDiverged
from sandbox._protocols import World
from sandbox._redaction import Redactor, Rule
from sandbox._trace import Trace, load_value
from sandbox.faults._plan import Plan

__tracebackhide__ = True

Mode = Literal["replay", "record", "extend", "live"]
MODES: tuple[Mode, ...] = get_args(Mode)
MODE_VARIABLE = "TOOL_SANDBOX_MODE"


class BadMode(SandboxError, ValueError):
    """The mode is not one of the four, or needs a cassette."""


def resolve_mode(mode: str | None, *, has_cassette: bool) -> Mode:
    source = "mode"
    if mode is None:
        source = MODE_VARIABLE
        mode = (os.environ.get(MODE_VARIABLE) or "replay") if has_cassette else "live"
    if mode not in MODES:
        raise BadMode(f"{source}={mode!r} is not a mode. The modes are {', '.join(MODES)}.")
    if mode != "live" and not has_cassette:
        raise BadMode(f'mode={mode!r} needs a cassette: Sandbox("cassettes/name.jsonl", ...).')
    return mode


class Session:
    """All that the suite, the plugin and the commands use of a sandbox beyond its public face."""

    def __init__(
        self,
        path: Path | None,
        mode: Mode,
        world: World | None,
        now: str | None,
        redact: Iterable[Rule],
        types: Iterable[Codec | type],
        fault_seed: int,
        trial: int,
        http: bool,
    ) -> None:
        self.path, self.mode, self.world, self.now = path, mode, world, now
        self.coder, self.redactor = Coder(types), Redactor(redact)
        capture = Capture(self.coder, self.redactor)
        self.trial, plan = trial, Plan((fault_seed, trial))
        self.engine = Engine(mode, Cassette(path or Path()), world, capture, plan)
        self.trace = Trace._of_run(self.engine.steps, self.coder, self.redactor)
        self.undo = ExitStack()
        self.test: str | None = None  # whose calls these are, in a cassette that tests share
        self.lenient = False  # a suite's trial may leave faults unfired and tools uncalled
        self._patches: list[tuple[object, dict[str, Any]]] = []
        self._declarations = Declarations(self.engine)
        self._http = http
        self._entered = False
        self.clean = False
        self._saved = False

    @property
    def cassette(self) -> Cassette:
        return self.engine.matcher.cassette

    @property
    def tools(self) -> dict[str, Tool]:
        return self.engine.registry.tools

    def external_tools(self) -> frozenset[str]:
        """Those that were declared external, or whose calls on this run's path are."""
        declared = (tool.name for tool in self.tools.values() if tool.external)
        seen = (line.tool for line in self.engine.matcher.path if line.effect == "external")
        return frozenset([*declared, *seen])

    def end_state(self) -> str | None:
        """What tells two runs' worlds apart, if a world was watched."""
        if self.mode == "live":
            return self.engine.keeper._expected
        changes = [line.world for line in self.engine.matcher.path if line.world]
        watched = self.world is not None or (self.cassette.header and self.cassette.header.world)
        return changes[-1] if changes else "seed" if watched else None

    def restore_seed(self) -> None:
        """Replay resets no world on entry, so one that it caught up is put back for the next."""
        if self.world is not None and self.mode == "replay" and self.engine.keeper.seeded:
            with _clock.pinned(self.now):
                to_seed(self.world)

    def check_names(self, known: Iterable[str] = ()) -> None:
        """Refuse now a misspelled write, and a fault aimed at none of the `known` tools."""
        self.engine.registry.check_names()
        for error in self.engine.plan.unknown_tools([*self.tools, *known]):
            raise error

    def open(self) -> None:
        if self._entered:
            raise SandboxError("A Sandbox owns one run. Make a new one for the next.")
        self._entered = True
        try:
            self._open()
        except BaseException:
            self.undo.close()
            raise
        self.engine.open = True

    def close(self, failure: BaseException | None) -> None:
        """Save what may be saved, then raise the first error that the agent may have swallowed."""
        self.engine.open = False
        self.clean = failure is None and not self._errors(failure)
        with self.undo:
            self._save()
        self.check(failure)
        if self.clean and not self.lenient:
            self._warn_if_bypassed()

    def abandon(self) -> None:
        """End a run whose failure has been reported already."""
        self.engine.open = False
        with self.undo:
            self._save()

    def check(self, failure: BaseException | None) -> None:
        errors = self._errors(failure)
        # An interrupt stands. Any other failure after a swallowed miss is most likely its effect.
        if errors and failure not in errors and isinstance(failure, Exception | None):
            more = f", and {len(errors) - 1} more followed" if len(errors) > 1 else ""
            errors[0].add_note(
                f"Raised at the end of the run{more}. A test that expects it clears box.errors."
            )
            raise errors[0] from failure or errors[0].__cause__

    def tally(self) -> Counter[str]:
        """How many calls were replayed, missed, and recorded or left unsaved."""
        tally, recording = self.engine.tally(), self.engine.answers.recording
        if recording:
            tally["recorded" if self._saved else "unsaved"] = recording.new
        return tally

    @contextmanager
    def router(self, options: Options) -> Iterator[Router]:
        if self._entered and not self.engine.open:
            raise SandboxError("This sandbox has exited. Wrap tools inside its `with` block.")
        router = Router(self.engine, options, self._declarations.admit)
        yield router
        if router.tools:
            self.engine.registry.unchecked.append(options)
        if options in self.engine.registry.dispatchers:
            self._declarations.check_all()

    def patch(self, target: object, shells: dict[str, Any]) -> None:
        wrapping.patch(target, shells, self.undo)
        self._patches.append((target, shells))

    def unused(self) -> list[Call]:
        lines = self.cassette.lines if self.mode in ("replay", "extend") else []
        return [
            Call(line.tool, load_value(parse(line.args), self.coder))
            for line, used in zip(lines, self.engine.matcher.used, strict=False)
            if not used
        ]

    def catch_up(self) -> World:
        if self.world is None:
            raise SandboxError("catch_up() needs a world: Sandbox(..., world=...).")
        if not self._entered:
            raise SandboxError("catch_up() comes after the run's calls, not before its `with`.")
        try:
            with _clock.pinned(self.now), ExitStack() as undo:
                # After the exit too, a write that runs again must not reach a bare external tool.
                for target, shells in () if self.engine.open else self._patches:
                    wrapping.patch(target, shells, undo)
                finish(self._catch_up(), self.coder)
        except SandboxError as error:
            self.engine.report(error)
            raise
        return self.world

    def _catch_up(self) -> Job[None]:
        keeper, turns = self.engine.keeper, self.engine.answers.turns
        turn = turns.ask("catch_up()", alone=True)
        try:
            yield turn
            if obstacle := keeper.obstacle(for_checks=True):
                raise WorldDiverged(
                    f"The world can't be caught up, as {obstacle}, and it changed the world too. "
                    "Check this end state in record or live mode."
                )
            if (self.mode == "replay" or not self.engine.open) and keeper.needs_seeding():
                self._seed()
            yield from keeper.catch_up()
        finally:
            turns.end(turn)

    def _open(self) -> None:
        if self.path and (self.mode != "live" or self.now is None):
            cassette = store.load(self.path, self.mode)
            self.now = opening.clock_for(cassette, self.now, self.mode)
            self.engine.matcher.load(cassette)
        self.undo.enter_context(_clock.pinned(self.now))
        header = self.cassette.header
        seed = header.world if header and self.mode == "extend" else None
        if self.world is not None and self.mode != "replay":
            seed = self._seed()
        elif self.world is not None and header and header.world:
            opening.check_seed(self.cassette, known_seed(self.world) or header.world)
        self._declarations.cassette_loaded()
        if self.path and self.mode in ("record", "extend"):
            header = CassetteHeader(now=self.now, world=seed)
            self.engine.answers.recording = Journal(self.path, header, self.redactor, self.test)
        if self._http and self.path and self.mode != "live":
            self._record_http(self.path)

    def _seed(self) -> SeedId:
        serves = self.mode in ("replay", "extend")
        return self.engine.keeper.seed(
            partial(opening.check_seed, self.cassette) if serves else None
        )

    def _record_http(self, path: Path) -> None:
        from sandbox._http import HttpRecorder

        engine = self.engine
        recorder = HttpRecorder(
            path,
            self.mode,
            self.redactor,
            engine.runner.in_tool,
            engine.report,
            test=self.test,
            trial=self.trial,
        )
        recorder.start()
        self.undo.callback(lambda: recorder.stop(clean=self.clean))

    def _warn_if_bypassed(self) -> None:
        """An agent that was handed the original tools would run them for real, unnoticed."""
        serves = self.mode in ("replay", "extend") and self.cassette.lines and not self.test
        uncalled = self.engine.registry.tools and not self.engine.entries
        if uncalled and (serves or self.mode == "record"):
            warnings.warn(
                "Tools were wrapped, but none was called. Unless the agent needed none, hand it "
                "what box.wrap(tools) returns: the originals are not changed.",
                SandboxWarning,
                stacklevel=4,
            )

    def _errors(self, failure: BaseException | None) -> list[SandboxError]:
        errors = self.engine.errors
        if failure is None and not errors:
            errors += self._unfired_faults()
        return errors

    def _unfired_faults(self) -> list[SandboxError]:
        plan, registry = self.engine.plan, self.engine.registry
        if not plan.injections:
            return []
        known = set(registry.tools)
        if registry.dispatchers:
            known |= {line.tool for line in self.cassette.lines}
        # A dispatcher may hold a tool that this run never named.
        errors = [] if self.lenient and registry.dispatchers else list(plan.unknown_tools(known))
        if errors or self.lenient:
            return errors
        return list(plan.calls_that_never_came(self.engine.calls_made()))

    def _save(self) -> None:
        recording = self.engine.answers.recording
        if recording is None:
            return
        path, header = recording.path, recording.header
        try:
            lines = recording.finish()
            if self.mode == "extend" and (recording.new or self.test):  # a test claims its calls
                store.extend(path, header, lines)
            elif self.mode == "record" and self.clean:
                if self.test:
                    store.replace_share(path, header, lines, self.test)
                else:
                    store.replace(path, header, lines)
            self._saved = self.mode == "extend" or self.clean
        finally:
            self.clean &= self._saved
            recording.close(saved=self._saved)
