"""Seeded state for tools to read and write: a database, a folder or Python objects."""

from importlib import import_module
from typing import TYPE_CHECKING

from sandbox._protocols import Change, World
from sandbox.worlds._directory import DirectoryWorld
from sandbox.worlds._object import ObjectWorld
from sandbox.worlds._several import Worlds
from sandbox.worlds._sqlite import SqliteWorld

if TYPE_CHECKING:
    from sandbox.worlds._mongo import MongoWorld
    from sandbox.worlds._postgres import PostgresWorld

__all__ = [
    "Change",
    "DirectoryWorld",
    "MongoWorld",
    "ObjectWorld",
    "PostgresWorld",
    "SqliteWorld",
    "World",
    "Worlds",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # On demand, so that the other worlds don't pay for loading these drivers.
        if module := {"MongoWorld": "_mongo", "PostgresWorld": "_postgres"}.get(name):
            return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
