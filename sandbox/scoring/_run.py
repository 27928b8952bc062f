"""What a check is given, and what it gives back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

from sandbox._errors import SandboxError
from sandbox._trace import Origin, Step, Trace, redactor_for
from sandbox._transcripts import LoggedCall, read_messages


class BadCheck(SandboxError, ValueError):
    """A check can't judge this run, or could not fail on any."""


class NoWorld(BadCheck):
    """A check reads a world that the run lacks."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether a check holds, and why. `step` is the index in the trace where that was decided."""

    passed: bool
    reason: str
    step: int | None = None

    def __bool__(self) -> bool:
        return bool(self.passed)


@dataclass(frozen=True, slots=True)
class Said(Verdict):
    """A verdict that was decided at a message, not at a step."""

    message: int = 0


@dataclass(frozen=True, slots=True)
class Message:
    """What the `"user"`, the `"assistant"` or the `"system"` said, after `step` steps of the trace.

    `step` is `None` where the messages don't show that. `calls` names the tools that the model then
    asked for, whether or not they exist.
    """

    role: str
    text: str
    step: int | None = None
    calls: tuple[str, ...] = ()


class Run:
    """What a check looks at: the `trace`, the `answer`, the case's `input`, the `messages`, the
    `world` and its `changes`, and a suite's `reply`.

    `start` is the index of the first step that can earn the checkpoint, given its `after`. A check
    that holds at several steps should name the first one from there.
    """

    _guard: Callable[[], object] = object  # a suite's, called before a check first reads the world

    def __init__(
        self,
        trace: Iterable[Step] = (),
        answer: Any = None,
        *,
        world: Any = None,
        reply: Any = None,
        start: int = 0,
        input: Any = None,
        messages: Any = None,
        changes: Iterable[Any] | None = None,
    ) -> None:
        self.trace: Sequence[Step] = tuple(trace)
        self.answer = answer
        self.reply = reply
        self.start = start
        self.input = input
        self.messages = place(messages, self.trace)
        self._first_message = 0  # as `start` is for steps
        # A slice or a list of a run's steps still knows the trace that they came from.
        whole = getattr(self.trace[0], "_trace", self.trace) if self.trace else self.trace
        whole = trace if isinstance(trace, Trace) else whole
        self._origin: Origin | None = getattr(whole, "_origin", None)
        self._redact = redactor_for(whole)
        # A chain copies the run for each checkpoint, and the copies share what these find.
        self._world = cache(lambda: self._caught_up(world))
        self._changes = cache(lambda: tuple(self._changed() if changes is None else changes))

    def _wait(self, awaitable: Any) -> Any:
        """A suite puts its event loop's here."""
        getattr(awaitable, "close", object)()
        raise TypeError("A check reads the world by an async function, which only a suite awaits.")

    @property
    def world(self) -> Any:
        """The world as the run left it, or `None`. Reading it catches up on replayed writes."""
        return self._world()

    @property
    def changes(self) -> Sequence[Any]:
        """What the run changed in its world: `world.changes()`, less what `box.arrange` did."""
        return self._changes()

    def _caught_up(self, given: Any) -> Any:
        self._guard()
        moved_or_replayed = any(step.write or step.source == "cassette" for step in self.trace)
        if self._origin is None or (given is not None and not moved_or_replayed):
            return given
        if self._origin.world is not None:
            own = self._origin.catch_up()
            return own if given is None else given  # which may be a part of it
        if given is not None and any(s.write and s.source == "cassette" for s in self.trace):
            raise NoWorld(
                "This run's writes were replayed, so they never reached the world that a check "
                "reads. Pass Sandbox(..., world=world), and it will be caught up."
            )
        return given

    def _changed(self) -> Iterable[Any]:
        self._guard()
        if self._origin is not None and self._origin.world is not None:
            return self._origin.changes()
        if not hasattr(world := require_world(self), "changes"):
            raise BadCheck(f"A check reads changes, but a {type(world).__name__} has no changes().")
        return list(world.changes())


Check = Callable[[Run], bool | Verdict]


def require_world(run: Run) -> Any:
    if run.world is None:
        raise NoWorld(
            "This check needs a world. Give the sandbox or the suite a world=, and score "
            "box.trace itself, or pass chain.score(..., world=box.catch_up())."
        )
    return run.world


def place(messages: Any, trace: Sequence[Step]) -> tuple[Message, ...]:
    """Messages in any form, each at its place among the steps."""
    listed = () if messages is None else messages
    if isinstance(listed, list | tuple) and all(isinstance(item, Message) for item in listed):
        return tuple(listed)
    transcript = read_messages(messages)
    calls, spoken = transcript.calls, transcript.messages
    steps = _steps_of(calls, trace)
    # Each message lies behind the steps of the calls before it, and ahead of those of the rest.
    behind = [0, *accumulate((0 if step is None else step + 1 for step in steps), max)]
    later = (len(trace) if step is None else step for step in reversed(steps))
    ahead = [*accumulate(later, min, initial=len(trace))][::-1]
    opening = next((n for n, message in enumerate(spoken) if message.role == "assistant"), 0)
    placed: list[Message] = []

    def ask(first: int, end: int) -> None:
        if names := tuple(call.tool for call in calls[first:end]):
            if not placed or placed[-1].role != "assistant":
                placed.append(Message("assistant", "", behind[first]))
            placed[-1] = replace(placed[-1], calls=names)

    asked = 0
    for number, message in enumerate(spoken):
        ask(asked, asked := message.after)
        step: int | None = behind[asked]
        if message.role == "assistant" and (number, asked) == (len(spoken) - 1, len(calls)):
            step = len(trace)
        elif number >= opening or asked:
            unlogged = trace[behind[asked] : ahead[asked]]
            if unlogged and (not behind[-1] or any(step.write for step in unlogged)):
                step = None
        placed.append(Message(message.role, message.text, step))
    ask(asked, len(calls))
    return tuple(placed)


def _steps_of(calls: Sequence[LoggedCall], trace: Sequence[Step]) -> list[int | None]:
    """The step that each call became, unless it never reached a tool in this run."""
    asked, made = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for number, call in enumerate(calls):
        asked[call.tool].append(number)
    for number, step in enumerate(trace):
        made[step.tool].append(number)

    def likelihood(number: int) -> tuple[bool, bool, int]:
        """A framework refuses some calls itself, and a conversation may begin before the run."""
        call = calls[number]
        alike = any(_agree(call.args, trace[step].args) for step in made[call.tool])
        return alike, call.outcome is not None and call.outcome.error is None, number

    steps: dict[int, int] = {}
    for tool, numbers in asked.items():
        if (surplus := len(numbers) - len(made[tool])) > 0:
            numbers = sorted(sorted(numbers, key=likelihood)[surplus:])
        steps.update(zip(numbers, made[tool], strict=False))
    return [steps.get(number) for number in range(len(calls))]


def _agree(asked: Any, got: Any) -> bool:
    return isinstance(asked, dict) and all(str(got.get(k)) == str(v) for k, v in asked.items())
