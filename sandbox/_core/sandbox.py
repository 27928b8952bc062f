"""The public face of a run."""

import datetime as dt
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar, Unpack, cast

from sandbox import _clock, _files
from sandbox._calls import Call
from sandbox._codec import Codec, Coder
from sandbox._core import toolsets
from sandbox._core.capture import Capture
from sandbox._core.modes import MODE_VARIABLE, Mode, resolve_http, resolve_mode
from sandbox._core.registry import Options, WrapOptions
from sandbox._core.run_tool import PendingCall, adrive
from sandbox._core.session import Session
from sandbox._errors import SandboxError
from sandbox._protocols import World
from sandbox._redaction import Redactor, Rule
from sandbox._trace import Trace
from sandbox.faults import Fault
from sandbox.faults._plan import Plan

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
    - `ignore_headers`: request headers that are not matched.
    - `check_code=False`: serves a recording even if its tool has been edited since.
    - `pin_random=False`: leaves `uuid4()` and `random` alone inside real tools.
    - `fault_seed`, `trial`: decide which calls a fault with a `rate` hits.
    """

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
        ignore_headers: str | Iterable[str] = (),
        check_code: bool = True,
        pin_random: bool = True,
        trial: int = 0,
    ) -> None:
        if world is not None and not (hasattr(world, "reset") and hasattr(world, "fingerprint")):
            raise TypeError(
                f"world= takes an object with reset() and fingerprint(), not {world!r}."
            )
        session = self._session = Session(
            None if cassette is None else _files.resolved(Path(cassette)),
            resolve_mode(mode, has_cassette=cassette is not None),
            world,
            None if now is None else _clock.normalize(now),
            Capture(Coder(types), Redactor(redact, reveal)),
            Plan((fault_seed, trial)),
            trial,
        )
        session.http_mode = resolve_http(http, session.mode, has_cassette=cassette is not None)
        session.ignore_headers += (
            [ignore_headers] if isinstance(ignore_headers, str) else ignore_headers
        )
        session.pipeline.checks_code = check_code
        runner = session.pipeline.runner
        runner.pins_ids &= pin_random
        if cassette is None and mode is None and os.environ.get(MODE_VARIABLE) == "replay":
            runner.forbid, runner.watches = _not_in_replay, True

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
        - `ignore`: arguments left out of key and file. Dots reach nested ones; a dict is per tool.
        - `volatile`: fields and patterns that vary and don't matter, in arguments and in replies.
        - `vary`: `fn(call)`, which sees ignored arguments too. Its value joins the key.
        - `passthrough`: tools that always run, and are traced but not recorded.
        - `stand_ins`: `{tool: fake}`. The fake answers in every mode, and is not recorded.
        - `status`: `fn(result)`, giving `"ok"`, `"empty"` or `"error"`.
        - `labels`: `{tool: {"tier": "fallback"}}`, copied to each step.
        """
        with self._session.router(Options(**options)) as router:
            return cast(T, toolsets.wrap(tools, router))

    def wrap_dispatcher(self, fn: T, **options: Unpack[WrapOptions]) -> T:
        """Wrap a registry's one entry point, `fn(name, args)`, treating each name as a tool.

        The options are those of `wrap`.
        """
        with self._session.router(Options(**options)) as router:
            return cast(T, router.dispatcher(fn))

    def patch(self, target: object, *names: str, **options: Unpack[WrapOptions]) -> None:
        """Wrap tools in place on a dict, module or object, until exit. No `names` means all.

        The options are those of `wrap`.
        """
        with self._session.router(Options(**options)) as router:
            self._session.patch(target, toolsets.wrappers_for(target, names, router))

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

    def catch_up(self) -> Any:
        """Bring the world to the run's state and return it, also after the exit.

        This is how to check an end state after replayed writes. It runs them again for real.
        """
        return self._session.catch_up()

    async def acatch_up(self) -> Any:
        """As `catch_up`, with async writes on the running loop, where their clients live."""
        return await adrive(self._session.catching_up(), self._session.coder)


def _not_in_replay(call: PendingCall, doing: str) -> SandboxError:
    return SandboxError(
        f"{call.tool.name} was stopped since it {doing}, and this run is to replay, but its "
        'sandbox has no cassette. Give it one, or pass mode="live" if the effect is meant.'
    )


def session_of(box: Sandbox) -> Session:
    return box._session
