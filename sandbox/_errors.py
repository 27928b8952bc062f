"""Every error says what happened, where, and what to do next."""


class SandboxError(Exception):
    """The base of every error that tool-sandbox raises. It is never recorded as a tool's answer."""


class CassetteMiss(SandboxError):
    """The cassette holds no answer for this call in this state, and none can be had safely."""


class CassetteError(SandboxError):
    """A cassette can't be read or written, or does not belong to this run."""


class WorldDiverged(SandboxError):
    """The world is not in the state that the recording, or the last call, left it in."""


class UnstorableValue(CassetteError):
    """A value would not come back from a cassette as it went in."""


class CannotRebuild(SandboxError):
    """A recorded call can't be run again. Its text says why."""


class Halt(BaseException):
    """Ends a suite's trial at once. It is no `Exception`, which an agent's loop would swallow."""


class SandboxWarning(UserWarning):
    """Something was left out of a cassette, so a later run may miss."""


# Tracebacks and saved traces name a class by its module, which must be the public one.
for _public in (SandboxError, CassetteMiss, CassetteError, WorldDiverged, SandboxWarning):
    _public.__module__ = "sandbox"


def run_with(mode: str) -> str:
    return f'`pytest --sandbox-mode={mode}` (or TOOL_SANDBOX_MODE={mode}, or mode="{mode}")'
