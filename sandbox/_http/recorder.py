"""One run's requests: serving them from the file, and saving the new ones."""

import hashlib
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from sandbox import _files
from sandbox._cassette.diff import differences, shared_start
from sandbox._cassette.format import MAX_LINE_BYTES
from sandbox._errors import CassetteMiss, SandboxError, SandboxWarning, UnstorableValue, run_with
from sandbox._http import file, wire
from sandbox._http.file import Exchange, Request, Response
from sandbox._http.secrets import Scrubber
from sandbox._redaction import Redactor

_SHOWN = 10
_in_use = threading.Lock()


class HttpRecorder:
    """`in_tool()` exempts a request, and `report(error)` keeps an error that an SDK may wrap."""

    def __init__(
        self,
        cassette: Path,
        mode: str,
        redactor: Redactor,
        in_tool: Callable[[], bool],
        report: Callable[[SandboxError], object],
        *,
        test: str | None = None,
        trial: int = 0,
    ) -> None:
        self._path = file.path_beside(cassette)
        self._mode, self._test, self._trial = mode, test or "", trial
        self._redactor, self._scrubber = redactor, Scrubber(redactor)
        self._in_tool, self._report = in_tool, report
        self._undo = ExitStack()
        self._lock = threading.Lock()
        self._held: list[Exchange] = []
        self._answers: dict[bytes, list[Response]] = {}
        self._asked: Counter[bytes] = Counter()
        self._originals: dict[bytes, bytes] = {}  # a digest of each request before redaction
        self._reported: set[str] = set()
        self._made: list[tuple[int, Exchange]] = []  # each with how many secrets were known
        self._has_new = False

    def start(self) -> None:
        from sandbox._http.hooks import intercepted  # vcrpy imports every HTTP library it finds

        self._held = file.read(self._path)  # even to record, so a damaged file is not overwritten
        self._redactor.recorded.append(lambda: map(msgspec.json.encode, self._held))
        if self._mode != "replay":
            _files.check_writable(self._path, file.HTTP)
        if self._mode != "record":
            self._index()
        with ExitStack() as stack:
            if not _in_use.acquire(blocking=False):
                raise SandboxError(
                    "Another sandbox with http=True is open, and HTTP is patched for the whole "
                    "process, so their requests would mix. Run them one after the other, or in "
                    "processes (pytest -n, or a ProcessPoolExecutor)."
                )
            stack.callback(_in_use.release)
            stack.enter_context(intercepted(self._serve, self._keep, self._in_tool))
            self._undo = stack.pop_all()

    def stop(self, *, clean: bool, test: str | None = None) -> None:
        """`test` owns the recording, in a file that has turned out to be shared."""
        self._undo.close()
        if self._mode == "record" and clean:
            test = test or self._test
            made = [msgspec.structs.replace(e, test=test) for e in self._redacted_again()]
            file.replace(self._path, made, test)
        elif self._mode == "extend" and self._has_new:
            made = self._redacted_again()
            file.extend(self._path, [e for e in made if clean or not _may_pass(e.response)])

    def _index(self) -> None:
        """A request's answers all come from one test: this one, if it has any."""
        owners: dict[bytes, str] = {}
        for exchange in sorted(self._held, key=lambda exchange: exchange.test != self._test):
            if exchange.trial == self._trial:
                key = exchange.request.key()
                if owners.setdefault(key, exchange.test) == exchange.test:
                    self._answers.setdefault(key, []).append(exchange.response)

    def _serve(self, sent: Any) -> dict[str, Any] | None:
        with self._lock, self._reporting():
            request = self._identify(sent)
            key = request.key()
            answers, asked = self._answers.get(key, []), self._asked[key]
            self._asked[key] += 1
            if asked < len(answers):
                served = Exchange(request, answers[asked], self._test, self._trial)
                self._made.append((0, served))
                return wire.for_vcr(answers[asked], sent.uri)
            if self._mode != "replay":
                return None
            if answers and all(answer == answers[0] for answer in answers):
                return wire.for_vcr(answers[0], sent.uri)
            raise CassetteMiss(_explain(self._path, self._held, request, self._trial, len(answers)))

    def _keep(self, sent: Any, received: dict[str, Any]) -> None:
        with self._lock, self._reporting():
            learned = self._redactor.learned
            request = self._scrubber.request(wire.request_from(sent))
            response = self._scrubber.response(wire.response_from(received), request)
            exchange = Exchange(request, response, self._test, self._trial)
            if (size := len(msgspec.json.encode(exchange))) >= MAX_LINE_BYTES:
                raise UnstorableValue(
                    f"{request.method} {request.url} takes {size:,} bytes with its response, and a "
                    f"line may hold {MAX_LINE_BYTES:,}. Make that request before the sandbox opens."
                )
            self._made.append((learned, exchange))
            self._has_new = True

    def _identify(self, sent: Any) -> Request:
        self._scrubber.learn_from(wire.headers_of(sent.headers))
        original = wire.request_from(sent)
        request, digest = self._scrubber.request(original), hashlib.sha256(original.key()).digest()
        if self._originals.setdefault(request.key(), digest) != digest:
            raise SandboxError(
                f"Two requests to {request.url} differ only in a redacted value, so one could get "
                'the other\'s answer. Keep the values distinct with redact=[Pseudonym("field")], '
                "or give each its own Secret(name, value)."
            )
        return request

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except SandboxError as error:
            if str(error) not in self._reported:  # an SDK's retries are one miss
                self._reported.add(str(error))
                self._report(error)
            raise

    def _redacted_again(self) -> list[Exchange]:
        """Take the secrets that were learned later out of the earlier exchanges."""
        with self._lock:
            made = list(self._made)
        redacted = [
            exchange if learned == self._redactor.learned else self._scrubber.exchange(exchange)
            for learned, exchange in made
        ]
        for (_, was), now in zip(made, redacted, strict=True):
            if was.request != now.request:
                warnings.warn(
                    f"A request to {now.request.url} held a value that only later proved secret. "
                    "It is redacted, so replay will miss it. Name it with Secret(name, value).",
                    SandboxWarning,
                    stacklevel=2,
                )
                break
        return redacted


