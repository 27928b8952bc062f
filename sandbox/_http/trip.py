"""One request's way: whose it is, which faults hit it, and what its client is then to see."""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from http.client import responses
from http.cookiejar import http2time  # type: ignore[attr-defined]
from typing import Literal

import msgspec

from sandbox import _clock
from sandbox._errors import Halt, SandboxError
from sandbox._http.matching import Unanswered
from sandbox._http.wire import Received, Sent, joined, received_from, response_from
from sandbox._watch import effects, hooks
from sandbox.faults._fault import Fault, OnWire

__tracebackhide__ = True

Keep = Callable[[Received | BaseException], None]
Ask = Callable[[Sent], Received | Keep | None]  # the answer; else what takes the real one, if any
Breaks = Mapping[Literal["timeout", "error"], Callable[[str], BaseException]]  # a client's own

_DATES = "%Y%m%dT%H%M", "%Y-%m-%dT%H:%M", "%d %b %Y %H:%M"
_SKEW = 300  # seconds, which most hosts allow

current_trip: ContextVar["Trip | None"] = ContextVar("trip", default=None)


@dataclass(eq=False)
class Route:
    """Where the requests of a run, or of one real call, go."""

    ask: Ask | None
    faults_for: Callable[[Sent], list[Fault]]
    report: Callable[[SandboxError], object]  # keeps an error that an SDK may wrap
    in_tool: Callable[[], bool] = bool
    errors: dict[str, SandboxError] = field(default_factory=dict)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except SandboxError as error:
            if (first := self.errors.setdefault(str(error), error)) is not error:
                raise first from None  # an SDK's retries are one miss
            self.report(error)
            raise


def route_here() -> Route | None:
    """None for a request that goes by, or is already on its way through another client."""
    scope = hooks.current.get()
    if current_trip.get() or (scope and scope.is_worlds):
        return None
    if scope and (watch := scope.watch) and watch.route and not watch.is_over:
        return None if effects.is_quiet() else watch.route
    runs = [run for run in hooks.runs.get() if run.is_open]
    own = [run.route for run in runs if run.route]
    routes: list[Route] = own[-1:] if runs else [*hooks.routes]
    if not routes or any(route.in_tool() for route in routes):
        return None
    if routes[1:]:
        error = SandboxError(
            f"A request came from a thread that none of the {len(routes)} open runs started, so "
            "there is no telling whose it is. Start that thread inside its run, or run each job "
            "in the caller's contextvars.copy_context(); or run the sandboxes in processes."
        )
        for route in routes:
            with suppress(Halt):
                route.report(error)
        raise error
    return routes[0]


class Trip:
    """A client has `ask` decide inside `under_way`, and then acts out what the faults do."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.answer: Received | None = None
        self.is_asked = False
        self._keep: Keep | None = None
        self._sent: Sent | None = None
        self._delay = 0.0
        self._wire: OnWire | None = None

    @property
    def is_cut(self) -> bool:
        """Whether the connection breaks where `answer` ends."""
        return self._wire is not None and self._wire.kind == "cut"

    def ask(self, sent: Sent) -> Received | None:
        """The answer, or `None` if the request is to be sent."""
        if self.is_asked:
            return self.answer
        self.is_asked, self._sent = True, sent
        faults = self.route.faults_for(sent)
        self._delay = sum(fault._seconds for fault in faults)
        wires = [f._request for f in faults if f._request and f._request.kind != "delay"]
        self._wire = min(wires, key=lambda wire: wire.after, default=None)
        if self._wire and not self._wire.after:
            self.answer = _refusal(self._wire, sent)
        elif self.route.ask and (found := self.route.ask(sent)):
            self.answer, self._keep = (
                (found, None) if isinstance(found, Received) else (None, found)
            )
        return self.answer

    def keep(self, outcome: Received | BaseException) -> None:
        keep, self._keep = self._keep, None
        self.answer = outcome if isinstance(outcome, Received) else None
        if self._sent and self.answer and 400 <= self.answer.status <= 403 and _clock.current():
            _check_the_clock(self._sent, self.answer)
        if keep:
            keep(outcome)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        token, scope = current_trip.set(self), hooks.current.get()
        try:
            with self.route.reporting():
                try:
                    yield
                except (Exception, asyncio.CancelledError) as error:
                    if not isinstance(error, SandboxError):
                        self.keep(error)
                    raise
        finally:
            hooks.current.set(scope)  # a login is sent with no watch
            current_trip.reset(token)

    async def exchange(self, sent: Sent, send: Callable[[], Awaitable[Received]]) -> None:
        with self.under_way():
            try:
                if not self.ask(sent):
                    self.keep(await send())
            except Unanswered as miss:
                await asyncio.sleep(miss.seconds)  # the caller's own timeout should end this
                raise

    def wait(self, patience: object) -> float:
        """How long the reply takes, for a client that gives up after `patience` seconds."""
        if isinstance(patience, int | float) and self._delay > patience:
            self._delay, self._wire = patience, OnWire("timeout")
        return self._delay

    def seen(self, breaks: Breaks) -> Received:
        """The reply as the faults leave it."""
        assert self.answer
        assert self._sent
        if (wire := self._wire) is None:
            return self.answer
        if wire.kind in ("timeout", "error"):
            error = wire.exc or breaks[wire.kind](f"The connection met an injected {wire.kind}.")
            raise error if isinstance(error, BaseException) else error()
        if wire.kind == "status":
            self.answer = _refusal(wire, self._sent)
        elif len((whole := received_from(response_from(self.answer))).body) > wire.bytes:
            self.answer = whole._replace(body=whole.body[: wire.bytes])
        else:
            self._wire = None
        return self.answer


def _check_the_clock(sent: Sent, refusal: Received) -> None:
    """A signer that the clock does not know has seen the pinned time."""
    shown, now = f"{sent.url} {sent.headers}", time.time()
    dates = f"{now:.0f}", *(time.strftime(form, time.gmtime(now)) for form in _DATES)
    is_signed = re.search("(?i)signature|hmac", shown) and any(date in shown for date in dates)
    if is_signed and abs((http2time(joined(refusal.headers).get("date", "")) or now) - now) > _SKEW:
        raise SandboxError(
            f"A request was refused with {refusal.status}, and it was signed at the time that "
            "now= pins. Sign it in the client's auth=, which sees the real time, or drop now=."
        )


def _refusal(wire: OnWire, sent: Sent) -> Received:
    """In the shapes that the providers' SDKs look for."""
    status = wire.code or 503
    reason, headers = responses.get(status, "Error"), []
    if "x-amz-date" in joined(sent.headers):
        name = "Throttling" if status == 429 else reason.replace(" ", "")
        error = f"<Error><Code>{name}</Code><Message>{reason}</Message></Error>"
        body = f"<ErrorResponse>{error}</ErrorResponse>".encode()
        headers += [("Content-Type", "text/xml"), ("x-amzn-ErrorType", name)]
    else:
        kind = "rate_limit" if status == 429 else "api" if status >= 500 else "invalid_request"
        details = {"type": f"{kind}_error", "message": reason, "code": status}
        body = msgspec.json.encode({"type": "error", "error": details})
        headers += [("Content-Type", "application/json")]
    if wire.retry_after is not None:
        headers += [("Retry-After", str(math.ceil(wire.retry_after)))]
        headers += [("Retry-After-Ms", str(math.ceil(wire.retry_after * 1000)))]
    return Received(status, reason, [*headers, ("Content-Length", str(len(body)))], body)
