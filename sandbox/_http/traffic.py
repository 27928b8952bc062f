"""All of one run's requests: the agent's own, and those inside its tools.

Most runs have none to catch, and vcrpy imports every HTTP library that it finds, so the rest of
this package is loaded only when needed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from msgspec import Raw

from sandbox._cassette.format import Line
from sandbox._codec import Coder
from sandbox._errors import CassetteMiss, SandboxError
from sandbox._protocols import World, extras_of
from sandbox._redaction import Redactor
from sandbox._watch import hooks
from sandbox._watch.effects import Watch
from sandbox._watch.ids import Pinned
from sandbox.faults._fault import Fault
from sandbox.faults._plan import Injection
from sandbox.faults._requests import RequestPlan

if TYPE_CHECKING:
    from sandbox._http.recorder import HttpRecorder
    from sandbox._http.scribe import Scribe
    from sandbox._http.tools import Hosts, Requests
    from sandbox._http.trip import Ask, Route
    from sandbox._http.wire import Sent

Report = Callable[[SandboxError], object]


class Made(NamedTuple):
    """A request of the agent's, when `step` steps had begun; or that step's, to a world."""

    step: int
    tool: str | None
    label: str  # such as "POST /v1/refunds"
    faults: tuple[str, ...] = ()


class Run(NamedTuple):
    """What the agent's requests need of their run."""

    steps: Sequence[object]
    stop: Report
    in_tool: Callable[[], bool]


class Traffic:
    def __init__(
        self,
        seed: object,
        world: World | None,
        redactor: Redactor,
        coder: Coder,
        ignore_headers: Iterable[str],
    ) -> None:
        self.plan = RequestPlan(seed)
        self.made: list[Made] = []
        self.recorder: HttpRecorder | None = None
        self.route: Route | None = None
        self.draws: list[Pinned] = []  # of the calls that drew ids
        self.drawn_in_world = extras_of(world).drawn
        self.untracked: set[str] = set()  # the hosts that got a write which no line holds
        self._redactor, self._coder, self._ignore_headers = redactor, coder, ignore_headers
        self._run: Run | None = None
        self._lines: Sequence[Line] = ()
        self._undo = ExitStack()

    @property
    def is_open(self) -> bool:
        return self._run is not None

    def open(self, run: Run, lines: Sequence[Line]) -> None:
        """A new call's requests may be served from `lines`."""
        self._run, self._lines = run, lines
        hooks.runs.set((*(other for other in hooks.runs.get() if other.is_open), self))

    def close(self) -> None:
        self._run = None
        hooks.runs.set(tuple(other for other in hooks.runs.get() if other.is_open))
        self._undo.close()

    def record(
        self, path: Path, mode: str, test: str | None, trial: int, branch: Callable[[], str]
    ) -> None:
        from sandbox._http.recorder import HttpRecorder

        self.recorder = HttpRecorder(path, mode, self._scribe, test, trial, branch)
        self.catch(offline=mode == "replay")

    def inject(self, injection: Injection) -> None:
        self.plan.add(injection)
        if not injection.tool:
            self.catch()

    def catch(self, *, offline: bool = False) -> None:
        """From now on, if the run is open, the agent's requests come by."""
        if self._run and not self.route:
            from sandbox._http.clients import routed
            from sandbox._http.trip import Route

            ask = self.recorder.ask if self.recorder else None
            self.route = Route(ask, self._faults_for, self._run.stop, self._run.in_tool)
            self._undo.enter_context(routed(self.route, offline=offline))

    def tally(self) -> Counter[str]:
        """How many of the agent's requests were "live", "replayed" and "missed"."""
        if not (self.recorder and self.route):
            return Counter()
        missed = sum(isinstance(error, CassetteMiss) for error in self.route.errors.values())
        return self.recorder.tally + Counter(missed=missed)

    def _faults_for(self, sent: "Sent") -> list[Fault]:
        faults = self.plan.faults_for(sent.method, sent.url)
        step = len(self._run.steps) if self._run else 0
        label = self._redactor.text(f"{sent.method} {urlsplit(sent.url).path or '/'}")
        self.made.append(Made(step, None, label, tuple(fault.name for fault in faults)))
        return faults

    # Inside a real call

    def intercepted(self) -> AbstractContextManager[None]:
        from sandbox._http.clients import intercepted

        return intercepted()

    def requests(self, tool: str, own: Raw, watch: Watch) -> "Requests":
        from sandbox._http.tools import Requests

        return Requests(self.hosts, tool, own, watch)

    def route_of_call(
        self, ask: "Ask | None", plan: RequestPlan, watch: Watch, report: Report
    ) -> "Route":
        from sandbox._http.trip import Route

        def faults_for(sent: "Sent") -> list[Fault]:
            faults = plan.faults_for(sent.method, sent.url)
            if any(fault._request and not fault._request.after for fault in faults):
                watch.asks(sent.method, urlsplit(sent.url).path)  # as no socket will tell
            return faults

        return Route(ask, faults_for, report)

    def restart(self) -> None:
        """The run's writes are to be made again, from the seed."""
        if "hosts" in vars(self):
            self.hosts.restart()

    @cached_property
    def hosts(self) -> "Hosts":
        from sandbox._http.tools import Hosts

        return Hosts(self._scribe, self._lines, self)

    @cached_property
    def _scribe(self) -> "Scribe":
        from sandbox._http.scribe import Scribe

        return Scribe(self._redactor, self._coder, self._ignore_headers)
