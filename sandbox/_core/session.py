"""The life of a run: opening its cassette, clock and world, and saving what it recorded."""

import itertools
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from sandbox import _clock
from sandbox._calls import Call
from sandbox._cassette import store
from sandbox._cassette.format import Cassette, CassetteHeader, Line, SeedId, in_order
from sandbox._cassette.store import Journal
from sandbox._codec.stored import parse
from sandbox._core import consistency, toolsets
from sandbox._core.capture import Capture
from sandbox._core.catch_up import known_seed
from sandbox._core.consistency import Declarations
from sandbox._core.modes import Mode
from sandbox._core.pipeline import Pipeline
from sandbox._core.refresh import Refresh
from sandbox._core.registry import ARRANGE, Options, Tool
from sandbox._core.run_tool import Resumable, drive
from sandbox._core.wrappers import Router
from sandbox._errors import (
    CassetteError,
    Halt,
    SandboxError,
    SandboxWarning,
    WorldDiverged,
)
from sandbox._protocols import Change, World
from sandbox._trace import Trace, load_value
from sandbox.faults._plan import Plan

if TYPE_CHECKING:
    from sandbox._http.recorder import Branch, HttpRecorder

__tracebackhide__ = True

# The pytest plugin sets it. It is told of each run, and gives what the run is saved inside.
host: Callable[["Session"], AbstractContextManager[object]] = nullcontext


