"""The embedded Mongo's query language, as pure functions of documents.

What is not known to agree with MongoDB raises `Refused`, and before any document is read, so that
an empty collection can't hide it. Nothing here changes a document that it is given.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from sandbox._errors import SandboxError

T = TypeVar("T")
Document = dict[str, Any]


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


def unless_optimised(where: str, work: Callable[[Any], T]) -> Callable[[Any], T]:
    """Refuse an error that MongoDB might never meet, since it reorders and prunes work."""

    def guarded(subject: Any) -> T:
        try:
            return work(subject)
        except Rejected as error:
            raise Refused(f"an error in {where} that it might optimise away ({error})") from None

    return guarded
