"""Finding a request's recording by what it asks, who asks, and what its host was told before."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from sandbox._cassette import format1
from sandbox._cassette.diff import differences, shared_start
from sandbox._errors import CassetteMiss, run_with
from sandbox._http import file
from sandbox._http.file import Exchange, Request
from sandbox._http.secrets import Login, Scrubber
from sandbox._http.state import History
from sandbox._redaction import Redactor, placeholders

AFRESH = 'record its requests afresh with `pytest --sandbox-http=record` (or http="record")'

_SHOWN = 10


class Unanswered(CassetteMiss):
    """The caller gave up on this request while recording, and has `seconds` to do so again."""

    seconds = 0


@dataclass(slots=True)
class Question:
    """One request of this run."""

    original: Request
    anonymous: Request  # less its login
    request: Request  # and redacted, or as its recording spells it
    login: Login
    branch: str
    role: str | None

    @property
    def host(self) -> str:
        return urlsplit(self.original.url).netloc.rpartition("@")[2]


class Matcher:
    def __init__(
        self, held: list[Exchange], test: str, trial: int, redactor: Redactor, scrubber: Scrubber
    ) -> None:
        self._held, self._trial, self._redactor, self._scrubber = held, trial, redactor, scrubber
        self._by_key: dict[bytes, list[list[Exchange]]] = defaultdict(list)
        self._by_shape: dict[object, list[list[Exchange]]] = defaultdict(list)
        self._asked: Counter[int] = Counter()
        self._dummies: dict[int, object] = {}
        self._histories: dict[str, History] = defaultdict(History)
        self._format_2: dict[str, History] = defaultdict(lambda: History(""))
        self._credentials: dict[tuple[str, str], set[str]] = defaultdict(set)  # by host and name
        self._presumed: set[tuple[str, str]] = set()  # served what was recorded for "whoever asks"

        def rank(answers: list[Exchange]) -> tuple[bool, bool, int]:
            return answers[0].test != test, answers[0].loose, -len(answers[0].caller)

        ours = [(scrubber.less_ignored(e), e) for e in held if e.trial == trial]
        self._stored = {id(exchange): stored for exchange, stored in ours}
        recordings = file.by_name(exchange for exchange, _ in ours)
        for answers in sorted(recordings.values(), key=rank):
            self._by_key[answers[0].request.key()].append(answers)
            self._by_shape[_shape(answers[0].request)].append(answers)

    def find(self, question: Question) -> tuple[list[Exchange], int]:
        """Its recorded answers, which all come from one test, and how often it was asked before."""
        self._meet(question)
        found = self._recordings(question)
        answers = next((answers for answers in found if answers[0].branch == question.branch), [])
        asked = self._asked[id(answers)] if answers else 0
        if answers:
            self._asked[id(answers)] += 1
            if not answers[0].loose:
                question.request = answers[0].request
                unnamed = question.login.keys() - answers[0].caller.keys()
                self._presumed |= {(question.host, name) for name in unnamed}
        return answers, asked

    def as_stored(self, exchange: Exchange) -> Exchange:
        """With the headers that this run ignores."""
        return self._stored[id(exchange)]

    def note(self, question: Question, request: Request, *, raced: bool = False) -> None:
        """Move the host's state on, for a request that was served or sent."""
        if question.role == "write":
            self._histories[question.host].add(request, raced=raced)
        talks = request.asks_model() or request.has("messages", "contents")
        if not (request.method in ("GET", "HEAD", "OPTIONS") or talks):
            self._format_2[question.host].add(request)

    def caller(self, question: Question) -> dict[str, str]:
        """What a recording must say of who asked. A host's only credential may be a dummy later."""
        caller = {}
        for name, value in question.login.items():
            label = self._scrubber.label(value)
            if self._is_contested(question, name) or placeholders.is_own(label or ""):
                caller[name] = label or self._redactor.digest(name, value)
        return caller

    def explain(self, path: Path, question: Question, used: int) -> str:
        """`used` counts the recorded answers to this very request, if they have run out."""
        request = question.request
        fix = f"add it with {run_with('extend')}. After a change of prompt, {AFRESH}."
        firsts = (answers[0] for answers in self._by_key.get(request.key(), ()))
        same = [exchange for exchange in firsts if exchange.branch == question.branch]
        if not self._held:
            reasons = ["That file does not exist yet, or is empty."]
            fix = f"record it with http=True and {run_with('record')}."
        elif used:
            reasons = [f"Its {used} recorded answers differ from each other, and all are used up."]
        elif not self._by_key:
            reasons = [f"Each trial keeps its own answers, and trial {self._trial} has none."]
        elif any(self._in_this_state(exchange, question) for exchange in same):
            reasons = [f"It was recorded for another caller: see its {', '.join(question.login)}."]
            fix = (
                "give each credential its own Secret(name, value), so that a dummy can stand for "
                f"it, or pass ignore_headers={list(question.login)} if they all get the same "
                f"answers. Or {AFRESH}."
            )
        elif same:
            reasons = [f"It was recorded after other requests that may change {question.host}."]
            fix = f"{AFRESH}."
        else:
            recorded = [found[0][0].request for found in self._by_key.values()]
            reasons = nearest(recorded, request)
        heading = f"{request} has no recording in {path}."
        return "\n  ".join([heading, *reasons, f"Fix: {fix}"])

    def _meet(self, question: Question) -> None:
        for name, value in question.login.items():
            self._credentials[question.host, name].add(value)
            if self._is_contested(question, name) and (question.host, name) in self._presumed:
                raise CassetteMiss(
                    f"This run shows {question.host} a second {name}, but its recording had one "
                    f"caller, and may be either's. Fix: {AFRESH}. If both get the same answers, "
                    f'pass ignore_headers=["{name}"].'
                )

    def _is_contested(self, question: Question, name: str) -> bool:
        return len(self._credentials[question.host, name]) > 1

    def _recordings(self, question: Question) -> Iterator[list[Exchange]]:
        def applies(answers: list[Exchange]) -> bool:
            first = answers[0]
            return first.loose or (
                self._in_this_state(first, question) and self._for_this_caller(first, question)
            )

        request = question.request
        yield from filter(applies, self._by_key.get(request.key(), ()))
        old = self._by_key.get(_as_format_1(request).key(), ())
        yield from (answers for answers in old if answers[0].loose)
        for answers in filter(applies, self._by_shape.get(_shape(request), ())):
            if self._differs_only_in_secrets(answers, question):
                yield answers

    def _in_this_state(self, exchange: Exchange, question: Question) -> bool:
        history = self._histories[question.host]
        if exchange.state:
            return exchange.state in (history.before_race if exchange.raced else history)
        stateless = question.request.method not in ("GET", "HEAD")
        return stateless or exchange.after in self._format_2[question.host]

    def _for_this_caller(self, exchange: Exchange, question: Question) -> bool:
        for name in question.login.keys() | exchange.caller.keys():
            value, recorded = question.login.get(name, ""), exchange.caller.get(name)
            if recorded is None:
                if self._is_contested(question, name):
                    return False
            elif recorded != self._scrubber.label(value) and not (
                placeholders.is_digest(recorded) and recorded == self._redactor.digest(name, value)
            ):
                return False
        return True

    def _differs_only_in_secrets(self, answers: list[Exchange], question: Question) -> bool:
        real, redacted = question.anonymous, question.request
        if answers[0].loose:
            real, redacted = _as_format_1(question.original), _as_format_1(redacted)
        # An earlier release left in clear text some of what is now taken for a login.
        held, sent = answers[0].request, question.original
        same = {n: value for n, value in sent.headers.items() if held.headers.get(n) == value}
        url = sent.url if sent.url == held.url else real.url
        real = replace(real, url=url, headers=real.headers | same)
        was, clear, now = msgspec.to_builtins([held, real, redacted])
        return self._redactor.fits(
            was,
            clear,
            now,
            lambda dummies: self._dummies.setdefault(id(answers), dummies) == dummies,
        )


def _shape(request: Request) -> object:
    return request.method, urlsplit(request.url).netloc, len(request.turns())


def _as_format_1(request: Request) -> Request:
    return replace(request, headers=format1.kept_headers(request.headers))


def nearest(recorded: Sequence[Request], request: Request) -> list[str]:
    now, key = msgspec.to_builtins(request), request.key()

    def changes(other: Request) -> Iterator[str]:
        return differences({"headers": {}} | msgspec.to_builtins(other), {"headers": {}} | now)

    def distance(other: Request) -> tuple[int, int]:
        return sum(1 for _ in changes(other)), -shared_start(other.key(), key)

    # A later turn differs from the one before it only by a few messages, so shapes come first.
    alike = [other for other in recorded if len(other.turns()) == len(request.turns())]
    best = min(alike or recorded, key=distance)
    lines = [f"  {change.removeprefix('json.')}" for change in islice(changes(best), _SHOWN)]
    names = best.headers | request.headers
    if headers := [n for n in names if best.headers.get(n) != request.headers.get(n)]:
        lines.append(f"If those headers never change the answer, pass ignore_headers={headers}.")
    return [f"Nearest: {best}", *lines]
