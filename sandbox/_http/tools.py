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
from itertools import chain
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from sandbox._calls import Reach
from sandbox._cassette.format import Line
from sandbox._errors import CassetteError, CassetteMiss, SandboxError, WorldDiverged, run_with
from sandbox._http import state, wire
from sandbox._http.file import Exchange, Request
from sandbox._http.matching import Question, nearest
from sandbox._http.scribe import Scribe
from sandbox._http.state import History
from sandbox._http.traffic import Traffic
from sandbox._http.trip import Keep
from sandbox._http.wire import Received, Sent
from sandbox._watch import hooks, sockets
from sandbox._watch.effects import Watch
from sandbox._watch.ids import Pinned

__tracebackhide__ = True

_KEY = r"idempoten[\w-]*|paypal-request-id|Client(?:Request)?Token"
_KEY_HEADER = re.compile(rf".*(?:{_KEY})", re.I)
_KEY_FIELD = re.compile(rf'((?:{_KEY})(?:=|"\s*:\s*"))([^"&\s]+)', re.I)
_UNGUESSABLE = re.compile(r"(?=.*\D).{12}")
_ORIGIN = re.compile(r"\w+://[^/?#]*")


class Hosts:
    """What a run's tools have sent to each host, and the recordings that can answer for it."""

    def __init__(self, scribe: Scribe, lines: Iterable[Line], traffic: Traffic) -> None:
        self.scribe, self.lock = scribe, threading.Lock()
        self.behind: set[str] = set()  # they lack a write, as it was served
        self.histories: dict[str, History] = defaultdict(History)  # by host and port
        self.moved: dict[str, str] = {}  # by today's address, the one that was recorded
        self._traffic, self._salt = traffic, os.urandom(16)
        self._keys: set[str] = set()
        self._recorded: dict[tuple[str, bytes], list[Exchange]] = defaultdict(list)
        held = [bytes(line.requests) for line in lines if line.requests]
        scribe.redactor.recorded.append(lambda: held)  # a caller's digest keeps its salt
        for each in chain(*map(_exchanges, held)):
            self._recorded[each.state, each.request.key()].append(each)

    def restart(self) -> None:
        for held in self.behind, self.histories, self._keys:
            held.clear()

    def question(self, sent: Sent) -> Question:
        """A key differs from run to run. What counts is that there is one, and if it is new."""

        def kind(key: str) -> str:
            is_new = key not in self._keys
            self._keys |= {key, self._fresh(key)}  # a client may send one request object again
            return "new" if is_new else "again"

        def unkeyed(text: str) -> str:
            return _KEY_FIELD.sub(lambda field: field[1] + kind(field[2]), text)

        keys = {
            name.lower(): kind(key) for name, key in sent.headers if _KEY_HEADER.fullmatch(name)
        }
        url = _ORIGIN.sub(lambda origin: self.moved.get(origin[0], origin[0]), unkeyed(sent.url), 1)
        body = unkeyed(sent.body.decode("latin-1")).encode("latin-1")
        request = wire.request_from(sent._replace(url=url, body=body))
        return self.scribe.question(replace(request, headers=request.headers | keys))

    def place(self, question: Question, host: str, call: str) -> Exchange:
        """With who asks, and what the host has been told before.

        A digest would give a short credential away, so the `call` that shows one stands for it.
        """
        label, digest = self.scribe.scrubber.label, self.scribe.redactor.digest
        caller = {
            name: label(value) or (digest(name, value) if _UNGUESSABLE.match(value) else call)
            for name, value in question.login.items()
        }
        told = "" if host in self._traffic.untracked else self.history(question).in_order
        return Exchange(question.request, state=told, caller=caller)

    def history(self, question: Question) -> History:
        return self.histories[urlsplit(question.request.url).netloc]

    def recorded(self, asked: Exchange) -> Exchange | None:
        found = self._recorded.get((asked.state, asked.request.key()), ()) if asked.state else ()
        return next((each for each in found if each.caller == asked.caller), None)

    def logged_in(self, asked: Exchange, outcome: Received | BaseException) -> None:
        """Each login gives a caller another token, and all of them get one placeholder."""
        request, headers = asked.request, dict(asked.request.headers)
        left_over = headers.pop("cookie", "") if request.body() else ""  # by the last login
        shown = [who for name, who in asked.caller.items() if f"{name}=" not in left_over]
        if isinstance(outcome, Received):
            asker = _digest(shown, replace(request, headers=headers).key())
            self.scribe.scrubber.response(wire.response_from(outcome), request, asker.encode())

    def freshen(self, sent: Sent) -> None:
        """A pinned key would repeat from run to run, and the host would take it for a retry."""
        scope, traffic = hooks.current.get(), self._traffic
        draws = [*traffic.draws, scope.ids] if scope and scope.ids else traffic.draws
        for name, key in sent.headers:
            if _KEY_HEADER.fullmatch(name) and (
                any(one.has_drawn(key.encode()) for one in draws)
                or any(piece in key.lower() for piece in traffic.drawn_in_world())
            ):
                sent.set_header(name, self._fresh(key))

    def _fresh(self, key: str) -> str:
        return str(uuid.UUID(_digest(self._salt, key), version=4))


