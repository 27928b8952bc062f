"""The life of a run: opening its cassette, clock and world, and saving what it recorded."""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec import structs

from sandbox import _clock
from sandbox._calls import Call
from sandbox._cassette import store
from sandbox._cassette.format import Cassette, CassetteHeader, SeedId
from sandbox._cassette.store import Journal
from sandbox._codec import Codec, Coder
from sandbox._codec.stored import parse
from sandbox._core import consistency, toolsets
from sandbox._core.capture import Capture
from sandbox._core.catch_up import known_seed, to_seed
from sandbox._core.consistency import Declarations
from sandbox._core.pipeline import Pipeline
from sandbox._core.registry import Options, Tool
from sandbox._core.run_tool import Resumable, drive
from sandbox._core.wrappers import Router
from sandbox._errors import SandboxError, SandboxWarning, WorldDiverged
from sandbox._protocols import World
from sandbox._redaction import Redactor, Rule
from sandbox._trace import Trace, load_value
from sandbox.faults._plan import Plan

__tracebackhide__ = True

Mode = Literal["replay", "record", "extend", "live"]
MODES: tuple[Mode, ...] = get_args(Mode)
MODE_VARIABLE = "TOOL_SANDBOX_MODE"

# The pytest plugin sets it. It is told of each run, and gives what the run is saved inside.
host: Callable[["Session"], AbstractContextManager[object]] = nullcontext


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
        reveal: str | Iterable[str],
        types: Iterable[Codec | type],
        fault_seed: int,
        trial: int,
        http: bool,
    ) -> None:
        self.path, self.mode, self.world, self.now = path, mode, world, now
        self.coder, self.redactor = Coder(types), Redactor(redact, reveal)
        capture = Capture(self.coder, self.redactor)
        self.trial, plan = trial, Plan((fault_seed, trial))
        self.pipeline = Pipeline(mode, Cassette(path or Path()), world, capture, plan)
        self.trace = Trace._of_run(self.pipeline.steps, self.coder, self.redactor)
        self.undo = ExitStack()
        self.test: str | None = None  # whose calls these are, in a cassette that tests share
        self.lenient = False  # a suite's trial may leave faults unfired and tools uncalled
        self._patches: list[tuple[object, dict[str, Any]]] = []
        self._declarations = Declarations(self.pipeline)
        self._http = http
        self._entered = False
        self.clean = False
        self._saved = False
        self._saving: AbstractContextManager[object] = nullcontext()
        self._closing = threading.Lock()  # taken for good, by whichever thread ends the run

    @property
    def cassette(self) -> Cassette:
        """As it was when the run began."""
        return self.pipeline.matcher.cassette

    @property
    def tools(self) -> dict[str, Tool]:
        return self.pipeline.registry.tools

    def external_tools(self) -> frozenset[str]:
        """Those that were declared external, or whose calls on this run's path are."""
        declared = (tool.name for tool in self.tools.values() if tool.external)
        seen = (line.tool for line in self.pipeline.matcher.path if line.effect == "external")
        return frozenset([*declared, *seen])

    def end_state(self) -> str | None:
        """What tells two runs' worlds apart, if a world was watched."""
        if self.mode == "live":
            return self.pipeline.tracker.expected
        changes = [line.world for line in self.pipeline.matcher.path if line.world]
        watched = self.world is not None or (self.cassette.header and self.cassette.header.world)
        return changes[-1] if changes else "seed" if watched else None

    def restore_seed(self) -> None:
        """Replay resets no world on entry, so one that it caught up is put back for the next."""
        if self.world is not None and self.mode == "replay" and self.pipeline.tracker.expected:
            with _clock.pinned(self.now):
                to_seed(self.world)

    def check_names(self, known: Iterable[str] = ()) -> None:
        """Refuse now a misspelled write, and a fault aimed at none of the `known` tools."""
        self.pipeline.registry.check_names()
        for error in self.pipeline.plan.unknown_tools([*self.tools, *known]):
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
        self.pipeline.open = True

    def close(self, failure: BaseException | None) -> None:
        """Save what may be saved, then raise the first error that the agent may have swallowed."""
        if self._end(clean=failure is None and not self._errors(failure)):
            self.check(failure)
            if self.clean and not self.lenient:
                self._warn_if_bypassed()

    def abandon(self) -> None:
        """End a run whose failure has been reported already."""
        self._end(clean=False)

    def _end(self, *, clean: bool) -> bool:
        """Any thread may end a run, even while its agent goes on. Only the first does."""
        if not self._closing.acquire(blocking=False):
            return False
        self.pipeline.open, self.clean = False, clean
        with self._saving, self.undo:
            self._save()
        return True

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
        tally, journal = self.pipeline.tally(), self.pipeline.recorder.journal
        if journal:
            tally["recorded" if self._saved else "unsaved"] = journal.new
        return tally

    @contextmanager
    def router(self, options: Options) -> Iterator[Router]:
        if self._entered and not self.pipeline.open:
            raise SandboxError("This sandbox has exited. Wrap tools inside its `with` block.")
        router = Router(self.pipeline, options, self._declarations.admit)
        yield router
        if router.tools:
            self.pipeline.registry.unchecked.append(options)
        if options in self.pipeline.registry.dispatchers:
            self._declarations.check_all()

    def patch(self, target: object, wrappers: dict[str, Any]) -> None:
        toolsets.patch(target, wrappers, self.undo)
        self._patches.append((target, wrappers))

    def unused(self) -> list[Call]:
        lines = self.cassette.lines if self.mode in ("replay", "extend") else []
        return [
            Call(line.tool, load_value(parse(line.args), self.coder))
            for line, used in zip(lines, self.pipeline.matcher.used, strict=False)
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
                for target, wrappers in () if self.pipeline.open else self._patches:
                    toolsets.patch(target, wrappers, undo)
                drive(self._catch_up(), self.coder)
        except SandboxError as error:
            self.pipeline.report(error)
            raise
        return self.world

    def _catch_up(self) -> Resumable[None]:
        tracker, queue = self.pipeline.tracker, self.pipeline.queue
        ticket = queue.ask("catch_up()", alone=True)
        try:
            yield ticket
            if obstacle := tracker.obstacle(for_checks=True):
                raise WorldDiverged(
                    f"The world can't be caught up, as {obstacle}, and it changed the world too. "
                    "Check this end state in record or live mode."
                )
            if (self.mode == "replay" or not self.pipeline.open) and tracker.needs_seeding():
                self._seed()
            yield from tracker.catch_up()
        finally:
            queue.end(ticket)

    def _open(self) -> None:
        if self.path and (self.mode != "live" or self.now is None):
            cassette = store.load(self.path, self.mode)
            self.now = consistency.clock_for(cassette, self.now, self.mode)
            self.pipeline.matcher.load(cassette)
            if self.mode != "live":
                self.pipeline.capture.open(cassette, self.mode)
        self._saving = host(self)
        self.undo.enter_context(_clock.pinned(self.now))
        header = self.cassette.header
        seed = header.world if header and self.mode == "extend" else None
        if self.world is not None and self.mode != "replay":
            seed = self._seed()
        elif self.world is not None and header and header.world:
            consistency.check_seed(self.cassette, known_seed(self.world) or header.world)
        self._declarations.cassette_loaded()
        if self.path and self.mode in ("record", "extend"):
            header = CassetteHeader(now=self.now, world=seed)
            self.pipeline.recorder.journal = Journal(self.path, header, self.redactor, self.test)
        if self._http and self.path and self.mode != "live":
            self._record_http(self.path)

    def _seed(self) -> SeedId:
        serves = self.mode in ("replay", "extend")
        return self.pipeline.tracker.seed(
            partial(consistency.check_seed, self.cassette) if serves else None
        )

    def _record_http(self, path: Path) -> None:
        from sandbox._http import HttpRecorder

        pipeline = self.pipeline
        recorder = HttpRecorder(
            path,
            self.mode,
            self.redactor,
            self.coder,
            pipeline.runner.in_tool,
            pipeline.report,
            test=self.test,
            trial=self.trial,
        )
        recorder.start()
        self.undo.callback(lambda: recorder.stop(clean=self.clean, test=self.test))

    def _warn_if_bypassed(self) -> None:
        """An agent that was handed the original tools would run them for real, unnoticed."""
        serves = self.mode in ("replay", "extend") and self.cassette.lines and not self.test
        uncalled = self.pipeline.registry.tools and not self.pipeline.entries
        if uncalled and (serves or self.mode == "record"):
            warnings.warn(
                "Tools were wrapped, but none was called. Unless the agent needed none, hand it "
                "what box.wrap(tools) returns: the originals are not changed.",
                SandboxWarning,
                stacklevel=4,
            )

    def _errors(self, failure: BaseException | None) -> list[SandboxError]:
        errors = self.pipeline.errors
        if failure is None and not errors:
            errors += self._unfired_faults()
        return errors

    def _unfired_faults(self) -> list[SandboxError]:
        plan, registry = self.pipeline.plan, self.pipeline.registry
        if not plan.injections:
            return []
        known = set(registry.tools)
        if registry.dispatchers:
            known |= {line.tool for line in self.cassette.lines}
        # A dispatcher may hold a tool that this run never named.
        errors = [] if self.lenient and registry.dispatchers else list(plan.unknown_tools(known))
        if errors or self.lenient:
            return errors
        return list(plan.calls_that_never_came(self.pipeline.calls_made()))

    def _still_fits(self, header: CassetteHeader) -> bool:
        """Whether a run that made no call can leave the cassette as it is."""
        old = self.cassette.header
        return old is not None and old.fits(
            structs.replace(header, world=header.world or old.world)
        )

    def _save(self) -> None:
        journal = self.pipeline.recorder.journal
        if journal is None:
            return
        path, header = journal.path, journal.header
        try:
            lines = journal.finish()
            if self.mode == "extend" and (journal.new or self.test):  # a test claims its calls
                store.extend(path, header, lines)
            elif self.mode == "record" and self.clean and (lines or not self._still_fits(header)):
                if self.test:
                    store.replace_share(path, header, lines, self.test)
                else:
                    store.replace(path, header, lines)
            self._saved = self.mode == "extend" or self.clean
        finally:
            self.clean &= self._saved
            journal.close(saved=self._saved)
