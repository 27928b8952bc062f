"""Identifiers that look random and are the same on every run."""

import hashlib
import uuid


def seeded_uuid(n: int) -> uuid.UUID:
    """The n-th of a fixed sequence of valid version-4 UUIDs."""
    return uuid.UUID(bytes=hashlib.sha256(b"tool-sandbox uuid %d" % n).digest()[:16], version=4)