class Requests:
    """Those of one real call. `own` holds the exchanges of its recording, if it has one."""

    def __init__(self, hosts: Hosts, tool: str, own: Raw, watch: Watch) -> None:
        self.served: set[str] = set()  # the hosts that were not sent its writes
        self.sent: set[str] = set()  # and those that were
        self._hosts, self._tool, self._watch = hosts, tool, watch
        self._is_repeat, self._unused = bool(own), _exchanges(own)
        self._asked: set[Reach] = set()
        self._made: list[Exchange | None] = []  # as they were asked; None until it is answered

    def ask(self, sent: Sent) -> Received | Keep | None:
        hosts, url, call = self._hosts, urlsplit(sent.url), self._watch.call
        if self._watch.serves((url.hostname or "", url.port or (80, 443)[url.scheme == "https"])):
            return None
        host, scope = sockets.host_name(url.hostname or ""), hooks.current.get()
        whose = _digest(self._tool, call.key, bytes(call.real.seen.bound))
        with hosts.lock:
            question = hosts.question(sent)
            logs_in, role = state.is_login(question.original), question.role
            asked = hosts.place(question, host, whose)
            if scope and (logs_in or not role):  # it changes nothing
                hooks.current.set(replace(scope, watch=None))
            if logs_in:
                return partial(hosts.logged_in, asked)
            if found := self._recording(question, asked, host):
                asked = replace(found, state=asked.state)
            else:
                self._let_out(question, sent, scope.ids if scope else None)
            if role == "write":
                hosts.history(question).add(asked.request)
                (self.served if found else self.sent).add(host)
                hosts.behind |= self.served
            self._asked.add(Reach("http", host))
            self._made.append(found and asked)
            if not found:
                return partial(self._keep, len(self._made) - 1, asked, time.monotonic())
        return hosts.scribe.answer(found)

    def finish(self) -> Raw | None:
        """The exchanges to store, unless the call also went outside in a way that they lack."""
        if skipped := [each for each in self._unused if state.role(each.request) == "write"]:
            raise self._differs(f"no longer sends {skipped[0].request}.")
        reached = self._watch.reached
        reached += {Reach("http", host) for host in self.served} - {*reached}
        is_whole = {*reached} <= self._asked and all(self._made)
        return Raw(msgspec.json.encode(self._made)) if self._made and is_whole else None

    def _recording(self, question: Question, asked: Exchange, host: str) -> Exchange | None:
        request, role, is_behind = question.request, question.role, host in self._hosts.behind
        unused = sorted(self._unused, key=lambda each: each.request.url != request.url)
        if own := next((each for each in unused if self._is_same(each.request, question)), None):
            self._unused.remove(own)
            now, then = (_ORIGIN.findall(each.url)[0] for each in (request, own.request))
            self._hosts.moved.setdefault(now, then)
            return own
        if self._is_repeat and role != "read":
            recorded = [_anywhere(each.request) for each in unused]
            details = nearest(recorded, _anywhere(request)) if unused else []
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

    def _let_out(self, question: Question, sent: Sent, ids: Pinned | None) -> None:
        if ids and question.role == "write" and ids.has_drawn(sent.url.encode() + sent.body):
            raise SandboxError(
                f"{self._tool} was stopped since {question.request} holds an id that it has just "
                "generated. Ids are pinned, so the host would get that one from every recording.\n"
                "  Fix: make a fake of that host the sandbox's ServiceWorld; or, if the id is only "
                "an idempotency key, pass Sandbox(pin_random=False)."
            )
        self._hosts.scribe.let_out(question.request, sent)
        self._hosts.freshen(sent)

    def _keep(self, at: int, asked: Exchange, began: float, met: Received | BaseException) -> None:
        with self._hosts.lock:
            exchange = self._hosts.scribe.exchange(asked.request, began, met)
            self._made[at] = replace(exchange, state=asked.state, caller=asked.caller)

    def _differs(self, how: str) -> SandboxError:
        return WorldDiverged(
            f"{self._tool} was stopped as it was being run again, since it {how}\n  Fix: have it "
            "send the same each time (now= stops the clock), or if it has changed, record afresh "
            f"with {run_with('record')}."
        )


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _anywhere(request: Request) -> Request:
    return replace(request, url=_ORIGIN.sub("", request.url, 1))


def _exchanges(raw: Raw | bytes) -> list[Exchange]:
    try:
        return msgspec.json.decode(raw or b"[]", type=list[Exchange])
    except msgspec.DecodeError as error:
        raise CassetteError(f'A line\'s "requests" are damaged: {error}. Record again.') from None
