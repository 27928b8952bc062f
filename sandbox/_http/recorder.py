"""One run's requests: serving them from the file, and saving the new ones."""

import hashlib
import math
import threading
import time
import warnings
from asyncio import CancelledError
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from http.cookiejar import http2time  # type: ignore[attr-defined]
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sandbox import _files
from sandbox._cassette.format import MAX_LINE_BYTES
from sandbox._codec import Coder
from sandbox._errors import CassetteMiss, SandboxError, SandboxWarning, UnstorableValue
from sandbox._http import file, wire
from sandbox._http.file import Exchange, Request, Response
from sandbox._http.matching import AFRESH, Matcher, Question, Unanswered
from sandbox._http.secrets import Scrubber
from sandbox._http.state import History, role
from sandbox._http.wire import Received, Sent
from sandbox._redaction import Redactor, find_placeholder, placeholders

__tracebackhide__ = True

Branch = tuple[str, Callable[[], bool]]  # its name, and whether the run has forked into it yet

_CLOCK_SKEW = 300  # the seconds that a signature may be off by
_in_use = threading.Lock()
_json = msgspec.json.encode


@dataclass(slots=True, eq=False)
class _Entry:
    question: Question
    exchange: Exchange | None = None  # until it is answered
    learned: int | None = None  # how many secrets were known when it was redacted, if it is new
    raced: bool = False  # with another write to its host
    thread: threading.Thread = field(default_factory=threading.current_thread)


