"""What a user gives a suite, and what their agent gives back."""

import hashlib
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

from sandbox._codec import key
from sandbox._errors import SandboxError
from sandbox._protocols import World, is_world
from sandbox._redaction import Redactor
from sandbox._transcripts import read_messages
from sandbox._watch.surroundings import Sources
from sandbox.faults._plan import Injection
from sandbox.faults._typed import Find, parse
from sandbox.scoring import Chain, Judge, Message

WorldFactory = Callable[[], World]


@dataclass(frozen=True, slots=True)
class Case:
    """One task: the `input` that the agent gets, and the `chain` that scores what it does.

    `tags` select subsets, and a case tagged `"holdout"` runs only when asked for. One tagged
    `"margin"` may come and go between a baseline and a run. One failed trial of a `critical` case
    fails the gate. A case gets at least `trials` trials, and its `world` replaces the suite's.
    Each trial meets its `faults`, which are typed as in `"search:empty(calls=[1])"`.
    """

    id: str
    input: Any
    chain: Chain
    _: KW_ONLY
    category: str = "general"
    tags: Collection[str] = ()
    critical: bool = False
    world: World | WorldFactory | None = None
    meta: Mapping[str, Any] | None = None
    trials: int = 1
    faults: Collection[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not self.id.strip():
            raise TypeError(f'A case\'s id is some text, such as "refund-1", not {self.id!r}.')
        where = f"Case {self.id!r}"
        if not isinstance(self.chain, Chain):
            raise TypeError(
                f'{where} needs a Chain(Checkpoint("name", check)), not {self.chain!r}.'
            )
        tags = as_names(self.tags)
        if not all(isinstance(name, str) for name in (self.category, *tags)):
            raise TypeError(f"{where}: the category and each tag must be text.")
        check_world(self.world, where)
        require_positive(f"{where}: trials", self.trials)
        object.__setattr__(self, "tags", tags)
        object.__setattr__(self, "critical", bool(self.critical))
        object.__setattr__(self, "meta", as_meta(self.meta, where))
        try:
            object.__setattr__(self, "faults", tuple(map(typed, as_names(self.faults))))
        except SandboxError as error:
            raise SandboxError(f"{where}: {error}") from None

    def _injections(self) -> list[Injection]:
        return [typed(text).injection for text in self.faults]


class Typed(str):
    """A fault as it was typed, which knows what it stands for."""

    injection: Injection


def typed(text: str, find: Find = resolve_name) -> Typed:
    if not isinstance(text, str):
        raise SandboxError(f'faults= takes text, such as "search:empty(calls=[1])", not {text!r}.')
    if not isinstance(text, Typed):
        text = Typed(text)
        text.injection = parse(text, find)
    return text


def pin(checks: Iterable[object], redactor: Redactor) -> str:
    """What a hash ends in: a digest of all that the judges among `checks` read, if any."""
    found = [Sources(judge.ask, None, redactor).digests() for judge in _judges(checks, set())]
    return f".{hashlib.sha256(key(found)).hexdigest()[:8]}" if found else ""


def _judges(values: Iterable[object], seen: set[int]) -> Iterator[Judge]:
    """Also those that a check of the user's own calls."""
    for value in values:
        if isinstance(value, Judge):
            yield value
        elif isinstance(value, partial):
            yield from _judges([value.func, *value.args, *value.keywords.values()], seen)
        elif isinstance(value, FunctionType) and id(value) not in seen:
            seen.add(id(value))
            held = [*(value.__defaults__ or ())]
            with suppress(ValueError):  # a variable that is not bound yet
                variables = inspect.getclosurevars(value)
                held += [*variables.nonlocals.values(), *variables.globals.values()]
            home = value.__module__
            yield from _judges(
                [v for v in held if type(v) is not FunctionType or v.__module__ == home], seen
            )


@dataclass(frozen=True, slots=True)
class Reply:
    """An answer with what it took. `abstained` means that the agent said it could not answer.

    `messages` are the run's, in any form that `sandbox import` reads or as a framework's own
    objects. `tokens` and `turns` come from them where they are not given.
    """

    answer: Any
    _: KW_ONLY
    abstained: bool = False
    tokens: int | None = None
    cost: float | None = None
    turns: int | None = None
    messages: Any = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "abstained", bool(self.abstained))
        for name, told in _usage(self.messages).items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, told)
        for name, kind in (("tokens", int), ("cost", float), ("turns", int)):
            if (given := getattr(self, name)) is None:
                continue
            if not hasattr(given, "__float__") or not 0 <= float(given) < math.inf:
                raise ValueError(f"A Reply's {name} is a number, 0 or more, not {given!r}.")
            object.__setattr__(self, name, kind(given))


def _usage(messages: Any) -> dict[str, int | None]:
    if messages is None:
        return {}
    if isinstance(messages, list | tuple) and all(isinstance(m, Message) for m in messages):
        return {"turns": sum(message.role == "assistant" for message in messages)}
    transcript = read_messages(messages)
    return {"tokens": transcript.tokens, "turns": transcript.turns}


def require_positive(name: str, number: object) -> None:
    if type(number) is not int or number < 1:
        raise SandboxError(f"{name} takes a whole number, 1 or more, not {number!r}.")


def as_names(names: str | Collection[str]) -> tuple[str, ...]:
    return tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)


def as_meta(meta: Mapping[str, Any] | None, where: str) -> dict[str, Any]:
    if meta is None:
        return {}
    if not isinstance(meta, Mapping) or not all(isinstance(name, str) for name in meta):
        raise TypeError(
            f'{where}: meta= takes a dict with text keys, such as {{"model": "small"}}.'
        )
    return dict(meta)


def check_world(world: object, where: str) -> None:
    if not (world is None or callable(world) or is_world(world)):
        raise TypeError(
            f"{where}: world= takes a world, or a function that builds one, not a "
            f"{type(world).__name__}. For plain state, write world=lambda: ObjectWorld(build)."
        )
