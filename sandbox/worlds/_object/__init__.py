"""Python objects as a world."""

from sandbox.worlds._object.world import ObjectWorld

__all__ = ["ObjectWorld"]
