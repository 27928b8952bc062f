"""The embedded Mongo's query language, as pure functions of documents.

What is not known to agree with MongoDB raises `Refused`, and before any document is read, so that
an empty collection can't hide it. Nothing here changes a document that it is given.
"""

from typing import Any

from sandbox._errors import SandboxError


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
