"""All that the core knows of a world, and all that an adapter knows of the core."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeGuard

from sandbox._calls import Status
from sandbox._errors import SandboxError

Args = dict[str, Any]
Failed = Callable[[Exception], Any]


@dataclass(frozen=True, slots=True)
class Change:
    """One row, document, file or entry that differs from the seed.

    `before` is `None` for what was added, and `after` for what was removed.
    """

    table: str
    key: Any
    before: Any
    after: Any


class World(Protocol):
    """The state that tools read and write, able to go back to its seed.

    A world may also have `seed_hash()`: the fingerprint that `reset()` leads to, found without
    connecting to anything. Replay then notices a changed seed too.
    """

    def reset(self) -> None:
        """Go back to the seed."""

    def fingerprint(self) -> str:
        """Digest the state, the same way in every process.

        It is asked before and after each real call. A world that could not answer a tool
        truthfully raises a `SandboxError` here until it is reset, which stops the run.
        """


class IfNamed:
    """A value in a context that counts where a tool's code names it, and not as part of a whole.

    A run's usage is one: a tool may answer from it, but more often only hands it on.
    """

    def __init__(self, value: object) -> None:
        self.value = value


def is_world(value: object) -> TypeGuard[World]:
    return not isinstance(value, type) and hasattr(value, "reset") and hasattr(value, "fingerprint")


class Extras(NamedTuple):
    """A world's optional methods, with what stands in for each one that it lacks."""

    seed_hash: Callable[[], object]
    # Digests of what a seed is made from, by name, and of the sources that are named to it.
    sources: Callable[[Iterable[str]], dict[str, str]]
    changes: Callable[[], list[Change]] | None
    places: Callable[[], Iterable[Any]]  # folders and servers; None for those it does not tell
    placeholders: Callable[[], Mapping[str, str]]
    left_behind: Callable[[object], bool]  # whether a reset has replaced this object
    holds: Callable[[object], bool]
    close: Callable[[], object]
    members: Callable[[], list[World]]  # itself, unless it is several worlds as one
    drawn: Callable[[], Iterable[str]]  # a piece of each id that it has pinned


def extras_of(world: World | None) -> Extras:
    return Extras(
        getattr(world, "seed_hash", lambda: None),
        getattr(world, "sources", lambda names: {}),
        getattr(world, "changes", None),
        getattr(world, "places", lambda: [] if world is None else [None]),
        getattr(world, "placeholders", dict),
        getattr(world, "left_behind", lambda value: False),
        getattr(world, "_holds", lambda value: value is world),
        getattr(world, "close", lambda: None),
        getattr(world, "_leaves", lambda: [] if world is None else [world]),
        getattr(world, "_drawn", tuple),
    )


class Router(Protocol):
    """Sends a framework's calls through one sandbox, under the options of one `wrap`.

    `run(args, injected)` is the real tool. It may never be called, or be called later, with a
    copy of `args`, to catch the world up. `injected` stays out of key, file and trace; only
    `vary` and a fault's `where` see it. `contexts` is the user's own part of it, by the name of
    the tool's parameter: what the tool reads there is matched, and what it changes is replayed.
    """

    def declare(
        self,
        name: str,
        *,
        source: object = None,
        function: object = None,
        run: Callable[[Args, Args], Any] | None = None,
        needs: Iterable[str] = (),
        parameters: Iterable[str] | None = None,
        defaults: Mapping[str, Any] | None = None,
        returns: Any = ...,
        status: Callable[[Any], Status] | None = None,
        read_only: bool | None = None,
        content: Callable[[Any], Any] | None = None,
        with_content: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        """Make a tool known before its first call. The user's own options come first.

        `source` tells two tools of one name apart, `function` is the user's own code behind it,
        `parameters` are the arguments that it takes, and `returns` is the result's annotation.
        `run` makes a call with none at hand, for `verify` and `refresh`, from the injected values
        that `needs` names. Where a result is an envelope, faults hit only `content(result)`, the
        part that the model sees, and `with_content(result, part)` puts it back. That result is
        `None` if a fault stood in for the call.
        """

    def report(self, error: SandboxError) -> SandboxError:
        """Keep an error for the end of the run, since the framework may swallow it."""

    def check_names(self) -> None:
        """Say that the tools which `wrap` could not list are all declared by now."""

    def call(
        self,
        name: str,
        run: Callable[[Args, Args], Any],
        args: Args,
        injected: Mapping[str, Any],
        failed: Failed | None = None,
        *,
        contexts: Mapping[str, Any] | None = None,
        as_sent: Args | None = None,
    ) -> Any:
        """Return the result, or raise the error, that the agent should see.

        An error that a fault made goes to `failed`, which reports it as the framework would.
        `as_sent` holds the arguments before the framework converted them, as format 1 stored them.
        """

    async def acall(
        self,
        name: str,
        run: Callable[[Args, Args], Awaitable[Any]],
        args: Args,
        injected: Mapping[str, Any],
        failed: Failed | None = None,
        *,
        contexts: Mapping[str, Any] | None = None,
        as_sent: Args | None = None,
    ) -> Any:
        """As `call`, for an async tool."""
