"""Seeded state for tools to read and write: a database, a folder or Python objects."""

from importlib import import_module
from typing import TYPE_CHECKING

from sandbox._protocols import Change, World
from sandbox.worlds._directory import DirectoryWorld
from sandbox.worlds._object import ObjectWorld
from sandbox.worlds._service import ServiceWorld
from sandbox.worlds._several import Worlds
from sandbox.worlds._sqlite import SqliteWorld

if TYPE_CHECKING:
    from sandbox.worlds._mongo import MongoWorld
    from sandbox.worlds._postgres import PostgresWorld
    from sandbox.worlds._redis import RedisWorld

__all__ = [
    "Change",
    "DirectoryWorld",
    "MongoWorld",
    "ObjectWorld",
    "PostgresWorld",
    "RedisWorld",
    "ServiceWorld",
    "SqliteWorld",
    "World",
    "Worlds",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # On demand, so that the other worlds don't pay for loading these drivers.
        if name in ("MongoWorld", "PostgresWorld", "RedisWorld"):
            return getattr(import_module(f"{__name__}._{name[:-5].lower()}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
