"""Seeded state for tools to read and write: a MongoDB, a SQLite database or Python objects."""

from typing import TYPE_CHECKING

from sandbox._protocols import World
from sandbox.worlds._object import ObjectWorld
from sandbox.worlds._sqlite import SqliteWorld

if TYPE_CHECKING:
    from sandbox.worlds._mongo import MongoWorld

__all__ = ["MongoWorld", "ObjectWorld", "SqliteWorld", "World"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # On demand, so that the other worlds don't pay for loading the Mongo drivers.
        if name == "MongoWorld":
            from sandbox.worlds._mongo import MongoWorld

            return MongoWorld
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
