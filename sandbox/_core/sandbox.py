"""A run's life: its public face, and the opening and saving of its cassette, clock and world."""

import datetime as dt
import itertools
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar, Unpack, cast

from msgspec import structs

from sandbox import _clock, _files, _modes, _prune
from sandbox._calls import Call
from sandbox._cassette import store
from sandbox._cassette.format import Cassette, CassetteHeader, Line, SeedId, in_order
from sandbox._cassette.store import Journal
from sandbox._codec import Codec, Coder
from sandbox._codec.stored import parse
from sandbox._core import wrap
from sandbox._core.call import Pipeline, Policy
from sandbox._core.keys import Keys
from sandbox._core.real import Resumable, adrive, drive
from sandbox._core.tools import ARRANGE, Ignore, Names, Options, Tool, WrapOptions, ignored_by_tool
from sandbox._core.upkeep import Drift, Refresh, Verify
from sandbox._core.world import changed_sources, is_left_over, known_seed, leave, to_seed
from sandbox._core.wrap import Router
from sandbox._errors import (
    CassetteError,
    CassetteMiss,
    Halt,
    SandboxError,
    SandboxWarning,
    WorldDiverged,
    run_with,
)
from sandbox._http.traffic import Run, Traffic
from sandbox._inspect.signatures import signature_of
from sandbox._modes import MODE_VARIABLE, Mode, resolve_http, resolve_mode
from sandbox._protocols import Change, World, extras_of, is_world
from sandbox._redaction import Redactor, Rule
from sandbox._trace import Trace, load_value
from sandbox._watch.surroundings import Surroundings
from sandbox.faults import Fault
from sandbox.faults._plan import Injection, Plan, unknown_tools

__tracebackhide__ = True

P = ParamSpec("P")
T = TypeVar("T")


