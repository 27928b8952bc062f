"""Record, replay, break and score the tools of an LLM agent."""

from importlib import import_module
from typing import TYPE_CHECKING

from sandbox._errors import (
    CassetteError,
    CassetteMiss,
    SandboxError,
    SandboxWarning,
    WorldDiverged,
)

if TYPE_CHECKING:
    from sandbox import faults
    from sandbox._calls import Call
    from sandbox._codec import Codec
    from sandbox._core.sandbox import Sandbox, verify
    from sandbox._redaction import Pseudonym, Secret
    from sandbox._trace import Step, Trace

__all__ = [
    "Call",
    "CassetteError",
    "CassetteMiss",
    "Codec",
    "Pseudonym",
    "Sandbox",
    "SandboxError",
    "SandboxWarning",
    "Secret",
    "Step",
    "Trace",
    "WorldDiverged",
    "faults",
    "verify",
]

# On demand, so that code which only scores or catches our errors doesn't pay for loading the core.
_HOMES = {
    "Call": "_calls",
    "Codec": "_codec",
    "Pseudonym": "_redaction",
    "Sandbox": "_core.sandbox",
    "Secret": "_redaction",
    "Step": "_trace",
    "Trace": "_trace",
    "verify": "_core.sandbox",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "faults":
            return import_module("sandbox.faults")
        if name in _HOMES:
            return getattr(import_module(f"sandbox.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list({*globals(), *__all__})
