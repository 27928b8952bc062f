"""`record_http=`: a write's own requests, which are served when its code is run again."""

import hashlib
import os
import re
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from sandbox._calls import Reach
from sandbox._cassette.format import Line
from sandbox._errors import CassetteError, CassetteMiss, SandboxError, WorldDiverged, run_with
from sandbox._http import wire
from sandbox._http.file import Exchange, Request
from sandbox._http.matching import Question, nearest
from sandbox._http.scribe import Scribe
from sandbox._http.state import History
from sandbox._http.trip import Keep
from sandbox._http.wire import Received, Sent
from sandbox._watch import hooks, sockets
from sandbox._watch.effects import Watch
from sandbox._watch.ids import Pinned

__tracebackhide__ = True

_KEY = re.compile(
    r".*idempotency[-_]?(?:key|token)|paypal-request-id|Client(?:Request)?Token", re.I
)
_LOGIN = re.compile(r"/(?:log[-_]?in|sign[-_]?in|auth|authenticate|token|access_tokens?)/?$", re.I)
_UNGUESSABLE = re.compile(r"(?=.*\D).{12}")
_ORIGIN = re.compile(r"\w+://[^/?#]*")


class Hosts:
    """What a run's tools have sent to each host, and the recordings that can answer for it."""

    def __init__(
        self, scribe: Scribe, lines: Iterable[Line], untracked: set[str], draws: list[Pinned]
    ) -> None:
        self.scribe, self.lock = scribe, threading.Lock()
        self.behind: set[str] = set()  # they lack a write, as it was served
        self._untracked, self._draws, self._salt = untracked, draws, os.urandom(16)
        self._histories: dict[str, History] = defaultdict(History)
        self._keys: set[str] = set()
        self._recorded: dict[tuple[str, bytes], list[Exchange]] = defaultdict(list)
        for exchange in (
            each for line in lines for each in _exchanges(line.requests) if each.state
        ):
            self._recorded[exchange.state, exchange.request.key()].append(exchange)

    def restart(self) -> None:
        for held in self.behind, self._histories, self._keys:
            held.clear()

    def question(self, sent: Sent, host: str) -> Question:
        """A key differs from run to run. What counts is that there is one, and if it is new."""

        def kind(key: object) -> str:
            is_new = str(key) not in self._keys
            self._keys.add(str(key))
            return "new" if is_new else "again"

        request = wire.request_from(sent)
        keys = {name.lower(): kind(text) for name, text in sent.headers if _KEY.fullmatch(name)}
        if isinstance(body := request.json, dict):
            body = {k: kind(item) if _KEY.fullmatch(k) else item for k, item in body.items()}
        url = (
            _ORIGIN.sub("http://localhost", request.url, 1) if host == "localhost" else request.url
        )
        request = replace(request, url=url, headers=request.headers | keys, json=body)
        return self.scribe.question(request)

    def place(self, question: Question, host: str) -> Exchange:
        """With who asks, and what the host has been told before."""
        state = "" if host in self._untracked else self._histories[host].in_order
        label, digest = self.scribe.scrubber.label, self.scribe.redactor.digest
        caller = {
            name: label(value) or (digest(name, value) if _UNGUESSABLE.match(value) else "")
            for name, value in question.login.items()
        }
        return Exchange(question.request, state=state, caller=caller)

    def recorded(self, asked: Exchange) -> Exchange | None:
        found = self._recorded.get((asked.state, asked.request.key()), ())
        return next((each for each in found if each.caller == asked.caller), None)

    def note_write(self, host: str, request: Request) -> None:
        self._histories[host].add(request)

    def freshen(self, sent: Sent) -> None:
        """A pinned key would repeat from run to run, and the host would take it for a retry."""
        scope = hooks.current.get()
        draws = [*self._draws, scope.ids] if scope and scope.ids else self._draws
        for name, text in sent.headers:
            if _KEY.fullmatch(name) and any(one.has_drawn(text.encode()) for one in draws):
                drawn = hashlib.sha256(self._salt + text.encode()).digest()[:16]
                sent.set_header(name, str(uuid.UUID(bytes=drawn, version=4)))


