"""All that the core knows of a world."""

from typing import Protocol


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
