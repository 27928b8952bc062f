"""When each injected fault fires. What it then does is the fault's business."""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from sandbox._calls import matches
from sandbox._errors import SandboxError
from sandbox.faults._fault import Fault, require_function

Where = Callable[[Mapping[str, Any]], object]


@dataclass(slots=True)
class _Injection:
    tool: str
    fault: Fault
    calls: frozenset[int] | None
    where: Where | None
    rate: float | None
    place: int  # among those with a rate, so that adding another kind changes no draw
    repeats: Counter[tuple[str, bytes]] = field(default_factory=Counter)

    def aims_at(self, tool: str) -> bool:
        return matches(tool, self.tool)

    def accepts(self, tool: str, args: Mapping[str, Any]) -> bool:
        try:
            return self.where is None or bool(self.where(args))
        except Exception as error:
            raise SandboxError(
                f"The where= of {self.fault!r} raised {error!r} on a call to {tool}. "
                "It gets the arguments as a dict by name, for every tool that the fault names."
            ) from error


class Plan:
    """One run's injections."""

    def __init__(self, seed: object) -> None:
        self.injections: list[_Injection] = []
        self._seed = seed
        self._lock = threading.Lock()

    def add(
        self,
        tool: str,
        fault: Fault,
        calls: int | Iterable[int] | None,
        where: Where | None,
        rate: float | None,
    ) -> None:
        if not isinstance(tool, str):
            raise TypeError(f"inject takes a tool's name or a glob first, not {tool!r}.")
        if not isinstance(fault, Fault):
            raise TypeError(f"inject takes a fault, such as faults.empty(), not {fault!r}.")
        numbers = (
            None if calls is None else frozenset(calls if isinstance(calls, Iterable) else [calls])
        )
        if numbers is not None and not (numbers and all(type(n) is int and n > 0 for n in numbers)):
            raise ValueError(f"calls counts a tool's calls from 1, as in calls=[1]; got {calls!r}.")
        if where is not None:
            require_function("where=", where)
        if rate is not None and not (isinstance(rate, int | float) and 0 <= rate <= 1):
            raise ValueError(f"rate is a share of calls from 0 to 1, not {rate!r}.")
        place = sum(injection.rate is not None for injection in self.injections)
        self.injections.append(_Injection(tool, fault, numbers, where, rate, place))

    def faults_for(
        self, tool: str, number: int, key: bytes, args: Mapping[str, Any]
    ) -> list[Fault]:
        """The faults that hit a tool's `number`-th call."""
        return [
            injection.fault
            for injection in self.injections
            if injection.aims_at(tool)
            and (injection.calls is None or number in injection.calls)
            and injection.accepts(tool, args)
            and (injection.rate is None or self._draw(injection, tool, key) < injection.rate)
        ]

    def _draw(self, injection: _Injection, tool: str, key: bytes) -> float:
        """Depends on the call itself, so that the order of threads can't change it."""
        repeats = injection.repeats
        with self._lock:
            repeats[tool, key] += 1
            drawn = (self._seed, injection.place, tool, key, repeats[tool, key])
        return int.from_bytes(hashlib.sha256(ascii(drawn).encode()).digest()[:6]) / 2**48

    def unknown_tools(self, known: Collection[str]) -> Iterator[SandboxError]:
        for injection in self.injections:
            if not any(map(injection.aims_at, known)):
                nearest = get_close_matches(injection.tool, known, 1, cutoff=0)
                hint = f"The nearest is {nearest[0]!r}." if nearest else "Wrap it first."
                yield SandboxError(
                    f"{injection.fault!r} is aimed at {injection.tool!r}, which matches no wrapped "
                    f"tool. {hint}"
                )

    def calls_that_never_came(self, made: Mapping[str, int]) -> Iterator[SandboxError]:
        for injection in self.injections:
            most = max((n for tool, n in made.items() if injection.aims_at(tool)), default=0)
            if late := sorted(n for n in injection.calls or () if n > most):
                yield SandboxError(
                    f"{injection.fault!r} was aimed at calls={late} of {injection.tool!r}, which "
                    f"was called {most} time(s), so it never fired there. Lower calls=, or drop it."
                )
