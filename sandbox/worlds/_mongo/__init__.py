"""A seeded MongoDB as a world: embedded, or on a real server."""

from sandbox.worlds._mongo.world import MongoWorld

__all__ = ["MongoWorld"]
