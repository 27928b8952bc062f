"""What every shipped world has in common."""

import hashlib
import threading
from abc import ABC, abstractmethod
from typing import Self
from uuid import UUID

from sandbox._errors import SandboxError


class SeedError(SandboxError):
    """A seed can't be read or loaded."""


class BaseWorld(ABC):
    """A context manager with a sequence of UUIDs, whose position is part of the state."""

    def __init__(self) -> None:
        self._uuids = 0
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    def uuid(self) -> UUID:
        """The next of a sequence that starts again at each reset. Drawing one is a write."""
        with self._lock:
            number, self._uuids = self._uuids, self._uuids + 1
        return UUID(bytes=hashlib.sha256(b"tool-sandbox uuid %d" % number).digest()[:16], version=4)


def fingerprint_of(state: str, uuids: int = 0) -> str:
    return hashlib.sha256(f"{state} {uuids}".encode()).hexdigest()[:32]