class HttpRecorder:
    """`exempt()` lets a request go by, and `report(error)` keeps an error that an SDK may wrap."""

    def __init__(
        self,
        cassette: Path,
        mode: str,
        redactor: Redactor,
        coder: Coder,
        exempt: Callable[[], bool],
        report: Callable[[SandboxError], object],
        *,
        test: str | None = None,
        trial: int = 0,
        ignore_headers: Iterable[str] = (),
        branch: Branch | None = None,
    ) -> None:
        self.exempt = exempt
        self.tally: Counter[str] = Counter()  # of requests: "live", "replayed" and "missed"
        self.used: set[str] = set()  # the names of the exchanges that a prune must keep
        self._path = file.path_beside(cassette)
        self._mode = "extend" if mode == "refresh" else mode
        self._test, self._trial = test or "", trial
        self._redactor, self._coder, self._report = redactor, coder, report
        self._scrubber = Scrubber(redactor, ignore_headers)
        self._branch = branch
        self._undo = ExitStack()
        self._lock = threading.Lock()
        self._entries: list[_Entry] = []
        self._originals: dict[bytes, bytes] = {}  # a digest of each request before redaction
        self._reported: dict[str, SandboxError] = {}
        self._responses: Counter[bytes] = Counter()  # so that two logins get two placeholders
        self._writing: dict[str, list[_Entry]] = defaultdict(list)  # under way, by host
        self._racers: set[threading.Thread] = set()  # their order is chance, overlap or not
        self._behind: set[str] = set()  # hosts that lack a write, as it was replayed
        self._outages: dict[bytes, Exchange] = {}  # by conversation

    @property
    def outage(self) -> str | None:
        """How a model's provider failed this run, where no retry or fallback got past it."""
        for exchange in self._outages.values():
            status = exchange.response and exchange.response.status
            what = f"was answered with {status}" if status else "got no answer"
            what += ", and then an error" if status and status < 300 else ""
            return f"{exchange.request} {what}"
        return None

    def start(self) -> None:
        from sandbox._http.clients import intercepted  # vcrpy imports every HTTP library it finds

        held = file.read(self._path)  # even to record, so that a damaged file is not overwritten
        if self._mode != "replay":
            _files.check_writable(self._path, file.HTTP)
        lasting = [old for old in held if not (old.loose and self._mode == "record")]
        self._redactor.recorded.append(lambda: map(_json, lasting))
        self._matcher = Matcher(
            self._servable(held), self._test, self._trial, self._redactor, self._scrubber
        )
        with ExitStack() as stack:
            if not _in_use.acquire(blocking=False):
                raise SandboxError(
                    "Another sandbox with http=True is open, and HTTP is patched for the whole "
                    "process, so their requests would mix. Run them one after the other, or in "
                    "processes (pytest -n, or a ProcessPoolExecutor)."
                )
            stack.callback(_in_use.release)
            stack.enter_context(intercepted(self, offline=self._mode == "replay"))
            self._undo = stack.pop_all()

    def stop(self, *, clean: bool, test: str | None = None, keep_outage: bool = True) -> None:
        """`test` owns the recording, in a file that has turned out to be shared."""
        self._undo.close()
        if not self.tally["live"] or (self._mode == "record" and not clean):
            return
        test = test or self._test
        with self._lock:
            made = file.by_name(replace(exchange, test=test) for exchange in self._finished())
        for answers in made.values():
            passing = not clean or (not keep_outage and _conversation(answers[0]) in self._outages)
            while passing and answers and answers[-1].failed():
                answers.pop()
        exchanges = [exchange for answers in made.values() for exchange in answers]
        self._redactor.refuse_guessable(_json([exchange.caller for exchange in exchanges]))
        self.used |= made.keys()
        if self._mode == "extend":
            file.extend(self._path, exchanges)
        elif exchanges:
            file.replace(self._path, exchanges, test)

    def ask(self, sent: Sent) -> Received | Callable[[Received | BaseException], None]:
        """The recorded response; or, if the request is to be sent, what takes its outcome."""
        with self._lock:
            question = self._question(sent)
            answers, asked = self._matcher.find(question)
            if asked < len(answers):
                return self._serve(_Entry(question), answers[asked])
            if self._mode != "replay":
                return self._let_out(_Entry(question), sent)
            if answers and all(other.answer() == answers[0].answer() for other in answers):
                return self._serve(_Entry(question), answers[0])
            raise CassetteMiss(self._matcher.explain(self._path, question, len(answers)))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except SandboxError as error:
            first = self._reported.setdefault(str(error), error)
            if first is not error:  # an SDK's retries are one miss
                raise first from None
            self.tally["missed"] += isinstance(error, CassetteMiss)
            self._report(error)
            raise

    def _servable(self, held: list[Exchange]) -> list[Exchange]:
        if self._mode == "record":
            return []
        recordings = file.by_name(held).values()
        for answers in recordings if self._mode == "extend" else ():
            while answers and file.ends_in_outage(answers):
                answers.pop()
        return [exchange for answers in recordings for exchange in answers]

    def _question(self, sent: Sent) -> Question:
        original = wire.request_from(sent)
        anonymous, login = self._scrubber.take_login(original)
        request = self._scrubber.request(anonymous)
        digest = hashlib.sha256(anonymous.key()).digest()
        if self._originals.setdefault(hashlib.sha256(request.key()).digest(), digest) != digest:
            raise SandboxError(
                f"Two requests to {request.url} differ only in a redacted value, so one could get "
                'the other\'s answer. Keep the values distinct with redact=[Pseudonym("field")], '
                "or give each its own Secret(name, value)."
            )
        branch = self._branch[0] if self._branch and self._branch[1]() else ""
        return Question(original, anonymous, request, login, branch, role(original))

    def _serve(self, entry: _Entry, exchange: Exchange) -> Received:
        self.tally["replayed"] += 1
        exchange = self._matcher.as_stored(exchange)
        self.used.add(exchange.name())
        self._entries.append(entry)
        self._settle(entry, exchange)
        self._matcher.note(entry.question, exchange.request, raced=exchange.raced)
        if entry.question.role == "write":
            self._behind.add(entry.question.host)
        if exchange.response:
            restored = self._redactor.unalias(_json(exchange.response))
            return wire.received_from(msgspec.json.decode(restored, type=Response))
        if exchange.error:
            raise self._coder.decode(exchange.error)
        miss = Unanswered(
            f"{exchange.request} was cancelled while recording, so "
            f"it has no answer, and this run still waits for one. Fix: {AFRESH}."
        )
        miss.seconds = 2 * exchange.cancelled
        raise miss

    def _let_out(self, entry: _Entry, sent: Sent) -> Callable[[Received | BaseException], None]:
        question, request = entry.question, entry.question.request
        # A model may be shown a placeholder, but no server would accept one.
        body = "" if request.asks_model() else sent.body.decode("latin-1")
        if placeholder := find_placeholder(_json([sent.url, sent.headers, body])):
            raise CassetteMiss(
                f"{request} is new, and would be sent {placeholder} in place "
                f'of a secret that was replayed. Fix: record this run afresh, with mode="record".'
            )
        if question.role and question.host in self._behind:
            raise CassetteMiss(
                f"{request} is new, and its host was never sent the writes "
                f"that this run has replayed, so its answer could be stale. Fix: {AFRESH}."
            )
        self._redactor.refuse_guessable(_json([request, self._matcher.caller(question)]))
        self.tally["live"] += 1
        self._entries.append(entry)
        self._matcher.note(question, request)
        if question.role == "write":
            (writing := self._writing[question.host]).append(entry)
            for other in writing[:-1]:
                entry.raced = other.raced = True
                if other.thread is not entry.thread:
                    self._racers |= {other.thread, entry.thread}
        return partial(self._keep, entry, sent, time.monotonic())

    def _keep(
        self, entry: _Entry, sent: Sent, began: float, outcome: Received | BaseException
    ) -> None:
        with self._lock:
            question, request = entry.question, entry.question.request
            if question.role == "write":
                self._writing[question.host].remove(entry)
            entry.learned = self._redactor.learned
            if isinstance(outcome, Received):
                _refuse_stale_signature(sent, outcome)
                exchange = Exchange(request, self._redacted(wire.response_from(outcome), entry))
            elif isinstance(outcome, CancelledError):
                exchange = Exchange(request, cancelled=math.ceil(time.monotonic() - began) or 1)
            else:
                exchange = Exchange(request, error=self._redactor.tree(self._coder.encode(outcome)))
            if len(line := _json(exchange)) >= MAX_LINE_BYTES:
                raise UnstorableValue(
                    f"{request} takes {len(line):,} bytes with its response, "
                    f"and a line may hold {MAX_LINE_BYTES:,}. Make it before the sandbox opens."
                )
            self._redactor.refuse_guessable(line)
            self._settle(entry, exchange)

    def _redacted(self, response: Response, entry: _Entry) -> Response:
        request = entry.question.request
        self._responses[key := hashlib.sha256(request.key()).digest()] += 1
        return self._scrubber.response(response, request, b"%b %d" % (key, self._responses[key]))

    def _settle(self, entry: _Entry, exchange: Exchange) -> None:
        entry.exchange = exchange
        if exchange.request.asks_model() and not exchange.cancelled:
            if exchange.failed():
                self._outages[_conversation(exchange)] = exchange
            elif self._outages:
                self._outages.pop(_conversation(exchange), None)

    def _finished(self) -> Iterator[Exchange]:
        """The run's exchanges, with what only its end can tell: callers, races and late secrets."""
        histories: dict[str, History] = defaultdict(History)
        unordered: set[str] = set()
        starts: dict[str, str] = {}  # by host, the state in which the race under way began
        for entry in self._entries:
            question, exchange, host = entry.question, entry.exchange, entry.question.host
            history = histories[host]
            state = history.in_any_order if host in unordered else history.in_order
            state = state if question.role else ""
            raced = question.role == "write" and (entry.raced or entry.thread in self._racers)
            if exchange and entry.learned is not None:
                exchange = replace(
                    self._redacted_again(entry, exchange),
                    trial=self._trial,
                    branch=question.branch,
                    caller=self._matcher.caller(question),
                    state=starts.setdefault(host, state) if raced else state,
                    raced=raced,
                )
            if raced:
                unordered.add(host)
            elif question.role == "write":
                starts.pop(host, None)
            if question.role == "write":
                history.add(exchange.request if exchange else question.request)
            if exchange:
                yield exchange

    def _redacted_again(self, entry: _Entry, exchange: Exchange) -> Exchange:
        """Take the secrets that were learned later out of an earlier exchange."""
        if entry.learned == self._redactor.learned:
            return exchange
        request = self._scrubber.request(exchange.request)
        if request != exchange.request:
            matched = self._redactor.with_digests(_json(request), _json(exchange.request))
            request = msgspec.json.decode(matched, type=Request)
        if placeholders.needs_its_value(request.key(), exchange.request.key()):
            warnings.warn(
                f"A request to {request.url} held a value that only later proved secret. "
                "It is redacted, so replay will miss it. Name it with Secret(name, value).",
                SandboxWarning,
                stacklevel=2,
            )
        response = exchange.response and self._redacted(exchange.response, entry)
        error = self._redactor.tree(exchange.error)
        return replace(exchange, request=request, response=response, error=error)


def _conversation(exchange: Exchange) -> bytes:
    """The same for a retry, and for a fallback to another model."""
    return _json(exchange.request.turns()) if exchange.request.turns() else exchange.request.body()


def _refuse_stale_signature(sent: Sent, received: Received) -> None:
    signed = wire.joined(sent.headers).keys() & {"x-amz-date", "x-ms-date", "x-goog-date"}
    server_time = http2time(wire.joined(received.headers).get("date", ""))
    skewed = server_time and abs(server_time - time.time()) > _CLOCK_SKEW
    if signed and skewed and received.status in (400, 401, 403):
        raise SandboxError(
            f"A signed request was refused with {received.status}, and it was signed at the time "
            "that now= pins, which is not the server's. Leave now= out while recording it."
        )
