"""Where each fault is aimed, and when it fires. What it then does is the fault's business."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from sandbox._calls import matches
from sandbox._errors import SandboxError, SandboxWarning
from sandbox.faults._fault import Fault, code, require_function

Where = Callable[[Mapping[str, Any]], object]


@dataclass(frozen=True, slots=True)
class Injection:
    """A fault and its aim: the calls of `tool`, or else the requests that `request` matches.

    Those are made inside `tool`, or by the agent if that is "". It prints as the line of code.
    """

    tool: str
    fault: Fault
    calls: Any = None  # given as a number or several, and kept as a sorted list
    where: Where | None = None
    rate: float | None = None
    request: str | None = None

    def __post_init__(self) -> None:
        fault, calls, rate = self.fault, self.calls, self.rate
        if not isinstance(self.tool, str):
            raise TypeError(f"inject takes a tool's name or a glob, not {self.tool!r}.")
        if not isinstance(fault, Fault):
            raise TypeError(f"inject takes a fault, such as faults.timeout(), not {fault!r}.")
        if self.request is None and fault.name == "status":
            raise ValueError(
                f"{fault!r} is the reply to a request, so it can't hit a call. Aim it at one, as "
                'in inject_http("POST */refunds", ...), or break the call with faults.error().'
            )
        if self.request is not None and fault._request is None:
            raise ValueError(
                f"{fault!r} can't hit a request. inject_http takes timeout, error, rate_limit, "
                "delay, status and truncate(bytes=)."
            )
        if calls is not None:
            numbers = list(calls) if isinstance(calls, Iterable) else [calls]
            if not (numbers and all(type(n) is int and n > 0 for n in numbers)):
                raise ValueError(f"calls counts from 1, as in calls=[1]; got {calls!r}.")
            object.__setattr__(self, "calls", sorted(set(numbers)))
        if self.where is not None:
            require_function("where=", self.where)
        if rate is not None and not (isinstance(rate, int | float) and 0 <= rate <= 1):
            raise ValueError(f"rate is a share of calls from 0 to 1, not {rate!r}.")

    def into(self, box: Any) -> None:
        aim = {"calls": self.calls, "rate": self.rate}
        if self.request is None:
            box.inject(self.tool, self.fault, where=self.where, **aim)
        else:
            box.inject_http(self.request, self.fault, tool=self.tool or None, **aim)

    def __str__(self) -> str:
        tool, request = (json.dumps(name, ensure_ascii=False) for name in (self.tool, self.request))
        aim = code(calls=self.calls, where=self.where, rate=self.rate)
        rest = f", {aim}" if aim else ""
        if self.request is None:
            return f"box.inject({tool}, {self.fault!r}{rest})"
        inside = f", tool={tool}" if self.tool else ""
        return f"box.inject_http({request}, {self.fault!r}{inside}{rest})"


class Plan:
    """One run's injections into calls."""

    def __init__(self, seed: object) -> None:
        self.injections: list[Injection] = []
        self._seed = seed
        self._met: set[int] = set()  # those that a call has fitted, whatever the draw
        self._repeats: Counter[tuple[int, str, bytes]] = Counter()
        self._lock = threading.Lock()

    def add(self, tool: str, fault: Fault, calls: Any, where: Where | None, rate: Any) -> None:
        self.injections.append(Injection(tool, fault, calls, where, rate))

    def faults_for(
        self, tool: str, number: int, key: bytes, args: Callable[[], Any]
    ) -> list[Fault]:
        """The faults that hit a tool's `number`-th call. `args()` gives its arguments by name."""
        found = []
        for index, one in enumerate(self.injections):
            is_due = matches(tool, one.tool) and (not one.calls or number in one.calls)
            if is_due and (not one.where or _accepts(one, tool, args())):
                self._met.add(index)
                if one.rate is None or self._draw(index, tool, key) < one.rate:
                    found.append(one.fault)
        return found

    def _draw(self, index: int, tool: str, key: bytes) -> float:
        """Depends on the call itself, so that neither threads nor faults with no rate change it."""
        place = sum(one.rate is not None for one in self.injections[:index])
        with self._lock:
            self._repeats[index, tool, key] += 1
            return draw(self._seed, place, tool, key, self._repeats[index, tool, key])

    def never_fired(
        self, steps: Iterable[tuple[str, tuple[str, ...]]], nested: Collection[str] = ()
    ) -> Iterator[SandboxError | SandboxWarning]:
        """`steps` has each call's tool and faults, and `nested` the tools that other tools called.

        A fault that the agent merely gave no chance to is a warning.
        """
        steps = list(steps)
        made = Counter(tool for tool, _ in steps)
        for index, one in enumerate(self.injections):
            tools = [tool for tool in made if matches(tool, one.tool)]
            most, name = max((made[tool] for tool in tools), default=0), one.fault.name
            changed = any(tool in tools and name in names for tool, names in steps)
            late = [n for n in one.calls or () if n > most]
            if (late or not tools) and any(matches(tool, one.tool) for tool in nested):
                yield SandboxError(
                    f"{one.fault!r} never fired on {one.tool!r}, which was called inside another "
                    "tool. A fault hits the agent's own calls: aim it at the outer tool, or at a "
                    "request with inject_http(..., tool=)."
                )
            elif late:
                yield SandboxError(
                    f"{one.fault!r} was aimed at calls={late} of {one.tool!r}, which "
                    f"was called {most} time(s), so it never fired there. Lower calls=, or drop it."
                )
            elif index not in self._met:
                why = "no call passed its where=" if tools else "that tool was never called"
                yield SandboxWarning(f"{one.fault!r} never fired on {one.tool!r}: {why}.")
            elif name in _NEEDS and one.rate is None and not changed:
                yield SandboxError(
                    f"{one.fault!r} changed nothing, as no result of {one.tool!r} had "
                    f"{_NEEDS[name]}. Check the names against box.trace."
                )


_NEEDS = {"drop": "such a field", "plant": "a text to add to"}


def unknown_tools(aimed: Iterable[Injection], known: Collection[str]) -> Iterator[SandboxError]:
    for one in aimed:
        if one.tool and not any(matches(tool, one.tool) for tool in known):
            nearest = get_close_matches(one.tool, known, 1, cutoff=0)
            hint = f"The nearest is {nearest[0]!r}." if nearest else "Wrap it first."
            yield SandboxError(
                f"{one.fault!r} is aimed at {one.tool!r}, which matches no wrapped tool. {hint}"
            )


def draw(*grounds: object) -> float:
    """A number from 0 to 1 that depends on nothing else."""
    return int.from_bytes(hashlib.sha256(ascii(grounds).encode()).digest()[:6]) / 2**48


def _accepts(one: Injection, tool: str, args: Mapping[str, Any]) -> bool:
    try:
        return bool(one.where and one.where(args))
    except Exception as error:
        raise SandboxError(
            f"The where= of {one.fault!r} raised {error!r} on a call to {tool}. "
            "It gets the arguments as a dict by name, for every tool that the fault names."
        ) from error
