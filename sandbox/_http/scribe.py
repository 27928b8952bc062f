"""Turning what a client sends and gets into an exchange with no secret in it, and back."""

import hashlib
import math
import time
from asyncio import CancelledError
from collections import Counter
from collections.abc import Iterable

import msgspec

from sandbox._cassette.format import MAX_LINE_BYTES
from sandbox._codec import Coder
from sandbox._errors import CassetteMiss, SandboxError, UnstorableValue
from sandbox._http import wire
from sandbox._http.file import Exchange, Request, Response
from sandbox._http.matching import AFRESH, Question, Unanswered
from sandbox._http.secrets import Scrubber
from sandbox._http.state import role
from sandbox._http.wire import Received, Sent
from sandbox._redaction import Redactor, find_placeholder

__tracebackhide__ = True

_json = msgspec.json.encode


class Scribe:
    def __init__(self, redactor: Redactor, coder: Coder, ignore_headers: Iterable[str]) -> None:
        self.redactor, self._coder = redactor, coder
        self.scrubber = Scrubber(redactor, ignore_headers)
        self._originals: dict[bytes, bytes] = {}  # a digest of each request before redaction
        self._responses: Counter[bytes] = Counter()  # so that two logins get two placeholders

    def question(self, original: Request, branch: str = "") -> Question:
        anonymous, login = self.scrubber.take_login(original)
        request = self.scrubber.request(anonymous)
        if self._originals.setdefault(_digest(request), _digest(anonymous)) != _digest(anonymous):
            raise SandboxError(
                f"Two requests to {request.url} differ only in a redacted value, so one could get "
                'the other\'s answer. Keep the values distinct with redact=[Pseudonym("field")], '
                "or give each its own Secret(name, value)."
            )
        return Question(original, anonymous, request, login, branch, role(original))

    def let_out(self, request: Request, sent: Sent) -> None:
        """Refuse what is unfit to be sent. Only a model may be shown a placeholder."""
        body = "" if request.asks_model() else sent.body.decode("latin-1")
        if placeholder := find_placeholder(_json([sent.url, sent.headers, body])):
            raise CassetteMiss(
                f"{request} is new, and would be sent {placeholder} in place "
                f'of a secret that was replayed. Fix: record this run afresh, with mode="record".'
            )
        self.redactor.refuse_guessable(_json(request))

    def exchange(
        self, request: Request, began: float, outcome: Received | BaseException
    ) -> Exchange:
        if isinstance(outcome, Received):
            exchange = Exchange(request, self.redacted(wire.response_from(outcome), request))
        elif isinstance(outcome, CancelledError):
            exchange = Exchange(request, cancelled=math.ceil(time.monotonic() - began) or 1)
        else:
            exchange = Exchange(request, error=self.redactor.tree(self._coder.encode(outcome)))
        if len(line := _json(exchange)) >= MAX_LINE_BYTES:
            raise UnstorableValue(
                f"{request} takes {len(line):,} bytes with its response, "
                f"and a line may hold {MAX_LINE_BYTES:,}. Make it before the sandbox opens."
            )
        self.redactor.refuse_guessable(line)
        return exchange

    def redacted(self, response: Response, request: Request) -> Response:
        self._responses[key := _digest(request)] += 1
        return self.scrubber.response(response, request, b"%b %d" % (key, self._responses[key]))

    def answer(self, exchange: Exchange) -> Received:
        """Give or raise what the client met while recording."""
        if exchange.response:
            restored = self.redactor.unalias(_json(exchange.response))
            return wire.received_from(msgspec.json.decode(restored, type=Response))
        if exchange.error:
            raise self._coder.decode(exchange.error)
        miss = Unanswered(
            f"{exchange.request} was cancelled while recording, so "
            f"it has no answer, and this run still waits for one. Fix: {AFRESH}."
        )
        miss.seconds = 2 * exchange.cancelled
        raise miss


def _digest(request: Request) -> bytes:
    return hashlib.sha256(request.key()).digest()
