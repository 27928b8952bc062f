"""When each fault that is aimed at a request fires, for the agent or inside a tool."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from sandbox._calls import matches
from sandbox._errors import CannotRebuild, SandboxError, SandboxWarning
from sandbox.faults._fault import Fault, code
from sandbox.faults._plan import Injection, draw

_AHEAD = 100  # the requests of one call for which a rate is drawn


class RequestPlan:
    """A run's injections into requests, or those that are due inside one call."""

    def __init__(self, seed: object = None, injections: Iterable[Injection] = ()) -> None:
        self.injections = list(injections)
        self.counts = [0] * len(self.injections)  # of the requests that each has matched
        self._seed, self._lock = seed, threading.Lock()

    def add(self, injection: Injection) -> None:
        self.counts.append(0)
        self.injections.append(injection)

    def faults_for(self, method: str, url: str) -> list[Fault]:
        """Count a request that no tool is named for, and give the faults that hit it."""
        found = []
        with self._lock:
            for index, one in enumerate(self.injections):
                if not one.tool and _aims_at(str(one.request), method, url):
                    self.counts[index] += 1
                    found += [one.fault] if self._hits(index, self.counts[index]) else []
        return found

    def inside(self, tool: str) -> dict[int, Injection]:
        """What is yet to fire inside a tool, by index, with `calls` counted from its next call."""
        due = {}
        for index, one in enumerate(self.injections):
            if not (one.tool and matches(tool, one.tool)):
                continue
            past, calls = self.counts[index], None
            if one.calls or one.rate is not None:
                ahead = one.calls or range(past + 1, past + _AHEAD)
                calls = [n - past for n in ahead if n > past and self._hits(index, n)]
            if calls != []:
                due[index] = replace(one, tool="", calls=calls, rate=None)
        return due

    def count(self, due: dict[int, Injection], counts: Sequence[int]) -> tuple[str, ...]:
        """Take in the requests of a call, real or served, and name the faults that fired."""
        fired = []
        for (index, one), count in zip(due.items(), counts, strict=False):
            self.counts[index] += count
            fired += [one.fault.name] if count >= min(one.calls or [1]) else []
        return tuple(fired)

    def never_fired(self, nested: Iterable[str]) -> Iterator[SandboxError | SandboxWarning]:
        for one, count in zip(self.injections, self.counts, strict=True):
            who = f"inside {one.tool!r}" if one.tool else "of the agent's own"
            said = f"{one.fault!r} was aimed at {one.request!r}, which {count} request(s) {who} met"
            if not count and any(matches(tool, one.tool) for tool in nested):
                yield SandboxError(f"{said}, as another tool called it. Name that one in tool=.")
            elif late := [number for number in one.calls or () if number > count]:
                yield SandboxError(
                    f"{said}, so it never fired at calls={late}. Check the method and the URL, "
                    "and name in tool= the wrapped tool that makes the request, if one does."
                )
            elif not count and one.rate is None:
                yield SandboxWarning(f"{said}, so it never fired.")

    def _hits(self, index: int, number: int) -> bool:
        one = self.injections[index]
        if one.calls and number not in one.calls:
            return False
        return one.rate is None or draw(self._seed, one.request, one.tool, number) < one.rate


def as_text(injections: Iterable[Injection]) -> str:
    """What a call's line is stored under, in the words that a case takes."""
    given = ((one, filter(None, [one.fault._code, code(calls=one.calls)])) for one in injections)
    return "\n".join(f"{one.request}:{one.fault.name}({', '.join(args)})" for one, args in given)


def from_text(text: str) -> list[Injection]:
    from sandbox.faults._typed import parse

    try:
        found = [parse(line) for line in text.splitlines()]
    except SandboxError:
        found = []
    if as_text(found) != text:
        raise CannotRebuild(f"it was recorded under {text}, which only its own run can inject")
    return found


def _aims_at(pattern: str, method: str, url: str) -> bool:
    """The pattern may leave out the method, the query, the scheme or all but the path."""
    verb, _, place = pattern.strip().rpartition(" ")
    bare = url.partition("?")[0]
    spellings = url, bare, bare.partition("://")[2], urlsplit(url).path
    return matches(method, verb.strip().upper() or "*") and any(
        matches(spelling, place) for spelling in spellings
    )