class Sandbox:
    """One run of an agent's tools, as a context manager, sync or async.

    `mode` is `"replay"`, `"record"`, `"extend"`, `"refresh"` or `"live"`. Without a cassette it is
    `live`. With one, `None` takes `--sandbox-mode` or `TOOL_SANDBOX_MODE`, else `replay`.

    - `world`: the seeded state that the tools use.
    - `now`: stops the wall clock.
    - `redact`, `reveal`: secrets beyond credentials, and the fields that are only test data.
    - `types`: classes and codecs for values.
    - `http`: `True` records the model's own traffic too; a mode gives that a mode of its own.
    - `ignore`: as in `wrap`, for all the tools of this run.
    - `ignore_headers`: request headers that are not matched.
    - `check_code=False`: serves a recording even if its tool has been edited since.
    - `pin_random=False`: leaves `uuid4()` and `random` alone inside real tools.
    - `fault_seed`, `trial`: decide which calls a fault with a `rate` hits.
    """

    _policy = Policy()  # a suite's subclass has another

    def __init__(
        self,
        cassette: str | os.PathLike[str] | None = None,
        *,
        mode: Mode | str | None = None,
        world: World | None = None,
        now: str | dt.date | None = None,
        redact: Iterable[Rule] = (),
        reveal: str | Iterable[str] = (),
        types: Iterable[Codec | type] = (),
        fault_seed: int = 0,
        http: bool | Mode | str = False,
        ignore: Names | Mapping[str, Names] = (),
        ignore_headers: str | Iterable[str] = (),
        check_code: bool = True,
        pin_random: bool = True,
        trial: int = 0,
    ) -> None:
        if world is not None and not is_world(world):
            raise TypeError(
                f"world= takes an object with reset() and fingerprint(), not {world!r}."
            )
        unset = cassette is None and mode is None
        mode = resolve_mode(mode, has_cassette=cassette is not None)
        redactor, coder = Redactor(redact, reveal), Coder(types)
        headers = [ignore_headers] if isinstance(ignore_headers, str) else list(ignore_headers)
        pipeline = Pipeline(
            mode,
            world,
            Keys(coder, redactor, records=mode not in ("replay", "live")),
            Plan((fault_seed, trial)),
            Traffic((fault_seed, trial), world, redactor, coder, headers),
            self._policy,
            Surroundings(world, redactor, reveal, checks_code=check_code),
            pins_ids=pin_random,
            offline=unset and os.environ.get(MODE_VARIABLE) == "replay",
        )
        self._session = Session(
            None if cassette is None else _files.resolved(Path(cassette)),
            pipeline,
            None if now is None else _clock.normalize(now),
            trial,
            resolve_http(http, mode, has_cassette=cassette is not None),
            ignored_by_tool(ignore),
        )

    def __enter__(self) -> Self:
        self._session.open()
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        self._session.close(failure)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, failure: BaseException | None, traceback: object
    ) -> None:
        await adrive(self._session.closing(failure), self._session.coder)

    def __repr__(self) -> str:
        return f"<Sandbox: {self.mode} {self._session.path or 'with no cassette'}>"

    @property
    def mode(self) -> Mode:
        """The mode in force."""
        return self._session.mode

    @property
    def world(self) -> Any:
        """The world, or `None`. After replayed writes it is behind the run: see `catch_up`."""
        return self._session.world

    @property
    def trial(self) -> int:
        """Which trial of a suite's case this is, from 0."""
        return self._session.trial

    @property
    def trace(self) -> Trace:
        """What the agent has seen, one `Step` a call."""
        return self._session.trace

    @property
    def errors(self) -> list[SandboxError]:
        """The sandbox's own errors so far. The exit raises the first, unless you clear the list."""
        return self._session.pipeline.errors

    @property
    def unused(self) -> list[Call]:
        """The recorded calls that this run has not made."""
        return self._session.unused()

    def wrap(self, tools: T, **options: Unpack[WrapOptions]) -> T:
        """Give back `tools` in the same shape, with every call going through this sandbox.

        `tools` is a callable, a list, a dict, an object whose public methods are the tools, or a
        framework's own tools. The options name tools exactly or by glob:

        - `writes`: tools that change state; `[]` means none. A world also observes writes.
        - `external`: writes whose effect lies outside the world, where watching can't see that.
        - `repeatable`: tools whose reach outside the world is harmless, so they may be run again.
        - `record_http`: tools whose requests are stored with the call, so that a world can catch up
          on them with nothing sent.
        - `ignore`: arguments, and values that a tool reads, which are neither matched nor stored.
          Dots reach nested ones; a dict is per tool.
        - `volatile`: fields and patterns that vary and don't matter, in arguments and in replies.
        - `vary`: `fn(call)`, which sees ignored arguments too. Its value joins the key.
        - `passthrough`: tools that always run, and are traced but not recorded.
        - `stand_ins`: `{tool: fake}`. The fake answers in every mode, and is not recorded.
        - `status`: `fn(result)`, giving `"ok"`, `"empty"` or `"error"`.
        - `labels`: `{tool: {"tier": "fallback"}}`, copied to each step.
        """
        with self._session.router(Options(self._session.ignore, **options)) as router:
            return cast(T, wrap.wrap(tools, router))

    def wrap_dispatcher(self, fn: T, **options: Unpack[WrapOptions]) -> T:
        """Wrap a registry's one entry point, `fn(name, args)`, treating each name as a tool.

        The options are those of `wrap`.
        """
        with self._session.router(Options(self._session.ignore, **options)) as router:
            return cast(T, router.dispatcher(fn))

    def patch(self, target: object, *names: str, **options: Unpack[WrapOptions]) -> None:
        """Wrap tools in place on an agent, dict, module or object, until exit.

        No `names` means all. The options are those of `wrap`.
        """
        with self._session.router(Options(self._session.ignore, **options)) as router:
            self._session.patch(wrap.patch_for(target, names, router))

    def arrange(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Set up this test's own data, and give back what `fn` returns.

        It is recorded and caught up like any write, but is in no trace and meets no fault.
        """
        return cast(T, self._session.arrange(fn, args, kwargs))

    def inject(
        self,
        tool: str,
        fault: Fault,
        *,
        calls: Iterable[int] | None = None,
        where: Callable[[Mapping[str, Any]], object] | None = None,
        rate: float | None = None,
    ) -> None:
        """Break calls to `tool`, which may be a glob.

        `calls` counts that tool's calls from 1, `where` is a predicate on the arguments, and
        `rate` is a share of calls, the same ones on every run. With none, every call is hit.
        """
        self._session.pipeline.plan.add(tool, fault, calls, where, rate)
        if fault._then:
            self._session.prepare_meanwhile(fault._then)

    def inject_http(
        self,
        request: str,
        fault: Fault,
        *,
        tool: str | None = None,
        calls: Iterable[int] | None = None,
        rate: float | None = None,
    ) -> None:
        """Break the requests that a glob such as `"POST */refunds"` matches, below any retries.

        They are the agent's own, or with `tool` those made inside that tool, which must then run
        for real once. `calls` counts the matching requests from 1.
        """
        if not isinstance(request, str):
            raise TypeError(f'inject_http takes a glob such as "POST */refunds", not {request!r}.')
        self._session.traffic.inject(Injection(tool or "", fault, calls, None, rate, request))

    def catch_up(self) -> Any:
        """Bring the world to the run's state and return it, also after the exit.

        This is how to check an end state after replayed writes. It runs them again for real.
        """
        return self._session.catch_up()

    async def acatch_up(self) -> Any:
        """As `catch_up`, with async writes on the running loop, where their clients live."""
        return await adrive(self._session.catching_up(), self._session.coder)


def session_of(box: Sandbox) -> "Session":
    return box._session


def verify(
    cassette: str | os.PathLike[str],
    tools: Any,
    world: World | None = None,
    *,
    dispatcher: bool = False,
    supply: Mapping[str, Any] | None = None,
    redact: Iterable[Rule] = (),
    reveal: Names = (),
    types: Iterable[Codec | type] = (),
    pin_random: bool = True,
    **options: Unpack[WrapOptions],
) -> Drift:
    """Run every recorded path on the real `tools`, and report what has changed, with a diff.

    `tools` come in any shape that `wrap` takes, or with `dispatcher=True` as one `fn(name, args)`.
    `supply` gives, by name, the arguments that the cassette ignored or redacted, and a framework's
    context. The other options are those that the cassette was recorded with.

    External calls are never run, nor is any write without a world. The file is untouched.
    """
    recorded = store.read_existing(cassette)
    now = _clock_for(recorded, None, "replay")
    if recorded.header and recorded.header.world and world is None:
        raise SandboxError(f"{cassette} was recorded against a world. Pass it to verify.")
    settings: dict[str, Any] = {"redact": redact, "reveal": reveal, "types": types}
    with Sandbox(mode="live", world=world, now=now, pin_random=pin_random, **settings) as box:
        session = session_of(box)
        if session.seed:
            _check_seed(recorded, session.world, session.seed)
        (box.wrap_dispatcher if dispatcher else box.wrap)(tools, **options)
        if not callable(tools) and (isinstance(tools, dict) or hasattr(tools, "__dict__")):
            with suppress(SandboxError):  # frozen; `wrap` has raised any other objection
                box.patch(tools, **options)  # to stop a tool that now calls an external one
        return drive(Verify(recorded, session.pipeline, supply or {}).drift(), session.coder)


class Session:
    """All that the suite, the plugin and the commands use of a sandbox beyond its public face."""

    def __init__(
        self,
        path: Path | None,
        pipeline: Pipeline,
        now: str | None,
        trial: int,
        http_mode: Mode,
        ignore: Ignore,
    ) -> None:
        self.path, self.pipeline, self.now, self.trial = path, pipeline, now, trial
        self.http_mode, self.traffic, self.ignore = http_mode, pipeline.traffic, ignore
        self.mode, self.world, self.policy = pipeline.mode, pipeline.path.world, pipeline.policy
        self.coder, self.redactor = pipeline.keys.coder, pipeline.keys.redactor
        self.trace = Trace._of_run(pipeline.steps, self.coder, self.redactor, self)
        self.undo = ExitStack()
        self.seed: SeedId | None = None
        self.test: str | None = None  # whose calls these are, in a cassette that tests share
        self.clean = False
        self.refreshed: str | None = None  # what a refresh changed
        self.patches: list[wrap.Patch] = []
        self.set_ups: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []
        self._serves = self.mode in ("replay", "extend")
        self._extras = extras_of(self.world)
        self._journal: Journal | None = None
        self._refresh: Refresh | None = None
        self._opener: int | None = None  # the thread that entered
        self._saved = self._walked = False
        self._saving: AbstractContextManager[object] = nullcontext()
        self._closing = threading.Lock()  # taken for good, by whichever thread ends the run

    @property
    def cassette(self) -> Cassette:
        """As it was when the run began."""
        return self.pipeline.matcher.cassette

    @property
    def state(self) -> str | None:
        """The id of the run's last write in the cassette that it leaves, or "" if that has none."""
        return self._refresh.state if self._refresh else self.pipeline.matcher.state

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
        return self.traffic.recorder.outage if self.traffic.recorder else None

    def requests(self) -> Counter[str]:
        """How many requests were "live", "replayed" and "missed"."""
        return self.traffic.tally()

    def report(self, error: SandboxError) -> SandboxError:
        return self.pipeline.report(error)

    def changes(self) -> list[Change]:
        """What the agent's calls changed in the world."""
        self.catch_up()
        return self.pipeline.path.arranged.agents_changes()

    def check_names(self, known: Iterable[str] = ()) -> None:
        """Refuse now a misspelled write, and a fault aimed at none of the `known` tools."""
        self.pipeline.registry.check_names()
        for error in unknown_tools(self.pipeline.plan.injections, [*self.tools, *known]):
            raise error

    def open(self, test: str | None = None) -> None:
        if self._opener is not None:
            raise SandboxError("A Sandbox owns one run. Make a new one for the next.")
        self._opener, self.test = threading.get_ident(), test or self.test
        try:
            self._open()
        except BaseException:
            self.pipeline.close()
            self.undo.close()
            raise

    def close(self, failure: BaseException | None) -> None:
        drive(self.closing(failure), self.coder)

    def closing(
        self, failure: BaseException | None, *, cut_short: bool = False, outage: bool = False
    ) -> Resumable[None]:
        """Save what may be saved, then raise the first error that the agent may have swallowed.

        A trial that was `cut_short` may not have come to its faults. Its model's `outage` is not
        kept, so that a resume asks again.
        """
        self.pipeline.runner.let_go()
        if failure is None and not self.pipeline.errors:
            self.pipeline.errors += self._unfired_faults(lenient=cut_short)
        clean = failure is None and not self.pipeline.errors
        if clean and self._refresh and self.pipeline.is_open and not self._wrapped_nothing():
            self.pipeline.close()
            try:
                yield from () if self._walked else self._refresh.finish()
            except BaseException:
                self.abandon()
                raise
            self.refreshed = self._refresh.report()
        if self._end(clean=clean, outage=outage):
            self._raise_first(failure)
            if self.clean and not self.policy.halts:
                self._warn_if_bypassed()

    def _wrapped_nothing(self) -> bool:
        """A refresh would then take every recorded tool for gone."""
        registry = self.pipeline.registry
        wrapped = registry.tools or registry.dispatchers or registry.arranging
        return bool(self.cassette.lines) and not wrapped

    def abandon(self) -> None:
        """End a run whose failure has been reported already."""
        self._end(clean=False)

    def _end(self, *, clean: bool, outage: bool = False) -> bool:
        """Any thread may end a run, even while its agent goes on. Only the first does."""
        if not self._closing.acquire(blocking=False):
            return False
        self.clean = clean
        self.pipeline.close()
        self.pipeline.runner.release()
        self.pipeline.reveal_misses()
        with self._saving, self.undo, ExitStack() as last:
            last.callback(self._stop_http, keep_outage=not outage)
            self._save()
            self._leave(cut_short=self._opener != threading.get_ident())
        return True

    def check(self, failure: BaseException | None) -> None:
        """Raise now what the exit would. An async test's loop may be gone by then."""
        if failure is None and not self.pipeline.errors:
            self.pipeline.errors += self._unfired_faults()
        if self._refresh and self.pipeline.runner.loop and not (failure or self.pipeline.errors):
            drive(self._refresh.finish(), self.coder)
            self._walked = True
        self._raise_first(failure)

    def _raise_first(self, failure: BaseException | None) -> None:
        self.pipeline.reveal_misses()
        errors = self.pipeline.errors
        # An interrupt stands. Any other failure after a swallowed miss is most likely its effect.
        if errors and failure not in errors and isinstance(failure, Exception | Halt | None):
            more = f", and {len(errors) - 1} more followed" if len(errors) > 1 else ""
            errors[0].add_note(
                f"Raised at the end of the run{more}. A test that expects it clears box.errors."
            )
            raise errors[0] from failure or errors[0].__cause__

    def tally(self) -> Counter[str]:
        """How many calls were replayed, missed, and recorded or left unsaved."""
        tally = Counter[str]()
        for entry in self.pipeline.steps.ended():
            if isinstance(entry.error, CassetteMiss):
                tally["missed"] += 1
            elif entry.source == "cassette":
                tally["replayed"] += 1
        if journal := self._journal:
            tally["recorded" if self._saved else "unsaved"] = journal.new
        return tally

    @contextmanager
    def router(self, options: Options) -> Iterator[Router]:
        if self._opener is not None and not self.pipeline.is_open:
            raise SandboxError("This sandbox has exited. Wrap tools inside its `with` block.")
        router = Router(self.pipeline, options, self.admit)
        yield router
        if router.tools:
            self.pipeline.registry.unchecked.append(options)
        self._check_left_behind(router.tools.values())
        if any(options is each.options for each in self.pipeline.registry.dispatchers):
            self._check_declared()

    def admit(self, tool: Tool) -> Tool:
        """Register a tool, unless it contradicts the cassette."""
        pipeline = self.pipeline
        if tool.writes is None and self._needs_writes():
            raise _unknown_effects(tool.name)
        with pipeline.matcher.lock:
            is_new = tool.name not in pipeline.registry.tools
            pipeline.registry.add(tool)
            if is_new:
                pipeline.matcher.redeclare()
        self._check_write(tool)
        return tool

    def patch(self, patch: wrap.Patch) -> None:
        self.undo.enter_context(patch())
        self.patches.append(patch)

    def unused(self) -> list[Call]:
        lines = self.cassette.lines if self._serves else []
        return [
            Call(line.tool, load_value(parse(line.args), self.coder))
            for line, used in zip(lines, self.pipeline.matcher.used, strict=False)
            if not (used or line.verdict)
        ]

    def used(self) -> set[str] | None:
        """Names for the calls and requests of a run that has ended, if it had a cassette."""
        if self.path is None or self.mode == "live":
            return None
        recorder = self.traffic.recorder
        return _prune.names_of(self.used_lines(), recorder.used if recorder else None)

    def used_lines(self) -> list[Line]:
        """Those that the run was served, or consulted for a fault, and those that it recorded."""
        used = itertools.compress(self.cassette.lines, self.pipeline.matcher.used)
        made = (
            self._refresh.own_lines if self._refresh else self._journal and self._journal.finish()
        )
        return [*used, *self.pipeline.recordings.consulted, *(made or ())]

    def judged_states(self) -> Iterator[tuple[str | None, list[Line]]]:
        """After a refresh, stand at each state that had verdicts, and give its new id with them."""
        return self._refresh.judged_states() if self._refresh and self.refreshed else iter(())

    def arrange(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.set_ups.append((fn, args, kwargs))
        return self._arranger().function(ARRANGE + wrap.name_of(fn), fn, arranges=True)(
            *args, **kwargs
        )

    def prepare_meanwhile(self, fn: Any) -> None:
        """A sweep's worlds come from a factory, so the function may ask for the run's."""
        parameters = signature_of(fn).parameters.values()
        asks = any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        router, name = self._arranger(), ARRANGE + wrap.name_of(fn)
        router.function(name, partial(fn, self.world) if asks else fn, arranges=True)
        self.pipeline.meanwhile[fn] = router.tools[name]

    def _arranger(self) -> Router:
        def admit(tool: Tool) -> Tool:
            self.pipeline.registry.arranging[tool.name] = tool
            return tool

        return Router(self.pipeline, Options(self.ignore, writes="*"), admit)

    def catch_up(self) -> World:
        return drive(self.catching_up(), self.coder)

    def catching_up(self) -> Resumable[World]:
        if self.world is None:
            raise SandboxError("catch_up() needs a world: Sandbox(..., world=...).")
        if self._opener is None:
            raise SandboxError("catch_up() comes after the run's calls, not before its `with`.")
        path, queue = self.pipeline.path, self.pipeline.queue
        ticket = queue.ask("catch_up()", alone=True)
        try:
            yield ticket
            if path.unrepeatable:
                raise WorldDiverged(
                    f"The world can't be caught up, as {path.unrepeatable}. That call changed "
                    "the world too, so check this end state in record or live mode."
                )
            with _clock.pinned(self.now), ExitStack() as undo:
                # After the exit too, a write that runs again must not reach a bare external tool.
                for patch in self.patches if self._closing.locked() else ():
                    undo.enter_context(patch())
                undo.callback(self._leave)
                if self._closing.locked():
                    undo.callback(self.pipeline.runner.release)
                if (self.mode == "replay" or not self.pipeline.is_open) and path.needs_seeding():
                    self._seed(self.cassette)
                yield from path.catch_up(reworded=True)
        except SandboxError as error:
            self.pipeline.report(error)
            raise
        finally:
            queue.end(ticket)
        return self.world

    def _open(self) -> None:
        pipeline, cassette = self.pipeline, Cassette(self.path or Path())
        if self.path and (self.mode != "live" or self.now is None):
            cassette = store.load(self.path, self.mode, cached=self.policy.halts)
            self.now = _clock_for(cassette, self.now, self.mode)
            if self.mode != "live":
                pipeline.keys.open(cassette, replaces=self.mode == "record")
        if self.path:
            _prune.note_opening(self.path)
        if _modes.host:
            self._saving = _modes.host(self, cassette)
        self.undo.enter_context(_clock.pinned(self.now))
        for placeholder, value in self._extras.placeholders().items():
            self.redactor.alias(placeholder, value)
        recorded = cassette.header.world if cassette.header else None
        if self.world is not None and self.mode != "replay":
            self._seed(cassette, entry=True)
        elif self.world is not None and recorded:
            _check_seed(cassette, self.world, known_seed(self.world) or recorded)
            if is_left_over(self.world):  # a prompt may read it
                with self.policy.around():
                    to_seed(self.world)
        elif recorded and self.mode == "refresh":
            raise CassetteError(f"{self.path} was recorded against a world. Pass it to refresh it.")
        if self.path and self.mode not in ("replay", "live"):
            seed = self.seed or (recorded if self.mode == "extend" else None)
            header = CassetteHeader(now=self.now, world=seed)
            claimant = None if self.mode == "refresh" else self.test  # a refresh sees to that
            self._journal = Journal(self.path, header, self.redactor, claimant)
        if self._journal and self.mode == "refresh":
            self._refresh = Refresh(cassette, pipeline, self._journal, self.test)
            pipeline.open(cassette, None, self._refresh.answer)
        else:
            pipeline.open(cassette, self._journal, None)
        self._check_declared()  # tools may have been wrapped before the sandbox was entered
        self._start_http(cassette)

    def _seed(self, cassette: Cassette, *, entry: bool = False) -> None:
        check = partial(_check_seed, cassette, self.world) if self._serves else None
        self.seed = self.pipeline.path.seed(check, entry=entry)
        self._check_left_behind(self.tools.values())

    def _leave(self, *, cut_short: bool = False) -> None:
        if self.world is not None and (cut_short or self.pipeline.path.expected is not None):
            leave(self.world, cut_short=cut_short)

    def _check_left_behind(self, tools: Iterable[Tool]) -> None:
        for tool in tools:
            if self._extras.left_behind(owner := getattr(tool.function, "__self__", None)):
                raise SandboxError(
                    f"The {type(owner).__name__} behind {tool.name} was part of the world's "
                    "state until a reset replaced it, so the world would not see its writes. "
                    "Wrap world.state or an object directly in it, or look it up in the tool."
                )

    def _check_declared(self) -> None:
        """Every recorded tool counts, called or not: a hidden write spoils the reads after it."""
        registry = self.pipeline.registry
        if not (registry.tools or registry.dispatchers):
            return
        self.pipeline.matcher.redeclare()
        for name in self.cassette.tools:
            if tool := registry.declared(name):
                self._check_write(tool)
        unknown = [tool.name for tool in registry.tools.values() if tool.writes is None]
        unknown += ["the dispatcher's tools" for o, _ in registry.dispatchers if o.writes is None]
        if unknown and self._needs_writes():
            raise _unknown_effects(unknown[0])

    def _needs_writes(self) -> bool:
        """Whether this run extends, and no world observes or observed the writes."""
        header = self.cassette.header
        observed = self.world is not None or bool(header and header.world)
        return self.pipeline.is_open and self.mode == "extend" and not observed

    def _check_write(self, tool: Tool) -> None:
        index = self.cassette.first_reads.get(tool.name)
        if tool.writes and self._serves and index is not None:
            raise CassetteError(
                f"{self.cassette.where(index)}: {tool.name} is declared a write, but was recorded "
                "as a read, so the answers after it can't be trusted. "
                f"Record again with {run_with('record')}."
            )

    def _start_http(self, cassette: Cassette) -> None:
        pipeline, traffic = self.pipeline, self.traffic
        run = Run(pipeline.steps.entries, pipeline.stop, pipeline.runner.in_tool)
        traffic.open(run, cassette.lines if self.mode in ("extend", "refresh") else ())
        self.undo.callback(traffic.close)
        if self.path and self.http_mode != "live":
            branch = self.policy.branch or str
            traffic.record(self.path, self.http_mode, self.test, self.trial, branch)
        if self.policy.notes_requests or not all(one.tool for one in traffic.plan.injections):
            traffic.catch()

    def _stop_http(self, *, keep_outage: bool) -> None:
        self.traffic.close()
        if recorder := self.traffic.recorder:
            recorder.save(clean=self.clean, test=self.test, keep_outage=keep_outage)

    def _warn_if_bypassed(self) -> None:
        """An agent that was handed the original tools would run them for real, unnoticed."""
        serves = self._serves and self.cassette.lines and not self.test
        uncalled = self.pipeline.registry.tools and not self.pipeline.steps.entries
        if uncalled and (serves or self.mode == "record"):
            warnings.warn(
                "Tools were wrapped, but none was called. Unless the agent needed none, hand it "
                "what box.wrap(tools) returns: the originals are not changed.",
                SandboxWarning,
                stacklevel=6,
            )

    def _unfired_faults(self, *, lenient: bool = False) -> list[SandboxError]:
        pipeline, plan = self.pipeline, self.pipeline.plan
        lenient |= self.policy.branch is not None
        if not (aimed := [*plan.injections, *self.traffic.plan.injections]):
            return []
        # A dispatcher may hold a tool that this run never named.
        is_open_ended = lenient and pipeline.registry.dispatchers
        errors = [] if is_open_ended else list(unknown_tools(aimed, self.offered()))
        if errors or lenient:
            return errors
        steps = ((entry.tool.name, entry.faults) for entry in pipeline.steps.ended())
        nested = pipeline.nested
        for said in *plan.never_fired(steps, nested), *self.traffic.plan.never_fired(nested):
            if isinstance(said, SandboxError):
                errors.append(said)
            else:
                warnings.warn(said, stacklevel=6)
        return errors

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


def _clock_for(cassette: Cassette, now: str | None, mode: str) -> str | None:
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


def _check_seed(cassette: Cassette, world: World | None, seed: SeedId) -> None:
    if cassette.header is None:
        return
    recorded = cassette.header.world
    if recorded is None:
        problem = "was recorded with no world, so its writes can't be run again in one"
    elif changed := changed_sources(world, recorded):
        problem = f"was recorded from another seed: {changed[0]} has changed"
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


def _unknown_effects(tool: str) -> CassetteError:
    return CassetteError(
        f"extend needs to know which calls change state, and the effects of {tool} are unknown. "
        "Pass world= to the sandbox, or writes=[...] to wrap (writes=[] if no tool writes)."
    )
