"""What a check is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sandbox._trace import Step


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether a check holds, and why. `step` is the index in the trace where that was decided."""

    passed: bool
    reason: str
    step: int | None = None

    def __bool__(self) -> bool:
        return bool(self.passed)


class Lazy:
    """Given as `world=`, it stands for what `get()` returns, asked once and only if it is read."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self._get = get

    @cached_property
    def value(self) -> Any:
        return self._get()


class Run:
    """What a check looks at: the `trace`, the `answer`, the `world` and a suite's `reply`.

    `start` is the index of the first step that can earn the checkpoint, given its `after`. A check
    that holds at several steps should name the first one from there.
    """

    def __init__(
        self,
        trace: Sequence[Step] = (),
        answer: Any = None,
        *,
        world: Any = None,
        reply: Any = None,
        start: int = 0,
    ) -> None:
        self.trace = trace
        self.answer = answer
        self.reply = reply
        self.start = start
        self._world = world

    @property
    def world(self) -> Any:
        """The world as the run left it, or `None`."""
        return self._world.value if isinstance(self._world, Lazy) else self._world


Check = Callable[[Run], bool | Verdict]
