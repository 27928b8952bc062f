"""What can go wrong in a Mongo world."""

from typing import Any

from sandbox._errors import SandboxError


class SeedError(SandboxError):
    """A seed can't be read or loaded."""


class Refused(SandboxError):
    """The embedded Mongo can't vouch that its answer would be MongoDB's."""

    def __str__(self) -> str:
        return (
            f"The embedded Mongo refuses {self.args[0]}: its answer might not be MongoDB's. "
            'Run this on a real server, with MongoWorld(seed, uri="mongodb://localhost").'
        )


class Rejected(Exception):
    """MongoDB would fail here too. The tool gets this as the exception that pymongo raises."""

    def __init__(self, code: int, message: str, **extra: Any) -> None:
        super().__init__(message)
        self.details = {"code": code, "errmsg": message, **extra}


def outside(database: str) -> SandboxError:
    """The error for reaching past the world's own database."""
    return SandboxError(
        f"A tool reached for the database {database!r}, which is outside its MongoWorld, so no "
        "reset would undo a write there. Use world.db, or client[world.db.name]."
    )


def lost(error: Exception) -> SandboxError:
    """The error for a server that stops answering, which is no answer of the tool's."""
    return SandboxError(f"MongoWorld lost the server at its uri: {error}")
