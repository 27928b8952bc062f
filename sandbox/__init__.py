"""Record, replay, break and score the tools of an LLM agent."""

from sandbox import faults
from sandbox._core.sandbox import Sandbox
from sandbox._core.verify import verify
from sandbox._trace import Trace
from sandbox._values.calls import Call, Step
from sandbox._values.codec import Codec
from sandbox._values.errors import (
    CassetteError,
    CassetteMiss,
    SandboxError,
    SandboxWarning,
    WorldDiverged,
)
from sandbox._values.redaction import Pseudonym, Secret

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