class Requests:
    """Those of one real call. `own` holds the exchanges of its recording, if it has one."""

    def __init__(self, hosts: Hosts, tool: str, own: Raw, watch: Watch) -> None:
        self.served: set[str] = set()  # the hosts that were not sent its writes
        self.sent: set[str] = set()  # and those that were
        self._hosts, self._tool, self._watch = hosts, tool, watch
        self._is_repeat, self._unused = bool(own), _exchanges(own)
        self._made: list[Exchange] = []

    def ask(self, sent: Sent) -> Received | Keep | None:
        hosts, url = self._hosts, urlsplit(sent.url)
        if self._watch.serves((url.hostname or "", url.port or (80, 443)[url.scheme == "https"])):
            return None
        host = sockets.host_name(url.hostname or "")
        with hosts.lock:
            question = hosts.question(sent, host)
            request, role = question.request, question.role
            is_login = not (role or request.asks_model()) or bool(_LOGIN.search(url.path))
            if (is_login or not role) and (scope := hooks.current.get()):  # it changes nothing
                hooks.current.set(replace(scope, watch=None))
            if is_login:
                return None
            asked = hosts.place(question, host)
            if not (found := self._recording(question, asked, host)):
                hosts.scribe.let_out(request, sent)
                hosts.freshen(sent)
            if role == "write":
                hosts.note_write(host, request)
                (self.served if found else self.sent).add(host)
                hosts.behind |= self.served
            if not found:
                return partial(self._keep, asked, time.monotonic())
            self._made.append(replace(found, state=asked.state))
        return hosts.scribe.answer(found)

    def finish(self) -> Raw | None:
        """The exchanges to store, unless the call also went outside in a way that they lack."""
        if skipped := [each for each in self._unused if each.request.method not in ("GET", "HEAD")]:
            raise self._differs(f"no longer sends {skipped[0].request}.")
        reached = self._watch.reached
        reached += {Reach("http", host) for host in self.served} - {*reached}
        is_whole = {*reached} <= {Reach("http", host) for host in self.served | self.sent}
        return Raw(msgspec.json.encode(self._made)) if self._made and is_whole else None

    def _recording(self, question: Question, asked: Exchange, host: str) -> Exchange | None:
        request, role, is_behind = question.request, question.role, host in self._hosts.behind
        for index, each in enumerate(self._unused):
            if self._is_same(each.request, question):
                return self._unused.pop(index)
        if self._is_repeat and role != "read":
            unused = [_anywhere(each.request) for each in self._unused]
            details = nearest(unused, _anywhere(request)) if unused else []
            raise self._differs("\n  ".join([f"sends {request}, which it did not.", *details]))
        found = self._hosts.recorded(asked) if role == "write" or is_behind else None
        if role and is_behind and not found:
            raise CassetteMiss(
                f"{self._tool} was stopped since {request} is new, and {host} was never sent the "
                "writes that this run has replayed.\n  Fix: make a fake of that host the "
                f"sandbox's ServiceWorld, or record this run afresh with {run_with('record')}."
            )
        return found

    def _is_same(self, recorded: Request, question: Question) -> bool:
        """A client's address may differ from run to run, and so may the spelling of a secret."""
        requests = [*map(_anywhere, (recorded, question.anonymous, question.request))]
        fits = self._hosts.scribe.redactor.fits
        return requests[0].key() == requests[2].key() or fits(*msgspec.to_builtins(requests))

    def _keep(self, asked: Exchange, began: float, outcome: Received | BaseException) -> None:
        with self._hosts.lock:
            exchange = self._hosts.scribe.exchange(asked.request, began, outcome)
            self._made.append(replace(exchange, state=asked.state, caller=asked.caller))

    def _differs(self, how: str) -> SandboxError:
        return WorldDiverged(
            f"{self._tool} was stopped as it was being run again, since it {how}\n  Fix: have it "
            "send the same each time (now= stops the clock), or if it has changed, record afresh "
            f"with {run_with('record')}."
        )


def _anywhere(request: Request) -> Request:
    return replace(request, url=_ORIGIN.sub("", request.url, 1))


def _exchanges(raw: Raw) -> list[Exchange]:
    try:
        return msgspec.json.decode(raw or b"[]", type=list[Exchange])
    except msgspec.DecodeError as error:
        raise CassetteError(f'A line\'s "requests" are damaged: {error}. Record again.') from None
