from contextlib import suppress

from sandbox import Sandbox


def broken(outcome, fault):
    """The step of one call, hit by `fault`, to a tool that returns or raises `outcome`."""

    def tool():
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    with Sandbox() as box, suppress(Exception):
        box.inject("tool", fault)
        box.wrap(tool)()
    return box.trace[0]