class Session:
    """All that the suite, the plugin and the commands use of a sandbox beyond its public face."""

    def __init__(
        self,
        path: Path | None,
        mode: Mode,
        world: World | None,
        now: str | None,
        capture: Capture,
        plan: Plan,
        trial: int,
    ) -> None:
        self.path, self.mode, self.world, self.now, self.trial = path, mode, world, now, trial
        self.coder, self.redactor = capture.coder, capture.redactor
        self.pipeline = Pipeline(mode, Cassette(path or Path()), world, capture, plan)
        self.trace = Trace._of_run(self.pipeline.steps, self.coder, self.redactor, self)
        self.undo = ExitStack()
        self.seed: SeedId | None = None
        self.test: str | None = None  # whose calls these are, in a cassette that tests share
        self.lenient = False  # a sweep's fault may be aimed at a call that never comes
        self.warns = True  # of tools that were wrapped and never called
        self.clean = False
        self.refreshed: str | None = None  # what a refresh changed
        self.http: HttpRecorder | None = None
        self.http_mode: Mode = "live"
        self.ignore_headers: list[str] = []
        self.keeps_outage = True  # a suite's trial does not, so that a resume asks again
        self.branch: Branch | None = None
        self.patches: list[tuple[object, dict[str, Any]]] = []
        self.set_ups: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        self.declarations = Declarations(self.pipeline)
        self._journal: Journal | None = None
        self._refresh: Refresh | None = None
        self._entered = False
        self._opener = threading.get_ident()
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

    def offered(self) -> dict[str, Tool]:
        """Every tool that is known to have been at the agent's disposal."""
        registry = self.pipeline.registry
        recorded = self.cassette.tools if registry.dispatchers else ()
        return {name: tool for name in recorded if (tool := registry.declared(name))} | self.tools

    @property
    def outage(self) -> str | None:
        return self.http.outage if self.http else None

    def requests(self) -> Counter[str]:
        """How many requests were "live", "replayed" and "missed"."""
        return +self.http.tally if self.http else Counter()

    def report(self, error: SandboxError) -> SandboxError:
        return self.pipeline.report(error)

    def changes(self) -> list[Change]:
        """What the agent's calls changed in the world."""
        self.catch_up()
        return self.pipeline.tracker.arranged.agents_changes()

    def check_names(self, known: Iterable[str] = ()) -> None:
        """Refuse now a misspelled write, and a fault aimed at none of the `known` tools."""
        self.pipeline.registry.check_names()
        for error in self.pipeline.plan.unknown_tools([*self.tools, *known]):
            raise error

    def open(self) -> None:
        if self._entered:
            raise SandboxError("A Sandbox owns one run. Make a new one for the next.")
        self._entered, self._opener = True, threading.get_ident()
        try:
            self._open()
        except BaseException:
            self.undo.close()
            raise
        self.pipeline.open = True

    def close(self, failure: BaseException | None) -> None:
        drive(self.closing(failure), self.coder)

    def closing(self, failure: BaseException | None) -> Resumable[None]:
        """Save what may be saved, then raise the first error that the agent may have swallowed."""
        clean = failure is None and not self._errors(failure)
        if clean and self._refresh and self.pipeline.open and not self._wrapped_nothing():
            self.pipeline.open = False
            try:
                yield from self._refresh.finish()
            except BaseException:
                self.abandon()
                raise
            self.refreshed = self._refresh.report()
        if self._end(clean=clean):
            self.check(failure)
            if self.clean and self.warns and not self.lenient:
                self._warn_if_bypassed()

    def _wrapped_nothing(self) -> bool:
        """A refresh would then take every recorded tool for gone."""
        registry = self.pipeline.registry
        wrapped = registry.tools or registry.dispatchers or registry.arranging
        return bool(self.cassette.lines) and not wrapped

    def abandon(self) -> None:
        """End a run whose failure has been reported already."""
        self._end(clean=False)

    def _end(self, *, clean: bool) -> bool:
        """Any thread may end a run, even while its agent goes on. Only the first does."""
        if not self._closing.acquire(blocking=False):
            return False
        self.pipeline.open, self.clean = False, clean
        self.pipeline.reveal_misses()
        with self._saving, self.undo:
            self._save()
            self.pipeline.tracker.leave(cut_short=self._opener != threading.get_ident())
        return True

    def check(self, failure: BaseException | None) -> None:
        self.pipeline.reveal_misses()
        errors = self._errors(failure)
        # An interrupt stands. Any other failure after a swallowed miss is most likely its effect.
        if errors and failure not in errors and isinstance(failure, Exception | Halt | None):
            more = f", and {len(errors) - 1} more followed" if len(errors) > 1 else ""
            errors[0].add_note(
                f"Raised at the end of the run{more}. A test that expects it clears box.errors."
            )
            raise errors[0] from failure or errors[0].__cause__

    def tally(self) -> Counter[str]:
        """How many calls were replayed, missed, and recorded or left unsaved."""
        tally, journal = self.pipeline.tally(), self._journal
        if journal:
            tally["recorded" if self._saved else "unsaved"] = journal.new
        return tally

    @contextmanager
    def router(self, options: Options) -> Iterator[Router]:
        if self._entered and not self.pipeline.open:
            raise SandboxError("This sandbox has exited. Wrap tools inside its `with` block.")
        router = Router(self.pipeline, options, self.declarations.admit)
        yield router
        if router.tools:
            self.pipeline.registry.unchecked.append(options)
        self._check_left_behind(router.tools.values())
        if any(options is each.options for each in self.pipeline.registry.dispatchers):
            self.declarations.check_all()

    def patch(self, target: object, wrappers: dict[str, Any]) -> None:
        toolsets.patch(target, wrappers, self.undo)
        self.patches.append((target, wrappers))

    def unused(self) -> list[Call]:
        lines = self.cassette.lines if self.mode in ("replay", "extend") else []
        return [
            Call(line.tool, load_value(parse(line.args), self.coder))
            for line, used in zip(lines, self.pipeline.matcher.used, strict=False)
            if not used
        ]

    def used_lines(self) -> list[Line]:
        """Those that the run was served, or consulted for a fault, and those that it recorded."""
        used = itertools.compress(self.cassette.lines, self.pipeline.matcher.used)
        made = (
            self._refresh.own_lines if self._refresh else self._journal and self._journal.finish()
        )
        return [*used, *self.pipeline.replayer.consulted, *(made or ())]

    def arrange(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def admit(tool: Tool) -> Tool:
            self.pipeline.registry.arranging[tool.name] = tool
            self.pipeline.bind(tool)
            return tool

        self.set_ups.append((fn, args, kwargs))
        router = Router(self.pipeline, Options(writes="*"), admit)
        return router.function(ARRANGE + toolsets.name_of(fn), fn, arranges=True)(*args, **kwargs)

    def catch_up(self) -> World:
        return drive(self.catching_up(), self.coder)

    def catching_up(self) -> Resumable[World]:
        if self.world is None:
            raise SandboxError("catch_up() needs a world: Sandbox(..., world=...).")
        if not self._entered:
            raise SandboxError("catch_up() comes after the run's calls, not before its `with`.")
        tracker, queue = self.pipeline.tracker, self.pipeline.queue
        ticket = queue.ask("catch_up()", alone=True)
        try:
            yield ticket
            if tracker.unrepeatable:
                raise WorldDiverged(
                    f"The world can't be caught up, as {tracker.unrepeatable}. That call changed "
                    "the world too, so check this end state in record or live mode."
                )
            with _clock.pinned(self.now), ExitStack() as undo:
                # After the exit too, a write that runs again must not reach a bare external tool.
                for target, wrappers in self.patches if self._closing.locked() else ():
                    toolsets.patch(target, wrappers, undo)
                undo.callback(tracker.leave)
                if (self.mode == "replay" or not self.pipeline.open) and tracker.needs_seeding():
                    self._seed()
                yield from tracker.catch_up()
        except SandboxError as error:
            self.pipeline.report(error)
            raise
        finally:
            queue.end(ticket)
        return self.world

    def _open(self) -> None:
        pipeline = self.pipeline
        if self.path and (self.mode != "live" or self.now is None):
            cassette = store.load(self.path, self.mode, cached=pipeline.halts)
            self.now = consistency.clock_for(cassette, self.now, self.mode)
            pipeline.matcher.load(cassette)
            if self.mode != "live":
                pipeline.capture.open(cassette, self.mode)
        self._saving = host(self)
        self.undo.enter_context(_clock.pinned(self.now))
        for placeholder, value in getattr(self.world, "placeholders", dict)().items():
            self.redactor.alias(placeholder, value)
        recorded = self.cassette.header.world if self.cassette.header else None
        if self.world is not None and self.mode != "replay":
            self._seed(entry=True)
        elif self.world is not None and recorded:
            consistency.check_seed(self.cassette, known_seed(self.world) or recorded)
        elif recorded and self.mode == "refresh":
            raise CassetteError(f"{self.path} was recorded against a world. Pass it to refresh it.")
        self.declarations.cassette_loaded()
        if self.path and self.mode not in ("replay", "live"):
            seed = self.seed or (recorded if self.mode == "extend" else None)
            self._start_journal(self.path, CassetteHeader(now=self.now, world=seed))
        if self.path and self.http_mode != "live":
            self._record_http(self.path)

    def _seed(self, *, entry: bool = False) -> None:
        serves = self.mode in ("replay", "extend")
        check = partial(consistency.check_seed, self.cassette) if serves else None
        self.seed = self.pipeline.tracker.seed(check, entry=entry)
        self._check_left_behind(self.tools.values())

    def _check_left_behind(self, tools: Iterable[Tool]) -> None:
        if left_behind := getattr(self.world, "left_behind", None):
            for tool in tools:
                if left_behind(owner := getattr(tool.function, "__self__", None)):
                    raise SandboxError(
                        f"The {type(owner).__name__} behind {tool.name} was part of the world's "
                        "state until a reset replaced it, so the world would not see its writes. "
                        "Wrap world.state or an object directly in it, or look it up in the tool."
                    )

    def _start_journal(self, path: Path, header: CassetteHeader) -> None:
        pipeline = self.pipeline
        if self.mode == "refresh":
            self._journal = Journal(path, header, self.redactor, None)
            self._refresh = Refresh(self.cassette, pipeline, self._journal, self.test)
            pipeline.refresh = self._refresh.answer
        else:
            self._journal = Journal(path, header, self.redactor, self.test)
            pipeline.recorder.journal = self._journal

    def _record_http(self, path: Path) -> None:
        from sandbox._http import HttpRecorder

        pipeline = self.pipeline
        recorder = self.http = HttpRecorder(
            path,
            self.http_mode,
            self.redactor,
            self.coder,
            pipeline.runner.in_tool,
            pipeline.stop,
            test=self.test,
            trial=self.trial,
            ignore_headers=self.ignore_headers,
            branch=self.branch,
        )
        recorder.start()
        self.undo.callback(
            lambda: recorder.stop(clean=self.clean, test=self.test, keep_outage=self.keeps_outage)
        )

    def _warn_if_bypassed(self) -> None:
        """An agent that was handed the original tools would run them for real, unnoticed."""
        serves = self.mode in ("replay", "extend") and self.cassette.lines and not self.test
        uncalled = self.pipeline.registry.tools and not self.pipeline.entries
        if uncalled and (serves or self.mode == "record"):
            warnings.warn(
                "Tools were wrapped, but none was called. Unless the agent needed none, hand it "
                "what box.wrap(tools) returns: the originals are not changed.",
                SandboxWarning,
                stacklevel=6,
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
        known = self.offered()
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
        if (journal := self._journal) is None:
            return
        try:
            lines, path, header = journal.finish(), journal.path, journal.header
            if self.mode == "extend" and (journal.new or self.test):  # a test claims its calls
                store.extend(path, header, lines)
            elif self.refreshed:
                store.renew(self.cassette, header, in_order(lines))
                print(self.refreshed, file=sys.stderr)
            elif self.mode == "record" and self.clean and (lines or not self._still_fits(header)):
                if self.test:
                    store.replace_share(path, header, lines, self.test)
                else:
                    journal.replace_cassette()
            self._saved = self.mode == "extend" or self.clean
        finally:
            self.clean &= self._saved
            journal.close(saved=self._saved)
