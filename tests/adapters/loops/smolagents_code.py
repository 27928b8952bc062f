"""smolagents' `CodeAgent`, which passes arguments by position."""

from tests.adapters.loops.smolagents import make, run_code

__all__ = ["make", "run"]


def run(tools, calls, *, user=None, asynchronous=False):
    lines = [f"{name}({', '.join(map(repr, args.values()))})" for name, args in calls]
    return run_code(tools, lines)
