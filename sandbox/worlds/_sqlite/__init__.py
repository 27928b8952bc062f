"""A SQLite database as a world."""

from sandbox.worlds._sqlite.world import SqliteWorld

__all__ = ["SqliteWorld"]