def _may_pass(response: Response) -> bool:
    """A bad key or an outage, which `extend` would otherwise serve for ever."""
    return response.status in (401, 402, 403, 408, 429) or response.status >= 500


def _explain(path: Path, held: Sequence[Exchange], request: Request, trial: int, used: int) -> str:
    """`used` counts the recorded answers to this very request, if they have run out."""
    fix = f"add it with {run_with('extend')}, or start afresh with --sandbox-mode=record."
    ours = [exchange.request for exchange in held if exchange.trial == trial]
    if not held:
        reasons = ["That file does not exist yet, or is empty."]
        fix = f"record it with http=True and {run_with('record')}."
    elif used:
        reasons = [f"Its {used} recorded answers differ from each other, and all are used up."]
    elif not ours:
        reasons = [f"Each trial keeps its own answers, and trial {trial} has none."]
    else:
        reasons = _nearest(ours, request)
    heading = f"{request.method} {request.url} has no recording in {path}."
    return "\n  ".join([heading, *reasons, f"Fix: {fix}"])


def _nearest(recorded: Sequence[Request], request: Request) -> list[str]:
    now, key = msgspec.to_builtins(request), request.key()

    def distance(other: Request) -> tuple[int, int]:
        changed = sum(1 for _ in differences(msgspec.to_builtins(other), now))
        return changed, -shared_start(other.key(), key)

    # A later turn differs from the one before it only by a few messages, so shapes come first.
    alike = [other for other in recorded if _shape(other) == _shape(request)]
    nearest = min(alike or recorded, key=distance)
    changes = islice(differences(msgspec.to_builtins(nearest), now), _SHOWN)
    return [
        f"Nearest: {nearest.method} {nearest.url}",
        *(f"  {change.removeprefix('json.')}" for change in changes),
    ]


def _shape(request: Request) -> list[int]:
    body = request.json if isinstance(request.json, dict) else {}
    turns = (body.get(name) for name in ("messages", "input", "contents"))
    return [len(items) for items in turns if isinstance(items, list)]
