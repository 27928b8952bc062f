"""pydantic-ai's `Agent`, with each tool in a toolset."""

from tests.adapters.loops.pydantic_ai import run

__all__ = ["make", "run"]


def make(function):
    from pydantic_ai import FunctionToolset

    return FunctionToolset([function], id=function.__name__, instructions="Be brief.")
