"""`http=True`: serving a run's own requests from the file, and saving the new ones."""

import threading
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sandbox import _files
from sandbox._errors import CassetteMiss, SandboxWarning
from sandbox._http import file, wire
from sandbox._http.file import Exchange, Request
from sandbox._http.matching import AFRESH, Matcher, Question
from sandbox._http.scribe import Scribe
from sandbox._http.state import History
from sandbox._http.trip import Keep
from sandbox._http.wire import Received, Sent
from sandbox._redaction import placeholders

__tracebackhide__ = True

_json = msgspec.json.encode


@dataclass(slots=True, eq=False)
class _Entry:
    question: Question
    exchange: Exchange | None = None  # until it is answered
    learned: int | None = None  # how many secrets were known when it was redacted, if it is new
    raced: bool = False  # with another write to its host
    thread: threading.Thread = field(default_factory=threading.current_thread)


class HttpRecorder:
    def __init__(
        self,
        cassette: Path,
        mode: str,
        scribe: Scribe,
        test: str | None,
        trial: int,
        branch: Callable[[], str],
    ) -> None:
        self.tally: Counter[str] = Counter()  # of requests: "live" and "replayed"
        self.used: set[str] = set()  # the names of the exchanges that a prune must keep
        self._path = file.path_beside(cassette)
        self._mode = "extend" if mode == "refresh" else mode
        self._test, self._trial, self._branch = test or "", trial, branch
        self._scribe, self._redactor = scribe, scribe.redactor
        held = file.read(self._path)  # even to record, so that a damaged file is not overwritten
        if self._mode != "replay":
            _files.check_writable(self._path, file.HTTP)
        lasting = [old for old in held if not (old.loose and self._mode == "record")]
        self._redactor.recorded.append(lambda: map(_json, lasting))
        self._matcher = Matcher(
            self._servable(held), self._test, trial, self._redactor, scribe.scrubber
        )
        self._lock = threading.Lock()
        self._entries: list[_Entry] = []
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

    def save(self, *, clean: bool, test: str | None, keep_outage: bool) -> None:
        """`test` owns the recording, in a file that has turned out to be shared."""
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

    def ask(self, sent: Sent) -> Received | Keep:
        """The recorded response; or, if the request is to be sent, what takes its outcome."""
        with self._lock:
            question = self._scribe.question(wire.request_from(sent), self._branch())
            answers, asked = self._matcher.find(question)
            if asked < len(answers):
                return self._serve(_Entry(question), answers[asked])
            if self._mode != "replay":
                return self._let_out(_Entry(question), sent)
            if answers and all(other.answer() == answers[0].answer() for other in answers):
                return self._serve(_Entry(question), answers[0])
            raise CassetteMiss(self._matcher.explain(self._path, question, len(answers)))

    def _servable(self, held: list[Exchange]) -> list[Exchange]:
        if self._mode == "record":
            return []
        recordings = file.by_name(held).values()
        for answers in recordings if self._mode == "extend" else ():
            while answers and file.ends_in_outage(answers):
                answers.pop()
        return [exchange for answers in recordings for exchange in answers]

    def _serve(self, entry: _Entry, exchange: Exchange) -> Received:
        self.tally["replayed"] += 1
        exchange = self._matcher.as_stored(exchange)
        self.used.add(exchange.name())
        self._entries.append(entry)
        self._settle(entry, exchange)
        self._matcher.note(entry.question, exchange.request, raced=exchange.raced)
        if entry.question.role == "write":
            self._behind.add(entry.question.host)
        return self._scribe.answer(exchange)

    def _let_out(self, entry: _Entry, sent: Sent) -> Keep:
        question, request = entry.question, entry.question.request
        self._scribe.let_out(request, sent)
        if question.role and question.host in self._behind:
            raise CassetteMiss(
                f"{request} is new, and its host was never sent the writes "
                f"that this run has replayed, so its answer could be stale. Fix: {AFRESH}."
            )
        self._redactor.refuse_guessable(_json(self._matcher.caller(question)))
        self.tally["live"] += 1
        self._entries.append(entry)
        self._matcher.note(question, request)
        if question.role == "write":
            (writing := self._writing[question.host]).append(entry)
            for other in writing[:-1]:
                entry.raced = other.raced = True
                if other.thread is not entry.thread:
                    self._racers |= {other.thread, entry.thread}
        return partial(self._keep, entry, time.monotonic())

    def _keep(self, entry: _Entry, began: float, outcome: Received | BaseException) -> None:
        with self._lock:
            if entry.question.role == "write":
                self._writing[entry.question.host].remove(entry)
            entry.learned = self._redactor.learned
            self._settle(entry, self._scribe.exchange(entry.question.request, began, outcome))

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
        request = self._scribe.scrubber.request(exchange.request)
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
        response = exchange.response and self._scribe.redacted(
            exchange.response, entry.question.request
        )
        error = self._redactor.tree(exchange.error)
        return replace(exchange, request=request, response=response, error=error)


def _conversation(exchange: Exchange) -> bytes:
    """The same for a retry, and for a fallback to another model."""
    return _json(exchange.request.turns()) if exchange.request.turns() else exchange.request.body()
